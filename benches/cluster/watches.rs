//! Fan-out.

use std::time::Duration;

use kube_levee::bench::{ObjectKind, fan_out::FanOut, report};

use crate::lab::{Lab, Targets, apiserver_cpu, cpu_each, median, medians};

pub const STEADY: FanOut =
    FanOut { agents: 1000, rate: 20.0, duration: Duration::from_secs(5), idle_watches: 0 };

/// To the apiserver, a thousand watchers behind the proxy cost what one does.
pub async fn offload(targets: &mut Targets) {
    for (kind, count) in
        [(ObjectKind::Custom, 200), (ObjectKind::Pods, 200), (ObjectKind::NodePods, 1000)]
    {
        let mut lab = Lab::start(STEADY.agents).await;
        let objects = lab.fixture.populate(kind, count).await.unwrap();
        let one = median(async || {
            FanOut { agents: 1, ..STEADY }.run(&lab.fixture, &lab.direct, &objects).await
        })
        .await;
        let (_proxy, side) = lab.proxy("").await;
        let all = median(async || STEADY.run(&lab.fixture, &side, &objects).await).await;
        // The apiserver has watches of its own, which both counts include.
        let watches = 1 + all.apiserver_watches.unwrap() - one.apiserver_watches.unwrap();
        targets.at_most(
            &format!("{kind:?}: apiserver watches for 1,000 agents"),
            watches as f64,
            1.0,
        );
        targets.at_most(
            &format!("{kind:?}: apiserver CPU, to one direct watcher's"),
            apiserver_cpu(&all) / apiserver_cpu(&one),
            1.5,
        );
    }
}

/// Against the apiserver's own fan-out. It also draws the plot that the docs show.
pub async fn fan_out(targets: &mut Targets) {
    let mut lab = Lab::start(STEADY.agents).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, 200).await.unwrap();
    let (_proxy, side) = lab.proxy("").await;
    let both = async |load: FanOut| {
        medians([&lab.direct, &side], async |side| load.run(&lab.fixture, side, &objects).await)
            .await
    };
    let mut curve = Vec::new();
    for agents in [100, 500] {
        for side in [&lab.direct, &side] {
            curve
                .push(FanOut { agents, ..STEADY }.run(&lab.fixture, side, &objects).await.unwrap());
        }
    }
    let [direct, ours] = both(STEADY).await;
    targets.note(
        "20/s: the apiserver's CPU per delivery, to ours",
        cpu_each(&direct) / cpu_each(&ours),
    );
    targets.at_most("20/s: median latency, to direct", ours.median_ms / direct.median_ms, 1.0);
    curve.extend([direct, ours]);
    let plot = format!("{}/fan-out.svg", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&plot, report::plots(&curve).unwrap()).unwrap();
    println!("The plot is {plot}");

    let [direct, ours] =
        both(FanOut { rate: 200.0, duration: Duration::from_secs(3), ..STEADY }).await;
    targets.at_most(
        "200/s: CPU per delivery, to the apiserver's",
        cpu_each(&ours) / cpu_each(&direct),
        1.0 / 5.0,
    );
    targets.at_most("200/s: p99 latency, to direct", ours.p99_ms / direct.p99_ms, 1.0 / 4.0);
}

/// What many connections cost: busy, idle, and each with a selector of its own.
pub async fn scale(targets: &mut Targets) {
    let mut lab = Lab::start(10_000).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, 200).await.unwrap();
    let (proxy, side) = lab.proxy("").await;
    let few = median(async || STEADY.run(&lab.fixture, &side, &objects).await).await;
    let many = median(async || {
        FanOut { agents: 10_000, ..STEADY }.run(&lab.fixture, &side, &objects).await
    })
    .await;
    // The whole process at its peak, with its reviews and its mirror, shared among the connections.
    targets.at_most(
        "10,000 connections: KiB each",
        proxy.process.memory("VmHWM") as f64 / 1024.0 / 10_000.0,
        64.0,
    );
    targets.at_most(
        "10,000 connections: CPU per delivery, to 1,000",
        cpu_each(&many) / cpu_each(&few),
        1.0,
    );

    // Long enough to include each watcher's bookmark and each connection's stall check.
    let idle =
        FanOut { agents: 5000, rate: 0.0, duration: Duration::from_secs(60), idle_watches: 0 };
    let idle = idle.run(&lab.fixture, &side, &objects).await.unwrap();
    targets.at_most(
        "5,000 idle watchers: % of a core",
        100.0 * idle.proxy.unwrap().cpu_seconds / idle.seconds,
        1.0,
    );

    let pods = lab.fixture.populate(ObjectKind::NodePods, 5000).await.unwrap();
    let [few, many] = medians([50, 5000], async |agents| {
        FanOut { agents, rate: 100.0, ..STEADY }.run(&lab.fixture, &side, &pods).await
    })
    .await;
    targets.at_most(
        "5,000 per-node watchers: CPU per event, to 50",
        cpu_each(&many) / cpu_each(&few),
        1.5,
    );
}

/// The admin port's profile of a release build under load must have our function names.
pub async fn profile(targets: &mut Targets) {
    let mut lab = Lab::start(STEADY.agents).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, 20).await.unwrap();
    let (proxy, side) = lab.proxy("").await;
    let take = async {
        proxy.until_metric("levee_watchers", &[], 1000.0).await;
        crate::harness::proxy::plain_get(
            proxy.admin_address,
            "localhost",
            "/debug/pprof/profile?seconds=3",
        )
        .await
        .1
    };
    let (profile, _) = tokio::join!(take, STEADY.run(&lab.fixture, &side, &objects));
    let file = format!("{}/fan-out.pprof", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, &profile).unwrap();
    println!("The profile is {file}");
    let unnamed = !String::from_utf8_lossy(&profile).contains("kube_levee::server::connection");
    targets.at_most("profiles without our function names", f64::from(u8::from(unnamed)), 0.0);
}
