//! Reading what the decision on a pod needs.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;

use super::{
    Installation,
    decision::Facts,
    kube_proxy::{self, ConfigMaps},
    state::daemon_set_of,
};
use crate::api::resource::{is_dns_label, is_dns_subdomain};

/// Anyone who reaches the webhook can make up a pod, and each ConfigMap costs a request.
const MAX_CONFIG_MAPS: usize = 8;

/// Everything is read afresh, since a DaemonSet may be only milliseconds older than its first pod.
pub async fn gather(installation: &Installation, pod: &Pod) -> Result<Facts> {
    let settings = installation.settings().await?;
    let mut facts = Facts { name: installation.name.clone(), settings, ..Facts::default() };
    // These names go into paths.
    let namespace = pod.metadata.namespace.as_deref().filter(|name| is_dns_label(name));
    let owner = daemon_set_of(pod).filter(|name| is_dns_subdomain(name));
    let (Some(namespace), Some(owner)) = (namespace, owner) else { return Ok(facts) };
    facts.owner = installation.get(namespace, owner).await?;
    facts.relays = installation.relays().await?;
    facts.published = installation.published().await?;
    facts.bundle = installation.published_in(namespace).await?;
    facts.config_maps = config_maps_of_kube_proxy(installation, namespace, pod).await;
    Ok(facts)
}

/// One that we may not read is left out. The decision says so if kube-proxy's kubeconfig is in it.
async fn config_maps_of_kube_proxy(
    installation: &Installation,
    namespace: &str,
    pod: &Pod,
) -> ConfigMaps {
    let mut config_maps = ConfigMaps::new();
    let Some(spec) = &pod.spec else { return config_maps };
    if spec.service_account_name.as_deref() != Some(kube_proxy::ACCOUNT) {
        return config_maps;
    }
    let sources = spec.volumes.iter().flatten().filter_map(|volume| volume.config_map.as_ref());
    for source in sources.filter(|source| is_dns_subdomain(&source.name)).take(MAX_CONFIG_MAPS) {
        if let Ok(Some(found)) = installation.get(namespace, &source.name).await {
            config_maps.insert(source.name.clone(), found);
        }
    }
    config_maps
}
