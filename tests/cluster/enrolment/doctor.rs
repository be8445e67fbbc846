//! `doctor` fails while anything is broken, and passes otherwise, wherever it is run.

use std::{process::Command, time::Instant};

use serde_json::json;

use super::cluster::{Cluster, ENROLL, RELAYS, REPLICAS, chart};
use crate::harness::{
    PATIENCE, eventually,
    nodes::{Pod, TOOLS_IMAGE},
    process::{output_of, run},
    until,
};

pub async fn it_fails_until_a_pod_is_enrolled(cluster: &Cluster) {
    cluster.install(&chart(), "").await;
    let pods = cluster.kube_proxies().await;
    until_it_fails_with(cluster, &[pods[0].name()], &[pods[1].name()]).await;
    assert!(cluster.restart_kube_proxy(&[0, 1]).await.iter().all(Pod::is_enrolled));
    until_it_passes(cluster).await;
}

pub async fn a_canary_is_no_failure(cluster: &Cluster) {
    cluster.upgrade(r"enroll.nodeSelector.kubernetes\.io/hostname=node-2").await;
    assert!(!cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
    until_it_passes(cluster).await;
    cluster.upgrade(r"enroll.nodeSelector.kubernetes\.io/hostname=null").await;
    assert!(cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
}

/// Typha is a Deployment on the host network, under the account of Calico's agents.
pub async fn typha_is_no_failure(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    cluster.upgrade("presets.calico=true").await;
    nodes.kubectl("create serviceaccount calico-node").await;
    let labels = json!({ "k8s-app": "calico-typha" });
    let pod = json!({
        "hostNetwork": true, "serviceAccountName": "calico-node",
        "containers": [{ "name": "typha", "image": TOOLS_IMAGE }],
    });
    let template = json!({ "metadata": { "labels": labels }, "spec": pod });
    let typha = json!({
        "metadata": { "name": "calico-typha" },
        "spec": { "selector": { "matchLabels": labels }, "template": template },
    });
    nodes.admin.create("/apis/apps/v1/namespaces/kube-system/deployments", typha).await;
    nodes.kubectl("rollout status deploy/calico-typha").await;
    nodes.kubectl("rollout status deploy/kube-levee").await;
    assert!(!nodes.pods("k8s-app=calico-typha").await[0].is_enrolled());
    until_it_passes(cluster).await;
}

pub async fn being_off_is_no_failure(cluster: &Cluster) {
    cluster.switch("off").await;
    cluster.until_relays_use("apiserver").await;
    until_it_passes(cluster).await;
    cluster.switch("on").await;
    cluster.until_relays_use("replica").await;
}

/// A bad rule is forced on the replicas, which go on with the old rules until they restart.
pub async fn it_names_each_broken_replica(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let running = nodes.pods(REPLICAS).await;
    output_of(cluster.upgrade_command(&format!("--no-hooks {BAD_RULE}"))).await;
    until_it_fails_with(cluster, &[running[0].name(), "config"], &[running[1].name(), "config"])
        .await;

    let crashing = restart_into_a_crash_loop(cluster, &running[0]).await;
    until_it_fails_naming(cluster, &[crashing.name()]).await;

    let crashing = restart_into_a_crash_loop(cluster, &running[1]).await;
    until_it_fails_naming(cluster, &[crashing.name()]).await;
    assert!(nodes.ready_pods(REPLICAS).await.is_empty());

    output_of(cluster.upgrade_command("--set-json rules=[]")).await;
    // Otherwise each would wait out its back-off.
    nodes.kubectl(&format!("delete pod -l {REPLICAS}")).await;
    until("both replicas are ready", async || nodes.ready_pods(REPLICAS).await.len() == 2).await;
    cluster.until_relays_use("replica").await;
    until_it_passes(cluster).await;
}

/// Helm's flag for a rule with a mistyped verb.
pub const BAD_RULE: &str =
    r#"--set-json rules=[{"name":"typo","match":{"verbs":["lsit"]},"reject":true}]"#;

async fn restart_into_a_crash_loop(cluster: &Cluster, replica: &Pod) -> Pod {
    cluster.delete(replica).await;
    eventually("its successor crash-loops", async || {
        let mut pods = cluster.pods_on(cluster.nodes.node_of(replica), REPLICAS).await;
        pods.pop().filter(Pod::has_restarted)
    })
    .await
}

pub async fn until_it_passes(cluster: &Cluster) {
    until_it_says(cluster, "passes", |passed, _| passed).await;
}

/// Until it fails, and one of its failures has all of `words`.
pub async fn until_it_fails_naming(cluster: &Cluster, words: &[&str]) {
    until_it_fails_with(cluster, words, words).await;
}

/// The same, where either of two sets of words will do.
async fn until_it_fails_with(cluster: &Cluster, these: &[&str], those: &[&str]) {
    until_it_says(cluster, &format!("fails, with {these:?}"), |passed, report| {
        let lines = Vec::from_iter(report.lines());
        let is_wanted = |pair: &[&str]| {
            let has = |words: &[&str]| words.iter().all(|word| pair[0].contains(word));
            let has_remedy = pair[1].trim_start().starts_with("-> ");
            pair[0].starts_with("FAIL") && (has(these) || has(those)) && has_remedy
        };
        !passed && lines.windows(2).any(is_wanted)
    })
    .await;
}

async fn until_it_says(cluster: &Cluster, what: &str, is_right: impl Fn(bool, &str) -> bool) {
    for place in places(cluster).await {
        let started = Instant::now();
        loop {
            let (passed, report) = run(command_in(cluster, place.as_ref())).await;
            if is_right(passed, &report) {
                break;
            }
            let place = place.as_ref().map_or("a workstation", Pod::name);
            assert!(started.elapsed() < PATIENCE, "doctor in {place} never {what}:\n{report}");
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }
}

/// A workstation, which is `None`, and a ready pod of each kind. Only the replicas may have none.
async fn places(cluster: &Cluster) -> Vec<Option<Pod>> {
    let mut places = vec![None];
    for kind in [ENROLL, RELAYS] {
        let ready = async || cluster.nodes.ready_pods(kind).await.pop();
        places.push(Some(eventually(&format!("a pod with {kind} is ready"), ready).await));
    }
    places.extend(cluster.nodes.ready_pods(REPLICAS).await.pop().map(Some));
    places
}

fn command_in(cluster: &Cluster, pod: Option<&Pod>) -> Command {
    match pod {
        Some(pod) => {
            cluster.nodes.kubectl_command(&format!("exec {} -- kube-levee doctor", pod.name()))
        }
        None => cluster.nodes.kube_levee("doctor"),
    }
}
