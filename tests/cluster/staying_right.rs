//! A mirror checks itself, and no informer lists again for the proxy's sake.

use std::time::Duration;

use memchr::memmem;
use serde_json::json;

use crate::harness::{
    ControlPlane, Options,
    faulty_link::FaultyLink,
    fixtures::{create_all, everything, named, pod, revision},
    informer::{Informers, write_at_random},
    matrix::{Matrix, Outage::*},
    programs::{Programs, UPGRADE},
    replicas::Replicas,
    until,
};

const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/default/pods";

/// Gives etcd's event for the deletion of the node `victim` a field number that nobody knows.
fn hide_the_deletion(bytes: &mut [u8]) {
    // An event is field 11, with two bytes of length. It has the type 1, and then the key.
    for key in Vec::from_iter(memmem::find_iter(bytes, "/registry/minions/victim")) {
        if let [.., tag @ 0x5a, _, _, 0x08, 0x01, 0x12, _, 0x0a, _] = &mut bytes[..key] {
            *tag = 0x7a;
        }
    }
}

#[tokio::test]
async fn a_deletion_that_an_apiserver_missed_does_not_outlive_it() {
    let plane = ControlPlane::start(Options::default()).await;
    let (admin, link) =
        (plane.admin(), FaultyLink::start(&[plane.etcd_address()], Duration::ZERO).await);
    let (faulty, sound) =
        (plane.add_apiserver_on(&link).await, FaultyLink::start(&[], Duration::ZERO).await);
    let flags = format!(
        "--upstream https://{faulty} --upstream https://{} --lone-list-qps 0",
        sound.address
    );
    let proxy = plane.proxy(&flags).await;
    let client = proxy.client(&plane.account(&[everything()]).await).protobuf();
    admin.create(NODES, named("victim")).await;
    let mut watch = client.watch(NODES).await.hit();
    link.alter(hide_the_deletion);
    admin.delete(&format!("{NODES}/victim")).await;
    admin.create(NODES, named("later")).await;
    assert_eq!(watch.changes(2).await, ["ADDED victim", "ADDED later"]);

    sound.set_backends(&[plane.address]);
    proxy.until_metric("levee_upstream_endpoints", &["\"up\""], 2.0).await;
    plane.kill_apiserver(faulty);
    until("it is gone from the cache", async || {
        assert_eq!(client.insist("GET", NODES, None).await.list().names(), ["later"]);
        client.get(&format!("{NODES}?resourceVersion=0")).await.hit().names() == ["later"]
    })
    .await;
    assert_eq!(watch.change().await.summary(), "ERROR 410");
    let mirror = proxy.mirror("nodes").await;
    assert_eq!([&mirror["verification"], &mirror["differingObject"]], ["mirror-wrong", "victim"]);
    assert!(proxy.process.log().contains("victim"));
}

#[tokio::test(flavor = "multi_thread")]
async fn verification_raises_no_alarm_amid_writes() {
    let old = ControlPlane::start(Options { version: Some("1.30.3"), ..Options::default() });
    for plane in [ControlPlane::shared().await, old.await] {
        let (crd, admin) = (plane.crd(true).await, plane.admin());
        let proxy = plane.proxy(&format!("--warm {} --verify-interval 50ms", crd.name())).await;
        let count =
            async |result| proxy.metric("levee_mirror_verifications_total", &[result]).await;
        while count("").await < 20.0 {
            write_at_random(&admin, &crd.path_in("default"), crd.plain("")).await;
        }
        assert!(
            count("equal").await >= 20.0 && count("wrong").await + count("unsettled").await == 0.0
        );
    }
}

#[tokio::test]
async fn a_watch_moves_between_replicas_whose_gaps_differ() {
    let plane = ControlPlane::start(Options::default()).await;
    let (crd, account) = (plane.crd(false).await, plane.account(&[everything()]).await);
    let replica = async || {
        let link = FaultyLink::start(&[plane.address], Duration::ZERO).await;
        (
            plane.proxy(&format!("--upstream https://{} --probe-interval 1s", link.address)).await,
            link,
        )
    };
    let ((first, first_link), (second, second_link)) = (replica().await, replica().await);
    let from =
        |revision| format!("{}?allowWatchBookmarks=true&resourceVersion={revision}", crd.path());
    plane.admin().create(&crd.path(), crd.plain("a")).await;
    second.client(&account).watch(&from(0)).await.hit();
    let mut watch = first.client(&account).watch(&from(0)).await.hit();
    assert_eq!(watch.change().await.summary(), "ADDED a");

    second_link.cut();
    let seen_only_by_the_first = revision(&plane.admin().create(&crd.path(), crd.plain("b")).await);
    plane.admin().delete(&format!("{}/a", crd.path())).await;
    assert_eq!(watch.changes(2).await, ["ADDED b", "DELETED a"]);
    first_link.set_backends(&[]);
    plane.unrelated_write().await;
    plane.kill_apiserver(plane.address);
    plane.start_apiserver(plane.address).await;

    first_link.set_backends(&[plane.address]);
    let bookmark = watch.next().await.unwrap();
    assert_eq!(bookmark.kind, "BOOKMARK");
    plane.unrelated_write().await;
    second_link.set_backends(&[plane.address]);
    second.until_metric("levee_mirror_fills_total", &["bridged"], 1.0).await;

    // The mirror takes over at this event. A bookmark would do too, but the apiserver may skip that.
    let handover = revision(&plane.admin().create(&crd.path(), crd.plain("c")).await);
    second.until_mirrored(&crd.name(), handover).await;

    // The apiserver can resume from the first of these, and only etcd has the second.
    let agent = second.client(&account);
    let mut moved = agent.watch(&from(bookmark.item.revision)).await;
    let mut behind = agent.watch(&from(seen_only_by_the_first)).await;
    assert_eq!(moved.changes(1).await, ["ADDED c"]);
    assert_eq!(behind.changes(2).await, ["DELETED a", "ADDED c"]);
    second.until_metric("levee_watchers", &[], 2.0).await;
    second.until_metric("levee_upstream_streams", &[], 0.0).await;
    plane.admin().create(&crd.path(), crd.plain("d")).await;
    for watch in [&mut moved, &mut behind] {
        assert_eq!(
            (watch.change().await.summary(), watch.head.served()),
            ("ADDED d".into(), "revision")
        );
    }
    assert_eq!(second.metric("levee_resume_bridges_total", &[]).await, 1.0);
}

