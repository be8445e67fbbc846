//! How `--max-cache-bytes` is shared out.
//!
//! The shares are fixed, so that history or segments can never crowd out a store: five eighths for
//! stores, and one each for logs, retained snapshots and list segments.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

#[derive(Clone, Debug)]
pub struct Budget {
    eighth: usize,
    max_history_bytes: usize,
    /// Of the stores' share: what live mirrors hold, and what fills have read so far.
    live: Arc<AtomicUsize>,
    filling: Arc<AtomicUsize>,
    logs: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "it does not fit in the memory budget; raise --max-cache-bytes, or leave it out with --no-cache"
)]
pub struct OverBudget;

/// One store's or one log's part of the budget, given back when dropped.
#[derive(Debug)]
pub struct Charge {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    pub fn new(total: usize, max_history_bytes: usize) -> Self {
        Self {
            eighth: total / 8,
            max_history_bytes,
            live: Arc::default(),
            filling: Arc::default(),
            logs: Arc::default(),
        }
    }

    pub fn segment_bytes(&self) -> usize {
        self.eighth
    }

    /// For the old objects that only unfinished responses still hold. It is on top of the shares.
    pub fn pinned_bytes(&self) -> usize {
        (2 * self.eighth).max(64 << 20)
    }

    /// The most that one log may hold, while the others leave room.
    pub fn max_log_bytes(&self) -> usize {
        self.eighth.min(self.max_history_bytes)
    }

    /// What each log keeps when together they hold too much, by how fast each has lately grown.
    ///
    /// A quarter is shared equally, so that no flood can take a quiet resource's history. An eighth is
    /// left free, so that the logs are not trimmed again at the next event.
    pub fn log_shares(&self, demands: &[f64]) -> Vec<usize> {
        let total = demands.iter().sum::<f64>();
        let equal = 1.0 / demands.len() as f64;
        let part =
            |demand: f64| 0.25 * equal + 0.75 * if total > 0.0 { demand / total } else { equal };
        demands.iter().map(|demand| (self.eighth as f64 * 0.875 * part(*demand)) as usize).collect()
    }

    pub fn snapshot_share(&self, mirrors: usize) -> usize {
        self.eighth / mirrors.max(1)
    }

    pub fn for_log(&self) -> Charge {
        Charge { total: self.logs.clone(), bytes: 0 }
    }

    pub fn logs_exceed_it(&self) -> bool {
        self.logs.load(Relaxed) > self.eighth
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

    pub fn for_fill(&self) -> FillCharge {
        FillCharge {
            budget: self.clone(),
            charge: Charge { total: self.filling.clone(), bytes: 0 },
        }
    }
}

/// The part of the budget that something being read from upstream holds, given back when dropped.
#[derive(Debug)]
pub struct FillCharge {
    budget: Budget,
    charge: Charge,
}

impl FillCharge {
    /// `bytes` is all that it holds now.
    pub fn set(&mut self, bytes: usize) -> Result<(), OverBudget> {
        self.charge.set(0);
        self.budget.has_room_for(bytes).then(|| self.charge.set(bytes)).ok_or(OverBudget)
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
