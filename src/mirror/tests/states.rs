//! A mirror's changes of state: filling, live, stale, dropped and gone.

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::testing::{Asked, BIG, Cluster, Fault, NODES, WIDGETS, millis, seconds, timed, until};

const ANY: &str = "/apis/a.test/v1/widgets?resourceVersion=0";

#[tokio::test(start_paused = true)]
async fn callers_share_one_fill_which_outlives_the_first_of_them() {
    let cluster = Cluster::with_apiservers(1);
    let apiserver = &cluster.apiservers[0];
    let proxy = cluster.proxy("").await;
    cluster.etcd.put("widgets", "a");
    apiserver.fail(Asked::List, Fault::Slow(seconds(5)));
    assert!(timeout(seconds(1), proxy.get(ANY)).await.is_err());
    assert_eq!(proxy.mirror_state(), "filling");

    let (replies, took) = timed(join_all((0..20).map(|_| proxy.get(ANY)))).await;
    assert!(replies.iter().all(|reply| reply.hit() == ["a"]));
    assert_eq!((took, proxy.mirror_state()), (seconds(4), "live"));
    assert_eq!(apiserver.counts([Asked::List, Asked::Forwarded]), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn callers_of_a_fill_that_brings_nothing_are_forwarded() {
    let cluster = Cluster::with_apiservers(1);
    cluster.apiservers[0].fail(Asked::List, Fault::Silent);
    let proxy = cluster.proxy("").await;
    for wait in [8, 0] {
        let (reply, took) = timed(proxy.get(ANY)).await;
        assert_eq!((reply.outcome(), took), ((200, "no-mirror"), seconds(wait)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_resource_that_cannot_be_filled_delays_no_other_and_gets_the_apiservers_answer() {
    let cluster = Cluster::with_apiservers(1);
    cluster.apiservers[0].break_resource("widgets");
    let proxy = cluster.proxy("").await;
    let nodes = async {
        sleep(millis(10)).await;
        timed(proxy.get(&format!("{NODES}?resourceVersion=0"))).await
    };
    let ((broken, waited), (nodes, took)) = tokio::join!(timed(proxy.get(ANY)), nodes);
    assert_eq!((nodes.outcome(), took), ((200, "hit"), seconds(0)));
    assert!(broken.outcome() == (500, "no-mirror") && waited <= seconds(2), "{waited:?}");
    for _ in 0..100 {
        let (broken, waited) = timed(proxy.get(ANY)).await;
        assert!(broken.status == 500 && waited <= seconds(2), "{waited:?}");
        sleep(seconds(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_mirror_that_grew_gives_way_and_one_that_fits_can_fill_beside_a_large_one() {
    // The stores get 640 KiB, which is a little more than the big object.
    let (etcd, _, proxy) = Cluster::with_mirror("--max-cache-bytes 1Mi").await;
    etcd.put("widgets", BIG);
    sleep(seconds(1)).await;
    let mut gadgets = proxy.watch("/apis/a.test/v1/gadgets").await;
    proxy.get(ANY).await.hit();
    for number in 0..200 {
        etcd.put("gadgets", &format!("g{number}"));
        assert_eq!(gadgets.next().await, format!("ADDED g{number}"));
    }
    assert_eq!(proxy.get(ANY).await.outcome(), (200, "no-mirror"));
}

#[tokio::test(start_paused = true)]
async fn a_mirror_leaves_an_apiserver_that_has_lost_etcd() {
    let cluster = Cluster::with_apiservers(2);
    let (etcd, _, proxy) = cluster.clone().into_mirrored("", "[]").await;
    let mut watch = proxy.watch(WIDGETS).await;
    // One of the two feeds the mirror now, and the other does afterwards.
    for (sick, name) in cluster.apiservers.iter().zip(["b", "c"]) {
        sick.hold_events(true);
        sick.fail(Asked::Readyz, Fault::FailingCheck("etcd"));
        etcd.put("widgets", name);
        let (event, took) = timed(watch.next()).await;
        assert!(event == format!("ADDED {name}") && took <= seconds(11), "{event} {took:?}");
        sick.hold_events(false);
        sick.mend(Asked::Readyz);
        sleep(seconds(2)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_mirror_is_dropped_and_tried_again_only_for_a_later_caller() {
    let cluster = Cluster::with_apiservers(1);
    let apiserver = &cluster.apiservers[0];
    let proxy = cluster.proxy("").await;
    apiserver.fail(Asked::List, Fault::Status(403));
    for _ in 0..5 {
        assert_eq!(proxy.get(ANY).await.outcome(), (200, "no-mirror"));
    }
    apiserver.mend(Asked::List);
    sleep(seconds(20)).await;
    assert_eq!((proxy.mirror_state(), apiserver.count(Asked::List)), ("dropped", 1));
    proxy.get(ANY).await.hit();
}

#[tokio::test(start_paused = true)]
async fn a_mirror_that_outgrows_the_budget_is_dropped_and_its_watches_end_cleanly() {
    let (etcd, _, proxy) = Cluster::with_mirror("--max-cache-bytes 16Ki").await;
    let mut watch = proxy.watch(WIDGETS).await;
    for number in 0..100 {
        etcd.put("widgets", &format!("w{number}"));
    }
    while let event = watch.next().await
        && event != "END"
    {
        assert!(event.starts_with("ADDED"), "{event}");
    }
    let reply = proxy.get(ANY).await;
    assert_eq!((reply.outcome(), reply.names().len()), ((200, "no-mirror"), 101));
}

#[tokio::test(start_paused = true)]
async fn a_lost_connection_or_an_expired_watch_resumes_without_a_fill() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    let mut watch = proxy.watch(WIDGETS).await;
    apiserver.close_connections();
    etcd.put("widgets", "b");
    assert_eq!(watch.next().await, "ADDED b");
    sleep(seconds(600)).await;
    etcd.delete("widgets", "a");
    assert_eq!(watch.next().await, "DELETED a");
    assert_eq!((apiserver.count(Asked::Watch) > 1, proxy.counter("mirror_fills", "")), (true, 1));
}

#[tokio::test(start_paused = true)]
async fn a_restart_is_bridged_unless_that_is_switched_off() {
    for (flags, expected) in
        [("", &["DELETED a", "ADDED b"][..]), ("--bridge-gaps=false", &["ERROR 410", "END"])]
    {
        let (etcd, apiserver, proxy) = Cluster::with_mirror(flags).await;
        let mut watch = proxy.watch(WIDGETS).await;
        apiserver.kill();
        etcd.put("widgets", "b");
        etcd.delete("widgets", "a");
        sleep(seconds(5)).await;
        apiserver.start();
        assert_eq!([watch.next().await, watch.next().await], expected);
        assert_eq!(proxy.get(ANY).await.hit(), ["b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_early_is_refilled_only_for_a_custom_resource() {
    for (path, refills) in [(WIDGETS, 1), (NODES, 0)] {
        let cluster = Cluster::with_apiservers(1);
        let apiserver = &cluster.apiservers[0];
        let proxy = cluster.proxy("").await;
        let _watch = proxy.watch(path).await;
        sleep(seconds(1)).await;
        apiserver.end_watches();
        sleep(seconds(1)).await;
        assert_eq!(apiserver.count(Asked::Watch), 2);
        assert_eq!(proxy.counter("mirror_fills", "bridged"), refills);
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_of_etcd_makes_watchers_list_again() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    let backup = etcd.revision();
    let mut watch = proxy.watch(WIDGETS).await;
    etcd.put("widgets", "lost");
    assert_eq!(watch.next().await, "ADDED lost");
    apiserver.kill();
    etcd.restore(backup);
    apiserver.start();
    assert_eq!(watch.next().await, "ERROR 410");
    assert_eq!(proxy.get(ANY).await.hit(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_silently_dead_link_is_replaced_within_two_probe_intervals() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("--probe-interval 5s").await;
    let mut watch = proxy.watch(WIDGETS).await;
    apiserver.freeze_connections();
    etcd.put("widgets", "b");
    let (event, took) = timed(watch.next()).await;
    assert!(event == "ADDED b" && took > seconds(5) && took <= seconds(10), "{event} {took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_busy_apiserver_keeps_its_watch_for_half_the_staleness_limit() {
    let (_, apiserver, _proxy) = Cluster::with_mirror("--max-staleness 60s").await;
    apiserver.fail(Asked::Probe, Fault::Status(500));
    sleep(seconds(25)).await;
    let connections = || apiserver.count(Asked::Readyz);
    assert_eq!((apiserver.count(Asked::Probe), connections()), (2, 2), "only the health checks");
    sleep(seconds(5)).await;
    assert!(connections() > 3, "it tries a new connection");
}

#[tokio::test(start_paused = true)]
async fn past_the_staleness_limit_watches_end_and_lists_are_forwarded_until_it_recovers() {
    let (_, apiserver, proxy) = Cluster::with_mirror("--max-staleness 30s").await;
    let mut watch = proxy.watch(WIDGETS).await;
    apiserver.fail(Asked::Probe, Fault::Status(500));
    let (event, took) = timed(watch.next()).await;
    assert!(event == "END" && took > seconds(28) && took < seconds(31), "{event} {took:?}");
    assert_eq!((proxy.mirror_state(), proxy.get(ANY).await.outcome()), ("stale", (200, "stale")));

    apiserver.mend(Asked::Probe);
    until("it is live", || proxy.mirror_state() == "live").await;
    assert_eq!(proxy.counter("mirror_fills", ""), 1);
}

#[tokio::test(start_paused = true)]
async fn only_a_mirror_that_is_neither_used_nor_warmed_expires() {
    for (flags, watched, state) in
        [("", false, "none"), ("", true, "live"), ("--warm widgets.a.test", false, "live")]
    {
        let (_, _, proxy) =
            Cluster::with_mirror(&format!("--mirror-idle-timeout 8s {flags}")).await;
        let _watch = if watched { Some(proxy.watch(WIDGETS).await) } else { None };
        sleep(millis(6900)).await;
        assert_eq!(proxy.mirror_state(), "live");
        sleep(seconds(2)).await;
        assert_eq!(proxy.mirror_state(), state);
    }
}
