//! What each rule's `limit` still allows, to each client or to all together.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

use super::{ClientKey, Rate, Slot, Slots, client::ClientScope};
use crate::rules::RuleLimit;

/// An allowance that is forgotten starts afresh.
const MAX_ALLOWANCES: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// Anyone can make these, so they have a table of their own.
const MAX_UNPROVEN_ALLOWANCES: NonZeroUsize = NonZeroUsize::new(5000).unwrap();

#[derive(PartialEq, Eq, Hash)]
struct AllowanceKey {
    /// It stands for one rule with one limit.
    rule: u64,
    /// It is `None` if all who match share the allowance.
    client: Option<Arc<ClientKey>>,
}

struct RuleAllowance {
    rate: Option<Rate>,
    slots: Slots,
}

type AllowanceTable = Mutex<LruCache<AllowanceKey, RuleAllowance>>;

pub struct RuleLimits {
    proven: AllowanceTable,
    unproven: AllowanceTable,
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
        let is_unproven = limit.per_client && matches!(client.scope, ClientScope::Connection(_));
        let table = if is_unproven { &self.unproven } else { &self.proven };
        let key = AllowanceKey { rule, client: limit.per_client.then(|| client.clone()) };
        let new = || RuleAllowance {
            rate: Rate::new(limit.qps, limit.burst),
            slots: Slots::new(limit.concurrency),
        };
        let mut allowances = table.lock();
        let allowance = allowances.get_or_insert(key, new);
        let slot = allowance.slots.take()?;
        if let Some(rate) = &allowance.rate {
            rate.take(1).ok()?;
        }
        Some(slot)
    }
}
