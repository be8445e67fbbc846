//! The load generator: simulated agents, each with its own token and its own TLS and HTTP/2
//! connection. It paces its load open-loop, and checks every answer as it measures.

mod agent;
mod cluster;
pub mod counting;
pub mod fan_out;
mod fixture;
pub mod list_storm;
mod meter;
mod operations;
pub mod other_writes;
pub mod report;
pub mod requests;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Uri;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use self::agent::Agent;
pub use self::{
    fixture::{Fixture, Kind, Population, Updates, name as object_name},
    meter::Meter,
};
pub use crate::tls::files::install_provider;
use crate::upstream::{Credentials, Target};

/// The name under which [`Fixture`] was released.
#[deprecated = "use `Fixture`"]
pub type Arena = Fixture;

/// Where agents connect: the apiserver, or something in front of it.
#[derive(Clone)]
pub struct Side {
    pub name: String,
    /// Each connection goes to one of them at random, as through a balancer.
    targets: Vec<Target>,
    /// Instead, each token keeps to one, as through a relay.
    is_sticky: bool,
    credentials: Arc<Credentials>,
    apiserver: Meter,
    proxy: Meter,
}

impl Side {
    pub fn direct(fixture: &Fixture, apiserver: Meter) -> Self {
        let credentials = fixture.admin.credentials.clone();
        Self {
            name: "direct".into(),
            targets: vec![Target::new(credentials.server.clone())],
            is_sticky: false,
            credentials,
            apiserver,
            proxy: Meter::None,
        }
    }

    /// The same apiserver, behind a proxy whose certificate one of `authorities` signed.
    pub fn through(&self, name: &str, url: Uri, authorities: &str, proxy: Meter) -> Result<Self> {
        let credentials = Arc::new(Credentials::trusting(url.clone(), authorities)?);
        Ok(Self {
            name: name.into(),
            targets: vec![Target::new(url)],
            is_sticky: false,
            credentials,
            apiserver: self.apiserver.clone(),
            proxy,
        })
    }

    /// The same side with one more replica, whose certificate has the same authorities.
    pub fn and(mut self, url: Uri, proxy: Meter) -> Self {
        self.targets.push(Target::new(url));
        Self { proxy: self.proxy.and(proxy), ..self }
    }

    pub fn sticky(self) -> Self {
        Self { is_sticky: true, ..self }
    }

    pub async fn reach(&self) -> Result<()> {
        for target in &self.targets {
            Agent::connect_to(target, &self.credentials, "").await?;
        }
        Ok(())
    }

    /// Whether every replica answers a list of these objects from its cache.
    pub async fn caches(&self, fixture: &Fixture, objects: &Population) -> Result<bool> {
        let path = format!("{}?resourceVersion=0&fieldSelector=metadata.name%3Dnone", objects.path);
        let request = agent::Request { accept: objects.kind.accept(), ..agent::Request::get(path) };
        for target in &self.targets {
            let mut agent =
                Agent::connect_to(target, &self.credentials, &fixture.tokens(1)?[0]).await?;
            if !agent.stream(&request, |_, _| ()).await?.hit {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Has every replica review the first `agents` tokens.
    pub async fn present_tokens(&self, fixture: &Fixture, agents: usize) -> Result<()> {
        for target in &self.targets {
            let replica = Self { targets: vec![target.clone()], ..self.clone() };
            replica.connect(fixture.tokens(agents)?, "/version").await?;
        }
        Ok(())
    }

    /// Agents that have each made one request, so that no handshake or review is left to measure.
    async fn connect(&self, tokens: &[Arc<str>], first_request: &str) -> Result<Vec<Agent>> {
        let bar = progress(&self.name, "connecting", tokens.len());
        let connect = async |token: &Arc<str>| {
            let mut agent = Agent::connect(self, token).await?;
            agent.fetch(&agent::Request::get(first_request)).await?;
            bar.inc(1);
            Ok(agent)
        };
        stream::iter(tokens).map(connect).buffered(32).try_collect().await
    }
}

/// One run of one workload on one side.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub workload: String,
    pub side: String,
    pub agents: usize,
    /// Events delivered, lists completed, pods started or requests answered.
    pub operations: u64,
    /// Operations that never finished.
    pub failed: u64,
    /// Operations that finished with the wrong content.
    pub wrong: u64,
    /// Answers of 429, and watches that the server ended.
    pub retries: u64,
    /// Responses that came from the proxy's cache.
    pub hits: u64,
    /// Of bodies, as they were sent.
    pub bytes: u64,
    /// What all agents together spent on inflating their watches.
    pub inflate_seconds: f64,
    pub seconds: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
    pub apiserver: Option<Cost>,
    pub proxy: Option<Cost>,
    /// Of the watched resource, while every agent was watching.
    pub apiserver_watches: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    pub cpu_seconds: f64,
    pub peak_resident_bytes: u64,
    pub resident_growth_bytes: u64,
}

impl Sample {
    /// CPU seconds for each operation, of the process that agents talk to.
    pub fn cpu_per_operation(&self) -> Option<f64> {
        let serving = if self.side == "direct" { self.apiserver } else { self.proxy };
        Some(serving?.cpu_seconds / self.operations.max(1) as f64)
    }

    /// The run with the median cost, charged with the faults of them all.
    pub fn median(mut runs: Vec<Self>) -> Option<Self> {
        let failed = runs.iter().map(|run| run.failed).sum();
        let wrong = runs.iter().map(|run| run.wrong).sum();
        let middle = |of: fn(&Self) -> f64| {
            let mut values: Vec<_> = runs.iter().map(of).collect();
            values.sort_by(f64::total_cmp);
            values.get(values.len() / 2).copied()
        };
        let seconds = middle(|r| r.seconds)?;
        let median_ms = middle(|r| r.median_ms)?;
        let p99_ms = middle(|r| r.p99_ms)?;
        let cost = |run: &Self| run.cpu_per_operation().unwrap_or(run.seconds);
        runs.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        Some(Self { failed, wrong, seconds, median_ms, p99_ms, ..runs.swap_remove(runs.len() / 2) })
    }
}

/// What one agent saw.
#[derive(Debug, Default)]
struct Tally {
    /// Of each finished operation.
    latencies: Vec<Duration>,
    failed: u64,
    wrong: u64,
    retries: u64,
    hits: u64,
    bytes: u64,
    inflating: Duration,
}

impl Sample {
    fn tallied(self, workload: String, tallies: Vec<Tally>) -> Self {
        let total = |of: fn(&Tally) -> u64| tallies.iter().map(of).sum();
        let mut latencies: Vec<_> = tallies.iter().flat_map(|tally| &tally.latencies).collect();
        latencies.sort_unstable();
        let percentile = |p: usize| {
            latencies.get(latencies.len() * p / 100).map_or(0.0, |at| at.as_secs_f64() * 1e3)
        };
        Self {
            workload,
            agents: tallies.len(),
            operations: latencies.len() as u64,
            failed: total(|tally| tally.failed),
            wrong: total(|tally| tally.wrong),
            retries: total(|tally| tally.retries),
            hits: total(|tally| tally.hits),
            bytes: total(|tally| tally.bytes),
            inflate_seconds: tallies.iter().map(|tally| tally.inflating.as_secs_f64()).sum(),
            median_ms: percentile(50),
            p99_ms: percentile(99),
            ..self
        }
    }
}

/// A bar that hides itself when there is no terminal.
fn progress(who: &str, doing: &str, len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:28} {wide_bar} {pos}/{len}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(len as u64)
        .with_style(style)
        .with_message(format!("{who}: {doing}"))
        .with_finish(ProgressFinish::AndClear)
}
