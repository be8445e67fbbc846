//! What other platforms and installers put in our way.

use serde_json::json;

use super::cluster::{Cluster, chart};
use crate::harness::{
    eventually,
    fixtures::named,
    nodes::{Pod, TOOLS_IMAGE},
    process::output_of,
    programs::ROOT,
    until,
};

/// Talos has its KubePrism there. It runs Flannel in kube-system, so the chart is told of another account.
pub async fn install_beside_another_listener_on_loopback(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    for node in nodes.running() {
        output_of(nodes.busybox_on(node, "httpd -p 127.0.0.1:7445 -h /usr/share")).await;
        let listeners = output_of(nodes.busybox_on(node, "netstat -ltn")).await;
        assert!(listeners.contains("127.0.0.1:7445"), "{listeners}");
    }
    let presets = "--set presets.calico-typha=true,presets.flannel=true
                   --set presetAccounts.flannel={elsewhere:flannel}";
    cluster.install(&chart(), presets).await;
    let annotation = r"get mutatingwebhookconfiguration kube-levee-enroll
                       -o jsonpath={.metadata.annotations.admissions\.enforcer/disabled}";
    assert_eq!(nodes.kubectl(annotation).await.trim(), "true");
}

pub async fn pods_of_talos_and_calicos_operator_come_out_right(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    nodes.kubectl(&format!("create -f {ROOT}/tests/cluster/enrolment/platforms.yaml")).await;
    let kube_proxy = first_pod(cluster, "shape=talos").await;
    let arguments = &kube_proxy.0["spec"]["containers"][0]["args"];
    assert_eq!(*arguments, json!(["--master=https://127.0.0.1:7442"]));

    until("install-cni has run", async || !nodes.ready_pods("shape=operator").await.is_empty())
        .await;
    let said = nodes.kubectl("logs -n calico-system daemonset/calico-node -c install-cni").await;
    let config = r#"{"name":"$(NOT_A_VARIABLE)$$","plugins":[{"type":"calico","kubernetes":{"k8s_api_root": "https://127.0.0.1:7442","kubeconfig":"__KUBECONFIG_FILEPATH__"}}]}"#;
    for line in [
        &*format!("CNI_NETWORK_CONFIG={config}"),
        "KUBERNETES_SERVICE_HOST=127.0.0.1",
        "KUBERNETES_SERVICE_PORT=7442",
    ] {
        assert!(said.lines().any(|said| said == line), "{line} is not in:\n{said}");
    }
    nodes.kubectl("delete daemonset --all-namespaces -l shape").await;
}

/// Flannel's manifest has both.
pub async fn a_namespace_and_its_daemon_set_may_come_together(cluster: &Cluster) {
    let admin = &cluster.nodes.admin;
    let labels = json!({ "shape": "flannel" });
    let spec = json!({
        "hostNetwork": true, "serviceAccountName": "flannel", "terminationGracePeriodSeconds": 0,
        "containers": [{ "name": "flannel", "image": TOOLS_IMAGE }],
    });
    let template = json!({ "metadata": { "labels": labels }, "spec": spec });
    let daemon_set = json!({
        "metadata": { "name": "flannel", "labels": labels },
        "spec": { "selector": { "matchLabels": labels }, "template": template },
    });
    for namespace in ["kube-flannel", "elsewhere"] {
        admin.create("/api/v1/namespaces", named(namespace)).await;
        admin
            .create(&format!("/api/v1/namespaces/{namespace}/serviceaccounts"), named("flannel"))
            .await;
        let daemon_sets = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets");
        admin.create(&daemon_sets, daemon_set.clone()).await;
    }
    let pods = eventually("each node has both pods", async || {
        Some(cluster.nodes.ready_pods("shape=flannel").await).filter(|pods| pods.len() == 4)
    })
    .await;
    assert!(pods.iter().all(Pod::is_enrolled));
    cluster.nodes.kubectl("delete daemonset --all-namespaces -l shape").await;
}

async fn first_pod(cluster: &Cluster, selector: &str) -> Pod {
    eventually(&format!("there is a pod with {selector}"), async || {
        cluster.nodes.pods(selector).await.pop()
    })
    .await
}
