//! Whether a consistent list is forwarded, or waits for a proof. Costs are time that the apiserver spends.

use std::time::Duration;

/// A mirror's consistent lists are forwarded while they take less than this share of the time.
const FORWARDING_BUDGET: f64 = 0.05;

/// A list this cheap costs about what a proof does.
const CHEAP: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    /// What forwarding this list would cost.
    pub cost: Duration,
    /// The share of the time that recent lists would have taken, had all been forwarded.
    pub demand: f64,
    /// Events come so often that a proof takes milliseconds, and needs no witness.
    pub is_busy: bool,
    pub has_witness: bool,
    /// The caller has lately waited too long for proofs.
    pub is_in_a_hurry: bool,
}

impl Situation {
    pub fn is_better_forwarded(self) -> bool {
        let is_rare = self.demand < FORWARDING_BUDGET;
        if self.is_busy {
            return is_rare && self.cost <= CHEAP;
        }
        is_rare || self.is_in_a_hurry || !self.has_witness
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::millis;

    /// Calico 3.22 lists every block affinity of a large cluster.
    const WHOLE: Situation = Situation {
        cost: millis(110),
        demand: 0.0,
        is_busy: false,
        has_witness: true,
        is_in_a_hurry: false,
    };
    const ONE_NODE: Situation = Situation { cost: millis(2), ..WHOLE };
    const HERD: Situation = Situation { demand: 0.3, ..ONE_NODE };

    fn busy(situation: Situation) -> Situation {
        Situation { is_busy: true, ..situation }
    }

    #[test]
    fn cases() {
        let in_a_hurry = Situation { is_in_a_hurry: true, ..HERD };
        let on_1_30 = Situation { has_witness: false, ..HERD };
        for (what, situation, is_forwarded) in [
            ("a rare list", WHOLE, true),
            ("a rare cheap list", ONE_NODE, true),
            ("just within the budget", Situation { demand: 0.049, ..WHOLE }, true),
            ("just over the budget", Situation { demand: 0.051, ..WHOLE }, false),
            ("a herd of cheap lists", HERD, false),
            ("a rare list of a busy resource", busy(WHOLE), false),
            ("a rare cheap list of a busy resource", busy(ONE_NODE), true),
            ("a herd on a busy resource", busy(HERD), false),
            ("a client in a hurry", in_a_hurry, true),
            ("a client in a hurry, on a busy resource", busy(in_a_hurry), false),
            ("1.30", on_1_30, true),
            ("1.30, on a busy resource", busy(on_1_30), false),
        ] {
            assert_eq!(situation.is_better_forwarded(), is_forwarded, "{what}");
        }
    }
}
