//! Which of a DaemonSet's enrolled pods to delete next, and what to wait for. No I/O and no clock.
//!
//! The answer depends only on what is in the cluster. So a give-back can be stopped and started at
//! any moment, and two that run at once choose the same pods.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::{api::apps::v1::DaemonSet, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;

use crate::enroll::{
    fleet::Fleet,
    state::{PodState, Readiness},
};

#[derive(Debug, Default)]
pub struct GiveBackStep {
    pub delete: Vec<Arc<PodState>>,
    /// Empty once every pod has been given back, and its successor is available.
    pub waits_for: Vec<String>,
}

/// `pods` are all of the DaemonSet's, enrolled or not.
pub fn next_step(
    daemon_set: &DaemonSet,
    pods: &[Arc<PodState>],
    fleet: &Fleet,
    now: SystemTime,
) -> GiveBackStep {
    let name = format!("{}/{}", daemon_set.namespace().unwrap_or_default(), daemon_set.name_any());
    let spec = daemon_set.spec.clone().unwrap_or_default();
    let min_ready = Duration::from_secs(spec.min_ready_seconds.unwrap_or(0).unsigned_abs().into());
    let mut pods = pods.to_vec();
    // Deleting a pod that is not ready costs nothing, so those go first.
    pods.sort_by_key(|pod| (pod.is_ready(), pod.name.clone()));
    let (enrolled, others): (Vec<_>, Vec<_>) =
        pods.iter().cloned().partition(|pod| pod.is_enrolled && !pod.is_terminating);

    let is_alive = |pod: &PodState| fleet.is_alive(&pod.node);
    let any_is_left_alive = enrolled.iter().any(|pod| is_alive(pod));

    let mut waits_for = Vec::new();
    for pod in &others {
        if !is_alive(pod) {
            // It may be a successor that has taken its node off the network. An enrolled one stays
            // terminating until the node is back, and is then not started again.
            if !pod.is_enrolled && any_is_left_alive {
                waits_for.push(format!("the pod {pod}, whose node does not report"));
            }
            continue;
        }
        match pod.readiness {
            Readiness::Since(since) if !pod.is_terminating => {
                if !min_ready.is_zero() && now < since + min_ready {
                    waits_for.push(format!("the pod {pod} to pass its minReadySeconds"));
                }
            }
            _ => waits_for.push(format!("the pod {pod} ({})", pod.trouble())),
        }
    }
    let nodes_with_a_pod = BTreeSet::from_iter(pods.iter().map(|pod| &pod.node)).len();
    let missing = nodes_wanted(daemon_set).saturating_sub(nodes_with_a_pod);
    let unavailable = waits_for.len() + missing;
    if missing > 0 {
        waits_for.push(format!("the DaemonSet {name} to create {missing} of its pods"));
    }
    let Some(first) = enrolled.first() else {
        return GiveBackStep { delete: Vec::new(), waits_for };
    };

    let left = enrolled.len();
    let strategy = spec.update_strategy.and_then(|strategy| strategy.type_);
    // Its owner may be holding a new template back, which our deletions would roll out.
    if strategy.as_deref() == Some("OnDelete") {
        let request = format!(
            "you to delete the enrolled pods of {name}, whose update strategy is OnDelete \
             ({left} left, such as {first})"
        );
        waits_for.insert(0, request);
        return GiveBackStep { delete: Vec::new(), waits_for };
    }
    waits_for.push(format!("the enrolled pods of {name} ({left} left)"));

    let mut candidates = enrolled;
    // Pods on dead nodes all restart when those are back. If they are many, as in a partition, we wait.
    let dead = pods.iter().filter(|pod| pod.is_enrolled && !is_alive(pod)).count();
    let are_many = dead > max_unavailable(daemon_set).max(nodes_wanted(daemon_set) / 10);
    if are_many {
        waits_for.push(format!("{dead} nodes of {name} to report again, or to be deleted"));
    }
    if are_many || any_is_left_alive {
        candidates.retain(|pod| is_alive(pod));
    }
    candidates.truncate(max_unavailable(daemon_set).saturating_sub(unavailable));
    GiveBackStep { delete: candidates, waits_for }
}

/// Nothing would replace such a pod, and its node may need it.
pub fn wait_for_orphan(pod: &PodState) -> String {
    format!("you to delete the enrolled pod {pod}, which no DaemonSet would replace")
}

fn nodes_wanted(daemon_set: &DaemonSet) -> usize {
    let status = daemon_set.status.as_ref();
    status.and_then(|status| status.desired_number_scheduled.try_into().ok()).unwrap_or(0)
}

/// A DaemonSet that rolls by surge allows none, but we cannot surge, so it gets one.
fn max_unavailable(daemon_set: &DaemonSet) -> usize {
    let limit = || {
        let strategy = daemon_set.spec.as_ref()?.update_strategy.as_ref()?;
        match strategy.rolling_update.as_ref()?.max_unavailable.as_ref()? {
            IntOrString::Int(pods) => usize::try_from(*pods).ok(),
            IntOrString::String(text) => {
                let percent: usize = text.strip_suffix('%')?.parse().ok()?;
                Some(percent.checked_mul(nodes_wanted(daemon_set))?.div_ceil(100))
            }
        }
    };
    limit().unwrap_or(1).max(1)
}
