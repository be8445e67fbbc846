//! The result of an estimate.

use serde::Serialize;

use super::{
    EstimateSettings,
    advice::{Advice, AgentRows, HelmValues},
    coverage::Coverage,
    doubts::Doubts,
};
use crate::traffic::{Model, RequestKind, Size, Work};

/// A smaller saving, in percent, is within the error of the model.
pub const WORTHWHILE: f64 = 15.0;

/// What was learnt from the whole log.
pub struct LogSummary<'a> {
    pub settings: &'a EstimateSettings,
    pub model: &'a Model,
    pub total: Work,
    pub coverage: &'a Coverage,
    /// The share of its lists, its watches or its other events that could not be read.
    pub damaged_share: f64,
    /// The share of its lists that took no time at all.
    pub untimed_share: f64,
    pub mean_get_seconds: f64,
    pub nodes: usize,
    /// The size of each resource that would be cached, where it was measured.
    pub mirror_sizes: Vec<Option<Size>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EstimateReport {
    /// How long a time the log covers, without its gaps.
    pub seconds: f64,
    #[serde(flatten)]
    pub total: Work,
    /// Whether much of the work is known only by how long it took, in a queue or not.
    pub is_an_upper_bound: bool,
    pub saved_work_percent: f64,
    pub verdict: Recommendation,
    pub advice: Vec<String>,
    pub values: Option<HelmValues>,
    /// Why the figures may be off.
    pub warnings: Vec<String>,
    /// The rows with the most work come first.
    pub rows: Vec<EstimateRow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Recommendation {
    Worthwhile,
    NotWorthwhile,
    /// The log lacks what would decide it.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct EstimateRow {
    #[serde(flatten)]
    pub kind: RequestKind,
    #[serde(flatten)]
    pub work: Work,
}

impl EstimateRow {
    pub fn is_list(&self) -> bool {
        self.kind.verb == "list"
    }

    pub fn is_watch(&self) -> bool {
        self.kind.verb == "watch"
    }

    pub fn is_read(&self) -> bool {
        self.is_list() || self.is_watch()
    }
}

impl EstimateReport {
    pub(super) fn of(log: &LogSummary<'_>, mut warnings: Vec<String>) -> Self {
        let rows =
            log.model.rows().map(|(kind, work)| EstimateRow { kind: kind.clone(), work: *work });
        let mut rows = Vec::from_iter(rows);
        rows.sort_by(|a, b| {
            b.work.work_seconds.total_cmp(&a.work.work_seconds).then(a.kind.cmp(&b.kind))
        });
        let agents = AgentRows::among(&rows, log.settings);
        let doubts = Doubts::about(log, &rows, &agents);
        let saved_work_percent = log.total.saving();
        let saves_enough = saved_work_percent >= WORTHWHILE;
        let verdict = match saves_enough {
            true if !doubts.may_be_less => Recommendation::Worthwhile,
            false if !doubts.may_be_more => Recommendation::NotWorthwhile,
            _ => Recommendation::Unknown,
        };
        warnings.extend(doubts.warnings);
        let advice = if saves_enough { Advice::on(log, &agents) } else { Advice::default() };
        Self {
            seconds: log.coverage.covered().as_secs_f64(),
            total: log.total,
            is_an_upper_bound: doubts.is_an_upper_bound,
            saved_work_percent,
            verdict,
            advice: advice.lines,
            values: advice.values,
            warnings,
            rows,
        }
    }
}
