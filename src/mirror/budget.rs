//! How `--max-cache-bytes` is shared out.
//!
//! The shares are fixed, so that history or segments can never crowd out a store: five eighths for
//! stores, and one each for logs, retained snapshots and list segments.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

#[derive(Debug)]
pub struct Budget {
    eighth: usize,
    max_history_bytes: usize,
    stores: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "it does not fit in the memory budget; raise --max-cache-bytes, or leave it out with --no-cache"
)]
pub struct OverBudget;

/// One store's part of the budget, given back when dropped.
#[derive(Debug)]
pub struct Charge {
    stores: Arc<AtomicUsize>,
    limit: usize,
    bytes: usize,
}

impl Budget {
    pub fn new(total: usize, max_history_bytes: usize) -> Self {
        Self { eighth: total / 8, max_history_bytes, stores: Arc::default() }
    }

    pub fn segment_bytes(&self) -> usize {
        self.eighth
    }

    /// For each mirror's log, and as much again for its snapshots.
    pub fn history_bytes(&self, mirrors: usize) -> usize {
        (self.eighth / mirrors.max(1)).min(self.max_history_bytes)
    }

    pub fn for_live_store(&self) -> Charge {
        Charge { stores: self.stores.clone(), limit: self.eighth * 5, bytes: 0 }
    }

    /// A fill hits its limit first, so that a giant resource cannot push out a working mirror.
    pub fn for_fill(&self) -> Charge {
        Charge { stores: self.stores.clone(), limit: self.eighth * 5 / 10 * 9, bytes: 0 }
    }
}

impl Charge {
    pub fn set(&mut self, bytes: usize) -> Result<(), OverBudget> {
        let old = std::mem::replace(&mut self.bytes, bytes);
        if bytes <= old {
            self.stores.fetch_sub(old - bytes, Relaxed);
            return Ok(());
        }
        let total = self.stores.fetch_add(bytes - old, Relaxed) + (bytes - old);
        if total > self.limit { Err(OverBudget) } else { Ok(()) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.stores.fetch_sub(self.bytes, Relaxed);
    }
}
