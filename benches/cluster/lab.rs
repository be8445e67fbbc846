//! A control plane, a proxy and the load generator, and the bookkeeping of targets.

use std::sync::Arc;

use futures_util::future::join_all;
use kube_levee::bench::{Fixture, Sample, Side, UsageMeter, report};

use crate::harness::{ControlPlane, Options, Proxy, fixtures::rule, sum_metric};

pub struct Lab {
    pub plane: Arc<ControlPlane>,
    pub fixture: Fixture,
    pub direct: Side,
}

impl Lab {
    pub async fn start(agents: usize) -> Self {
        Self::start_with(Options::default(), agents).await
    }

    pub async fn start_with(options: Options, agents: usize) -> Self {
        let plane = ControlPlane::start(options).await;
        let mut fixture =
            Fixture::plan(Some(plane.admin().kubeconfig(&plane.folder, "admin").into()), None)
                .await
                .unwrap();
        fixture.create().await.unwrap();
        // Real agents may read throughout the cluster.
        plane.grant(&fixture.user(), None, &[rule("*", "*", &["list", "watch"])]).await;
        fixture.issue_tokens(agents).await.unwrap();
        Self {
            direct: Side::direct(&fixture, UsageMeter::Process(plane.apiserver_id())),
            plane,
            fixture,
        }
    }

    /// A new proxy, with default settings but for `flags`.
    pub async fn proxy(&self, flags: &str) -> (Proxy, Side) {
        let proxy = self.plane.proxy(flags).await;
        let side = self.side("kube-levee", proxy.address, proxy.process.id());
        (proxy, side)
    }

    pub fn side(&self, name: &str, address: std::net::SocketAddr, process: u32) -> Side {
        let url = format!("https://{address}").parse().unwrap();
        self.direct.through(name, url, &self.plane.ca.pem(), UsageMeter::Process(process)).unwrap()
    }
}

pub fn runs() -> usize {
    std::env::var("LEVEE_BENCH_RUNS")
        .map_or(3, |runs| runs.parse().expect("LEVEE_BENCH_RUNS is a number"))
}

/// The median of several runs, which it also shows.
pub async fn median(mut run: impl AsyncFnMut() -> anyhow::Result<Sample>) -> Sample {
    let [sample] = medians([()], async |()| run().await).await;
    sample
}

/// The same for each of `cases`. They take turns, because a shared machine's speed drifts.
pub async fn medians<T: Copy, const N: usize>(
    cases: [T; N],
    mut run: impl AsyncFnMut(T) -> anyhow::Result<Sample>,
) -> [Sample; N] {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..runs() {
        for (case, samples) in cases.into_iter().zip(&mut samples) {
            samples.push(run(case).await.unwrap());
        }
    }
    let medians = samples.map(|samples| Sample::median(samples).unwrap());
    show(&medians);
    medians
}

/// Prints a table. A wrong answer ends the benchmark.
pub fn show(samples: &[Sample]) {
    println!("{}", report::table(samples));
    for sample in samples {
        assert_eq!(sample.wrong, 0, "wrong answers");
        assert!(sample.side != "kube-levee" || sample.failed == 0, "failures through the proxy");
    }
}

/// The median of a figure that each run gave.
pub fn middle(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub fn cpu_each(sample: &Sample) -> f64 {
    sample.cpu_per_operation().unwrap()
}

pub fn apiserver_cpu(sample: &Sample) -> f64 {
    sample.apiserver.unwrap().cpu_seconds
}

/// The requests of the replicas and the agents, and nobody else's.
pub async fn requests_of_accounts(plane: &ControlPlane) -> f64 {
    let metrics = plane.admin().get("/metrics").await.text();
    let of_schema = |schema: &str| {
        let label = format!("flow_schema=\"{schema}\"");
        sum_metric(&metrics, "apiserver_flowcontrol_dispatched_requests_total", &[&label])
    };
    of_schema("service-accounts") + of_schema("probes")
}

/// One metric, over all replicas.
pub async fn sum(replicas: &[Proxy], metric: &str) -> f64 {
    join_all(replicas.iter().map(|replica| replica.metric(metric, &[]))).await.iter().sum()
}

#[derive(Default)]
pub struct Targets(String);

impl Targets {
    pub fn at_most(&mut self, what: &str, measured: f64, target: f64) {
        let show = |value: f64| {
            if value > 0.0 && value < 0.5 {
                format!("{value:.3} (1/{:.1})", 1.0 / value)
            } else {
                format!("{value:.2}")
            }
        };
        let row = format!(
            "{what}\t{}\tat most {}\t{}\n",
            show(measured),
            show(target),
            if measured <= target { "met" } else { "MISSED" }
        );
        print!("{row}");
        self.0 += &row;
    }

    /// How many times cheaper ours is. It is shown the way it is said, not as a fraction.
    pub fn at_least(&mut self, what: &str, measured: f64, target: f64) {
        let verdict = if measured >= target { "met" } else { "MISSED" };
        let row = format!("{what}\t{measured:.1}\tat least {target}\t{verdict}\n");
        print!("{row}");
        self.0 += &row;
    }

    /// A figure that has no target.
    pub fn note(&mut self, what: &str, measured: f64) {
        let row = format!("{what}\t{measured:.2}\t-\t\n");
        print!("{row}");
        self.0 += &row;
    }

    pub fn print(&self, parts: &[&str]) {
        match self.0.is_empty() {
            true => println!("The parts of the cluster benchmark are: {}", parts.join(", ")),
            false => {
                println!("\n{}", report::align(&format!("WHAT\tMEASURED\tTARGET\t\n{}", self.0)))
            }
        }
    }
}
