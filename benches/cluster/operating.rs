//! What an operator's tools cost, and how well they predict.

use std::{fs, io::Write, process::Stdio, time::Duration};

use futures_util::FutureExt;
use kube_levee::bench::{
    ObjectKind, Population, Side, UsageMeter, counting,
    fan_out::FanOut,
    list_storm::ListStorm,
    requests::{Operation, Paced},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    harness::{
        Options, Proxy, Scratch,
        process::output_of,
        programs::{ROOT, tool},
        proxy::command,
    },
    lab::{Lab, Targets, apiserver_cpu, cpu_each, middle, runs, show},
    lists::AFFINITIES,
};

const AGENTS: usize = 300;
const GIGABYTE: usize = 1_000_000_000;
const DURATION: Duration = Duration::from_secs(12);
/// New replicas forward their first lists, and a few requests are lost in the noise of an idle apiserver.
const DURATION_OF_A_TRICKLE: Duration = Duration::from_secs(30);
const FAN_OUT: FanOut = FanOut { agents: AGENTS, rate: 20.0, duration: DURATION, idle_watches: 0 };

/// The cheapest cached read that there is: one small object, on a connection that stays open.
pub async fn rules_and_counting(targets: &mut Targets) {
    let mut lab = Lab::start(50).await;
    let read =
        Operation::SelectiveList(lab.fixture.populate(ObjectKind::Custom, 50).await.unwrap());
    let others = (1..2500).map(|n| json!({ "name": format!("r{n}"), "match": { "user-agents": format!("*agent/v{n}.*") }, "reject": true }));
    let own = json!({ "name": "own", "match": { "users": lab.fixture.user() }, "limit": { "qps": 1e6, "concurrency": 1000 } });
    let config = json!({ "rules": Vec::from_iter(others.chain([own])) });
    let (_plain, plain) = lab.proxy("").await;
    let (proxy, ruled) = lab
        .proxy(&format!("--config {}", lab.plane.folder.write("rules.json", config.to_string())))
        .await;
    let load = Paced { agents: 50, rate: 5000.0, duration: Duration::from_secs(5) };
    let (mut by_rules, mut by_counting) = (Vec::new(), Vec::new());
    for _ in 0..runs() {
        let samples = load.compare(&lab.fixture, &[&plain, &ruled], read.clone()).await.unwrap();
        show(&samples);
        assert!(samples.iter().all(|sample| sample.hits == sample.operations));
        let counting = counting::time_each().unwrap().as_secs_f64();
        by_rules.push(cpu_each(&samples[1]) / cpu_each(&samples[0]));
        by_counting.push(100.0 * counting / (cpu_each(&samples[0]) - counting));
    }
    assert!(proxy.metric("levee_rule_matches_total", &["own"]).await > load.rate);
    targets.at_most("a cached read with 2,500 rules: CPU, to none", middle(by_rules), 1.25);
    targets.at_most("counting for `top`: % added to a cached read", middle(by_counting), 5.0);
}

enum Workload {
    FanOut(Population),
    ListStorm(Population),
    Paced(f64, Operation),
}

