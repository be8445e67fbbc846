//! Which way consistent reads take as the load changes, with no flag to force one.

use std::sync::Arc;

use futures_util::future::join_all;
use http::Method;
use tokio::time::sleep;

use crate::{
    http::Body,
    testing::{Apiserver, Asked, BIG, Cluster, Etcd, Proxy, Reply, millis, seconds, timed},
};

const ONE_NODE: &str = "/apis/a.test/v1/widgets?labelSelector=host=a";

/// A collection that is dear to read, of which one node's share is cheap.
async fn large(old: bool) -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
    let cluster = Cluster::with_apiservers(1);
    if old {
        cluster.apiservers[0].behave_as_1_30();
    }
    cluster.etcd.put("widgets", BIG);
    cluster.into_mirrored("", "[]").await
}

/// Lists one node's share many times at once. Returns how many were forwarded.
async fn herd(etcd: &Etcd, proxy: &Proxy, count: usize) -> usize {
    let revision = etcd.unrelated_write();
    let replies = join_all((0..count).map(|_| proxy.get(ONE_NODE))).await;
    assert!(replies.iter().all(|reply| reply.names() == ["a"] && reply.revision() >= revision));
    let served = |how: &str| replies.iter().filter(|reply: &&Reply| reply.served == how).count();
    assert_eq!(served("hit") + served("lone"), count);
    served("lone")
}

#[tokio::test(start_paused = true)]
async fn a_trickle_is_forwarded_a_herd_shares_a_witness_and_the_choice_does_not_stick() {
    let (etcd, apiserver, proxy) = large(false).await;
    for round in 0..2 {
        for _ in 0..20 {
            assert_eq!(herd(&etcd, &proxy, 1).await, 1);
            sleep(millis(100)).await;
        }
        assert_eq!(proxy.counter("proofs", ""), round);
        assert!(herd(&etcd, &proxy, 100).await <= 20);
        assert_eq!(
            (proxy.counter("proofs", "witness"), apiserver.count(Asked::List)),
            (round + 1, 0)
        );
        sleep(seconds(3)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_streaming_list_is_served_wherever_the_apiserver_has_them() {
    for is_old in [false, true] {
        let cluster = Cluster::with_apiservers(1);
        if is_old {
            cluster.apiservers[0].behave_as_1_30();
            cluster.apiservers[0].turn_on_watch_list();
        }
        let (etcd, apiserver, proxy) = cluster.into_mirrored("", "[]").await;
        let path =
            format!("{ONE_NODE}&watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan");
        for round in 1..=2 {
            etcd.unrelated_write();
            let (response, took) = timed(proxy.start(Method::GET, &path, Body::empty())).await;
            assert!(response.status() == 200 && took <= seconds(2), "{took:?}");
            let asked = [Asked::Witness, Asked::List, Asked::Forwarded];
            assert_eq!(apiserver.counts(asked), [round, 0, 0]);
            sleep(seconds(5)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_resource_needs_no_witness_until_it_falls_quiet() {
    let (etcd, apiserver, proxy) = large(false).await;
    let writes = async {
        for _ in 0..100 {
            sleep(millis(20)).await;
            etcd.put("widgets", "busy");
        }
    };
    let lists = async {
        sleep(seconds(1)).await;
        timed(herd(&etcd, &proxy, 50)).await
    };
    let ((), (forwarded, took)) = tokio::join!(writes, lists);
    assert!(forwarded < 50 && took <= millis(25) && apiserver.count(Asked::Witness) == 0);
    assert!(herd(&etcd, &proxy, 50).await < 50);
    assert_eq!((proxy.counter("proofs", "witness"), apiserver.count(Asked::List)), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_lists_in_series_stops_waiting_for_witnesses_and_others_do_not() {
    let (etcd, _, proxy) = large(false).await;
    let node = proxy.as_user("node");
    let mut waits = Vec::new();
    for number in 0..20 {
        // These others use up the forwarding budget each time.
        let others = proxy.as_user(&format!("other-{number}"));
        let late = async {
            sleep(millis(5)).await;
            timed(node.get(ONE_NODE)).await.1
        };
        let (forwarded, waited) = tokio::join!(herd(&etcd, &others, 30), late);
        assert!(forwarded < 30);
        waits.push(waited);
    }
    let waited = waits.iter().filter(|wait| !wait.is_zero()).count();
    assert!(!waits[9].is_zero() && waited <= 13, "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn on_1_30_a_herd_is_forwarded_and_nobody_waits_for_a_witness() {
    let (etcd, apiserver, proxy) = large(true).await;
    for _ in 0..100 {
        let (forwarded, took) = timed(herd(&etcd, &proxy, 40)).await;
        assert!(forwarded == 40 && took <= millis(10), "{forwarded} in {took:?}");
        sleep(seconds(3)).await;
    }
    assert_eq!(apiserver.counts([Asked::Witness, Asked::List]), [0, 0]);
    // It asks less and less often whether a witness could work.
    assert!((1..=14).contains(&apiserver.count(Asked::WatchCache)));
}

#[tokio::test(start_paused = true)]
async fn lone_list_qps_caps_what_is_forwarded() {
    let (etcd, _, proxy) = Cluster::with_mirror("--lone-list-qps 2").await;
    assert_eq!(herd(&etcd, &proxy, 10).await, 2);
}
