//! What callers want of a mirror's probes, and so when the next one is due.

use std::time::Duration;

use tokio::time::Instant;

/// The least time between probes. The apiserver asks etcd for progress only every 100 ms, and those
/// who wait for a witness wait much longer anyway.
const PROBE_SPACING: Duration = Duration::from_millis(50);
const WITNESS_PROBE_SPACING: Duration = Duration::from_millis(200);

/// Witnesses that are wanted this close together are kept open in between.
const STEADY_GAP: Duration = Duration::from_secs(2);

/// Proofs run ahead for this long after the last caller who made that worth while.
const RUN_AHEAD_FOR: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// Somebody needs a probe that is sent after this, and expects the mirror to get there soon.
    probe_after: Option<Instant>,
    /// The same, for somebody who needs a witness too.
    witness_after: Option<Instant>,
    keep_witness_until: Option<Instant>,
    /// A probe every so often, until some time, though nobody is waiting.
    ahead: Option<(Duration, Instant)>,
}

impl Wanted {
    /// A proof is one period and one wait for a witness old when the next replaces it. That wait is
    /// at most 1.35 s, so this keeps a `max-age` of 2.25 s or more without a break.
    pub fn period_for(max_age: Duration) -> Duration {
        max_age.mul_f64(0.4).max(WITNESS_PROBE_SPACING)
    }

    pub fn ask(&mut self, since: Instant, witness: bool) {
        if !witness {
            return self.probe_after = self.probe_after.max(Some(since));
        }
        if self.witness_after.is_some_and(|earlier| since - earlier < STEADY_GAP) {
            self.keep_witness_until = self.keep_witness_until.max(Some(since + STEADY_GAP));
        }
        self.witness_after = self.witness_after.max(Some(since));
    }

    /// Of several periods, the shortest counts until its own time is over.
    pub fn run_ahead(&mut self, period: Duration, now: Instant) {
        if self.ahead_period(now).is_none_or(|current| period <= current) {
            self.ahead = Some((period, now + RUN_AHEAD_FOR));
        }
    }

    /// Those who waited for the witness have gone other ways.
    pub fn forget_witness(&mut self) {
        self.witness_after = None;
        self.keep_witness_until = None;
    }

    /// `last` is when the last probe, or the fill, was sent.
    pub fn next_probe(&self, last: Instant, now: Instant) -> Option<Instant> {
        // The clock must have moved on, or the probe could not be told from one sent just before.
        let after = |since: Option<Instant>, spacing| {
            let since = since.filter(|since| *since >= last)?;
            Some((last + spacing).max(since + Duration::from_nanos(1)))
        };
        let due = [
            after(self.probe_after, PROBE_SPACING),
            after(self.witness_after, WITNESS_PROBE_SPACING),
            self.ahead_period(now).map(|period| last + period),
        ];
        due.into_iter().flatten().min()
    }

    pub fn needs_witness(&self, proven_at: Instant) -> bool {
        self.witness_after >= Some(proven_at)
    }

    pub fn keeps_witness(&self, now: Instant) -> bool {
        self.keep_witness_until > Some(now)
    }

    pub fn ahead_period(&self, now: Instant) -> Option<Duration> {
        self.ahead.filter(|(_, until)| now < *until).map(|(period, _)| period)
    }
}
