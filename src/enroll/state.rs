//! What our decisions need to know of a pod or a node. We keep one for each node of the cluster,
//! so they are small. No I/O.

use std::{collections::BTreeMap, fmt, net::IpAddr, time::SystemTime};

use k8s_openapi::{
    api::core::v1::{Node, Pod, PodStatus, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;

use super::{
    names::{ENROLLED, ENROLLED_ON_SERVICE, TRUSTS},
    workload::WorkloadName,
};

#[derive(Clone, Debug)]
pub struct PodState {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub created: SystemTime,
    /// The node that it runs on or is meant for. Empty if there is none yet.
    pub node: String,
    pub address: Option<IpAddr>,
    /// What would replace it.
    pub workload: Option<WorkloadName>,
    pub enrolment: Option<Way>,
    /// The annotation [`TRUSTS`].
    pub trusts: Option<String>,
    pub is_terminating: bool,
    /// It will never run again. Such a pod of a Deployment stays for a long time beside its successor.
    pub has_ended: bool,
    pub containers: Containers,
    pub readiness: Readiness,
}

/// How an enrolled pod reaches us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Relay,
    Service,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Containers {
    /// They have not run yet, and nothing has gone wrong so far.
    Starting,
    Running,
    /// With Kubernetes' reason, such as `ImagePullBackOff`.
    Stuck(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    NotYet,
    Since(SystemTime),
    Lost,
}

#[derive(Clone, Debug)]
pub struct NodeState {
    pub name: String,
    pub created: SystemTime,
    /// Whether its kubelet runs pods, and reports on them.
    pub is_alive: bool,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

impl PodState {
    pub const UNSCHEDULABLE: &str = "Unschedulable";

    pub fn of(pod: &Pod) -> Self {
        let no_status = PodStatus::default();
        let status = pod.status.as_ref().unwrap_or(&no_status);
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
            created: time_of(pod.metadata.creation_timestamp.as_ref()),
            node: node_of(pod).unwrap_or_default().into(),
            address: status.pod_ip.as_ref().and_then(|address| address.parse().ok()),
            workload: WorkloadName::of(pod),
            enrolment: Way::of(pod),
            has_ended: has_ended(pod),
            trusts: pod.annotations().get(TRUSTS).cloned(),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            containers: Containers::of(status),
            readiness: Readiness::of(status),
        }
    }

    pub fn is_enrolled(&self) -> bool {
        self.enrolment.is_some()
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.readiness, Readiness::Since(_))
    }

    /// Why it is not ready, in a few words.
    pub fn trouble(&self) -> &str {
        match &self.containers {
            _ if self.is_terminating => "terminating",
            Containers::Starting => "starting",
            Containers::Running => "running, but not ready",
            Containers::Stuck(reason) => reason,
        }
    }
}

impl Way {
    pub fn of(pod: &Pod) -> Option<Self> {
        [Self::Relay, Self::Service].into_iter().find(|way| pod.labels().contains_key(way.label()))
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Relay => ENROLLED,
            Self::Service => ENROLLED_ON_SERVICE,
        }
    }
}

impl fmt::Display for PodState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)?;
        if !self.node.is_empty() {
            write!(f, " on {}", self.node)?;
        }
        Ok(())
    }
}

impl Containers {
    fn of(status: &PodStatus) -> Self {
        if let Some(phase @ ("Failed" | "Succeeded")) = status.phase.as_deref() {
            return Self::Stuck(status.reason.as_deref().unwrap_or(phase).into());
        }
        let mut conditions = status.conditions.iter().flatten();
        if conditions.any(|one| one.reason.as_deref() == Some(PodState::UNSCHEDULABLE)) {
            return Self::Stuck(PodState::UNSCHEDULABLE.into());
        }
        let containers = status.container_statuses.as_deref().unwrap_or_default();
        let mut all_run = !containers.is_empty();
        for container in containers {
            let state = container.state.clone().unwrap_or_default();
            if state.running.is_some() {
                continue;
            }
            all_run = false;
            let waiting = state.waiting.and_then(|waiting| waiting.reason);
            let ended = state.terminated.and_then(|ended| ended.reason);
            let reason = waiting.or(ended).unwrap_or_else(|| "Error".into());
            let is_being_created = matches!(&*reason, "ContainerCreating" | "PodInitializing");
            if !is_being_created || container.restart_count > 0 {
                return Self::Stuck(reason);
            }
        }
        if all_run { Self::Running } else { Self::Starting }
    }
}

impl Readiness {
    fn of(status: &PodStatus) -> Self {
        let mut conditions = status.conditions.iter().flatten();
        let Some(ready) = conditions.find(|condition| condition.type_ == "Ready") else {
            return Self::NotYet;
        };
        let changed = time_of(ready.last_transition_time.as_ref());
        if ready.status == "True" {
            return Self::Since(changed);
        }
        // The kubelet's first report sets the conditions' times, and then the start time.
        if changed <= time_of(status.start_time.as_ref()) { Self::NotYet } else { Self::Lost }
    }
}

impl NodeState {
    pub fn of(node: &Node) -> Self {
        let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let is_alive = conditions.filter(|condition| condition.type_ == "Ready").any(|ready| {
            // A node is not Ready before its CNI agent has started, which a broken relay may be
            // preventing. Only the kubelet's message tells this from a failed container runtime.
            let message = ready.message.as_deref().unwrap_or_default();
            let awaits_network = ready.status == "False" && message.contains("NetworkReady=false");
            ready.status == "True" || awaits_network
        });
        Self {
            name: node.name_any(),
            created: time_of(node.metadata.creation_timestamp.as_ref()),
            is_alive,
            labels: node.labels().clone(),
            taints: node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default(),
        }
    }
}

/// The node that a pod is bound to or, before that, the one that the DaemonSet controller made it for.
pub fn node_of(pod: &Pod) -> Option<&str> {
    let spec = pod.spec.as_ref()?;
    if let Some(name) = &spec.node_name {
        return Some(name);
    }
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
    let mut names = required.node_selector_terms.iter().map(|term| {
        let field = term.match_fields.as_ref()?.first()?;
        match (&*field.key, &*field.operator, field.values.as_deref()?) {
            ("metadata.name", "In", [name]) => Some(name.as_str()),
            _ => None,
        }
    });
    let first = names.next()??;
    names.all(|name| name == Some(first)).then_some(first)
}

/// Whether it will never run again, as after an eviction or its node's shutdown.
pub fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Failed" | "Succeeded"))
}

/// The number of a port that a pod declares by name.
pub fn port_of(pod: &Pod, name: &str) -> Option<u16> {
    let containers = &pod.spec.as_ref()?.containers;
    let mut ports = containers.iter().flat_map(|container| container.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some(name))?;
    port.container_port.try_into().ok()
}

fn time_of(time: Option<&Time>) -> SystemTime {
    time.map_or(SystemTime::UNIX_EPOCH, |time| time.0.into())
}
