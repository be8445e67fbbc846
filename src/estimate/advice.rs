//! What to install to get the saving, in words and as Helm values.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    EstimateSettings,
    report::{EstimateRow, LogSummary},
};
use crate::{
    api::{
        identity::{SERVICE_ACCOUNT_PREFIX, service_account},
        resource::{Resource, is_dns_subdomain},
    },
    mirror::Policy,
    traffic::Work,
};

const PRESETS: &str = include_str!("../../deploy/helm/kube-levee/files/presets.yaml");

/// These four come from the sizing table in docs/performance.md.
const NODES_PER_REPLICA: usize = 4600;
const BYTES_PER_NODE: u64 = 2 * (47 << 10);
const BYTES_PER_CACHED_BYTE: u64 = 5;
const MIN_MEMORY: u64 = 128 << 20;

/// The chart's default.
const USUAL_LIMIT_MEBIBYTES: u64 = 4096;

#[derive(Default)]
pub struct Advice {
    pub lines: Vec<String>,
    /// `None` if the chart can enrol none of the callers that are worth it.
    pub values: Option<HelmValues>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HelmValues {
    enroll: EnrollValues,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    presets: BTreeMap<String, bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    preset_rules: Option<bool>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    extra_resources: BTreeSet<String>,
    replicas: usize,
    resources: Value,
}

#[derive(Debug, Default, Serialize)]
struct EnrollValues {
    enabled: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    accounts: Vec<String>,
}

#[derive(Deserialize)]
struct Preset {
    accounts: Vec<String>,
}

/// The rows of the callers who would use the proxy.
#[derive(Default)]
pub struct AgentRows<'a> {
    pub by_preset: BTreeMap<String, Vec<&'a EstimateRow>>,
    /// Those that no preset covers.
    by_user: BTreeMap<&'a str, Vec<&'a EstimateRow>>,
}

impl<'a> AgentRows<'a> {
    pub fn among(rows: &'a [EstimateRow], settings: &EstimateSettings) -> Self {
        let presets: BTreeMap<String, Preset> = serde_saphyr::from_str(PRESETS).unwrap_or_default();
        let mut agents = Self::default();
        for row in rows {
            if !settings.would_use_the_proxy(&row.kind.user, &row.kind.user_agent) {
                continue;
            }
            match presets.iter().find(|(_, preset)| preset.covers(&row.kind.user)) {
                Some((name, _)) => agents.by_preset.entry(name.clone()).or_default().push(row),
                None => agents.by_user.entry(&row.kind.user).or_default().push(row),
            }
        }
        agents
    }

    /// The part of the whole saving that these rows earn. The mirrors' upkeep is in no row, so all share it.
    fn percent_saved(&self, rows: &[&EstimateRow], total: &Work) -> f64 {
        let own: f64 = rows.iter().map(|row| row.work.saved_work_seconds).sum();
        let of_all: f64 = self.all().map(|row| row.work.saved_work_seconds.max(0.0)).sum();
        (total.saving() * own / of_all).round()
    }

    pub fn all(&self) -> impl Iterator<Item = &'a EstimateRow> {
        self.by_preset.values().chain(self.by_user.values()).flatten().copied()
    }
}

impl Preset {
    fn covers(&self, user: &str) -> bool {
        let Some(account) = user.strip_prefix(SERVICE_ACCOUNT_PREFIX) else { return false };
        self.accounts.iter().any(|one| one == account)
    }
}

impl Advice {
    pub fn on(log: &LogSummary<'_>, agents: &AgentRows<'_>) -> Self {
        let mut values = HelmValues::default();
        let mut lines = choose_presets(agents, &log.total, &mut values);
        lines.extend(choose_accounts(agents, &log.total, &mut values));
        lines.extend(choose_sizes(log, &mut values));
        values.enroll.enabled = !values.presets.is_empty() || !values.enroll.accounts.is_empty();
        Self { lines, values: values.enroll.enabled.then_some(values) }
    }
}

fn choose_presets(agents: &AgentRows<'_>, total: &Work, values: &mut HelmValues) -> Vec<String> {
    let mut lines = Vec::new();
    for (preset, rows) in &agents.by_preset {
        let saved = agents.percent_saved(rows, total);
        if saved < 1.0 {
            lines.push(format!("Leave presets.{preset} off. It saves nothing here."));
            continue;
        }
        lines.push(format!("Set presets.{preset}=true. It saves {saved}% of the work."));
        values.presets.insert(preset.clone(), true);
        let lists_affinities = rows
            .iter()
            .any(|row| row.is_list() && row.kind.resource.starts_with("blockaffinities."));
        if preset == "calico" && lists_affinities {
            lines.push(
                "Set presetRules=true, so that Calico's lists of block affinities do not wait."
                    .into(),
            );
            values.preset_rules = Some(true);
        }
    }
    lines
}

fn choose_accounts(agents: &AgentRows<'_>, total: &Work, values: &mut HelmValues) -> Vec<String> {
    let mut lines = Vec::new();
    for (user, rows) in &agents.by_user {
        let saved = agents.percent_saved(rows, total);
        if saved < 2.0 {
            continue;
        }
        let how = match service_account(user) {
            Some((namespace, name)) => {
                values.enroll.accounts.push(format!("{namespace}:{name}"));
                "Naming it in enroll.accounts"
            }
            None => "Pointing it at the proxy yourself",
        };
        lines.push(format!("No preset covers {user}. {how} saves {saved}% of the work."));
        let absorbed = rows.iter().filter(|row| row.is_read() && row.work.absorbed > 0);
        let resources = absorbed.map(|row| &row.kind.resource).filter(|name| needs_a_grant(name));
        values.extra_resources.extend(resources.cloned());
    }
    lines
}

/// `enroll.accounts` lets the replicas read only the built-in resources that they cache by default.
fn needs_a_grant(name: &str) -> bool {
    let (plural, group) = name.split_once('.').unwrap_or((name, ""));
    let resource = Resource::new(group, "", plural);
    is_dns_subdomain(name) && !(resource.is_builtin() && Policy::default().allows(&resource))
}

fn choose_sizes(log: &LogSummary<'_>, values: &mut HelmValues) -> [String; 2] {
    let LogSummary { nodes, mirror_sizes, .. } = log;
    // The other replicas must be able to carry every node while one is away.
    let replicas = (nodes.div_ceil(NODES_PER_REPLICA) + 1).max(3);
    let nodes_of_each = (nodes / (replicas - 1)) as u64;
    let cached_bytes: u64 = mirror_sizes.iter().flatten().map(|size| size.bytes).sum();
    let bytes = MIN_MEMORY
        + nodes_of_each * BYTES_PER_NODE
        + cached_bytes.saturating_mul(BYTES_PER_CACHED_BYTE);
    let mebibytes = bytes.div_ceil(1 << 20).next_multiple_of(64);
    values.replicas = replicas;
    values.resources = json!({ "requests": { "memory": format!("{mebibytes}Mi") } });
    if mebibytes > USUAL_LIMIT_MEBIBYTES {
        values.resources["limits"] = json!({ "memory": format!("{mebibytes}Mi") });
    }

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
