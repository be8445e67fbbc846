//! What reads of one mirror cost the apiserver, and how many have been asked for lately.
//!
//! Sizes are exact, because the mirror holds the objects. The rates fade, so no single event decides for good.

use std::time::Duration;

use tokio::time::Instant;

use crate::{cache::Extent, limit::DecayingSum};

/// What any request costs.
const REQUEST: Duration = Duration::from_millis(2);

/// What a probe and a witness cost together.
pub const PROOF: Duration = REQUEST.saturating_mul(2);

/// What it costs to test one object in the apiserver's watch cache against a selector.
const SCAN: Duration = Duration::from_nanos(200);

/// What a listed byte costs, as measured on kube-apiserver 1.34. Custom resources are encoded from maps.
const BUILTIN_BYTE: Duration = Duration::from_nanos(15);
const CUSTOM_BYTE: Duration = Duration::from_nanos(50);

/// At this many events a second, the next one is likely to come within a tenth of a second.
const BUSY_RATE: f64 = 10.0;

/// Load is judged over a short time, so that a herd uses up the forwarding budget with its first few lists.
const LOAD_HORIZON: Duration = Duration::from_secs(1);

/// What callers usually do is judged over a longer time.
const HABIT_HORIZON: Duration = Duration::from_secs(10);

pub fn cost_of_a_list(is_builtin: bool, bytes: usize) -> Duration {
    let byte = if is_builtin { BUILTIN_BYTE } else { CUSTOM_BYTE };
    REQUEST + byte.mul_f64(bytes as f64)
}

#[derive(Debug)]
pub struct Costs {
    is_builtin: bool,
    events: DecayingSum,
    /// The lists that had a second page to offer.
    first_pages: DecayingSum,
    later_pages: DecayingSum,
    /// The seconds that consistent lists would have cost, had they all been forwarded.
    demand: DecayingSum,
    /// The same for the reads that a rule's `max-age` covers.
    demand_under_max_age: DecayingSum,
}

impl Costs {
    pub fn new(is_builtin: bool, now: Instant) -> Self {
        Self {
            is_builtin,
            events: DecayingSum::new(LOAD_HORIZON, now),
            first_pages: DecayingSum::new(HABIT_HORIZON, now),
            later_pages: DecayingSum::new(HABIT_HORIZON, now),
            demand: DecayingSum::new(LOAD_HORIZON, now),
            demand_under_max_age: DecayingSum::new(HABIT_HORIZON, now),
        }
    }

    pub fn note_events(&mut self, count: usize, now: Instant) {
        self.events.add(count as f64, now);
    }

    pub fn note_later_page(&mut self, now: Instant) {
        self.later_pages.add(1.0, now);
    }

    /// Counts a list that would cost `cost`. Returns the share of the time that the lists before it
    /// would have taken.
    pub fn note_list(&mut self, cost: Duration, now: Instant) -> f64 {
        let earlier = self.demand.per_second(now);
        self.demand.add(cost.as_secs_f64(), now);
        earlier
    }

    /// Counts a read that `max-age` covers. Returns whether such reads have lately cost more than
    /// one proof in each `period` would.
    pub fn note_read_under_max_age(
        &mut self,
        cost: Duration,
        period: Duration,
        now: Instant,
    ) -> bool {
        self.demand_under_max_age.add(cost.as_secs_f64(), now);
        self.demand_under_max_age.per_second(now) > PROOF.div_duration_f64(period)
    }

    /// Whether events come so often that the mirror will soon pass any revision by itself.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.events.per_second(now) >= BUSY_RATE
    }

    pub fn of_reading(&self, bytes: usize) -> Duration {
        cost_of_a_list(self.is_builtin, bytes)
    }

    /// What a list that has just arrived would cost with its later pages, if it were forwarded.
    pub fn of_forwarding(&mut self, extent: Extent, now: Instant) -> Duration {
        let mut pages = 1.0;
        if extent.page_is_full {
            // Some callers only ever want the first page, so we go by what recent ones did.
            self.first_pages.add(1.0, now);
            pages += self.later_pages.sum(now) / self.first_pages.sum(now);
        }
        let selected_bytes = (extent.page_bytes as f64 * pages) as usize;
        let reading = self.of_reading(selected_bytes.min(extent.range_bytes));
        reading + SCAN.mul_f64(extent.scanned as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::millis;

    const MEGABYTE: usize = 1_000_000;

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
        assert_eq!(costs.of_forwarding(page, now), millis(52));
        (0..8).for_each(|_| costs.note_later_page(now));
        assert_eq!(costs.of_forwarding(page, now), millis(252));
    }

    #[test]
    fn a_selector_costs_what_it_scans() {
        let now = Instant::now();
        let few =
            Extent { page_bytes: 0, page_is_full: false, range_bytes: MEGABYTE, scanned: 5000 };
        assert_eq!(Costs::new(false, now).of_forwarding(few, now), millis(3));
    }
}
