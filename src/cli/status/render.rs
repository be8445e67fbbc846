//! The status, for the terminal.

use std::{collections::BTreeMap, fmt::Write as _};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Overview;
use crate::{
    cli::{
        cuts::{self, Cut},
        table::{Column, cell, harmless, saving, size, table},
    },
    enroll::survey::census::Census,
    traffic::Saving,
};

const MAX_NAMED: usize = 5;

pub fn overview(overview: &Overview) -> Result<String> {
    let replicas = &overview.replicas;
    let requests = requests_of(replicas);
    let mut out = String::new();
    let (observers, caches): (Vec<_>, Vec<_>) =
        replicas.iter().cloned().partition(|status| status["observed"].is_object());
    if caches.iter().any(|status| status["saving"].is_object()) {
        saved(&mut out, &overview.saving)?;
    }
    if !observers.is_empty() {
        observed(&mut out, &observers)?;
    }
    request_counts(&mut out, &requests)?;
    for census in &overview.agents {
        agents(&mut out, census)?;
    }
    if !overview.agents.is_empty() && overview.agents_age_seconds > 0 {
        writeln!(out, "  They were counted {} s ago.", overview.agents_age_seconds)?;
    }
    notices(&mut out, overview)?;

    let health = Vec::from_iter(replicas.iter().map(health_of));
    out += &table_of(
        &health.into(),
        "replica on version state connections residentBytes mirrors apiservers",
    );
    out += &table_of(&json!(overview.saving.accounts), "user absorbedSeconds forwardedSeconds");
    out += &table_of(
        &observed_reads(replicas),
        "user verb resource requests absorbable workSeconds savedWorkSeconds",
    );
    out += &table_of(&requests.into(), "outcome reason count explanation");
    if let [status] = &replicas[..] {
        out += &table_of(
            &status["mirrors"],
            "resource encoding state objects storeBytes watchers stalenessSeconds verification problem",
        );
        out += &table_of(&status["rules"], "name effect dryRun matched changed");
        out += &table_of(&status["clients"], "name requests forwarded shed watches");
        out += &table_of(&status["upstreams"], "name state inFlight problem");
    }
    Ok(out)
}

fn saved(out: &mut String, sum: &Saving) -> Result<()> {
    writeln!(
        out,
        "Watches: {} served, from {} on the apiservers.",
        sum.watches_served, sum.watches_upstream
    )?;
    writeln!(out, "Events: {} sent, for {} received.", sum.events_sent, sum.events_received)?;
    let sent = size(sum.bytes_sent as f64);
    let received = size(sum.bytes_received as f64);
    writeln!(out, "Bytes: {sent} sent, for {received} received.")?;
    writeln!(
        out,
        "By the model, the replicas {} the apiservers' work for these agents: {:.1} s absorbed, {:.1} s added.",
        saving(sum.saved_percent),
        sum.absorbed_seconds,
        sum.added_seconds,
    )?;
    let biggest = sum.forwarded.first();
    let curable = sum.forwarded.iter().find(|row| row.remedy.is_some());
    let curable = curable.filter(|_| biggest.is_some_and(|row| row.remedy.is_none()));
    for (title, row) in [("Most forwarded work", biggest), ("Most that could be absorbed", curable)]
    {
        let Some(row) = row else { continue };
        let who = if row.user.is_empty() { "unknown callers" } else { &row.user };
        let what = if row.resource.is_empty() { "discovery" } else { &row.resource };
        let cure = match &row.remedy {
            Some(remedy) => format!("To absorb it, {remedy}."),
            None => "No setting would safely absorb it.".into(),
        };
        let heading =
            format!("{title}: {} of {what} by {who}, {:.1} s.", row.verb, row.work_seconds);
        let why = format!("The reason is `{}`: {}. {cure}", row.reason, row.explanation);
        writeln!(out, "{}\n  {}", harmless(&heading), harmless(&why))?;
    }
    Ok(())
}

fn observed(out: &mut String, replicas: &[Value]) -> Result<()> {
    let requests = &requests_of(replicas);
    let sum = |key| total(replicas.iter().map(|status| &status["observed"]), key);
    let absorbable = sum("absorbable");
    let share = (100.0 * absorbable / total(requests, "count").max(1.0)).floor();
    let percent = 100.0 * sum("savedWorkSeconds") / sum("workSeconds").max(f64::MIN_POSITIVE);
    writeln!(
        out,
        "Observing: the cache would have absorbed {absorbable} ({share}%), and would {} the apiserver's work on these requests and the writes that they watch.",
        saving(percent)
    )?;
    Ok(())
}

fn request_counts(out: &mut String, requests: &[Value]) -> Result<()> {
    let with =
        |outcome: &str| total(requests.iter().filter(|row| row["outcome"] == outcome), "count");
    let absorbed = with("hit") + with("collapsed");
    let share = (100.0 * absorbed / total(requests, "count").max(1.0)).floor();
    let [forwarded, shed, refused] = ["forwarded", "shed", "refused"].map(with);
    writeln!(
        out,
        "Requests: {absorbed} absorbed ({share}%), {forwarded} forwarded, {shed} shed, {refused} refused."
    )?;
    Ok(())
}

