//! What the stages do to the cluster, and ask of it.

use std::{process::Command, time::Instant};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::harness::{
    PATIENCE, eventually,
    nodes::{Node, Nodes, PROXY_REPOSITORY, Pod},
    process::output_of,
    programs::ROOT,
    sum_metric, until, within,
};

pub const KUBE_PROXY_USER: &str = "system:serviceaccount:kube-system:kube-proxy";

// Label selectors.
pub const KUBE_PROXY: &str = "k8s-app=kube-proxy";
pub const REPLICAS: &str = "app.kubernetes.io/name=kube-levee";
pub const RELAYS: &str = "kube-levee.io/relay";
pub const ENROLL: &str = "app.kubernetes.io/name=kube-levee-enroll";
pub const ENROLLED: &str = "kube-levee.io/enrolled";

pub struct Cluster {
    pub nodes: Nodes,
    watches_at_first: f64,
}

pub fn chart() -> String {
    format!("{ROOT}/deploy/helm/kube-levee")
}

impl Cluster {
    pub async fn start() -> Option<Self> {
        let nodes = Nodes::start().await?;
        let watches_at_first = watches_of_config_maps_and_secrets(&nodes).await;
        Some(Self { nodes, watches_at_first })
    }

    /// With enrolment of kube-proxy, two replicas, and any further flags. Returns Helm's closing words.
    pub async fn install(&self, chart: &str, flags: &str) -> String {
        // The drain time is also the pause between replicas in a rolling update.
        let install = format!(
            "install kube-levee {chart} -n kube-system --set image.repository={PROXY_REPOSITORY}
             --set enroll.enabled=true,presets.kube-proxy=true,replicas=2,drainSeconds=3 {flags}"
        );
        let notes = output_of(self.nodes.helm(&install)).await;
        self.until_installed().await;
        self.until_relays_use("replica").await;
        notes
    }

    pub async fn upgrade(&self, values: &str) {
        output_of(self.upgrade_command(&format!("--set {values}"))).await;
    }

    pub fn upgrade_command(&self, flags: &str) -> Command {
        self.nodes
            .helm(&format!("upgrade kube-levee {} --reset-then-reuse-values {flags}", chart()))
    }

    pub async fn until_installed(&self) {
        self.nodes.kubectl("rollout status deploy/kube-levee-enroll").await;
        self.ready_on_each_node(RELAYS).await;
        // The apiserver learns of a ready webhook a moment later, and admits pods unchanged till then.
        let labels = json!({ "kube-levee.io/webhook-check": "kube-levee" });
        let check = json!({ "metadata": { "name": "check", "labels": labels } });
        until("the apiserver reaches the webhook", async || {
            let path = "/api/v1/namespaces/kube-system/configmaps?dryRun=All";
            self.nodes.admin.create(path, check.clone()).await["data"]["reached"] == "true"
        })
        .await;
    }

    /// Until every node sends new connections to that kind of peer, and has none to the other kind.
    pub async fn until_relays_use(&self, peer: &str) {
        let fallback = if peer == "replica" { 0.0 } else { 1.0 };
        let other = if peer == "replica" { "apiserver" } else { "replica" };
        for node in self.nodes.running() {
            until(&format!("the relay of {} uses a {peer}", node.name), async || {
                let to_other = node.relay_metric("levee_relay_connections", &[other]).await;
                node.relay_metric("levee_relay_fallback", &[]).await == Some(fallback)
                    && to_other == Some(0.0)
            })
            .await;
        }
    }

    /// A DaemonSet's pods in the order of their nodes, once each node has exactly one, and it is ready.
    pub async fn ready_on_each_node(&self, selector: &str) -> Vec<Pod> {
        eventually(&format!("each node has a ready pod with {selector}"), async || {
            let pods = self.nodes.pods(selector).await;
            let is_one_each = pods.iter().map(Pod::node).eq(self.nodes.running().map(|n| &n.name));
            (is_one_each && pods.iter().all(Pod::is_ready)).then_some(pods)
        })
        .await
    }

    pub async fn pods_on(&self, node: &Node, selector: &str) -> Vec<Pod> {
        let mut pods = self.nodes.pods(selector).await;
        pods.retain(|pod| pod.node() == node.name);
        pods
    }

    pub async fn kube_proxies(&self) -> Vec<Pod> {
        self.ready_on_each_node(KUBE_PROXY).await
    }

    /// Returns every node's kube-proxy, restarted or not.
    pub async fn restart_kube_proxy(&self, nodes: &[usize]) -> Vec<Pod> {
        let old = self.kube_proxies().await;
        for node in nodes {
            self.delete(&old[*node]).await;
        }
        self.kube_proxies().await
    }

    /// Restarts those of a DaemonSet's pods that are not enrolled yet, and returns them all.
    pub async fn enrol(&self, selector: &str) -> Vec<Pod> {
        for pod in self.ready_on_each_node(selector).await {
            if !pod.is_enrolled() {
                self.delete(&pod).await;
            }
        }
        let pods = self.ready_on_each_node(selector).await;
        assert!(pods.iter().all(Pod::is_enrolled), "{selector}");
        pods
    }

