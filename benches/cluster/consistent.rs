//! Consistent reads at ordinary rates, through three replicas, while another resource is written.
//! Costs are the CPU of the apiserver and etcd together, less what they would have spent anyway.

use std::time::Duration;

use kube_levee::bench::{
    ObjectKind, Population, Sample, Side, UsageMeter,
    other_writes::OtherWrites,
    requests::{Operation, Paced},
};
use serde_json::json;

use crate::{
    harness::{Options, Proxy},
    lab::{Lab, Targets, apiserver_cpu, requests_of_accounts, show, sum},
    lists::AFFINITIES,
};

const REPLICAS: usize = 3;
const PODS: usize = 6000;
const HERD: usize = 1000;
const CUTS: &str = "levee_auto_shed_cuts_total";

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

struct Setup {
    lab: Lab,
    direct: Side,
    affinities: Population,
    local_token_checks: bool,
}

impl Setup {
    async fn start(version: Option<&'static str>, agents: usize) -> Self {
        let mut lab = Lab::start_with(Options { version, ..Options::default() }, agents).await;
        let affinities = lab.fixture.populate(ObjectKind::Custom, AFFINITIES).await.unwrap();
        let [apiserver, etcd] =
            [lab.plane.apiserver_id(), lab.plane.etcd_id()].map(UsageMeter::Process);
        Self {
            direct: Side::direct(&lab.fixture, apiserver.and(etcd)),
            lab,
            affinities,
            local_token_checks: false,
        }
    }

    /// New replicas, set up as the chart's Calico preset would, with or without its rule.
    async fn replicas(&self, max_age: bool) -> (Vec<Proxy>, Side) {
        let [affinities, pools] = self.lab.fixture.crd_names();
        self.replicas_of(&[&affinities, &pools, "pods"], REPLICAS, max_age).await
    }

    async fn replicas_of(&self, warm: &[&str], count: usize, max_age: bool) -> (Vec<Proxy>, Side) {
        let (fixture, plane) = (&self.lab.fixture, &self.lab.plane);
        let [affinities, _] = fixture.crd_names();
        let rule = json!({ "name": "affinities", "match": { "resources": [affinities] }, "max-age": "3s" });
        let mut config = json!({
            "warm": warm,
            "shared-identity": fixture.user(),
            "rules": Vec::from_iter(max_age.then_some(rule)),
        });
        if self.local_token_checks {
            config["local-token-checks"] = true.into();
        }
        let flags = format!("--config {}", plane.folder.write("config.json", config.to_string()));
        let mut proxies = Vec::new();
        for _ in 0..count {
            proxies.push(plane.proxy(&flags).await);
        }
        let mut each = proxies.iter().map(|proxy| {
            (proxy.anonymous().url().parse().unwrap(), UsageMeter::Process(proxy.process.id()))
        });
        let (url, meter) = each.next().unwrap();
        let side = self.direct.through("kube-levee", url, &plane.ca.pem(), meter).unwrap();
        let side = each.fold(side, |side, (url, meter)| side.and(url, meter));
        (proxies, side)
    }

    /// One collection of Go's garbage costs as much as hundreds of cheap lists. Just after one, no
    /// run pays for the garbage of an earlier run, or for the collection that comes every two minutes.
    async fn collect_garbage(&self) {
        self.lab.plane.admin().get("/debug/pprof/heap?gc=1").await.ok();
    }

    async fn other_writes(&self) -> OtherWrites {
        self.other_writes_every(OtherWrites::USUAL_INTERVAL).await
    }

    async fn other_writes_every(&self, interval: Duration) -> OtherWrites {
        self.collect_garbage().await;
        let writes = OtherWrites::start(&self.lab.fixture, &self.direct, interval, seconds(10))
            .await
            .unwrap();
        println!("Without agents: {:.1}% of a core", 100.0 * writes.baseline_cores());
        writes
    }

    async fn run(
        &self,
        side: &Side,
        (warm_up, load): (Duration, Paced),
        operation: &Operation,
        writes: &OtherWrites,
    ) -> Sample {
        self.collect_garbage().await;
        let sample = load.run_after(warm_up, &self.lab.fixture, side, operation.clone()).await;
        writes.subtract_from(sample.unwrap())
    }
}

