//! The `rules` of the config file, and which of them a request matches. Nothing here does I/O.
//!
//! A rule may only tighten a limit or weaken the caller's own answers, never grant anything, because
//! a User-Agent is the caller's to choose.

mod matcher;
mod parse;
#[cfg(test)]
mod tests;

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;

use self::matcher::Matcher;
pub use self::{matcher::Attributes, parse::parse};

/// Callers choose some attributes, so there is a limit on the kinds of request that are remembered.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

#[derive(Debug)]
pub struct Rule {
    pub name: String,
    matcher: Matcher,
    /// How long before a consistent read a write may have finished, and still be missing from it.
    pub max_age: Option<Duration>,
}

/// For each effect, the first matching rule that has it.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    pub max_age: Option<(Arc<Rule>, Duration)>,
}

#[derive(Debug)]
pub struct Rules {
    rules: Vec<Arc<Rule>>,
    /// By a secret 128-bit hash of the attributes, so that a request's cost does not grow with the
    /// number of rules, nor an entry with the length of a User-Agent.
    remembered: Mutex<LruCache<[u64; 2], Effects>>,
    hashers: [RandomState; 2],
}

impl Rules {
    pub fn new(rules: Vec<Arc<Rule>>) -> Self {
        Self {
            rules,
            remembered: Mutex::new(LruCache::sparse(MAX_REMEMBERED)),
            hashers: Default::default(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter()
    }

    pub fn effects_on(&self, request: &Attributes<'_>) -> Effects {
        if self.rules.is_empty() {
            return Effects::default();
        }
        let key = self.hashers.each_ref().map(|hasher| hasher.hash_one(request));
        if let Some(effects) = self.remembered.lock().get(&key) {
            return effects.clone();
        }
        let mut matching = self.iter().filter(|rule| rule.matcher.matches(request));
        let effects =
            Effects { max_age: matching.find_map(|rule| Some((rule.clone(), rule.max_age?))) };
        self.remembered.lock().put(key, effects.clone());
        effects
    }
}
