//! The result of one run.

use std::time::Duration;

use serde::Serialize;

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
    /// Responses that came from the proxy's cache, or from another agent's GET.
    pub hits: u64,
    /// The size of the bodies, as they were sent.
    pub bytes: u64,
    /// What all agents together spent on inflating their watches.
    pub inflate_seconds: f64,
    pub seconds: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
    pub apiserver: Option<ServerCost>,
    pub proxy: Option<ServerCost>,
    /// The apiserver's watches of the resource, while every agent was watching.
    pub apiserver_watches: Option<u64>,
}

/// What one server spent on a run.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerCost {
    pub cpu_seconds: f64,
    pub peak_resident_bytes: u64,
    pub resident_growth_bytes: u64,
}

/// What one agent saw.
#[derive(Debug, Default)]
pub(super) struct AgentTally {
    /// How long each finished operation took.
    pub latencies: Vec<Duration>,
    pub failed: u64,
    pub wrong: u64,
    pub retries: u64,
    pub hits: u64,
    pub bytes: u64,
    pub inflating: Duration,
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
        let median = runs.swap_remove(runs.len() / 2);
        Some(Self { failed, wrong, seconds, median_ms, p99_ms, ..median })
    }

    /// The time and the cost of two turns of one run. A cost that either lacks is unknown.
    pub(super) fn followed_by(self, later: Self) -> Self {
        let add = |first: Option<ServerCost>, later: Option<ServerCost>| {
            let (first, later) = first.zip(later)?;
            let rise = later.peak_resident_bytes.saturating_sub(first.peak_resident_bytes);
            Some(ServerCost {
                cpu_seconds: first.cpu_seconds + later.cpu_seconds,
                peak_resident_bytes: first.peak_resident_bytes + rise,
                resident_growth_bytes: first.resident_growth_bytes + rise,
            })
        };
        Self {
            seconds: self.seconds + later.seconds,
            apiserver: add(self.apiserver, later.apiserver),
            proxy: add(self.proxy, later.proxy),
            ..self
        }
    }

    /// Adds what the agents saw.
    pub(super) fn tallied(self, workload: String, tallies: Vec<AgentTally>) -> Self {
        let total = |of: fn(&AgentTally) -> u64| tallies.iter().map(of).sum();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_add_up_and_a_missed_reading_spoils_the_sum() {
        let turns = [(11, true), (14, false), (12, true)].map(|(peak, read)| {
            let cost = ServerCost {
                cpu_seconds: 2.0,
                peak_resident_bytes: peak,
                resident_growth_bytes: 1,
            };
            let apiserver = read.then_some(cost);
            Sample { seconds: 1.0, proxy: Some(cost), apiserver, ..Sample::default() }
        });
        let run = turns.into_iter().reduce(Sample::followed_by).unwrap();
        let cost = run.proxy.unwrap();
        assert_eq!((run.seconds, cost.cpu_seconds), (3.0, 6.0));
        assert_eq!((cost.peak_resident_bytes, cost.resident_growth_bytes), (14, 4));
        assert!(run.apiserver.is_none());
    }
}
