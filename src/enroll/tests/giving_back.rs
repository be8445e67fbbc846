//! Which pods are given back next, and what is waited for.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use serde_json::{Value, json};

use super::{HOUR, enrolled, fleet, in_state, node, now, pod, seconds, shared, typed};
use crate::enroll::{
    give_back::plan::next_step,
    state::{NodeState, PodState, Readiness},
    workload::Workload,
};

/// The nodes whose pods are deleted, and what is waited for. Each of `pods` is on a node of its own,
/// numbered from 0: `enrolled`, `enrolled but STATE`, `none`, `just ready`, or an unenrolled pod's state.
fn step(spec: Value, pods: &[&str]) -> (Vec<usize>, String) {
    let mut nodes = Vec::new();
    let mut states = Vec::new();
    for (number, state) in pods.iter().enumerate() {
        let name = number.to_string();
        let (state, is_alive) =
            state.strip_suffix(", dead").map_or((*state, true), |it| (it, false));
        nodes.push(NodeState { is_alive, ..node(&name, HOUR) });
        let just_ready = Readiness::Since(now() - seconds(10));
        states.extend(match (state, state.strip_prefix("enrolled but ")) {
            ("none", _) => None,
            ("enrolled", _) => Some(enrolled(&name)),
            ("just ready", _) => Some(PodState { readiness: just_ready, ..pod("agent", &name) }),
            (_, Some(state)) => Some(in_state(state, enrolled(&name))),
            (state, None) => Some(in_state(state, pod("agent", &name))),
        });
    }
    let daemon_set = json!({
        "metadata": { "namespace": "ns", "name": "agent" },
        "spec": spec,
        "status": { "desiredNumberScheduled": pods.len() },
    });
    let fleet = fleet(nodes, Vec::new(), Vec::new());
    let step = next_step(&typed::<DaemonSet>(daemon_set).into(), &shared(states), &fleet, now());
    (step.delete.iter().map(|pod| pod.node.parse().unwrap()).collect(), step.waits_for.join("; "))
}

fn rolling(max_unavailable: Value) -> Value {
    json!({ "updateStrategy": { "rollingUpdate": { "maxUnavailable": max_unavailable } } })
}

#[test]
fn pods_are_given_back_as_fast_as_their_daemon_set_would_roll() {
    for (limit, at_once) in [(json!(3), 3), (json!("10%"), 6), (json!(0), 1), (json!(null), 1)] {
        assert_eq!(step(rolling(limit), &["enrolled"; 55]).0.len(), at_once);
    }
}

#[test]
fn each_wait_is_named() {
    let on_delete = || json!({ "updateStrategy": { "type": "OnDelete" } });
    let slow = || json!({ "minReadySeconds": 30 });
    let one = || rolling(json!(1));
    let cases: &[(Value, &[&str], &[usize], &str)] = &[
        (one(), &["ready", "enrolled", "enrolled"], &[1], "ns/agent (2 left)"),
        (one(), &["enrolled but terminating", "enrolled"], &[], "ns/agent-0 on 0 (terminating)"),
        (one(), &["none", "enrolled"], &[], "ns/agent to create 1 of its pods"),
        (one(), &["CrashLoopBackOff", "enrolled"], &[], "ns/agent-0 on 0 (CrashLoopBackOff)"),
        (rolling(json!(2)), &["starting", "enrolled", "enrolled"], &[1], "(starting)"),
        (one(), &["enrolled", "enrolled but unready"], &[1], "(2 left)"),
        (slow(), &["just ready", "enrolled"], &[], "ns/agent-0 on 0 to pass its minReadySeconds"),
        (slow(), &["ready", "enrolled"], &[1], "(1 left)"),
        (on_delete(), &["ready", "enrolled"], &[], "OnDelete (1 left, such as ns/agent-1 on 1)"),
        // An enrolled pod on a dead node goes last, unless there are many.
        (one(), &["enrolled, dead", "enrolled"], &[1], "(2 left)"),
        (one(), &["enrolled, dead", "ready"], &[0], "(1 left)"),
        (
            one(),
            &["enrolled, dead", "enrolled, dead", "ready"],
            &[],
            "2 nodes of ns/agent to report",
        ),
        (one(), &["unready, dead", "enrolled"], &[], "ns/agent-0 on 0, whose node does not report"),
        // The last successor is waited for too.
        (one(), &["ready", "none"], &[], "to create 1 of its pods"),
        (one(), &["ready", "starting"], &[], "(starting)"),
    ];
    for (spec, pods, deleted, named) in cases {
        let (nodes, waits_for) = step(spec.clone(), pods);
        assert_eq!(nodes, *deleted, "{pods:?}");
        assert!(waits_for.contains(named), "{pods:?}: {waits_for}");
    }
    for spec in [one(), on_delete()] {
        let done =
            step(spec, &["ready", "just ready", "unready, dead", "enrolled but terminating, dead"]);
        assert_eq!(done, (Vec::new(), String::new()));
    }
}

#[test]
fn deployments_and_stateful_sets_go_at_their_own_pace() {
    let metadata = json!({ "namespace": "ns", "name": "agent" });
    let deployment = |replicas: usize| {
        let strategy = json!({ "rollingUpdate": { "maxUnavailable": "25%" } });
        let spec = json!({ "replicas": replicas, "strategy": strategy });
        Workload::from(typed::<Deployment>(json!({ "metadata": metadata, "spec": spec })))
    };
    let stateful_set = |strategy: &str| {
        let spec = json!({ "replicas": 11, "updateStrategy": { "type": strategy } });
        Workload::from(typed::<StatefulSet>(json!({ "metadata": metadata, "spec": spec })))
    };
    let fleet = fleet(vec![node("n", HOUR)], Vec::new(), Vec::new());
    let evicted_long_ago = PodState { has_ended: true, ..in_state("Evicted", pod("agent", "n")) };
    let unscheduled = in_state("starting", pod("agent", ""));
    for (workload, other, deleted, named) in [
        (deployment(11), evicted_long_ago.clone(), 2, "(11 left)"),
        (deployment(12), unscheduled, 2, "ns/agent- (starting)"),
        (deployment(15), evicted_long_ago.clone(), 0, "the Deployment ns/agent to create 4"),
        (stateful_set("RollingUpdate"), evicted_long_ago.clone(), 1, "(11 left)"),
        (stateful_set("OnDelete"), evicted_long_ago, 0, "OnDelete"),
    ] {
        let pods = [vec![enrolled("n"); 11], vec![other]].concat();
        let step = next_step(&workload, &shared(pods), &fleet, now());
        assert_eq!(step.delete.len(), deleted, "{step:?}");
        assert!(step.waits_for.join("; ").contains(named), "{step:?}");
    }
}

#[test]
fn a_deployment_that_fails_by_itself_does_not_hold_up_the_end() {
    let deployment = json!({ "metadata": {}, "spec": { "replicas": 2 } });
    let workload = Workload::from(typed::<Deployment>(deployment));
    let fleet = fleet(vec![node("n", HOUR)], Vec::new(), Vec::new());
    let failing = in_state("CrashLoopBackOff", pod("agent", "n"));
    let waits = |pods| next_step(&workload, &shared(pods), &fleet, now()).waits_for.len();
    assert_eq!(waits(vec![failing.clone(), in_state("terminating", enrolled("n"))]), 2);
    assert_eq!(waits(vec![failing]), 0);
}
