//! An operator's day: a bad release is found, tried, and stopped, with no restart.

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::deploy::helm;
use crate::harness::{
    ControlPlane, Proxy, Scratch,
    fixtures::{PROXIES, everything},
    process::output_of,
    proxy::{command, program},
    until,
};

const NODES: &str = "/api/v1/nodes?resourceVersion=0";

/// As the kubelet does: all at once.
fn replace(folder: &Scratch, contents: impl ToString) {
    fs::rename(folder.write("new", contents.to_string()), folder.path("config.yaml")).unwrap();
}

async fn replica(plane: &ControlPlane, folder: &Scratch, flags: &str) -> Proxy {
    let flags = format!("--config {} {flags}", folder.path("config.yaml"));
    plane.setup(plane.account_in(PROXIES).await).start(&flags).await.ready().await
}

#[tokio::test]
async fn a_bad_release_is_found_counted_and_stopped_and_nothing_else_is() {
    let (plane, folder) = (ControlPlane::shared().await, Scratch::new());
    let (crd, account) = (plane.crd(false).await, plane.account(&[everything()]).await);
    replace(&folder, "client-qps: 0");
    let first = replica(&plane, &folder, "--reload-interval 100ms").await;
    let second = replica(&plane, &folder, "--reload-interval 100ms").await;
    let (replicas, path) = ([&first, &second], format!("{}?resourceVersion=0", crd.path()));
    let [good, bad] = ["agent/v1.9", "agent/v2.0"].map(|version| {
        replicas.map(|replica| replica.client(&account).header("user-agent", version))
    });
    let mut watches = Vec::new();
    for agent in good.iter().chain(&bad) {
        watches.push(agent.watch(&path).await.hit());
        agent.get(&path).await.hit();
        agent.get(NODES).await.hit();
    }
    for agent in bad.iter().cycle().take(100) {
        agent.get(&path).await.hit();
    }

    let table = first.top(&[&second], "--once").await;
    let busiest = Vec::from_iter(table.lines().nth(3).unwrap().split_whitespace().take(4));
    assert_eq!(busiest, [&*account.user(), "agent/v2.0", "list", &crd.name()], "{table}");
    let top: Value = serde_json::from_str(&first.top(&[&second], "--json").await).unwrap();
    let [worst, node] = [&top["rows"][0], &top["nodes"][0]];
    let rate_of = |resource: &str| {
        let mut rows = top["rows"].as_array().unwrap().iter();
        rows.find(|row| row["resource"] == resource && row["userAgent"] == "agent/v2.0").unwrap()["hits"].as_f64().unwrap()
    };
    assert_eq!((worst["hits"].as_f64().unwrap() / rate_of("nodes")).round(), 51.0);
    assert!(
        top["replicas"] == 2 && node["node"] == "127.0.0.1" && worst["bytes"].as_f64() > Some(0.0)
    );

    let conditions = json!({ "user-agents": ["agent/v2.*"], "resources": [crd.name()] });
    for (reloads, dry_run) in [(1.0, true), (2.0, false)] {
        let rule = json!({ "name": "bad-release", "match": conditions, "reject": true, "dry-run": dry_run });
        replace(&folder, json!({ "client-qps": 0, "rules": [rule] }));
        for ((replica, good), bad) in replicas.iter().zip(&good).zip(&bad) {
            replica.until_metric("levee_config_reloads_total", &[], reloads).await;
            let reply = bad.get(&path).await;
            if dry_run {
                reply.hit();
            } else {
                reply.assert_shed(r#"rule-reject; rule="bad-release""#);
                assert!(
                    reply.json()["message"].as_str().unwrap().contains(r#"rule "bad-release""#)
                );
            }
            good.get(&path).await.hit();
            bad.get(NODES).await.hit();
            let counter = if dry_run {
                "levee_rule_dry_run_requests_total"
            } else {
                "levee_rule_requests_total"
            };
            assert_eq!(replica.metric(counter, &["bad-release", "reject"]).await, 1.0);
            assert_eq!(replica.status().await["rules"][0]["changed"], 1);
        }
    }
    plane.admin().create(&crd.path(), crd.plain("after")).await;
    for watch in &mut watches {
        assert_eq!(watch.changes(1).await, ["ADDED after"]);
    }
}

#[tokio::test]
async fn sighup_reloads_limits_and_the_log_level_and_a_broken_file_changes_nothing() {
    let (plane, folder) = (ControlPlane::shared().await, Scratch::new());
    replace(&folder, "{}");
    let proxy = replica(&plane, &folder, "--reload-interval 1h --client-burst 1").await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let reload = async |contents: &str, metric: &str, value: f64| {
        replace(&folder, contents);
        proxy.process.signal(Signal::HUP);
        proxy.until_metric(metric, &[], value).await;
        proxy.status().await["config"].take()
    };
    client.get("/version").await.ok();

    // The flag for the burst still beats the file.
    let limited = "user-limits: {'system:serviceaccount:*': {qps: 0.001}}\nclient-burst: 99\nlog-level: debug\nmax-staleness: 1m";
    reload(limited, "levee_config_keys_needing_restart", 1.0).await;
    until("the key is named", async || {
        proxy.status().await["config"]["needsRestart"] == json!(["max-staleness"])
    })
    .await;
    client.get("/version").await.ok();
    client.get("/version").await.assert_shed("client-rate");
    assert!(
        ["DEBUG", r#""keys":"max-staleness""#]
            .iter()
            .all(|part| proxy.process.log().contains(part))
    );

    for (broken, cause) in [
        ("rules: [{name: half}]", "half"),
        ("", "is empty"),
        ("tls-cert-file: a\nproxy-client-key-file: b", "go together"),
        ("---\n# gone", "is empty"),
    ] {
        reload(broken, "levee_config_broken", 1.0).await;
        until(cause, async || {
            proxy.status().await["config"]["problem"].to_string().contains(cause)
        })
        .await;
        assert!(proxy.process.log().contains(cause));
        client.get("/version").await.assert_shed("client-rate");
    }
    let config = reload("{}", "levee_config_reloads_total", 2.0).await;
    assert!(config["problem"].is_null() && config["needsRestart"] == json!([]));
    client.get("/version").await.ok();

    let mut check = command(&folder);
    check.args(["serve", "--check", "--config", "config.yaml"]);
    assert!(
        output_of(check).await.contains("valid") && !fs::exists(folder.path(".local")).unwrap()
    );
}

#[tokio::test]
async fn estimate_reads_the_apiservers_own_log() {
    let (plane, home) = (ControlPlane::shared().await, Scratch::new());
    let (crd, account) = (plane.crd(false).await, plane.account(&[everything()]).await);
    let agent = plane.anonymous().token(&account.token);
    let mut watch = agent.watch(&format!("{}?resourceVersion=0", crd.path())).await;
    agent.create(&crd.path(), crd.plain("w")).await;
    watch.change().await;
    for _ in 0..100 {
        agent.get(&format!("{}?resourceVersion=0", crd.path())).await.ok();
    }
    // The apiserver logs the end of a request after it has answered.
    let (log, user) = (plane.folder.path("audit.log"), account.user());
    until("all is logged", async || {
        let parts = [&*user, r#""verb":"list""#, "ResponseComplete"];
        let log = fs::read_to_string(&log).unwrap();
        log.lines().filter(|line| parts.iter().all(|part| line.contains(part))).count() == 100
    })
    .await;
    let mut estimate = Command::new("sh");
    let script = r#"grep -F "$1" "$2" | gzip | "$0" estimate --json --kubeconfig "$3" -"#;
    estimate.args([
        "-c",
        script,
        &program(),
        &user,
        &log,
        &plane.admin().kubeconfig(&home, "admin"),
    ]);
    let report: Value = serde_json::from_str(&output_of(estimate).await).unwrap();
    let row = &report["rows"][0];
    assert_eq!(
        json!([row["verb"], row["resource"], row["absorbed"]]),
        json!(["list", crd.name(), 100])
    );
    assert_eq!(json!([report["absorbed"], report["verdict"]]), json!([101, "unknown"]));
    assert!(report["warnings"][0].to_string().contains("ten minutes"), "{report}");
    assert!(
        report["advice"][0].to_string().contains(&account.user())
            && !report.to_string().contains("--kubeconfig")
    );

    let mut template = helm("kube-levee", "");
    template.args(["--values", &home.write("values.json", report["values"].to_string())]);
    let rendered = output_of(template).await;
    assert!(rendered.contains(&account.user()) && rendered.contains(&crd.name()), "{rendered}");
}