/// How many times less of the apiserver's CPU each operation took.
fn gain(direct: &Sample, ours: &Sample) -> f64 {
    show(&[direct.clone(), ours.clone()]);
    let each = |sample: &Sample| apiserver_cpu(sample) / sample.operations as f64;
    assert!(each(direct) > 0.0, "the direct run was lost in the noise");
    each(direct) / each(ours)
}

fn steady(agents: usize, rate: f64, warm_up: u64, duration: u64) -> (Duration, Paced) {
    (seconds(warm_up), Paced { agents, rate, duration: seconds(duration) })
}

/// `count` operations that are all due at once. With one agent, they are made in series.
fn at_once(agents: usize, count: usize) -> (Duration, Paced) {
    (Duration::ZERO, Paced { agents, rate: count as f64 * 1e3, duration: Duration::from_millis(1) })
}

/// Calico 3.22's list of every affinity, each on a new connection and with its own node's token.
///
/// Nodes take turns. At the lower rates every list therefore needs a TokenReview. At 47 a second a
/// node is back after 45 s, and so at times finds a replica that remembers its token. That settles
/// after three rounds, which we wait for where it matters.
pub async fn paced(targets: &mut Targets) {
    let setup = Setup::start(None, AFFINITIES).await;
    let (list, writes) =
        (Operation::IpamList(setup.affinities.clone()), setup.other_writes().await);
    for (rate, strict, with_rule) in [(2.0, 0.9, 8.0), (10.0, 5.0, 25.0), (47.0, 20.0, 50.0)] {
        // Two cores cannot list 47 times a second, so the direct run is kept to about 60 lists.
        let load = steady(AFFINITIES, rate, 0, (60 / rate as u64).min(20));
        let direct = setup.run(&setup.direct, load, &list, &writes).await;
        for (what, max_age, target, delay) in
            [("strict", false, strict, 1.3), ("max-age 3s", true, with_rule, 0.1)]
        {
            let (proxies, side) = setup.replicas(max_age).await;
            let round = (AFFINITIES as f64 / rate) as u64;
            let load = match max_age {
                true if round < 60 => steady(AFFINITIES, rate, 3 * round, round),
                true => steady(AFFINITIES, rate, 6, 30),
                false => steady(AFFINITIES, rate, 6, 15),
            };
            let ours = setup.run(&side, load, &list, &writes).await;
            let what = format!("{rate} lists/s, {what}");
            targets.at_least(&format!("{what}: times less CPU"), gain(&direct, &ours), target);
            let added = (ours.median_ms - direct.median_ms) / 1e3;
            targets.at_most(&format!("{what}: seconds added at the median"), added, delay);
            targets.at_most(&format!("{what}: cuts"), sum(&proxies, CUTS).await, 0.0);
        }
    }

    let (_proxies, side) = setup.replicas(false).await;
    let series = tokio::select! {
        _ = setup.run(&side, steady(AFFINITIES, 5.0, 0, 200), &list, &writes) => panic!("too slow"),
        series = setup.run(&side, at_once(1, 110), &list, &writes) => series,
    };
    show(std::slice::from_ref(&series));
    targets.at_most("110 lists in series beside 5/s: seconds", series.seconds, 75.0);
}

/// Whole pod starts, with the GETs and writes that no cache can spare the apiserver.
pub async fn pod_starts(targets: &mut Targets) {
    let setup = Setup::start(None, AFFINITIES).await;
    let (writes, load) = (setup.other_writes().await, steady(AFFINITIES, 5.0, 5, 10));
    for (version, start) in [
        ("3.22", Operation::PodStart(setup.affinities.clone())),
        ("3.31", Operation::SelectivePodStart(setup.affinities.clone())),
    ] {
        let direct = setup.run(&setup.direct, (Duration::ZERO, load.1), &start, &writes).await;
        for (what, max_age) in [("strict", false), ("max-age 3s", true)] {
            let (proxies, side) = setup.replicas(max_age).await;
            let ours = setup.run(&side, load, &start, &writes).await;
            let what = format!("5 pod starts/s, Calico {version}, {what}: times less CPU");
            targets.note(&what, gain(&direct, &ours));
            targets.at_most("  cuts", sum(&proxies, CUTS).await, 0.0);
        }
    }

    let setup = Setup { local_token_checks: true, ..setup };
    let start = Operation::SelectivePodStart(setup.affinities.clone());
    let (_proxies, side) = setup.replicas(false).await;
    let requests_each = async |side: &Side| {
        setup.run(side, steady(AFFINITIES, 5.0, 0, 5), &start, &writes).await;
        let before = requests_of_accounts(&setup.lab.plane).await;
        let sample = setup.run(side, steady(AFFINITIES, 5.0, 0, 15), &start, &writes).await;
        (requests_of_accounts(&setup.lab.plane).await - before) / sample.operations as f64
    };
    let ratio = requests_each(&side).await / requests_each(&setup.direct).await;
    targets.at_most("Calico 3.31 with local token checks: requests, to direct", ratio, 1.05);
}