fn agents(out: &mut String, census: &Census) -> Result<()> {
    let Census { on_a_replica, fallen_back, unknown, fallen_back_nodes, not_enrolled } = census;
    let mut line = format!(
        "Agent pods: {on_a_replica} on a replica, {fallen_back} fallen back, {} not enrolled",
        not_enrolled.len()
    );
    if *unknown > 0 {
        write!(line, ", {unknown} whose relay does not answer")?;
    }
    writeln!(out, "{line}.")?;
    for node in fallen_back_nodes.iter().take(MAX_NAMED) {
        writeln!(out, "  The node {} has fallen back to the apiservers.", harmless(node))?;
    }
    for one in not_enrolled.iter().take(MAX_NAMED) {
        writeln!(out, "  {} is not enrolled: {}.", harmless(&one.pod), harmless(&one.why))?;
    }
    if fallen_back_nodes.len().max(not_enrolled.len()) > MAX_NAMED {
        writeln!(out, "  --json names the others.")?;
    }
    Ok(())
}

fn notices(out: &mut String, Overview { replicas, problems, .. }: &Overview) -> Result<()> {
    if replicas.iter().any(|status| status["switchedOff"] == true) {
        writeln!(out, "Switched off: every request is forwarded. `kube-levee on` undoes that.")?;
    }
    let cuts = replicas.iter().flat_map(|status| rows(&status["cuts"])).flat_map(Cut::deserialize);
    *out += &cuts::describe(&Vec::from_iter(cuts));
    for status in replicas {
        let name = cell("", &status["source"]);
        if !status["saving"].is_object() {
            writeln!(out, "{name}: Its release does not count what it saves.")?;
        }
        let config = &status["config"];
        if config["problem"].is_string() {
            writeln!(
                out,
                "{name}: The config file is not in force: {}",
                cell("", &config["problem"])
            )?;
        }
        if config["needsRestart"][0].is_string() {
            writeln!(
                out,
                "{name}: These keys have changed, and need a restart: {}",
                config["needsRestart"]
            )?;
        }
    }
    for problem in problems {
        writeln!(out, "Left out: {}", harmless(problem))?;
    }
    Ok(())
}

fn health_of(status: &Value) -> Value {
    let count = |key: &str, good: &str| {
        let all = rows(&status[key]);
        let good_ones = all.iter().filter(|row| row["state"] == good).count();
        format!("{good_ones} of {} {good}", all.len())
    };
    json!({
        "replica": status["source"],
        "on": status["name"],
        "version": status["version"],
        "state": status["state"],
        "connections": status["connections"],
        "residentBytes": status["residentBytes"],
        "mirrors": count("mirrors", "live"),
        "apiservers": count("upstreams", "up"),
    })
}

fn requests_of(replicas: &[Value]) -> Vec<Value> {
    let all = replicas.iter().flat_map(|status| rows(&status["requests"]));
    merged(all, &["outcome", "reason"], &["count"])
}

fn observed_reads(replicas: &[Value]) -> Value {
    let all = replicas.iter().flat_map(|status| rows(&status["observed"]["reads"]));
    let numbers = ["requests", "absorbable", "workSeconds", "savedWorkSeconds"];
    let mut reads = merged(all, &["user", "verb", "resource"], &numbers);
    reads.sort_by_key(|row| std::cmp::Reverse(row["requests"].as_u64()));
    reads.into()
}

/// One row for all that have the same `names`, with the sums of their `numbers`.
fn merged<'a>(
    all: impl Iterator<Item = &'a Value>,
    names: &[&str],
    numbers: &[&str],
) -> Vec<Value> {
    let mut groups = BTreeMap::<Vec<_>, Vec<&Value>>::new();
    for row in all.filter(|row| row.is_object()) {
        groups.entry(names.iter().map(|name| row[name].as_str()).collect()).or_default().push(row);
    }
    let merge = |group: Vec<&Value>| {
        let mut row = group[0].clone();
        for key in numbers {
            let sum = total(group.iter().copied(), key);
            row[key] = if row[key].is_u64() { json!(sum as u64) } else { json!(sum) };
        }
        row
    };
    groups.into_values().map(merge).collect()
}

fn rows(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

fn total<'a>(rows: impl IntoIterator<Item = &'a Value>, key: &str) -> f64 {
    rows.into_iter().filter_map(|row| row[key].as_f64()).fold(0.0, |sum, value| sum + value)
}

/// A table with a column for each of the `keys`.
fn table_of(rows: &Value, keys: &str) -> String {
    let headings = Vec::from_iter(keys.split(' ').map(heading));
    let columns: Vec<Column<'_>> =
        headings.iter().map(String::as_str).zip(keys.split(' ')).collect();
    table(rows, &columns)
}

/// The heading of a key's column. It leaves out the unit, which each cell has.
fn heading(key: &str) -> String {
    key.replace("storeBytes", "size")
        .replace("residentBytes", "memory")
        .replace("savedWork", "saved")
        .replace("Seconds", "")
        .to_uppercase()
}
