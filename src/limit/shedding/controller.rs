//! How many lists each account may have at the apiserver. No I/O and no clock.
//!
//! | An account is | While probes are quick | While they are slow |
//! |---|---|---|
//! | Not cut | Its places double whenever it needs more | It is cut to half, if it could be the cause. Otherwise they go on doubling |
//! | Cut | It gets a place more, then two, then four. The cut ends once it needs no more | It loses a third, down to one |
//!
//! Places open up from a few, because a list that has been sent cannot be taken back: the apiserver would
//! need half a minute for the hundreds that a rollout sends at once.

use std::time::Duration;

use tokio::time::Instant;

use super::gauge::{Gauge, MAX_DELAY, Pressure, Probe};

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
    probed_at: Instant,
    /// An observer's cuts have no effect, so it must not judge them by one.
    is_observing: bool,
}

/// What one account asks for, and what it gets.
#[derive(Debug, Default)]
pub struct Allowance {
    /// Its lists that are at the apiserver.
    pub in_flight: usize,
    /// Its lists that wait for a place, or have given up since the last probe.
    pub queued: usize,
    /// Whether it has wanted more places than it has, since the last probe.
    pub wants_more: bool,
    /// What its places have opened up to.
    opened: usize,
    busy_since: Option<Instant>,
    /// Its pile has outgrown a small account's. That is remembered through an overload: once the delay is
    /// long enough, every pile looks small, even the one that caused it.
    is_large: bool,
    cut: Option<Cut>,
}

#[derive(Debug)]
struct Cut {
    places: usize,
    next_raise: usize,
    /// How long probes have been slow in spite of it. A quick second makes up for two slow ones, so neither
    /// a cut that mostly works nor a lull in somebody else's overload misleads us.
    useless_for: Duration,
    /// Whether a probe since it began was quick only by an excuse.
    has_met_the_excuse: bool,
    changed_at: Instant,
    needed_at: Instant,
}

impl Controller {
    pub fn new(is_observing: bool, now: Instant) -> Self {
        Self { gauge: Gauge::new(), probed_at: now, is_observing }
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
        let probe = Probe { delay, since_the_last: now - self.probed_at, now };
        self.probed_at = now;
        self.gauge.handle_probe(probe, is_loaded);

        for account in accounts.iter_mut() {
            account.judge_size(&self.gauge, now);
            account.judge_cut(&self.gauge, probe.since_the_last);
        }
        if !self.is_observing && accounts.iter().any(|account| account.is_cut_in_vain()) {
            self.lift_all_cuts(accounts, now);
        }
        for account in accounts {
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

    /// The overload has a cause elsewhere.
    fn lift_all_cuts(&mut self, accounts: &mut [&mut Allowance], now: Instant) {
        // A cut that kept the delay at an excused level earns no greater excuse. If it did, a rollout could
        // double that level again and again.
        let mut cuts = accounts.iter().filter_map(|account| account.cut.as_ref());
        if !cuts.any(|cut| cut.has_met_the_excuse) {
            self.gauge.excuse(now);
        }
        self.gauge.forget_the_pressure();
        for account in accounts {
            account.cut = None;
        }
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

    fn is_cut_in_vain(&self) -> bool {
        self.cut.as_ref().is_some_and(|cut| cut.useless_for >= LIFT_WHEN_USELESS_FOR)
    }

    fn judge_size(&mut self, gauge: &Gauge, now: Instant) {
        if !self.is_busy() {
            self.busy_since = None;
            self.is_large = false;
            return;
        }
        // Timeouts add up in the peak, but a pile began at most one probe before we first saw it.
        let busy_for = now - *self.busy_since.get_or_insert(now);
        let longest_wait = gauge.peak().min(MAX_DELAY + busy_for);
        self.is_large |= self.in_flight + self.queued > small_pile(longest_wait);

        let is_borne_well = gauge.is_all_well() && !self.wants_more && !self.is_cut();
        self.is_large &= !is_borne_well;
    }

    fn judge_cut(&mut self, gauge: &Gauge, elapsed: Duration) {
        let Some(cut) = &mut self.cut else { return };
        if gauge.is_all_well() {
            cut.useless_for = cut.useless_for.saturating_sub(2 * elapsed);
        } else {
            cut.useless_for += elapsed;
            cut.has_met_the_excuse |= gauge.pressure() == Pressure::None;
        }
    }

    fn begin_cut(&mut self, now: Instant) {
        self.cut = Some(Cut {
            places: self.in_flight / 2,
            next_raise: 1,
            useless_for: Duration::ZERO,
            has_met_the_excuse: false,
            changed_at: now,
            needed_at: now,
        });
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
