//! Which nodes to repair, and when. No I/O and no clock.
//!
//! Restarting a CNI agent has a price, and helps only if we are what keeps it from the apiserver.
//! So a relay that runs but has lost its way is left alone: the agent might fare no better direct.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::enroll::{
    certificates::SigningCa,
    decision::NEW_NODE_AGE,
    fleet::{Fleet, Host},
    state::{Containers, NodeState, PodState, Readiness},
    workload::WorkloadKind,
};

/// Long enough for a node to reboot, and for its kubelet to report after an outage.
pub const REPAIR_AFTER: Duration = Duration::from_secs(60);

/// Together, 120 nodes a minute. Each repair sends an agent's lists to the apiservers.
pub const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const NODES_PER_LOOK: usize = 10;

/// We look only while an apiserver answers. After a longer gap, the statuses that we saw were stale.
const MAX_GAP: Duration = LOOK_INTERVAL.saturating_mul(4);

/// What cuts an enrolled pod off from the apiservers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    NoRelay,
    RelayCannotRun(String),
    /// The pod was enrolled on trust, as its node joined.
    RelayNeverWorked,
    /// Our CA and the relay's certificate were both lost, and made anew.
    RelayNotTrusted,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRelay => write!(f, "its node has no relay"),
            Self::RelayCannotRun(why) => write!(f, "the relay on its node does not run: {why}"),
            Self::RelayNeverWorked => write!(f, "the relay on its node has never been ready"),
            Self::RelayNotTrusted => write!(f, "it does not trust the relay's new CA"),
        }
    }
}

/// The pods of a node that are cut off, and that their workload would replace.
pub fn cut_off(
    node: &NodeState,
    host: &Host,
    relay_ca: Option<&SigningCa>,
) -> Vec<(Arc<PodState>, Cause)> {
    let relay_fault = relay_fault(node, host);
    let cause = |pod: &PodState| {
        let trusts_the_relay = relay_ca.is_none_or(|ca| ca.is_trusted_by(pod));
        relay_fault.clone().or((!trusts_the_relay).then_some(Cause::RelayNotTrusted))
    };
    let pods = host.enrolled.iter().filter(|pod| may_be_deleted(pod));
    pods.filter_map(|pod| Some((pod.clone(), cause(pod)?))).collect()
}

/// A repair heeds no disruption budget. That is right for a node's agent, but a database that happens to be
/// enrolled must not lose all its working members at once.
fn may_be_deleted(pod: &PodState) -> bool {
    let Some(workload) = &pod.workload else { return false };
    !pod.is_terminating && (workload.kind == WorkloadKind::DaemonSet || !pod.is_ready())
}

fn relay_fault(node: &NodeState, host: &Host) -> Option<Cause> {
    let fault = |relay: &Arc<PodState>| {
        if relay.containers != Containers::Running {
            return Some(Cause::RelayCannotRun(relay.trouble().into()));
        }
        let is_the_first = relay.created < node.created + NEW_NODE_AGE;
        (is_the_first && relay.readiness == Readiness::NotYet).then_some(Cause::RelayNeverWorked)
    };
    // One relay that works is enough.
    let faults = host.relays.iter().map(fault).collect::<Option<Vec<_>>>()?;
    Some(faults.into_iter().next().unwrap_or(Cause::NoRelay))
}

/// Remembers since when each node has been broken.
#[derive(Default)]
pub struct RepairQueue {
    broken: BTreeMap<String, Broken>,
    last_look: Option<Instant>,
}

struct Broken {
    since: Instant,
    last_seen: Instant,
    last_attempt: Option<Instant>,
}

impl RepairQueue {
    /// Call it every [`LOOK_INTERVAL`]. Returns the nodes to repair now.
    pub fn look(
        &mut self,
        fleet: &Fleet,
        relay_ca: Option<&SigningCa>,
        now: Instant,
    ) -> Vec<String> {
        if self.last_look.replace(now).is_some_and(|last| now - last > MAX_GAP) {
            self.broken.clear();
        }
        // A relay that crashes in a loop is seen running now and then, which does not end its fault.
        self.broken.retain(|node, was| fleet.is_alive(node) && now - was.last_seen < REPAIR_AFTER);
        for (node, host) in fleet.live_hosts() {
            if !cut_off(node, host, relay_ca).is_empty() {
                let new = Broken { since: now, last_seen: now, last_attempt: None };
                self.broken.entry(node.name.clone()).or_insert(new).last_seen = now;
            }
        }

        let is_due =
            |broken: &Broken| broken.last_seen == now && now - broken.since >= REPAIR_AFTER;
        let mut due = Vec::from_iter(self.broken.iter_mut().filter(|(_, broken)| is_due(broken)));
        // Nodes whose repair fails must not hold up the others.
        due.sort_by_key(|(_, broken)| (broken.last_attempt, broken.since));
        let mut chosen = Vec::new();
        for (node, broken) in due.into_iter().take(NODES_PER_LOOK) {
            broken.last_attempt = Some(now);
            chosen.push(node.clone());
        }
        chosen
    }

    /// How many nodes had pods that were cut off at the last look.
    pub fn broken_nodes(&self) -> usize {
        self.broken.values().filter(|broken| Some(broken.last_seen) == self.last_look).count()
    }
}
