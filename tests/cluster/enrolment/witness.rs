//! An agent on each node that notes every request that fails. It is enrolled under `presets.calico`.

use super::cluster::Cluster;
use crate::harness::{nodes::Pod, programs::ROOT, until};

pub const WITNESSES: &str = "app=witness";

/// Returns its pods, which are enrolled.
pub async fn start(cluster: &Cluster) -> Vec<Pod> {
    let manifest = format!("{ROOT}/tests/cluster/enrolment/witness.yaml");
    cluster.nodes.kubectl(&format!("apply -f {manifest}")).await;
    cluster.enrol(WITNESSES).await
}

/// Waits for one more answer on each node, and fails if any request has ever gone without one.
pub async fn never_lost_the_apiserver(cluster: &Cluster) {
    for node in cluster.nodes.running() {
        let before = node.log_file("witness");
        until("the witness asks again", async || node.log_file("witness") != before).await;
        let mut results = Vec::from_iter(node.log_file("witness").lines().map(String::from));
        results.dedup();
        assert_eq!(results, ["reached"], "on {}", node.name);
    }
}
