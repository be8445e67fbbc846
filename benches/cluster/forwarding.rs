//! Requests that reach the apiserver.

use std::time::Duration;

use kube_levee::bench::{
    UsageMeter,
    requests::{Operation, Paced},
};

use crate::{
    harness::{node_relay::NodeRelay, pki::Ca},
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

/// The same GETs to a replica, with and without a relay before it.
pub async fn through_a_relay(targets: &mut Targets) {
    let (lab, ca) = (Lab::start(LOAD.agents).await, Ca::new("ours"));
    let replica = lab.plane.replica(&ca, "").await;
    let relay = NodeRelay::start(&ca, &lab.plane.ca, &[replica.address], &[lab.plane.address])
        .await
        .program;
    let (url, meter) =
        (relay.anonymous().url().parse().unwrap(), UsageMeter::Process(relay.process.id()));
    let sides = [
        lab.side("replica", replica.address, replica.process.id()),
        lab.direct.through("relay", url, &ca.pem(), meter).unwrap(),
    ];
    let (load, mut added) =
        (Paced { agents: 8, duration: Duration::from_secs(10), ..LOAD }, Vec::new());
    for _ in 0..runs() {
        let samples =
            load.compare(&lab.fixture, &sides.each_ref(), Operation::Forwarded).await.unwrap();
        show(&samples);
        assert!(samples.iter().all(|sample| sample.failed == 0), "a side failed requests");
        added.push(samples[1].median_ms - samples[0].median_ms);
    }
    assert_eq!(relay.metric("levee_relay_fallback", &[]).await, 0.0);
    targets.at_most("a relay: ms added at the median", middle(added), 0.3);
    targets.at_most(
        "a relay: MiB when idle again",
        relay.process.memory("VmRSS") as f64 / f64::from(1 << 20),
        16.0,
    );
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
