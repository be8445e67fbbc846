//! Consistent reads from the cache are never stale.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{
    ControlPlane, Options, PROTOBUF,
    faulty_link::FaultyLink,
    fixtures::{CRDS, create_all, everything, revision},
    skip, until,
};

pub const STREAMING: &str =
    "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

/// Returns how many proofs the proxies made by a probe alone, and with a witness.
async fn no_read_misses_a_write(replicas: usize, busy: bool, reads: usize) -> [f64; 2] {
    let plane = ControlPlane::shared().await;
    let (crd, admin, streams) = (
        plane.crd(false).await,
        plane.admin(),
        plane.streams_lists("streaming lists under writes"),
    );
    for name in ["w0", "w1", "w2"] {
        admin.create(&crd.path(), crd.plain(name)).await;
    }
    // Over a slow link a mirror is always behind, so an answer without proof would be caught.
    let link = FaultyLink::start(&[plane.address], Duration::from_millis(25)).await;
    let flags = format!("--upstream https://{} --lone-list-qps 0 --client-qps 0", link.address);
    let (proxies, account) = (
        join_all((0..replicas).map(|_| plane.proxy(&flags))).await,
        plane.account(&[crd.readable()]).await,
    );

    let (acknowledged, done, lagged) =
        ([0, 0, 0].map(AtomicU64::new), AtomicBool::new(false), AtomicBool::new(false));
    let write = async |object: usize| {
        let written = admin
            .patch(
                &format!("{}/w{object}", crd.path()),
                json!({ "spec": { "size": fastrand::u32(..) } }),
            )
            .await;
        acknowledged[object].fetch_max(revision(&written), SeqCst);
    };
    let writer = async |object| {
        while busy && !done.load(SeqCst) {
            write(object).await;
        }
    };
    let reader = async |number: usize| {
        // Only a read that a mirror would have got wrong proves anything, so it goes on until one is.
        for turn in (0..).take_while(|turn| *turn < reads || !lagged.load(SeqCst)) {
            assert!(turn < 100, "the mirrors never lag");
            let client = proxies[(number + turn) % replicas].client(&account);
            client.get(&format!("{}?resourceVersion=0", crd.path())).await.hit();
            write(number % 3).await;
            plane.unrelated_write().await;
            let owed = acknowledged.each_ref().map(|revision| revision.load(SeqCst));
            let holds = |items: &[crate::harness::Item]| {
                items.len() == 3 && items.iter().zip(owed).all(|(item, owed)| item.revision >= owed)
            };
            let any = async {
                client.get(&format!("{}?resourceVersion=0", crd.path())).await.hit().items
            };
            let consistent = async {
                match turn % 3 {
                    1 if streams => {
                        client
                            .watch(&format!("{}?{STREAMING}", crd.path()))
                            .await
                            .hit()
                            .initial_events()
                            .await
                            .0
                    }
                    2 => {
                        client
                            .get(&format!(
                                "{}?resourceVersion={}",
                                crd.path(),
                                owed.iter().max().unwrap()
                            ))
                            .await
                            .hit()
                            .items
                    }
                    _ => client
                        .pages(&format!("{}?limit=2", crd.path()))
                        .await
                        .iter()
                        .flat_map(|page| page.hit().items)
                        .collect(),
                }
            };
            let (any, consistent) = tokio::join!(any, consistent);
            assert!(holds(&consistent), "{consistent:?} misses one of {owed:?}");
            lagged.fetch_or(!holds(&any), SeqCst);
        }
    };
    let readers = async {
        join_all((0..if busy { 6 } else { 2 }).map(reader)).await;
        done.store(true, SeqCst);
    };
    tokio::join!(readers, writer(0), writer(1));
    let mut proofs = [0.0; 2];
    for proxy in &proxies {
        for (count, method) in proofs.iter_mut().zip(["probe", "witness"]) {
            *count += proxy.metric("levee_proofs_total", &[method]).await;
        }
    }
    proofs
}

#[tokio::test]
async fn on_a_busy_resource() {
    for replicas in [1, 2] {
        assert!(no_read_misses_a_write(replicas, true, 12).await[0] > 0.0);
    }
}

#[tokio::test]
async fn on_a_quiet_resource() {
    if ControlPlane::shared().await.streams_lists("the bookmark witness") {
        for replicas in [1, 2] {
            assert!(no_read_misses_a_write(replicas, false, 12).await[1] > 0.0);
        }
    }
}

#[tokio::test]
async fn streaming_lists_are_served_on_1_30_with_the_feature_gates() {
    streaming_lists_are_served("1.30.3", "WatchList=true,ConsistentListFromCache=true").await;
}