    /// Until an Event says that a kube-proxy was repaired, and its successor is ready and not enrolled.
    pub async fn until_repaired(&self, pod: &Pod) {
        let node = self.nodes.node_of(pod);
        let successor = within(2 * PATIENCE, &format!("{} is repaired", node.name), async || {
            let newest = self.pods_on(node, KUBE_PROXY).await.pop();
            newest.filter(|other| other.name() != pod.name() && other.is_ready())
        })
        .await;
        assert!(!successor.is_enrolled());
        until("an Event and a metric tell of it", async || {
            let repaired = self.repaired_pods().await;
            let page = self.metrics_of_enroll().await;
            repaired.iter().any(|name| name == pod.name())
                && sum_metric(&page, "levee_enroll_repairs_total", &[]) > 0.0
        })
        .await;
    }

    /// The names in the `Repaired` Events.
    pub async fn repaired_pods(&self) -> Vec<String> {
        let list = "get events -A --field-selector reason=Repaired,source=kube-levee-enroll
                    -o jsonpath={.items[*].involvedObject.name}";
        self.nodes.kubectl(list).await.split_whitespace().map(String::from).collect()
    }

    /// Or the reason why there are none.
    pub async fn metrics_of_enroll(&self) -> String {
        let service = "/api/v1/namespaces/kube-system/services/https:kube-levee-enroll:443";
        self.nodes.admin.get(&format!("{service}/proxy/metrics")).await.text()
    }

    /// `off` or `on`.
    pub async fn switch(&self, position: &str) {
        output_of(self.nodes.kube_levee(&format!("{position} -n kube-system"))).await;
    }

    /// Until every pod of ours runs the image with this tag.
    pub async fn until_all_run(&self, tag: &str) {
        let image = format!("{PROXY_REPOSITORY}:{tag}");
        let wanted = [(ENROLL, 1), (RELAYS, self.nodes.running().count()), (REPLICAS, 2)];
        for (selector, count) in wanted {
            within(2 * PATIENCE, &format!("the pods with {selector} run {image}"), async || {
                let pods = self.nodes.pods(selector).await;
                let runs_it = |pod: &Pod| pod.image() == image && pod.is_running();
                (pods.len() == count && pods.iter().all(runs_it)).then_some(())
            })
            .await;
        }
        self.nodes.kubectl("rollout status deploy/kube-levee").await;
    }

    pub async fn delete(&self, pod: &Pod) {
        self.nodes.admin.send("DELETE", &pod.path(), None).await.ok();
    }

    /// The DaemonSet controller keeps one timer for `minReadySeconds`, which it may set again until a pod is
    /// available. If an earlier relay still held it, the controller would miss the first relay of a rollout.
    pub async fn until_the_relays_are_available(&self) {
        let timers_have_run = SignedDuration::from_secs(2 * 10 + 3);
        until("every relay has long been ready", async || {
            let relays = self.ready_on_each_node(RELAYS).await;
            relays.iter().all(|Pod(relay)| {
                let mut conditions = relay["status"]["conditions"].as_array().unwrap().iter();
                let ready = conditions.find(|condition| condition["type"] == "Ready").unwrap();
                let since: Timestamp =
                    ready["lastTransitionTime"].as_str().unwrap().parse().unwrap();
                Timestamp::now().duration_since(since) > timers_have_run
            })
        })
        .await;
    }

    pub async fn until_gone(&self, pod: &Pod) {
        until(&format!("{} is gone", pod.name()), async || {
            self.nodes.admin.get(&pod.path()).await.status == 404
        })
        .await;
    }

    /// Each kube-proxy's container, and how many times it has listed.
    pub async fn lists(&self) -> Vec<(Value, usize)> {
        // It has no readiness probe, so its pod is ready before its first lists.
        eventually("each kube-proxy has written its rules", async || {
            let mut counts = Vec::new();
            for pod in self.kube_proxies().await {
                let log = self.nodes.log_of(&pod).await;
                if !log.contains("SyncProxyRules complete") {
                    return None;
                }
                let lists = log.matches("Listing and watching").count();
                assert!(lists > 0, "{log}");
                counts.push((pod.container()["containerID"].clone(), lists));
            }
            Some(counts)
        })
        .await
    }

    pub async fn follows_a_new_service(&self) {
        let started = Instant::now();
        self.nodes.follow_a_new_service(self.nodes.running()).await;
        println!("  a new Service took {:.1?}", started.elapsed());
    }

    /// `rule` is a port, and what happens to packets for it.
    pub async fn block(&self, rule: &str) {
        let chain = "add table inet firewall; add chain inet firewall input { type filter hook input priority 0; }";
        for node in self.nodes.running() {
            node.nft(&format!("{chain}; add rule inet firewall input tcp dport {rule}")).await;
        }
    }

    pub async fn unblock(&self) {
        for node in self.nodes.running() {
            node.nft("delete table inet firewall").await;
        }
    }

    /// How many more watches of ConfigMaps and Secrets the apiserver serves than before the installation.
    pub async fn added_watches(&self) -> f64 {
        watches_of_config_maps_and_secrets(&self.nodes).await - self.watches_at_first
    }
}

async fn watches_of_config_maps_and_secrets(nodes: &Nodes) -> f64 {
    let metrics = nodes.admin.get("/metrics").await.text();
    let of =
        |resource| sum_metric(&metrics, "apiserver_longrunning_requests", &[resource, "WATCH"]);
    of("configmaps") + of("secrets")
}
