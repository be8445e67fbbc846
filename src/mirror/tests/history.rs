//! How the mirrors share the memory for their recent changes.

use tokio::time::{sleep, timeout};

use crate::testing::{Cluster, Etcd, WIDGETS, millis, seconds};

const GADGETS: &str = "/apis/a.test/v1/gadgets";

/// All the logs get 128 KiB, which is about 125 changes.
const FLAGS: &str = "--max-cache-bytes 1Mi --max-forwarded-resumes 0";

async fn update(etcd: &Etcd, plural: &str, times: usize) -> u64 {
    for _ in 0..times {
        etcd.put(plural, "hot");
        sleep(millis(50)).await;
    }
    etcd.revision()
}

#[tokio::test(start_paused = true)]
async fn the_history_goes_to_whichever_mirror_has_the_events() {
    let (etcd, _, proxy) = Cluster::with_mirror(FLAGS).await;
    let _in_use = (proxy.watch(WIDGETS).await, proxy.watch(GADGETS).await);
    for (plural, path) in [("widgets", WIDGETS), ("gadgets", GADGETS)] {
        sleep(seconds(240)).await;
        let from = update(&etcd, plural, 300).await;
        update(&etcd, plural, 85).await;
        assert_eq!(proxy.resume(&format!("{path}?"), from).await.next().await, "MODIFIED hot");
        let held = proxy
            .app
            .parts
            .mirrors
            .reports()
            .iter()
            .map(|mirror| mirror.usage.history_bytes)
            .sum::<usize>();
        assert!(held <= (128 + 17) << 10, "{held}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_watcher_gets_a_bookmark_before_its_revision_leaves_the_log() {
    let (etcd, _, proxy) = Cluster::with_mirror(FLAGS).await;
    let path = format!("{WIDGETS}?labelSelector=host=a&allowWatchBookmarks=true");
    let mut idle = proxy.resume(&path, etcd.revision()).await;
    let mut bookmarks = 0;
    for _ in 0..100 {
        update(&etcd, "widgets", 5).await;
        let mut elsewhere = proxy.resume(&format!("{WIDGETS}?"), idle.revision).await;
        assert_ne!(elsewhere.next().await, "ERROR 410");
        bookmarks += usize::from(timeout(millis(1), idle.next_or_bookmark()).await.is_ok());
    }
    assert!(bookmarks < 20, "{bookmarks}");
}
