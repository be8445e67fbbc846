//! The result of an estimate, and what to do about it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::EstimateSettings;
use crate::traffic::{Model, RequestKind, Size, Work};

const PRESETS: &str = include_str!("../../deploy/helm/kube-levee/files/presets.yaml");

/// A smaller saving, in percent, is within the error of the model.
const WORTHWHILE: f64 = 15.0;

/// An agent renews each watch within this time, so a longer log must show some.
const LONGEST_WATCH_SECONDS: f64 = 600.0;

/// These four come from the sizing table in docs/performance.md.
const NODES_PER_REPLICA: usize = 4600;
const BYTES_PER_NODE: u64 = 2 * (47 << 10);
const BYTES_PER_CACHED_BYTE: u64 = 5;
const MIN_MEMORY: u64 = 128 << 20;

/// What was learnt from the whole log.
pub struct LogSummary<'a> {
    pub settings: &'a EstimateSettings,
    pub model: &'a Model,
    pub total: Work,
    /// How long a time the log covers.
    pub seconds: f64,
    pub nodes: usize,
    /// The size of each resource that would be cached, where it was measured.
    pub mirror_sizes: Vec<Option<Size>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EstimateReport {
    pub seconds: f64,
    #[serde(flatten)]
    pub total: Work,
    pub saved_work_percent: f64,
    pub verdict: Recommendation,
    pub advice: Vec<String>,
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
    /// The audit policy hides what would decide it.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct EstimateRow {
    #[serde(flatten)]
    pub kind: RequestKind,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Deserialize)]
struct Preset {
    accounts: Vec<String>,
}

impl EstimateRow {
    fn is_watch(&self) -> bool {
        self.kind.verb == "watch"
    }

    fn is_read(&self) -> bool {
        self.kind.verb == "list" || self.is_watch()
    }
}

/// The rows of the callers who would use the proxy.
#[derive(Default)]
struct AgentRows<'a> {
    by_preset: BTreeMap<String, Vec<&'a EstimateRow>>,
    without_preset: Vec<&'a EstimateRow>,
}

impl<'a> AgentRows<'a> {
    fn among(rows: &'a [EstimateRow], settings: &EstimateSettings) -> Self {
        let presets: BTreeMap<String, Preset> = serde_saphyr::from_str(PRESETS).unwrap_or_default();
        let mut agents = Self::default();
        for row in rows {
            if !settings.would_use_the_proxy(&row.kind.user, &row.kind.user_agent) {
                continue;
            }
            match presets.iter().find(|(_, preset)| preset.covers(&row.kind.user)) {
                Some((name, _)) => agents.by_preset.entry(name.clone()).or_default().push(row),
                None => agents.without_preset.push(row),
            }
        }
        agents
    }

    fn has_a_read(&self) -> bool {
        self.by_preset.values().flatten().chain(&self.without_preset).any(|row| row.is_read())
    }
}

impl Preset {
    fn covers(&self, user: &str) -> bool {
        let Some(account) = user.strip_prefix("system:serviceaccount:") else { return false };
        self.accounts.iter().any(|one| one == account)
    }
}

pub fn report(log: &LogSummary<'_>, mut warnings: Vec<String>) -> EstimateReport {
    let rows = log.model.rows().map(|(kind, work)| EstimateRow { kind: kind.clone(), work: *work });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| {
        b.work.work_seconds.total_cmp(&a.work.work_seconds).then(a.kind.cmp(&b.kind))
    });
    let agents = AgentRows::among(&rows, log.settings);
    let hidden = hidden_by_the_policy(&rows, &agents, log.seconds);
    let saved_work_percent = log.total.saving();
    let verdict = if saved_work_percent >= WORTHWHILE {
        Recommendation::Worthwhile
    } else if hidden.is_empty() {
        Recommendation::NotWorthwhile
    } else {
        Recommendation::Unknown
    };
    warnings.extend(hidden);
    let mut advice = Vec::new();
    if verdict == Recommendation::Worthwhile {
        advice.extend(whom_to_move(&agents, &log.total));
        advice.extend(sizing(log.nodes, &log.mirror_sizes));
    }
    EstimateReport {
        seconds: log.seconds,
        total: log.total,
        saved_work_percent,
        verdict,
        advice,
        warnings,
        rows,
    }
}

