//! `kube-levee bench`: the load generator, against any cluster.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use http::Uri;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    flags::{parse_period, parse_server},
    kubeconfig::ProxyTrust,
    serve::raise_open_file_limit,
};
use crate::{
    bench::{
        Fixture, ObjectKind, Sample, Side, UsageMeter,
        fan_out::FanOut,
        list_storm::ListStorm,
        other_writes::OtherWrites,
        report,
        requests::{Operation, Paced},
    },
    upstream::kubeconfig::Choice,
};

/// With this many objects, updates that are in flight at once seldom touch the same object.
const WATCHED_OBJECTS: u32 = 200;
const LISTED_OBJECTS: u32 = 2133;

/// Each run's CRDs are in a new group, so the role that this suggests allows every group.
const NOT_CACHED: &str = r#"warning: the proxy forwards the benchmark's reads, so these figures do not show its cache. `kube-levee status`
says why. Usually its account may not watch them. To allow that until you delete both objects again:
  echo '{"apiVersion":"rbac.authorization.k8s.io/v1","kind":"ClusterRole","metadata":{"name":"kube-levee-bench"},"rules":[{"apiGroups":["*"],"resources":["affinities","pools","pods"],"verbs":["get","list","watch"]}]}' | kubectl create -f -
  kubectl create clusterrolebinding kube-levee-bench --clusterrole=kube-levee-bench --serviceaccount=kube-system:kube-levee"#;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The kubeconfig must point at the apiserver, and may create CRDs and a namespace."
)]
pub struct Args {
    #[command(flatten)]
    cluster: Choice,

    /// The proxy's address; with several, each connection goes to one at random
    #[arg(long, value_name = "URL", value_delimiter = ',', value_parser = parse_server)]
    #[arg(default_value = "https://127.0.0.1:7443")]
    server: Vec<Uri>,

    #[command(flatten)]
    trust: ProxyTrust,

    /// The admin port of each --server, for its CPU and memory if it runs on another machine
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    admin: Vec<Uri>,

    /// What agents do
    #[arg(long, value_delimiter = ',', default_value = "fan-out")]
    workload: Vec<Workload>,

    /// Whose requests `pod-starts` makes; several versions are run in turn
    #[arg(long, value_name = "VERSION", value_delimiter = ',', default_value = "3.22")]
    calico: Vec<Calico>,

    /// How many agents; several numbers make a curve
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "50,200")]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000))]
    agents: Vec<u32>,

    /// What is watched and listed
    #[arg(long, default_value = "custom")]
    kind: ObjectKind,

    /// How many objects are listed or watched [default: 2133 and 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..1_000_000))]
    objects: Option<u32>,

    /// Updates, pod starts or requests a second [default: 20, 2 and 200; 300 for pollers]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    rate: Option<u32>,

    /// How long each run lasts
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_period)]
    duration: Duration,

    /// List without compression
    #[arg(long)]
    no_gzip: bool,

    /// Repeat each run, and report the median
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=99))]
    runs: u32,

    /// Print JSON rather than a table
    #[arg(long)]
    json: bool,

    /// Also write an HTML page with plots
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Do not ask before changing the cluster
    #[arg(long, short)]
    yes: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Workload {
    /// Agents watch while objects change
    FanOut,
    /// Every agent lists at once
    ListStorm,
    /// Calico's requests for each new pod
    PodStarts,
    /// GETs that no cache can answer
    Forwarded,
    /// Every agent polls one Lease
    Pollers,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Calico {
    /// Lists every block affinity, as all versions before 3.31 do
    #[value(name = "3.22", alias = "v3.22")]
    V3_22,
    /// Lists its own node's, by a label selector
    #[value(name = "3.31", alias = "v3.31")]
    V3_31,
}

pub async fn run(args: Args) -> Result<()> {
    raise_open_file_limit();
    ensure!(
        args.objects.is_none() || args.workload.iter().any(|workload| args.uses_objects(*workload)),
        "--objects does not apply: `forwarded` and `pollers` get one object, and `fan-out` of node-pods has one for each agent"
    );
    let mut fixture =
        Fixture::plan(args.cluster.kubeconfig.clone(), args.cluster.context.clone()).await?;
    let direct = Side::direct(&fixture, UsageMeter::of_apiserver(&fixture));
    let authorities = args.trust.authorities(Some(&args.cluster.load()?.config))?;
    ensure!(
        args.admin.is_empty() || args.admin.len() == args.server.len(),
        "give one --admin for each --server, in the same order, or none"
    );
    let mut replicas = args.server.iter().enumerate().map(|(at, server)| {
        (server.clone(), UsageMeter::of_proxy(server, args.admin.get(at).cloned()))
    });
    let (first, meter) = replicas.next().context("give a --server")?;
    let proxied = direct.through("kube-levee", first, &authorities, meter)?;
    let proxied = replicas.fold(proxied, |side, (server, meter)| side.and(server, meter));
    proxied
        .reach()
        .await
        .context("cannot reach the proxy; start it, or fix --server and --certificate-authority")?;
    confirm(&fixture, args.yes)?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut samples = Vec::new();
    let measured = tokio::select! {
        measured = args.measure(&mut fixture, [direct, proxied], &mut samples) => measured,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("interrupted")),
    };
    eprintln!("Cleaning up.");
    let removed = fixture.remove().await;

    // What was measured before a failure is still worth having.
    let text = if args.json {
        serde_json::to_string_pretty(&samples)? + "\n"
    } else {
        report::table(&samples)
    };
    io::stdout().write_all(text.as_bytes())?;
    if let Some(path) = &args.report {
        std::fs::write(path, report::html(&samples)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    removed?;
    measured?;
    ensure!(samples.iter().all(|sample| sample.wrong == 0), "some answers were wrong");
    Ok(())
}

fn confirm(fixture: &Fixture, yes: bool) -> Result<()> {
    let server = fixture.server();
    let crds = fixture.crd_names().join(" and ");
    let namespace = &fixture.namespace;
    eprintln!("This loads the apiserver at {server} heavily.");
    eprintln!(
        "It creates the namespace {namespace} and the CRDs {crds}, and deletes them afterwards."
    );
    if yes {
        return Ok(());
    }
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on; pass --yes to go ahead");
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim(), "y" | "Y" | "yes"), "nothing was changed");
    Ok(())
}

