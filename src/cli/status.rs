//! `kube-levee status`: a running proxy's `/status`, for the terminal.

use std::{
    fmt::Write as _,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use http::Uri;
use serde_json::Value;
use tokio::time::sleep;

use crate::{admin, bench::report::align};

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
        let clear = if args.watch && !args.json && io::stdout().is_terminal() {
            "\x1b[H\x1b[2J"
        } else {
            ""
        };
        writeln!(io::stdout(), "{clear}{}", if args.json { text } else { render(&status)? })?;
        if !args.watch {
            return Ok(());
        }
        sleep(Duration::from_secs(2)).await;
    }
}

fn render(status: &Value) -> Result<String> {
    let [version, state, connections] =
        ["version", "state", "connections"].map(|key| cell(key, &status[key]));
    let mut out = format!(
        "kube-levee {version}: {state}, {connections} connections, {}\n",
        cell("Bytes", &status["residentBytes"])
    );
    let requests = status["requests"].as_array().map(Vec::as_slice).unwrap_or_default();
    let count = |key, value: &str| {
        requests
            .iter()
            .filter(|row| row[key] == value)
            .filter_map(|row| row["count"].as_u64())
            .sum::<u64>()
    };
    let [hit, forwarded, shed, refused] =
        ["hit", "forwarded", "shed", "refused"].map(|outcome| count("outcome", outcome));
    let share = |part: u64| 100 * part / (hit + forwarded + shed + refused).max(1);
    writeln!(
        out,
        "{hit} absorbed ({}%), {forwarded} forwarded, {shed} shed, {refused} refused",
        share(hit)
    )?;
    if let Some(absorbable) = status["observed"]["absorbable"].as_u64() {
        writeln!(
            out,
            "Observing: the cache would have absorbed {absorbable} ({}%).",
            share(absorbable)
        )?;
    }
    for (rows, columns) in [
        (&status["observed"]["reads"], "user verb resource requests absorbable"),
        (
            &status["mirrors"],
            "resource encoding state objects storeBytes watchers stalenessSeconds verification problem",
        ),
        (&status["requests"], "outcome reason count"),
        (&status["clients"], "name requests forwarded shed watches"),
        (&status["upstreams"], "name state inFlight problem"),
    ] {
        let Some(rows) = rows.as_array().filter(|rows| !rows.is_empty()) else { continue };
        let line = |of: &dyn Fn(&str) -> String| {
            Vec::from_iter(columns.split(' ').map(of)).join("\t") + "\n"
        };
        let mut table =
            line(&|key| key.replace("storeBytes", "size").replace("Seconds", "").to_uppercase());
        table.extend(rows.iter().map(|row| line(&|key| cell(key, &row[key]))));
        write!(out, "\n{}", align(&table))?;
    }
    Ok(out)
}

/// Callers choose some of this text, so none of it may drive the terminal.
fn cell(key: &str, value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::String(text), _) => {
            text.escape_debug().to_string().replace(r#"\""#, "\"").replace(r"\'", "'")
        }
        (_, Some(bytes)) if key.ends_with("Bytes") => {
            format!("{:.1} MiB", bytes / f64::from(1 << 20))
        }
        (_, Some(seconds)) if key.ends_with("Seconds") => format!("{seconds:.1} s"),
        (Value::Null, _) => String::new(),
        (other, _) => other.to_string(),
    }
}
