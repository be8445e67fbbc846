//! Seeing it work: observe mode, status, metrics, profiles, the audit log, and the docs of them.

use std::{collections::BTreeSet, fs, process::Command};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    Client, ControlPlane, Options, Process, Proxy, Scratch, agents,
    fixtures::{create_all, everything, pod},
    node_relay::NodeRelay,
    process::{free_address, output_of, run},
    programs::{ROOT, on_path, script},
    proxy::{command, plain_get, plain_http},
    skip, until,
};

async fn status(proxy: &Proxy, flags: &[&str]) -> String {
    let mut status = command(&proxy.folder);
    status.args(["status", "--admin", &format!("http://{}", proxy.admin_address)]).args(flags);
    output_of(status).await
}

fn read(path: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

#[tokio::test]
async fn an_observer_forwards_everything_and_reports_what_it_would_absorb() {
    let plane = ControlPlane::shared().await;
    let (proxy, account) = (
        plane.proxy("--observe --client-qps 0.001 --client-burst 1 --warm nodes").await,
        plane.account(&[everything()]).await,
    );
    let client = proxy.client(&account);
    // A replica would forward the consistent one, as it is rare and cheap.
    for query in ["?resourceVersion=0"; 5].into_iter().chain([""]) {
        assert_eq!(client.get(&format!("/api/v1/nodes{query}")).await.ok().served(), "observe");
    }
    client.get("/api/v1/namespaces/default/secrets").await.ok();
    client.get("/version").await.ok();
    assert_eq!(
        proxy.client(&plane.account_in("default").await).get("/api/v1/nodes").await.status,
        403
    );
    assert_eq!(
        proxy.anonymous().token("junk").get("/api/v1/nodes").await.served(),
        "unauthenticated"
    );

    let report: Value = serde_json::from_str(&status(&proxy, &["--json"]).await).unwrap();
    let (observed, row) = (&report["observed"], &report["observed"]["reads"][0]);
    assert_eq!(
        json!(["user", "verb", "resource", "requests", "absorbable"].map(|key| &row[key])),
        json!([account.user(), "list", "nodes", 6, 5])
    );
    assert!(observed["workSeconds"].as_f64() > observed["savedWorkSeconds"].as_f64());
    assert_eq!(
        (&report["observed"]["reads"][1]["absorbable"], &report["mirrors"]),
        (&json!(0), &json!([]))
    );
    assert!(status(&proxy, &[]).await.contains("would have absorbed 5 (50%), and would "));
}

#[tokio::test]
async fn an_observer_weighs_its_share_of_the_writes_that_it_only_sees_on_watches() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(true).await, plane.proxy("--observe --observe-replicas 2").await);
    let (admin, client) = (plane.admin(), proxy.client(&plane.account(&[crd.readable()]).await));
    let (everywhere, in_namespace) = (crd.path(), crd.path_in("default"));
    admin.create(&in_namespace, crd.object("w", json!({ "a": "b" }), json!({}))).await;
    // The work that is in no row of reads, in writes of 7 ms.
    let writes = async || {
        let observed = proxy.status().await["observed"].take();
        let work = |of: &Value| of["workSeconds"].as_f64().unwrap();
        (work(&observed) - observed["reads"].as_array().unwrap().iter().map(work).sum::<f64>())
            / 7e-3
    };

    // What a watch starts with is not written now.
    let mut from_the_state = client.watch(&format!("{everywhere}?resourceVersion=0")).await;
    from_the_state.change().await;
    assert_eq!(writes().await.round(), 0.0);

    // Each round's watches take over from the last one's, and all of them see the same writes.
    let mut expected = 0.0;
    for selections in [
        &[(&everywhere, ""), (&everywhere, ""), (&everywhere, "!other"), (&in_namespace, "")][..],
        &[(&everywhere, "")],
        &[(&in_namespace, ""), (&in_namespace, "")],
        &[(&everywhere, "a%3Db")],
    ] {
        let (from, mut watches) = (admin.get(&everywhere).await.list().revision, Vec::new());
        for (path, selector) in selections {
            let path = format!("{path}?resourceVersion={from}&labelSelector={selector}");
            watches.push(client.watch(&path).await);
        }
        for n in 0..20 {
            admin.patch(&format!("{in_namespace}/w"), json!({ "spec": { "n": n } })).await;
            join_all(watches.iter_mut().map(|watch| watch.change())).await;
        }
        expected += 10.0;
        assert_eq!(writes().await.round(), expected, "{selections:?}");
        drop(watches);
        proxy.until_metric("levee_upstream_streams", &[], 1.0).await;
    }
}