/// There a list does not move the watch cache, so a witness needs a streaming list for its probe.
#[tokio::test]
async fn streaming_lists_are_served_where_consistent_lists_read_etcd() {
    streaming_lists_are_served("1.33.4", "WatchList=true,ConsistentListFromCache=false").await;
}

/// Its own streaming lists time out on a quiet resource.
#[tokio::test]
async fn a_resource_is_mirrored_on_1_30_with_only_the_gate_for_streaming_lists() {
    let plane = plane_with("1.30.3", "WatchList=true").await;
    let crd = plane.crd(false).await;
    let client_account = plane.account(&[crd.readable()]).await;
    plane.admin().create(&crd.path(), crd.plain("w")).await;
    plane.unrelated_write().await;
    let proxy = plane.proxy(&format!("--warm {}", crd.name())).await;
    let list =
        proxy.client(&client_account).get(&format!("{}?resourceVersion=0", crd.path())).await;
    assert_eq!(list.hit().names(), ["w"]);
}

async fn plane_with(version: &'static str, gates: &str) -> Arc<ControlPlane> {
    let flags = vec![format!("--feature-gates={gates}")];
    ControlPlane::start(Options { version: Some(version), flags, ..Options::default() }).await
}

async fn streaming_lists_are_served(version: &'static str, gates: &str) {
    let plane = plane_with(version, gates).await;
    if !plane.programs.etcd_is_recent() {
        return skip("streaming lists behind a feature gate", "they need etcd 3.5.13 or later");
    }
    let crd = plane.crd(false).await;
    let proxy = plane.proxy(&format!("--warm {}", crd.name())).await;
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    for count in 1..=3 {
        plane.admin().create(&crd.path(), crd.plain(&format!("w{count}"))).await;
        let written = plane.unrelated_write().await;
        let mut watch = client.watch(&format!("{}?{STREAMING}", crd.path())).await.hit();
        let (items, end) = watch.initial_events().await;
        assert!(items.len() == count && end.item.revision >= written);
    }
    assert!(proxy.metric("levee_proofs_total", &["witness"]).await > 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_goaway_is_no_lost_link() {
    let flags = vec!["--goaway-chance=0.02".into()];
    let plane = ControlPlane::start(Options { flags, audit: true, ..Options::default() }).await;
    let crd = plane.crd(false).await;
    let admin = plane.admin();
    admin.create(&crd.path(), crd.plain("w")).await;
    let flags = format!("--warm {} --lone-list-qps 0 --client-qps 0", crd.name());
    let proxy = plane.proxy(&flags).await;
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    let path = format!("{}/w", crd.path());
    // Each list needs a probe. That none of 300 gets a GOAWAY happens once in 400 runs.
    for size in 0..300 {
        // With three writes to each list the resource counts as busy, so probes come sooner.
        let mut written = 0;
        for part in 0..3 {
            let spec = json!({ "size": 3 * size + part });
            written = revision(&admin.patch(&path, json!({ "spec": spec })).await);
        }
        assert!(client.get(&crd.path()).await.hit().revision >= written);
    }
    let audit = plane.audit(&crd.path());
    let is_own_watch = |event: &&serde_json::Value| {
        let uri = event["requestURI"].as_str().unwrap();
        event["verb"] == "watch" && !uri.contains("probe") && !uri.ends_with("timeoutSeconds=3")
    };
    assert_eq!(audit.iter().filter(is_own_watch).count(), 1);
    assert_eq!(proxy.metric("levee_mirror_verifications_total", &[]).await, 0.0);
    assert_eq!(proxy.metric("levee_mirror_fills_total", &[]).await, 1.0);
}

/// Calico's IPAM on a large cluster.
#[tokio::test(flavor = "multi_thread")]
async fn a_storm_of_consistent_paged_lists_stays_off_the_apiserver() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy, admin) = (plane.crd(false).await, plane.proxy("").await, plane.admin());
    create_all(&admin, &crd.path(), (0..2133).map(|i| crd.plain(&format!("a{i:04}")))).await;
    let (account, path) =
        (plane.account(&[crd.readable()]).await, format!("{}?limit=500", crd.path()));
    let list = async || {
        let pages: Vec<_> =
            proxy.client(&account).pages(&path).await.iter().map(|page| page.list()).collect();
        assert!(pages.iter().all(|page| page.revision == pages[0].revision));
        let keys: Vec<_> =
            pages.into_iter().flat_map(|page| page.items).map(|item| item.key).collect();
        assert!(
            keys.is_sorted_by(|a, b| a < b)
                && keys.iter().filter(|key| key.starts_with('a')).count() == 2133
        );
        keys
    };
    let meanwhile = async {
        until("the storm is on", async || proxy.metric("levee_requests_total", &[]).await > 0.0)
            .await;
        admin.create(&crd.path(), crd.plain("new")).await;
        assert_eq!(list().await.last().unwrap(), "new");
    };
    tokio::join!(join_all((0..200).map(|_| list())), meanwhile);
    let upstream = plane.audit(&crd.path()).iter().filter(|event| event["verb"] == "list").count();
    assert!(upstream < 150, "the apiserver served {upstream} of 1,000 pages");
}

