//! How many lists each account may have at the apiserver. No I/O and no clock.
//!
//! | An account is | While probes are quick | While they are slow |
//! |---|---|---|
//! | Not cut | Its places double whenever it needs more | It is cut to half, if it could be the cause |
//! | Cut | It gets a place more, then two, then four. The cut ends once it needs no more | It loses a third, down to one |
//!
//! Places open up from a few, because a list that has been sent cannot be taken back: the apiserver would
//! need half a minute for the hundreds that a rollout sends at once.

use std::time::Duration;

use tokio::time::Instant;

use super::gauge::{Gauge, Pressure};

const FIRST_PLACES: usize = 8;

/// An account with fewer lists under way is never taken for the cause.
pub const MIN_SUSPECT_LISTS: usize = 4;

/// In an overload everybody's lists pile up. An account is small if its pile is about what this many
/// small requests a second would make, or less.
const SMALL_RATE: f64 = 10.0;

/// A raise takes this long to show in the delay.
const BETWEEN_RAISES: Duration = Duration::from_secs(2);

const LIFT_WHEN_UNNEEDED_FOR: Duration = Duration::from_secs(10);
const LIFT_WHEN_USELESS_FOR: Duration = Duration::from_secs(20);

pub struct Controller {
    gauge: Gauge,
    /// An observer's cuts have no effect, so it must not judge them by one.
    is_observing: bool,
}

/// What one account asks for, and what it gets.
#[derive(Debug, Default)]
pub struct Allowance {
    /// Its lists that are at the apiserver.
    pub in_flight: usize,
    /// Its lists that wait for a place.
    pub queued: usize,
    /// Whether it has wanted more places than it has, since the last probe.
    pub wants_more: bool,
    /// What its places have opened up to.
    opened: usize,
    /// Its pile has outgrown a small account's. That holds while it is busy: once the delay is long enough,
    /// every pile looks small, even the one that caused it.
    is_large: bool,
    cut: Option<Cut>,
}

#[derive(Debug)]
struct Cut {
    places: usize,
    next_raise: usize,
    began_at: Instant,
    changed_at: Instant,
    needed_at: Instant,
}

impl Controller {
    pub fn new(is_observing: bool, now: Instant) -> Self {
        Self { gauge: Gauge::new(now), is_observing }
    }

    pub fn places(&self, allowance: &Allowance) -> usize {
        match &allowance.cut {
            Some(cut) => cut.places,
            None => allowance.opened.max(FIRST_PLACES).max(small_pile(self.gauge.latest())),
        }
    }

    pub fn delay(&self) -> Duration {
        self.gauge.latest()
    }

    /// `delay` is `None` if the probe could not be sent.
    pub fn handle_probe(
        &mut self,
        delay: Option<Duration>,
        accounts: &mut [&mut Allowance],
        now: Instant,
    ) {
        let heaviest = accounts.iter().map(|account| account.in_flight).max().unwrap_or(0);
        let suspect_from = MIN_SUSPECT_LISTS.max(heaviest / 2);
        let is_loaded = accounts.iter().any(|account| account.is_busy());
        self.gauge.handle_probe(delay, is_loaded, now);

        if accounts.iter().any(|account| self.has_been_useless(account, now)) {
            self.gauge.excuse(now);
            for account in accounts.iter_mut() {
                account.cut = None;
            }
        }
        for account in accounts {
            account.compare_with(small_pile(self.gauge.peak()));
            let is_suspect = account.is_large && account.in_flight >= suspect_from;
            match (self.gauge.pressure(), account.cut.is_some()) {
                (Pressure::Certain, false) if is_suspect => account.begin_cut(now),
                (Pressure::None | Pressure::Certain, false) if account.wants_more => {
                    account.opened = 2 * self.places(account).min(account.in_flight.max(1));
                }
                (Pressure::None, true) => account.ease(now),
                (Pressure::Possible | Pressure::Certain, true) => account.tighten(now),
                _ => {}
            }
            account.end_cut_if_unneeded(now);
        }
    }

    fn has_been_useless(&self, account: &Allowance, now: Instant) -> bool {
        let (Some(cut), Some(slow_since)) = (&account.cut, self.gauge.mostly_slow_since()) else {
            return false;
        };
        !self.is_observing && now - slow_since.max(cut.began_at) >= LIFT_WHEN_USELESS_FOR
    }
}

/// The most lists that a small account has under way or waiting, when a small request takes `delay`.
fn small_pile(delay: Duration) -> usize {
    MIN_SUSPECT_LISTS + (SMALL_RATE * delay.as_secs_f64()) as usize
}

impl Allowance {
    pub fn is_cut(&self) -> bool {
        self.cut.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight >= MIN_SUSPECT_LISTS || self.is_cut()
    }

    fn compare_with(&mut self, small_pile: usize) {
        self.is_large |= self.in_flight + self.queued > small_pile;
        self.is_large &= self.is_busy();
    }

    fn begin_cut(&mut self, now: Instant) {
        let places = self.in_flight / 2;
        self.cut =
            Some(Cut { places, next_raise: 1, began_at: now, changed_at: now, needed_at: now });
    }

    fn tighten(&mut self, now: Instant) {
        let Some(cut) = &mut self.cut else { return };
        cut.next_raise = 1;
        cut.changed_at = now;
        // Until the lists from before the last cut have ended, the delay says nothing about it.
        if self.in_flight <= cut.places {
            cut.places = (cut.places * 2 / 3).max(1);
        }
    }

    fn ease(&mut self, now: Instant) {
        let Some(cut) = &mut self.cut else { return };
        if self.wants_more && now - cut.changed_at >= BETWEEN_RAISES {
            cut.places += cut.next_raise;
            cut.next_raise *= 2;
            cut.changed_at = now;
        }
    }

    fn end_cut_if_unneeded(&mut self, now: Instant) {
        let Some(cut) = &mut self.cut else { return };
        if self.wants_more {
            cut.needed_at = now;
        } else if now - cut.needed_at >= LIFT_WHEN_UNNEEDED_FOR {
            self.opened = cut.places;
            self.cut = None;
        }
    }
}
