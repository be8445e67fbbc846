//! The rules that are in force, and what each has done.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};
use serde::Serialize;
use strum::{EnumCount, IntoEnumIterator};

use crate::rules::{Effect, Rule, Rules};

#[derive(Clone, Debug)]
pub struct LoadedRules {
    current: Arc<ArcSwap<RuleSet>>,
    /// With `--observe`, every rule is a dry run.
    observing: bool,
}

#[derive(Debug)]
pub struct RuleSet {
    pub rules: Rules,
    /// These are in the order of the rules.
    pub states: Vec<Arc<RuleState>>,
}

/// What a rule has done. It outlasts a reload that leaves its rule as it is.
#[derive(Debug)]
pub struct RuleState {
    pub rule: Arc<Rule>,
    /// Unique in this process.
    pub id: u64,
    matched: [AtomicU64; Effect::COUNT],
    changed: [AtomicU64; Effect::COUNT],
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleReport {
    name: String,
    effect: &'static str,
    dry_run: bool,
    matched: u64,
    /// In a dry run, those that it would have changed.
    changed: u64,
}

impl LoadedRules {
    pub fn new(rules: Vec<Arc<Rule>>, observing: bool) -> Self {
        Self { current: Arc::new(ArcSwap::from_pointee(RuleSet::new(rules, &[]))), observing }
    }

    pub(super) fn is_dry(&self, rule: &Rule) -> bool {
        rule.dry_run || self.observing
    }

    pub fn replace(&self, rules: Vec<Arc<Rule>>) {
        self.current.store(Arc::new(RuleSet::new(rules, &self.current().states)));
    }

    pub(super) fn current(&self) -> Arc<RuleSet> {
        self.current.load_full()
    }

    pub fn report(&self) -> Vec<RuleReport> {
        let mut reports = Vec::new();
        for state in &self.current().states {
            let effects = Effect::iter().filter(|effect| state.rule.has(*effect).is_some());
            reports.extend(effects.map(|effect| RuleReport {
                name: state.rule.name.clone(),
                effect: effect.into(),
                dry_run: self.is_dry(&state.rule),
                matched: state.matched[effect as usize].load(Relaxed),
                changed: state.changed[effect as usize].load(Relaxed),
            }));
        }
        reports
    }
}

impl RuleSet {
    fn new(rules: Vec<Arc<Rule>>, old: &[Arc<RuleState>]) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let old: HashMap<_, _> = old.iter().map(|state| (&state.rule.name, state)).collect();
        let state = |rule: &Arc<Rule>| match old.get(&rule.name) {
            Some(state) if state.rule == *rule => Arc::clone(state),
            _ => Arc::new(RuleState {
                rule: rule.clone(),
                id: IDS.fetch_add(1, Relaxed),
                matched: Default::default(),
                changed: Default::default(),
            }),
        };
        Self { states: rules.iter().map(state).collect(), rules: Rules::new(rules) }
    }
}

impl RuleState {
    pub fn note_matched(&self, effect: Effect) {
        self.matched[effect as usize].fetch_add(1, Relaxed);
    }

    pub fn note_changed(&self, effect: Effect) {
        self.changed[effect as usize].fetch_add(1, Relaxed);
    }
}

type RuleSeries = (&'static str, &'static str, fn(&RuleReport) -> Option<u64>);

const SERIES: [RuleSeries; 3] = [
    ("rule_matches", "Requests that a rule was applied to", |rule| Some(rule.matched)),
    ("rule_requests", "Requests that a rule changed", |rule| {
        (!rule.dry_run).then_some(rule.changed)
    }),
    ("rule_dry_run_requests", "Requests that a dry run would have changed", |rule| {
        rule.dry_run.then_some(rule.changed)
    }),
];

impl Collector for LoadedRules {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let reports = self.report();
        for (name, help, value) in SERIES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (rule, value) in reports.iter().filter_map(|rule| Some((rule, value(rule)?))) {
                family
                    .encode_family(&[("rule", &*rule.name), ("effect", rule.effect)])?
                    .encode_counter::<NoLabelSet, _, u64>(&value, None)?;
            }
        }
        Ok(())
    }
}
