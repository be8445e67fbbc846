//! Reading what the decision on a pod needs.

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{Pod, PodSpec},
    networking::v1::NetworkPolicy,
};
use kube::api::ListParams;

use super::{
    Installation, cni_config,
    decision::Facts,
    kube_proxy::{self, ConfigMaps},
    service::ServiceAddresses,
    workload::WorkloadName,
};
use crate::{
    api::resource::{is_dns_label, is_dns_subdomain},
    upstream::client::OrCannot,
};

/// Anyone who reaches the webhook can make up a pod, and each ConfigMap costs a request.
const MAX_CONFIG_MAPS: usize = 8;

/// Everything is read afresh, since a workload may be only milliseconds older than its first pod.
pub async fn gather(installation: &Installation, pod: &Pod) -> Result<Facts> {
    let settings = installation.settings().await?;
    let mut facts = Facts { name: installation.name.clone(), settings, ..Facts::default() };
    // The name goes into paths.
    let namespace = pod.metadata.namespace.as_deref().filter(|name| is_dns_label(name));
    let (Some(namespace), Some(owner), Some(spec)) = (namespace, WorkloadName::of(pod), &pod.spec)
    else {
        return Ok(facts);
    };
    facts.owner = owner.get(installation, namespace).await?;
    facts.published = installation.published().await?;
    facts.bundle = installation.published_in(namespace).await?;
    if spec.host_network == Some(true) {
        facts.relays = installation.relays().await?;
        facts.config_maps = config_maps_of(installation, namespace, spec).await;
    } else {
        facts.service = installation.service().await?.as_ref().and_then(ServiceAddresses::of);
        let policies = installation.api_in::<NetworkPolicy>(namespace);
        let policies = policies.list(&ListParams::default()).await;
        facts.network_policies = policies.or_cannot("list NetworkPolicies")?.items;
    }
    Ok(facts)
}

/// One that we may not read is left out. The decision says so if kube-proxy's kubeconfig is in it.
async fn config_maps_of(
    installation: &Installation,
    namespace: &str,
    spec: &PodSpec,
) -> ConfigMaps {
    let mut names = Vec::from_iter(cni_config::config_map_names(spec));
    if spec.service_account_name.as_deref() == Some(kube_proxy::ACCOUNT) {
        let sources = spec.volumes.iter().flatten().filter_map(|volume| volume.config_map.as_ref());
        names.extend(sources.map(|source| source.name.as_str()));
    }
    let mut config_maps = ConfigMaps::new();
    for name in names.into_iter().filter(|name| is_dns_subdomain(name)).take(MAX_CONFIG_MAPS) {
        if let Ok(Some(found)) = installation.get(namespace, name).await {
            config_maps.insert(name.into(), found);
        }
    }
    config_maps
}
