//! Which nodes are repaired, when, and how fast.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::{HOUR, enrolled, fleet, in_state, node, relays, seconds};
use crate::enroll::{
    certificates::SigningCa,
    fleet::Fleet,
    repair::plan::{Cause, LOOK_INTERVAL, RepairQueue, cut_off},
    state::{NodeState, PodState},
};

#[test]
fn a_pod_is_cut_off_only_if_its_relay_is_absent_cannot_run_or_never_worked() {
    let cannot_run = |why: &str| Some(Cause::RelayCannotRun(why.into()));
    // The node's age when its relays were created, and their states.
    let cases: &[(u64, &[&str], Option<Cause>)] = &[
        (3600, &["ready"], None),
        (3600, &["unready"], None),
        (3600, &["never ready"], None),
        (3600, &["ready", "ErrImagePull"], None),
        (3600, &["terminating", "never ready"], None),
        (1, &["unready"], None),
        (1, &["never ready"], Some(Cause::RelayNeverWorked)),
        (3600, &[], Some(Cause::NoRelay)),
        (3600, &["terminating"], Some(Cause::NoRelay)),
        (3600, &["starting"], cannot_run("starting")),
        (3600, &["CrashLoopBackOff"], cannot_run("CrashLoopBackOff")),
    ];
    for (age, states, expected) in cases {
        let fleet = fleet(vec![node("n", seconds(*age))], relays("n", states), vec![enrolled("n")]);
        assert_eq!(cause_in(&fleet, None), *expected, "{age} {states:?}");
    }
}

#[test]
fn a_pod_that_nothing_would_replace_or_that_is_leaving_is_not_deleted() {
    let orphan = PodState { workload: None, ..enrolled("n") };
    let leaving = PodState { is_terminating: true, ..enrolled("n") };
    let fleet = fleet(vec![node("n", HOUR)], Vec::new(), vec![orphan, leaving]);
    assert_eq!(cause_in(&fleet, None), None);
}

#[test]
fn only_a_daemon_sets_pod_is_deleted_while_it_is_ready() {
    for (workload, state, is_deleted) in [
        ("agent", "ready", true),
        ("StatefulSet/database", "ready", false),
        ("Deployment/ingress", "ready", false),
        ("Deployment/ingress", "CrashLoopBackOff", true),
    ] {
        let pod = PodState { workload: Some(workload.to_owned().into()), ..enrolled("n") };
        let fleet = fleet(vec![node("n", HOUR)], Vec::new(), vec![in_state(state, pod)]);
        assert_eq!(cause_in(&fleet, None).is_some(), is_deleted, "{workload} {state}");
    }
}

#[test]
fn a_pod_that_was_never_given_the_relays_ca_is_cut_off() {
    for (trusts, ca_is_newer, expected) in [
        (Some("cluster,old"), false, Some(Cause::RelayNotTrusted)),
        (Some("cluster,old,new"), true, None),
        (None, true, Some(Cause::RelayNotTrusted)),
        (None, false, None),
    ] {
        let pod = PodState { trusts: trusts.map(String::from), ..enrolled("n") };
        let valid_from = if ca_is_newer { pod.created + HOUR } else { pod.created - HOUR };
        let relay_ca = SigningCa { fingerprint: "new".into(), valid_from };
        let fleet = fleet(vec![node("n", HOUR)], relays("n", &["ready"]), vec![pod]);
        assert_eq!(cause_in(&fleet, Some(&relay_ca)), expected);
        assert_eq!(cause_in(&fleet, None), None);
    }
}

fn cause_in(fleet: &Fleet, relay_ca: Option<&SigningCa>) -> Option<Cause> {
    let (node, host) = fleet.live_hosts().next().unwrap();
    cut_off(node, host, relay_ca).pop().map(|(_, cause)| cause)
}

