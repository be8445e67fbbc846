//! CoreDNS, Prometheus and a plain client on the pod network. Each stage needs the one before it.

use std::{collections::BTreeSet, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
};
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, ENROLL, REPLICAS, chart},
    doctor,
    leaving::nothing_of_ours_is_left,
};
use crate::harness::{
    eventually,
    nodes::{Pod, TOOLS_IMAGE},
    process::{output_of, run},
    programs::ROOT,
    unique, until,
};

const COREDNS: &str = "workload=coredns";
const PROMETHEUS: &str = "workload=prometheus";
const ALL: &str = "workload";
const USERS: [&str; 2] =
    ["system:serviceaccount:dns:coredns", "system:serviceaccount:monitoring:prometheus"];

const OUR_SERVICE: &str = "/api/v1/namespaces/kube-system/services/kube-levee-api";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const BY_NAME: &str = "--server https://kubernetes.default.svc";

pub async fn one_value_and_a_restart_move_them(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    nodes.add_image_of("coredns", "coredns=1.8.4").await;
    nodes.add_image_of("prometheus", "prometheus=2.34").await;
    nodes.kubectl(&format!("create -f {ROOT}/tests/cluster/enrolment/workloads.yaml")).await;
    assert!(!all_ready(cluster).await.iter().any(Pod::is_on_our_service));
    follow_the_cluster(cluster).await;

    choose_the_accounts(cluster).await;
    let before = reads_at_the_apiserver(cluster);
    nodes.kubectl("delete pod --all-namespaces -l workload").await;
    assert!(all_ready(cluster).await.iter().all(Pod::is_on_our_service));
    follow_the_cluster(cluster).await;
    assert!(!before.contains(&0) && reads_at_the_apiserver(cluster) == before);
    doctor::until_it_passes(cluster).await;
}

/// Fluent Bit is such a client.
pub async fn a_client_that_knows_only_the_name_is_served_by_a_replica(cluster: &Cluster) {
    assert_eq!(who_answers(cluster, BY_NAME).await, Some("replica"));

    let nodes = &cluster.nodes;
    for (secret, is_good) in [("kube-levee-replica-tls", true), ("kube-levee-relay-tls", false)] {
        let path = format!("/api/v1/namespaces/kube-system/secrets/{secret}");
        let stored = nodes.admin.get(&path).await.json();
        let pem = BASE64_STANDARD.decode(stored["data"]["tls.crt"].as_str().unwrap()).unwrap();
        let certificate = CertificateDer::from_pem_slice(&pem).unwrap();
        let name = ServerName::try_from("kubernetes.default.svc").unwrap();
        let verified =
            verify_server_name(&ParsedCertificate::try_from(&certificate).unwrap(), &name);
        assert_eq!(verified.is_ok(), is_good, "{secret}");
    }
}

