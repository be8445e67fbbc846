//! Requests that reach the apiserver.

use std::time::Duration;

use kube_levee::bench::requests::{Operation, Paced};

use crate::{
    lab::{Lab, Verdicts, cpu_each, median, medians},
    nginx::Nginx,
};

const LOAD: Paced = Paced { agents: 50, rate: 200.0, duration: Duration::from_secs(3) };

pub async fn against_nginx(verdicts: &mut Verdicts) {
    let lab = Lab::start(LOAD.agents).await;
    let (_proxy, side) = lab.proxy("").await;
    // The sides are close, and three seconds leave too much to chance.
    let load = Paced { duration: Duration::from_secs(10), ..LOAD };
    let get = async |side| load.run(&lab.arena, side, Operation::Forwarded).await;
    let [direct, ours] = medians([&lab.direct, &side], get).await;
    verdicts.at_most(
        "forwarded GET: ms added at the median",
        ours.median_ms - direct.median_ms,
        0.5,
    );
    if let Some(nginx) = Nginx::passing(&lab).await {
        let get = async |side| load.run(&lab.arena, side, Operation::Forwarded).await;
        let [theirs, ours] = medians([&nginx.side, &side], get).await;
        verdicts.at_most(
            "forwarded GET: CPU, to nginx's",
            cpu_each(&ours) / cpu_each(&theirs),
            1.0,
        );
    }
}

/// Fifty agents, while one more of the same account sends a hundred times its quota.
pub async fn beside_a_flood(verdicts: &mut Verdicts) {
    let lab = Lab::start(LOAD.agents).await;
    let (proxy, side) = lab.proxy("--client-qps 10 --client-burst 10").await;
    let alone = median(async || LOAD.run(&lab.arena, &side, Operation::Forwarded).await).await;

    let account = crate::harness::fixtures::Account {
        namespace: lab.arena.namespace.clone(),
        name: "agent".into(),
        token: String::new(),
    };
    let greedy = proxy.anonymous().token(&lab.plane.token(&account, serde_json::json!({})).await);
    let flood = tokio::spawn(async move {
        let mut ticks = tokio::time::interval(Duration::from_millis(1));
        for _ in 0..120_000 {
            ticks.tick().await;
            let greedy = greedy.clone();
            tokio::spawn(async move { greedy.try_send("GET", "/version", None).await.is_ok() });
        }
    });
    let beside = median(async || LOAD.run(&lab.arena, &side, Operation::Forwarded).await).await;
    flood.abort();
    println!(
        "{} of the flood's requests were shed",
        proxy.metric("levee_requests_total", &["client-rate"]).await
    );
    verdicts.at_most("beside a flood: answers of 429", beside.retries as f64, 0.0);
    verdicts.at_most("beside a flood: p99 latency, to unloaded", beside.p99_ms / alone.p99_ms, 2.0);
}
