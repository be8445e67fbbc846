//! What goes wrong only with many agents, or with much data.

use std::time::Duration;

use serde_json::json;
use tokio::time::interval;

use crate::harness::{
    ControlPlane, Options, Scratch, eventually,
    fixtures::{create_all, everything, rule},
    process::run,
    proxy::command,
    until,
};

const ANY: &str = "/api/v1/namespaces?resourceVersion=0";

#[tokio::test]
async fn an_agent_that_leaks_connections_is_served_as_the_apiserver_would() {
    let plane = ControlPlane::shared().await;
    // At four a second, a connection must go within 100 s.
    let proxy = plane.proxy("--max-client-connections 400").await;
    let agent = proxy.client(&plane.account(&[everything()]).await);
    let mut watch =
        agent.watch("/api/v1/namespaces?fieldSelector=metadata.name%3Dleaks").await.hit();
    let mut leaked = Vec::new();
    let mut ticks = interval(Duration::from_millis(250));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    for _ in 0..405 {
        ticks.tick().await;
        let connection = agent.fresh();
        connection.get(ANY).await.hit();
        leaked.push(connection);
    }
    plane.admin().create("/api/v1/namespaces", json!({ "metadata": { "name": "leaks" } })).await;
    assert_eq!(watch.change().await.item.name(), "leaks");
}

#[tokio::test]
async fn an_account_that_shares_no_reviews_costs_one_request_for_a_watch_and_doctor_names_it() {
    let plane = ControlPlane::shared().await;
    let account = plane.account_in("default").await;
    let right = plane.grant(&account.user(), None, &[rule("", "namespaces", &["watch"])]).await;
    let proxy = plane.proxy("--authn-cache-ttl 1s --authz-cache-ttl 1s").await;
    let reviews =
        async |kind: &str| proxy.metric("levee_reviews_total", &[&format!("\"{kind}\"")]).await;
    let agent = proxy.anonymous().token(&plane.pod_token(&account, "node").await);
    agent.watch(ANY).await.hit();
    // Both reviews must have lapsed, as they have when an informer's watch ends.
    let mut renewals = interval(Duration::from_millis(1100));
    for renewal in 1..=3 {
        renewals.reset();
        renewals.tick().await;
        agent.watch(ANY).await.hit();
        assert_eq!(reviews("SelfSubjectAccessReview").await, f64::from(renewal));
    }
    assert_eq!([reviews("TokenReview").await, reviews("SubjectAccessReview").await], [1.0, 1.0]);

    let mut watches = Vec::new();
    for _ in 0..50 {
        let token = plane.token(&account, json!({})).await;
        watches.push(proxy.anonymous().token(&token).watch(ANY).await.hit());
    }
    let home = Scratch::new();
    let config = json!({
        "kubeconfig": plane.admin().kubeconfig(&home, "admin"),
        "admin-listen": proxy.admin_address,
    });
    let mut doctor = command(&home);
    doctor.args(["doctor", "--server", &proxy.anonymous().url()]);
    doctor.args(["--config", &home.write("config.json", config.to_string())]);
    let (_, said) = run(doctor).await;
    assert!(said.contains(&format!("{} has many nodes", account.user())), "{said}");
    assert!(said.contains("--shared-identity"), "{said}");

    plane.admin().delete(&right).await;
    let attributes = json!({ "verb": "watch", "resource": "namespaces" });
    plane
        .until_allowed(json!({ "user": account.user(), "resourceAttributes": attributes }), false)
        .await;
    for (status, served) in [(403, "denied"), (401, "unauthorized")] {
        until("it is refused", async || {
            renewals.reset();
            renewals.tick().await;
            let head = agent.try_watch(ANY).await.unwrap().head;
            (head.status, head.served()) == (status, served)
        })
        .await;
        let path = format!("/api/v1/namespaces/default/serviceaccounts/{}", account.name);
        plane.admin().send("DELETE", &path, None).await;
    }
}

#[tokio::test]
async fn a_resource_that_does_not_fit_says_what_it_needs_and_is_not_read_again() {
    let plane = ControlPlane::start(Options { audit: true, ..Options::default() }).await;
    let data = json!({ "a": "x".repeat(20_000) });
    let objects =
        (0..800).map(|n| json!({ "metadata": { "name": format!("c{n}") }, "data": data }));
    create_all(&plane.admin(), "/api/v1/namespaces/default/configmaps", objects).await;
    let proxy = plane.proxy("--warm configmaps --max-cache-bytes 12Mi").await;
    let mirror = proxy.mirror("configmaps").await;
    let problem = mirror["problem"].as_str().unwrap();
    let (_, advice) = problem.split_once("--max-cache-bytes to ").expect(problem);

    let lists = || {
        let events = plane.audit("/api/v1/configmaps?limit=");
        Vec::from_iter(events.iter().map(|event| event["requestURI"].as_str().unwrap().to_owned()))
    };
    let counts = |lists: &[String]| lists.iter().filter(|uri| uri.ends_with("?limit=1")).count();
    let first =
        eventually("it has counted", async || Some(lists()).filter(|all| counts(all) == 1)).await;
    let later =
        eventually("it counts again", async || Some(lists()).filter(|all| counts(all) > 1)).await;
    assert_eq!(later.len() - counts(&later), first.len() - 1);

    let budget = advice.split(' ').next().unwrap();
    let larger = plane.proxy(&format!("--warm configmaps --max-cache-bytes {budget}")).await;
    assert_eq!(larger.mirror("configmaps").await["state"], "live");
    assert!(budget.trim_end_matches("Mi").parse::<u32>().unwrap() < 50, "{problem}");
}
