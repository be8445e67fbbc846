//! Changing a pod's spec so that its programs reach the relay, and trust it. No I/O.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::json;

use super::{
    edits::Edits,
    names::{RELAY_HOST, RELAY_PORT},
    skip::Skip,
};

pub const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
pub const ROOT_CA_CONFIG_MAP: &str = "kube-root-ca.crt";

const ADDRESS: [(&str, &str); 2] =
    [("KUBERNETES_SERVICE_HOST", RELAY_HOST), ("KUBERNETES_SERVICE_PORT", RELAY_PORT)];

/// With one of these, Calico, Cilium or Flannel would keep another address, or another CA.
const OWN_ADDRESS_VARIABLES: [&str; 6] = [
    "KUBECONFIG",
    "K8S_API_ENDPOINT",
    "K8S_CA_FILE",
    "KUBE_CA_FILE",
    "FLANNELD_KUBECONFIG_FILE",
    "FLANNELD_KUBE_API_URL",
];
const OWN_ADDRESS_FLAGS: [&str; 4] =
    ["-kubeconfig-file", "-kube-api-url", "-k8s-kubeconfig-path", "-k8s-api-server"];

/// Gives each container that has the service account the relay's address. Their `ca.crt` then comes
/// from the ConfigMap `bundle`, which holds the cluster's CA and ours.
pub fn to_relay(spec: &PodSpec, bundle: &str, edits: &mut Edits) -> Result<(), Skip> {
    let init_containers = spec.init_containers.as_deref().unwrap_or_default();
    let mut volumes = BTreeSet::new();
    for (key, containers) in [("initContainers", init_containers), ("containers", &spec.containers)]
    {
        for (index, container) in containers.iter().enumerate() {
            let Some(volume) = account_volume(container)? else { continue };
            check_that_it_has_no_own_address(container)?;
            set_address(container, &format!("spec/{key}/{index}/env"), edits);
            volumes.insert(volume);
        }
    }
    if volumes.is_empty() {
        return Err(Skip::OtherCredentials);
    }
    for volume in volumes {
        let path = path_of_root_ca(spec, volume).ok_or(Skip::OtherCredentials)?;
        edits.add(&path, bundle);
    }
    Ok(())
}

/// The command and its arguments.
pub fn words(container: &Container) -> impl Iterator<Item = &str> + Clone {
    container.command.iter().chain(&container.args).flatten().map(String::as_str)
}

/// The name of the volume that holds a container's service account, if it has one.
fn account_volume(container: &Container) -> Result<Option<&str>, Skip> {
    let mounts = container.volume_mounts.iter().flatten();
    let mounts =
        Vec::from_iter(mounts.filter(|mount| mount.mount_path.starts_with(ACCOUNT_FOLDER)));
    match mounts[..] {
        [] => Ok(None),
        [mount] if mount.mount_path == ACCOUNT_FOLDER && mount.sub_path.is_none() => {
            Ok(Some(&mount.name))
        }
        _ => Err(Skip::OtherCredentials),
    }
}

fn check_that_it_has_no_own_address(container: &Container) -> Result<(), Skip> {
    for name in OWN_ADDRESS_VARIABLES {
        if container.env.iter().flatten().any(|variable| variable.name == name) {
            return Err(Skip::OwnAddress(name));
        }
    }
    for flag in OWN_ADDRESS_FLAGS {
        // Cilium's chart passes such a flag with an empty value when it is not in use.
        if words(container).any(|word| word.contains(flag) && !word.ends_with('=')) {
            return Err(Skip::OwnAddress(flag.trim_start_matches('-')));
        }
    }
    Ok(())
}

/// Our variables come first, as later ones may refer to them. They also beat any from `envFrom`.
fn set_address(container: &Container, env_path: &str, edits: &mut Edits) {
    let Some(env) = &container.env else {
        let ours = ADDRESS.map(|(name, value)| json!({ "name": name, "value": value }));
        return edits.add(env_path, Vec::from(ours));
    };
    // From the end, so that each removal leaves the earlier indexes as they were.
    for (index, variable) in env.iter().enumerate().rev() {
        if ADDRESS.iter().any(|(name, _)| variable.name == *name) {
            edits.remove(&format!("{env_path}/{index}"));
        }
    }
    for (index, (name, value)) in ADDRESS.into_iter().enumerate() {
        edits.add(&format!("{env_path}/{index}"), json!({ "name": name, "value": value }));
    }
}

/// Where a projected volume names the ConfigMap of its `ca.crt`.
fn path_of_root_ca(spec: &PodSpec, volume: &str) -> Option<String> {
    let mut volumes = spec.volumes.iter().flatten().enumerate();
    let (index, volume) = volumes.find(|(_, other)| other.name == volume)?;
    let source = volume.projected.as_ref()?.sources.iter().flatten().position(|source| {
        source.config_map.as_ref().is_some_and(|config_map| config_map.name == ROOT_CA_CONFIG_MAP)
    })?;
    Some(format!("spec/volumes/{index}/projected/sources/{source}/configMap/name"))
}
