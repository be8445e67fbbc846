//! A token bucket on tokio's clock, so that tests can pause it.

use std::{num::NonZeroU32, time::Duration};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};

#[derive(Debug)]
pub struct Rate {
    limiter: RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<std::time::Instant>>,
    burst: NonZeroU32,
}

impl Rate {
    /// `None`, for no limit, if either is 0.
    pub fn new(per_second: f64, burst: u32) -> Option<Self> {
        let burst = NonZeroU32::new(burst)?;
        let period = Duration::try_from_secs_f64(1.0 / per_second).ok()?;
        // governor multiplies the two, in 64 bits of nanoseconds.
        let period = period.min(Duration::from_nanos(u64::MAX / 4 / u64::from(burst.get())));
        let quota = Quota::with_period(period)?.allow_burst(burst);
        Some(Self { limiter: RateLimiter::direct_with_clock(quota, TokioClock), burst })
    }

    /// On failure, how long until there will be enough.
    pub fn take(&self, cost: u32) -> Result<(), Duration> {
        // A cost above the burst could never be paid.
        let cost = NonZeroU32::new(cost).map_or(NonZeroU32::MIN, |cost| cost.min(self.burst));
        match self.limiter.check_n(cost) {
            Ok(Err(not_until)) => Err(not_until.wait_time_from(TokioClock.now())),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct TokioClock;

impl Clock for TokioClock {
    type Instant = std::time::Instant;

    fn now(&self) -> Self::Instant {
        tokio::time::Instant::now().into()
    }
}
