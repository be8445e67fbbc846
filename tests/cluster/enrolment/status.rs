//! `kube-levee status` from outside the cluster.

use super::cluster::{Cluster, REPLICAS};
use crate::harness::{eventually, process::run};

pub async fn it_shows_the_replicas_and_where_each_agent_is(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    until_it_says(cluster, "2 on a replica, 0 fallen back, 0 not enrolled").await;

    cluster.upgrade(r"enroll.nodeSelector.kubernetes\.io/hostname=node-2").await;
    let unenrolled = cluster.restart_kube_proxy(&[0]).await.remove(0);
    let chain = "add table inet firewall; add chain inet firewall output { type filter hook output priority 0; }";
    nodes[1].nft(&format!("{chain}; add rule inet firewall output tcp dport 7443 drop")).await;

    let text = until_it_says(cluster, "0 on a replica, 1 fallen back, 1 not enrolled").await;
    assert!(text.contains(&format!("The node {} has fallen back", nodes[1].name)), "{text}");
    assert!(text.contains(&format!("{} on node-1 is not enrolled", unenrolled.name())), "{text}");
    let replicas = nodes.ready_pods(REPLICAS).await;
    assert_eq!(replicas.len(), 2);
    for replica in replicas {
        let row = text.lines().find(|line| line.starts_with(replica.name()));
        assert!(row.is_some_and(|row| row.contains(" ready ")), "{text}");
    }
    println!("{text}");

    nodes[1].nft("delete table inet firewall").await;
    cluster.until_relays_use("replica").await;
}

async fn until_it_says(cluster: &Cluster, words: &str) -> String {
    eventually(&format!("status says {words}"), async || {
        let (passed, text) = run(cluster.nodes.kube_levee("status")).await;
        (passed && text.contains(words)).then_some(text)
    })
    .await
}
