//! What each rule's `limit` still allows, to each client or to all together.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

use super::{ClientKey, Rate, Slot, Slots, client::Scope};
use crate::rules::RuleLimit;

/// One that is forgotten starts afresh.
const MAX_ALLOWANCES: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// Anyone can make these, so they have a table of their own.
const MAX_UNPROVEN_ALLOWANCES: NonZeroUsize = NonZeroUsize::new(5000).unwrap();

/// By a number that stands for one rule with one limit, and whose allowance it is.
type Table = Mutex<LruCache<(u64, Option<Arc<ClientKey>>), (Option<Rate>, Slots)>>;

pub struct RuleLimits {
    proven: Table,
    unproven: Table,
}

impl Default for RuleLimits {
    fn default() -> Self {
        let table = |size| Mutex::new(LruCache::sparse(size));
        Self { proven: table(MAX_ALLOWANCES), unproven: table(MAX_UNPROVEN_ALLOWANCES) }
    }
}

impl RuleLimits {
    /// `None` if the request is over the limit. It then uses up nothing.
    pub fn admit(&self, rule: u64, limit: RuleLimit, client: &Arc<ClientKey>) -> Option<Slot> {
        let is_unproven = limit.per_client && matches!(client.scope, Scope::Connection(_));
        let mut allowances = if is_unproven { &self.unproven } else { &self.proven }.lock();
        let new = || (Rate::new(limit.qps, limit.burst), Slots::new(limit.concurrency));
        let (rate, slots) =
            allowances.get_or_insert((rule, limit.per_client.then(|| client.clone())), new);
        slots.take().filter(|_| rate.as_ref().is_none_or(|rate| rate.take(1).is_ok()))
    }
}
