//! Which of a workload's enrolled pods to delete next, and what to wait for. No I/O and no clock.
//!
//! The answer depends only on what is in the cluster. So a give-back can be stopped and started at
//! any moment, and two that run at once choose the same pods.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use crate::enroll::{
    fleet::Fleet,
    state::{PodState, Readiness},
    workload::{Workload, WorkloadKind},
};

#[derive(Debug, Default)]
pub struct GiveBackStep {
    pub delete: Vec<Arc<PodState>>,
    /// Empty once every pod has been given back, and its successor is available.
    pub waits_for: Vec<String>,
}

/// `pods` are all of the workload's, enrolled or not.
pub fn next_step(
    workload: &Workload,
    pods: &[Arc<PodState>],
    fleet: &Fleet,
    now: SystemTime,
) -> GiveBackStep {
    let Workload { kind, pods_wanted, max_unavailable, min_ready, .. } = *workload;
    let name = workload.to_string();
    let mut pods = pods.to_vec();
    pods.retain(|pod| !pod.has_ended);
    // Deleting a pod that is not ready costs nothing, so those go first.
    pods.sort_by_key(|pod| (pod.is_ready(), pod.name.clone()));
    let (enrolled, others): (Vec<_>, Vec<_>) =
        pods.iter().cloned().partition(|pod| pod.is_enrolled() && !pod.is_terminating);

    let is_alive = |pod: &PodState| pod.node.is_empty() || fleet.is_alive(&pod.node);
    let any_is_left_alive = enrolled.iter().any(|pod| is_alive(pod));

    let mut waits_for = Vec::new();
    for pod in &others {
        if !is_alive(pod) {
            // It may be a successor that has taken its node off the network. An enrolled one stays
            // terminating until the node is back, and is then not started again.
            if !pod.is_enrolled() && any_is_left_alive {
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
    let present = match kind {
        WorkloadKind::DaemonSet => BTreeSet::from_iter(pods.iter().map(|pod| &pod.node)).len(),
        WorkloadKind::Deployment | WorkloadKind::StatefulSet => pods.len(),
    };
    let missing = pods_wanted.saturating_sub(present);
    let unavailable = waits_for.len() + missing;
    if missing > 0 {
        waits_for.push(format!("the {kind} {name} to create {missing} of its pods"));
    }
    let Some(first) = enrolled.first() else {
        // Only a node's agent leaves something behind that needs us until its successor has run. Any
        // other successor may be failing for reasons of its own.
        let is_leaving = |pod: &Arc<PodState>| pod.is_enrolled() && is_alive(pod);
        if kind != WorkloadKind::DaemonSet && !others.iter().any(is_leaving) {
            waits_for.clear();
        }
        return GiveBackStep { delete: Vec::new(), waits_for };
    };

    let left = enrolled.len();
    // Its owner may be holding a new template back, which our deletions would roll out.
    if workload.is_rolled_by_hand {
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
    let dead = pods.iter().filter(|pod| pod.is_enrolled() && !is_alive(pod)).count();
    let are_many = dead > max_unavailable.max(pods_wanted / 10);
    if are_many {
        waits_for.push(format!("{dead} nodes of {name} to report again, or to be deleted"));
    }
    if are_many || any_is_left_alive {
        candidates.retain(|pod| is_alive(pod));
    }
    candidates.truncate(max_unavailable.saturating_sub(unavailable));
    GiveBackStep { delete: candidates, waits_for }
}

/// Nothing would replace such a pod, and its node may need it.
pub fn wait_for_orphan(pod: &PodState) -> String {
    format!("you to delete the enrolled pod {pod}, which nothing would replace")
}