pub async fn they_go_on_without_replicas_and_without_enroll(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let only_our_address = only_our_address(cluster).await;
    let enroll = nodes.pods(ENROLL).await.remove(0);
    nodes.kubectl("scale deploy/kube-levee-enroll --replicas=0").await;
    cluster.until_gone(&enroll).await;
    let go_on = async |how: &str, since: Instant| {
        until_answered_by(cluster, &only_our_address, "apiserver").await;
        let client = since.elapsed();
        let [dns, targets] = follow_the_cluster(cluster).await.map(|at| at - since);
        println!(
            "  {how}: a client took {client:.1?}, CoreDNS {dns:.1?} and Prometheus {targets:.1?}"
        );
    };
    let come_back = async || until_answered_by(cluster, &only_our_address, "replica").await;

    let since = Instant::now();
    cluster.switch("off").await;
    go_on("switched off", since).await;
    cluster.switch("on").await;
    come_back().await;

    // Their port stays shut, so that the restarted replicas do not hide how the pods fare.
    let since = Instant::now();
    cluster.block("{ 7443, 7444 } reject with tcp reset").await;
    for replica in nodes.ready_pods(REPLICAS).await {
        nodes
            .node_of(&replica)
            .kill_container(replica.container()["containerID"].as_str().unwrap())
            .await;
    }
    go_on("killed", since).await;
    cluster.unblock().await;
    come_back().await;

    let since = Instant::now();
    nodes.kubectl("scale deploy/kube-levee --replicas=0").await;
    go_on("scaled away", since).await;

    // A new pod starts with no replica: unchanged while `enroll` is down, and enrolled once it is back.
    for is_enrolled in [false, true] {
        cluster.delete(&nodes.pods(COREDNS).await[0]).await;
        let pods = all_ready(cluster).await;
        let newest = pods.iter().max_by_key(|pod| pod.created()).unwrap();
        assert_eq!(newest.is_on_our_service(), is_enrolled);
        follow_the_cluster(cluster).await;
        nodes.kubectl("scale deploy/kube-levee-enroll --replicas=1").await;
        cluster.until_installed().await;
    }
    nodes.kubectl("scale deploy/kube-levee --replicas=2").await;
    come_back().await;
}

pub async fn a_deleted_service_comes_back_at_its_address(cluster: &Cluster) {
    let only_our_address = only_our_address(cluster).await;
    cluster.nodes.kubectl("delete service kube-levee-api").await;
    until("it is made again", async || cluster.nodes.admin.get(OUR_SERVICE).await.status == 200)
        .await;
    until_answered_by(cluster, &only_our_address, "replica").await;
}

/// The earlier revision has no `enroll.accounts`, so the replicas may no longer read what these pods do.
pub async fn they_work_after_a_rollback(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    output_of(nodes.helm("rollback kube-levee")).await;
    nodes.kubectl("rollout status deploy/kube-levee").await;
    assert!(nodes.pods(PROMETHEUS).await.iter().all(Pod::is_on_our_service));
    follow_the_cluster(cluster).await;
    assert!(who_answers(cluster, BY_NAME).await.is_some());
}

pub async fn an_uninstall_keeps_budgets_and_leaves_nothing(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    choose_the_accounts(cluster).await;
    nodes.kubectl("delete pod -n dns --all").await;
    assert!(all_ready(cluster).await.iter().all(Pod::is_on_our_service));

    // Every change to CoreDNS's pods is seen, so no moment without a ready one can be missed.
    let path = "/api/v1/namespaces/dns/pods";
    let listed = nodes.admin.get(path).await.list();
    output_of(nodes.helm("uninstall kube-levee")).await;
    let pods = all_ready(cluster).await;
    assert!(
        !pods.iter().any(|pod| pod.is_on_our_service() || pod.0.to_string().contains("kube-levee"))
    );
    let history = format!("{path}?watch=true&timeoutSeconds=1&resourceVersion={}", listed.revision);
    let history = nodes.admin.get(&history).await.text();
    let mut available =
        BTreeSet::from_iter(listed.items.iter().map(|pod| Pod(pod.json()).name().to_owned()));
    let mut fewest = available.len();
    for event in history.lines() {
        let pod = Pod(serde_json::from_str::<Value>(event).unwrap()["object"].take());
        if pod.is_ready() && !pod.is_terminating() {
            available.insert(pod.name().to_owned());
        } else {
            available.remove(pod.name());
        }
        fewest = fewest.min(available.len());
    }
    assert_eq!(fewest, 1);

    nothing_of_ours_is_left(cluster).await;
    follow_the_cluster(cluster).await;
}

async fn choose_the_accounts(cluster: &Cluster) {
    let accounts = "enroll.accounts={dns:coredns,monitoring:*}";
    let upgrade = format!("upgrade kube-levee {} --reuse-values --set {accounts}", chart());
    output_of(cluster.nodes.helm(&upgrade)).await;
    // A replica that is replaced sends its connections to the next, or to the apiserver if it is the last.
    cluster.nodes.kubectl("rollout status deploy/kube-levee").await;
}

