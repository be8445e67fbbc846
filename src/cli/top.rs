//! `kube-levee top`: who is sending the most, on all replicas together.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use http::{Method, Uri};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::table::{Column, KIND, clear_screen, harmless, harmless_json, size, table};
use crate::{
    admin,
    traffic::Report,
    upstream::{cluster::Cluster, kubeconfig::Choice},
};

const LOCAL_ADMIN: &str = "http://127.0.0.1:7444";
const REPLICA_LABEL: &str = "app.kubernetes.io/name=kube-levee";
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

enum Source {
    Urls(Vec<Uri>),
    Pods { cluster: Box<Cluster>, tunnels: kube::Client, namespace: Option<String> },
}

pub async fn run(args: Args) -> Result<()> {
    let (source, once) = (Source::find(&args).await?, args.once || args.json);
    let path = if once { "/top" } else { "/top?window=10s" };
    loop {
        let (mut reports, mut problems) = (Vec::new(), Vec::new());
        // In an incident the apiserver may fail now and then, which must not end the view.
        for answer in source.fetch_all(path).await.unwrap_or_else(|error| vec![Err(error)]) {
            match answer.and_then(|text| {
                serde_json::from_str(&text).context("that is not kube-levee's admin port")
            }) {
                Ok(report) => reports.push(report),
                Err(error) => problems.push(harmless(&format!("{error:#}"))),
            }
        }
        ensure!(!once || !reports.is_empty(), "no replica answered: {}", problems.join("; "));
        let (replicas, sum) = (reports.len(), Report::sum(reports));
        if args.json {
            let mut all = json!(sum);
            (all["replicas"], all["problems"]) = (replicas.into(), problems.into());
            return Ok(writeln!(io::stdout(), "{}", harmless_json(&all))?);
        }
        let clear = if once { "" } else { clear_screen() };
        writeln!(io::stdout(), "{clear}{}", render(sum, replicas, &problems, args.rows)?)?;
        if once {
            return Ok(());
        }
        sleep(REFRESH_INTERVAL).await;
    }
}

fn render(mut sum: Report, replicas: usize, problems: &[String], rows: usize) -> Result<String> {
    let rates = sum.rows.iter().map(|row| row.rates);
    let (requests, bytes) = rates
        .fold((0.0, 0.0), |(requests, bytes), row| (requests + row.requests(), bytes + row.bytes));
    let mut out = format!(
        "{requests:.1} requests and {} a second, in the last {:.0} s, on {replicas} replica{}\n",
        size(bytes),
        sum.seconds,
        if replicas == 1 { "" } else { "s" }
    );
    problems.iter().try_for_each(|problem| writeln!(out, "Left out: {problem}"))?;
    sum.nodes.truncate(MAX_NODES);
    let shown = json!(sum.first(rows));
    out += &table(&shown["rows"], &[KIND, RATES].concat());
    Ok(out + &table(&shown["nodes"], &[&[("NODE", "node")], &RATES[..]].concat()))
}

impl Source {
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
        let config = cluster
            .load()
            .context("give --admin, or a kubeconfig with which to find the replicas")?
            .config;
        Ok(Self::Pods {
            cluster: Cluster::connect(cluster).await?.into(),
            tunnels: config.try_into()?,
            namespace: namespace.clone(),
        })
    }

    async fn fetch_all(&self, path: &str) -> Result<Vec<Result<String>>> {
        match self {
            Self::Urls(urls) => Ok(join_all(urls.iter().map(|url| admin::fetch(url, path))).await),
            Self::Pods { cluster, tunnels, namespace } => {
                let within = namespace
                    .as_ref()
                    .map(|name| format!("/namespaces/{name}"))
                    .unwrap_or_default();
                let query = format!(
                    "labelSelector={REPLICA_LABEL}&fieldSelector=status.phase=Running&resourceVersion=0"
                );
                let list = cluster
                    .call(Method::GET, &format!("/api/v1{within}/pods?{query}"), None)
                    .await?;
                let pods = list["items"].as_array().filter(|pods| !pods.is_empty());
                let pods = pods.with_context(|| {
                    format!("no running pod has the label {REPLICA_LABEL}; give --admin")
                })?;
                Ok(join_all(pods.iter().map(|pod| fetch_from_pod(tunnels, pod, path))).await)
            }
        }
    }
}

async fn fetch_from_pod(tunnels: &kube::Client, pod: &Value, path: &str) -> Result<String> {
    let [namespace, name] =
        ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap_or_default());
    let connect = async {
        let mut ports = pod["spec"]["containers"][0]["ports"].as_array().into_iter().flatten();
        let port = ports
            .find(|port| port["name"] == "admin")
            .and_then(|port| port["containerPort"].as_u64());
        let port = port.context("it has no port named `admin`")?.try_into()?;
        let pods = kube::Api::<Pod>::namespaced(tunnels.clone(), namespace);
        let mut tunnel = pods
            .portforward(name, &[port])
            .await
            .context("cannot forward its port; you need `pods/portforward`")?;
        tunnel.take_stream(port).context("the port was not forwarded")
    };
    admin::fetch_over(connect, "localhost", path)
        .await
        .with_context(|| format!("pod {namespace}/{name}"))
}
