//! The one policy for trying again: pauses that double, with jitter.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// The pauses after a run of failures. They double from `first` to `longest`, and each is shortened by up
/// to half, so that replicas and relays that failed together do not try again together.
#[derive(Debug)]
pub struct Backoff {
    policy: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self::with_seed(first, longest, fastrand::u64(..))
    }

    /// The same seed gives the same pauses.
    pub fn with_seed(first: Duration, longest: Duration, seed: u64) -> Self {
        // backon's jitter lengthens a pause, by up to the pause itself.
        let policy = ExponentialBuilder::new()
            .with_min_delay(first / 2)
            .with_max_delay(longest / 2)
            .with_jitter()
            .with_jitter_seed(seed)
            .without_max_times();
        Self { policy, pauses: policy.build() }
    }

    /// For a listener that cannot accept, mostly for want of file descriptors. Connections wait in
    /// its backlog meanwhile, so the pauses are short.
    pub fn for_accepting() -> Self {
        Self::new(Duration::from_millis(2), Duration::from_millis(50))
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or_default()
    }

    /// Waits out the next pause.
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    /// An attempt has succeeded, so the next pause is the first again.
    pub fn reset(&mut self) {
        self.pauses = self.policy.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seconds;

    #[test]
    fn pauses_double_up_to_the_longest_and_start_again_after_a_success() {
        for seed in 0..100 {
            let mut backoff = Backoff::with_seed(seconds(2), seconds(10), seed);
            for limit in [2, 4, 8, 10, 10].map(seconds) {
                assert!((limit / 2..=limit).contains(&backoff.next_pause()));
            }
            backoff.reset();
            assert!(backoff.next_pause() <= seconds(2));
        }
    }
}
