//! The answers that are kept for callers under a rule's `get-max-age`.

use std::{sync::Arc, time::Duration};

use lru::LruCache;

use super::Answer;
use crate::api::get::Variant;

pub const MAX_BYTES: usize = 32 << 20;

/// What an entry costs beyond its body and its variant: headers, allocations and its slot.
const OVERHEAD: usize = 1024;

pub struct KeptAnswers {
    /// Each has the `get-max-age` of the caller who fetched it.
    answers: LruCache<Variant, (Arc<Answer>, Duration)>,
    bytes: usize,
}

impl Default for KeptAnswers {
    fn default() -> Self {
        Self { answers: LruCache::unbounded(), bytes: 0 }
    }
}

impl KeptAnswers {
    pub fn get(&mut self, variant: &Variant) -> Option<&Arc<Answer>> {
        self.answers.get(variant).map(|(answer, _)| answer)
    }

    pub fn keep(&mut self, variant: &Variant, answer: Arc<Answer>, age: Duration) {
        // Answers can overtake each other.
        if self.get(variant).is_some_and(|kept| kept.sent_at > answer.sent_at) {
            return;
        }
        self.bytes += weight(variant, &answer);
        if let Some((replaced, _)) = self.answers.put(variant.clone(), (answer, age)) {
            self.bytes -= weight(variant, &replaced);
        }
        while self.bytes > MAX_BYTES
            && let Some((variant, (evicted, _))) = self.answers.pop_lru()
        {
            self.bytes -= weight(&variant, &evicted);
        }
    }

    /// Frees the answers that have grown too old.
    pub fn sweep(&mut self) {
        self.answers.retain(|_, (answer, age)| answer.sent_at.elapsed() < *age);
        self.bytes =
            self.answers.iter().map(|(variant, (answer, _))| weight(variant, answer)).sum();
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn weight(variant: &Variant, answer: &Answer) -> usize {
    variant.bytes() + answer.bytes() + OVERHEAD
}
