//! A bounded set whose members expire.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Digest;

const MAX_KEYS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

pub struct RecentKeys {
    keys: Mutex<LruCache<Digest, Instant>>,
    ttl: Duration,
}

impl RecentKeys {
    pub fn new(ttl: Duration) -> Self {
        Self { keys: Mutex::new(LruCache::sparse(MAX_KEYS)), ttl }
    }

    /// The key's time runs from `since`.
    pub fn insert(&self, key: Digest, since: Instant) {
        self.keys.lock().put(key, since);
    }

    pub fn contains(&self, key: &Digest) -> bool {
        self.keys.lock().get(key).is_some_and(|since| since.elapsed() < self.ttl)
    }

    pub fn remove(&self, key: &Digest) {
        self.keys.lock().pop(key);
    }

    pub fn sweep(&self) {
        self.keys.lock().retain(|_, since| since.elapsed() < self.ttl);
    }
}
