//! `kube-levee top`: who is sending the most, on all replicas together.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::{
    cuts::{Cut, describe},
    replicas::{HOW_THEY_ARE_FOUND, ReplicaFlags, Replicas},
    table::{Column, KIND, clear_screen, harmless, harmless_json, size, table},
};
use crate::traffic::TrafficRates;

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_NODES: usize = 5;
const RATES: [Column<'_>; 4] =
    [("HITS/S", "hits"), ("FORWARDED/S", "forwarded"), ("SHED/S", "shed"), ("BYTES/S", "bytes")];

#[derive(Debug, clap::Args)]
#[command(after_help = HOW_THEY_ARE_FOUND)]
pub struct Args {
    #[command(flatten)]
    replicas: ReplicaFlags,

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

pub async fn run(args: Args) -> Result<()> {
    let source = Replicas::find(&args.replicas).await?;
    let once = args.once || args.json;
    let path = if once { "/top" } else { "/top?window=10s" };
    loop {
        let mut reports = Vec::new();
        let mut cuts = Vec::new();
        let mut problems = Vec::new();
        // In an incident the apiserver may fail now and then, which must not end the view.
        let answers = match source.fetch_all(path).await {
            Ok(fetched) => Vec::from_iter(fetched.into_iter().map(|replica| replica.text)),
            Err(error) => vec![Err(error)],
        };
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
