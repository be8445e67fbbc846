//! What each rule's `limit` still allows, to each client or to all together.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

use super::{ClientKey, Rate, Slot, Slots};
use crate::rules::RuleLimit;

/// One that is forgotten starts again with a full bucket.
const MAX_ALLOWANCES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

/// A number that stands for one rule with one limit, and whose allowance it is.
type Key = (u64, Option<Arc<ClientKey>>);

pub struct RuleLimits(Mutex<LruCache<Key, (Option<Rate>, Slots)>>);

impl Default for RuleLimits {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_ALLOWANCES)))
    }
}

impl RuleLimits {
    /// `None` if the request is over the limit. It then uses up nothing.
    pub fn admit(&self, rule: u64, limit: RuleLimit, client: &Arc<ClientKey>) -> Option<Slot> {
        let mut allowances = self.0.lock();
        let new = || (Rate::new(limit.qps, limit.burst), Slots::new(limit.concurrency));
        let (rate, slots) =
            allowances.get_or_insert((rule, limit.per_client.then(|| client.clone())), new);
        slots.take().filter(|_| rate.as_ref().is_none_or(|rate| rate.take(1).is_ok()))
    }
}