#[tokio::test]
async fn the_audit_log_has_the_shape_of_the_apiservers() {
    let plane = ControlPlane::shared().await;
    let (proxy, account) =
        (plane.proxy("--audit-log-path audit.log").await, plane.account(&[everything()]).await);
    let (client, path) = (
        proxy.client(&account).header("user-agent", "agent/1"),
        "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?resourceVersion=0&fieldSelector=metadata.name=x",
    );
    client.get("/version").await.ok();
    let reply = client.get(path).await;
    client.at(plane.address).get(path).await.ok();
    let log = || fs::read_to_string(proxy.folder.path("audit.log")).unwrap();
    until("it is written", async || log().ends_with('\n')).await;

    let (ours, theirs): (Value, _) =
        (serde_json::from_str(&log()).unwrap(), plane.audit(&account.user()).pop().unwrap());
    for key in [
        "kind",
        "apiVersion",
        "level",
        "requestURI",
        "verb",
        "user",
        "sourceIPs",
        "userAgent",
        "objectRef",
    ] {
        assert_eq!(ours[key], theirs[key], "{key}");
    }
    assert_eq!((reply.served(), &ours["auditID"]), ("hit", &json!(reply.header("audit-id"))));
    assert_eq!(
        ours["stageTimestamp"].to_string().len(),
        theirs["stageTimestamp"].to_string().len()
    );

    // As logrotate does.
    fs::rename(proxy.folder.path("audit.log"), proxy.folder.path("audit.log.1")).unwrap();
    client.get(path).await.hit();
    until("there is a new file", async || {
        fs::read_to_string(proxy.folder.path("audit.log")).is_ok_and(|log| log.lines().count() == 1)
    })
    .await;
}

#[tokio::test]
async fn no_line_of_the_json_log_has_a_key_twice() {
    let plane = ControlPlane::shared().await;
    let proxy = plane.proxy("--log-level debug --warm nodes").await;
    proxy.anonymous().get("/version").await.ok();
    let log = proxy.process.log();
    assert!(log.contains(r#""span""#));
    for line in log.lines() {
        // JSON is YAML, whose parser refuses that.
        serde_saphyr::from_str::<Value>(line).unwrap();
    }
}

#[tokio::test]
async fn prometheus_accepts_the_metrics_and_evaluates_every_panel_and_alert_on_them() {
    let Some(promtool) = on_path("promtool") else {
        return skip("the metrics", "promtool is not installed");
    };
    let plane = ControlPlane::shared().await;
    let rules = "rules: [{name: unused, match: {users: nobody}, max-age: 1s}, {name: dry, match: {users: nobody}, reject: true, dry-run: true}]";
    let config = plane.folder.write("with-a-rule.yaml", rules);
    let flags =
        "--lone-list-qps 0 --audit-log-path audit.log --handshake-timeout 2s --local-token-checks";
    let proxy = plane.proxy(&format!("{flags} --config {config}")).await;
    let (client, _silent) = (
        proxy.client(&plane.account(&[everything()]).await),
        std::net::TcpStream::connect(proxy.address),
    );
    for _fill_then_proof in 0..2 {
        client.get("/api/v1/nodes").await.hit();
    }
    until("a connection is cut", async || {
        proxy.metric("levee_connections_cut_total", &[]).await > 0.0
    })
    .await;
    let relay = NodeRelay::start(&plane.ca, &plane.ca, &[], &[plane.address]).await.program;
    let enroll = crate::deploy::scrape::scrape_enroll().await;
    let pages =
        [proxy.admin("/metrics").await.1, relay.admin("/metrics").await.1, enroll.metrics.clone()];
    let metrics = pages.concat().replace("# EOF\n", "");
    let alerts = "deploy/helm/kube-levee/files/alerts.yaml";
    let enrolment_alerts = "deploy/helm/kube-levee/files/enrolment-alerts.yaml";
    let mut lint = Command::new(&promtool);
    let linted = lint
        .args(["check", "metrics"])
        .stdin(fs::File::open(proxy.folder.write("metrics", &metrics)).unwrap())
        .output()
        .unwrap();
    assert!(linted.status.success(), "{linted:?}");

    let scrape = |job: &str, of: &Proxy| json!({ "job_name": job, "static_configs": [{ "targets": [of.admin_address] }] });
    let config = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [format!("{ROOT}/{alerts}"), format!("{ROOT}/{enrolment_alerts}")],
        "scrape_configs": [scrape("kube-levee", &proxy), scrape("relay", &relay), enroll.scrape_config],
    });
    evaluate_in_prometheus(&config, &client).await;

    let names = |text: &str| {
        let words = text
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|word| word.len() > 6 && word.starts_with("levee_"));
        BTreeSet::from_iter(words.map(|word| {
            word.trim_end_matches("_bucket")
                .trim_end_matches("_count")
                .trim_end_matches("_sum")
                .to_owned()
        }))
    };
    assert_eq!(names(&read("docs/metrics.md")), names(&metrics));
    for file in [alerts, enrolment_alerts, "deploy/grafana-dashboard.json", "docs/failure-modes.md"]
    {
        assert!(
            names(&read(file)).len() > 4 && names(&read(file)).is_subset(&names(&metrics)),
            "{file}"
        );
    }
}

