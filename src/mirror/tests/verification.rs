//! A mirror is checked against the apiservers and etcd, and repaired.

use std::sync::Arc;

use tokio::time::{sleep, timeout};

use crate::{
    mirror::metrics::VerificationResult::{self, *},
    testing::{
        Apiserver, Asked, Cluster, Etcd, Fault, Proxy, WIDGETS, millis, seconds, timed, until,
    },
};

const ANY: &str = "/apis/a.test/v1/widgets?resourceVersion=0";

/// A mirror of the widget `a`, the apiserver that feeds it, and another.
async fn two_apiservers(flags: &str) -> (Arc<Etcd>, [Arc<Apiserver>; 2], Proxy) {
    let cluster = Cluster::with_apiservers(2);
    let other = cluster.apiservers[1].clone();
    other.kill();
    let (etcd, feeding, proxy) = cluster.into_mirrored(flags, "[]").await;
    other.start();
    sleep(seconds(2)).await;
    (etcd, [feeding, other], proxy)
}

fn found(proxy: &Proxy, finding: VerificationResult) -> u64 {
    proxy.counter("mirror_verifications", &format!("\"{}\"", <&str>::from(finding)))
}

#[tokio::test(start_paused = true)]
async fn a_missed_deletion_is_in_no_consistent_list_once_its_apiserver_is_gone() {
    let (etcd, [faulty, sound], proxy) = two_apiservers("--lone-list-qps 0").await;
    let mut watch = proxy.watch(WIDGETS).await;
    faulty.miss_the_next_write();
    etcd.delete("widgets", "a");
    let missed_it = etcd.put("widgets", "b");
    assert_eq!(watch.next().await, "ADDED b");
    etcd.unrelated_write();

    sound.fail(Asked::Verification, Fault::Slow(seconds(3)));
    faulty.kill();
    sleep(seconds(1)).await;
    assert_eq!(proxy.get(ANY).await.hit(), ["a", "b"], "it has yet to find out");
    assert_eq!(proxy.get(WIDGETS).await.names(), ["b"]);
    assert_eq!(watch.next().await, "ERROR 410");
    assert_eq!(proxy.get(ANY).await.hit(), ["b"]);
    let report = proxy.mirror().unwrap();
    assert_eq!(
        (report.verification, report.differing_object.as_deref()),
        (Some(MirrorWrong), Some("a"))
    );
    let mut absent_at_the_time = proxy.resume(&format!("{WIDGETS}?"), missed_it).await;
    assert_eq!(absent_at_the_time.next().await, "ERROR 410");
}