impl Args {
    fn uses_objects(&self, workload: Workload) -> bool {
        match workload {
            Workload::FanOut => self.kind != ObjectKind::NodePods,
            Workload::ListStorm | Workload::PodStarts => true,
            Workload::Forwarded | Workload::Pollers => false,
        }
    }

    async fn warn_unless_cached(&self, fixture: &mut Fixture, proxied: &Side) -> Result<()> {
        fixture.issue_tokens(1).await?;
        for workload in &self.workload {
            let kind = match workload {
                Workload::FanOut | Workload::ListStorm => self.kind,
                Workload::PodStarts => ObjectKind::Custom,
                Workload::Forwarded | Workload::Pollers => continue,
            };
            let objects = fixture.populate(kind, 0).await?;
            if !proxied.caches(fixture, &objects).await? {
                eprintln!("{NOT_CACHED}");
                break;
            }
        }
        Ok(())
    }

    async fn measure(
        &self,
        fixture: &mut Fixture,
        sides: [Side; 2],
        samples: &mut Vec<Sample>,
    ) -> Result<()> {
        fixture.create().await?;
        let [_, proxied] = &sides;
        self.warn_unless_cached(fixture, proxied).await?;
        for (workload, calico) in self.cases() {
            for agents in self.agents.iter().map(|agents| *agents as usize) {
                fixture.issue_tokens(agents).await?;
                for side in &sides {
                    let mut runs = Vec::new();
                    for _ in 0..self.runs {
                        let run = self.run_once(workload, calico, agents, fixture, side).await;
                        runs.push(run.context(side.name.clone())?);
                    }
                    samples.extend(Sample::median(runs));
                }
            }
        }
        Ok(())
    }

    /// Pod starts run once for each version of Calico. The other workloads ignore it, and run once.
    fn cases(&self) -> Vec<(Workload, Calico)> {
        let mut cases = Vec::new();
        for &workload in &self.workload {
            let count = if matches!(workload, Workload::PodStarts) { self.calico.len() } else { 1 };
            cases.extend(self.calico.iter().take(count).map(|calico| (workload, *calico)));
        }
        cases
    }

    async fn run_once(
        &self,
        workload: Workload,
        calico: Calico,
        agents: usize,
        fixture: &mut Fixture,
        side: &Side,
    ) -> Result<Sample> {
        let duration = self.duration;
        let objects = |default| self.objects.unwrap_or(default) as usize;
        let rate = |default| f64::from(self.rate.unwrap_or(default));
        match workload {
            Workload::FanOut => {
                let has_one_each = self.kind == ObjectKind::NodePods;
                let count = if has_one_each { agents } else { objects(WATCHED_OBJECTS) };
                let objects = fixture.populate(self.kind, count).await?;
                FanOut { agents, rate: rate(20), duration, idle_watches: 0 }
                    .run(fixture, side, &objects)
                    .await
            }
            Workload::ListStorm => {
                let objects = fixture.populate(self.kind, objects(LISTED_OBJECTS)).await?;
                ListStorm { agents, gzip: !self.no_gzip, ..ListStorm::default() }
                    .run(fixture, side, &objects)
                    .await
            }
            Workload::PodStarts => {
                let objects = fixture.populate(ObjectKind::Custom, objects(LISTED_OBJECTS)).await?;
                let operation = match calico {
                    Calico::V3_22 => Operation::PodStart(objects),
                    Calico::V3_31 => Operation::SelectivePodStart(objects),
                };
                let writes =
                    OtherWrites::start(fixture, side, OtherWrites::USUAL_INTERVAL, duration / 2)
                        .await?;
                let load = Paced { agents, rate: rate(2), duration };
                let sample = load.run_after(duration / 2, fixture, side, operation).await?;
                Ok(writes.subtract_from(sample))
            }
            Workload::Pollers => {
                let load = Paced { agents, rate: rate(300), duration };
                // An agent's first poll goes to the apiserver, which shows that it may have the Lease.
                let one_poll_each = Duration::from_secs_f64(agents as f64 / load.rate);
                load.run_after(one_poll_each, fixture, side, Operation::Poll).await
            }
            Workload::Forwarded => {
                Paced { agents, rate: rate(200), duration }
                    .run(fixture, side, Operation::Forwarded)
                    .await
            }
        }
    }
}
