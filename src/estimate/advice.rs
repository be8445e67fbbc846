//! The result of an estimate, and what to do about it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Estimate;
use crate::traffic::{Kind, Work};

const PRESETS: &str = include_str!("../../deploy/helm/kube-levee/files/presets.yaml");

/// A smaller saving, in percent, is within the error of the model.
const WORTHWHILE: f64 = 15.0;

/// An agent renews each watch within this time, so a longer log must show some.
const LONGEST_WATCH_SECONDS: f64 = 600.0;

/// From the sizing table in docs/performance.md.
const NODES_PER_REPLICA: usize = 4600;
const BYTES_PER_NODE: u64 = 2 * (47 << 10);
const BYTES_PER_CACHED_BYTE: u64 = 5;
const MIN_MEMORY: u64 = 128 << 20;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub seconds: f64,
    #[serde(flatten)]
    pub total: Work,
    pub saved_work_percent: f64,
    pub verdict: Verdict,
    pub advice: Vec<String>,
    /// Why the figures may be off.
    pub warnings: Vec<String>,
    /// The most work first.
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Worthwhile,
    NotWorthwhile,
    /// The audit policy hides what would decide it.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub kind: Kind,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Deserialize)]
struct Preset {
    accounts: Vec<String>,
}

impl Row {
    fn is_read(&self) -> bool {
        matches!(&*self.kind.verb, "list" | "watch")
    }
}

impl<S> Estimate<S> {
    pub(super) fn report(&self, mut warnings: Vec<String>) -> Report {
        let mut rows = Vec::from_iter(
            self.model.rows().map(|(kind, work)| Row { kind: kind.clone(), work: *work }),
        );
        rows.sort_by(|a, b| {
            b.work.work_seconds.total_cmp(&a.work.work_seconds).then(a.kind.cmp(&b.kind))
        });
        let total = self.model.total(self.now);
        let seconds = (self.now - self.start.1).as_secs_f64();
        let agents =
            Vec::from_iter(rows.iter().filter(|row| {
                self.settings.would_use_the_proxy(&row.kind.user, &row.kind.user_agent)
            }));
        let by_preset = by_preset(&agents);
        let hidden = hidden_by_the_policy(&rows, &by_preset, seconds);
        let verdict = match total.saving() {
            WORTHWHILE.. => Verdict::Worthwhile,
            _ if hidden.is_empty() => Verdict::NotWorthwhile,
            _ => Verdict::Unknown,
        };
        warnings.extend(hidden);
        let advice = match verdict {
            Verdict::Worthwhile => [whom_to_move(&by_preset, &total), self.sizing()].concat(),
            _ => Vec::new(),
        };
        Report {
            seconds,
            total,
            saved_work_percent: total.saving(),
            verdict,
            advice,
            warnings,
            rows,
        }
    }

    fn sizing(&self) -> Vec<String> {
        let nodes = if self.nodes.is_empty() { self.addresses.len() } else { self.nodes.len() };
        let replicas = (nodes.div_ceil(NODES_PER_REPLICA) + 1).max(3);
        let sizes = self.mirrors.iter().filter_map(|key| self.sizes.get(key));
        let cached: u64 = sizes.clone().flatten().map(|size| size.bytes).sum();
        let memory = MIN_MEMORY
            + (nodes / (replicas - 1)) as u64 * BYTES_PER_NODE
            + cached.saturating_mul(BYTES_PER_CACHED_BYTE);
        let memory = memory.div_ceil(64 << 20) * 64;
        let mirrors = self.mirrors.len();
        let unmeasured = match sizes.filter(|size| size.is_none()).count() {
            0 => String::new(),
            count => format!(
                " Add five times the size of {count} of them, which --kubeconfig can measure."
            ),
        };
        vec![
            format!("Run {replicas} replicas. Nodes in the log: {nodes}."),
            format!(
                "Give each replica {memory} MiB of memory. Resources that it would cache: {mirrors}.{unmeasured}"
            ),
        ]
    }
}