#[tokio::test(start_paused = true)]
async fn any_missed_write_is_found_within_the_interval_and_repaired_from_the_sound_apiserver() {
    let writes: [fn(&Etcd) -> u64; 3] = [
        |etcd| etcd.delete("widgets", "a"),
        |etcd| etcd.put("widgets", "a"),
        |etcd| etcd.put("widgets", "new"),
    ];
    for write in writes {
        let (etcd, [faulty, sound], proxy) = two_apiservers("--verify-interval 20s").await;
        let mut watch = proxy.watch(WIDGETS).await;
        faulty.miss_the_next_write();
        write(&etcd);
        etcd.put("widgets", "z");
        assert_eq!(watch.next().await, "ADDED z");
        let (event, took) = timed(watch.next()).await;
        assert!(event == "ERROR 410" && took <= seconds(25), "{event} {took:?}");
        proxy.get(ANY).await.hit();
        assert_eq!([faulty.count(Asked::List), sound.count(Asked::List)], [0, 1]);

        until("it is verified again", || found(&proxy, ApiserverWrong) == 1).await;
        assert_eq!((found(&proxy, MirrorWrong), proxy.counter("mirror_fills", "")), (1, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_source_that_agrees_with_etcd_requests_are_forwarded() {
    let (etcd, [faulty, sound], proxy) = two_apiservers("--verify-interval 10s").await;
    faulty.miss_the_next_write();
    etcd.delete("widgets", "a");
    etcd.put("widgets", "b");
    sound.fail(Asked::Get, Fault::Slow(seconds(1)));
    until("etcd is being asked", || sound.count(Asked::Get) == 1).await;
    sound.fail(Asked::Readyz, Fault::Status(500));
    until("it has given up", || proxy.mirror_state() == "dropped").await;
    assert_eq!(proxy.get(ANY).await.served, "no-mirror");

    faulty.start();
    sleep(seconds(10)).await;
    assert_eq!(proxy.get(ANY).await.hit(), ["b"]);
}

#[tokio::test(start_paused = true)]
async fn writes_in_flight_are_no_difference() {
    for is_compacted in [false, true] {
        // However it is jittered, the first verification comes after the events are held.
        let (etcd, [feeding, _], proxy) = two_apiservers("--verify-interval 6s").await;
        etcd.put("widgets", "b");
        sleep(millis(10)).await;
        let mut watch = proxy.watch(WIDGETS).await;
        feeding.hold_events(true);
        etcd.delete("widgets", "a");
        etcd.put("widgets", "b");
        etcd.put("widgets", "c");
        if is_compacted {
            etcd.compact();
        }
        until("it is verified", || proxy.counter("mirror_verifications", "") == 1).await;
        feeding.hold_events(false);
        for event in ["DELETED a", "MODIFIED b", "ADDED c"] {
            assert_eq!(watch.next().await, event);
        }
        assert_eq!(found(&proxy, if is_compacted { Unsettled } else { Equal }), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_right_to_get_a_list_that_lacks_an_object_is_no_evidence_against_the_mirror() {
    for loses_its_link in [false, true] {
        let (etcd, [feeding, faulty], proxy) =
            two_apiservers("--verify-interval 20s --lone-list-qps 0").await;
        let mut watch = proxy.watch(WIDGETS).await;
        faulty.fail(Asked::Get, Fault::Status(403));
        faulty.miss_the_next_write();
        etcd.put("widgets", "b");
        assert_eq!(watch.next().await, "ADDED b");
        if loses_its_link {
            feeding.close_connections();
        }
        until("it is verified", || found(&proxy, Unsettled) > 0).await;
        assert_eq!(timeout(seconds(600), watch.next()).await.ok(), None);
        assert_eq!(proxy.get(ANY).await.hit(), ["a", "b"]);
        assert_eq!(proxy.counter("mirror_fills", ""), 1);
        // While the mirror is in doubt, the apiservers answer for themselves.
        assert_eq!(proxy.get(WIDGETS).await.served, "no-proof");
        assert!(faulty.count(Asked::Verification) <= 12);

        faulty.start();
        sleep(seconds(600)).await;
        assert_eq!(proxy.get(WIDGETS).await.hit(), ["a", "b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn while_it_cannot_be_verified_watches_go_on_and_consistent_reads_are_forwarded() {
    for fault in [Fault::Status(500), Fault::Silent] {
        let (etcd, apiserver, proxy) = Cluster::with_mirror("--lone-list-qps 0").await;
        let mut watch = proxy.watch(WIDGETS).await;
        apiserver.fail(Asked::Verification, fault);
        apiserver.close_connections();
        etcd.put("widgets", "b");
        assert_eq!(watch.next().await, "ADDED b");
        sleep(seconds(9)).await;
        let (reply, took) = timed(proxy.get(WIDGETS)).await;
        assert_eq!((reply.outcome(), took), ((200, "no-proof"), seconds(0)));
        apiserver.mend(Asked::Verification);
        until("it is verified", || found(&proxy, Equal) == 1).await;
        assert_eq!(proxy.get(WIDGETS).await.hit(), ["a", "b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn mirrors_take_turns_and_an_interval_of_zero_is_never() {
    for (interval, expected) in [("4s", 1), ("0", 0)] {
        let (_, apiserver, proxy) =
            Cluster::with_mirror(&format!("--verify-interval {interval}")).await;
        proxy.get("/apis/a.test/v1/gadgets?resourceVersion=0").await.hit();
        apiserver.fail(Asked::Verification, Fault::Slow(seconds(20)));
        sleep(seconds(20)).await;
        assert_eq!(apiserver.count(Asked::Verification), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_lost_link_the_apiserver_that_fed_it_does_not_vouch_for_it() {
    let (etcd, [faulty, _], proxy) = two_apiservers("").await;
    faulty.miss_the_next_write();
    etcd.delete("widgets", "a");
    etcd.put("widgets", "b");
    sleep(seconds(1)).await;
    // It is back by the time that the mirror, now on the other one, is verified.
    faulty.fail(Asked::Readyz, Fault::Slow(millis(50)));
    faulty.close_connections();
    until("it is verified", || proxy.counter("mirror_verifications", "") == 1).await;
    assert_eq!(found(&proxy, MirrorWrong), 1);
}

#[tokio::test(start_paused = true)]
async fn without_the_right_to_get_a_missed_update_speaks_for_itself() {
    for (misses_it, result, next) in [(0, MirrorWrong, "ERROR 410"), (1, ApiserverWrong, "")] {
        let (etcd, apiservers, proxy) = two_apiservers("--verify-interval 20s").await;
        for apiserver in &apiservers {
            apiserver.fail(Asked::Get, Fault::Status(403));
        }
        apiservers[misses_it].miss_the_next_write();
        etcd.put("widgets", "a");
        etcd.put("widgets", "b");
        sleep(seconds(1)).await;
        let mut watch = proxy.watch(WIDGETS).await;
        until("it is verified", || proxy.counter("mirror_verifications", "") == 1).await;
        assert_eq!(found(&proxy, result), 1);
        assert_eq!(timeout(seconds(5), watch.next()).await.unwrap_or_default(), next);
        assert_eq!(proxy.get(ANY).await.hit(), ["a", "b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_already_waiting_waits_no_longer_for_a_verification_than_a_later_one() {
    for fault in [Fault::Status(500), Fault::Silent] {
        let (_, apiserver, proxy) = Cluster::with_mirror("--lone-list-qps 0").await;
        apiserver.fail(Asked::Verification, fault);
        apiserver.close_connections();
        sleep(millis(10)).await;
        let (reply, took) = timed(proxy.get(WIDGETS)).await;
        assert_eq!(reply.outcome(), (200, "no-proof"));
        assert!(took > seconds(7) && took <= millis(8300), "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_verification_that_keeps_failing_is_tried_less_and_less_often() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    let _in_use = proxy.watch(WIDGETS).await;
    apiserver.fail(Asked::Verification, Fault::Status(500));
    for _ in 0..120 {
        apiserver.close_connections();
        sleep(seconds(30)).await;
    }
    assert!((10..25).contains(&apiserver.count(Asked::Verification)));
    assert_eq!(proxy.counter("mirror_fills", ""), 1);
}
