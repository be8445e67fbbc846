//! When the mirror is next verified.

use std::time::Duration;

use tokio::time::Instant;

use crate::retry::Backoff;

#[derive(Debug)]
pub struct VerificationSchedule {
    /// With zero, no verification is due unless one is asked for.
    interval: Duration,
    due: Option<Instant>,
    is_running: bool,
    /// Each attempt lists the whole collection, so they grow as far apart as routine ones usually are.
    retries: Backoff,
    rng: fastrand::Rng,
}

impl VerificationSchedule {
    pub fn new(interval: Duration, mut rng: fastrand::Rng) -> Self {
        let retries =
            Backoff::with_seed(Duration::from_secs(1), Duration::from_secs(600), rng.u64(..));
        Self { interval, due: None, is_running: false, retries, rng }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.is_running)
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn start(&mut self) {
        self.is_running = true;
    }

    /// The wait varies, so that replicas that started together do not verify together.
    pub fn after_interval(&mut self, now: Instant) {
        let wait = self.interval.mul_f64(0.75 + self.rng.f64() / 2.0);
        self.set((!wait.is_zero()).then_some(now + wait));
    }

    pub fn forget_failures(&mut self) {
        self.retries.reset();
    }

    pub fn at_once(&mut self, now: Instant) {
        self.set(Some(now));
    }

    pub fn after_a_pause(&mut self, now: Instant) {
        let due = now + self.retries.next_pause();
        self.set(Some(due));
    }

    fn set(&mut self, due: Option<Instant>) {
        self.due = due;
        self.is_running = false;
    }
}