/// Reads of one node's share, by agents that keep their connections and whose tokens are known.
///
/// These are so cheap that the other writes are made rarer, or their noise would drown the result.
pub async fn selective(targets: &mut Targets) {
    let mut setup = Setup::start(None, HERD).await;
    let pods = setup.lab.fixture.populate(ObjectKind::NodePods, PODS).await.unwrap();
    let [affinities, _] = setup.lab.fixture.crd_names();
    let reads = [
        (
            &*affinities,
            "affinities by label",
            Operation::SelectiveConsistentList(setup.affinities.clone()),
        ),
        ("pods", "pods by node", Operation::SelectiveConsistentList(pods.clone())),
        ("pods", "streaming pods by node", Operation::StreamingList(pods)),
    ];
    // One read a second is less than the noise of an idle apiserver. So ten sets of replicas each get
    // one a second, and we count all that they cost, down to their health checks.
    const SETS: usize = 10;
    let writes = setup.other_writes_every(seconds(1)).await;
    for (resource, what, read) in &reads {
        let load = steady(300, SETS as f64, 1, 20);
        let direct = setup.run(&setup.direct, load, read, &writes).await;
        let (_proxies, side) = setup.replicas_of(&[resource], SETS * REPLICAS, false).await;
        let ours = setup.run(&side, load, read, &writes).await;
        targets.at_least(&format!("{what}, 1/s: times less CPU"), gain(&direct, &ours), 0.5);
    }
    let (_proxies, side) = setup.replicas(false).await;
    for (_, what, read) in &reads {
        side.present_tokens(&setup.lab.fixture, 100).await.unwrap();
        for (rate, load, target) in [
            ("20/s", steady(100, 20.0, 1, 10), 0.5),
            ("200/s", steady(500, 200.0, 1, 4), 0.5),
            ("a herd", at_once(HERD, HERD), 5.0),
        ] {
            let direct = setup.run(&setup.direct, load, read, &writes).await;
            let ours = setup.run(&side, load, read, &writes).await;
            targets.at_least(
                &format!("{what}, {rate}: times less CPU"),
                gain(&direct, &ours),
                target,
            );
        }
    }
}

/// 1.30 has no witness, and reads every consistent list from etcd.
pub async fn old_apiserver(targets: &mut Targets) {
    let mut setup = Setup::start(Some("1.30.3"), 100).await;
    let pods = setup.lab.fixture.populate(ObjectKind::NodePods, PODS / 3).await.unwrap();
    let (_proxies, side) = setup.replicas(false).await;
    let writes = setup.other_writes().await;
    for (what, read) in [
        ("all affinities", Operation::IpamList(setup.affinities.clone())),
        ("affinities by label", Operation::SelectiveConsistentList(setup.affinities.clone())),
        ("pods by node", Operation::SelectiveConsistentList(pods)),
    ] {
        for (rate, load) in [
            ("1/s", steady(50, 1.0, 0, 15)),
            ("10/s", steady(100, 10.0, 0, 3)),
            ("a herd", at_once(30, 30)),
        ] {
            let direct = setup.run(&setup.direct, load, &read, &writes).await;
            let ours = setup.run(&side, load, &read, &writes).await;
            let what = format!("1.30, {what}, {rate}: CPU, to direct");
            targets.at_most(&what, 1.0 / gain(&direct, &ours), 1.2);
        }
    }
}
