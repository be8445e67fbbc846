//! Many agents, one upstream.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use serde_json::json;

use crate::harness::{
    ControlPlane, Options,
    fixtures::{create_all, everything, named, pod, revision},
    until,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_watchers_get_each_update_once_from_one_upstream_watch() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--max-client-connections 0").await);
    let (client, admin) = (proxy.client(&plane.account(&[crd.readable()]).await), plane.admin());
    admin.create(&crd.path(), crd.plain("w")).await;
    let path = format!(
        "{}?resourceVersion={}",
        crd.path(),
        client.get(&format!("{}?resourceVersion=0", crd.path())).await.hit().revision
    );
    let watches: Vec<_> = stream::iter(0..1000)
        .map(async |_| client.fresh().watch(&path).await.hit())
        .buffered(20)
        .collect()
        .await;
    assert_eq!(proxy.metric("levee_watchers", &[]).await, 1000.0);
    assert_eq!(proxy.mirror(&crd.name()).await["feeds"], 1);
    assert_eq!(plane.watches_of(&crd.group, "widgets").await, 1);

    let mut written = Vec::new();
    for size in 0..20 {
        written.push(revision(
            &admin.patch(&format!("{}/w", crd.path()), json!({ "spec": { "size": size } })).await,
        ));
    }
    for mut watch in watches {
        for expected in &written {
            assert_eq!(watch.next().await.unwrap().item.revision, *expected);
        }
    }
}

/// A rollout lists everything from every agent, through a cold proxy.
#[tokio::test(flavor = "multi_thread")]
async fn a_list_storm_takes_one_fill_whoever_hangs_up_or_dawdles() {
    const OBJECTS: usize = 20_000;
    // Its own control plane, without auditing, keeps this many writes quick.
    let plane = ControlPlane::start(Options::default()).await;
    let crd = plane.crd(false).await;
    let objects = (0..OBJECTS).map(|i| crd.plain(&format!("w{i}")));
    create_all(&plane.admin(), &crd.path(), objects).await;
    let proxy = plane.proxy("").await;
    let account = plane.account(&[crd.readable()]).await;
    let (client, path) = (proxy.client(&account), format!("{}?resourceVersion=0", crd.path()));

    let first = client.fresh();
    tokio::select! {
        _ = first.get(&path) => panic!("it was answered before the fill"),
        () = until("the fill starts", async || proxy.mirror(&crd.name()).await["state"] == "filling") => drop(first),
    }
    let dawdler = async { client.fresh().start("GET", &path, None).await };
    let (dawdler, whole) = tokio::join!(dawdler, async { client.fresh().get(&path).await });
    let mut dawdler = dawdler.unwrap().into_body();
    let dawdling = tokio::spawn(async move {
        while let Some(Ok(frame)) = dawdler.frame().await {
            tokio::time::sleep(Duration::from_secs_f64(
                frame.into_data().unwrap().len() as f64 / 10_000.0,
            ))
            .await;
        }
    });
    let (listed, segments) = (whole.hit(), proxy.metric("levee_segments_built_total", &[]).await);
    assert_eq!(listed.items.len(), OBJECTS);

    // All are under way before any is read, so a body per client would be in memory now.
    let before = proxy.process.memory("VmRSS");
    let responses =
        join_all((0..98).map(async |_| client.fresh().start("GET", &path, None).await.unwrap()))
            .await;
    assert!(proxy.process.memory("VmRSS").saturating_sub(before) < 10 * whole.body.len());
    for response in responses {
        let reply = crate::harness::Reply::read(response).await.unwrap();
        assert_eq!((reply.served(), reply.body.len()), ("hit", whole.body.len()));
        assert!(reply.body.starts_with(&whole.body[..whole.body.len() - 20]));
    }
    assert!(!dawdling.is_finished());
    assert_eq!(proxy.metric("levee_mirror_fills_total", &[]).await, 1.0);
    assert_eq!(proxy.metric("levee_segments_built_total", &[]).await, segments);
}

/// Short history must not turn into a storm of lists upstream.
#[tokio::test(flavor = "multi_thread")]
async fn watchers_that_resume_get_every_missed_event_or_410() {
    const SELECTOR: &str =
        "labelSelector=!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name";
    let plane = ControlPlane::shared().await;
    let (namespace, account, admin) =
        (plane.namespace().await, plane.account(&[everything()]).await, plane.admin());
    let long = plane.proxy("").await;
    let short = plane.proxy("--max-history-bytes 100Ki --max-forwarded-resumes 0").await;
    let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
    for (name, labels) in
        [("seen", json!({})), ("headless", json!({ "service.kubernetes.io/headless": "" }))]
    {
        admin
            .create(
                &slices,
                json!({ "metadata": { "name": name, "labels": labels }, "addressType": "IPv4" }),
            )
            .await;
    }
    let list = format!("{slices}?{SELECTOR}&resourceVersion=0");
    long.client(&account).protobuf().get(&list).await.hit();
    let left_at = short.client(&account).protobuf().get(&list).await.hit().revision;

    let (mut missed, mut last) = (Vec::new(), 0);
    for n in 0..2000 {
        let name = if n % 4 == 0 { "headless" } else { "seen" };
        let patch = json!({ "metadata": { "annotations": { "n": n.to_string() } } });
        last = revision(&admin.patch(&format!("{slices}/{name}"), patch).await);
        missed.extend((name == "seen").then_some(last));
    }
    short.until_mirrored("endpointslices.discovery.k8s.io", last).await;
    let resume = format!("{slices}?{SELECTOR}&resourceVersion={left_at}");
    let first = &mut Vec::new();
    for _ in 0..100 {
        let mut watch = long.client(&account).protobuf().watch(&resume).await.hit();
        first.clear();
        while first.len() < missed.len() {
            first.push(watch.change().await.item.revision);
        }
        assert_eq!(*first, missed);

        let agent = short.client(&account).protobuf();
        assert_eq!(agent.watch(&resume).await.hit().change().await.summary(), "ERROR 410");
        assert_eq!(agent.get(&resume).await.hit().items[0].revision, last);
    }
    assert_eq!(plane.audit(&account.user()), [] as [serde_json::Value; 0]);
}

/// Neither the headers of a quiet watch nor one small event may wait in a buffer.
#[tokio::test]
async fn headers_and_lone_events_are_not_held_back() {
    let plane = ControlPlane::shared().await;
    let (namespace, account) = (plane.namespace().await, plane.account(&[everything()]).await);
    let proxy = plane.proxy("--bookmark-interval 1h").await;
    let base = proxy.client(&account).gzip();
    for (plural, served) in [("pods", "hit"), ("configmaps", "resource")] {
        for client in [base.clone(), base.http1(), base.protobuf(), base.http1().protobuf()] {
            let (path, name) = (
                format!("/api/v1/namespaces/{namespace}/{plural}"),
                crate::harness::unique("tiny"),
            );
            let mut watch = client
                .watch(&format!("{path}?resourceVersion=0&fieldSelector=metadata.name={name}"))
                .await;
            assert_eq!((watch.head.served(), watch.head.header("content-encoding")), (served, ""));
            plane
                .admin()
                .create(&path, if plural == "pods" { pod(&name, "") } else { named(&name) })
                .await;
            // Nothing else will ever be sent to push it out.
            assert_eq!(watch.next().await.unwrap().summary(), format!("ADDED {name}"));
        }
    }
}