/// Each workload runs directly, which gives the audit log; through observers; and through the cache.
/// `LEVEE_BENCH_ONLY` chooses among them, by parts of their names.
pub async fn predictions(targets: &mut Targets) {
    let home = Scratch::new();
    let policy = json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{ "level": "Metadata" }] });
    let (policy, log) = (home.write("policy.json", policy.to_string()), home.path("audit.log"));
    let flags = vec![
        format!("--audit-policy-file={policy}"),
        format!("--audit-log-path={log}"),
        // The log must not rotate, and 0 would mean 100 MB.
        "--audit-log-maxsize=10000".into(),
    ];
    let mut lab = Lab::start_with(Options { flags, ..Options::default() }, AGENTS).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, AFFINITIES).await.unwrap();
    let pods = lab.fixture.populate(ObjectKind::Pods, 200).await.unwrap();
    let [apiserver, etcd] =
        [lab.plane.apiserver_id(), lab.plane.etcd_id()].map(UsageMeter::Process);
    lab.direct = Side::direct(&lab.fixture, apiserver.and(etcd));
    let kubeconfig = lab.plane.admin().kubeconfig(&home, "admin");
    let idle = cpu_of(&lab, 0.0, sleep(DURATION)).await / DURATION.as_secs_f64();

    for (what, workload) in [
        ("fan-out", Workload::FanOut(pods)),
        ("list storm", Workload::ListStorm(objects.clone())),
        ("5 whole lists/s", Workload::Paced(5.0, Operation::IpamList(objects.clone()))),
        ("pod starts, Calico 3.22", Workload::Paced(4.0, Operation::PodStart(objects.clone()))),
        (
            "pod starts, Calico 3.31",
            Workload::Paced(12.0, Operation::SelectivePodStart(objects.clone())),
        ),
        ("0.3 whole lists/s", Workload::Paced(0.3, Operation::IpamList(objects.clone()))),
        ("GETs", Workload::Paced(200.0, Operation::Forwarded)),
        // No constant of the model was fitted to this one.
        ("polls of one Lease", Workload::Paced(300.0, Operation::Poll)),
    ] {
        if std::env::var("LEVEE_BENCH_ONLY")
            .is_ok_and(|only| !only.split(',').any(|part| what.contains(part)))
        {
            continue;
        }
        let mut live_figures = Vec::new();
        let (mut directs, mut savings, slice) = (Vec::new(), Vec::new(), home.path("slice.log"));
        for _ in 0..runs() {
            let start = fs::metadata(&log).unwrap().len() as usize;
            let direct = cpu_of(&lab, idle, workload.run(&lab, &lab.direct)).await;
            fs::write(&slice, &fs::read(&log).unwrap()[start..]).unwrap();
            let (serving, side) = replicas(&lab, "").await;
            let before = live_work(&serving).await;
            savings
                .push(100.0 * (1.0 - cpu_of(&lab, idle, workload.run(&lab, &side)).await / direct));
            directs.push(direct);
            let after = live_work(&serving).await;
            let [absorbed, forwarded, added, writes] =
                std::array::from_fn(|at| after[at] - before[at]);
            let writes = writes / serving.len() as f64;
            live_figures.push(100.0 * (absorbed - added) / (absorbed + forwarded + writes));
        }
        println!("{what}: the runs saved {savings:.0?}%");
        let (direct, saved) = (middle(directs), middle(savings));
        targets.note(&format!("{what}: % of the apiserver's CPU saved"), saved);
        let live = middle(live_figures);
        println!("live: {live:.0}%");
        targets.at_most(
            &format!("{what}: points by which the live figure is off"),
            (live - saved).abs(),
            15.0,
        );
        if matches!(workload, Workload::ListStorm(_)) {
            check_the_values(&lab, &home, &slice).await;
        }

        let mut predictions = Vec::new();
        for (by, flags) in
            [("estimate", &[][..]), ("estimate --kubeconfig", &["--kubeconfig", &kubeconfig])]
        {
            let mut estimate = command(&home);
            estimate.args(["estimate", "--json", &slice]).args(flags);
            predictions.push((
                by,
                vec![serde_json::from_str::<Value>(&output_of(estimate).await).unwrap()],
            ));
        }
        let ((observers, side), mut reports) =
            (replicas(&lab, "--observe --observe-replicas 3").await, Vec::new());
        workload.run(&lab, &side).await;
        for observer in observers {
            reports.push(observer.status().await["observed"].take());
        }
        for (by, reports) in predictions.into_iter().chain([("--observe", reports)]) {
            let sum =
                |key: &str| reports.iter().map(|report| report[key].as_f64().unwrap()).sum::<f64>();
            let predicted = 100.0 * sum("savedWorkSeconds") / sum("workSeconds");
            println!(
                "{by}: {predicted:.0}% of {:.1} s; direct took {direct:.1} s",
                sum("workSeconds")
            );
            targets.at_most(
                &format!("{what}: points by which {by} is off"),
                (predicted - saved).abs(),
                15.0,
            );
        }
    }
    targets.at_most(
        "estimate of 1 GB: peak MiB",
        peak_memory(&home, &fs::read_to_string(log).unwrap()),
        100.0,
    );
}

