//! The ordinary life of an installation. Each stage leaves the cluster as the next one needs it.

use serde_json::{Value, json};

use super::cluster::{Cluster, ENROLL, KUBE_PROXY_USER, RELAYS, REPLICAS, chart};
use crate::harness::{
    eventually,
    fixtures::named,
    nodes::Pod,
    process::{output_of, run},
    programs::ROOT,
    until,
};

pub async fn one_command_moves_kube_proxy(cluster: &Cluster) {
    let notes = cluster.install(&chart(), "").await;
    assert!(notes.contains("rollout restart"), "{notes}");
    assert!(
        !cluster.kube_proxies().await.iter().any(Pod::is_enrolled),
        "running pods are left alone"
    );

    let before = cluster.nodes.control_plane.reads_by(KUBE_PROXY_USER);
    assert!(cluster.restart_kube_proxy(&[0, 1]).await.iter().all(Pod::is_enrolled));
    cluster.follows_a_new_service().await;
    assert!(before > 0 && cluster.nodes.control_plane.reads_by(KUBE_PROXY_USER) == before);
    let report = cluster.nodes.kubectl("exec deploy/kube-levee-enroll -- kube-levee doctor").await;
    assert!(
        report.contains("2 of 2 agent pods are enrolled") && report.contains("reaches the webhook"),
        "{report}"
    );
    let report = cluster.nodes.kubectl("exec deploy/kube-levee -- kube-levee doctor").await;
    assert!(report.contains("2 cached nodes equal the apiserver's"), "{report}");
    let top = output_of(cluster.nodes.kube_levee("top --once -n kube-system")).await;
    assert!(
        ["on 2 replicas", "kube-proxy/v1", "\nnode-2 "].iter().all(|part| top.contains(part)),
        "{top}"
    );
}

