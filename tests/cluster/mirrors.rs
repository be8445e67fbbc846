//! Lists and watches from a mirror, and the life of one.

use serde_json::json;

use crate::harness::{
    ControlPlane, PROTOBUF, eventually,
    fixtures::{everything, named, pod, revision, rule},
    until,
};

#[tokio::test]
async fn lists_and_events_are_the_apiservers_bytes() {
    let plane = ControlPlane::shared().await;
    let (crd, namespace, admin) = (plane.crd(true).await, plane.namespace().await, plane.admin());
    let (proxy, account) = (plane.proxy("").await, plane.account(&[everything()]).await);
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    let (json, protobuf) = (proxy.client(&account), proxy.client(&account).protobuf());
    for (path, object, client) in [
        (
            crd.path_in(&namespace),
            crd.object("w", json!({}), json!({ "color": "<é\u{2028}>" })),
            &protobuf,
        ),
        (pods.clone(), pod("p", "n"), &json),
        (pods.clone(), pod("q", "n"), &protobuf),
    ] {
        let (direct, name) =
            (client.at(plane.address), object["metadata"]["name"].as_str().unwrap().to_owned());
        let from = revision(&admin.create(&path, object).await);
        let list = client.get(&format!("{path}?resourceVersion={from}")).await;
        let exact =
            format!("{path}?resourceVersion={}&resourceVersionMatch=Exact", list.hit().revision);
        assert_eq!(list.body, direct.get(&exact).await.body);

        let selected =
            format!("{path}?labelSelector=in=yes&resourceVersion={}", list.hit().revision);
        let (mut ours, mut theirs) =
            (client.watch(&selected).await.hit(), direct.watch(&selected).await);
        assert_eq!(ours.head.header("content-type"), theirs.head.header("content-type"));
        for labels in [
            json!({ "in": "yes" }),
            json!({ "more": "x" }),
            json!({ "in": "no" }),
            json!({ "more": "y" }),
            json!({ "in": "yes" }),
        ] {
            admin
                .patch(&format!("{path}/{name}"), json!({ "metadata": { "labels": labels } }))
                .await;
        }
        admin.delete(&format!("{path}/{name}")).await;
        let mut kinds = Vec::new();
        while kinds.iter().filter(|kind| *kind == "DELETED").count() < 2 {
            let event = ours.change().await;
            assert_eq!(event, theirs.change().await);
            kinds.push(event.kind);
        }
        assert_eq!(kinds[..4], ["ADDED", "MODIFIED", "DELETED", "ADDED"]);
    }
}

#[tokio::test]
async fn bookmarks_and_timeouts() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--bookmark-interval 100ms").await);
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    let from = client.get(&format!("{}?resourceVersion=0", crd.path())).await.hit().revision;
    let path = format!("{}?labelSelector=unused&resourceVersion={from}", crd.path());
    let mut with = client.watch(&format!("{path}&allowWatchBookmarks=true")).await.hit();
    let first = with.next().await.unwrap();
    assert_eq!((&*first.kind, first.item.revision), ("BOOKMARK", from));
    let unselected = revision(&plane.admin().create(&crd.path(), crd.plain("other")).await);

    let bookmark = with.next().await.unwrap();
    assert_eq!(bookmark.kind, "BOOKMARK");
    assert!(bookmark.item.revision > from && bookmark.item.json()["kind"] == "Widget");
    until("a bookmark passes the write", async || {
        with.next().await.unwrap().item.revision >= unselected
    })
    .await;
    assert_eq!(client.watch(&format!("{path}&timeoutSeconds=1")).await.hit().rest().await, []);
}

#[tokio::test]
async fn a_watch_from_the_future_waits_for_it() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--bookmark-interval 50ms").await);
    let (client, admin) = (proxy.client(&plane.account(&[crd.readable()]).await), plane.admin());
    let future = plane.unrelated_write().await + 40;
    let mut watch = client
        .watch(&format!("{}?resourceVersion={future}&allowWatchBookmarks=true", crd.path()))
        .await
        .hit();
    let mut written = 0;
    while written <= future {
        written = revision(&admin.create(&crd.path(), crd.plain(&format!("w{written}"))).await);
    }
    until("the first later write comes", async || {
        let event = watch.next().await.unwrap();
        assert!(event.item.revision > future);
        event.kind == "ADDED" && event.item.revision == written
    })
    .await;
}