/// A length in seconds, and the states of a node's relays. In their place, `outage` means that we
/// cannot look, and `dead` that its kubelet is silent.
type Phase<'a> = (u64, &'a [&'a str]);

/// The second of the first repair, as one node goes through phases.
fn first_repair(phases: &[Phase<'_>]) -> Option<u64> {
    let start = Instant::now();
    let mut queue = RepairQueue::default();
    let mut elapsed = 0;
    for (length, states) in phases {
        let node = NodeState { is_alive: *states != ["dead"], ..node("n", HOUR) };
        let fleet = fleet(vec![node], relays("n", states), vec![enrolled("n")]);
        for second in (elapsed..elapsed + length).step_by(LOOK_INTERVAL.as_secs() as usize) {
            if *states != ["outage"] && queue.look(&fleet, None, start + seconds(second)) == ["n"] {
                return Some(second);
            }
        }
        elapsed += length;
    }
    None
}

#[test]
fn a_node_is_repaired_after_a_minute_without_a_relay_and_not_for_a_passing_trouble() {
    const READY: &[&str] = &["ready"];
    const CRASHED: &[&str] = &["CrashLoopBackOff"];
    let cases: &[(&str, &[Phase<'_>], Option<u64>)] = &[
        ("a bad image", &[(20, READY), (300, &["ImagePullBackOff"])], Some(80)),
        ("the DaemonSet is deleted", &[(300, &[])], Some(60)),
        (
            "a crash loop",
            &[(20, CRASHED), (5, READY), (30, CRASHED), (10, READY), (80, CRASHED)],
            Some(65),
        ),
        (
            "two crashes, far apart",
            &[(10, CRASHED), (120, READY), (10, CRASHED), (300, READY)],
            None,
        ),
        ("a reboot", &[(40, READY), (200, &["dead"]), (45, &["Unknown"]), (300, READY)], None),
        (
            "a reboot during a crash",
            &[(40, CRASHED), (30, &["dead"]), (40, CRASHED), (99, READY)],
            None,
        ),
        (
            "a roll",
            &[(120, &["ready", "starting"]), (15, &["terminating", "ready"]), (99, READY)],
            None,
        ),
        ("an outage", &[(10, READY), (180, &["outage"]), (90, &["unready"]), (99, READY)], None),
        ("stale statuses", &[(10, CRASHED), (180, &["outage"]), (55, CRASHED), (99, READY)], None),
        ("a short outage", &[(30, CRASHED), (30, &["outage"]), (55, CRASHED), (99, READY)], None),
        (
            "a fault that outlasts one",
            &[(10, CRASHED), (180, &["outage"]), (99, CRASHED)],
            Some(250),
        ),
    ];
    for (what, phases, expected) in cases {
        assert_eq!(first_repair(phases), *expected, "{what}");
    }
}

#[test]
fn two_thousand_broken_nodes_are_repaired_at_120_a_minute() {
    let names = Vec::from_iter((0..2000).map(|number| format!("node-{number:04}")));
    // Deleting these nodes' pods fails every time, which must not hold up the others.
    let unrepairable = &names[..50];
    let start = Instant::now();
    let mut queue = RepairQueue::default();
    let mut attempted = BTreeSet::new();
    let mut by_minute = Vec::new();
    for second in (0..18 * 60).step_by(LOOK_INTERVAL.as_secs() as usize) {
        let broken = names.iter().filter(|name| !attempted.contains(*name)).chain(unrepairable);
        let broken = BTreeSet::from_iter(broken);
        let nodes = broken.iter().map(|name| node(name, HOUR)).collect();
        let fleet = fleet(nodes, Vec::new(), broken.iter().map(|name| enrolled(name)).collect());
        attempted.extend(queue.look(&fleet, None, start + seconds(second)));
        if second % 60 == 55 {
            by_minute.push(attempted.len());
        }
    }
    for (minute, nodes) in [(1, 0), (2, 120), (3, 240), (10, 1080), (17, 1920), (18, 2000)] {
        assert_eq!(by_minute[minute - 1], nodes, "after {minute} minutes");
    }
}
