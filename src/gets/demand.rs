//! Which objects several clients ask for so often that their GETs are worth sharing.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroUsize,
    time::Duration,
};

use lru::LruCache;
use tokio::time::Instant;

use crate::{api::get::Get, limit::DecayingSum};

/// How long callers of an object in demand gather for one GET. An object is in demand if more than
/// one caller would arrive in that time.
pub const GATHERING: Duration = Duration::from_millis(50);

const HORIZON: Duration = Duration::from_secs(1);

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
}

impl Default for Demand {
    fn default() -> Self {
        Self { variants: LruCache::sparse(MAX_VARIANTS), hasher: RandomState::new() }
    }
}

impl Demand {
    /// Notes a GET. Returns how many clients ask for the same in one [`GATHERING`], on average.
    pub fn note(&mut self, get: &Get, client: impl Hash, now: Instant) -> f64 {
        let client = self.hasher.hash_one(client);
        let first = || Callers { last: client, changes: DecayingSum::new(HORIZON, now) };
        let callers = self.variants.get_or_insert_mut(self.hasher.hash_one(&get.variant), first);
        if callers.last != client {
            callers.last = client;
            callers.changes.add(1.0, now);
        }
        callers.changes.per_second(now) * GATHERING.as_secs_f64()
    }
}
