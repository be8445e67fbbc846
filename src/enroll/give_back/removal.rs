//! Taking one enrolled pod away, within its disruption budget if it has one.

use anyhow::Result;
use http::StatusCode;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    ResourceExt,
    api::{EvictParams, ListParams},
    core::{Selector, SelectorExt},
};
use tracing::info;

use crate::{
    enroll::{
        Installation,
        state::{PodState, Way},
        workload::WorkloadKind,
    },
    upstream::client::{OrCannot, has_status},
};

/// No policy can confine evictions to enrolled pods, so the account that always runs does not have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    DeleteOnly,
    MayEvict,
}

/// Returns what must be waited for, if the pod cannot go now.
pub async fn take_away(
    installation: &Installation,
    pod: &PodState,
    rights: Rights,
) -> Result<Option<String>> {
    // A node's agent is replaced as its DaemonSet would do it, which heeds no budget.
    let is_of_a_daemon_set =
        pod.workload.as_ref().is_some_and(|workload| workload.kind == WorkloadKind::DaemonSet);
    let is_an_agent = is_of_a_daemon_set && pod.enrolment == Some(Way::Relay);
    if is_an_agent || !has_a_budget(installation, pod).await? {
        if installation.delete_pod(pod).await? {
            info!(%pod, "giving back");
        }
        return Ok(None);
    }
    if rights == Rights::DeleteOnly {
        return Ok(Some(format!(
            "an uninstall to evict the pod {pod}, which has a disruption budget, or you to restart it"
        )));
    }
    let pods = installation.api_in::<Pod>(&pod.namespace);
    match pods.evict(&pod.name, &EvictParams::default()).await {
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(None),
        Err(error) if has_status(&error, StatusCode::TOO_MANY_REQUESTS) => {
            Ok(Some(format!("the disruption budget of the pod {pod} to allow its eviction")))
        }
        // One pod that cannot be evicted must not hold up other workloads.
        evicted => match evicted.or_cannot("evict it") {
            Ok(_) => {
                info!(%pod, "giving back");
                Ok(None)
            }
            Err(error) => Ok(Some(format!("you to restart the pod {pod}, as we {error}"))),
        },
    }
}

/// It is false if that very pod is gone, since deleting it then does nothing.
async fn has_a_budget(installation: &Installation, pod: &PodState) -> Result<bool> {
    let current = installation.get::<Pod>(&pod.namespace, &pod.name).await?;
    let Some(current) = current.filter(|current| current.uid().as_ref() == Some(&pod.uid)) else {
        return Ok(false);
    };
    let budgets = installation.api_in::<PodDisruptionBudget>(&pod.namespace);
    let budgets =
        budgets.list(&ListParams::default()).await.or_cannot("list disruption budgets")?;
    let mut selectors = budgets.into_iter().filter_map(|budget| budget.spec?.selector);
    Ok(selectors.any(|selector| {
        let selector = Selector::try_from(selector).ok();
        selector.is_none_or(|selector| selector.matches(current.labels()))
    }))
}
