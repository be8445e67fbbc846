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
    /// Of the stores' share: what live mirrors hold, and what fills have read so far.
    live: Arc<AtomicUsize>,
    filling: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "it does not fit in the memory budget; raise --max-cache-bytes, or leave it out with --no-cache"
)]
pub struct OverBudget;

/// One store's part of the budget, given back when dropped.
#[derive(Debug)]
pub struct Charge {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    pub fn new(total: usize, max_history_bytes: usize) -> Self {
        Self { eighth: total / 8, max_history_bytes, live: Arc::default(), filling: Arc::default() }
    }

    pub fn segment_bytes(&self) -> usize {
        self.eighth
    }

    /// For the old objects that only unfinished responses still hold. It is on top of the shares.
    pub fn pinned_bytes(&self) -> usize {
        (2 * self.eighth).max(64 << 20)
    }

    /// For each mirror's log, and as much again for its snapshots.
    pub fn history_bytes(&self, mirrors: usize) -> usize {
        (self.eighth / mirrors.max(1)).min(self.max_history_bytes)
    }

    pub fn for_live_store(&self) -> Charge {
        Charge { total: self.live.clone(), bytes: 0 }
    }

    /// Whether the live mirrors alone hold too much.
    pub fn is_exceeded(&self) -> bool {
        self.live.load(Relaxed) > self.eighth * 5
    }

    /// Whether something new may take `bytes`. It must leave a tenth of what is free, so that it
    /// cannot push out a working mirror.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let used = self.live.load(Relaxed) + self.filling.load(Relaxed);
        bytes <= (self.eighth * 5).saturating_sub(used) / 10 * 9
    }

    /// A function that a fill calls with all that it holds. That is given back when it is dropped.
    pub fn for_fill(&self) -> impl FnMut(usize) -> Result<(), OverBudget> {
        let mut charge = Charge { total: self.filling.clone(), bytes: 0 };
        move |bytes| {
            charge.set(0);
            self.has_room_for(bytes).then(|| charge.set(bytes)).ok_or(OverBudget)
        }
    }
}

impl Charge {
    pub fn set(&mut self, bytes: usize) {
        let old = std::mem::replace(&mut self.bytes, bytes);
        if bytes != old {
            self.total.fetch_add(bytes.wrapping_sub(old), Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