#[tokio::test]
async fn a_resume_from_before_our_history_starts_upstream_and_goes_on_from_the_cache() {
    let plane = ControlPlane::shared().await;
    let (admin, path) =
        (plane.admin(), format!("/api/v1/namespaces/{}/serviceaccounts", plane.namespace().await));
    let old = revision(&admin.create(&path, named("a")).await);
    admin.create(&path, named("b")).await;
    plane.unrelated_write().await;
    let proxy = plane.proxy("").await;
    let client = proxy.client(&plane.account(&[everything()]).await);

    let mut watches = Vec::new();
    let metadata = format!("{PROTOBUF};as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
    for (accept, bookmarks) in [("application/json", false), (PROTOBUF, true), (&metadata, false)] {
        let query = format!("{path}?resourceVersion={old}&allowWatchBookmarks={bookmarks}");
        // An apiserver that stalls for a second may skip the replay's bookmark. The watch then ends.
        let watch = eventually("the mirror takes a watch over", async || {
            let mut watch = client.accept(accept).watch(&query).await;
            assert_eq!(
                (watch.change().await.summary(), watch.head.served()),
                ("ADDED b".into(), "revision")
            );
            proxy.until_metric("levee_upstream_streams", &[], 0.0).await;
            if proxy.metric("levee_watchers", &[]).await == (watches.len() + 1) as f64 {
                return Some(watch);
            }
            assert!(watch.rest().await.is_empty());
            None
        })
        .await;
        watches.push((watch, bookmarks));
    }
    admin.create(&path, named("c")).await;
    for (mut watch, bookmarks) in watches {
        let next = if bookmarks { watch.change().await } else { watch.next().await.unwrap() };
        assert_eq!(next.summary(), "ADDED c");
    }
}

#[tokio::test]
async fn only_eligible_resources_are_mirrored() {
    let plane = ControlPlane::shared().await;
    let (crd, account) = (plane.crd(false).await, plane.account(&[everything()]).await);
    let wide = plane.proxy(&format!("--cache * --no-cache *.{}", crd.group)).await;
    let (default, secrets) = (plane.proxy("").await, plane.proxy("--cache secrets").await);
    for (path, expected) in [
        ("/api/v1/services", ["hit", "hit", "hit"]),
        (&crd.path(), ["hit", "resource", "hit"]),
        ("/api/v1/configmaps", ["resource", "hit", "resource"]),
        ("/api/v1/secrets", ["resource", "resource", "hit"]),
        ("/api/v1/events", ["resource", "resource", "resource"]),
        ("/api/v1/componentstatuses", ["resource", "no-mirror", "resource"]),
    ] {
        for (proxy, expected) in [&default, &wide, &secrets].into_iter().zip(expected) {
            assert_eq!(
                proxy
                    .client(&account)
                    .get(&format!("{path}?resourceVersion=0"))
                    .await
                    .ok()
                    .served(),
                expected,
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn what_the_proxy_may_not_watch_is_forwarded_and_explained() {
    let plane = ControlPlane::shared().await;
    let crd = plane.crd(false).await;
    let reviews = rule("*", "tokenreviews", &["create"]);
    let own = plane
        .account(&[
            reviews,
            rule("*", "subjectaccessreviews", &["create"]),
            rule(&crd.group, "widgets", &["list"]),
        ])
        .await;
    let proxy = plane.setup(own.clone()).start("").await;
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    let path = format!("{}?resourceVersion=0", crd.path());
    assert_eq!(client.get(&path).await.ok().served(), "no-mirror");
    assert!(proxy.mirror(&crd.name()).await["problem"].as_str().unwrap().contains("cannot watch"));

    plane.grant(&own.user(), None, &[rule(&crd.group, "widgets", &["watch"])]).await;
    until("it is mirrored", async || client.get(&path).await.ok().served() == "hit").await;
    // It may not read the CRD, so it does not know the selectable fields.
    assert_eq!(
        client.get(&format!("{path}&fieldSelector=spec.color=red")).await.served(),
        "selector"
    );
}

#[tokio::test]
async fn an_unused_mirror_expires_unless_it_is_warmed_or_watched() {
    let plane = ControlPlane::shared().await;
    let (idle, watched, warmed) =
        (plane.crd(false).await, plane.crd(false).await, plane.crd(false).await);
    plane.admin().create(&warmed.path(), warmed.plain("w")).await;
    let proxy = plane
        .proxy(&format!(
            "--mirror-idle-timeout 500ms --warm *.{} --warm nodes:json,absent.levee.test",
            warmed.group
        ))
        .await;
    assert_eq!(proxy.mirror(&warmed.name()).await["objects"], 1);
    assert_eq!(proxy.mirror("nodes").await["encoding"], "json");

    let client = proxy.client(&plane.account(&[everything()]).await);
    let _watch = client.watch(&watched.path()).await.hit();
    client.get(&format!("{}?resourceVersion=0", idle.path())).await.hit();
    until("it expires", async || proxy.mirror(&idle.name()).await.is_null()).await;
    until("its upstream watch ends", async || plane.watches_of(&idle.group, "widgets").await == 0)
        .await;
    for kept in [&watched, &warmed] {
        assert_eq!(proxy.mirror(&kept.name()).await["state"], "live");
    }
}

#[tokio::test]
async fn the_admin_port_keeps_names_from_the_network() {
    let plane = ControlPlane::shared().await;
    let proxy = plane.proxy("").await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    assert_eq!(client.get("/apis/chosen.by.caller/v1/things").await.status, 404);
    client.create("/api/v1/namespaces/default/configmaps?dryRun=All", named("x")).await;
    let (_, metrics) = proxy.admin("/metrics").await;
    assert!(
        !metrics.contains("chosen.by.caller")
            && metrics.lines().all(|line| line.contains("levee_"))
    );
    assert_eq!(
        proxy.metric("levee_requests_total", &[r#"class="write""#, r#"code="201""#]).await,
        1.0
    );
    assert_eq!(proxy.metric("levee_client_connections", &[]).await, 1.0);

    for (path, status) in [
        ("/livez", 200),
        ("/metrics", 200),
        ("/status", 403),
        ("/", 403),
        ("/debug/pprof/profile", 403),
    ] {
        assert_eq!(
            crate::harness::proxy::plain_get(proxy.admin_address, "rebound.example", path).await.0,
            status
        );
    }
}
