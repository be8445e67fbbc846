//! Agents that send little but GETs.

use std::time::Duration;

use kube_levee::bench::{
    Side, UsageMeter,
    requests::{Operation, Paced},
};

use crate::{
    harness::{Proxy, sum_metric},
    lab::{Lab, Targets, middle, runs, show},
};

/// A run is as long as an agent's right lasts, so that it has every agent's own GET in it.
const POLLS: Paced = Paced { agents: 1000, rate: 300.0, duration: Duration::from_secs(120) };
const LOOP: Paced = Paced { agents: 1, rate: 200.0, duration: Duration::from_secs(30) };

pub async fn run(targets: &mut Targets) {
    let lab = Lab::start(POLLS.agents).await;
    let briefly = Paced { duration: Duration::from_secs(20), ..POLLS };
    let (_, direct_ms) = poll(&lab, &lab.direct, briefly).await;
    for (count, most) in [(1, 0.1), (3, 0.25)] {
        let mut shares = Vec::new();
        let mut added = Vec::new();
        for _ in 0..runs() {
            let (_replicas, side) = replicas(&lab, count).await;
            let (gets, median_ms) = poll(&lab, &side, POLLS).await;
            shares.push(gets / (POLLS.rate * POLLS.duration.as_secs_f64()));
            added.push(median_ms - direct_ms);
        }
        targets.at_most(
            &format!("polls on {count}: upstream GETs, to direct"),
            middle(shares),
            most,
        );
        targets.at_most(&format!("polls on {count}: ms added at the median"), middle(added), 60.0);
    }

    let proxy = lab.plane.proxy_with_rule("get-max-age: 3s", "").await;
    let side = lab.side("kube-levee", proxy.address, proxy.process.id());
    let (gets, _) = poll(&lab, &side, LOOP).await;
    // The agent's first GET shows its right, and its answer is not kept.
    let in_3_s = (gets - 1.0) * 3.0 / LOOP.duration.as_secs_f64();
    targets.at_most("one agent's loop under get-max-age: upstream GETs in 3 s", in_3_s, 1.0);
}

async fn replicas(lab: &Lab, count: usize) -> (Vec<Proxy>, Side) {
    let (first, mut side) = lab.proxy("").await;
    let mut replicas = vec![first];
    for _ in 1..count {
        let replica = lab.plane.proxy("").await;
        let url = replica.anonymous().url().parse().unwrap();
        side = side.and(url, UsageMeter::Process(replica.process.id()));
        replicas.push(replica);
    }
    (replicas, side)
}

/// The GETs of Leases that the apiserver counted, and the agents' median wait.
async fn poll(lab: &Lab, side: &Side, load: Paced) -> (f64, f64) {
    let gets = async || {
        let metrics = lab.plane.admin().get("/metrics").await.text();
        sum_metric(&metrics, "apiserver_request_total", &["\"leases\"", "\"GET\""])
    };
    let before = gets().await;
    let sample = load.run(&lab.fixture, side, Operation::Poll).await.unwrap();
    show(std::slice::from_ref(&sample));
    (gets().await - before, sample.median_ms)
}
