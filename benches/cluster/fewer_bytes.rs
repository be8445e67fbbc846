//! What the presets' rules save on the wire, with objects as real clusters have them.

use std::time::Duration;

use kube_levee::bench::{
    Population, Sample, Side, Updates,
    fan_out::FanOut,
    requests::{Operation, Paced},
};

use crate::{
    harness::Proxy,
    lab::{Lab, Targets, cpu_each, medians, middle, runs},
    real_objects::{self, GRACE_PERIOD, HEARTBEAT, POD_STATUS},
    watches::STEADY,
};

pub const PODS: usize = 2000;
pub const RULES: &str = "compress-watches: true, omit: [managed-fields], skip-updates: [node-heartbeats, pod-container-status]";

/// One without rules, and one with them.
async fn proxies(lab: &Lab, flags: &str) -> ([Proxy; 2], [Side; 2]) {
    let proxies = [lab.plane.proxy(flags).await, lab.plane.proxy_with_rule(RULES, flags).await];
    let sides =
        proxies.each_ref().map(|proxy| lab.side("kube-levee", proxy.address, proxy.process.id()));
    (proxies, sides)
}

fn bytes_each(sample: &Sample) -> f64 {
    sample.bytes as f64 / sample.operations as f64
}

pub async fn deliveries(targets: &mut Targets) {
    let lab = Lab::start(STEADY.agents).await;
    let (pods, nodes) =
        (real_objects::pods(&lab, PODS).await, real_objects::nodes(&lab, 200).await);
    let (_proxies, [plain, ruled]) = proxies(&lab, "--warm pods,nodes").await;
    let both = async |load: FanOut, objects: [&Population; 2]| {
        medians([(&plain, objects[0]), (&ruled, objects[1])], async |(side, objects)| {
            load.run(&lab.fixture, side, objects).await
        })
        .await
    };
    for (rate, updates, cpu) in [(20.0, Updates::ANNOTATION, 0.8), (200.0, GRACE_PERIOD, 0.5)] {
        let [without, with] = both(FanOut { rate, ..STEADY }, [&pods.updated_by(updates); 2]).await;
        targets.at_most(
            &format!("{rate}/s: bytes of a delivery, to no rules"),
            bytes_each(&with) / bytes_each(&without),
            1.0 / 8.0,
        );
        targets.at_most(
            &format!("{rate}/s: CPU of a delivery, to no rules"),
            cpu_each(&with) / cpu_each(&without),
            cpu,
        );
        let (what, delay) =
            (format!("{rate}/s: median delay, to no rules"), with.median_ms / without.median_ms);
        if rate > 100.0 {
            targets.at_most(&what, delay, 1.0 / 3.0)
        } else {
            targets.note(&what, delay)
        }
        targets.note(
            &format!("{rate}/s: µs that an agent spends to inflate one"),
            1e6 * with.inflate_seconds / with.operations as f64,
        );
    }
    for (what, objects, updates) in
        [("a pod's status", &pods, POD_STATUS), ("a node's heartbeat", &nodes, HEARTBEAT)]
    {
        let objects =
            [false, true].map(|are_skipped| objects.updated_by(Updates { are_skipped, ..updates }));
        let [delivered, skipped] =
            both(STEADY, objects.each_ref()).await.map(|sample| sample.proxy.unwrap().cpu_seconds);
        targets.at_most(
            &format!("{what}: CPU when skipped, to delivered"),
            skipped / delivered,
            0.1,
        );
    }
}

/// A herd of informers that start, and the first of them after every pod has changed.
pub async fn cold_starts(targets: &mut Targets) {
    const HERD: usize = 200;
    let lab = Lab::start(HERD).await;
    let pods = real_objects::pods(&lab, PODS).await;
    let start = async |side, agents: usize, streams| {
        let at_once =
            Paced { agents, rate: agents as f64 * 1e3, duration: Duration::from_millis(1) };
        at_once
            .run(&lab.fixture, side, Operation::ColdStart { objects: pods.clone(), streams })
            .await
    };
    let (_proxies, sides) = proxies(&lab, "--warm pods").await;
    for (what, side) in ["no rules", "rules"].into_iter().zip(&sides) {
        let [list, stream] =
            medians([false, true], async |streams| start(side, HERD, streams).await).await;
        targets.at_most(
            &format!("{what}: bytes of a streaming start, to a list"),
            bytes_each(&stream) / bytes_each(&list),
            2.0,
        );
        targets.at_most(
            &format!("{what}: CPU of a streaming start, to a list"),
            cpu_each(&stream) / cpu_each(&list),
            2.0,
        );
    }
    let mut firsts = Vec::new();
    for _ in 0..runs() {
        let churn =
            FanOut { agents: 1, rate: 200.0, duration: Duration::from_secs(10), idle_watches: 0 };
        churn.run(&lab.fixture, &sides[0], &pods).await.unwrap();
        firsts.push(
            [start(&sides[0], 1, false).await, start(&sides[1], 1, false).await]
                .map(|first| 1e3 * cpu_each(&first.unwrap())),
        );
    }
    for (at, what) in ["no rules", "rules"].into_iter().enumerate() {
        targets.note(
            &format!("{what}: ms of CPU for the first list after every pod has changed"),
            middle(firsts.iter().map(|pair| pair[at])),
        );
    }
}
