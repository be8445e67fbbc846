//! Changing a pod's spec so that its programs reach us, and trust us. No I/O.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::json;

use super::{
    edits::Edits,
    names::{RELAY_HOST, RELAY_PORT},
    service::ServiceAddresses,
    skip::Skip,
};
use crate::tls::relay_link::SERVICE_NAME;

pub const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
pub const ROOT_CA_CONFIG_MAP: &str = "kube-root-ca.crt";

const HOST: &str = "KUBERNETES_SERVICE_HOST";
const PORT: &str = "KUBERNETES_SERVICE_PORT";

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

pub fn to_relay(spec: &PodSpec, bundle: &str, edits: &mut Edits) -> Result<(), Skip> {
    to_address(spec, [(HOST, RELAY_HOST), (PORT, RELAY_PORT)], bundle, edits)
}

/// The pod asks for the usual name, which its `/etc/hosts` then leads to us. That also catches programs
/// that ignore the variables. Go tries the second address when the first fails.
pub fn to_service(
    spec: &PodSpec,
    addresses: ServiceAddresses,
    bundle: &str,
    edits: &mut Edits,
) -> Result<(), Skip> {
    let aliases = spec.host_aliases.as_deref();
    let mut names =
        aliases.into_iter().flatten().flat_map(|alias| alias.hostnames.iter().flatten());
    if names.any(|name| name == SERVICE_NAME) {
        return Err(Skip::OwnAddress("hostAliases"));
    }
    // The alias is for every container. A kubeconfig may have that name, and only the cluster's CA.
    for (_, container) in containers_with_paths(spec) {
        check_that_it_has_no_own_address(container)?;
        if words(container).any(|word| is_flag_in_use(word, "-kubeconfig")) {
            return Err(Skip::OwnAddress("kubeconfig"));
        }
    }
    if mounts_the_root_ca_elsewhere(spec) {
        return Err(Skip::OtherCredentials);
    }
    let port = addresses.port.to_string();
    to_address(spec, [(HOST, SERVICE_NAME), (PORT, &port)], bundle, edits)?;
    if aliases.is_none() {
        edits.add("spec/hostAliases", json!([]));
    }
    for address in [addresses.ours, addresses.second] {
        edits.add("spec/hostAliases/-", json!({ "ip": address, "hostnames": [SERVICE_NAME] }));
    }
    Ok(())
}

/// For a pod that we have sent to the relay, and that another webhook has changed since. Where that has set
/// only the host, our port goes, and the kubelet supplies the usual one. The Service needs no such care,
/// because its port is the usual one.
pub fn yield_to_other_webhooks(spec: &PodSpec, edits: &mut Edits) {
    for (path, container) in containers_with_paths(spec) {
        let env = container.env.as_deref().unwrap_or_default();
        // Of a repeated variable, the last counts.
        let has = |name: &str, value: &str| {
            let in_force = env.iter().rfind(|variable| variable.name == name);
            in_force.is_some_and(|variable| variable.value.as_deref() == Some(value))
        };
        if has(PORT, RELAY_PORT) && !has(HOST, RELAY_HOST) {
            for (index, _) in env.iter().enumerate().rev().filter(|(_, one)| one.name == PORT) {
                edits.remove(&format!("{path}/env/{index}"));
            }
        }
    }
}

/// For a pod that we have sent to our Service, and that another webhook has given a proxy since. `NO_PROXY`
/// often lists the Services' addresses and not their names, so the kubelet's host is the safer one.
pub fn yield_to_a_proxy(spec: &PodSpec, edits: &mut Edits) {
    for (path, container) in containers_with_paths(spec).filter(|(_, one)| has_a_proxy(one)) {
        for (index, variable) in
            container.env.as_deref().unwrap_or_default().iter().enumerate().rev()
        {
            if variable.name == HOST && variable.value.as_deref() == Some(SERVICE_NAME) {
                edits.remove(&format!("{path}/env/{index}"));
            }
        }
    }
}

