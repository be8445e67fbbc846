//! Changing a pod's spec so that its programs reach the relay, and trust it. No I/O.

use serde_json::{Value, json};

use super::{
    api::{items, text},
    decision::Skip,
    installation::{RELAY_HOST, RELAY_PORT},
};

pub const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
pub const ROOT_CA_CONFIG_MAP: &str = "kube-root-ca.crt";

const ADDRESS: [(&str, &str); 2] =
    [("KUBERNETES_SERVICE_HOST", RELAY_HOST), ("KUBERNETES_SERVICE_PORT", RELAY_PORT)];

/// With one of these, Calico, Cilium or Flannel would keep another address, or another CA.
const OWN_ADDRESS: [&str; 10] = [
    "KUBECONFIG",
    "K8S_API_ENDPOINT",
    "K8S_CA_FILE",
    "KUBE_CA_FILE",
    "FLANNELD_KUBECONFIG_FILE",
    "FLANNELD_KUBE_API_URL",
    "-kubeconfig-file",
    "-kube-api-url",
    "-k8s-kubeconfig-path",
    "-k8s-api-server",
];

/// The node that the DaemonSet controller made a pod for.
pub fn node_of(spec: &Value) -> Option<&str> {
    let terms = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"];
    let field = &terms[0]["matchFields"][0];
    let is_one_name = field["key"] == "metadata.name"
        && field["operator"] == "In"
        && field["values"][1].is_null();
    let all_agree = items(terms).all(|term| term["matchFields"][0] == *field);
    field["values"][0].as_str().filter(|_| is_one_name && all_agree)
}

pub fn words(container: &Value) -> impl Iterator<Item = &str> + Clone {
    items(&container["command"]).chain(items(&container["args"])).map(text)
}

/// Gives each container that has the service account the relay's address. Their `ca.crt` then comes
/// from the ConfigMap `bundle`, which holds the cluster's CA and ours.
pub fn redirect(spec: &Value, bundle: &str) -> Result<Value, Skip> {
    let mut spec = spec.clone();
    let mut volumes = Vec::new();
    for key in ["initContainers", "containers"] {
        for container in spec.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten() {
            volumes.extend(redirect_container(container)?);
        }
    }
    volumes.sort();
    volumes.dedup();
    if volumes.is_empty() {
        return Err(Skip::OtherCredentials);
    }
    for name in volumes {
        *root_ca_source(&mut spec, &name).ok_or(Skip::OtherCredentials)? = bundle.into();
    }
    Ok(spec)
}

/// Returns the name of its service account's volume, if it has one.
fn redirect_container(container: &mut Value) -> Result<Option<String>, Skip> {
    let is_in_the_account = |mount: &&Value| text(&mount["mountPath"]).starts_with(ACCOUNT_FOLDER);
    let mounts = Vec::from_iter(items(&container["volumeMounts"]).filter(is_in_the_account));
    let volume = match mounts[..] {
        [] => return Ok(None),
        [mount] if mount["mountPath"] == ACCOUNT_FOLDER && mount["subPath"].is_null() => {
            text(&mount["name"]).to_owned()
        }
        _ => return Err(Skip::OtherCredentials),
    };
    let has = |setting: &&str| match setting.starts_with('-') {
        true => words(container).any(|word| word.contains(setting) && !word.ends_with('=')),
        false => items(&container["env"]).any(|variable| variable["name"] == *setting),
    };
    if let Some(setting) = OWN_ADDRESS.into_iter().find(has) {
        return Err(Skip::OwnAddress(setting.trim_start_matches('-').into()));
    }
    // Ours come first, as later variables may refer to them. They also beat any from `envFrom`.
    let ours = ADDRESS.map(|(name, value)| json!({ "name": name, "value": value }));
    let others = items(&container["env"])
        .filter(|variable| ADDRESS.iter().all(|(name, _)| variable["name"] != *name));
    let env: Value = ours.into_iter().chain(others.cloned()).collect();
    container["env"] = env;
    Ok(Some(volume))
}

/// Where a projected volume names the ConfigMap of its `ca.crt`.
fn root_ca_source<'a>(spec: &'a mut Value, volume: &str) -> Option<&'a mut Value> {
    let volume = spec
        .get_mut("volumes")?
        .as_array_mut()?
        .iter_mut()
        .find(|other| other["name"] == volume)?;
    let sources = volume.pointer_mut("/projected/sources")?.as_array_mut()?;
    sources
        .iter_mut()
        .filter_map(|source| source.pointer_mut("/configMap/name"))
        .find(|name| **name == ROOT_CA_CONFIG_MAP)
}
