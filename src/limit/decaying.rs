//! A sum that forgets.

use std::time::Duration;

use tokio::time::Instant;

/// What was added counts for less as it ages: after one horizon, for about a third.
#[derive(Clone, Copy, Debug)]
pub struct DecayingSum {
    horizon: Duration,
    sum: f64,
    at: Instant,
}

impl DecayingSum {
    pub fn new(horizon: Duration, now: Instant) -> Self {
        Self { horizon, sum: 0.0, at: now }
    }

    pub fn add(&mut self, amount: f64, now: Instant) {
        self.sum = self.sum(now) + amount;
        self.at = self.at.max(now);
    }

    pub fn sum(&self, now: Instant) -> f64 {
        self.sum * (-now.saturating_duration_since(self.at).div_duration_f64(self.horizon)).exp()
    }

    /// If amounts come steadily, how much comes each second.
    pub fn per_second(&self, now: Instant) -> f64 {
        self.sum(now) / self.horizon.as_secs_f64()
    }
}
