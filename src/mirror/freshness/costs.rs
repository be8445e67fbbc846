//! What reads of one mirror cost the apiserver, and how many have been asked for lately.
//!
//! Sizes are exact, because the mirror holds the objects. Speed starts from a typical value and
//! follows the mirror's own reads. Everything here fades, so no single event decides for good.

use std::time::Duration;

use tokio::time::Instant;

use crate::{cache::Extent, limit::DecayingSum};

/// What any request costs.
const REQUEST: Duration = Duration::from_millis(2);

/// Testing one object in the apiserver's watch cache against a selector.
const SCAN: Duration = Duration::from_nanos(200);

/// A probe, and a witness to go with it.
pub const PROOF: Duration = Duration::from_millis(4);

/// Seconds for each byte, as measured on kube-apiserver 1.34. Custom resources are encoded from maps.
const BUILTIN_SPEED: f64 = 15e-9;
const CUSTOM_SPEED: f64 = 50e-9;

/// The time of a smaller read is mostly the round trip.
const MIN_TIMED_BYTES: usize = 256 << 10;
const TIMING_LIFETIME: Duration = Duration::from_secs(300);

/// Events a second at which the next one is likely within a tenth of a second.
const BUSY_RATE: f64 = 10.0;

/// Short, so that a herd uses up the forwarding budget after its first few lists.
const DEMAND_HORIZON: Duration = Duration::from_secs(1);
const MAX_AGE_HORIZON: Duration = Duration::from_secs(10);
const PAGING_HORIZON: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Costs {
    typical_speed: f64,
    /// Of the mirror's last two large reads.
    timings: [Option<(Instant, f64)>; 2],
    events: DecayingSum,
    /// Lists that had a second page to offer, and the later pages that were asked for.
    first_pages: DecayingSum,
    later_pages: DecayingSum,
    /// Each sums the seconds that some consistent reads would have cost, had they been forwarded.
    pub demand: DecayingSum,
    pub demand_without_witness: DecayingSum,
    pub demand_under_max_age: DecayingSum,
}

impl Costs {
    pub fn new(builtin: bool, now: Instant) -> Self {
        let sum = |horizon| DecayingSum::new(horizon, now);
        Self {
            typical_speed: if builtin { BUILTIN_SPEED } else { CUSTOM_SPEED },
            timings: [None; 2],
            events: sum(DEMAND_HORIZON),
            first_pages: sum(PAGING_HORIZON),
            later_pages: sum(PAGING_HORIZON),
            demand: sum(DEMAND_HORIZON),
            demand_without_witness: sum(DEMAND_HORIZON),
            demand_under_max_age: sum(MAX_AGE_HORIZON),
        }
    }

    pub fn note_read(&mut self, bytes: usize, took: Duration, now: Instant) {
        if bytes >= MIN_TIMED_BYTES {
            self.timings = [self.timings[1], Some((now, took.as_secs_f64() / bytes as f64))];
        }
    }

    pub fn note_events(&mut self, count: usize, now: Instant) {
        self.events.add(count as f64, now);
    }

    pub fn note_later_page(&mut self, now: Instant) {
        self.later_pages.add(1.0, now);
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        self.events.per_second(now) >= BUSY_RATE
    }

    pub fn of_reading(&self, bytes: usize, now: Instant) -> Duration {
        REQUEST + Duration::from_secs_f64(bytes as f64 * self.speed(now))
    }

    /// What a list that has just arrived would cost with its later pages, if it were forwarded.
    /// An apiserver that reads consistent lists `from_etcd` decodes every object that it passes.
    pub fn of_forwarding(&mut self, extent: Extent, from_etcd: bool, now: Instant) -> Duration {
        let mut pages = 1.0;
        if extent.page_is_full {
            // Some callers only ever want the first page, so we go by what recent ones did.
            self.first_pages.add(1.0, now);
            pages += self.later_pages.sum(now) / self.first_pages.sum(now);
        }
        let selected = ((extent.page_bytes as f64 * pages) as usize).min(extent.range_bytes);
        match from_etcd {
            true if !extent.page_is_full => self.of_reading(extent.range_bytes, now),
            _ => self.of_reading(selected, now) + SCAN.mul_f64(extent.scanned as f64),
        }
    }

    /// The median of the typical speed and two recent timings, so that one slow read changes nothing.
    fn speed(&self, now: Instant) -> f64 {
        let [a, b] = self.timings.map(|timing| match timing {
            Some((at, speed)) if now - at < TIMING_LIFETIME => speed,
            _ => self.typical_speed,
        });
        self.typical_speed.clamp(a.min(b), a.max(b))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{millis, seconds};

    const MEGABYTE: usize = 1_000_000;

    #[test]
    fn it_takes_two_slow_reads_to_raise_the_cost_and_a_quick_one_or_time_to_lower_it() {
        let now = Instant::now();
        let mut costs = Costs::new(false, now);
        let cost = |costs: &Costs, at| costs.of_reading(MEGABYTE, at).as_millis();
        costs.note_read(MEGABYTE, seconds(2), now);
        assert_eq!(cost(&costs, now), 52);
        costs.note_read(MEGABYTE, seconds(1), now);
        assert_eq!([now, now + TIMING_LIFETIME].map(|at| cost(&costs, at)), [1002, 52]);
        costs.note_read(MEGABYTE, millis(80), now);
        assert_eq!(cost(&costs, now), 82);
    }

    #[test]
    fn a_list_costs_the_pages_that_callers_go_on_to_read() {
        let now = Instant::now();
        let mut costs = Costs::new(false, now);
        let page = Extent {
            page_bytes: MEGABYTE,
            page_is_full: true,
            range_bytes: 9 * MEGABYTE,
            scanned: 0,
        };
        assert_eq!(costs.of_forwarding(page, true, now), millis(52));
        (0..8).for_each(|_| costs.note_later_page(now));
        assert_eq!(costs.of_forwarding(page, true, now), millis(252));
    }

    #[test]
    fn a_selector_saves_nothing_where_lists_are_read_from_etcd() {
        let now = Instant::now();
        let few =
            Extent { page_bytes: 0, page_is_full: false, range_bytes: MEGABYTE, scanned: 5000 };
        let cost = |from_etcd| Costs::new(false, now).of_forwarding(few, from_etcd, now);
        assert_eq!([cost(false), cost(true)], [millis(3), millis(52)]);
    }
}
