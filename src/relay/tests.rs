//! The router against scripted peers, on a paused clock.

mod script;

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use futures_util::{FutureExt, future::join_all};
use tokio::time::sleep;

use self::script::{Conduct, Node, by_name};
use super::{complaints::Complaints, metrics::PeerKind, router::ranked};
use crate::{
    testing::{millis, seconds, timed, until},
    upstream::directory::Replica,
};

/// The peers that this many agents reach when they connect at once.
async fn reached_by(agents: usize, node: &Node) -> BTreeSet<SocketAddr> {
    join_all((0..agents).map(|_| node.reached())).await.into_iter().collect()
}

#[test]
fn nodes_spread_evenly_and_only_those_of_a_lost_replica_move() {
    let replicas = ["a", "b", "c"]
        .map(|name| Replica { name: name.into(), address: ([192, 0, 2, 1], 7443).into() });
    let first = |node: usize, replicas| ranked(&format!("node-{node}"), replicas)[0].name.clone();
    let on_c = Vec::from_iter((0..3000).filter(|node| first(*node, &replicas) == "c"));
    let moved = Vec::from_iter(
        (0..3000).filter(|node| first(*node, &replicas) != first(*node, &replicas[..2])),
    );
    assert!((900..1100).contains(&on_c.len()));
    assert_eq!(moved, on_c);
}

#[tokio::test(start_paused = true)]
async fn silent_replicas_cost_one_timeout_together() {
    let node = Node::new(4, 1);
    node.set(&node.replicas[..3], Conduct::DropsEverything);
    let (reached, took) = timed(async { node.start().await.reached().await }).await;
    assert_eq!(reached, Node::new(4, 1).replicas[3]);
    assert_eq!(took, seconds(2));
}

