//! Upgrades with a mistake in them.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{
    cluster::{Cluster, ENROLL, RELAYS, chart},
    doctor::{self, BAD_RULE},
};
use crate::harness::{
    nodes::{NEXT_TAG, Pod},
    process::{output_of, run},
    until,
};

const MISSING_IMAGE: &str = "--set image.tag=mistyped";

/// Only the first node can hold `enroll`, and nodes that join later get no replica.
pub async fn install_with_enroll_pinned(cluster: &Cluster) {
    cluster.nodes.kubectl("label node --all pool=first").await;
    let placement =
        r"--set nodeSelector.pool=first,enroll.webhookNodeSelector.kubernetes\.io/hostname=node-1";
    cluster.install(&chart(), placement).await;
    assert_eq!(cluster.nodes.pods(ENROLL).await[0].node(), "node-1");
    assert!(cluster.restart_kube_proxy(&[0, 1]).await.iter().all(Pod::is_enrolled));
}

pub async fn a_bad_rule_is_refused_in_the_proxys_words(cluster: &Cluster) {
    let output = is_refused_and_changes_nothing(cluster, BAD_RULE).await;
    assert!(output.contains("lsit"), "{output}");
}

pub async fn a_missing_image_is_refused(cluster: &Cluster) {
    let output = is_refused_and_changes_nothing(cluster, MISSING_IMAGE).await;
    assert!(output.contains("kube-levee-preflight"), "{output}");
}

/// Kubernetes deletes an old relay as soon as it is unready, even if its successor cannot start.
pub async fn a_node_that_loses_its_relay_to_a_forced_upgrade_is_repaired(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let node = &nodes[0];
    let enroll = nodes.pods(ENROLL).await.remove(0);
    let relay = cluster.pods_on(node, RELAYS).await.remove(0);
    let agents = cluster.kube_proxies().await;
    let lists = cluster.lists().await;
    output_of(cluster.upgrade_command(&format!("--no-hooks {MISSING_IMAGE}"))).await;

    node.freeze_kubelet().await;
    let not_ready = Instant::now();
    until("Kubernetes deletes the old relay", async || {
        cluster.pods_on(node, RELAYS).await.iter().all(|pod| pod.name() != relay.name())
    })
    .await;
    sleep(Duration::from_secs(8).saturating_sub(not_ready.elapsed())).await;
    node.thaw_kubelet().await;
    cluster.until_gone(&relay).await;

    cluster.until_repaired(&agents[0]).await;
    cluster.follows_a_new_service().await;
    println!("  it followed Services again {:.0?} after it became NotReady", not_ready.elapsed());
    assert_eq!(cluster.repaired_pods().await, [agents[0].name()]);
    assert_eq!(cluster.lists().await[1], lists[1], "the other node is left alone");

    let ready = nodes.ready_pods(ENROLL).await;
    assert_eq!(Vec::from_iter(ready.iter().map(Pod::name)), [enroll.name()], "the old one stays");
    doctor::until_it_fails_naming(cluster, &[&node.name]).await;
}

pub async fn a_good_upgrade_replaces_the_pinned_enroll(cluster: &Cluster) {
    cluster.upgrade(&format!("image.tag={NEXT_TAG}")).await;
    cluster.until_all_run(NEXT_TAG).await;
    cluster.until_installed().await;
    assert_eq!(cluster.nodes.pods(ENROLL).await[0].node(), "node-1");
    assert!(cluster.restart_kube_proxy(&[0]).await.iter().all(Pod::is_enrolled));
    cluster.follows_a_new_service().await;
    doctor::until_it_passes(cluster).await;
}

/// Returns what Helm printed.
async fn is_refused_and_changes_nothing(cluster: &Cluster, flags: &str) -> String {
    let describe = "get deploy,daemonset,configmap,pod
        -l app.kubernetes.io/instance=kube-levee,app.kubernetes.io/name!=kube-levee-preflight
        -o custom-columns=:.metadata.name,:.metadata.generation,:.data,:..containerID";
    let before = cluster.nodes.kubectl(describe).await;
    assert!(before.contains("config.yaml") && before.contains("containerd://"), "{before}");
    let lists = cluster.lists().await;

    let (succeeded, output) = run(cluster.upgrade_command(flags)).await;
    assert!(!succeeded, "{output}");
    assert_eq!(cluster.nodes.kubectl(describe).await, before);
    assert_eq!(cluster.lists().await, lists);
    cluster.follows_a_new_service().await;
    output
}
