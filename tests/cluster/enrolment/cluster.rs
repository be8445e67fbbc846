//! What the stages do to the cluster, and ask of it.

use std::time::Instant;

use serde_json::{Value, json};

use crate::harness::{
    eventually,
    nodes::{Nodes, path_of},
    process::output_of,
    programs::ROOT,
    sum_metric, unique, until,
};

pub const KUBE_PROXY_USER: &str = "system:serviceaccount:kube-system:kube-proxy";

pub struct Cluster {
    pub nodes: Nodes,
}

pub fn is_enrolled(pod: &Value) -> bool {
    !pod["metadata"]["labels"]["kube-levee.io/enrolled"].is_null()
}

impl Cluster {
    pub async fn upgrade(&self, values: &str) {
        output_of(self.nodes.helm(&format!(
            "upgrade kube-levee {ROOT}/deploy/helm/kube-levee --reset-then-reuse-values --set {values}"
        )))
        .await;
    }

    pub async fn until_installed(&self) {
        self.nodes.kubectl("rollout status deploy/kube-levee-enroll").await;
        until("the relays are ready", async || {
            self.nodes.ready_pods("kube-levee.io/relay").await.len() == 2
        })
        .await;
        // The apiserver learns of a ready webhook a moment later, and admits pods unchanged till then.
        let labels = json!({ "kube-levee.io/webhook-check": "kube-levee" });
        let check = json!({ "metadata": { "name": "check", "labels": labels } });
        until("the apiserver reaches the webhook", async || {
            let path = "/api/v1/namespaces/kube-system/configmaps?dryRun=All";
            self.nodes.admin.create(path, check.clone()).await["data"]["reached"] == "true"
        })
        .await;
    }

    /// Until both nodes send new connections to that kind of peer, and have none to the other kind.
    pub async fn until_relays_use(&self, peer: &str) {
        let (fallback, other) =
            if peer == "replica" { (0.0, "apiserver") } else { (1.0, "replica") };
        for node in 0..2 {
            until(&format!("a relay uses a {peer}"), async || {
                self.nodes.relay_metric(node, "levee_relay_fallback", &[]).await == Some(fallback)
                    && self.nodes.relay_metric(node, "levee_relay_connections", &[other]).await
                        == Some(0.0)
            })
            .await;
        }
    }

    /// In the order of their nodes, once both are ready.
    pub async fn kube_proxies(&self) -> Vec<Value> {
        eventually("kube-proxy is ready", async || {
            Some(self.nodes.ready_pods("k8s-app=kube-proxy").await).filter(|pods| pods.len() == 2)
        })
        .await
    }

    pub async fn restart_kube_proxy(&self, nodes: &[usize]) -> Vec<Value> {
        let old = self.kube_proxies().await;
        for node in nodes {
            self.nodes.admin.send("DELETE", &path_of(&old[*node]), None).await.ok();
        }
        self.kube_proxies().await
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
                counts.push((pod["status"]["containerStatuses"][0]["containerID"].clone(), lists));
            }
            Some(counts)
        })
        .await
    }

    pub async fn follows_a_new_service(&self) {
        let (started, name) = (Instant::now(), unique("service"));
        let service =
            json!({ "metadata": { "name": name }, "spec": { "ports": [{ "port": 80 }] } });
        self.nodes.admin.create("/api/v1/namespaces/default/services", service).await;
        for node in 0..2 {
            until("the Service is in the rules", async || {
                self.nodes.nft(node, "list ruleset").await.contains(&name)
            })
            .await;
        }
        println!("  a new Service took {:.1?}", started.elapsed());
    }

    /// `rule` is a port, and what happens to packets for it.
    pub async fn block(&self, rule: &str) {
        for node in 0..2 {
            let chain = "add table inet firewall; add chain inet firewall input { type filter hook input priority 0; }";
            self.nodes
                .nft(node, &format!("{chain}; add rule inet firewall input tcp dport {rule}"))
                .await;
        }
    }

    pub async fn unblock(&self) {
        for node in 0..2 {
            self.nodes.nft(node, "delete table inet firewall").await;
        }
    }

    pub async fn watches_of_config_maps_and_secrets(&self) -> f64 {
        let metrics = self.nodes.admin.get("/metrics").await.text();
        let of =
            |resource| sum_metric(&metrics, "apiserver_longrunning_requests", &[resource, "WATCH"]);
        of("configmaps") + of("secrets")
    }
}