#[tokio::test]
async fn a_lone_consistent_list_is_forwarded() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("").await);
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    // The fill that the first caller causes is its proof.
    client.get(&crd.path()).await.hit();
    assert_eq!(client.get(&crd.path()).await.served(), "lone");
    // A forwarded list cannot miss a write either.
    plane.admin().create(&crd.path(), crd.plain("new")).await;
    let forwarded = client.get(&crd.path()).await;
    assert_eq!((forwarded.served(), forwarded.list().names()), ("lone", vec!["new"]));
    until("a herd is served from the cache", async || {
        let path = crd.path();
        join_all((0..100).map(|_| client.get(&path)))
            .await
            .iter()
            .any(|reply| reply.served() == "hit")
    })
    .await;
}

#[tokio::test]
async fn a_streaming_list_ends_its_initial_events_at_once() {
    let plane = ControlPlane::shared().await;
    if !plane.streams_lists("the end bookmark") {
        return;
    }
    let proxy = plane.proxy("--bookmark-interval 1h").await;
    for count in [3, 0] {
        let crd = plane.crd(false).await;
        create_all(&plane.admin(), &crd.path(), (0..count).map(|i| crd.plain(&format!("w{i}"))))
            .await;
        let client = proxy.client(&plane.account(&[crd.readable()]).await);
        for _cold_then_warm in 0..2 {
            let written = plane.unrelated_write().await;
            let (items, end) = client
                .watch(&format!("{}?{STREAMING}", crd.path()))
                .await
                .hit()
                .initial_events()
                .await;
            assert!(items.len() == count && end.item.revision >= written);
        }
        // The apiserver saw no list but probes and the fill.
        let whole_lists = plane
            .audit(&crd.path())
            .into_iter()
            .filter(|e| e["verb"] == "list" && !e["requestURI"].to_string().contains("probe"));
        assert_eq!(whole_lists.count(), 1);
    }
}

#[tokio::test]
async fn a_page_continues_on_another_replica() {
    let plane = ControlPlane::shared().await;
    let (crd, admin) = (plane.crd(false).await, plane.admin());
    let warm = format!("--warm {}", crd.name());
    let (first, second, account) = (
        plane.proxy(&warm).await,
        plane.proxy(&warm).await,
        plane.account(&[crd.readable()]).await,
    );
    admin.create(&crd.path(), crd.plain("a")).await;
    let at = revision(&admin.create(&crd.path(), crd.plain("b")).await);
    first.until_mirrored(&crd.name(), at).await;
    let token = first
        .client(&account)
        .get(&format!("{}?limit=1&resourceVersion={at}", crd.path()))
        .await
        .hit()
        .token;
    admin.delete(&format!("{}/b", crd.path())).await;
    second
        .until_mirrored(&crd.name(), revision(&admin.create(&crd.path(), crd.plain("c")).await))
        .await;

    let path = format!("{}?limit=5&continue={token}", crd.path());
    assert_eq!(second.client(&account).get(&path).await.hit().names(), ["b"]);
    let late = plane.proxy(&warm).await.client(&account).get(&path).await;
    assert_eq!((late.list().names(), late.served()), (vec!["b"], "revision"));
}

#[tokio::test]
async fn a_metadata_list_does_not_spoil_the_full_one() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("").await);
    let client = proxy.client(&plane.account(&[everything()]).await);
    let path = format!("{CRDS}?resourceVersion=0&fieldSelector=metadata.name={}", crd.name());
    for media in ["application/json", PROTOBUF] {
        let partial = (
            format!("{media};as=PartialObjectMetadataList;v=v1;g=meta.k8s.io"),
            "PartialObjectMetadataList",
        );
        for (accept, kind) in
            [partial.clone(), (media.into(), "CustomResourceDefinitionList"), partial]
        {
            let (ours, theirs) = (
                client.accept(&accept).get(&path).await.hit(),
                plane.admin().accept(&accept).get(&path).await.list(),
            );
            assert_eq!((&*ours.kind, ours.items.len(), &ours.items), (kind, 1, &theirs.items));
        }
    }
}
