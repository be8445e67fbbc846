//! Remembering the apiserver's verdicts.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, ready},
};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Digest,
    review::{ReviewError, ReviewOutcome},
};

const MAX_GRANTS: NonZeroUsize = NonZeroUsize::new(500_000).unwrap();
/// Refusals and failures have tables of their own, so that junk cannot push out what is good.
const MAX_OTHERS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// A grant that is used in this last part of its time is renewed, so that its caller never waits.
const RENEWAL_SHARE: f64 = 0.2;

/// A review that failed is not asked for again this soon.
const FAILURE_TTL: Duration = Duration::from_secs(1);

pub enum Known<V> {
    Granted {
        value: V,
        due_for_renewal: bool,
    },
    Refused,
    /// A grant that has expired. Within the grace time it may stand in during an outage.
    Lapsed {
        value: V,
        within_grace: bool,
    },
    Nothing,
}

pub struct ReviewCache<V> {
    tables: Mutex<Tables<V>>,
    grant_ttl: Duration,
    refusal_ttl: Duration,
    grace: Duration,
}

struct Tables<V> {
    grants: LruCache<Digest, Grant<V>>,
    refusals: LruCache<Digest, Instant>,
    failures: LruCache<Digest, (ReviewError, Instant)>,
    in_flight: HashMap<Digest, Shared<BoxFuture<'static, ReviewOutcome<V>>>>,
}

struct Grant<V> {
    value: V,
    /// The earliest moment that the review can describe.
    asked_at: Instant,
    used_at: Instant,
}

impl<V: Clone + Send + Sync + 'static> ReviewCache<V> {
    pub fn new(grant_ttl: Duration, refusal_ttl: Duration, grace: Duration) -> Arc<Self> {
        let tables = Mutex::new(Tables {
            grants: LruCache::sparse(MAX_GRANTS),
            refusals: LruCache::sparse(MAX_OTHERS),
            failures: LruCache::sparse(MAX_OTHERS),
            in_flight: HashMap::new(),
        });
        Arc::new(Self { tables, grant_ttl, refusal_ttl: refusal_ttl.min(grant_ttl), grace })
    }

    pub fn get(&self, key: &Digest) -> Known<V> {
        self.look_up(&mut self.tables.lock(), key)
    }

    /// Starts `review`, unless the same one is in flight or has just ended. It runs to its end
    /// whether or not the future is awaited. It comes in a box, because it is several kilobytes that
    /// would be copied at each step, on a stack frame that every request pays for.
    pub fn review(
        self: &Arc<Self>,
        key: Digest,
        review: BoxFuture<'static, ReviewOutcome<V>>,
    ) -> BoxFuture<'static, ReviewOutcome<V>> {
        let mut tables = self.tables.lock();
        let recent_failure =
            tables.failures.peek(&key).filter(|(_, at)| at.elapsed() < FAILURE_TTL).copied();
        let known = match (self.look_up(&mut tables, &key), recent_failure) {
            (Known::Granted { value, due_for_renewal: false }, _) => Ok(Some(value)),
            (Known::Refused, _) => Ok(None),
            (_, Some((error, _))) => Err(error),
            _ => {
                let start = || {
                    let task = tokio::spawn(self.clone().record(key, review));
                    task.map(|joined| joined.unwrap_or(Err(ReviewError::Failed))).boxed().shared()
                };
                return tables.in_flight.entry(key).or_insert_with(start).clone().boxed();
            }
        };
        ready(known).boxed()
    }

    pub fn is_in_flight(&self, key: &Digest) -> bool {
        self.tables.lock().in_flight.contains_key(key)
    }

    pub fn forget(&self, key: &Digest) {
        self.tables.lock().grants.pop(key);
    }

    /// A lapsed grant is kept for as long as it is asked about: it still says whose token that is.
    pub fn sweep(&self) {
        let mut tables = self.tables.lock();
        tables.grants.retain(|_, grant| grant.used_at.elapsed() < self.grant_ttl + self.grace);
        tables.refusals.retain(|_, at| at.elapsed() < self.refusal_ttl);
        tables.failures.retain(|_, (_, at)| at.elapsed() < FAILURE_TTL);
    }

    fn look_up(&self, tables: &mut Tables<V>, key: &Digest) -> Known<V> {
        let now = Instant::now();
        let Some(grant) = tables.grants.get_mut(key) else {
            let refused = tables.refusals.get(key).is_some_and(|at| now - *at < self.refusal_ttl);
            return if refused { Known::Refused } else { Known::Nothing };
        };
        grant.used_at = now;
        let value = grant.value.clone();
        let age = now - grant.asked_at;
        match self.grant_ttl.checked_sub(age).filter(|left| !left.is_zero()) {
            Some(left) => Known::Granted {
                value,
                due_for_renewal: left < self.grant_ttl.mul_f64(RENEWAL_SHARE),
            },
            None => Known::Lapsed { value, within_grace: age < self.grant_ttl + self.grace },
        }
    }

    async fn record(
        self: Arc<Self>,
        key: Digest,
        review: BoxFuture<'static, ReviewOutcome<V>>,
    ) -> ReviewOutcome<V> {
        let asked_at = Instant::now();
        let outcome = review.await;
        let mut tables = self.tables.lock();
        tables.in_flight.remove(&key);
        match &outcome {
            Ok(Some(value)) => {
                tables.refusals.pop(&key);
                tables.grants.put(key, Grant { value: value.clone(), asked_at, used_at: asked_at });
            }
            Ok(None) => {
                tables.grants.pop(&key);
                tables.refusals.put(key, asked_at);
            }
            // While no apiserver is reachable asking costs nothing, and should resume at once.
            Err(ReviewError::Unreachable) => {}
            Err(error) => {
                tables.failures.put(key, (*error, Instant::now()));
            }
        }
        outcome
    }
}
