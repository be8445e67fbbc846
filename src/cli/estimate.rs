//! `kube-levee estimate`: its flags, its files, and its output.

use std::{
    fmt::Write as _,
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use terminal_size::terminal_size;
use tokio::{runtime::Handle, task::block_in_place};

use super::table::{KIND, harmless, harmless_json, saving, table_within};
use crate::{
    api::{
        accept::{Encoding, Form},
        identity::SERVICE_ACCOUNT_PREFIX,
        list::Page,
        resource::{Pattern, Resource},
    },
    estimate::{self, AuditLogs, EstimateReport, EstimateSettings, Recommendation},
    mirror::Policy,
    rules::Glob,
    traffic::Size,
    upstream::{client, kubeconfig::Choice},
};

/// All logs are open at once, and each takes a file descriptor.
const MAX_LOGS: usize = 250;
const SAMPLED_OBJECTS: usize = 10;

/// A narrower terminal has no room for every column.
const WIDE: usize = 120;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Give the logs of all apiservers for the same time, ten minutes or more. It needs no cluster."
)]
pub struct Args {
    /// An audit log in JSON, plain or in gzip; `-` is standard input
    #[arg(value_name = "AUDIT_LOG", required = true)]
    logs: Vec<PathBuf>,

    /// Ask this cluster how large each resource is, with two small lists
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use [default: its current context]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// Who would use the proxy; `*` is any text [default: service accounts, but not the controller manager's]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    user: Vec<String>,

    /// How many replicas there would be
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    replicas: u32,

    /// As for `serve`
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    cache: Vec<Pattern>,

    /// As for `serve`
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    no_cache: Vec<Pattern>,

    /// How many rows the table has
    #[arg(long, value_name = "N", default_value_t = 20)]
    rows: usize,

