//! The relay, between agents and real replicas and apiservers on loopback.

use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{
    ControlPlane, fixtures::everything, informer::Informers, node_relay::NodeRelay, pki::Ca,
    process::run, proxy::command, relay::Relay, unique, until,
};

const NODES: &str = "/api/v1/nodes?resourceVersion=0";

#[tokio::test(flavor = "multi_thread")]
async fn agents_follow_the_best_route_without_a_list() {
    let (plane, ca) = (ControlPlane::shared().await, Ca::new("ours"));
    let (crd, account, admin) =
        (plane.crd(false).await, plane.account(&[everything()]).await, plane.admin());
    let mut replicas = vec![plane.replica(&ca, "").await, plane.replica(&ca, "").await];
    let addresses = Vec::from_iter(replicas.iter().map(|replica| replica.address));
    let relay = NodeRelay::start(&ca, &plane.ca, &addresses, &[plane.address]).await;
    let agent = relay.program.client(&account);
    let informers =
        Informers::start_with(&agent, vec![format!("{}?", crd.path()); 4], |_| true).await;
    agent.http1().get(NODES).await.hit();
    replicas[0].client(&account).get(NODES).await.hit();
    let until_followed = async || {
        admin.create(&crd.path(), crd.plain(&unique("w"))).await;
        informers.until_right(&admin).await;
    };
    until_followed().await;

    // The whole node is on one replica, which now hangs with its connections open.
    if replicas[0].metric("levee_watchers", &[]).await < 4.0 {
        replicas.reverse();
    }
    replicas[0].until_metric("levee_watchers", &[], 4.0).await;
    replicas[0].process.signal(Signal::STOP);
    replicas[1].until_metric("levee_watchers", &[], 4.0).await;
    assert_eq!(relay.program.metric("levee_relay_connections", &["apiserver"]).await, 0.0);
    until_followed().await;

    replicas.clear();
    relay.program.until_metric("levee_relay_connections", &["apiserver"], 4.0).await;
    assert_eq!(relay.program.metric("levee_relay_fallback", &[]).await, 1.0);
    until_followed().await;

    let back = plane.replica(&ca, "").await;
    relay.publish(&[back.address], &[plane.address]);
    back.until_metric("levee_watchers", &[], 4.0).await;
    until_followed().await;
    assert_eq!(informers.relists(), [].into());
}

#[tokio::test]
async fn a_replica_that_is_not_ready_is_not_used() {
    let (plane, ca) = (ControlPlane::shared().await, Ca::new("ours"));
    let link = Relay::start(&[], Duration::ZERO).await;
    let flags = format!("--warm nodes --upstream https://{}", link.address);
    let replica = plane.replica_as(&ca, "replica.kube-levee.invalid", &flags).await;
    let relay =
        NodeRelay::start(&ca, &plane.ca, &[replica.address], &[plane.address]).await.program;
    let agent = relay.client(&plane.account(&[everything()]).await);
    assert_eq!(agent.get(NODES).await.ok().served(), "direct");
    link.set_backends(&[plane.address]);
    until("the replica serves", async || agent.fresh().get(NODES).await.ok().served() == "hit")
        .await;
}

#[tokio::test]
async fn an_apiserver_that_has_left_its_service_is_tried_last() {
    let (plane, ca) = (ControlPlane::shared().await, Ca::new("ours"));
    let [departed, present] = [
        Relay::start(&[], Duration::ZERO).await,
        Relay::start(&[plane.address], Duration::ZERO).await,
    ];
    let relay = NodeRelay::start(&ca, &plane.ca, &[], &[]).await;
    relay.publish_departure(departed.address, present.address);
    let agent = relay.program.client(&plane.account(&[everything()]).await);
    let has_failed = || relay.program.process.log().contains("cannot connect");
    for _ in 0..20 {
        agent.fresh().get(NODES).await.ok();
    }
    assert!(!has_failed());

    departed.set_backends(&[plane.address]);
    present.set_backends(&[]);
    agent.fresh().get(NODES).await.ok();
    until("the other was tried first", async || has_failed()).await;
}

#[tokio::test]
async fn peers_whose_certificates_are_wrong_get_nothing() {
    let (plane, ca, other) = (ControlPlane::shared().await, Ca::new("ours"), Ca::new("other"));
    let name = "replica.kube-levee.invalid";
    // From a stranger's CA, from the cluster's, and with the name that every node has a key for.
    let mut impostors = Vec::new();
    for (signer, name) in [(&other, name), (&plane.ca, name), (&ca, "127.0.0.1")] {
        impostors.push(plane.replica_as(signer, name, "").await.ready().await);
    }
    let addresses = Vec::from_iter(impostors.iter().map(|impostor| impostor.address));
    let account = plane.account(&[everything()]).await;
    let working = NodeRelay::start(&ca, &plane.ca, &addresses, &[plane.address]).await.program;
    assert_eq!(working.client(&account).get(NODES).await.ok().served(), "direct");
    assert!(working.process.log().matches("refusing a replica").count() >= 3);

    // Here the apiserver is the one that its CA does not vouch for.
    let relay = NodeRelay::start(&ca, &other, &[], &[plane.address]).await.program;
    let agent = relay.client(&account);
    tokio::select! {
        reply = agent.try_send("GET", NODES, None) => panic!("{reply:?}"),
        () = until("it has refused again and again", async || relay.process.log().matches("invalid peer certificate").count() > 5) => {}
    }
    assert_eq!(relay.admin("/readyz").await.0, 503);

    // Such a relay does not take over from one that works.
    let mut successor = command(&relay.folder);
    successor.args(
        "relay --node-name n --directory . --tls-dir . --admin-listen 127.0.0.1:0".split(' '),
    );
    successor.args(["--listen", &working.address.to_string()]);
    let (passed, output) = run(successor).await;
    assert!(!passed && output.contains("leaves the port to the one that is running"), "{output}");
}
