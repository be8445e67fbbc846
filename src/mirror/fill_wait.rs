//! How long callers wait for a fill before they are forwarded.
//!
//! While a fill makes progress, waiting is better: forwarding a herd is the load that we exist to
//! prevent. One that brings nothing may never end, and the apiserver has an answer for its callers.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Half of the minute that the apiserver allows a request.
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_SILENCE: Duration = Duration::from_secs(8);
/// For a resource that we have had to drop before.
const MAX_WAIT_FOR_RETRY: Duration = Duration::from_secs(2);

pub struct FillWait(Mutex<Deadlines>);

struct Deadlines {
    for_the_end: Instant,
    for_progress: Instant,
}

impl Deadlines {
    fn after(wait: Duration) -> Self {
        let now = Instant::now();
        Self { for_the_end: now + wait, for_progress: now + MAX_SILENCE }
    }
}

impl FillWait {
    pub fn started() -> Self {
        Self(Mutex::new(Deadlines::after(MAX_WAIT)))
    }

    pub fn start(&self) {
        *self.0.lock() = Deadlines::after(MAX_WAIT);
    }

    pub fn start_retry(&self) {
        *self.0.lock() = Deadlines::after(MAX_WAIT_FOR_RETRY);
    }

    pub fn note_progress(&self) {
        self.0.lock().for_progress = Instant::now() + MAX_SILENCE;
    }

    pub async fn until_over(&self) {
        while let Some(deadline) = Some(self.deadline()).filter(|at| *at > Instant::now()) {
            sleep_until(deadline).await;
        }
    }

    fn deadline(&self) -> Instant {
        let deadlines = self.0.lock();
        deadlines.for_the_end.min(deadlines.for_progress)
    }
}
