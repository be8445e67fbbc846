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
        installation::only,
        state::{PodState, Way},
        workload::{WorkloadKind, WorkloadName},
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
    if !must_be_evicted(installation, pod).await? {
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
    let params = EvictParams { delete_options: Some(only(pod)), ..EvictParams::default() };
    match pods.evict(&pod.name, &params).await {
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(None),
        Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(None),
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
async fn must_be_evicted(installation: &Installation, pod: &PodState) -> Result<bool> {
    let current = installation.get::<Pod>(&pod.namespace, &pod.name).await?;
    let Some(current) = current.filter(|current| current.uid().as_ref() == Some(&pod.uid)) else {
        return Ok(false);
    };
    Ok(has_a_budget(installation, &current).await?
        && !is_of_a_preset(installation, &current).await?)
}

/// A preset's agent is replaced as its DaemonSet would do it, which heeds no budget. The preset may have been
/// dropped since, so this is any DaemonSet's pod on a relay that `enroll.accounts` does not name.
async fn is_of_a_preset(installation: &Installation, pod: &Pod) -> Result<bool> {
    let kind = WorkloadName::of(pod).map(|workload| workload.kind);
    if kind != Some(WorkloadKind::DaemonSet) || Way::of(pod) != Some(Way::Relay) {
        return Ok(false);
    }
    let settings = installation.settings().await?.unwrap_or_default();
    let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref());
    Ok(!settings.is_a_workload(&pod.namespace().unwrap_or_default(), account.unwrap_or_default()))
}

async fn has_a_budget(installation: &Installation, pod: &Pod) -> Result<bool> {
    let budgets = installation.api_in::<PodDisruptionBudget>(&pod.namespace().unwrap_or_default());
    let budgets =
        budgets.list(&ListParams::default()).await.or_cannot("list disruption budgets")?;
    let mut selectors = budgets.into_iter().filter_map(|budget| budget.spec?.selector);
    Ok(selectors.any(|selector| {
        let selector = Selector::try_from(selector).ok();
        selector.is_none_or(|selector| selector.matches(pod.labels()))
    }))
}
