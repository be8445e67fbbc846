//! The life of an installation with enrolment, on two real nodes. It is one test, because a cluster
//! takes long to start, and each stage leaves it as the next one needs it.

mod cluster;

use std::time::Instant;

use serde_json::{Value, json};

use self::cluster::{Cluster, KUBE_PROXY_USER, is_enrolled};
use crate::harness::{
    eventually,
    fixtures::named,
    nodes::{NAMES, Nodes, PROXY_REPOSITORY, path_of},
    process::{output_of, run},
    programs::ROOT,
    until,
};

#[tokio::test(flavor = "multi_thread")]
async fn from_install_to_uninstall() {
    let Some(nodes) = Nodes::start().await else { return };
    let cluster = Cluster { nodes };
    let watches_before = cluster.watches_of_config_maps_and_secrets().await;
    macro_rules! stages {
        ($($stage:expr,)*) => {$(
            let started = Instant::now();
            $stage.await;
            println!("{:.0?}: {}", started.elapsed(), stringify!($stage));
        )*};
    }
    stages! {
        one_command_moves_kube_proxy(&cluster),
        agents_go_on_while_the_replicas_packets_are_dropped(&cluster),
        rolling_anything_causes_no_list(&cluster),
        other_agents_list_through_the_relay(&cluster),
        other_pods_are_not_touched(&cluster),
        without_replicas_agents_use_the_apiserver(&cluster, watches_before),
        without_the_webhook_pods_start_unchanged(&cluster),
        a_cold_node_finds_replicas_that_have_moved(&cluster),
        turning_it_off_gives_agents_back_and_a_rollback_leaves_them_working(&cluster),
        uninstalling_removes_everything_or_nothing(&cluster),
    }
}

