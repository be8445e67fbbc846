//! One release of the chart: its objects, and its settings.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use http::StatusCode;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::{ConfigMap, Pod, Service},
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    names::{ENROLLED, ENROLLED_ON_SERVICE, GIVING_BACK, RELAY, REPLICA_SELECTOR, SERVICE_PART},
    state::PodState,
};
use crate::upstream::client::{OrCannot, has_status};

#[derive(Clone)]
pub struct Installation {
    pub client: Client,
    pub namespace: String,
    /// That of the replicas' Deployment. Every other name starts with it.
    pub name: String,
}

/// The chart writes them into a ConfigMap, where `doctor` can read them too.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnrolmentSettings {
    /// Those of the chosen presets, as `NAMESPACE:NAME`. Only their DaemonSets on the host network are enrolled.
    pub accounts: Vec<String>,
    /// The same, by preset.
    pub presets: BTreeMap<String, Vec<String>>,
    /// `enroll.accounts`, whose `NAME` may be `*`.
    pub workloads: Vec<String>,
    pub without_relays: bool,
    pub node_selector: BTreeMap<String, String>,
    /// Empty for the addresses behind the `kubernetes` Service.
    pub upstreams: Vec<String>,
    /// The label selector of the replicas' pods.
    pub replica_selector: String,
}

impl EnrolmentSettings {
    /// The namespace and the name of each, whether a preset or `enroll.accounts` has it.
    pub fn accounts(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.accounts.iter().chain(&self.workloads);
        all.filter_map(|account| account.split_once(':'))
    }

    pub fn is_of_a_preset(&self, namespace: &str, account: &str) -> bool {
        self.accounts.contains(&format!("{namespace}:{account}"))
    }

    pub fn is_a_workload(&self, namespace: &str, account: &str) -> bool {
        [account, "*"].iter().any(|name| self.workloads.contains(&format!("{namespace}:{name}")))
    }
}

impl Installation {
    /// Those that have replicas or relays. `None` if we may not look.
    pub async fn find_all(client: &Client, namespace: Option<&str>) -> Result<Option<Vec<Self>>> {
        let replicas = ListParams::default().labels(REPLICA_SELECTOR);
        let deployments = match within::<Deployment>(client, namespace).list(&replicas).await {
            Err(error) if has_status(&error, StatusCode::FORBIDDEN) => return Ok(None),
            listed => listed.or_cannot("list Deployments")?,
        };
        let mut found = BTreeSet::new();
        for deployment in deployments {
            found.insert((deployment.namespace(), deployment.name_any()));
        }
        // A removal without hooks leaves only the relays.
        let relays = ListParams::default().labels(RELAY);
        let daemon_sets = within::<DaemonSet>(client, namespace).list(&relays).await;
        for daemon_set in daemon_sets.or_cannot("list DaemonSets")? {
            let name = daemon_set.labels().get(RELAY).cloned().unwrap_or_default();
            found.insert((daemon_set.namespace(), name));
        }
        let installations = found.into_iter().map(|(namespace, name)| Self {
            client: client.clone(),
            namespace: namespace.unwrap_or_default(),
            name,
        });
        Ok(Some(installations.collect()))
    }

    pub(super) fn named(&self, part: &str) -> String {
        format!("{}-{part}", self.name)
    }

    /// The objects of one kind in our own namespace.
    pub(super) fn own<K: Namespaced>(&self) -> Api<K> {
        self.api_in(&self.namespace)
    }

    pub(super) fn api_in<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// `None` if there is no such object.
    pub(super) async fn get<K: Namespaced>(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<K>> {
        let found = self.api_in::<K>(namespace).get_opt(name).await;
        found.or_cannot(format!("read the {} {namespace}/{name}", K::kind(&())))
    }

    /// The ConfigMap that we publish in each agent's namespace. The one in ours has the addresses too.
    pub(super) async fn published_in(&self, namespace: &str) -> Result<Option<ConfigMap>> {
        self.get(namespace, &self.named("relay")).await
    }

    pub(super) async fn published(&self) -> Result<Option<ConfigMap>> {
        self.published_in(&self.namespace).await
    }

    pub(super) async fn relays(&self) -> Result<Option<DaemonSet>> {
        self.get(&self.namespace, &self.named("relay")).await
    }

    pub(super) async fn service(&self) -> Result<Option<Service>> {
        self.get(&self.namespace, &self.named(SERVICE_PART)).await
    }

    /// `None` if enrolment is turned off.
    pub(super) async fn settings(&self) -> Result<Option<EnrolmentSettings>> {
        let name = self.named("enroll");
        let Some(config_map) = self.get(&self.namespace, &name).await? else { return Ok(None) };
        let settings = serde_json::from_str(value_in(&config_map, "settings.json"));
        settings.map(Some).with_context(|| format!("the ConfigMap {name} is damaged"))
    }

    /// Returns false if that very pod is gone already.
    pub(super) async fn delete_pod(&self, pod: &PodState) -> Result<bool> {
        match self.api_in::<Pod>(&pod.namespace).delete(&pod.name, &only(pod)).await {
            Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(false),
            Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(false),
            deleted => deleted.map(|_| true).or_cannot(format!("delete the pod {pod}")),
        }
    }

    pub(super) fn enrolled_selector(&self) -> String {
        format!("{ENROLLED}={}", self.name)
    }

    pub(super) fn on_service_selector(&self) -> String {
        format!("{ENROLLED_ON_SERVICE}={}", self.name)
    }

    pub(super) fn relay_selector(&self) -> String {
        format!("{RELAY}={}", self.name)
    }
}

/// A StatefulSet's next pod has the same name, and must not go in its place.
pub fn only(pod: &PodState) -> DeleteParams {
    let preconditions = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    DeleteParams::default().preconditions(preconditions)
}

/// A built-in kind whose objects are in namespaces.
pub trait Namespaced:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()>
    + Clone
    + DeserializeOwned
    + std::fmt::Debug
{
}

impl<K> Namespaced for K where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + DeserializeOwned
        + std::fmt::Debug
{
}

/// The objects of one kind in a namespace, or in all.
pub fn within<K: Namespaced>(client: &Client, namespace: Option<&str>) -> Api<K> {
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

/// Empty if the ConfigMap does not have the key.
pub fn value_in<'a>(config_map: &'a ConfigMap, key: &str) -> &'a str {
    let value = config_map.data.as_ref().and_then(|data| data.get(key));
    value.map_or("", String::as_str)
}

pub fn is_giving_back(published: &ConfigMap) -> bool {
    published.annotations().contains_key(GIVING_BACK)
}