/// With the chart's memory, an equal share would be 3.7 MiB, or 260 of these updates. The apiserver
/// may not help, so that only the replicas' own history counts.
#[tokio::test(flavor = "multi_thread")]
async fn informers_of_one_node_each_move_without_a_list_beside_many_mirrors() {
    let plane = ControlPlane::start(Options::default()).await;
    let others = "*.apps,*.batch,*.networking.k8s.io,*.rbac.authorization.k8s.io,*.storage.k8s.io,\
                  *.admissionregistration.k8s.io,*.resource.k8s.io,*.flowcontrol.apiserver.k8s.io,*.policy,*.node.k8s.io,\
                  nodes,services,namespaces";
    let flags = format!("--max-cache-bytes 1Gi --max-forwarded-resumes 0 --warm pods,{others}");
    let (mut replicas, admin) = (Replicas::start(&plane, 3, &flags).await, plane.admin());
    assert!(replicas.running[0].metric("levee_mirrors", &["live"]).await >= 35.0);
    let mut heavy = pod("hot", "elsewhere");
    heavy["metadata"]["annotations"] = json!({ "padding": "x".repeat(7000) });
    create_all(&admin, PODS, [heavy, pod("p", "n7")]).await;
    let agent = plane.anonymous().token(&plane.account(&[everything()]).await.token).protobuf();
    let queries = (0..300).map(|node| format!("{PODS}?fieldSelector=spec.nodeName=n{node}"));
    let informers =
        Informers::start_with(&agent.at(replicas.address), queries.collect(), |_| true).await;

    let update = |n: u32| json!({ "metadata": { "annotations": { "n": n.to_string() } } });
    let mut last = 0;
    for n in 0..400 {
        last = revision(&admin.patch(&format!("{PODS}/hot"), update(n)).await);
    }
    replicas.running[1].until_mirrored("pods", last).await;
    let moving = replicas.running[0].metric("levee_watchers", &[]).await as usize;
    assert!(moving > 50);
    replicas.kill_oldest();
    until("all have moved", async || informers.counts().watches >= 300 + moving).await;
    admin.delete(&format!("{PODS}/p")).await;
    informers.until_right(&admin).await;
    assert_eq!(informers.relists(), [].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_of_the_apiserver_makes_no_informer_list_again() {
    let plane =
        ControlPlane::start(Options { version: Some(UPGRADE[0]), ..Options::default() }).await;
    let (proxy, templates) =
        (plane.proxy("--cache podtemplates").await, "/api/v1/namespaces/default/podtemplates");
    let template =
        |name| json!({ "metadata": { "name": name }, "template": { "spec": pod("", "")["spec"] } });
    plane.admin().create(templates, template("w1")).await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let informers = Informers::start(&client, templates, 8).await;
    let bytes = async || {
        client.get(&format!("{templates}?resourceVersion=0")).await.hit().items.remove(0).bytes
    };
    let before = bytes().await;

    plane.kill_apiserver(plane.address);
    plane.start_apiserver_of(&Programs::find(Some(UPGRADE[1])), plane.address).await;
    plane.admin().create(templates, template("w2")).await;
    informers.until_right(&plane.admin()).await;
    assert_eq!(informers.relists(), [].into());
    let direct = plane.admin().get(templates).await.list().items.remove(0).bytes;
    assert!(direct != before && direct == bytes().await);
    if !plane.programs.etcd_is_recent() {
        crate::harness::skip("a streaming list after an upgrade", "it needs etcd 3.5.13 or later");
    } else {
        let streaming = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
        client.watch(&format!("{templates}?{streaming}")).await.hit();
    }
}

/// The benchmark's part `matrix` has every case.
#[tokio::test(flavor = "multi_thread")]
async fn outages_that_overlap_leave_every_store_right() {
    let mut matrix = Matrix::prepare().await;
    matrix.run(&[ApiserverRestarted, ReplicasRolled]).await;
    matrix.run(&[ReplicaKilled, EtcdRestoredWithBump]).await;
}