#[tokio::test(start_paused = true)]
async fn silence_cuts_open_connections_and_a_drain_does_not() {
    let node = Node::new(3, 1).start().await;
    let (reached, on_first) = node.connect().await;
    assert_eq!(reached, node.replicas[0]);
    node.set(&node.replicas[..1], Conduct::EndsChecks);
    until("it moves on", || node.chosen() == Some(node.replicas[1])).await;

    let (_, on_second) = node.connect().await;
    node.set(&node.replicas[1..2], Conduct::DropsEverything);
    let ((), took) = timed(on_second.route.fell_silent.cancelled()).await;
    assert!(took <= millis(4500), "{took:?}");
    assert_eq!(node.reached().await, node.replicas[2]);
    assert!(!on_first.route.fell_silent.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn connections_return_to_a_better_replica() {
    let node = Node::new(2, 1);
    node.set(&node.replicas, Conduct::Refuses);
    let node = node.start().await;
    let mut expected = node.apiservers[0];
    for better in [node.replicas[1], node.replicas[0]] {
        let (reached, passage) = node.connect().await;
        assert_eq!(reached, expected);
        sleep(seconds(600)).await;
        assert!(node.router.until_bettered(&passage).now_or_never().is_none());
        node.set(&[better], Conduct::Works);
        let ((), took) = timed(node.router.until_bettered(&passage)).await;
        assert!(took <= seconds(16), "{took:?}");
        expected = better;
    }
    assert_eq!(node.reached().await, node.replicas[0]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_takes_no_new_connections_is_left_until_it_does() {
    for fault in [Conduct::DropsNewConnections, Conduct::Full] {
        let node = Node::new(2, 1).start().await;
        let (_, open) = node.connect().await;
        node.set(&node.replicas[..1], fault);
        let (reached, took) = timed(node.reached()).await;
        assert_eq!(reached, node.replicas[1], "{fault:?}");
        assert!(took <= seconds(4), "{fault:?}: {took:?}");
        for _ in 0..60 {
            sleep(seconds(5)).await;
            assert_eq!(timed(node.reached()).await, (node.replicas[1], Duration::ZERO));
        }
        assert!(!open.route.fell_silent.is_cancelled());

        node.set(&node.replicas[..1], Conduct::Works);
        until("it returns", || node.chosen() == Some(node.replicas[0])).await;
    }
}

#[tokio::test(start_paused = true)]
async fn connections_that_stay_behind_are_still_cut_on_silence() {
    let node = Node::new(2, 1).start().await;
    let (_, open) = node.connect().await;
    node.set(&node.replicas[..1], Conduct::DropsNewConnections);
    assert_eq!(node.reached().await, node.replicas[1]);
    node.set(&node.replicas[..1], Conduct::DropsEverything);
    let took = until("it is cut", || open.route.fell_silent.is_cancelled()).await;
    assert!(took <= millis(4510), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn one_lost_connection_does_not_move_the_node() {
    let node = Node::new(2, 1).start().await;
    node.set(&node.replicas[..1], Conduct::DropsNewConnections);
    let mend = async {
        sleep(seconds(1)).await;
        node.set(&node.replicas[..1], Conduct::Works);
    };
    let (reached, ()) = tokio::join!(node.reached(), mend);
    assert_eq!(reached, node.replicas[0]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_ends_every_check_cannot_make_the_relay_spin() {
    let node = Node::new(1, 1);
    node.set(&node.replicas, Conduct::EvictsChecks);
    let node = node.start().await;
    sleep(seconds(19)).await;
    assert!((2..=41).contains(&node.handshakes(&node.replicas)));
}

#[tokio::test(start_paused = true)]
async fn a_slow_apiserver_is_waited_for_at_one_handshake_each() {
    for (apiservers, delay) in [(1, seconds(5)), (1, millis(9500)), (3, seconds(5))] {
        let node = Node::new(0, apiservers).start().await;
        let before = node.handshakes(&node.apiservers);
        node.set(&node.apiservers, Conduct::SlowHandshake(delay));
        reached_by(20, &node).await;
        let for_readyz = if apiservers == 1 { 0 } else { usize::from(apiservers) };
        assert_eq!(node.handshakes(&node.apiservers) - before, 20 + for_readyz);
    }
}

#[tokio::test(start_paused = true)]
async fn every_address_of_a_name_is_tried_and_outlasts_dns() {
    let node = Node::new(0, 2);
    node.publish(|peers| peers.apiservers = vec![by_name()]);
    *node.script.dns.lock() = node.apiservers.clone();
    node.set(&node.apiservers[..1], Conduct::DropsEverything);
    let node = node.start().await;
    let (reached, took) = timed(reached_by(20, &node)).await;
    assert_eq!(reached, [node.apiservers[1]].into());
    assert!(took <= seconds(1), "{took:?}");

    node.script.dns.lock().clear();
    assert_eq!(node.reached().await, node.apiservers[1]);
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_whose_readyz_fails_or_hangs_is_avoided_until_it_passes() {
    for fault in [
        Conduct::Readyz(500, Duration::ZERO),
        Conduct::Readyz(500, seconds(2)),
        Conduct::Readyz(200, seconds(3600)),
        Conduct::SlowHandshake(seconds(3600)),
    ] {
        let node = Node::new(0, 2).start().await;
        assert_eq!(reached_by(40, &node).await.len(), 2);
        node.set(&node.apiservers[..1], fault);
        sleep(seconds(5)).await;
        for _ in 0..30 {
            assert_eq!(reached_by(10, &node).await, [node.apiservers[1]].into(), "{fault:?}");
            sleep(seconds(1)).await;
        }
        node.set(&node.apiservers, Conduct::Works);
        sleep(seconds(15)).await;
        assert_eq!(reached_by(40, &node).await.len(), 2, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_readyz_says_nothing_and_if_all_fail_all_are_used() {
    for statuses in [[401, 200], [403, 200], [429, 200], [500, 500]] {
        let node = Node::new(0, 2).start().await;
        for (apiserver, status) in node.apiservers.iter().zip(statuses) {
            node.set(&[*apiserver], Conduct::Readyz(status, Duration::ZERO));
        }
        assert_eq!(reached_by(40, &node).await.len(), 2, "{statuses:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_departed_apiserver_comes_after_a_ready_one_and_before_an_unready_one() {
    let node = Node::new(0, 2);
    node.publish(|peers| peers.departed = vec![node.apiservers[0]]);
    let node = node.start().await;
    assert_eq!(reached_by(20, &node).await, [node.apiservers[1]].into());
    assert_eq!(node.handshakes(&node.apiservers[..1]), 0);

    node.set(&node.apiservers[1..], Conduct::Readyz(500, Duration::ZERO));
    sleep(seconds(5)).await;
    assert_eq!(reached_by(20, &node).await, [node.apiservers[0]].into());
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_fails_its_check_is_the_last_resort() {
    let node = Node::new(2, 7);
    node.set(&node.replicas[..1], Conduct::DropsEverything);
    node.set(&node.replicas[1..], Conduct::EndsChecks);
    node.set(&node.apiservers, Conduct::DropsEverything);
    let node = node.start().await;
    assert!(node.router.has_reached_anything());
    until("it knows", || node.router.fallback.failure().is_some()).await;
    let (reached, passage) = node.connect().await;
    assert_eq!(reached, node.replicas[1]);
    assert_eq!(passage.leads_to, PeerKind::Replica);
    sleep(seconds(600)).await;
    assert!(node.router.until_bettered(&passage).now_or_never().is_none());

    node.set(&node.apiservers, Conduct::Works);
    let ((), took) = timed(node.router.until_bettered(&passage)).await;
    assert!(took <= seconds(21), "{took:?}");
    assert!(node.apiservers.contains(&node.reached().await));
}

#[tokio::test(start_paused = true)]
async fn a_relay_is_ready_only_once_it_has_reached_an_apiserver() {
    let node = Node::new(1, 1);
    node.set(&node.apiservers, Conduct::DropsEverything);
    let node = node.start().await;
    sleep(seconds(600)).await;
    assert_eq!(node.router.unreadiness(), Some("it has never reached an apiserver"));
    assert_eq!(node.reached().await, node.replicas[0]);

    node.set(&node.apiservers, Conduct::Works);
    let took = until("it is ready", || node.router.unreadiness().is_none()).await;
    assert!(took <= seconds(19), "{took:?}");

    // A way that is lost later is reported, and costs readiness only when the replicas go too.
    node.set(&node.apiservers, Conduct::DropsEverything);
    sleep(seconds(403)).await;
    assert_eq!(node.router.fallback.failure().unwrap(), "192.0.2.0:6443: connecting timed out");
    assert_eq!(node.router.unreadiness(), None);
    node.set(&node.replicas, Conduct::Refuses);
    until("it is unready", || node.router.unreadiness().is_some()).await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_relay_soon_notices_that_it_reaches_nothing() {
    let node = Node::new(1, 1).start().await;
    sleep(seconds(30)).await;
    node.set(&node.replicas, Conduct::Refuses);
    node.set(&node.apiservers, Conduct::Refuses);
    let took = until("it is unready", || node.router.unreadiness().is_some()).await;
    assert!(took <= seconds(7), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_late_failure_does_not_undo_a_recovery() {
    let node = Node::new(1, 1).start().await;
    node.set(&node.replicas, Conduct::Refuses);
    node.set(&node.apiservers, Conduct::DropsEverything);
    assert!(node.try_connect().await.is_none());
    assert!(node.router.unreadiness().is_some());

    let recovery = async {
        sleep(millis(100)).await;
        node.set(&node.replicas, Conduct::Works);
        node.set(&node.apiservers, Conduct::Works);
        node.router.fallback.connect(&[]).await.unwrap();
    };
    let (late, ()) = tokio::join!(node.router.fallback.connect(&[]), recovery);
    assert!(late.is_none());
    assert!(node.router.fallback.works());
    assert_eq!(node.router.unreadiness(), None);
}

#[tokio::test(start_paused = true)]
async fn the_way_to_the_apiservers_is_tried_rarely_unless_somebody_asks() {
    let node = Node::new(1, 3).start().await;
    sleep(seconds(3600)).await;
    let routine = node.handshakes(&node.apiservers);
    assert!((9..=19).contains(&routine), "{routine}");

    // However many ask, they cost one handshake in ten seconds.
    for _ in 0..60 {
        let problems = join_all((0..50).map(|_| node.router.fallback.fresh_problem())).await;
        assert!(problems.iter().all(Option::is_none));
        sleep(seconds(1)).await;
    }
    let asked_for = node.handshakes(&node.apiservers) - routine;
    assert!((5..=7).contains(&asked_for), "{asked_for}");

    for fault in [Conduct::DropsEverything, Conduct::SlowHandshake(seconds(3600))] {
        node.set(&node.apiservers, Conduct::Works);
        node.router.fallback.until_it_works().await;
        node.set(&node.apiservers, fault);
        sleep(seconds(10)).await;
        let (problem, took) = timed(node.router.fallback.fresh_problem()).await;
        assert!(problem.is_some(), "{fault:?}");
        assert!(took <= seconds(5), "{fault:?}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn newly_published_apiservers_are_tried_at_once() {
    let node = Node::new(1, 0).start().await;
    assert_eq!(node.router.fallback.fresh_problem().await.unwrap(), "no apiserver is published");

    let working = SocketAddr::from(([192, 0, 2, 8], 6443));
    let mistyped = SocketAddr::from(([192, 0, 2, 9], 6443));
    node.set(&[mistyped], Conduct::Refuses);
    for address in [working, mistyped] {
        let mut target = by_name();
        target.address = Some(address);
        node.publish(|peers| peers.apiservers = vec![target]);
        sleep(millis(10)).await;
        assert_eq!(node.router.fallback.works(), address == working);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_is_logged_once_a_minute() {
    let complaints = Complaints::default();
    let mut logged = 0;
    for _ in 0..180 {
        logged += usize::from(complaints.is_due("a"));
        sleep(seconds(1)).await;
    }
    assert_eq!(logged, 3);
    assert!(complaints.is_due("a") && complaints.is_due("b"));
}
