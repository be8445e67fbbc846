//! How many requests the apiserver can take at once: additive increase, multiplicative decrease.

use std::time::Duration;

use tokio::time::Instant;

const MIN_LIMIT: f64 = 2.0;

/// Kubernetes' own objective for a call on one object.
const SLOW: Duration = Duration::from_secs(1);

/// After this long without a cut, the limit grows by one with each answer, not with each round.
const CALM: Duration = Duration::from_secs(10);

/// An apiserver that has just started is filling its caches. The limit opens up over this time.
const RAMP: Duration = Duration::from_secs(30);
const RAMP_START: f64 = 8.0;

/// What an answer says about the apiserver's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// It answered 429 because it is overloaded as a whole.
    Rejected,
    /// Its Priority and Fairness answered 429, which is about the caller's flow and no other.
    FlowRejected,
    /// It answered a request that should be quick.
    Timed,
    /// It answered a request whose time says nothing, such as a list.
    Untimed,
}

#[derive(Debug)]
pub struct AdaptiveLimit {
    limit: f64,
    max: f64,
    /// Requests sent before this ran under a limit that has been cut already.
    cut_at: Option<Instant>,
    recovered_at: Option<Instant>,
    /// When the last request that was answered quickly was sent.
    quick_at: Option<Instant>,
}

impl AdaptiveLimit {
    pub fn new(max: usize) -> Self {
        Self {
            limit: max as f64,
            max: max as f64,
            cut_at: None,
            recovered_at: None,
            quick_at: None,
        }
    }

    pub fn get(&self, now: Instant) -> usize {
        let opened =
            self.recovered_at.map_or(1.0, |at| now.duration_since(at).div_duration_f64(RAMP));
        self.limit.min(RAMP_START + opened * self.max) as usize
    }

    /// For a flow that has just been rejected while it had `in_flight` requests upstream.
    pub fn starting_at(in_flight: usize, max: usize) -> Self {
        Self { limit: in_flight.min(max) as f64, ..Self::new(max) }
    }

    pub fn is_at_its_maximum(&self) -> bool {
        self.limit >= self.max
    }

    pub fn handle_recovery(&mut self, at: Instant) {
        self.recovered_at = Some(at);
    }

    /// `in_flight` leaves out the requests of this answer's own client.
    pub fn handle_answer(
        &mut self,
        signal: Signal,
        sent_at: Instant,
        now: Instant,
        in_flight: usize,
    ) {
        // Slowness is not ours to cure under light load, or if a later request was quick: then it is
        // one resource, one webhook or one flow that is slow.
        let is_slow = now.duration_since(sent_at) > SLOW;
        let is_shared = in_flight * 2 >= self.get(now) && self.quick_at <= Some(sent_at);
        if !is_slow && !matches!(signal, Signal::Rejected | Signal::FlowRejected) {
            self.quick_at = self.quick_at.max(Some(sent_at));
        }
        let factor = match signal {
            Signal::Rejected => 0.7,
            Signal::FlowRejected => return,
            Signal::Timed if is_slow && is_shared => 0.9,
            _ => {
                let calm = self.cut_at.is_none_or(|at| now.duration_since(at) > CALM);
                let growth = if calm { 1.0 } else { 1.0 / self.limit };
                self.limit = self.max.min(self.limit + growth);
                return;
            }
        };
        if self.cut_at.is_none_or(|cut_at| sent_at >= cut_at) {
            self.limit = (self.get(now) as f64 * factor).max(MIN_LIMIT.min(self.max));
            self.cut_at = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(1);

    #[test]
    fn a_burst_of_rejections_cuts_once_and_successes_restore() {
        let mut limit = AdaptiveLimit::new(100);
        let start = Instant::now();
        (0..50).for_each(|_| limit.handle_answer(Signal::Rejected, start, start + TICK, 100));
        assert_eq!(limit.get(start), 70);
        limit.handle_answer(Signal::Rejected, start + TICK, start + 2 * TICK, 70);
        assert_eq!(limit.get(start), 49);
        (0..5000).for_each(|_| limit.handle_answer(Signal::Timed, start, start + TICK, 10));
        assert_eq!(limit.get(start), 100);
    }

    #[test]
    fn slowness_counts_only_under_load_and_for_quick_requests() {
        let mut limit = AdaptiveLimit::new(100);
        let start = Instant::now();
        limit.handle_answer(Signal::Timed, start, start + 2 * SLOW, 3);
        limit.handle_answer(Signal::Untimed, start, start + 2 * SLOW, 100);
        assert_eq!(limit.get(start), 100);
        limit.handle_answer(Signal::Timed, start, start + 2 * SLOW, 100);
        assert_eq!(limit.get(start), 90);
    }

    #[test]
    fn slowness_does_not_count_while_other_requests_are_quick() {
        let mut limit = AdaptiveLimit::new(100);
        let start = Instant::now();
        limit.handle_answer(Signal::Untimed, start + TICK, start + 2 * TICK, 100);
        limit.handle_answer(Signal::Timed, start, start + 2 * SLOW, 100);
        assert_eq!(limit.get(start), 100);
    }

    #[test]
    fn it_opens_slowly_after_an_outage() {
        let mut limit = AdaptiveLimit::new(400);
        let start = Instant::now();
        limit.handle_recovery(start);
        assert_eq!([0, 15, 30].map(|s| limit.get(start + Duration::from_secs(s))), [8, 208, 400]);
    }
}