pub fn has_a_proxy(container: &Container) -> bool {
    container.env.iter().flatten().any(|variable| variable.name.eq_ignore_ascii_case("HTTPS_PROXY"))
}

/// Whether the pod takes its `ca.crt` from the ConfigMap `bundle`.
pub fn has_bundle(spec: &PodSpec, bundle: &str) -> bool {
    let projections = spec.volumes.iter().flatten().filter_map(|volume| volume.projected.as_ref());
    let mut sources = projections.flat_map(|projection| projection.sources.iter().flatten());
    sources.any(|source| source.config_map.as_ref().is_some_and(|source| source.name == bundle))
}

/// Each container, with its place in the pod.
pub fn containers_with_paths(spec: &PodSpec) -> impl Iterator<Item = (String, &Container)> {
    let init_containers = spec.init_containers.as_deref().unwrap_or_default();
    let groups = [("initContainers", init_containers), ("containers", &spec.containers)];
    groups.into_iter().flat_map(|(key, containers)| {
        let containers = containers.iter().enumerate();
        containers.map(move |(index, container)| (format!("spec/{key}/{index}"), container))
    })
}

pub fn has_the_account(container: &Container) -> bool {
    matches!(account_volume(container), Ok(Some(_)))
}

/// The command and its arguments.
pub fn words(container: &Container) -> impl Iterator<Item = &str> + Clone {
    container.command.iter().chain(&container.args).flatten().map(String::as_str)
}

/// Gives each container that has the service account this address. Their `ca.crt` then comes from the
/// ConfigMap `bundle`, which holds the cluster's CA and ours.
fn to_address(
    spec: &PodSpec,
    address: [(&str, &str); 2],
    bundle: &str,
    edits: &mut Edits,
) -> Result<(), Skip> {
    let mut volumes = BTreeSet::new();
    for (path, container) in containers_with_paths(spec) {
        let Some(volume) = account_volume(container)? else { continue };
        check_that_it_has_no_own_address(container)?;
        set_address(container, address, &format!("{path}/env"), edits);
        volumes.insert(volume);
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
        if words(container).any(|word| is_flag_in_use(word, flag)) {
            return Err(Skip::OwnAddress(flag.trim_start_matches('-')));
        }
    }
    Ok(())
}

/// Cilium's chart passes such a flag with an empty value when it is not in use.
fn is_flag_in_use(word: &str, flag: &str) -> bool {
    word.contains(flag) && !word.ends_with('=')
}

/// Our variables come first, as later ones may refer to them. They also beat any from `envFrom`.
fn set_address(
    container: &Container,
    address: [(&str, &str); 2],
    env_path: &str,
    edits: &mut Edits,
) {
    let Some(env) = &container.env else {
        let ours = address.map(|(name, value)| json!({ "name": name, "value": value }));
        return edits.add(env_path, Vec::from(ours));
    };
    // From the end, so that each removal leaves the earlier indexes as they were.
    for (index, variable) in env.iter().enumerate().rev() {
        if address.iter().any(|(name, _)| variable.name == *name) {
            edits.remove(&format!("{env_path}/{index}"));
        }
    }
    for (index, (name, value)) in address.into_iter().enumerate() {
        edits.add(&format!("{env_path}/{index}"), json!({ "name": name, "value": value }));
    }
}

/// A program that reads such a volume would follow the alias to a replica, and not trust it.
fn mounts_the_root_ca_elsewhere(spec: &PodSpec) -> bool {
    let is_the_accounts = |name: &str| {
        containers_with_paths(spec)
            .any(|(_, container)| account_volume(container) == Ok(Some(name)))
    };
    let mut others = spec.volumes.iter().flatten().filter(|volume| !is_the_accounts(&volume.name));
    others.any(|volume| {
        let is_plain =
            volume.config_map.as_ref().is_some_and(|source| source.name == ROOT_CA_CONFIG_MAP);
        is_plain || path_of_root_ca(spec, &volume.name).is_some()
    })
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