async fn one_command_moves_kube_proxy(cluster: &Cluster) {
    let values =
        format!("image.repository={PROXY_REPOSITORY},enroll.enabled=true,presets.kube-proxy=true");
    // The drain time is also the pause between replicas in a rolling update.
    let command =
        format!("install kube-levee {ROOT}/deploy/helm/kube-levee -n kube-system --set {values}");
    let notes =
        output_of(cluster.nodes.helm(&format!("{command} --set replicas=2,drainSeconds=3"))).await;
    assert!(notes.contains("rollout restart"), "{notes}");
    cluster.until_installed().await;
    cluster.until_relays_use("replica").await;
    assert!(!cluster.kube_proxies().await.iter().any(is_enrolled), "running pods are left alone");

    let before = cluster.nodes.reads_by(KUBE_PROXY_USER);
    assert!(cluster.restart_kube_proxy(&[0, 1]).await.iter().all(is_enrolled));
    cluster.follows_a_new_service().await;
    assert!(before > 0 && cluster.nodes.reads_by(KUBE_PROXY_USER) == before);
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

async fn agents_go_on_while_the_replicas_packets_are_dropped(cluster: &Cluster) {
    let lists = cluster.lists().await;
    cluster.block("7443 drop").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
    assert!(is_enrolled(&cluster.restart_kube_proxy(&[0]).await[0]));
    cluster.follows_a_new_service().await;

    let lists = cluster.lists().await;
    cluster.unblock().await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
}

async fn rolling_anything_causes_no_list(cluster: &Cluster) {
    let (nodes, lists) = (&cluster.nodes, cluster.lists().await);
    let relays = nodes.ready_pods("kube-levee.io/relay").await;
    nodes.kubectl("delete secret kube-levee-relay-tls kube-levee-replica-tls").await;
    until("the replicas have new certificates", async || {
        let mut reloaded = true;
        for replica in nodes.ready_pods("app.kubernetes.io/name=kube-levee").await {
            reloaded &= nodes.log_of(&replica).await.contains("reloaded the serving certificate");
        }
        reloaded
    })
    .await;

    nodes.kubectl("rollout restart daemonset/kube-levee-relay").await;
    nodes.kubectl("rollout status daemonset/kube-levee-relay").await;
    for old in relays {
        until("the old relay is gone", async || {
            nodes.admin.get(&path_of(&old)).await.status == 404
        })
        .await;
    }
    cluster.follows_a_new_service().await;

    nodes.admin.create("/api/v1/namespaces", named("kube-flannel")).await;
    cluster.upgrade("presets.calico=true,presets.cilium=true,presets.flannel=true").await;
    nodes.kubectl("rollout status deploy/kube-levee").await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
}

async fn other_agents_list_through_the_relay(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let manifest = format!("{ROOT}/tests/cluster/enrolment/agents.yaml");
    nodes.kubectl(&format!("create -f {manifest}")).await;
    for (shape, account) in [
        ("calico", "kube-system:calico-node"),
        ("cilium", "kube-system:cilium"),
        ("flannel", "kube-flannel:flannel"),
    ] {
        until(shape, async || match &nodes.ready_pods(&format!("shape={shape}")).await[..] {
            [pod] => is_enrolled(pod) && nodes.log_of(pod).await.contains("NodeList"),
            _ => false,
        })
        .await;
        assert_eq!(nodes.reads_by(&format!("system:serviceaccount:{account}")), 0);
    }
}

async fn other_pods_are_not_touched(cluster: &Cluster) {
    let (admin, running) = (&cluster.nodes.admin, cluster.kube_proxies().await.remove(0));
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
    assert!(!is_enrolled(
        &admin.create("/api/v1/namespaces/kube-system/pods?dryRun=All", opted_out).await
    ));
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

async fn without_replicas_agents_use_the_apiserver(cluster: &Cluster, watches_before: f64) {
    let lists = cluster.lists().await;
    cluster.upgrade("replicas=0").await;
    cluster.until_relays_use("apiserver").await;
    cluster.follows_a_new_service().await;
    assert_eq!(cluster.lists().await, lists);
    assert!(is_enrolled(&cluster.restart_kube_proxy(&[1]).await[1]));
    cluster.follows_a_new_service().await;

    let added = eventually("enrolment costs at most three watches a node", async || {
        Some(cluster.watches_of_config_maps_and_secrets().await - watches_before)
            .filter(|added| *added <= 6.0)
    });
    println!("{} more watches on two nodes", added.await);
}

async fn without_the_webhook_pods_start_unchanged(cluster: &Cluster) {
    cluster.block("7445 reject with tcp reset").await;
    assert!(!is_enrolled(&cluster.restart_kube_proxy(&[0]).await[0]));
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
    assert!(!is_enrolled(&cluster.restart_kube_proxy(&[0]).await[0]));
    assert!(cluster.nodes.kubectl(doctor).await.contains("does not match enroll.nodeSelector"));
    cluster.upgrade(r"enroll.nodeSelector.kubernetes\.io/hostname=null").await;
    assert!(is_enrolled(&cluster.restart_kube_proxy(&[0]).await[0]));
}

/// It is the node of `enroll`, which must then reach the apiserver before kube-proxy has made any rule.
async fn a_cold_node_finds_replicas_that_have_moved(cluster: &Cluster) {
    let enroll =
        cluster.nodes.ready_pods("app.kubernetes.io/name=kube-levee-enroll").await.remove(0);
    let cold = NAMES.iter().position(|name| enroll["spec"]["nodeName"] == *name).unwrap();
    let (warm, lists) = (1 - cold, cluster.lists().await);
    cluster.nodes.power_off(cold);
    cluster
        .upgrade(&format!(
            r"replicas=1,port=7543,nodeSelector.kubernetes\.io/hostname={}",
            NAMES[warm]
        ))
        .await;
    cluster.nodes.power_on(cold).await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert!(cluster.kube_proxies().await.iter().all(is_enrolled));
    assert_eq!(cluster.lists().await[warm], lists[warm]);
}

async fn turning_it_off_gives_agents_back_and_a_rollback_leaves_them_working(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    cluster.upgrade("enroll.enabled=false,replicas=0").await;
    assert!(!cluster.kube_proxies().await.iter().any(is_enrolled));
    assert!(
        !nodes
            .kubectl("get daemonset,secret,configmap --all-namespaces -o name")
            .await
            .contains("-relay")
    );

    cluster.upgrade("enroll.enabled=true").await;
    cluster.until_installed().await;
    assert!(is_enrolled(&cluster.restart_kube_proxy(&[0]).await[0]));
    output_of(nodes.helm("rollback kube-levee")).await;
    assert!(
        !nodes.kubectl("get deploy,mutatingwebhookconfiguration -o name").await.contains("enroll")
    );
    // So that the relay has to start again from what was left.
    nodes.kubectl("delete pod -l kube-levee.io/relay").await;
    cluster.follows_a_new_service().await;
    assert!(is_enrolled(&cluster.kube_proxies().await[0]));
}

async fn uninstalling_removes_everything_or_nothing(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    cluster.upgrade("enroll.enabled=true,enroll.giveBackSeconds=12").await;
    cluster.until_installed().await;
    assert!(cluster.restart_kube_proxy(&[1]).await.iter().all(is_enrolled));

    // With this gate, no successor gets ready.
    let set_gates = async |gates: Value| {
        let spec = json!({ "updateStrategy": { "type": "OnDelete" }, "template": { "spec": { "readinessGates": gates } } });
        nodes
            .admin
            .patch(
                "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy",
                json!({ "spec": spec }),
            )
            .await;
    };
    set_gates(json!([{ "conditionType": "example.test/never" }])).await;
    for attempt in ["first", "second"] {
        assert!(!run(nodes.helm("uninstall kube-levee")).await.0);
        assert!(
            nodes.kubectl("logs job/kube-levee-give-back").await.contains("nothing was removed")
        );
        let enrolled = nodes.ready_pods("kube-levee.io/enrolled").await;
        assert_eq!(enrolled.len(), 1, "the {attempt} attempt leaves one node alone");
    }
    assert_eq!(nodes.ready_pods("kube-levee.io/relay").await.len(), 2);
    set_gates(json!(null)).await;
    nodes.kubectl("delete pod -l k8s-app=kube-proxy,!kube-levee.io/enrolled").await;

    // On a busy machine one attempt's 12 s may be too few. The next goes on from there.
    until("the uninstall succeeds", async || run(nodes.helm("uninstall kube-levee")).await.0).await;
    assert!(!cluster.kube_proxies().await.iter().any(is_enrolled));
    let kinds = "all,secret,configmap,serviceaccount,role,rolebinding,clusterrole,clusterrolebinding,\
                 mutatingwebhookconfiguration,flowschema,poddisruptionbudget";
    until("nothing is left", async || {
        !nodes
            .kubectl(&format!("get {kinds} --all-namespaces -o name"))
            .await
            .contains("kube-levee")
    })
    .await;
    cluster.follows_a_new_service().await;
}
