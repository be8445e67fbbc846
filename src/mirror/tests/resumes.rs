//! Watches from revisions that a mirror never saw, and across upgrades of the apiserver.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::testing::{
    Apiserver, Asked, Cluster, Etcd, Fault, NODES, Proxy, WIDGETS, seconds, timed, until,
};

const PLAIN: &str = "/apis/a.test/v1/widgets?";
const WITH_BOOKMARKS: &str = "/apis/a.test/v1/widgets?allowWatchBookmarks=true";

/// A replica that started after `history`, and the revision before that, when there was a widget `old`.
async fn late_replica(
    flags: &str,
    history: impl Fn(&Etcd, &Apiserver),
) -> (Arc<Etcd>, Arc<Apiserver>, Proxy, u64) {
    let cluster = Cluster::with_apiservers(1);
    cluster.etcd.put("widgets", "a");
    let before = cluster.etcd.put("widgets", "old");
    history(&cluster.etcd, &cluster.apiservers[0]);
    cluster.etcd.unrelated_write();
    let proxy = cluster.proxy(flags).await;
    proxy.get(&format!("{WIDGETS}?resourceVersion=0")).await.hit();
    sleep(seconds(1)).await;
    cluster.apiservers[0].forget_requests();
    (cluster.etcd, cluster.apiservers[0].clone(), proxy, before)
}

fn changes(etcd: &Etcd) {
    etcd.put("widgets", "brief");
    etcd.delete("widgets", "brief");
    etcd.delete("widgets", "old");
    etcd.put("widgets", "new");
}

fn changes_and_a_restart(etcd: &Etcd, apiserver: &Apiserver) {
    changes(etcd);
    apiserver.start();
}