    /// Print JSON, with every row
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let choice = Choice { kubeconfig: args.kubeconfig, context: args.context };
    let mut cluster = None;
    if choice.kubeconfig.is_some() || choice.context.is_some() {
        cluster = Some(client::of_kubeconfig(&choice).await?);
    }
    let settings = EstimateSettings {
        policy: Policy::new(&args.cache, &args.no_cache),
        replicas: args.replicas,
        users: args.user.into_iter().map(Glob).collect(),
    };
    let mut unmeasured = Vec::new();
    let size_of = |resource: &Resource| {
        let cluster = cluster.as_ref()?;
        match Handle::current().block_on(measure(cluster, resource)) {
            Ok(size) => Some(size),
            Err(error) => {
                unmeasured.push(format!("cannot measure {resource}: {error:#}"));
                None
            }
        }
    };
    let progress = ProgressBar::no_length();
    let report = block_in_place(|| estimate::run(open(&args.logs, &progress)?, settings, size_of));
    progress.finish_and_clear();
    let mut report = report?;
    report.warnings.extend(unmeasured);
    let width = terminal_size().map_or(usize::MAX, |(width, _)| width.0.into());
    let text = if args.json {
        harmless_json(&json!(report)) + "\n"
    } else {
        render(report, args.rows, width)?
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn open(paths: &[PathBuf], progress: &ProgressBar) -> Result<AuditLogs> {
    ensure!(
        paths.len() <= MAX_LOGS,
        "give at most {MAX_LOGS} logs; join each apiserver's own with `cat`, oldest first"
    );
    let mut logs = AuditLogs::default();
    let is_stdin = |path: &&PathBuf| path.as_os_str() == "-";
    ensure!(paths.iter().filter(is_stdin).count() <= 1, "give `-` only once");
    let template = match paths.iter().map(|path| file_size(path)).sum::<Option<u64>>() {
        Some(total) => {
            progress.set_length(total);
            "{wide_bar} {bytes}/{total_bytes}, {eta} left"
        }
        None => "{spinner} {bytes}",
    };
    progress.set_style(ProgressStyle::with_template(template)?);
    for path in paths {
        if is_stdin(&path) {
            logs.add("standard input".into(), progress.wrap_read(io::stdin()))?;
        } else {
            let file =
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            logs.add(path.display().to_string(), progress.wrap_read(file))?;
        }
    }
    Ok(logs)
}

/// A pipe has no size.
fn file_size(path: &Path) -> Option<u64> {
    let metadata = path.metadata().ok()?;
    metadata.is_file().then_some(metadata.len())
}

/// Measures a few objects in the encoding that agents ask for, and multiplies by the number of all.
async fn measure(cluster: &kube::Client, resource: &Resource) -> Result<Size> {
    let list = async |encoding, limit| {
        let path = format!("{}?limit={limit}", resource.path(None));
        let accept = Form::whole(resource, encoding).accept(false);
        let answer = client::get(cluster, &path, &accept).await?;
        ensure!(answer.status.is_success(), "{}", answer.describe());
        Ok(answer)
    };
    let encoding = if resource.is_builtin() { Encoding::Protobuf } else { Encoding::Json };
    let sample = list(encoding, SAMPLED_OBJECTS).await?;
    let first = list(Encoding::Json, 1).await?.json();
    let items = Page::parse(encoding, &sample.body)?.items;
    let objects = match first["metadata"]["remainingItemCount"].as_u64() {
        Some(after_the_first) => after_the_first.saturating_add(1),
        None => items.len() as u64,
    };
    let each = items.iter().map(|item| item.len()).sum::<usize>() / items.len().max(1);
    Ok(Size { objects, bytes: objects.saturating_mul(each as u64) })
}

fn render(mut report: EstimateReport, rows: usize, width: usize) -> Result<String> {
    let total = report.total;
    let seconds = report.seconds;
    let mut out = format!(
        "The log has {} requests in {seconds:.0} s. They took {} {:.2} cores of the apiservers that logged them.\n\
         The cache would answer {} of them, and {} that work.\n",
        total.requests,
        if report.is_an_upper_bound { "at most" } else { "about" },
        total.work_seconds / seconds.max(1.0),
        total.absorbed,
        saving(report.saved_work_percent),
    );
    report.rows.truncate(rows);
    let work = [
        ("REQUESTS", "requests"),
        ("ABSORBED", "absorbed"),
        ("WORK", "workSeconds"),
        ("SAVED", "savedWorkSeconds"),
    ];
    let mut columns = [KIND, work].concat();
    if width < WIDE {
        columns.retain(|(_, key)| !matches!(*key, "userAgent" | "absorbed"));
        for row in &mut report.rows {
            row.kind.user = row.kind.user.trim_start_matches(SERVICE_ACCOUNT_PREFIX).into();
        }
    }
    out += &table_within(width, &json!(report.rows), &columns);
    if !report.warnings.is_empty() {
        out += "\n";
    }
    for line in &report.warnings {
        writeln!(out, "warning: {}", harmless(line))?;
    }
    out += match report.verdict {
        Recommendation::Worthwhile => "\nkube-levee is worth installing.\n",
        Recommendation::NotWorthwhile => {
            "\nkube-levee is not worth installing to save work. It would still give you rate limits and rules.\n"
        }
        Recommendation::Unknown => {
            "\nThis log does not show whether kube-levee is worth installing.\n"
        }
    };
    for line in &report.advice {
        writeln!(out, "- {}", harmless(line))?;
    }
    if let Some(values) = &report.values {
        let which = if report.verdict == Recommendation::Unknown {
            "If this log is typical, these"
        } else {
            "These"
        };
        writeln!(out, "\n# {which} Helm values would get that saving.")?;
        out += &serde_saphyr::to_string(values)?;
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::estimate::tests::{estimate, lists};

    #[test]
    fn the_table_fits_the_terminal_and_the_values_come_last() {
        let log = lists("resourceVersion=0", 100, 100).replace("é/1", &"agent/".repeat(20));
        for width in [72, 80, WIDE, 150] {
            let text = render(estimate(&log), 20, width).unwrap();
            let table = text.split("\n\n").nth(1).unwrap();
            assert!(table.lines().all(|line| line.chars().count() <= width), "{table}");
            assert!(table.contains("ico-node") && table.contains("blockaf"), "{table}");
            let values: serde_json::Value =
                serde_saphyr::from_str(text.rsplit("\n\n").next().unwrap()).unwrap();
            assert_eq!(values["presets"]["calico"], true);
        }
    }
}