async fn all_ready(cluster: &Cluster) -> Vec<Pod> {
    eventually("the workloads' five pods are ready", async || {
        let pods = cluster.nodes.pods(ALL).await;
        (pods.len() == 5 && pods.iter().all(Pod::is_ready)).then_some(pods)
    })
    .await
}

fn reads_at_the_apiserver(cluster: &Cluster) -> [usize; 2] {
    USERS.map(|user| cluster.nodes.control_plane.reads_by(user))
}

/// Makes a Service and a pod. Returns when every CoreDNS had resolved the one, and every Prometheus had the
/// other as a target.
async fn follow_the_cluster(cluster: &Cluster) -> [Instant; 2] {
    let nodes = &cluster.nodes;
    let name = unique("news");
    let service = json!({ "metadata": { "name": name }, "spec": { "ports": [{ "port": 80 }] } });
    let service = nodes.admin.create("/api/v1/namespaces/default/services", service).await;
    let container = json!({ "name": "news", "image": TOOLS_IMAGE });
    let spec = json!({ "nodeName": nodes[0].name, "terminationGracePeriodSeconds": 0, "containers": [container] });
    let pod = json!({ "metadata": { "name": name }, "spec": spec });
    let pod = Pod(nodes.admin.create("/api/v1/namespaces/default/pods", pod).await);

    let resolved = async {
        for coredns in nodes.ready_pods(COREDNS).await {
            let lookup = format!(
                "nslookup -type=a -timeout=1 {name}.default.svc.cluster.local {}",
                coredns.address()
            );
            until(&format!("{} resolves a new Service", coredns.name()), async || {
                let (_, answer) = run(nodes.busybox_on(nodes.node_of(&coredns), &lookup)).await;
                answer.contains(service["spec"]["clusterIP"].as_str().unwrap())
            })
            .await;
        }
        Instant::now()
    };
    let targeted = async {
        for prometheus in nodes.ready_pods(PROMETHEUS).await {
            let targets =
                format!("http://{}:9090/api/v1/targets?state=active", prometheus.address());
            until(&format!("{} has a new target", prometheus.name()), async || {
                nodes
                    .node_of(&prometheus)
                    .fetch(&targets)
                    .await
                    .is_some_and(|all| all.contains(&name))
            })
            .await;
        }
        Instant::now()
    };
    let (resolved, targeted) = tokio::join!(resolved, targeted);
    cluster.delete(&pod).await;
    [resolved, targeted]
}

/// kubectl's flags for a client that never tries the second address.
async fn only_our_address(cluster: &Cluster) -> String {
    let service = cluster.nodes.admin.get(OUR_SERVICE).await.json();
    let address = service["spec"]["clusterIP"].as_str().unwrap();
    format!("--server https://{address} --tls-server-name kubernetes.default.svc")
}

async fn until_answered_by(cluster: &Cluster, flags: &str, server: &str) {
    until(&format!("a {server} answers"), async || {
        who_answers(cluster, flags).await == Some(server)
    })
    .await;
}

/// Lists from the StatefulSet's pod. The answer is `replica`, `apiserver`, or `None` if nobody did.
async fn who_answers(cluster: &Cluster, flags: &str) -> Option<&'static str> {
    let list = format!(
        "kubectl {flags} --certificate-authority {ACCOUNT}/ca.crt --token $(busybox cat {ACCOUNT}/token) \
         --request-timeout 2s -v 8 get --raw /api/v1/namespaces?resourceVersion=0"
    );
    let mut exec = cluster.nodes.kubectl_command("exec -n monitoring shell-0 -- busybox sh -c");
    exec.arg(list);
    let (succeeded, said) = run(exec).await;
    succeeded
        .then(|| if said.contains("Cache-Status: kube-levee") { "replica" } else { "apiserver" })
}
