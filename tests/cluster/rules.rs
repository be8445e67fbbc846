//! `max-age`, from the chart's preset to the answers of a real cluster.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    deploy::helm,
    harness::{
        ControlPlane, Scratch,
        faulty_link::FaultyLink,
        fixtures::{PROXIES, everything},
        process::{output_of, run},
        proxy::command,
        until,
    },
};

#[tokio::test]
async fn max_age_bounds_what_is_missed_and_spares_own_writes_and_other_callers() {
    const MAX_AGE: Duration = Duration::from_secs(5);
    let plane = ControlPlane::shared().await;
    if !plane.streams_lists("max-age") {
        return;
    }
    let (crd, admin) = (plane.crd(false).await, plane.admin());
    let (named, other) =
        (plane.account(&[everything()]).await, plane.account(&[everything()]).await);
    // Over a slow link a mirror is always behind, so an answer without proof would be caught.
    let link = FaultyLink::start(&[plane.address], Duration::from_millis(25)).await;
    let setup = plane.setup(plane.account_in(PROXIES).await);
    let conditions = json!({ "users": [named.user()], "resources": [crd.name()] });
    let config = json!({ "rules": [{ "name": "aged", "match": conditions, "max-age": "5s" }] });
    let config = setup.folder.write("config.json", config.to_string());
    let flags = format!("--config {config} --upstream https://{} --lone-list-qps 0", link.address);
    let proxy = setup.start(&flags).await.ready().await;
    let (named, other, path) = (proxy.client(&named), proxy.client(&other), crd.path());
    let by_rule = r#"hit; rule="aged""#;
    let until_by_rule =
        || until("the rule is used", async || named.get(&path).await.served() == by_rule);

    for round in 0..3 {
        until_by_rule().await;
        let (own, theirs) = (format!("own-{round}"), format!("theirs-{round}"));
        admin.create(&path, crd.plain(&theirs)).await;
        assert!(other.get(&path).await.hit().names().contains(&&*theirs));
        named.create(&path, crd.plain(&own)).await;
        assert!(named.get(&path).await.list().names().contains(&&*own));
    }
    assert!(proxy.metric("levee_rule_requests_total", &["aged", "max-age"]).await >= 3.0);

    until_by_rule().await;
    link.swallow_open_connections();
    admin.create(&path, crd.plain("unseen")).await;
    let written = Instant::now();
    until("the write shows", async || {
        let age = written.elapsed();
        let reply = timeout(Duration::from_secs(1), named.get(&path)).await;
        let Some(reply) = reply.ok().filter(|reply| reply.status == 200) else { return false };
        let shows = reply.list().names().contains(&"unseen");
        assert!(shows || (age <= MAX_AGE && reply.served() == by_rule), "missing after {age:?}");
        shows
    })
    .await;
}

#[tokio::test]
async fn only_preset_rules_gives_agents_rules_and_each_only_what_is_safe_for_it() {
    let rules = async |values: &str| {
        let rendered =
            output_of(helm("kube-levee", &format!("upstreams={{https://a}},{values}"))).await;
        let documents: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        let config = documents.iter().find(|document| document["kind"] == "ConfigMap").unwrap();
        let config = config["data"]["config.yaml"].as_str().unwrap();

        // The program reads its settings before it looks for a cluster.
        let home = Scratch::new();
        let mut serve = command(&home);
        serve.args(["serve", "--config", &home.write("config.yaml", config)]);
        assert!(run(serve).await.1.contains("found no kubeconfig"));
        serde_saphyr::from_str::<Value>(config).unwrap()["rules"].take()
    };
    let others = "presets.cilium=true,presets.flannel=true,presets.kube-proxy=true";
    assert_eq!(rules("presets.calico=true").await, Value::Null);

    let own = "rules[0].name=own,rules[0].match.users={me},rules[0].max-age=1s";
    let all = rules(&format!("presetRules=true,presets.calico=true,{others},{own}")).await;
    assert_eq!(all[0], json!({ "name": "own", "match": { "users": ["me"] }, "max-age": "1s" }));
    assert_eq!(all[1]["match"]["resources"], json!(["blockaffinities.crd.projectcalico.org"]));
    // The accounts that get an effect, without their namespaces.
    let who_gets = |effect: &str, value: &str| {
        let rules =
            all.as_array().unwrap().iter().filter(|rule| rule[effect].to_string().contains(value));
        let users = rules.flat_map(|rule| rule["match"]["users"].as_array().unwrap());
        let names = BTreeSet::from_iter(
            users.map(|user| user.as_str().unwrap().rsplit(':').next().unwrap()),
        );
        Vec::from_iter(names).join(" ")
    };
    let everyone = "calico-cni-plugin calico-node canal cilium flannel kube-proxy";
    assert_eq!(who_gets("max-age", "3s"), "calico-cni-plugin calico-node canal");
    assert_eq!(
        [who_gets("compress-watches", "true"), who_gets("omit", "managed-fields")],
        [everyone; 2]
    );
    assert_eq!(who_gets("skip-updates", "node-heartbeats"), "calico-node canal flannel");
    assert_eq!(who_gets("skip-updates", "pod-container-status"), "calico-node canal");
}

#[tokio::test]
async fn a_bad_rule_stops_start_up_and_is_named() {
    let home = Scratch::new();
    let config = home.write("config.yaml", "rules:\n- name: everyone\n  match:\n  max-age: 3s\n");
    let mut serve = command(&home);
    serve.args(["serve", "--config", &config]);
    let (started, output) = run(serve).await;
    assert!(
        !started && output.contains(r#"config.yaml: `rules`: rule "everyone": `match`"#),
        "{output}"
    );
}