/// Under `None` are the rows of accounts that no preset has.
fn by_preset<'a>(agents: &[&'a Row]) -> BTreeMap<Option<String>, Vec<&'a Row>> {
    let presets: BTreeMap<String, Preset> = serde_saphyr::from_str(PRESETS).unwrap_or_default();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for row in agents {
        let account = row.kind.user.strip_prefix("system:serviceaccount:");
        let preset = presets
            .iter()
            .find(|(_, preset)| preset.accounts.iter().any(|one| Some(&**one) == account));
        groups.entry(preset.map(|(name, _)| name.clone())).or_default().push(*row);
    }
    groups
}

fn hidden_by_the_policy(
    rows: &[Row],
    by_preset: &BTreeMap<Option<String>, Vec<&Row>>,
    seconds: f64,
) -> Vec<String> {
    let remedy = "log them at the level Metadata for ten minutes or more";
    if !by_preset.values().flatten().any(|row| row.is_read()) {
        return vec![format!(
            "the log has no list or watch by any agent; if the audit policy hides those, {remedy}"
        )];
    }
    let mut hidden = Vec::new();
    for (preset, rows) in by_preset {
        if let Some(preset) = preset.as_ref().filter(|_| seconds > LONGEST_WATCH_SECONDS)
            && !rows.iter().any(|row| row.kind.verb == "watch")
        {
            hidden.push(format!("the audit policy hides the watches of {preset}; {remedy}"));
        }
    }
    // Widely copied policies leave out just these.
    let of_kube_proxy = by_preset.get(&Some("kube-proxy".into())).into_iter().flatten();
    let watched = Vec::from_iter(
        of_kube_proxy.filter(|row| row.kind.verb == "watch").map(|row| &*row.kind.resource),
    );
    if seconds > LONGEST_WATCH_SECONDS && !watched.is_empty() && !watched.contains(&"services") {
        hidden.push(format!("the audit policy hides kube-proxy's watches of services; {remedy}"));
    }
    if rows.iter().all(|row| row.is_read() || row.kind.verb == "get")
        && rows.iter().any(|row| row.kind.verb == "watch")
    {
        hidden.push(format!(
            "the log has no writes, so what the watches were sent is not counted; {remedy}"
        ));
    }
    hidden
}

fn whom_to_move(by_preset: &BTreeMap<Option<String>, Vec<&Row>>, total: &Work) -> Vec<String> {
    let percent = |saved_work_seconds| Work { saved_work_seconds, ..*total }.saving().round();
    let mut advice = Vec::new();
    let mut others = BTreeMap::<_, f64>::new();
    for row in by_preset.get(&None).into_iter().flatten() {
        *others.entry(&row.kind.user).or_default() += row.work.saved_work_seconds;
    }
    for (preset, rows) in
        by_preset.iter().filter_map(|(preset, rows)| Some((preset.as_ref()?, rows)))
    {
        advice.push(match percent(rows.iter().map(|row| row.work.saved_work_seconds).sum()) {
            saved @ 1.0.. => format!("Set presets.{preset}=true. It saves {saved}% of the work."),
            _ => format!("Leave presets.{preset} off. It saves nothing here."),
        });
        if preset == "calico"
            && rows.iter().any(|row| {
                row.kind.verb == "list" && row.kind.resource.starts_with("blockaffinities.")
            })
        {
            advice.push(
                "Set presetRules=true, so that Calico's lists of block affinities do not wait."
                    .into(),
            );
        }
    }
    for (user, saved) in others
        .into_iter()
        .map(|(user, saved)| (user, percent(saved)))
        .filter(|(_, saved)| *saved >= 2.0)
    {
        advice.push(format!(
            "No preset covers {user}. Pointing it at the proxy yourself saves {saved}% of the work."
        ));
    }
    advice
}
