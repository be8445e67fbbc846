//! What a log lacks, and which way that could turn the verdict.

use std::time::Duration;

use super::{
    KUBE_PROXY,
    advice::AgentRows,
    report::{EstimateRow, LogSummary, WORTHWHILE},
};

/// An agent renews each watch within ten minutes, and only then does the log show it. A log that was
/// meant to be that long is often a little shorter.
const ENOUGH: Duration = Duration::from_secs(540);

/// Less than this share of anything is too little to turn a verdict.
const TOLERANCE: f64 = 0.1;

/// An apiserver that is not overloaded takes a few milliseconds over a GET.
const SLOW_GET_SECONDS: f64 = 0.05;

/// On a slow apiserver, a list may have worked for only this share of its time.
const LEAST_WORKING_SHARE: f64 = 0.1;

const LOG_THEM: &str = "log them at the level Metadata for ten minutes or more";

#[derive(Default)]
pub struct Doubts {
    pub warnings: Vec<String>,
    /// Whether the real saving may be much more than the estimate, or much less.
    pub may_be_more: bool,
    pub may_be_less: bool,
    pub is_an_upper_bound: bool,
}

impl Doubts {
    pub fn about(log: &LogSummary<'_>, rows: &[EstimateRow], agents: &AgentRows<'_>) -> Self {
        let mut doubts = Self::default();
        doubts.check_coverage(log);
        doubts.check_policy(rows, agents, log.coverage.longest_stretch() >= ENOUGH);
        doubts.check_guesses(log, rows);
        doubts
    }

    fn check_coverage(&mut self, LogSummary { coverage, damaged_share, .. }: &LogSummary<'_>) {
        let longest = coverage.longest_stretch();
        if longest < ENOUGH {
            self.either_way(format!(
                "the log covers only {} s without a gap, so most watches are not in it; give ten minutes or more",
                longest.as_secs()
            ));
        }
        let gaps = coverage.gaps().as_secs();
        if gaps > 0 {
            self.warnings
                .push(format!("the log has gaps of {gaps} s in all, which are not counted"));
        }
        let partly = coverage.partly_covered_share();
        if partly > TOLERANCE {
            self.either_way(format!(
                "only some of the files cover {:.0}% of the time; give every apiserver's log for the same time",
                100.0 * partly
            ));
        }
        if *damaged_share > TOLERANCE {
            self.either_way(format!(
                "{:.0}% of the lists, the watches or the other events are cut short, as by a limit on a line's length; give the apiserver's own file",
                100.0 * damaged_share
            ));
        }
    }

    /// Looks for signs that the audit policy leaves out requests which the estimate needs.
    fn check_policy(&mut self, rows: &[EstimateRow], agents: &AgentRows<'_>, is_long_enough: bool) {
        if !agents.all().any(EstimateRow::is_read) {
            return self.too_low(format!(
                "the log has no list or watch by any agent; if the audit policy hides those, {LOG_THEM}"
            ));
        }
        if !is_long_enough {
            return;
        }
        if rows.iter().all(|row| row.is_read() || row.kind.verb == "get") {
            self.either_way(format!(
                "the log has no writes, so neither they nor what the watches were sent is counted; {LOG_THEM}"
            ));
        }
        if !rows.iter().any(EstimateRow::is_list) {
            self.too_low(format!(
                "the log has watches and no list at all; if the audit policy hides lists, {LOG_THEM}"
            ));
        }
        for (preset, rows) in &agents.by_preset {
            if !rows.iter().any(|row| row.is_watch()) {
                self.too_low(format!("the audit policy hides the watches of {preset}; {LOG_THEM}"));
            }
        }
        self.check_kube_proxy(rows);
    }

    /// Widely copied policies hide kube-proxy, or just its watches of Services.
    fn check_kube_proxy(&mut self, rows: &[EstimateRow]) {
        let is_of_kube_proxy = |row: &&EstimateRow| {
            row.kind.user == KUBE_PROXY || row.kind.user.ends_with(":kube-system:kube-proxy")
        };
        let watches = || rows.iter().filter(|row| row.is_watch());
        let own_watches = Vec::from_iter(watches().filter(is_of_kube_proxy));
        if own_watches.iter().any(|row| row.kind.resource == "services") {
            return;
        }
        if !own_watches.is_empty() {
            return self.too_low(format!(
                "the audit policy hides kube-proxy's watches of services; {LOG_THEM}"
            ));
        }
        let has_kubelets = rows.iter().any(|row| row.kind.user.starts_with("system:node:"));
        let has_a_replacement = watches().any(|row| row.kind.user.ends_with(":cilium"));
        if has_kubelets && !has_a_replacement {
            self.too_low(format!(
                "the log has nodes and no watch by kube-proxy; if the audit policy hides the user {KUBE_PROXY}, {LOG_THEM}"
            ));
        }
    }

    fn check_guesses(&mut self, log: &LogSummary<'_>, rows: &[EstimateRow]) {
        if log.untimed_share > TOLERANCE {
            self.either_way("the log's times are too coarse to show how long a list took; keep their fractions of a second".into());
        }
        let guesses = log.model.guesses;
        if guesses.watch_starts as f64 > TOLERANCE * log.total.absorbed as f64 {
            self.too_low(format!(
                "{} watches start with all objects, as streaming lists do, and the log does not show how many \
                 those are; --kubeconfig measures that",
                guesses.watch_starts
            ));
        }
        self.is_an_upper_bound = guesses.timed_list_seconds > TOLERANCE * log.total.work_seconds;
        if !self.is_an_upper_bound {
            return;
        }
        self.warnings.push(
            "lists are weighed by how long they took, including any time in a queue, so the totals are upper \
             bounds; --kubeconfig caps them by their size"
                .into(),
        );
        let mut at_least = log.total;
        for list in rows.iter().filter(|row| row.is_list()) {
            at_least.work_seconds -= (1.0 - LEAST_WORKING_SHARE) * list.work.work_seconds;
            at_least.saved_work_seconds -=
                (1.0 - LEAST_WORKING_SHARE) * list.work.saved_work_seconds.max(0.0);
        }
        let would_turn = (at_least.saving() >= WORTHWHILE) != (log.total.saving() >= WORTHWHILE);
        if log.mean_get_seconds > SLOW_GET_SECONDS && would_turn {
            self.either_way(format!(
                "the apiserver took {:.0} ms over a GET, so its lists may mostly have queued; give --kubeconfig",
                1000.0 * log.mean_get_seconds
            ));
        }
    }

    fn too_low(&mut self, warning: String) {
        self.may_be_more = true;
        self.warnings.push(warning);
    }

    fn either_way(&mut self, warning: String) {
        self.may_be_less = true;
        self.too_low(warning);
    }
}