fn sizing(nodes: usize, mirror_sizes: &[Option<Size>]) -> [String; 2] {
    // The other replicas must be able to carry every node while one is away.
    let replicas = (nodes.div_ceil(NODES_PER_REPLICA) + 1).max(3);
    let nodes_of_each = (nodes / (replicas - 1)) as u64;
    let cached_bytes: u64 = mirror_sizes.iter().flatten().map(|size| size.bytes).sum();
    let bytes = MIN_MEMORY
        + nodes_of_each * BYTES_PER_NODE
        + cached_bytes.saturating_mul(BYTES_PER_CACHED_BYTE);
    let mebibytes = bytes.div_ceil(1 << 20).next_multiple_of(64);
    let mirrors = mirror_sizes.len();
    let mut memory = format!(
        "Give each replica {mebibytes} MiB of memory. Resources that it would cache: {mirrors}."
    );
    let unmeasured = mirror_sizes.iter().filter(|size| size.is_none()).count();
    if unmeasured > 0 {
        memory += &format!(
            " Add five times the size of {unmeasured} of them, which --kubeconfig can measure."
        );
    }
    [format!("Run {replicas} replicas. Nodes in the log: {nodes}."), memory]
}

/// A warning for each sign that the audit policy leaves out requests which the estimate needs.
fn hidden_by_the_policy(rows: &[EstimateRow], agents: &AgentRows<'_>, seconds: f64) -> Vec<String> {
    let remedy = "log them at the level Metadata for ten minutes or more";
    if !agents.has_a_read() {
        return vec![format!(
            "the log has no list or watch by any agent; if the audit policy hides those, {remedy}"
        )];
    }
    let mut hidden = Vec::new();
    if seconds > LONGEST_WATCH_SECONDS {
        for (preset, rows) in &agents.by_preset {
            if !rows.iter().any(|row| row.is_watch()) {
                hidden.push(format!("the audit policy hides the watches of {preset}; {remedy}"));
            }
        }
        // Widely copied policies hide kube-proxy's watches of Services, and show its other watches.
        let of_kube_proxy = agents.by_preset.get("kube-proxy").into_iter().flatten();
        let watches = Vec::from_iter(of_kube_proxy.filter(|row| row.is_watch()));
        if !watches.is_empty() && !watches.iter().any(|row| row.kind.resource == "services") {
            hidden
                .push(format!("the audit policy hides kube-proxy's watches of services; {remedy}"));
        }
    }
    let has_writes = rows.iter().any(|row| !row.is_read() && row.kind.verb != "get");
    if !has_writes && rows.iter().any(EstimateRow::is_watch) {
        hidden.push(format!(
            "the log has no writes, so what the watches were sent is not counted; {remedy}"
        ));
    }
    hidden
}

fn whom_to_move(agents: &AgentRows<'_>, total: &Work) -> Vec<String> {
    let percent = |saved_work_seconds| Work { saved_work_seconds, ..*total }.saving().round();
    let mut advice = Vec::new();
    for (preset, rows) in &agents.by_preset {
        let saved = percent(rows.iter().map(|row| row.work.saved_work_seconds).sum());
        if saved >= 1.0 {
            advice.push(format!("Set presets.{preset}=true. It saves {saved}% of the work."));
        } else {
            advice.push(format!("Leave presets.{preset} off. It saves nothing here."));
        }
        let lists_affinities = rows.iter().any(|row| {
            row.kind.verb == "list" && row.kind.resource.starts_with("blockaffinities.")
        });
        if preset == "calico" && lists_affinities {
            advice.push(
                "Set presetRules=true, so that Calico's lists of block affinities do not wait."
                    .into(),
            );
        }
    }
    let mut saved_by_user = BTreeMap::<_, f64>::new();
    for row in &agents.without_preset {
        *saved_by_user.entry(&row.kind.user).or_default() += row.work.saved_work_seconds;
    }
    for (user, saved_seconds) in saved_by_user {
        let saved = percent(saved_seconds);
        if saved >= 2.0 {
            advice.push(format!(
                "No preset covers {user}. Pointing it at the proxy yourself saves {saved}% of the work."
            ));
        }
    }
    advice
}
