//! The DaemonSets, Deployments and StatefulSets whose pods we enrol, because they replace a pod that we
//! take away.

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::Result;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::Pod,
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use super::Installation;
use crate::api::resource::is_dns_subdomain;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum WorkloadKind {
    DaemonSet,
    Deployment,
    StatefulSet,
}

/// It is stored as `KIND/NAME`, or as the name alone for a DaemonSet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct WorkloadName {
    pub kind: WorkloadKind,
    pub name: String,
}

/// What the three kinds have in common.
#[derive(Clone, Debug)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub metadata: ObjectMeta,
    pub selector: LabelSelector,
    pub pods_wanted: usize,
    /// It is at least 1. A workload that rolls by surge allows none, but we cannot surge.
    pub max_unavailable: usize,
    pub min_ready: Duration,
    /// Its update strategy is `OnDelete`.
    pub is_rolled_by_hand: bool,
}

impl WorkloadName {
    pub fn of(pod: &Pod) -> Option<Self> {
        let controller =
            pod.owner_references().iter().find(|owner| owner.controller == Some(true))?;
        if controller.api_version != "apps/v1" {
            return None;
        }
        let (kind, name) = match &*controller.kind {
            "DaemonSet" => (WorkloadKind::DaemonSet, &*controller.name),
            "StatefulSet" => (WorkloadKind::StatefulSet, &*controller.name),
            "ReplicaSet" => {
                // A Deployment names each ReplicaSet after itself and the hash that it labels the pods with.
                let hash = pod.labels().get("pod-template-hash")?;
                let name = controller.name.strip_suffix(hash)?.strip_suffix('-')?;
                (WorkloadKind::Deployment, name)
            }
            _ => return None,
        };
        Some(Self { kind, name: name.into() })
    }

    /// `None` if there is no such workload.
    pub async fn get(
        &self,
        installation: &Installation,
        namespace: &str,
    ) -> Result<Option<Workload>> {
        let name = &self.name;
        // The name goes into a path.
        if !is_dns_subdomain(name) {
            return Ok(None);
        }
        Ok(match self.kind {
            WorkloadKind::DaemonSet => {
                installation.get::<DaemonSet>(namespace, name).await?.map(Workload::from)
            }
            WorkloadKind::Deployment => {
                installation.get::<Deployment>(namespace, name).await?.map(Workload::from)
            }
            WorkloadKind::StatefulSet => {
                installation.get::<StatefulSet>(namespace, name).await?.map(Workload::from)
            }
        })
    }
}

impl From<String> for WorkloadName {
    fn from(text: String) -> Self {
        let with_kind = text
            .split_once('/')
            .and_then(|(kind, name)| Some(Self { kind: kind.parse().ok()?, name: name.into() }));
        with_kind.unwrap_or(Self { kind: WorkloadKind::DaemonSet, name: text })
    }
}

impl From<WorkloadName> for String {
    fn from(WorkloadName { kind, name }: WorkloadName) -> Self {
        if kind == WorkloadKind::DaemonSet { name } else { format!("{kind}/{name}") }
    }
}

impl Workload {
    pub fn annotations(&self) -> Option<&BTreeMap<String, String>> {
        self.metadata.annotations.as_ref()
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        write!(f, "{namespace}/{}", self.metadata.name.as_deref().unwrap_or_default())
    }
}

impl From<DaemonSet> for Workload {
    fn from(daemon_set: DaemonSet) -> Self {
        let spec = daemon_set.spec.unwrap_or_default();
        let strategy = spec.update_strategy.unwrap_or_default();
        let pods_wanted = count(daemon_set.status.map(|status| status.desired_number_scheduled));
        let limit = strategy.rolling_update.and_then(|rolling| rolling.max_unavailable);
        Self {
            kind: WorkloadKind::DaemonSet,
            metadata: daemon_set.metadata,
            selector: spec.selector,
            pods_wanted,
            max_unavailable: share_of(pods_wanted, limit, usize::div_ceil),
            min_ready: seconds(spec.min_ready_seconds),
            is_rolled_by_hand: strategy.type_.as_deref() == Some("OnDelete"),
        }
    }
}

impl From<Deployment> for Workload {
    fn from(deployment: Deployment) -> Self {
        let spec = deployment.spec.unwrap_or_default();
        let pods_wanted = count(spec.replicas);
        let limit = spec.strategy.and_then(|strategy| strategy.rolling_update?.max_unavailable);
        Self {
            kind: WorkloadKind::Deployment,
            metadata: deployment.metadata,
            selector: spec.selector,
            pods_wanted,
            max_unavailable: share_of(pods_wanted, limit, usize::div_euclid),
            min_ready: seconds(spec.min_ready_seconds),
            is_rolled_by_hand: false,
        }
    }
}

impl From<StatefulSet> for Workload {
    fn from(stateful_set: StatefulSet) -> Self {
        let spec = stateful_set.spec.unwrap_or_default();
        let strategy = spec.update_strategy.unwrap_or_default();
        let pods_wanted = count(spec.replicas);
        let limit = strategy.rolling_update.and_then(|rolling| rolling.max_unavailable);
        Self {
            kind: WorkloadKind::StatefulSet,
            metadata: stateful_set.metadata,
            selector: spec.selector,
            pods_wanted,
            max_unavailable: share_of(pods_wanted, limit, usize::div_euclid),
            min_ready: seconds(spec.min_ready_seconds),
            is_rolled_by_hand: strategy.type_.as_deref() == Some("OnDelete"),
        }
    }
}

fn count(number: Option<i32>) -> usize {
    number.and_then(|number| number.try_into().ok()).unwrap_or(0)
}

fn seconds(number: Option<i32>) -> Duration {
    Duration::from_secs(count(number) as u64)
}

/// A number of pods or a percentage of `all`, but at least 1. The kinds differ in how they `divide`.
fn share_of(all: usize, limit: Option<IntOrString>, divide: fn(usize, usize) -> usize) -> usize {
    let share = match limit {
        None => 0,
        Some(IntOrString::Int(pods)) => count(Some(pods)),
        Some(IntOrString::String(text)) => {
            let percent = text.strip_suffix('%').and_then(|percent| percent.parse().ok());
            divide(all.saturating_mul(percent.unwrap_or(0)), 100)
        }
    };
    share.max(1)
}
