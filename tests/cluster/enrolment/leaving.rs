//! Uninstalls that cannot finish in their time. Each stage needs the one before it.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, ENROLLED, KUBE_PROXY, RELAYS},
    witness::{self, WITNESSES},
};
use crate::harness::{
    PATIENCE, eventually,
    nodes::Pod,
    process::{output_of, run},
    until, within,
};

const WITNESS_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/witness";

pub async fn an_on_delete_daemon_set_is_waited_for(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    cluster
        .upgrade("enroll.enabled=true,enroll.giveBackSeconds=20,presets.calico=true,replicas=1")
        .await;
    cluster.until_installed().await;
    cluster.enrol(KUBE_PROXY).await;
    let witnesses = witness::start(cluster).await;
    let set_template = async |strategy: &str, label: Value| {
        let template = json!({ "metadata": { "labels": { "held-back": label } } });
        let spec = json!({ "updateStrategy": { "type": strategy }, "template": template });
        nodes.admin.patch(WITNESS_SET, json!({ "spec": spec })).await;
    };
    set_template("OnDelete", json!("yes")).await;

    let log = uninstall_in_vain(cluster).await;
    assert!(log.contains("kube-system/witness") && log.contains("OnDelete"), "{log}");
    until("the other DaemonSet is given back", async || {
        !cluster.kube_proxies().await.iter().any(Pod::is_enrolled)
    })
    .await;
    let now = cluster.ready_on_each_node(WITNESSES).await;
    assert!(now.iter().map(Pod::name).eq(witnesses.iter().map(Pod::name)));

    call_it_off(cluster).await;
    set_template("RollingUpdate", json!(null)).await;
}

pub async fn a_successor_that_crash_loops_is_named(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    nodes.kubectl("create configmap witness --from-literal BROKEN=yes").await;
    uninstall_in_vain(cluster).await;
    let crashing = eventually("a successor crash-loops", async || {
        nodes.pods(WITNESSES).await.into_iter().find(Pod::has_restarted)
    })
    .await;
    assert!(!crashing.is_enrolled());

    let log = uninstall_in_vain(cluster).await;
    assert!(log.contains(&format!("kube-system/{}", crashing.name())), "{log}");
    let enrolled = nodes.ready_pods(&format!("{WITNESSES},{ENROLLED}")).await;
    assert_eq!(enrolled.len(), 1, "both attempts leave the other node alone");

    call_it_off(cluster).await;
    nodes.kubectl("delete configmap witness").await;
    cluster.delete(&crashing).await;
}

pub async fn the_give_back_goes_on_by_itself(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let pace = Duration::from_secs(30);
    cluster.enrol(WITNESSES).await;
    nodes.admin.patch(WITNESS_SET, json!({ "spec": { "minReadySeconds": pace.as_secs() } })).await;
    uninstall_in_vain(cluster).await;

    within(2 * PATIENCE, "no pod is enrolled", async || {
        nodes.pods(ENROLLED).await.is_empty().then_some(())
    })
    .await;
    let successors = cluster.ready_on_each_node(WITNESSES).await;
    let apart = successors[0].created().abs_diff(successors[1].created());
    println!("  with a minReadySeconds of {pace:?}, the successors came {apart:?} apart");
    assert!(apart >= pace);
    witness::never_lost_the_apiserver(cluster).await;
    cluster.follows_a_new_service().await;
}

pub async fn a_second_uninstall_leaves_nothing(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    // The switch's ConfigMap is not Helm's, and must go too.
    cluster.switch("off").await;
    until("the last successor has been ready for long enough", async || {
        nodes.admin.get(WITNESS_SET).await.json()["status"]["numberAvailable"] == 2
    })
    .await;
    let output = run(nodes.helm("uninstall kube-levee")).await;
    assert!(output.0, "{}", output.1);

    nothing_of_ours_is_left(cluster).await;
    assert!(nodes.pods(ENROLLED).await.is_empty());
    witness::never_lost_the_apiserver(cluster).await;
    cluster.follows_a_new_service().await;
}

pub async fn nothing_of_ours_is_left(cluster: &Cluster) {
    let list = "get --all-namespaces -o name all,endpointslice,secret,configmap,serviceaccount,role,rolebinding,\
                clusterrole,clusterrolebinding,mutatingwebhookconfiguration,flowschema,\
                poddisruptionbudget,validatingadmissionpolicy,validatingadmissionpolicybinding";
    until("nothing is left", async || !cluster.nodes.kubectl(list).await.contains("kube-levee"))
        .await;
}

/// Returns the Job's log.
async fn uninstall_in_vain(cluster: &Cluster) -> String {
    let nodes = &cluster.nodes;
    let list =
        "get deploy,daemonset,service,mutatingwebhookconfiguration,secret -l owner!=helm -o name";
    let before = nodes.kubectl(list).await;
    let (succeeded, output) = run(nodes.helm("uninstall kube-levee")).await;
    assert!(!succeeded, "{output}");
    assert_eq!(nodes.kubectl(list).await, before);
    assert_eq!(nodes.ready_pods(RELAYS).await.len(), 2);
    let log = nodes.kubectl("logs job/kube-levee-give-back").await;
    assert!(log.contains("nothing was removed"), "{log}");
    log
}

/// The release can then be upgraded, and enrols pods again.
async fn call_it_off(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    nodes.kubectl("annotate configmap kube-levee-relay kube-levee.io/giving-back-").await;
    let history = output_of(nodes.helm("history kube-levee --max 1 -o json")).await;
    let history: Value = serde_json::from_str(&history).unwrap();
    let revision = &history[0]["revision"];
    output_of(nodes.helm(&format!("rollback kube-levee {revision}"))).await;

    cluster.upgrade(&format!("podLabels.called-off=at-{revision}")).await;
    nodes.kubectl("rollout status deploy/kube-levee").await;
    cluster.until_installed().await;
    assert!(cluster.restart_kube_proxy(&[0, 1]).await.iter().all(Pod::is_enrolled));
    cluster.follows_a_new_service().await;
}
