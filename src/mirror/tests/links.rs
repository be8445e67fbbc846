//! What does and does not count as a lost link.

use tokio::time::sleep;

use crate::testing::{Asked, Cluster, NODES, WIDGETS, millis, seconds, timed};

#[tokio::test(start_paused = true)]
async fn a_goaway_costs_a_busy_mirror_neither_its_watch_nor_a_list() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("--lone-list-qps 0").await;
    let mut watch = proxy.watch(WIDGETS).await;
    let connections = apiserver.connections_ever();
    for round in 0..30 {
        apiserver.send_goaway();
        // The probe meets the GOAWAY on its way, or finds the connection closed.
        sleep(millis(round % 2)).await;
        let revision = etcd.put("widgets", "a");
        let reply = proxy.get(WIDGETS).await;
        assert!(reply.hit() == ["a"] && reply.revision() == revision);
        assert_eq!(watch.next().await, "MODIFIED a");
        sleep(seconds(1)).await;
    }
    assert!(apiserver.connections_ever() >= connections + 29);
    assert_eq!(apiserver.counts([Asked::Watch, Asked::Verification, Asked::List]), [0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn after_a_goaway_a_quiet_watch_moves_to_where_probes_vouch_for_it() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    let mut watch = proxy.watch(WIDGETS).await;
    apiserver.send_goaway();
    sleep(seconds(50)).await;
    assert_eq!(apiserver.counts([Asked::Watch, Asked::Verification, Asked::List]), [1, 0, 0]);
    assert!(proxy.mirror().unwrap().staleness_seconds <= Some(10.1));

    // Probes on the next connection must not vouch for a watch that is dead on this one.
    apiserver.send_goaway();
    sleep(millis(10)).await;
    apiserver.freeze_connections();
    etcd.put("widgets", "b");
    let (event, took) = timed(watch.next()).await;
    assert!(event == "ADDED b" && took <= seconds(11), "{event} {took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_a_little_early_is_simply_opened_again() {
    for path in [WIDGETS, NODES] {
        let cluster = Cluster::with_apiservers(1);
        let apiserver = &cluster.apiservers[0];
        apiserver.end_watches_early_by(seconds(5));
        let proxy = cluster.proxy("--verify-interval 0").await;
        let _watch = proxy.watch(path).await;
        sleep(seconds(1200)).await;
        assert!(apiserver.count(Asked::Watch) >= 3);
        assert_eq!(
            (apiserver.count(Asked::Verification), proxy.counter("mirror_fills", "")),
            (0, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_cut_short_is_a_lost_link_only_if_its_connection_goes_too() {
    for shuts_down in [false, true] {
        let cluster = Cluster::with_apiservers(1);
        let apiserver = &cluster.apiservers[0];
        let proxy = cluster.proxy("").await;
        let _watch = proxy.watch(NODES).await;
        sleep(seconds(1)).await;
        if shuts_down {
            apiserver.send_goaway();
            sleep(millis(10)).await;
        }
        apiserver.end_watches();
        sleep(seconds(3)).await;
        assert_eq!(apiserver.count(Asked::Verification), usize::from(shuts_down));
    }
}

#[tokio::test(start_paused = true)]
async fn a_mirror_whose_watches_are_all_cut_short_is_filled_less_and_less_often() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    let _in_use = proxy.watch(WIDGETS).await;
    for _ in 0..3000 {
        apiserver.end_watches();
        sleep(millis(100)).await;
    }
    assert!((10..30).contains(&apiserver.count(Asked::List)));
}

#[tokio::test(start_paused = true)]
async fn the_tenth_shutdown_of_an_apiserver_is_verified_as_soon_as_the_first() {
    let cluster = Cluster::with_apiservers(1);
    let apiserver = &cluster.apiservers[0];
    let proxy = cluster.proxy("--verify-interval 0").await;
    let _watch = proxy.watch(NODES).await;
    for shutdowns in 1..=10 {
        sleep(seconds(15)).await;
        apiserver.send_goaway();
        sleep(millis(10)).await;
        apiserver.end_watches();
        sleep(seconds(2)).await;
        assert_eq!(apiserver.count(Asked::Verification), shutdowns);
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_moves_to_another_build_after_a_goaway_gets_that_builds_bytes() {
    let cluster = Cluster::with_apiservers(1);
    let apiserver = &cluster.apiservers[0];
    cluster.etcd.put("nodes", "a");
    let proxy = cluster.proxy("").await;
    let _watch = proxy.watch(NODES).await;
    sleep(seconds(1)).await;
    apiserver.send_goaway();
    apiserver.start_upgraded();
    sleep(seconds(15)).await;
    let list = proxy.get(&format!("{NODES}?resourceVersion=0")).await;
    assert_eq!((list.hit().len(), &list.json["items"][0]["build"]), (1, &1.into()));
}