/// Every panel must have a number to show, and every alert must be evaluated without an error.
async fn evaluate_in_prometheus(config: &Value, agent: &Client) {
    let folder = Scratch::new();
    let address = free_address();
    let programs = script("conda-install", &["prometheus", "prometheus=2.34"]);
    let mut command = Command::new(format!("{programs}/prometheus"));
    command.arg(format!("--config.file={}", folder.write("config.json", config.to_string())));
    command.arg(format!("--storage.tsdb.path={}", folder.path("data")));
    command.arg(format!("--web.listen-address={address}"));
    let _prometheus = Process::spawn(&mut command, folder.path("log").into());
    let ask = async |path: &str| {
        let request = format!("GET /api/v1/{path} HTTP/1.0\r\n\r\n");
        let (_, body) = plain_http(address, &request).await?;
        serde_json::from_slice::<Value>(&body).ok()
    };

    let dashboard: Value = serde_json::from_str(&read("deploy/grafana-dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$job", ".*");
        let encoded = String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()));
        until(&format!("{query} has a value"), async || {
            agent.get("/api/v1/nodes?resourceVersion=0").await.hit();
            agent.get("/version").await.ok();
            let Some(answer) = ask(&format!("query?query={encoded}")).await else { return false };
            assert_eq!(answer["status"], "success", "{query}: {answer}");
            let mut series = answer["data"]["result"].as_array().unwrap().iter();
            series.any(|one| one["value"][1].as_str().unwrap().parse::<f64>().unwrap().is_finite())
        })
        .await;
    }

    until("every alert is evaluated, and the relay without a replica raises one", async || {
        let answer = ask("rules").await.unwrap();
        let groups = answer["data"]["groups"].as_array().unwrap();
        let rules =
            Vec::from_iter(groups.iter().flat_map(|group| group["rules"].as_array().unwrap()));
        assert!(rules.iter().all(|rule| rule["health"] != "err"), "{answer}");
        let is_raised =
            |rule: &&Value| rule["name"] == "KubeLeveeNodesFellBack" && rule["state"] == "pending";
        rules.iter().all(|rule| rule["health"] == "ok") && rules.iter().any(is_raised)
    })
    .await;
}

