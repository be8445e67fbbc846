//! Disturbances that pass by themselves, for which no agent may be restarted.

use std::time::{Duration, Instant};

use tokio::time::{sleep, sleep_until};

use super::cluster::{Cluster, ENROLL, RELAYS};
use crate::harness::{nodes::Pod, sum_metric, until};

/// `enroll` repairs a node that has had no relay for a minute. Only waiting shows that it does not.
const LONGER_THAN_A_REPAIR_TAKES: Duration = Duration::from_secs(75);

pub async fn when_a_node_reboots(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let agents = cluster.kube_proxies().await;
    let enroll = nodes.pods(ENROLL).await.remove(0);
    let node = nodes.running().find(|node| node.name != enroll.node()).unwrap();
    let relay = cluster.pods_on(node, RELAYS).await.remove(0);
    node.power_off();
    sleep(LONGER_THAN_A_REPAIR_TAKES).await;
    node.power_on().await;
    until("its relay has started again", async || {
        let again = cluster.pods_on(node, RELAYS).await.remove(0);
        again.is_ready() && again.container()["containerID"] != relay.container()["containerID"]
    })
    .await;
    nothing_was_repaired(cluster, &agents).await;
}

pub async fn when_the_relays_roll(cluster: &Cluster) {
    let agents = cluster.kube_proxies().await;
    let relays = cluster.ready_on_each_node(RELAYS).await;
    cluster.until_the_relays_are_available().await;
    cluster.nodes.kubectl("rollout restart daemonset/kube-levee-relay").await;
    for old in &relays {
        cluster.until_gone(old).await;
    }
    nothing_was_repaired(cluster, &agents).await;
}

/// It comes last, so that its wait would also show a late repair after the other two.
pub async fn when_the_apiserver_is_away_for_three_minutes(cluster: &Cluster) {
    let agents = cluster.kube_proxies().await;
    cluster.nodes.control_plane.kill_apiserver();
    sleep(Duration::from_secs(180)).await;
    cluster.nodes.control_plane.start_apiserver().await;
    until_enroll_works(cluster).await;
    let end = Instant::now() + LONGER_THAN_A_REPAIR_TAKES;
    cluster.follows_a_new_service().await;
    sleep_until(end.into()).await;
    nothing_was_repaired(cluster, &agents).await;
}

async fn nothing_was_repaired(cluster: &Cluster, agents: &[Pod]) {
    cluster.follows_a_new_service().await;
    until_enroll_works(cluster).await;
    let now = cluster.kube_proxies().await;
    assert!(now.iter().all(Pod::is_enrolled));
    assert!(now.iter().map(Pod::name).eq(agents.iter().map(Pod::name)));
    assert_eq!(cluster.repaired_pods().await, [""; 0]);
}

/// An `enroll` that is down repairs nothing either, which would prove nothing.
async fn until_enroll_works(cluster: &Cluster) {
    until("a round of enroll's has worked", async || {
        let page = cluster.metrics_of_enroll().await;
        page.contains("levee_enroll_failing")
            && sum_metric(&page, "levee_enroll_failing", &[]) == 0.0
    })
    .await;
}