impl Workload {
    async fn run(&self, Lab { fixture, .. }: &Lab, side: &Side) {
        let sample = match self {
            Self::FanOut(objects) => FAN_OUT.run(fixture, side, objects).await,
            Self::ListStorm(objects) => {
                ListStorm { agents: 100, ..ListStorm::default() }.run(fixture, side, objects).await
            }
            Self::Paced(rate, operation) => {
                Paced {
                    agents: if matches!(operation, Operation::Forwarded) { 50 } else { AGENTS },
                    rate: *rate,
                    duration: if *rate < 5.0 { DURATION_OF_A_TRICKLE } else { DURATION },
                }
                .run(fixture, side, operation.clone())
                .await
            }
        };
        let sample = sample.unwrap();
        assert_eq!((sample.failed, sample.wrong), (0, 0));
    }
}

/// The replicas' counters of the work that they absorbed, forwarded and added, and of the writes that they saw.
async fn live_work(replicas: &[Proxy]) -> [f64; 4] {
    let mut sums = [0.0; 4];
    for replica in replicas {
        for (sum, kind) in sums.iter_mut().zip(["absorbed", "forwarded", "added", "writes"]) {
            *sum += replica.metric("levee_work_seconds_total", &[kind]).await;
        }
    }
    sums
}

/// The chart must take the values that `estimate` prints last, and enrol the agents' account by them.
async fn check_the_values(lab: &Lab, home: &Scratch, log: &str) {
    let mut estimate = command(home);
    estimate.args(["estimate", log]);
    let text = output_of(estimate).await;
    println!("{text}");
    let values = home.write("values.yaml", text.rsplit("\n\n").next().unwrap());
    let mut helm = tool("helm", "kubernetes-helm");
    helm.args(["template", &format!("{ROOT}/deploy/helm/kube-levee"), "--values", &values]);
    helm.args(["--namespace=kube-system", "--kube-version=1.34.3"]);
    assert!(output_of(helm).await.contains(&lab.fixture.user()));
}

/// Three, as the chart would set them up.
async fn replicas(lab: &Lab, flags: &str) -> (Vec<Proxy>, Side) {
    let flags = format!(
        "--warm pods,{} --shared-identity {} {flags}",
        lab.fixture.crd_names().join(","),
        lab.fixture.user()
    );
    let (first, mut side) = lab.proxy(&flags).await;
    let mut replicas = vec![first];
    for _ in 1..3 {
        let replica = lab.plane.proxy(&flags).await;
        side = side.and(replica.anonymous().url().parse().unwrap(), UsageMeter::None);
        replicas.push(replica);
    }
    (replicas, side.sticky())
}

/// Of the apiserver and etcd, from the agents' first connection on, less `idle` cores.
async fn cpu_of(lab: &Lab, idle: f64, work: impl Future<Output = ()>) -> f64 {
    lab.plane.admin().get("/debug/pprof/heap?gc=1").await.ok();
    let ((), sample) = lab.direct.measure(work.map(Ok)).await.unwrap();
    apiserver_cpu(&sample) - idle * sample.seconds
}

/// Each line of the log again and again, with new ids, tokens and User-Agents, so that every table fills.
fn peak_memory(home: &Scratch, log: &str) -> f64 {
    let mut estimate = command(home);
    let mut estimate = estimate.args(["estimate", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, mut written) = (estimate.stdin.take().unwrap(), 0);
    let copies = GIGABYTE.div_ceil(log.len());
    let lines = log.split_inclusive('\n').flat_map(|line| std::iter::repeat_n(line, copies));
    for (n, line) in lines.enumerate() {
        let line = [r#""auditID":""#, r#""userAgent":""#, "JTI="]
            .iter()
            .fold(line.to_owned(), |line, key| line.replace(key, &format!("{key}{n}-")));
        input.write_all(line.as_bytes()).unwrap();
        written += line.len();
        if written > GIGABYTE {
            break;
        }
    }
    let status = fs::read_to_string(format!("/proc/{}/status", estimate.id())).unwrap();
    drop(input);
    assert!(estimate.wait().unwrap().success());
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}
