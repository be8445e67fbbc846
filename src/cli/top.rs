//! `kube-levee top`: who is sending the most, on all replicas together.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use http::Uri;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::{
    cuts::{Cut, describe},
    table::{Column, KIND, clear_screen, harmless, harmless_json, size, table},
};
use crate::{
    admin,
    enroll::{PodPorts, PodState, REPLICA_SELECTOR, port_of, within},
    traffic::TrafficRates,
    upstream::{
        client::{self, OrCannot},
        kubeconfig::Choice,
    },
};

const LOCAL_ADMIN: &str = "http://127.0.0.1:7444";
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_NODES: usize = 5;
const RATES: [Column<'_>; 4] =
    [("HITS/S", "hits"), ("FORWARDED/S", "forwarded"), ("SHED/S", "shed"), ("BYTES/S", "bytes")];

#[derive(Debug, clap::Args)]
#[command(
    after_help = "With no flags, it reads the proxy on this machine if there is one. Otherwise it finds \
                        the chart's replicas through your kubeconfig, and forwards their ports."
)]
pub struct Args {
    /// A replica's admin port, which answers this only on its own machine
    #[arg(long, value_name = "URL", value_delimiter = ',', conflicts_with_all = ["kubeconfig", "context", "namespace"])]
    admin: Vec<Uri>,

    #[command(flatten)]
    cluster: Choice,

    /// Where the replicas run [default: any namespace]
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,

    /// Print the last minute and exit, rather than follow the last ten seconds
    #[arg(long)]
    once: bool,

    /// Print every row of the last minute as JSON, and exit
    #[arg(long)]
    json: bool,

    /// How many rows the table has
    #[arg(long, value_name = "N", default_value_t = 20)]
    rows: usize,
}

/// One replica's `/top`.
#[derive(Deserialize)]
struct Top {
    #[serde(flatten)]
    rates: TrafficRates,
    #[serde(default)]
    cuts: Vec<Cut>,
}

enum Replicas {
    Urls(Vec<Uri>),
    Pods { pods: Box<Api<Pod>>, ports: PodPorts },
}

pub async fn run(args: Args) -> Result<()> {
    let source = Replicas::find(&args).await?;
    let once = args.once || args.json;
    let path = if once { "/top" } else { "/top?window=10s" };
    loop {
        let mut reports = Vec::new();
        let mut cuts = Vec::new();
        let mut problems = Vec::new();
        // In an incident the apiserver may fail now and then, which must not end the view.
        let answers = source.fetch_all(path).await.unwrap_or_else(|error| vec![Err(error)]);
        for answer in answers {
            match answer.and_then(|text| parse_top(&text)) {
                Ok(top) => {
                    reports.push(top.rates);
                    cuts.extend(top.cuts);
                }
                Err(error) => problems.push(harmless(&format!("{error:#}"))),
            }
        }
        ensure!(!once || !reports.is_empty(), "no replica answered: {}", problems.join("; "));
        let replicas = reports.len();
        let sum = TrafficRates::sum(reports);
        if args.json {
            let mut all = json!(sum);
            all["replicas"] = replicas.into();
            all["cuts"] = json!(cuts);
            all["problems"] = problems.into();
            return Ok(writeln!(io::stdout(), "{}", harmless_json(&all))?);
        }
        let clear = if once { "" } else { clear_screen() };
        writeln!(io::stdout(), "{clear}{}", render(sum, replicas, &cuts, &problems, args.rows)?)?;
        if once {
            return Ok(());
        }
        sleep(REFRESH_INTERVAL).await;
    }
}

fn parse_top(text: &str) -> Result<Top> {
    serde_json::from_str(text).context("that is not kube-levee's admin port")
}

fn render(
    mut sum: TrafficRates,
    replicas: usize,
    cuts: &[Cut],
    problems: &[String],
    rows: usize,
) -> Result<String> {
    let requests = sum.rows.iter().fold(0.0, |total, row| total + row.rates.requests());
    let bytes = sum.rows.iter().fold(0.0, |total, row| total + row.rates.bytes);
    let mut out = format!(
        "{requests:.1} requests and {} a second, in the last {:.0} s, on {replicas} replica{}\n",
        size(bytes),
        sum.seconds,
        if replicas == 1 { "" } else { "s" }
    );
    for problem in problems {
        writeln!(out, "Left out: {problem}")?;
    }
    out += &describe(cuts);
    sum.nodes.truncate(MAX_NODES);
    let shown = json!(sum.first(rows));
    out += &table(&shown["rows"], &[KIND, RATES].concat());
    let node_columns = [&[("NODE", "node")], &RATES[..]].concat();
    out += &table(&shown["nodes"], &node_columns);
    Ok(out)
}

impl Replicas {
    async fn find(Args { admin, cluster, namespace, .. }: &Args) -> Result<Self> {
        let local = Uri::from_static(LOCAL_ADMIN);
        if !admin.is_empty() {
            return Ok(Self::Urls(admin.clone()));
        }
        let names_a_cluster =
            cluster.kubeconfig.is_some() || cluster.context.is_some() || namespace.is_some();
        if !names_a_cluster && admin::fetch(&local, "/livez").await.is_ok() {
            return Ok(Self::Urls(vec![local]));
        }
        cluster.load().context("give --admin, or a kubeconfig with which to find the replicas")?;
        let client = client::of_kubeconfig(cluster).await?;
        let pods = Box::new(within(&client, namespace.as_deref()));
        Ok(Self::Pods { pods, ports: PodPorts::Forwarded(client) })
    }

    async fn fetch_all(&self, path: &str) -> Result<Vec<Result<String>>> {
        match self {
            Self::Urls(urls) => Ok(join_all(urls.iter().map(|url| admin::fetch(url, path))).await),
            Self::Pods { pods, ports } => {
                let running = ListParams::default()
                    .labels(REPLICA_SELECTOR)
                    .fields("status.phase=Running")
                    .match_any();
                let pods = pods.list(&running).await.or_cannot("list the replicas")?.items;
                ensure!(
                    !pods.is_empty(),
                    "no running pod has the label {REPLICA_SELECTOR}; give --admin"
                );
                Ok(join_all(pods.iter().map(|pod| fetch_from_pod(ports, pod, path))).await)
            }
        }
    }
}

async fn fetch_from_pod(ports: &PodPorts, pod: &Pod, path: &str) -> Result<String> {
    let state = PodState::of(pod);
    let fetch = async {
        let port = port_of(pod, "admin").context("it has no port named `admin`")?;
        ports.fetch(&state, port, path).await
    };
    fetch.await.with_context(|| format!("pod {state}"))
}
