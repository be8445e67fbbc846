//! Each way in which waiting for proof can end.

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::testing::{Asked, Cluster, Fault, WIDGETS, millis, seconds, timed};

/// With this, no list is forwarded for its cost.
const PROVE: &str = "--lone-list-qps 0";

#[tokio::test(start_paused = true)]
async fn a_mirror_that_is_at_etcds_revision_needs_only_the_probe() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
    etcd.put("widgets", "b");
    let replies = join_all((0..20).map(|_| proxy.get(WIDGETS))).await;
    assert!(replies.iter().all(|reply| reply.hit() == ["a", "b"]));
    assert_eq!(apiserver.counts([Asked::Probe, Asked::Witness, Asked::List]), [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_was_sent_before_a_caller_arrived_proves_nothing_to_it() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
    apiserver.hold_events(true);
    apiserver.fail(Asked::Probe, Fault::Slow(seconds(1)));
    let late = async {
        sleep(millis(500)).await;
        etcd.put("widgets", "b");
        proxy.get(WIDGETS).await
    };
    let release = async {
        sleep(seconds(3)).await;
        apiserver.hold_events(false);
    };
    let (early, late, ()) = tokio::join!(proxy.get(WIDGETS), late, release);
    assert_eq!(early.hit(), ["a"]);
    assert_eq!(late.hit(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_fill_is_proof_only_for_those_who_arrived_before_it() {
    let cluster = Cluster::with_apiservers(1);
    let apiserver = &cluster.apiservers[0];
    let proxy = cluster.proxy(PROVE).await;
    apiserver.fail(Asked::Discovery, Fault::Slow(millis(10)));
    apiserver.fail(Asked::List, Fault::Slow(seconds(1)));
    apiserver.fail(Asked::Watch, Fault::Slow(seconds(1)));
    let late = async {
        sleep(millis(500)).await;
        cluster.etcd.put("widgets", "b");
        proxy.get(WIDGETS).await
    };
    let (early, late) = tokio::join!(proxy.get(WIDGETS), late);
    assert_eq!((early.hit().len(), late.hit().len(), apiserver.count(Asked::List)), (0, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_witness_proves_a_quiet_mirror_without_reading_it() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
    let revision = etcd.unrelated_write();
    let (reply, took) = timed(proxy.get(WIDGETS)).await;
    assert!(reply.hit() == ["a"] && reply.revision() == revision && took <= seconds(1));
    sleep(seconds(5)).await;
    assert_eq!(apiserver.counts([Asked::Witness, Asked::List]), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_witness_counts_only_once_the_mirror_has_the_changes_that_it_saw() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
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
async fn while_callers_keep_coming_none_waits_for_two_witnesses() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
    let waits = join_all((0..50).map(async |number| {
        sleep(millis(130 * number)).await;
        let revision = etcd.unrelated_write();
        let caller = proxy.as_user(&format!("u{number}"));
        let (reply, took) = timed(caller.get(WIDGETS)).await;
        assert!(reply.hit() == ["a"] && reply.revision() >= revision);
        took
    }));
    // One tick of the apiserver, and the wait for the next probe.
    assert!(waits.await.into_iter().max().unwrap() <= millis(1200));
    sleep(seconds(3)).await;
    let [probes, witnesses] = apiserver.counts([Asked::Probe, Asked::Witness]);
    assert!(probes <= 34 && witnesses <= 10, "{probes} probes, {witnesses} witnesses");
    sleep(seconds(60)).await;
    assert_eq!(apiserver.count(Asked::Witness), witnesses, "they stop with the callers");
}

#[tokio::test(start_paused = true)]
async fn after_a_witness_that_shows_nothing_lists_are_forwarded_for_a_while() {
    for fault in [Fault::Silent, Fault::Status(500)] {
        let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
        let list = async || {
            etcd.unrelated_write();
            let (reply, took) = timed(proxy.get(WIDGETS)).await;
            assert_eq!(reply.names(), ["a"]);
            (reply.served, took)
        };
        apiserver.fail(Asked::Witness, fault);
        for longest in [millis(3100), millis(250)] {
            let (served, took) = list().await;
            assert!(served == "no-proof" && took <= longest, "{served} {took:?}");
        }
        assert_eq!(apiserver.count(Asked::Witness), 1);

        apiserver.mend(Asked::Witness);
        sleep(seconds(2)).await;
        assert_eq!(list().await.0, "hit");
        assert_eq!(apiserver.counts([Asked::Witness, Asked::List]), [2, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn callers_of_a_link_that_is_lost_are_served_over_the_next() {
    for asked in [Asked::Probe, Asked::Witness] {
        let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
        etcd.unrelated_write();
        apiserver.fail(asked, Fault::Silent);
        let cut = async {
            sleep(seconds(1)).await;
            apiserver.mend(asked);
            apiserver.close_connections();
        };
        let ((reply, took), ()) = tokio::join!(timed(proxy.get(WIDGETS)), cut);
        assert!(reply.hit() == ["a"] && took <= millis(2100), "{asked:?}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_an_error_or_silence_the_list_is_forwarded() {
    for (fault, wait) in [(Fault::Status(500), 0), (Fault::Silent, 10)] {
        let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
        apiserver.hold_events(true);
        apiserver.fail(Asked::Probe, fault);
        etcd.put("widgets", "b");
        let (reply, took) = timed(proxy.get(WIDGETS)).await;
        assert_eq!((reply.outcome(), took.as_secs()), ((200, "no-proof"), wait));
        assert_eq!(reply.names(), ["a", "b"]);
        assert_eq!(apiserver.count(Asked::Watch), 0, "the watch is kept");
    }
}

#[tokio::test(start_paused = true)]
async fn without_an_apiserver_there_is_no_proof() {
    let (_, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
    apiserver.kill();
    let (reply, took) = timed(proxy.get(WIDGETS)).await;
    assert!(reply.outcome() == (429, "unreachable") && took < seconds(1));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_finds_an_earlier_revision_proves_nothing() {
    let (etcd, _, proxy) = Cluster::with_mirror(PROVE).await;
    let backup = etcd.revision();
    let mut watch = proxy.watch(WIDGETS).await;
    etcd.put("widgets", "lost");
    assert_eq!(watch.next().await, "ADDED lost");
    etcd.restore(backup);
    assert_eq!(proxy.get(WIDGETS).await.names(), ["a"]);
    assert_eq!(timed(watch.next()).await, ("ERROR 410".into(), seconds(0)));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_fails_does_not_fail_those_whose_own_probe_was_answered() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror(PROVE).await;
    etcd.unrelated_write();
    let late = async {
        sleep(millis(10)).await;
        apiserver.fail(Asked::Probe, Fault::Status(500));
        proxy.get(WIDGETS).await
    };
    let (early, late) = tokio::join!(proxy.get(WIDGETS), late);
    assert_eq!([early.served, late.served], ["hit", "no-proof"]);
}