pub async fn agents_go_on_while_the_replicas_packets_are_dropped(cluster: &Cluster) {
    let lists = cluster.lists().await;
    cluster.block("7443 drop").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
    assert!(cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
    cluster.follows_a_new_service().await;

    let lists = cluster.lists().await;
    cluster.unblock().await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
}

pub async fn rolling_anything_causes_no_list(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let lists = cluster.lists().await;
    let relays = nodes.ready_pods(RELAYS).await;
    nodes.kubectl("delete secret kube-levee-relay-tls kube-levee-replica-tls").await;
    until("the replicas have new certificates", async || {
        let mut reloaded = true;
        for replica in nodes.ready_pods(REPLICAS).await {
            reloaded &= nodes.log_of(&replica).await.contains("reloaded the serving certificate");
        }
        reloaded
    })
    .await;

    nodes.kubectl("rollout restart daemonset/kube-levee-relay").await;
    nodes.kubectl("rollout status daemonset/kube-levee-relay").await;
    for old in relays {
        cluster.until_gone(&old).await;
    }
    cluster.follows_a_new_service().await;

    nodes.admin.create("/api/v1/namespaces", named("kube-flannel")).await;
    cluster.upgrade("presets.calico=true,presets.cilium=true,presets.flannel=true").await;
    nodes.kubectl("rollout status deploy/kube-levee").await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
}

pub async fn other_agents_list_through_the_relay(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let manifest = format!("{ROOT}/tests/cluster/enrolment/agents.yaml");
    nodes.kubectl(&format!("create -f {manifest}")).await;
    for (shape, account) in [
        ("calico", "kube-system:calico-node"),
        ("cilium", "kube-system:cilium"),
        ("flannel", "kube-flannel:flannel"),
    ] {
        until(shape, async || match &nodes.ready_pods(&format!("shape={shape}")).await[..] {
            [pod] => pod.is_enrolled() && nodes.log_of(pod).await.contains("NodeList"),
            _ => false,
        })
        .await;
        assert_eq!(nodes.control_plane.reads_by(&format!("system:serviceaccount:{account}")), 0);
    }
}

pub async fn other_pods_are_not_touched(cluster: &Cluster) {
    let admin = &cluster.nodes.admin;
    let Pod(running) = cluster.kube_proxies().await.remove(0);
    let daemon_set = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
    let mut usual = admin.get(daemon_set).await.json()["spec"]["template"].take();
    usual["metadata"]["name"] = "dry-run".into();
    usual["metadata"]["ownerReferences"] = running["metadata"]["ownerReferences"].clone();
    usual["spec"]["affinity"] = running["spec"]["affinity"].clone();
    let is_changed = async |part: &str, key: &str, value: Value| {
        let mut pod = usual.clone();
        pod[part][key] = value;
        let made = admin.create("/api/v1/namespaces/kube-system/pods?dryRun=All", pod).await;
        made.to_string().contains("kube-levee") || made.to_string().contains("7442")
    };
    assert!(is_changed("spec", "hostNetwork", true.into()).await);
    for (part, key, value) in [
        ("spec", "hostNetwork", json!(false)),
        ("spec", "serviceAccountName", json!("default")),
        ("spec", "affinity", json!(null)),
        ("metadata", "ownerReferences", json!(null)),
    ] {
        assert!(!is_changed(part, key, value).await, "{key}");
    }
    let mut opted_out = usual.clone();
    opted_out["metadata"]["annotations"] = json!({ "kube-levee.io/enroll": "false" });
    let opted_out = admin.create("/api/v1/namespaces/kube-system/pods?dryRun=All", opted_out).await;
    assert!(!Pod(opted_out).is_enrolled());
    for (value, expected) in [(json!("false"), false), (json!(null), true)] {
        admin
            .patch(
                daemon_set,
                json!({ "metadata": { "annotations": { "kube-levee.io/enroll": value } } }),
            )
            .await;
        assert_eq!(is_changed("spec", "hostNetwork", true.into()).await, expected);
    }
    cluster.nodes.kubectl("delete daemonset --all-namespaces -l shape").await;
}

pub async fn without_the_webhook_pods_start_unchanged(cluster: &Cluster) {
    cluster.block("7445 reject with tcp reset").await;
    assert!(!cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
    let doctor = "exec deploy/kube-levee-enroll -- kube-levee doctor";
    let (passed, report) = run(cluster.nodes.kubectl_command(doctor)).await;
    assert!(
        !passed
            && report.contains("does not reach the webhook")
            && report.contains("1 of 2 agent pods"),
        "{report}"
    );
    cluster.unblock().await;

    cluster.upgrade(r"enroll.nodeSelector.kubernetes\.io/hostname=node-2").await;
    cluster.until_installed().await;
    assert!(!cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
    assert!(cluster.nodes.kubectl(doctor).await.contains("does not match enroll.nodeSelector"));
    cluster.upgrade(r"enroll.nodeSelector.kubernetes\.io/hostname=null").await;
    assert!(cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
}

pub async fn without_replicas_agents_use_the_apiserver(cluster: &Cluster) {
    let lists = cluster.lists().await;
    cluster.upgrade("replicas=0").await;
    cluster.until_relays_use("apiserver").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
    assert!(cluster.restart_kube_proxy(&[1]).await[1].is_enrolled());
    cluster.follows_a_new_service().await;

    let added = eventually("enrolment costs at most three watches a node", async || {
        Some(cluster.added_watches().await).filter(|added| *added <= 6.0)
    });
    println!("{} more watches on two nodes", added.await);
}

/// It is the node of `enroll`, which must then reach the apiserver before kube-proxy has made any rule.
pub async fn a_cold_node_finds_replicas_that_have_moved(cluster: &Cluster) {
    let enroll = cluster.nodes.ready_pods(ENROLL).await.remove(0);
    let cold = cluster.nodes.node_of(&enroll);
    let warm = if cold.name == cluster.nodes[0].name { 1 } else { 0 };
    let lists = cluster.lists().await;
    cold.power_off();
    let place = format!(r"nodeSelector.kubernetes\.io/hostname={}", cluster.nodes[warm].name);
    cluster.upgrade(&format!("replicas=1,port=7543,{place}")).await;
    cold.power_on().await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert!(cluster.kube_proxies().await.iter().all(Pod::is_enrolled));
    assert_eq!(cluster.lists().await[warm], lists[warm]);
}

pub async fn turning_it_off_gives_agents_back_and_a_rollback_leaves_them_working(
    cluster: &Cluster,
) {
    let nodes = &cluster.nodes;
    cluster.upgrade("enroll.enabled=false,replicas=0").await;
    assert!(!cluster.kube_proxies().await.iter().any(Pod::is_enrolled));
    assert!(
        !nodes
            .kubectl("get daemonset,secret,configmap --all-namespaces -o name")
            .await
            .contains("-relay")
    );

    cluster.upgrade("enroll.enabled=true").await;
    cluster.until_installed().await;
    assert!(cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
    output_of(nodes.helm("rollback kube-levee")).await;
    assert!(
        !nodes.kubectl("get deploy,mutatingwebhookconfiguration -o name").await.contains("enroll")
    );
    // So that the relay has to start again from what was left.
    nodes.kubectl("delete pod -l kube-levee.io/relay").await;
    cluster.follows_a_new_service().await;
    assert!(cluster.kube_proxies().await[0].is_enrolled());
}
