//! Which objects several clients ask for so often that their GETs are worth sharing.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroUsize,
    time::Duration,
};

use lru::LruCache;
use tokio::time::Instant;

use crate::{api::get::Variant, limit::DecayingSum};

/// How long callers of an object in demand gather for one GET. An object is in demand if more than
/// one caller would arrive in that time.
pub const GATHERING: Duration = Duration::from_millis(50);

const HORIZON: Duration = Duration::from_secs(1);

/// After an answer that could not be shared, callers do not gather for this long.
const PAUSE: Duration = Duration::from_secs(10);

/// An object in demand is asked for again long before this many others have been.
const MAX_VARIANTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

pub struct Demand {
    /// The key is a hash of the variant. Two variants with one hash only seem more in demand.
    variants: LruCache<u64, Callers>,
    hasher: RandomState,
}

struct Callers {
    last: u64,
    /// The GETs that came from another client than the one before. So one client that asks in a
    /// loop makes nobody wait, not even itself.
    changes: DecayingSum,
    paused_until: Instant,
}

impl Default for Demand {
    fn default() -> Self {
        Self { variants: LruCache::sparse(MAX_VARIANTS), hasher: RandomState::new() }
    }
}

impl Demand {
    /// Notes a GET by a caller who may have the object.
    pub fn note(&mut self, variant: &Variant, client: impl Hash, now: Instant) {
        let client = self.hasher.hash_one(client);
        let first =
            || Callers { last: client, changes: DecayingSum::new(HORIZON, now), paused_until: now };
        let callers = self.variants.get_or_insert_mut(self.hasher.hash_one(variant), first);
        if callers.last != client {
            callers.last = client;
            callers.changes.add(1.0, now);
        }
    }

    /// The object is too large, or comes with a warning, so waiting for others gains nothing.
    pub fn note_unshareable(&mut self, variant: &Variant, now: Instant) {
        if let Some(callers) = self.variants.get_mut(&self.hasher.hash_one(variant)) {
            callers.paused_until = now + PAUSE;
        }
    }

    /// Whether it is so on each of `replicas`, if they shared the GETs that were noted here.
    pub fn is_in_demand(&self, variant: &Variant, replicas: u32, now: Instant) -> bool {
        let Some(callers) = self.variants.peek(&self.hasher.hash_one(variant)) else {
            return false;
        };
        let in_one_round = callers.changes.per_second(now) * GATHERING.as_secs_f64();
        now >= callers.paused_until && in_one_round > f64::from(replicas)
    }
}
