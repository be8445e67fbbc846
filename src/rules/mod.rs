//! The `rules` of the config file, and which of them a request matches. Nothing here does I/O.
//!
//! A rule may only tighten a limit or weaken the caller's own answers, never grant anything, because
//! a User-Agent is the caller's to choose.

mod index;
mod matcher;
mod parse;
#[cfg(test)]
mod tests;
pub mod values;

use std::{sync::Arc, time::Duration};

use strum::IntoEnumIterator;

use self::{index::RuleIndex, matcher::Matcher};
pub use self::{
    matcher::{Attributes, Glob},
    parse::parse,
};
use crate::api::noise::Noise;

#[derive(Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    matcher: Matcher,
    /// Count the requests that it would change, and change none.
    pub dry_run: bool,
    /// How long before a consistent read a write may have finished, and still be missing from it.
    pub max_age: Option<Duration>,
    /// The same for a GET. It is apart, because some callers are safe only while their GETs are fresh.
    pub get_max_age: Option<Duration>,
    pub limit: Option<RuleLimit>,
    pub reject: Option<bool>,
    pub compress_watches: Option<bool>,
    pub omit_managed_fields: Option<bool>,
    pub skip_updates: Option<Vec<Noise>>,
}

/// For each number, 0 is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RuleLimit {
    pub qps: f64,
    pub burst: u32,
    pub concurrency: usize,
    /// Whether each client has this limit to itself. If not, all who match share it.
    pub per_client: bool,
}

/// The effects are listed in the order in which they are applied.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumIter, strum::EnumCount,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Effect {
    Reject,
    Limit,
    MaxAge,
    GetMaxAge,
    SkipUpdates,
    Omit,
    CompressWatches,
}

impl Rule {
    /// `Some(false)` if it turns the effect off, which exempts its callers from later rules.
    pub fn has(&self, effect: Effect) -> Option<bool> {
        match effect {
            Effect::Reject => self.reject,
            Effect::Limit => self.limit.map(|limit| limit != RuleLimit::default()),
            Effect::MaxAge => self.max_age.map(|age| !age.is_zero()),
            Effect::GetMaxAge => self.get_max_age.map(|age| !age.is_zero()),
            Effect::SkipUpdates => self.skip_updates.as_ref().map(|kinds| !kinds.is_empty()),
            Effect::Omit => self.omit_managed_fields,
            Effect::CompressWatches => self.compress_watches,
        }
    }
}

/// What applies to one request, each with the position of its rule. For each effect, that is the first
/// matching rule that has it, after any dry runs that come before that rule.
pub type Effects = Vec<(Effect, usize)>;

#[derive(Debug)]
pub struct Rules {
    rules: Vec<Arc<Rule>>,
    index: RuleIndex,
}

impl Rules {
    pub fn new(rules: Vec<Arc<Rule>>) -> Self {
        let index = RuleIndex::new(rules.iter().map(|rule| &rule.matcher));
        Self { rules, index }
    }

    pub fn effects_on(&self, request: &Attributes<'_>) -> Effects {
        let mut matching = self.index.candidates(request);
        matching.retain(|&position| self.rules[position].matcher.matches(request));
        let mut effects = Vec::new();
        for effect in Effect::iter() {
            for &position in &matching {
                let rule = &self.rules[position];
                let Some(is_on) = rule.has(effect) else { continue };
                if is_on {
                    effects.push((effect, position));
                }
                if !rule.dry_run {
                    break;
                }
            }
        }
        effects
    }
}
