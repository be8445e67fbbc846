//! `kube-levee status`: a running proxy's `/status`, for the terminal.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use http::Uri;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::sleep;

use super::{
    cuts,
    table::{Column, cell, clear_screen, harmless_json, saving, table},
};
use crate::admin;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The proxy's admin port, which answers this only on its own machine
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:7444")]
    admin: Uri,

    /// Print JSON rather than tables
    #[arg(long)]
    json: bool,

    /// Print it again every two seconds
    #[arg(long, short)]
    watch: bool,
}

pub async fn run(args: Args) -> Result<()> {
    loop {
        let text = admin::fetch(&args.admin, "/status")
            .await
            .context("is the proxy running, and is --admin right?")?;
        let status: Value = serde_json::from_str(&text)
            .context("that is not kube-levee's admin port; fix --admin")?;
        if args.json {
            writeln!(io::stdout(), "{}", harmless_json(&status))?;
        } else {
            let clear = if args.watch { clear_screen() } else { "" };
            writeln!(io::stdout(), "{clear}{}", render(&status)?)?;
        }
        if !args.watch {
            return Ok(());
        }
        sleep(Duration::from_secs(2)).await;
    }
}

fn render(status: &Value) -> Result<String> {
    let version = cell("version", &status["version"]);
    let state = cell("state", &status["state"]);
    let connections = cell("connections", &status["connections"]);
    let memory = cell("residentBytes", &status["residentBytes"]);
    let mut out = format!("kube-levee {version}: {state}, {connections} connections, {memory}\n");
    let hit = requests_with(status, "hit");
    let forwarded = requests_with(status, "forwarded");
    let shed = requests_with(status, "shed");
    let refused = requests_with(status, "refused");
    let share = |part: u64| 100 * part / (hit + forwarded + shed + refused).max(1);
    writeln!(
        out,
        "{hit} absorbed ({}%), {forwarded} forwarded, {shed} shed, {refused} refused",
        share(hit)
    )?;
    if let Some(absorbable) = status["observed"]["absorbable"].as_u64() {
        writeln!(
            out,
            "Observing: the cache would have absorbed {absorbable} ({}%), and would {} the apiserver's work on these requests and the writes that they watch.",
            share(absorbable),
            saving(status["observed"]["savedWorkPercent"].as_f64().unwrap_or_default())
        )?;
    }
    if status["switchedOff"] == true {
        writeln!(out, "Switched off: every request is forwarded. `kube-levee on` undoes that.")?;
    }
    out += &cuts::describe(&Vec::deserialize(&status["cuts"]).unwrap_or_default());
    let config = &status["config"];
    if config["problem"].is_string() {
        writeln!(out, "The config file is not in force: {}", cell("", &config["problem"]))?;
    }
    if config["needsRestart"][0].is_string() {
        writeln!(out, "These keys have changed, and need a restart: {}", config["needsRestart"])?;
    }
    for (rows, keys) in [
        (
            &status["observed"]["reads"],
            "user verb resource requests absorbable workSeconds savedWorkSeconds",
        ),
        (
            &status["mirrors"],
            "resource encoding state objects storeBytes watchers stalenessSeconds verification problem",
        ),
        (&status["requests"], "outcome reason count"),
        (&status["rules"], "name effect dryRun matched changed"),
        (&status["clients"], "name requests forwarded shed watches"),
        (&status["upstreams"], "name state inFlight problem"),
    ] {
        let headings = Vec::from_iter(keys.split(' ').map(heading));
        let columns: Vec<Column<'_>> =
            headings.iter().map(String::as_str).zip(keys.split(' ')).collect();
        out += &table(rows, &columns);
    }
    Ok(out)
}

fn requests_with(status: &Value, outcome: &str) -> u64 {
    let rows = status["requests"].as_array().into_iter().flatten();
    rows.filter(|row| row["outcome"] == outcome).filter_map(|row| row["count"].as_u64()).sum()
}

/// The heading of a key's column. It leaves out the unit, which each cell has.
fn heading(key: &str) -> String {
    key.replace("storeBytes", "size")
        .replace("savedWork", "saved")
        .replace("Seconds", "")
        .to_uppercase()
}
