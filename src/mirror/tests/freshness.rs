//! Each way in which a round of freshness proof can end.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::testing::{
    Apiserver, Asked, Cluster, Etcd, Fault, Proxy, WIDGETS, millis, seconds, timed,
};

async fn rereading() -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
    Cluster::with_mirror("--lone-list-qps 0").await
}

/// Its fill takes longer than `--max-reread-time`.
async fn witnessing(old: bool) -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
    let cluster = Cluster::with_apiservers(1);
    let (apiserver, proxy) = (&cluster.apiservers[0], cluster.proxy("--lone-list-qps 0").await);
    if old {
        apiserver.behave_as_1_30();
    }
    cluster.etcd.put("widgets", "a");
    apiserver.fail(if old { Asked::List } else { Asked::Watch }, Fault::Slow(seconds(2)));
    proxy.get(WIDGETS).await.hit();
    sleep(seconds(1)).await;
    apiserver.forget_requests();
    (cluster.etcd.clone(), apiserver.clone(), proxy)
}

#[tokio::test(start_paused = true)]
async fn a_mirror_that_is_at_etcds_revision_needs_only_the_probe() {
    let (etcd, apiserver, proxy) = rereading().await;
    etcd.put("widgets", "b");
    let replies = join_all((0..20).map(|_| proxy.get(WIDGETS))).await;
    assert!(replies.iter().all(|reply| reply.hit() == ["a", "b"]));
    assert_eq!([Asked::Probe, Asked::List].map(|asked| apiserver.count(asked)), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_mirror_that_lags_is_read_again_once_for_all() {
    let (etcd, apiserver, proxy) = rereading().await;
    apiserver.hold_events(true);
    etcd.put("widgets", "b");
    let replies = join_all((0..20).map(|_| proxy.get(WIDGETS))).await;
    assert!(replies.iter().all(|reply| reply.hit() == ["a", "b"]));
    assert_eq!((apiserver.count(Asked::List), proxy.counter("proofs", "reread")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_caller_never_joins_a_round_that_is_in_flight() {
    let (etcd, apiserver, proxy) = rereading().await;
    apiserver.hold_events(true);
    apiserver.fail(Asked::Probe, Fault::Slow(seconds(1)));
    let late = async {
        sleep(millis(500)).await;
        etcd.put("widgets", "b");
        proxy.get(WIDGETS).await
    };
    let (early, late) = tokio::join!(proxy.get(WIDGETS), late);
    assert_eq!(early.hit(), ["a"]);
    assert_eq!(late.hit(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_witness_proves_a_quiet_mirror_without_reading_it() {
    let (etcd, apiserver, proxy) = witnessing(false).await;
    let revision = etcd.unrelated_write();
    let (reply, took) = timed(proxy.get(WIDGETS)).await;
    assert!(reply.hit() == ["a"] && reply.revision() == revision && took <= seconds(1));
    assert_eq!([Asked::Witness, Asked::List].map(|asked| apiserver.count(asked)), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_witness_counts_only_once_the_mirror_has_the_changes_that_it_saw() {
    let (etcd, apiserver, proxy) = witnessing(false).await;
    apiserver.hold_events(true);
    etcd.put("widgets", "b");
    etcd.unrelated_write();
    let release = async {
        sleep(seconds(2)).await;
        apiserver.hold_events(false);
    };
    let (reply, ()) = tokio::join!(proxy.get(WIDGETS), release);
    assert_eq!(reply.hit(), ["a", "b"]);
    assert_eq!(proxy.counter("proofs", "witness"), 1);
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_whose_witness_shows_nothing_is_not_asked_again_at_once() {
    let (etcd, apiserver, proxy) = witnessing(true).await;
    for _ in 0..3 {
        etcd.unrelated_write();
        proxy.get(WIDGETS).await.hit();
    }
    assert_eq!([Asked::Witness, Asked::List].map(|asked| apiserver.count(asked)), [1, 3]);
}

#[tokio::test(start_paused = true)]
async fn callers_of_a_session_that_ends_join_the_next() {
    let (etcd, apiserver, proxy) = rereading().await;
    apiserver.fail(Asked::Probe, Fault::Silent);
    let cut = async {
        sleep(seconds(1)).await;
        apiserver.mend(Asked::Probe);
        apiserver.close_connections();
        etcd.put("widgets", "b");
    };
    let (reply, ()) = tokio::join!(proxy.get(WIDGETS), cut);
    assert_eq!(reply.hit(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn after_an_error_or_silence_the_list_is_forwarded() {
    for (fault, wait) in [(Fault::Status(500), 0), (Fault::Silent, 15)] {
        let (etcd, apiserver, proxy) = rereading().await;
        apiserver.hold_events(true);
        apiserver.fail(Asked::Probe, fault);
        etcd.put("widgets", "b");
        let (reply, took) = timed(proxy.get(WIDGETS)).await;
        assert_eq!((reply.outcome(), took), ((200, "no-proof"), seconds(wait)));
        assert_eq!(reply.names(), ["a", "b"]);
        assert_eq!(apiserver.count(Asked::Watch), 0, "the watch is kept");
    }
}

#[tokio::test(start_paused = true)]
async fn without_an_apiserver_there_is_no_proof() {
    let (_, apiserver, proxy) = rereading().await;
    apiserver.kill();
    let (reply, took) = timed(proxy.get(WIDGETS)).await;
    assert!(reply.outcome() == (429, "unreachable") && took < seconds(1));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_finds_an_earlier_revision_proves_nothing() {
    let (etcd, _, proxy) = rereading().await;
    let backup = etcd.revision();
    etcd.put("widgets", "lost");
    sleep(seconds(1)).await;
    etcd.restore(backup);
    assert_eq!(proxy.get(WIDGETS).await.names(), ["a"]);
}
