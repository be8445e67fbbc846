//! What has been released keeps working. The files in `released/` only ever grow.

use std::net::TcpStream;

use crate::{
    deploy::helm,
    harness::{
        ControlPlane, Scratch,
        fixtures::{PROXIES, everything},
        node_relay::NodeRelay,
        process::{output_of, run},
        programs::ROOT,
        proxy::command,
        until,
    },
};

/// The first word of each entry, and its other words. An indented line continues an entry.
fn entries(text: &str) -> Vec<(String, Vec<String>)> {
    let entry = |line: &str| {
        let mut words = line.split_whitespace().map(String::from);
        (words.next().unwrap(), words.collect())
    };
    text.replace("\n ", " ").lines().map(entry).collect()
}

#[tokio::test]
async fn flags() {
    let home = Scratch::new();
    let is_known = async |name: &str, flag: &str| {
        let mut program = command(&home);
        program.args([name, flag, "--help"]);
        let (_, output) = run(program).await;
        !output.contains(&format!("unexpected argument '{flag}'"))
            && !output.contains("unrecognized")
    };
    assert!(!is_known("serve", "--never-released").await && !is_known("never", "--json").await);
    for (name, flags) in entries(include_str!("released/flags.txt")) {
        for flag in flags {
            assert!(is_known(&name, &flag).await, "{name} {flag}");
        }
    }
}

#[tokio::test]
async fn config_keys_metrics_and_status() {
    let plane = ControlPlane::shared().await;
    let setup = plane.setup(plane.account_in(PROXIES).await);
    plane.front_proxy_ca.client("front-proxy", &[]).save(&setup.folder, "front");
    let config = setup.folder.write("config.yaml", include_str!("released/config.yaml"));
    let flags = format!("--config {config} --log-level info --handshake-timeout 2s");
    let proxy = setup.start(&flags).await.ready().await;

    // Some series appear only once they have something to count.
    let _silent = TcpStream::connect(proxy.address);
    let client = proxy.client(&plane.account(&[everything()]).await);
    until("each has counted", async || {
        client.get("/api/v1/namespaces").await.ok();
        proxy.metric("levee_connections_cut_total", &[]).await > 0.0
            && proxy.metric("levee_proofs_total", &[]).await > 0.0
    })
    .await;
    let relay = NodeRelay::start(&plane.ca, &plane.ca, &[], &[plane.address]).await.program;
    let metrics = proxy.admin("/metrics").await.1 + &relay.admin("/metrics").await.1;
    for (name, labels) in entries(include_str!("released/metrics.txt")) {
        let series = metrics.lines().find(|line| line.split(['{', ' ']).next() == Some(&name));
        let series = series.unwrap_or_else(|| panic!("no {name}"));
        assert!(labels.iter().all(|label| series.contains(&format!("{label}=\""))), "{series}");
    }
    let status = proxy.status().await;
    for (path, keys) in entries(include_str!("released/status.txt")) {
        for key in keys {
            assert!(status.pointer(&format!("{path}{key}")).is_some(), "{path}{key}");
        }
    }
}

#[tokio::test]
async fn chart_values() {
    let mut helm = helm("kube-levee", "");
    helm.args(["--values", &format!("{ROOT}/tests/cluster/released/values.yaml")]);
    let rendered = output_of(helm).await;
    for line in include_str!("released/values.yaml").lines() {
        let expected = line.split_once(" # ").map_or("", |(_, expected)| expected);
        assert!(rendered.contains(expected), "{line}");
    }
}
