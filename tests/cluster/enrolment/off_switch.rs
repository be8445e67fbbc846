//! `kube-levee off` and `on`.

use std::time::Instant;

use super::cluster::{Cluster, ENROLL, REPLICAS};
use crate::harness::{process::output_of, sum_metric};

pub async fn it_needs_no_enroll_and_causes_no_list(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let lists = cluster.lists().await;
    let enroll = nodes.pods(ENROLL).await.remove(0);
    nodes.kubectl("scale deploy/kube-levee-enroll --replicas=0").await;
    cluster.until_gone(&enroll).await;

    for (position, peer) in [("off", "apiserver"), ("on", "replica")] {
        let started = Instant::now();
        cluster.switch(position).await;
        cluster.until_relays_use(peer).await;
        println!("  `{position}` moved every connection in {:.1?}", started.elapsed());
        cluster.follows_a_new_service().await;
        assert_eq!(nodes.ready_pods(REPLICAS).await.len(), 2);
    }
    assert_eq!(cluster.lists().await, lists);

    nodes.kubectl("scale deploy/kube-levee-enroll --replicas=1").await;
    cluster.until_installed().await;
}

pub async fn an_upgrade_neither_undoes_it_nor_waits_on_it(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let lists = cluster.lists().await;
    cluster.switch("off").await;
    cluster.until_relays_use("apiserver").await;

    output_of(cluster.upgrade_command("--wait --set podLabels.upgraded=yes")).await;
    let replicas = nodes.ready_pods(&format!("{REPLICAS},upgraded")).await;
    assert_eq!(replicas.len(), 2);
    for replica in replicas {
        let page = nodes.admin.get(&format!("{}:7444/proxy/metrics", replica.path())).await.text();
        assert_eq!(sum_metric(&page, "levee_switched_off", &[]), 1.0, "{page}");
    }
    cluster.until_relays_use("apiserver").await;
    cluster.follows_a_new_service().await;

    cluster.switch("on").await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
}
