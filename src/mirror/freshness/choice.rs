//! Which way a consistent read is answered. Costs are time that the apiserver spends.

use std::time::Duration;

/// A mirror's consistent lists are forwarded while they take less than this share of the time.
const FORWARDING_BUDGET: f64 = 0.05;

/// A read this cheap costs about what a probe and a witness do.
const CHEAP: Duration = Duration::from_millis(5);

/// Costs are estimates, so a re-read must promise to replace this many times its own.
const REREAD_MARGIN: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The apiserver answers. It adds no delay, and saves nothing.
    Forward,
    /// Learn etcd's revision, and wait for the mirror's own watch to reach it.
    Probe,
    /// Learn etcd's revision, and wait about a second for a witness to show that nothing was missed.
    Witness,
    /// Join the next batch, which shares one read of the whole collection.
    Reread,
}

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    /// What forwarding this read would cost. `None` if it may not be forwarded.
    pub forward: Option<Duration>,
    /// What reading the whole collection costs.
    pub reread: Duration,
    /// The share of the time that recent lists would have taken, had all been forwarded.
    pub demand: f64,
    /// The same, for only those lists that could not wait for a witness.
    pub demand_without_witness: f64,
    /// Events come so often that the mirror will soon pass any revision by itself.
    pub busy: bool,
    pub has_witness: bool,
    /// The caller has lately waited too long for witnesses.
    pub in_a_hurry: bool,
    /// `--max-reread-time`
    pub max_reread: Option<Duration>,
}

pub fn choose(situation: Situation) -> Way {
    let Situation { forward, reread, busy, has_witness, in_a_hurry, .. } = situation;
    let rare = forward.is_some() && situation.demand < FORWARDING_BUDGET;
    let cheap = forward.is_some_and(|cost| cost <= CHEAP);
    let may_reread = !has_witness || situation.max_reread.is_none_or(|max| reread <= max);
    let likely_batch = gathering_time(reread).max(reread).mul_f64(situation.demand_without_witness);

    if rare && (cheap || !busy) {
        Way::Forward
    } else if reread <= CHEAP && may_reread {
        Way::Reread
    } else if busy {
        Way::Probe
    } else if has_witness && !in_a_hurry {
        Way::Witness
    } else if forward.is_some() && !(may_reread && is_worth_rereading(likely_batch, reread)) {
        Way::Forward
    } else if may_reread {
        Way::Reread
    } else {
        Way::Witness
    }
}

/// Whether to re-read for a batch whose lists would cost `forwarding` if each were forwarded.
pub fn is_worth_rereading(forwarding: Duration, reread: Duration) -> bool {
    forwarding > reread.mul_f64(REREAD_MARGIN)
}

/// The least time from the start of one batch to that of the next. Re-reads then take a quarter of
/// the time at most, unless that would keep callers waiting for longer than a witness does.
pub fn gathering_time(reread: Duration) -> Duration {
    (4 * reread).clamp(Duration::from_millis(25), Duration::from_secs(1))
}

#[cfg(test)]
mod tests {
    use super::{Way::*, *};
    use crate::testing::millis;

    /// Calico 3.22 lists every block affinity of a large cluster.
    const WHOLE: Situation = Situation {
        forward: Some(millis(110)),
        reread: millis(110),
        demand: 0.0,
        demand_without_witness: 0.0,
        busy: false,
        has_witness: true,
        in_a_hurry: false,
        max_reread: None,
    };
    const ONE_NODE: Situation = Situation { forward: Some(millis(2)), ..WHOLE };
    const STREAMING: Situation = Situation { forward: None, ..WHOLE };
    const TINY: Situation = Situation { reread: millis(3), ..ONE_NODE };

    fn frequent(situation: Situation) -> Situation {
        Situation { demand: 0.3, ..situation }
    }

    fn busy(situation: Situation) -> Situation {
        Situation { busy: true, ..situation }
    }

    fn hurried(demand: f64, situation: Situation) -> Situation {
        Situation { in_a_hurry: true, demand_without_witness: demand, ..frequent(situation) }
    }

    fn on_1_30(demand: f64, situation: Situation) -> Situation {
        Situation { has_witness: false, demand, demand_without_witness: demand, ..situation }
    }

    fn capped(situation: Situation) -> Situation {
        Situation { max_reread: Some(millis(1)), ..situation }
    }

    #[test]
    fn cases() {
        for (what, situation, way) in [
            ("a rare list", WHOLE, Forward),
            ("a rare cheap list", ONE_NODE, Forward),
            ("a rare list of a tiny collection", TINY, Forward),
            ("just within the budget", Situation { demand: 0.049, ..WHOLE }, Forward),
            ("just over the budget", Situation { demand: 0.051, ..WHOLE }, Witness),
            ("a herd of cheap lists", frequent(ONE_NODE), Witness),
            ("a herd on a tiny collection", frequent(TINY), Reread),
            ("a rare list of a busy resource", busy(WHOLE), Probe),
            ("a rare cheap list of a busy resource", busy(ONE_NODE), Forward),
            ("a herd on a busy resource", busy(frequent(ONE_NODE)), Probe),
            ("a streaming list", STREAMING, Witness),
            ("a streaming list of a busy resource", busy(STREAMING), Probe),
            ("a streaming list of a tiny collection", Situation { forward: None, ..TINY }, Reread),
            ("a streaming list without a witness", on_1_30(0.0, STREAMING), Reread),
            ("one client in a hurry", hurried(0.2, WHOLE), Forward),
            ("many clients in a hurry", hurried(2.0, WHOLE), Reread),
            ("cheap lists in a hurry", hurried(0.1, ONE_NODE), Forward),
            ("1.30, too few to share a re-read", on_1_30(0.2, WHOLE), Forward),
            ("1.30, enough to share one", on_1_30(0.5, WHOLE), Reread),
            ("1.30, a busy resource", busy(on_1_30(0.5, WHOLE)), Probe),
            ("re-reads capped", capped(frequent(TINY)), Witness),
            ("re-reads capped, in a hurry", capped(hurried(2.0, WHOLE)), Forward),
            ("re-reads and forwarding capped", capped(hurried(2.0, STREAMING)), Witness),
            ("re-reads capped, but no witness", capped(on_1_30(0.5, WHOLE)), Reread),
        ] {
            assert_eq!(choose(situation), way, "{what}");
        }
    }
}