#[tokio::test]
async fn status_sums_what_the_replicas_save_and_names_what_is_still_forwarded() {
    let plane = ControlPlane::shared().await;
    let crd = plane.crd(false).await;
    let account = plane.account(&[everything()]).await;
    let replicas = [plane.proxy("").await, plane.proxy("").await];
    let from = plane.admin().get(&crd.path()).await.list().revision;
    let mut watches = Vec::new();
    for replica in replicas.iter().cycle().take(20) {
        let agent = replica.client(&account);
        agent.get(&format!("{}?resourceVersion=0", crd.path())).await.hit();
        agent.get("/apis/rbac.authorization.k8s.io/v1/clusterroles").await.ok();
        let list = agent.get(&format!("{}?resourceVersion=0", crd.path())).await.hit();
        watches.push(
            agent
                .watch(&format!("{}?resourceVersion={}", crd.path(), list.revision.max(from)))
                .await
                .hit(),
        );
    }
    for number in 0..5 {
        plane.admin().create(&crd.path(), crd.plain(&format!("w{number}"))).await;
    }
    join_all(watches.iter_mut().map(|watch| watch.changes(5))).await;

    let second = format!("http://{}", replicas[1].admin_address);
    let gone = format!("http://{}", free_address());
    let text = status(&replicas[0], &["--admin", &second, "--admin", &gone]).await;
    for part in [
        "Watches: 20 served, from 2 on the apiservers.\nEvents: 100 sent, for 10 received.\n",
        &format!("list of clusterroles.rbac.authorization.k8s.io by {}", account.user()),
        "`resource`: the resource is not cached. To absorb it, add clusterroles.rbac.authorization.k8s.io to",
        "Requests: 60 absorbed (75%), 20 forwarded",
        &format!("Left out: cannot read {gone}"),
        &second,
    ] {
        assert!(text.contains(part), "{part}:\n{text}");
    }
    let all: Value =
        serde_json::from_str(&status(&replicas[0], &["--admin", &second, "--json"]).await).unwrap();
    let counted = async |kind: &str| {
        let kind = [kind];
        let each = replicas.iter().map(|replica| replica.metric("levee_work_seconds_total", &kind));
        join_all(each).await.iter().sum::<f64>()
    };
    // 60 requests at 2 ms, 100 events at 40 µs, and a little for their bytes.
    let absorbed = all["saving"]["accounts"][0]["absorbedSeconds"].as_f64().unwrap();
    assert!((0.124..0.126).contains(&absorbed), "{all}");
    assert!((counted("absorbed").await - absorbed).abs() < 1e-6);
    assert!(counted("added").await > 0.0 && counted("forwarded").await > 0.04);
    assert_eq!(all["replicas"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn the_docs_have_every_flag_with_its_default() {
    let home = Scratch::new();
    let mut help = command(&home);
    help.args(["serve", "--help"]);
    let (help, docs) = (output_of(help).await, read("docs/configuration.md"));
    let flags = Vec::from_iter(
        help.split("\n      --")
            .skip(1)
            .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")),
    );
    for flag in &flags {
        let name = flag.split(' ').next().unwrap();
        let row = docs
            .lines()
            .find(|line| line.starts_with(&format!("| `{name}` |")))
            .unwrap_or_else(|| panic!("no row for {name}"));
        let default =
            flag.split_once("[default: ").map(|(_, rest)| rest.split(']').next().unwrap());
        assert!(
            default.is_none_or(
                |default| row.split('|').nth(2).unwrap().replace('`', "").trim() == default
            ),
            "{row}: {default:?}"
        );
    }
    assert_eq!(docs.lines().filter(|line| line.starts_with("| `")).count(), flags.len());

    let mut completions = command(&home);
    completions.args(["completions", "bash"]);
    assert!(output_of(completions).await.contains("--max-staleness"));
}

/// `LEVEE_SCREENSHOT=FILE` also saves a picture of the page.
#[tokio::test(flavor = "multi_thread")]
async fn under_load_the_page_and_the_profile_show_it_and_names_stay_text() {
    let plane = ControlPlane::start(Options::default()).await;
    agents::install(&plane).await;
    create_all(
        &plane.admin(),
        "/api/v1/namespaces/default/pods",
        (0..300).map(|i| pod(&format!("web-{i}"), &format!("node-{}", i % 4))),
    )
    .await;
    let (proxy, account) = (plane.proxy("").await, plane.account(&[everything()]).await);
    let nodes = join_all((0..4).map(async |node| {
        proxy.anonymous().token(&plane.pod_token(&account, &format!("node-{node}")).await)
    }))
    .await;
    let wanted = agents::subscriptions("kube-proxy")
        .into_iter()
        .chain(agents::subscriptions("cilium").into_iter().skip(2).take(1));
    let wanted =
        Vec::from_iter(wanted.filter(|subscription| !subscription.path.contains("servicecidrs")));
    let _watches = join_all(
        nodes
            .iter()
            .flat_map(|node| wanted.iter().map(|subscription| subscription.open(node, false))),
    )
    .await;
    let load = join_all(nodes.iter().map(async |node| {
        for _ in 0..1000 {
            agents::calico_pod_add(node, true).await;
            join_all((0..30).map(|_| node.get("/api/v1/pods?resourceVersion=0"))).await;
        }
    }));

    let look = async {
        until("there is load", async || proxy.metric("levee_requests_total", &[]).await > 1500.0)
            .await;
        let Some(chromium) = on_path("chromium") else {
            return skip("the status page", "chromium is not installed");
        };
        let browse = async |action: &str| {
            let mut browser = Command::new(&chromium);
            browser.args("--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync".split(' '));
            browser
                .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
                .arg(format!("--user-data-dir={}", proxy.folder.path("browser")));
            browser.args([
                "--virtual-time-budget=1000",
                "--window-size=1120,1040",
                "--hide-scrollbars",
                action,
                &format!("http://{}/", proxy.admin_address),
            ]);
            run(browser).await.1
        };
        if let Ok(file) = std::env::var("LEVEE_SCREENSHOT") {
            browse(&format!("--screenshot={file}")).await;
        }
        let hostile = proxy
            .anonymous()
            .certificate(&plane.ca.client("<img src=x>\u{1b}[2J", &["system:masters"]));
        hostile.get("/api/v1/nodes?resourceVersion=0").await.hit();
        // A header cannot hold ESC, but it can hold its one-character form, and a change of direction.
        let hostile = hostile.header("user-agent", "<script>alert(1)</script>\u{9b}2J\u{202e}\t");
        until("it is among the busiest", async || {
            join_all((0..30).map(|_| hostile.get("/api/v1/nodes?resourceVersion=0"))).await;
            proxy.status().await["top"]["rows"]
                .as_array()
                .unwrap()
                .iter()
                .take(3)
                .any(|row| row.to_string().contains("alert"))
        })
        .await;
        hostile.get("/api/v1/%1b%5b2J").await;
        let page = browse("--dump-dom").await;
        assert!(
            page.contains("<td class=\"\">pods</td>")
                && page.contains("absorbed (")
                && page.contains("on node-3"),
            "{page}"
        );
        let name = proxy.status().await["name"].take();
        assert!(page.contains(&format!("<h1>kube-levee on {}</h1>", name.as_str().unwrap())));
        let saving = page.find("watches served from").unwrap();
        assert!(saving < page.find("saved of the apiserver's work").unwrap());
        assert!(saving < page.find("absorbed (").unwrap());
        assert!(page.contains("&lt;img src=x&gt;") && !page.contains("<img"));
        let shown = r"alert(1)&lt;/script&gt;\u{9b}2J\u{202e}";
        assert!(page.contains(shown) && !page.contains(['\u{1b}', '\u{9b}']), "{page}");
        for form in ["--once", "--json"] {
            let top = proxy.top(&[], form).await;
            let is_harmless = !top.contains(|c: char| c.is_control() && c != '\n');
            assert!(is_harmless && top.contains("<script>alert(1)"), "{top}");
        }
        let table = status(&proxy, &[]).await;
        assert!(
            table.contains(r"<img src=x>\u{1b}[2J")
                && !(table + &proxy.process.log()).contains('\u{1b}')
        );
    };
    let profile = async {
        for (path, start) in [("profile", &b""[..]), ("flamegraph", b"<?xml")] {
            let (code, body) = plain_get(
                proxy.admin_address,
                "localhost",
                &format!("/debug/pprof/{path}?seconds=2"),
            )
            .await;
            assert!(
                code == 200
                    && body.starts_with(start)
                    && String::from_utf8_lossy(&body).contains("kube_levee::"),
                "{path}"
            );
        }
    };
    tokio::select! {
        _ = load => panic!("the load ran out"),
        () = async { look.await; profile.await } => {}
    }
}