#[tokio::test(start_paused = true)]
async fn the_apiserver_replays_what_we_lack_and_the_mirror_goes_on_in_the_same_watch() {
    for path in [PLAIN, WITH_BOOKMARKS] {
        let (etcd, apiserver, proxy, before) = late_replica("", |etcd, _| changes(etcd)).await;
        let mut watch = proxy.resume(path, before).await;
        for event in ["ADDED brief", "DELETED brief", "DELETED old", "ADDED new"] {
            assert_eq!(watch.next_or_bookmark().await, event);
        }
        let bookmark = timeout(seconds(2), watch.next_or_bookmark()).await.ok();
        assert_eq!(bookmark.is_some(), path == WITH_BOOKMARKS);
        assert!(timeout(seconds(10), watch.next()).await.is_err());
        assert_eq!(apiserver.open_forwarded_watches(), 0);
        etcd.put("widgets", "later");
        assert_eq!((watch.next().await, &*watch.served), ("ADDED later".into(), "revision"));
        assert_eq!(apiserver.counts([Asked::Forwarded, Asked::List]), [1, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn all_who_wait_where_only_etcd_has_the_history_share_one_list() {
    let (etcd, apiserver, proxy, before) = late_replica("", changes_and_a_restart).await;
    join_all((0..20).map(async |_| {
        let mut watch = proxy.resume(WITH_BOOKMARKS, before).await;
        assert_eq!([watch.next().await, watch.next().await], ["DELETED old", "ADDED new"]);
    }))
    .await;
    let mut selective = proxy.resume(&format!("{PLAIN}labelSelector=host=new"), before).await;
    assert_eq!(selective.next().await, "ADDED new");
    etcd.delete("widgets", "a");
    etcd.delete("widgets", "new");
    assert_eq!((selective.next().await, apiserver.count(Asked::List)), ("DELETED new".into(), 1));
}

#[tokio::test(start_paused = true)]
async fn where_nobody_has_the_history_or_we_may_not_use_it_the_watch_gets_410() {
    for (flags, compacts) in
        [("", true), ("--bridge-gaps=false", false), ("--max-forwarded-resumes 0", false)]
    {
        let (_, _, proxy, before) = late_replica(flags, |etcd, apiserver| {
            changes_and_a_restart(etcd, apiserver);
            if compacts {
                etcd.compact();
            }
        })
        .await;
        assert_eq!(proxy.resume(WITH_BOOKMARKS, before).await.next().await, "ERROR 410", "{flags}");
    }
}

#[tokio::test(start_paused = true)]
async fn lists_from_etcd_take_only_so_much_time() {
    let (_, apiserver, proxy, before) = late_replica("", changes_and_a_restart).await;
    apiserver.fail(Asked::List, Fault::Slow(seconds(4)));
    assert_eq!(proxy.resume(PLAIN, before).await.next().await, "DELETED old");
    assert_eq!(proxy.resume(PLAIN, before + 1).await.next().await, "ERROR 410");
}

#[tokio::test(start_paused = true)]
async fn a_list_from_etcd_that_fails_is_tried_again_for_a_while() {
    let (_, apiserver, proxy, before) = late_replica("", changes_and_a_restart).await;
    apiserver.fail(Asked::List, Fault::Status(500));
    assert_eq!(proxy.resume(PLAIN, before).await.next().await, "END");
    apiserver.mend(Asked::List);
    assert_eq!(proxy.resume(PLAIN, before).await.next().await, "DELETED old");

    apiserver.fail(Asked::List, Fault::Status(500));
    while proxy.resume(PLAIN, before + 1).await.next().await != "ERROR 410" {
        assert!(apiserver.count(Asked::List) < 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_brings_nothing_gets_the_net_changes_or_else_stays_forwarded_up_to_a_cap() {
    let (etcd, apiserver, proxy, before) =
        late_replica("", |_, apiserver| apiserver.behave_as_1_30()).await;
    let mut watch = proxy.resume(WITH_BOOKMARKS, before).await;
    assert_eq!(
        (watch.next_or_bookmark().await, watch.revision),
        ("BOOKMARK".into(), etcd.revision())
    );
    assert_eq!(apiserver.open_forwarded_watches(), 0);

    let compacted = |etcd: &Etcd, apiserver: &Apiserver| {
        apiserver.behave_as_1_30();
        etcd.unrelated_write();
        etcd.compact();
    };
    let (etcd, apiserver, proxy, before) =
        late_replica("--max-forwarded-resumes 1", compacted).await;
    assert_eq!(proxy.resume(WITH_BOOKMARKS, before).await.next().await, "END");
    let mut lasting = proxy.resume(WITH_BOOKMARKS, before).await;
    assert_eq!(proxy.resume(WITH_BOOKMARKS, before).await.next().await, "ERROR 410");
    assert!(timeout(seconds(100), lasting.next()).await.is_err());
    assert_eq!(apiserver.open_forwarded_watches(), 1);
    etcd.put("widgets", "b");
    assert_eq!(lasting.next().await, "ADDED b");
    until("the mirror has taken over", || apiserver.open_forwarded_watches() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_brings_changes_and_no_bookmark_ends_and_the_next_watch_loses_nothing() {
    let (etcd, apiserver, proxy, before) = late_replica("", |etcd, apiserver| {
        apiserver.behave_as_1_30();
        etcd.put("widgets", "b");
    })
    .await;
    let mut first = proxy.resume(PLAIN, before).await;
    assert_eq!([first.next().await, first.next().await], ["ADDED b", "END"]);
    etcd.put("widgets", "between");
    let mut second = proxy.resume(PLAIN, first.revision).await;
    assert_eq!(second.next().await, "ADDED between");
    until("the mirror has taken over", || apiserver.open_forwarded_watches() == 0).await;
    etcd.put("widgets", "later");
    assert_eq!(second.next().await, "ADDED later");
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_breaks_off_ends_too_late_to_cause_a_list() {
    let (_, apiserver, proxy, before) = late_replica("", |_, _| ()).await;
    let mut watch = proxy.resume(PLAIN, before).await;
    apiserver.kill();
    let (event, took) = timed(watch.next()).await;
    assert!(event == "END" && took > seconds(1), "{event} {took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_watcher_that_came_early_from_inside_our_gap_is_resumed_and_told_of_what_came_and_went() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    drop(proxy.watch(WIDGETS).await);
    apiserver.kill();
    let seen_elsewhere = etcd.put("widgets", "brief");
    etcd.delete("widgets", "brief");
    let mut watch = proxy.resume(WITH_BOOKMARKS, seen_elsewhere).await;
    apiserver.start();
    let (event, took) = timed(watch.next_or_bookmark()).await;
    assert!(event == "END" && took > seconds(1), "{event} {took:?}");
    assert_eq!(proxy.resume(WITH_BOOKMARKS, seen_elsewhere).await.next().await, "DELETED brief");
}

#[tokio::test(start_paused = true)]
async fn a_watcher_from_before_a_restore_is_not_taken_for_one_that_is_ahead() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    let backup = etcd.revision();
    let mut watch = proxy.watch(WIDGETS).await;
    etcd.create_many("widgets", 5);
    let lost = etcd.revision();
    sleep(seconds(1)).await;
    apiserver.kill();
    etcd.restore(backup);
    apiserver.start();
    while watch.next().await != "ERROR 410" {}
    assert_eq!(proxy.resume(PLAIN, lost).await.next().await, "ERROR 410");

    // There is no witness to take the mirror that far.
    apiserver.fail(Asked::Witness, Fault::Status(500));
    let mut ahead = proxy.resume(PLAIN, etcd.unrelated_write()).await;
    etcd.put("widgets", "b");
    assert_eq!(ahead.next().await, "ADDED b");
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_gives_lists_the_new_bytes_and_watchers_only_the_changes() {
    for gains_streaming_lists in [false, true] {
        let cluster = Cluster::with_apiservers(1);
        let etcd = &cluster.etcd;
        let apiserver = &cluster.apiservers[0];
        if gains_streaming_lists {
            apiserver.behave_as_1_30();
        }
        let first = etcd.put("nodes", "a");
        let proxy = cluster.proxy("").await;
        let mut watch = proxy.watch(NODES).await;
        etcd.put("nodes", "b");
        assert_eq!(watch.next().await, "ADDED b");
        apiserver.kill();
        etcd.put("nodes", "c");
        apiserver.start_upgraded();
        if gains_streaming_lists {
            assert_eq!(watch.next().await, "END");
            watch = proxy.resume(&format!("{NODES}?"), first).await;
            assert_eq!((watch.next().await, &*watch.served), ("ADDED b".into(), "hit"));
        }
        assert_eq!(watch.next().await, "ADDED c");
        let list = proxy.get(&format!("{NODES}?resourceVersion=0")).await;
        assert_eq!((list.hit().len(), &list.json["items"][0]["build"]), (3, &1.into()));
    }
}
