//! Requests that reach the apiserver.

use std::time::Duration;

use kube_levee::bench::requests::{Operation, Paced};

use crate::{
    lab::{Lab, Targets, cpu_each, median, middle, runs, show},
    nginx::Nginx,
};

const LOAD: Paced = Paced { agents: 50, rate: 200.0, duration: Duration::from_secs(3) };

pub async fn against_nginx(targets: &mut Targets) {
    let lab = Lab::start(LOAD.agents).await;
    let (_proxy, side) = lab.proxy("").await;
    let nginx = Nginx::passing(&lab).await;
    let mut sides = vec![&lab.direct, &side];
    sides.extend(nginx.as_ref().map(|nginx| &nginx.side));
    // The sides are close, and three seconds leave too much to chance.
    let load = Paced { duration: Duration::from_secs(10), ..LOAD };
    let (mut added, mut cpu) = (Vec::new(), Vec::new());
    for _ in 0..runs() {
        let samples = load.compare(&lab.fixture, &sides, Operation::Forwarded).await.unwrap();
        show(&samples);
        assert!(samples.iter().all(|sample| sample.failed == 0), "a side failed requests");
        let (direct, ours, theirs) = (&samples[0], &samples[1], samples.get(2));
        added.push(ours.median_ms - direct.median_ms);
        cpu.extend(theirs.map(|theirs| cpu_each(ours) / cpu_each(theirs)));
    }
    targets.note("forwarded GET: ms added at the median", middle(added));
    if nginx.is_some() {
        targets.note("forwarded GET: CPU, to nginx's", middle(cpu));
    }
}

/// Fifty agents, while one more of the same account sends a hundred times its quota.
pub async fn beside_a_flood(targets: &mut Targets) {
    let lab = Lab::start(LOAD.agents).await;
    let (proxy, side) = lab.proxy("--client-qps 10 --client-burst 10").await;
    let alone = median(async || LOAD.run(&lab.fixture, &side, Operation::Forwarded).await).await;

    let account = crate::harness::fixtures::Account {
        namespace: lab.fixture.namespace.clone(),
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
    let beside = median(async || LOAD.run(&lab.fixture, &side, Operation::Forwarded).await).await;
    flood.abort();
    println!(
        "{} of the flood's requests were shed",
        proxy.metric("levee_requests_total", &["client-rate"]).await
    );
    targets.at_most("beside a flood: answers of 429", beside.retries as f64, 0.0);
    targets.at_most("beside a flood: p99 latency, to unloaded", beside.p99_ms / alone.p99_ms, 2.0);
}
