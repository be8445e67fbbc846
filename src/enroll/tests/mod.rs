//! The decisions, as tables of cases. None needs a cluster.

mod admission;
mod findings;
mod giving_back;
mod publishing;
mod repairs;
mod workloads;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    fleet::Fleet,
    state::{Containers, NodeState, PodState, Readiness, Way},
};

const HOUR: Duration = Duration::from_secs(3600);
const OUR_ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + 1000 * HOUR
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn node(name: &str, age: Duration) -> NodeState {
    let labels = json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": OUR_ARCHITECTURE });
    NodeState {
        name: name.into(),
        created: now() - age,
        is_alive: true,
        labels: typed(labels),
        taints: Vec::new(),
    }
}

/// A pod of the DaemonSet `owner` that has been ready for an hour.
fn pod(owner: &str, node: &str) -> PodState {
    PodState {
        namespace: "ns".into(),
        name: format!("{owner}-{node}"),
        uid: format!("{owner}-{node}"),
        created: now(),
        node: node.into(),
        address: None,
        workload: Some(owner.to_owned().into()),
        enrolment: None,
        has_ended: false,
        trusts: None,
        is_terminating: false,
        containers: Containers::Running,
        readiness: Readiness::Since(now() - HOUR),
    }
}

fn enrolled(node: &str) -> PodState {
    PodState { enrolment: Some(Way::Relay), ..pod("agent", node) }
}

/// `state` is `ready`, `starting`, `never ready`, `unready`, `terminating`, or why it is stuck.
fn in_state(state: &str, pod: PodState) -> PodState {
    let (containers, readiness) = match state {
        "ready" => return pod,
        "terminating" => return PodState { is_terminating: true, ..pod },
        "starting" => (Containers::Starting, Readiness::NotYet),
        "never ready" => (Containers::Running, Readiness::NotYet),
        "unready" => (Containers::Running, Readiness::Lost),
        reason => (Containers::Stuck(reason.into()), Readiness::Lost),
    };
    PodState { containers, readiness, ..pod }
}

fn relays(node: &str, states: &[&str]) -> Vec<PodState> {
    states.iter().map(|state| in_state(state, pod("relay", node))).collect()
}

fn fleet(nodes: Vec<NodeState>, relays: Vec<PodState>, enrolled: Vec<PodState>) -> Fleet {
    Fleet::new(shared(nodes), shared(relays), shared(enrolled))
}

fn shared<T>(all: Vec<T>) -> Vec<Arc<T>> {
    all.into_iter().map(Arc::new).collect()
}

#[test]
fn a_pods_status_is_read_as_the_kubelet_writes_it() {
    let container = |restarts: u32, state: Value| json!({ "containerStatuses": [{ "restartCount": restarts, "state": state }] });
    let waiting = |reason: &str| json!({ "waiting": { "reason": reason } });
    let stuck = |reason: &str| Containers::Stuck(reason.into());
    let unschedulable =
        json!({ "type": "PodScheduled", "status": "False", "reason": "Unschedulable" });
    for (status, expected) in [
        (json!({ "phase": "Pending" }), Containers::Starting),
        (container(0, waiting("ContainerCreating")), Containers::Starting),
        (container(3, json!({ "running": {} })), Containers::Running),
        (container(1, waiting("ContainerCreating")), stuck("ContainerCreating")),
        (container(0, waiting("ErrImagePull")), stuck("ErrImagePull")),
        (container(2, json!({ "terminated": { "reason": "OOMKilled" } })), stuck("OOMKilled")),
        (json!({ "conditions": [unschedulable] }), stuck("Unschedulable")),
        (json!({ "phase": "Failed", "reason": "Evicted" }), stuck("Evicted")),
    ] {
        assert_eq!(PodState::of(&typed(json!({ "status": status }))).containers, expected);
    }

    let readiness = |status: &str, second: u32| {
        let changed = format!("1970-01-01T00:00:0{second}Z");
        let ready = json!({ "type": "Ready", "status": status, "lastTransitionTime": changed });
        let status = json!({ "startTime": "1970-01-01T00:00:02Z", "conditions": [ready] });
        PodState::of(&typed(json!({ "status": status }))).readiness
    };
    assert_eq!(readiness("False", 2), Readiness::NotYet);
    assert_eq!(readiness("True", 5), Readiness::Since(SystemTime::UNIX_EPOCH + seconds(5)));
    assert_eq!(readiness("False", 9), Readiness::Lost);
}

#[test]
fn a_node_that_only_waits_for_its_cni_agent_is_alive() {
    let no_network =
        "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady";
    for (status, message, is_alive) in [
        ("True", "", true),
        ("False", no_network, true),
        ("False", "container runtime is down", false),
        ("Unknown", no_network, false),
    ] {
        let ready = json!({ "type": "Ready", "status": status, "message": message });
        let node = NodeState::of(&typed(json!({ "status": { "conditions": [ready] } })));
        assert_eq!(node.is_alive, is_alive, "{status} {message}");
    }
}
