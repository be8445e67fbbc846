//! Compressed watches, and rules that leave out fields or updates, against the real apiserver.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    Client, ControlPlane, Process,
    client::Watch,
    fixtures::{create_all, everything, pod},
    unique, until,
    wire::{Item, fields},
};

const BY_RULE: &str = r#"hit; rule="r""#;
const METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[track_caller]
fn assert_same_but_for_managers(ours: &Item, theirs: &Item) {
    if ours.bytes.starts_with(b"{") {
        let mut expected = theirs.json();
        assert!(expected["metadata"].as_object_mut().unwrap().remove("managedFields").is_some());
        return assert_eq!(ours.json(), expected);
    }
    let [metadata, with_managers] = [ours, theirs].map(|item| fields(&item.bytes, 1)[0]);
    assert!(fields(metadata, 17).is_empty() && fields(with_managers, 17).len() > 1);
    assert!((1..17).all(|number| fields(metadata, number) == fields(with_managers, number)));
    assert!((2..9).all(|number| fields(&ours.bytes, number) == fields(&theirs.bytes, number)));
}

#[tokio::test]
async fn omit_gives_the_apiservers_objects_less_their_managed_fields() {
    let plane = ControlPlane::shared().await;
    let (proxy, admin) = (plane.proxy_with_rule("omit: [managed-fields]", "").await, plane.admin());
    let (agent, crd) = (proxy.client(&plane.account(&[everything()]).await), plane.crd(true).await);
    let pods = |namespace: &str| format!("/api/v1/namespaces/{namespace}/pods");
    for (agent, is_custom) in
        [(agent.clone(), true), (agent.clone(), false), (agent.protobuf(), false)]
    {
        let (direct, namespace) = (agent.at(plane.address), plane.namespace().await);
        let (path, object) = if is_custom {
            (crd.path_in(&namespace), crd.plain("a"))
        } else {
            (pods(&namespace), pod("a", ""))
        };
        let (one, any) = (format!("{path}/a"), format!("{path}?resourceVersion=0"));
        admin.create(&format!("{path}?fieldManager=first"), object).await;
        let label = async |value| {
            admin
                .patch(
                    &format!("{one}?fieldManager=second"),
                    json!({ "metadata": { "labels": { "k": value } } }),
                )
                .await
        };
        let revision = label("1").await["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
        let list = format!("{path}?resourceVersion={revision}&resourceVersionMatch=NotOlderThan");
        for (agent, direct) in
            [(agent.clone(), direct.clone()), (agent.accept(METADATA), direct.accept(METADATA))]
        {
            let (ours, theirs) = (agent.get(&list).await, direct.get(&list).await);
            assert_eq!(ours.served(), BY_RULE);
            assert_same_but_for_managers(&ours.list().items[0], &theirs.list().items[0]);
        }
        assert!(agent.get(&one).await.text().contains("second"), "a forwarded answer is untouched");

        // The mirror's history starts where it was filled, which may be after another test's write.
        let from = format!("{path}?resourceVersion={}", agent.get(&list).await.list().revision);
        let (mut ours, mut theirs) = (agent.watch(&from).await, direct.watch(&from).await);
        assert_eq!(ours.head.served(), BY_RULE);
        let mut copy = agent.accept("application/json").get(&any).await.list().items[0].json();
        copy["metadata"]["labels"]["own"] = "1".into();
        let written = admin.send("PUT", &one, Some(&copy)).await.ok().text();
        assert!(
            written.contains("first") && written.contains("second"),
            "writing a copy back keeps the managers"
        );
        admin.delete(&one).await;
        loop {
            let (ours, theirs) = (ours.change().await, theirs.change().await);
            assert_eq!(ours.kind, theirs.kind);
            assert_same_but_for_managers(&ours.item, &theirs.item);
            if ours.kind == "DELETED" {
                break;
            }
        }
    }
}

#[tokio::test]
async fn skip_updates_hides_only_noise_and_no_revision_freezes() {
    let plane = ControlPlane::shared().await;
    let effects = "skip-updates: [node-heartbeats, pod-container-status]";
    let (proxy, admin) =
        (plane.proxy_with_rule(effects, "--bookmark-interval 1h").await, plane.admin());
    let hurried = plane.proxy_with_rule(effects, "--bookmark-interval 100ms").await;
    let (account, name) = (plane.account(&[everything()]).await, unique("noisy"));
    let ready = |status: &str, minute: u32| json!({ "conditions": [{ "type": "Ready", "status": status, "lastHeartbeatTime": format!("2027-01-01T00:0{minute}:00Z") }] });
    let restarts = |count: u32| json!([{ "name": "c", "image": "i", "restartCount": count }]);
    let of_node = [
        (ready("True", 0), true),
        (ready("True", 1), false),
        (ready("False", 2), true),
        (ready("False", 3), false),
    ];
    let of_pod = [
        (json!({ "containerStatuses": restarts(1), "phase": "Running" }), true),
        (
            json!({ "containerStatuses": restarts(2), "conditions": [{ "type": "Ready", "status": "True" }] }),
            false,
        ),
        (json!({ "containerStatuses": restarts(3), "podIP": "192.0.2.1" }), true),
        (json!({ "containerStatuses": restarts(4) }), false),
    ];
    let pods = format!("/api/v1/namespaces/{}/pods", plane.namespace().await);
    for (path, object, statuses) in [
        ("/api/v1/nodes", json!({ "metadata": { "name": name } }), of_node),
        (&pods, pod(&name, ""), of_pod),
    ] {
        let revision = |object: Value| {
            object["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap()
        };
        let (agent, selection) = (
            proxy.client(&account),
            format!("{path}?fieldSelector=metadata.name%3D{name}&resourceVersion=0"),
        );
        let mut watches = [agent.watch(&selection).await, agent.protobuf().watch(&selection).await];
        let mut without_bookmarks = hurried.client(&account).watch(&selection).await;
        let mut expected = vec![revision(admin.create(path, object).await)];
        let mut last_noise = 0;
        for (status, is_news) in statuses {
            last_noise = revision(
                admin.patch(&format!("{path}/{name}/status"), json!({ "status": status })).await,
            );
            expected.extend(is_news.then_some(last_noise));
        }
        while without_bookmarks.change().await.item.revision < last_noise {}

        expected.push(revision(
            admin
                .patch(
                    &format!("{path}/{name}"),
                    json!({ "metadata": { "annotations": { "a": "b" } } }),
                )
                .await,
        ));
        for watch in &mut watches {
            assert_eq!(watch.head.served(), BY_RULE);
            for revision in &expected {
                assert_eq!(watch.change().await.item.revision, *revision, "{path}");
            }
        }
        admin.delete(&format!("{path}/{name}")).await;
    }
}

#[tokio::test]
async fn a_streaming_list_is_compressed_for_whoever_accepts_it() {
    let plane = ControlPlane::shared().await;
    if !plane.streams_lists("compressed streaming lists") {
        return;
    }
    let (proxy, crd, admin) = (plane.proxy("").await, plane.crd(false).await, plane.admin());
    create_all(
        &admin,
        &crd.path(),
        (0..100).map(|n| {
            crd.object(&format!("w{n}"), json!({}), json!({ "color": "blue ".repeat(400) }))
        }),
    )
    .await;
    let agent = proxy.client(&plane.account(&[everything()]).await);
    let path = format!(
        "{}?sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true&timeoutSeconds=2",
        crd.path()
    );
    let (mut plain, mut gzip) =
        (agent.watch(&path).await.hit(), agent.gzip().watch(&path).await.hit());
    let bytes =
        |(items, _): (Vec<Item>, _)| Vec::from_iter(items.into_iter().map(|item| item.bytes));
    assert_eq!(bytes(gzip.initial_events().await), bytes(plain.initial_events().await));
    assert!(
        gzip.wire_bytes * 10 < plain.wire_bytes && gzip.head.header("vary") == "Accept-Encoding"
    );
    // To their ends, where the CRC is checked and no more bytes can come.
    for watch in [&mut plain, &mut gzip] {
        while watch.next().await.is_some() {}
    }
    assert_eq!(
        proxy.metric("levee_response_bytes_total", &[]).await,
        (gzip.wire_bytes + plain.wire_bytes) as f64
    );
    assert_eq!(agent.gzip().watch(&crd.path()).await.hit().head.header("content-encoding"), "");
}

/// Enough of them for their feed to have a window.
pub async fn fellow_watchers(agent: &Client, path: &str) -> Vec<Watch> {
    join_all((0..16).map(async |_| agent.gzip().watch(path).await)).await
}

#[tokio::test]
async fn compressed_watches_share_a_window_unless_they_are_of_secrets_or_config_maps() {
    let plane = ControlPlane::shared().await;
    let (proxy, admin) = (
        plane.proxy_with_rule("compress-watches: true", "--cache secrets,configmaps").await,
        plane.admin(),
    );
    let (agent, namespace) =
        (proxy.client(&plane.account(&[everything()]).await), plane.namespace().await);
    let random = String::from_iter((0..4000).map(|_| fastrand::alphanumeric()));
    for (plural, shares) in [("serviceaccounts", true), ("secrets", false), ("configmaps", false)] {
        let path = format!("/api/v1/namespaces/{namespace}/{plural}");
        let mut watch = fellow_watchers(&agent, &format!("{path}?resourceVersion=0")).await;
        let mut sizes = Vec::new();
        for name in ["a", "b"] {
            admin
                .create(
                    &path,
                    json!({ "metadata": { "name": name, "annotations": { "random": random } } }),
                )
                .await;
            assert_eq!(watch[0].changes(1).await, [format!("ADDED {name}")]);
            sizes.push(watch[0].wire_bytes);
        }
        assert_eq!(
            (watch[0].head.served(), sizes[1] - sizes[0] < 1000),
            (BY_RULE, shares),
            "{plural}"
        );
    }
}

#[tokio::test]
async fn a_watch_that_the_apiserver_has_to_start_is_one_gzip_member() {
    let plane = ControlPlane::shared().await;
    let (crd, admin) = (plane.crd(false).await, plane.admin());
    let first = admin.create(&crd.path(), crd.plain("a")).await;
    admin.create(&crd.path(), crd.plain("b")).await;
    let proxy =
        plane.proxy_with_rule("compress-watches: true", &format!("--warm {}", crd.name())).await;
    // The mirror takes over at this event. A bookmark would do too, but the apiserver may skip that.
    admin.create(&crd.path(), crd.plain("c")).await;
    let path = format!(
        "{}?timeoutSeconds=8&resourceVersion={}",
        crd.path(),
        first["metadata"]["resourceVersion"].as_str().unwrap()
    );
    let mut watch = proxy.client(&plane.account(&[everything()]).await).gzip().watch(&path).await;
    assert_eq!((watch.head.served(), watch.head.header("content-encoding")), ("revision", "gzip"));
    assert_eq!(watch.changes(2).await, ["ADDED b", "ADDED c"]);
    proxy.until_metric("levee_watchers", &[], 1.0).await;
    admin.create(&crd.path(), crd.plain("d")).await;
    assert_eq!(watch.changes(1).await, ["ADDED d"]);
    watch.rest().await;
}

/// Go's reader holds back what it has inflated until it meets a flush, so each event is waited for.
#[tokio::test]
async fn kubectl_gets_each_lone_event_of_a_compressed_watch() {
    let plane = ControlPlane::shared().await;
    let (crd, admin) = (plane.crd(false).await, plane.admin());
    let effects = "compress-watches: true, omit: [managed-fields]";
    let proxy = plane.proxy_with_rule(effects, "--lone-list-qps 0").await;
    let agent = proxy.client(&plane.account(&[everything()]).await);
    let kubeconfig = agent.kubeconfig(&proxy.folder, "agent");
    let mut kubectl =
        plane.kubectl_command(&kubeconfig, &format!("get {} --watch -o name", crd.name()));
    let kubectl = Process::spawn(&mut kubectl, proxy.folder.path("kubectl.log").into());
    proxy.until_metric("levee_rule_requests_total", &["compress-watches"], 1.0).await;
    let mut _fellows = Vec::new();
    for name in ["alone", "first-of-the-window", "in-step"] {
        admin.create(&crd.path(), crd.plain(name)).await;
        until(name, async || kubectl.log().contains(name)).await;
        _fellows.push(fellow_watchers(&agent, &format!("{}?resourceVersion=0", crd.path())).await);
    }
    assert_eq!(proxy.mirror(&crd.name()).await["feeds"], 1);
}
