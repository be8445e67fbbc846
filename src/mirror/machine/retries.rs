//! How long to pause after each kind of failure.

use std::time::Duration;

use crate::retry::Backoff;

/// A fill that fails this often in a row is given up, so that callers get the apiserver's own answer.
const MAX_FILL_FAILURES: u32 = 4;

#[derive(Debug)]
pub struct Retries {
    /// Something has failed since a watch last ran well. The first failure is retried at once.
    has_failed: bool,
    fill_failures: u32,
    reconnects: Backoff,
    /// These grow further, because each reads the whole collection.
    refills: Backoff,
    drops: Backoff,
}

impl Retries {
    pub fn new(rng: &mut fastrand::Rng) -> Self {
        let first = Duration::from_millis(100);
        let longest = Duration::from_secs(32);
        Self {
            has_failed: false,
            fill_failures: 0,
            reconnects: Backoff::with_seed(first, Duration::from_secs(3), rng.u64(..)),
            refills: Backoff::with_seed(first, longest, rng.u64(..)),
            drops: Backoff::with_seed(Duration::from_secs(1), longest, rng.u64(..)),
        }
    }

    /// Returns whether it is the first since a watch last ran well.
    pub fn note_failure(&mut self) -> bool {
        !std::mem::replace(&mut self.has_failed, true)
    }

    pub fn note_healthy_watch(&mut self) {
        self.has_failed = false;
        self.reconnects.reset();
        self.refills.reset();
        self.drops.reset();
    }

    /// Returns whether to give up. Once we have, one more failure is enough to do so again.
    pub fn note_failed_fill(&mut self) -> bool {
        self.fill_failures = self.fill_failures.saturating_add(1);
        self.fill_failures >= MAX_FILL_FAILURES
    }

    pub fn note_fill(&mut self) {
        self.fill_failures = 0;
    }

    pub fn before_reconnect(&mut self) -> Duration {
        self.reconnects.next_pause()
    }

    pub fn before_refill(&mut self) -> Duration {
        self.refills.next_pause()
    }

    /// For a resource that the apiserver refuses us. Asking again costs next to nothing.
    pub fn after_refusal(&mut self) -> Duration {
        self.drops.next_pause()
    }

    pub fn after_failed_fills(&mut self) -> Duration {
        5 * self.drops.next_pause()
    }

    /// Another try may read and discard a whole budget of bytes.
    pub fn after_overflow(&mut self) -> Duration {
        30 * self.drops.next_pause()
    }
}
