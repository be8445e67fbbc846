//! How long a client has lately waited for witnesses.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::DecayingSum;

/// Calico starts a node's pods one at a time, and gives each 90 s including its time in the queue.
/// So 110 waits of a second are too many. A balancer may spread them over three replicas, each of
/// which sees only a third.
const MAX_WAITED: Duration = Duration::from_secs(10);
const HORIZON: Duration = Duration::from_secs(60);

/// The time waited, and when the last wait ended.
#[derive(Debug)]
pub struct Waits(Mutex<(DecayingSum, Instant)>);

impl Default for Waits {
    fn default() -> Self {
        Self(Mutex::new((DecayingSum::new(HORIZON, Instant::now()), Instant::now())))
    }
}

impl Waits {
    /// Records a wait that ends now. Waits that overlap count once.
    pub fn record(&self, started: Instant) {
        let (waited, last_ended) = &mut *self.0.lock();
        let now = Instant::now();
        waited.add((now - started.max(*last_ended)).as_secs_f64(), now);
        *last_ended = now;
    }

    pub fn are_too_long(&self) -> bool {
        self.0.lock().0.sum(Instant::now()) > MAX_WAITED.as_secs_f64()
    }
}
