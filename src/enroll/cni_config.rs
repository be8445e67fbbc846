//! Calico's operator writes the apiserver's address into the CNI config, where it beats the kubeconfig.
//! The installer gets that config as a variable, so we give it a copy with the relay's address. No I/O.

use k8s_openapi::api::core::v1::{EnvVar, PodSpec};

use super::{
    edits::Edits,
    kube_proxy::ConfigMaps,
    names::{RELAY_HOST, RELAY_PORT},
    redirect::{containers_with_paths, has_the_account},
};

const VARIABLE: &str = "CNI_NETWORK_CONFIG";

/// The ConfigMaps that [`redirect`] would read.
pub fn config_map_names(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let containers = containers_with_paths(spec).map(|(_, container)| container);
    let variables = containers.flat_map(|container| container.env.iter().flatten());
    variables.filter(|variable| variable.name == VARIABLE).filter_map(|variable| {
        Some(variable.value_from.as_ref()?.config_map_key_ref.as_ref()?.name.as_str())
    })
}

/// It must come before any edit that moves a container's variables.
pub fn redirect(spec: &PodSpec, config_maps: &ConfigMaps, edits: &mut Edits) {
    // The plugin trusts the CA that the installer has, and only with the account is ours among those.
    for (path, container) in containers_with_paths(spec).filter(|(_, one)| has_the_account(one)) {
        let variables = container.env.iter().flatten().enumerate();
        for (index, variable) in variables.filter(|(_, variable)| variable.name == VARIABLE) {
            let config = literal_of(variable, config_maps);
            let Some(moved) = config.as_deref().and_then(with_the_relays_address) else { continue };
            if variable.value_from.is_some() {
                edits.remove(&format!("{path}/env/{index}/valueFrom"));
            }
            edits.add(&format!("{path}/env/{index}/value"), moved);
        }
    }
}

/// The `value` that gives a container what it gets now.
fn literal_of(variable: &EnvVar, config_maps: &ConfigMaps) -> Option<String> {
    let Some(source) = &variable.value_from else { return variable.value.clone() };
    let reference = source.config_map_key_ref.as_ref()?;
    let config = config_maps.get(&reference.name)?.data.as_ref()?.get(&reference.key)?;
    // Kubernetes expands `$(NAME)` in a literal, and not in a ConfigMap's key.
    Some(config.replace('$', "$$"))
}

/// The config is a template, which need not be JSON yet. `None` if it needs no change, or if it names a
/// kubeconfig that the installer does not write.
fn with_the_relays_address(config: &str) -> Option<String> {
    let (before, rest) = config.split_once(r#""k8s_api_root""#)?;
    let value = rest.trim_start().strip_prefix(':')?.trim_start().strip_prefix('"')?;
    let (address, after) = value.split_once('"')?;
    let follows_the_variables = address.contains("__KUBERNETES_SERVICE_HOST__");
    if follows_the_variables || !config.contains("__KUBECONFIG_FILEPATH__") {
        return None;
    }
    Some(format!(r#"{before}"k8s_api_root": "https://{RELAY_HOST}:{RELAY_PORT}"{after}"#))
}
