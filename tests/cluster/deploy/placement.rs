//! Where the real scheduler puts the chart's pods.

use serde_json::{Value, json};

use super::{helm, release::Rendered};
use crate::harness::{Client, ControlPlane, Options, Process, eventually, unique};

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

/// A short name for each pod of the chart, and the kind and name of its owner.
const OWNERS: [(&str, &str, &str); 5] = [
    ("replica", "Deployment", "kube-levee"),
    ("preflight", "Job", "kube-levee-preflight"),
    ("enroll", "Deployment", "kube-levee-enroll"),
    ("give-back", "Job", "kube-levee-give-back"),
    ("relay", "DaemonSet", "kube-levee-relay"),
];
const ALL: &str = "replica preflight enroll give-back relay";

#[tokio::test(flavor = "multi_thread")]
async fn each_pod_goes_only_where_it_should() {
    let plane = ControlPlane::start(Options::default()).await;
    let admin = plane.admin();
    let mut scheduler = plane.programs.command("kube-scheduler");
    scheduler.args(["--secure-port=0", "--leader-elect=false"]);
    scheduler.args(["--kubeconfig", &admin.kubeconfig(&plane.folder, "admin")]);
    let _scheduler = Process::spawn(&mut scheduler, plane.folder.path("scheduler.log").into());

    let tainted =
        |key: &str| json!({ "spec": { "taints": [{ "key": key, "effect": "NoSchedule" }] } });
    let labelled = |key: &str, value: &str| json!({ "metadata": { "labels": { key: value } } });
    let fargate = labelled("eks.amazonaws.com/compute-type", "fargate");
    let by_default = templates("").await;
    for (node, expected) in [
        (json!({}), ALL),
        (tainted("node.kubernetes.io/not-ready"), ALL),
        (tainted("node.kubernetes.io/network-unavailable"), ALL),
        (tainted("node.cilium.io/agent-not-ready"), ALL),
        (tainted("node-role.kubernetes.io/control-plane"), ALL),
        (tainted("CriticalAddonsOnly"), ALL),
        (json!({ "spec": { "unschedulable": true } }), "relay"),
        (tainted("node.kubernetes.io/unreachable"), "relay"),
        (tainted("dedicated"), "relay"),
        (fargate.clone(), ""),
        (labelled("type", "virtual-kubelet"), ""),
        (labelled("kubernetes.io/os", "windows"), ""),
    ] {
        assert_eq!(placed_on(&admin, &node, &by_default).await, expected, "{node}");
    }

    let term = "nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms[0].matchExpressions[0]";
    let in_pool = |value: &str| format!("{value}.{term}.key=pool,{value}.{term}.operator=Exists");
    let apart = "affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution[0]";
    let apart = format!(
        r"{apart}.topologyKey=case,{apart}.labelSelector.matchLabels.app\.kubernetes\.io/name=kube-levee"
    );
    let tolerate = |value: &str| format!("{value}[0].key=dedicated,{value}[0].operator=Exists");
    let select = "enroll.webhookNodeSelector.pool=a,enroll.relayNodeSelector.pool=b";
    let require = [in_pool("enroll.webhookAffinity"), in_pool("enroll.relayAffinity")].join(",");
    let tolerate_webhook = tolerate("enroll.webhookTolerations");
    for (values, node, expected) in [
        (&*tolerate("tolerations"), tainted("dedicated"), "replica preflight relay"),
        (&tolerate_webhook, tainted("dedicated"), "enroll give-back relay"),
        (&tolerate_webhook, tainted("node.kubernetes.io/not-ready"), ALL),
        (&tolerate("enroll.relayTolerations"), tainted("another"), ""),
        (select, labelled("pool", "a"), "replica preflight enroll give-back"),
        (select, labelled("pool", "b"), "replica preflight relay"),
        (&require, labelled("pool", "a"), ALL),
        (&require, json!({}), "replica preflight"),
        (&in_pool("affinity"), json!({}), "enroll give-back relay"),
        (&apart, json!({}), ALL),
        (&apart, fargate, ""),
    ] {
        let placed = placed_on(&admin, &node, &templates(values).await).await;
        assert_eq!(placed, expected, "{values} on {node}");
    }

    let successors = [2, 2, 4, 4].map(|owner| by_default[owner].clone());
    assert_eq!(placed_on(&admin, &json!({}), &successors).await, "enroll enroll relay relay");
}

/// Without a cluster to look at, the chart renders the give-back only as enrolment is turned off.
async fn templates(values: &str) -> Vec<(&'static str, Value)> {
    let mut enrolling = helm("kube-levee", &format!("enroll.enabled=true,{values}"));
    enrolling.arg("--is-upgrade");
    let leaving = helm("kube-levee", &format!("enroll.giveBack=true,replicas=0,{values}"));
    let mut rendered = Rendered::by(enrolling).await;
    rendered.0.extend(Rendered::by(leaving).await.0);
    OWNERS.map(|(pod, kind, name)| (pod, rendered.spec(kind, name)["template"].clone())).into()
}

/// Makes a node with the fields of `patch`, and returns the names of the pods that get onto it, all together.
async fn placed_on(admin: &Client, patch: &Value, templates: &[(&str, Value)]) -> String {
    let name = unique("node");
    let labels = json!({ "case": name, "kubernetes.io/os": "linux" });
    let status = json!({ "allocatable": { "cpu": "4", "memory": "8Gi", "pods": "10" } });
    let node = json!({ "metadata": { "name": name, "labels": labels }, "status": status });
    admin.create("/api/v1/nodes", node).await;
    let node = format!("/api/v1/nodes/{name}");
    // The apiserver gives each new node the taint `not-ready`, which the chart's pods tolerate.
    admin.patch(&node, json!({ "spec": { "taints": null } })).await;
    admin.patch(&node, patch.clone()).await;
    // The scheduler sees a node's changes in order, so a pod that needs this label sees all the others.
    admin.patch(&node, json!({ "metadata": { "labels": { "complete": name } } })).await;
    let any_pod = json!({ "spec": { "containers": [{ "name": "a", "image": "a" }], "tolerations": [{ "operator": "Exists" }] } });
    let witness = create_for(admin, &name, any_pod).await;
    eventually("the scheduler knows the node", async || {
        admin.get(&witness).await.json()["spec"]["nodeName"].as_str().map(drop)
    })
    .await;

    let mut placed = Vec::new();
    for (short_name, template) in templates {
        let pod = create_for(admin, &name, template.clone()).await;
        let is_placed = eventually("the scheduler decides", async || {
            let pod = admin.get(&pod).await.json();
            pod["status"]["conditions"][0]["status"].as_str().map(|status| status == "True")
        })
        .await;
        if is_placed {
            placed.push(*short_name);
        }
    }
    placed.join(" ")
}

/// Creates a pod that no other node will do for, and returns its path.
async fn create_for(admin: &Client, node: &str, mut pod: Value) -> String {
    let name = unique("pod");
    pod["metadata"]["name"] = name.as_str().into();
    pod["spec"]["nodeSelector"]["complete"] = node.into();
    admin.create(PODS, pod).await;
    format!("{PODS}/{name}")
}
