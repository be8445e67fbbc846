//! A cap on things that stay open, with no queue.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

#[derive(Debug)]
pub struct Slots {
    taken: Arc<AtomicUsize>,
    limit: AtomicUsize,
}

/// Frees its place when dropped.
#[derive(Debug)]
pub struct Slot {
    taken: Arc<AtomicUsize>,
}

impl Slots {
    /// A limit of 0 is none.
    pub fn new(limit: usize) -> Self {
        Self { taken: Arc::default(), limit: limit.into() }
    }

    /// What is open stays open.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn take(&self) -> Option<Slot> {
        let limit = self.limit.load(Relaxed);
        let taken = self.taken.fetch_update(Relaxed, Relaxed, |taken| {
            (limit == 0 || taken < limit).then(|| taken + 1)
        });
        taken.ok().map(|_| Slot { taken: self.taken.clone() })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.taken.fetch_sub(1, Relaxed);
    }
}
