//! Pods and nodes as their controllers and the kubelet write them, with each one's managedFields.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use http::Method;
use kube_levee::bench::{Population, Updates, object_name};
use serde_json::{Value, json};

use crate::{harness::Client, lab::Lab};

const WORKLOADS: usize = 60;
const WORDS: [&str; 24] = [
    "billing", "search", "gateway", "ledger", "catalog", "orders", "mailer", "session", "metrics",
    "indexer", "profile", "media", "worker", "api", "cache", "queue", "store", "sync", "web",
    "batch", "auth", "proxy", "report", "stream",
];

/// A container restarts.
pub const POD_STATUS: Updates = Updates {
    subresource: "/status?fieldManager=kubelet",
    body: |number| json!({ "status": { "containerStatuses": container_statuses(&containers(number % WORKLOADS)) } }),
    ..Updates::ANNOTATION
};

/// A terminating pod gets less time. Watchers get the whole pod, as for any update. But the apiserver
/// tracks no field's manager, which for a patch is so much work that two cores cannot take 200 a second.
pub const GRACE_PERIOD: Updates = Updates {
    method: &Method::DELETE,
    body: |_| {
        static SECONDS: AtomicU32 = AtomicU32::new(10_000_000);
        json!({ "gracePeriodSeconds": SECONDS.fetch_sub(1, Relaxed) })
    },
    ..Updates::ANNOTATION
};

pub const HEARTBEAT: Updates = Updates {
    subresource: "/status?fieldManager=kubelet",
    body: |_| json!({ "status": { "conditions": node_conditions() } }),
    ..Updates::ANNOTATION
};

/// Each is of another workload than the one before it, so neighbours in a stream are not alike.
pub async fn pods(lab: &Lab, count: usize) -> Population {
    let pods = Population::existing("pods", Some(&lab.fixture.namespace), count);
    create(&lab.plane.admin(), &pods, "kube-controller-manager", pod).await;
    pods
}

pub async fn nodes(lab: &Lab, count: usize) -> Population {
    let nodes = Population::existing("nodes", None, count);
    create(&lab.plane.admin(), &nodes, "kubelet", node).await;
    nodes
}

/// `make` gives an object, and then its status.
async fn create(
    admin: &Client,
    objects: &Population,
    manager: &str,
    make: fn(usize) -> [Value; 2],
) {
    let create = async |number| {
        let [object, status] = make(number);
        admin.create(&format!("{}?fieldManager={manager}", objects.path), object).await;
        admin
            .patch(
                &format!("{}/{}/status?fieldManager=kubelet", objects.path, object_name(number)),
                json!({ "status": status }),
            )
            .await;
    };
    stream::iter(0..objects.count).for_each_concurrent(16, create).await;
}

fn words(rng: &mut Rng, separator: &str) -> String {
    [(); 2].map(|()| rng.choice(WORDS).unwrap()).join(separator)
}

fn hex(rng: &mut Rng, len: usize) -> String {
    String::from_iter((0..len).map(|_| rng.digit(16)))
}

fn uid(rng: &mut Rng) -> String {
    [8, 4, 4, 4, 12].map(|len| hex(rng, len)).join("-")
}

fn some_time() -> String {
    format!(
        "2026-11-{:02}T{:02}:{:02}:{:02}Z",
        fastrand::u8(1..=30),
        fastrand::u8(..24),
        fastrand::u8(..60),
        fastrand::u8(..60)
    )
}

fn containers(workload: usize) -> Vec<Value> {
    let rng = &mut Rng::with_seed(workload as u64);
    let container = |at| {
        let (name, port) = (format!("{}-{at}", words(rng, "-")), rng.u16(3000..9999));
        let variables = Vec::from_iter((0..rng.usize(2..9)).map(|at| {
            json!({ "name": format!("{}_{at}", words(rng, "_").to_uppercase()), "value": format!("{}.svc:{}", words(rng, "."), rng.u16(80..)) })
        }));
        let probe = json!({ "httpGet": { "path": format!("/{}", words(rng, "/")), "port": port }, "periodSeconds": rng.u8(5..30) });
        let resources = json!({ "cpu": format!("{}m", rng.u16(10..2000)), "memory": format!("{}Mi", rng.u16(32..4096)) });
        json!({
            "name": name, "image": format!("images.example/{}:v{}.{}", words(rng, "/"), rng.u8(..9), rng.u8(..40)),
            "args": Vec::from_iter((0..rng.usize(..4)).map(|_| format!("--{}={}", words(rng, "-"), rng.u8(..)))),
            "env": variables, "ports": [{ "name": format!("http-{at}"), "containerPort": port }],
            "readinessProbe": probe, "livenessProbe": rng.bool().then_some(&probe),
            "resources": { "requests": resources, "limits": rng.bool().then_some(&resources) },
            "volumeMounts": [{ "name": "config", "mountPath": format!("/etc/{}", words(rng, "/")) }],
        })
    };
    (0..1 + usize::from(workload.is_multiple_of(4))).map(container).collect()
}

