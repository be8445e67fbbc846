//! Scraping `kube-levee enroll` as its ServiceMonitor tells Prometheus to.

use serde_json::{Value, json};

use super::{
    helm,
    release::{NAMESPACE, Release, Rendered},
};
use crate::harness::{Client, Options, Process, eventually};

/// An `enroll` that runs as the chart's account, and so under its policies.
pub struct ScrapedEnroll {
    pub metrics: String,
    /// For Prometheus' `scrape_configs`.
    pub scrape_config: Value,
    _running: (Process, Release),
}

pub async fn scrape_enroll() -> ScrapedEnroll {
    let release = Release::install(Options::default(), "enroll.enabled=true").await;
    let plane = &release.plane;
    release.set_upstream(&plane.admin().url()).await;
    let maps = format!("/api/v1/namespaces/{NAMESPACE}/configmaps");
    let (mut enroll, address) = release.start_enroll(&plane.ca.pem()).await;

    // This control plane has no ServiceMonitors, so ours is only rendered.
    let mut monitored = helm("kube-levee", "enroll.enabled=true,serviceMonitor.enabled=true");
    monitored.args(["--namespace", NAMESPACE]);
    let rendered = Rendered::by(monitored).await;
    let endpoint = &rendered.spec("ServiceMonitor", "kube-levee-enroll")["endpoints"][0];
    assert_eq!(endpoint["port"], rendered.spec("Service", "kube-levee-enroll")["ports"][0]["name"]);
    assert_eq!(endpoint["scheme"], "https");
    let name = endpoint["tlsConfig"]["serverName"].as_str().unwrap();
    let source = &endpoint["tlsConfig"]["ca"]["configMap"];

    let (metrics, ca) = eventually("enroll can be scraped", async || {
        enroll.assert_running();
        let map = plane.admin().get(&format!("{maps}/{}", source["name"].as_str()?)).await.json();
        let ca = map["data"][source["key"].as_str()?].as_str()?;
        let prometheus = Client::new(address, ca).server_name(name).http1();
        let reply = prometheus.try_send("GET", "/metrics", None).await.ok()?;
        Some((reply.ok().text(), plane.folder.write("enroll-ca.crt", ca)))
    })
    .await;
    let scrape_config = json!({
        "job_name": "enroll", "scheme": "https", "static_configs": [{ "targets": [address] }],
        "tls_config": { "ca_file": ca, "server_name": name },
    });
    ScrapedEnroll { metrics, scrape_config, _running: (enroll, release) }
}
