//! Nodes that join, and on which the relay cannot do its work. Each stage needs the one before it.

use std::time::Instant;

use super::{
    cluster::{Cluster, KUBE_PROXY, RELAYS},
    doctor,
};
use crate::harness::{
    eventually,
    nodes::{Node, Pod},
    process::run,
    until,
};

pub async fn a_node_without_our_image_goes_direct(cluster: &Cluster) {
    let node = &cluster.nodes[2];
    let agent = join(cluster, node).await;
    let joined = Instant::now();
    assert!(agent.is_enrolled(), "a new node gets the benefit of the doubt");

    cluster.until_repaired(&agent).await;
    cluster.nodes.follow_a_new_service([node]).await;
    println!("  it followed Services {:.0?} after it joined", joined.elapsed());
    doctor::until_it_fails_naming(cluster, &[&node.name]).await;

    let later = &cluster.nodes[3];
    assert!(!join(cluster, later).await.is_enrolled(), "the pull still fails");
    cluster.nodes.follow_a_new_service([later]).await;
    cluster.nodes.remove(later).await;
}

pub async fn a_node_that_cannot_fall_back_is_not_enrolled(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let node = &nodes[2];
    nodes.control_plane.raise_firewall_against(&node.address).await;
    node.add_image(&nodes.proxy_image).await;
    until_its_relay_relays(cluster, node).await;
    // Every relay is unready at first, so only its own answer shows that this one will stay so.
    assert!(node.fetch("http://127.0.0.1:7441/livez").await.is_some());
    assert_eq!(node.fetch("http://127.0.0.1:7441/readyz").await, None);
    doctor::until_it_fails_naming(cluster, &[&node.name, "cannot fall back"]).await;
    assert!(cluster.pods_on(node, RELAYS).await[0].is_running());
    assert!(!cluster.restart_kube_proxy(&[2]).await[2].is_enrolled());

    cluster.switch("off").await;
    until("the other nodes fall back", async || {
        nodes[0].relay_metric("levee_relay_fallback", &[]).await == Some(1.0)
    })
    .await;
    cluster.follows_a_new_service().await;
    cluster.switch("on").await;
}

pub async fn its_relay_is_upgraded_all_the_same(cluster: &Cluster) {
    let node = &cluster.nodes[2];
    let tag = env!("CARGO_PKG_VERSION");
    assert!(!cluster.pods_on(node, RELAYS).await[0].image().ends_with(tag));
    cluster.upgrade(&format!("image.tag={tag}")).await;
    cluster.until_all_run(tag).await;
    until_its_relay_relays(cluster, node).await;
}

pub async fn it_is_enrolled_once_it_can_fall_back(cluster: &Cluster) {
    cluster.nodes.control_plane.remove_firewall().await;
    cluster.until_installed().await;
    assert!(cluster.restart_kube_proxy(&[2]).await[2].is_enrolled());
    cluster.follows_a_new_service().await;
    doctor::until_it_passes(cluster).await;
}

pub async fn losing_the_way_later_is_loud(cluster: &Cluster) {
    let node = &cluster.nodes[2];
    let lists = cluster.lists().await;
    let can_fall_back = async || node.relay_metric("levee_relay_can_fall_back", &[]).await;
    assert_eq!(can_fall_back().await, Some(1.0));

    cluster.nodes.control_plane.raise_firewall_against(&node.address).await;
    doctor::until_it_fails_naming(cluster, &[&node.name, "cannot fall back"]).await;
    assert_eq!(can_fall_back().await, Some(0.0), "the alert is on this gauge");
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
}

pub async fn a_node_that_joins_behind_a_firewall_goes_direct(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let node = &nodes[4];
    nodes.remove(&nodes[2]).await;
    nodes.control_plane.raise_firewall_against(&node.address).await;
    node.add_image(&nodes.proxy_image).await;
    let agent = join(cluster, node).await;
    let joined = Instant::now();
    assert!(agent.is_enrolled(), "nothing is known against it yet");

    cluster.until_repaired(&agent).await;
    nodes.follow_a_new_service([node]).await;
    println!("  it went direct {:.0?} after it joined", joined.elapsed());
    doctor::until_it_fails_naming(cluster, &[&node.name, "cannot fall back"]).await;
}

/// Returns the node's first kube-proxy.
async fn join(cluster: &Cluster, node: &Node) -> Pod {
    node.power_on().await;
    eventually("the node has a kube-proxy", async || cluster.pods_on(node, KUBE_PROXY).await.pop())
        .await
}

/// Until a process on the node can list through the relay, as kube-proxy.
async fn until_its_relay_relays(cluster: &Cluster, node: &Node) {
    let nodes = &cluster.nodes;
    let token = nodes.kubectl("create token kube-proxy").await;
    let ca = nodes.kubectl(r"get configmap kube-levee-relay -o jsonpath={.data.ca\.crt}").await;
    let ca = nodes.folder().write("relay-ca.crt", ca);
    until("the relay relays", async || {
        let mut list = nodes.kubectl_on(node);
        list.args(["--server", "https://127.0.0.1:7442", "--certificate-authority", &ca]);
        list.args(["--token", token.trim(), "get", "--raw", "/api/v1/nodes?resourceVersion=0"]);
        run(list).await.1.contains("NodeList")
    })
    .await;
}