fn container_statuses(containers: &[Value]) -> Value {
    let status = |container: &Value| {
        let image = container["image"].as_str().unwrap();
        let digest = hex(&mut Rng::with_seed(crc32fast::hash(image.as_bytes()).into()), 64);
        json!({
            "name": container["name"], "image": image, "imageID": format!("{image}@sha256:{digest}"),
            "containerID": format!("containerd://{}", hex(&mut Rng::new(), 64)), "ready": true, "started": true,
            "restartCount": fastrand::u8(..3), "state": { "running": { "startedAt": some_time() } },
        })
    };
    containers.iter().map(status).collect()
}

fn pod(number: usize) -> [Value; 2] {
    let (containers, rng) =
        (containers(number % WORKLOADS), &mut Rng::with_seed(!(number % WORKLOADS) as u64));
    let (app, hash, node) = (words(rng, "-"), hex(rng, 10), fastrand::u8(1..200));
    let (address, host, started) =
        (format!("10.244.{node}.{}", fastrand::u8(2..)), format!("10.0.0.{node}"), some_time());
    let conditions =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
            .map(|kind| json!({ "type": kind, "status": "True", "lastTransitionTime": started }));
    let status = json!({
        "phase": "Running", "conditions": conditions, "containerStatuses": container_statuses(&containers), "startTime": started,
        "podIP": address, "podIPs": [{ "ip": address }], "hostIP": host, "hostIPs": [{ "ip": host }],
    });
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{hash}"), "uid": uid(rng), "controller": true, "blockOwnerDeletion": true,
    });
    let token = json!({ "sources": [
        { "serviceAccountToken": { "path": "token", "expirationSeconds": 3607 } },
        { "configMap": { "name": "kube-root-ca.crt", "items": [{ "key": "ca.crt", "path": "ca.crt" }] } },
        { "downwardAPI": { "items": [{ "path": "namespace", "fieldRef": { "fieldPath": "metadata.namespace" } }] } },
    ]});
    let pod = json!({
        "metadata": {
            "name": object_name(number), "generateName": format!("{app}-{hash}-"), "ownerReferences": [owner],
            "labels": { "app.kubernetes.io/name": app, "app.kubernetes.io/part-of": words(rng, "-"), "pod-template-hash": hash },
            "annotations": { "checksum/config": if rng.bool() { hex(rng, 64) } else { String::new() } },
        },
        "spec": {
            "nodeName": format!("node-{node:05}"), "serviceAccountName": app, "containers": containers,
            "volumes": [
                { "name": "config", "configMap": { "name": app } },
                { "name": format!("kube-api-access-{}", hex(&mut Rng::new(), 5)), "projected": token },
            ],
        },
    });
    [pod, status]
}

fn node_conditions() -> Value {
    let heartbeat = some_time();
    let conditions = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    Value::from_iter(conditions.map(|(kind, status, reason)| {
        json!({
            "type": kind, "status": status, "reason": reason, "message": format!("kubelet reports {reason}"),
            "lastHeartbeatTime": heartbeat, "lastTransitionTime": "2026-10-01T00:00:00Z",
        })
    }))
}

fn node(number: usize) -> [Value; 2] {
    let (rng, host) = (&mut Rng::new(), format!("ip-10-0-0-{number}.nodes.example"));
    let room = json!({ "cpu": "16", "memory": "65842380Ki", "pods": "110", "ephemeral-storage": "104845292Ki" });
    let image = |workload| {
        let status = &container_statuses(&containers(workload))[0];
        json!({ "names": [status["imageID"], status["image"]], "sizeBytes": 1_000_003 * (workload + 20) })
    };
    let status = json!({
        "capacity": room, "allocatable": room, "conditions": node_conditions(),
        "addresses": [{ "type": "InternalIP", "address": format!("10.0.0.{number}") }, { "type": "Hostname", "address": host }],
        "images": Vec::from_iter(rng.choose_multiple(0..WORKLOADS, 28).into_iter().map(image)),
        "nodeInfo": {
            "machineID": hex(rng, 32), "systemUUID": uid(rng), "bootID": uid(rng), "kernelVersion": "6.12.48", "osImage": "Debian GNU/Linux 13",
            "containerRuntimeVersion": "containerd://2.1.4", "kubeletVersion": "v1.34.3", "operatingSystem": "linux", "architecture": "amd64",
        },
    });
    let labels = json!({
        "kubernetes.io/hostname": host, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
        "node.kubernetes.io/instance-type": "large", "topology.kubernetes.io/zone": format!("zone-{}", number % 3),
    });
    let spec = json!({ "podCIDR": format!("10.244.{number}.0/24"), "providerID": format!("example:///{}", hex(rng, 17)) });
    [json!({ "metadata": { "name": object_name(number), "labels": labels }, "spec": spec }), status]
}
