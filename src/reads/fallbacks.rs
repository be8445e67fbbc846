//! Which clients have just been told to fall back from a streaming list to a list.
//!
//! A streaming list that is forwarded stays on the apiserver as a watch, for minutes. After a 503,
//! client-go lists at revision `0` instead, which a mirror answers without proof. Other libraries only
//! repeat the streaming list. They must not fare worse than without us, so a repeat is forwarded.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    api::{resource::Resource, selector::Selector},
    limit::Client,
};

/// There is room for ten informers on each of 5,000 nodes.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

/// A repeat fails within this time: a pause of up to a minute, and another wait for proof.
const REPEAT_TIME: Duration = Duration::from_secs(90);

pub struct Fallbacks {
    /// When each streaming list was refused, by the hash of its client, resource and selector.
    refused_at: Mutex<LruCache<u64, Instant>>,
    hasher: RandomState,
}

impl Default for Fallbacks {
    fn default() -> Self {
        Self {
            refused_at: Mutex::new(LruCache::sparse(MAX_REMEMBERED)),
            hasher: RandomState::new(),
        }
    }
}

impl Fallbacks {
    /// Notes a streaming list that got no proof. Returns whether it repeats one that was just refused.
    pub(super) fn is_repeat(
        &self,
        client: &Client,
        resource: &Resource,
        selector: &Selector,
    ) -> bool {
        let key = self.hasher.hash_one((&client.key, resource, selector));
        let mut refused_at = self.refused_at.lock();
        let is_repeat = refused_at.peek(&key).is_some_and(|at| at.elapsed() < REPEAT_TIME);
        if !is_repeat {
            refused_at.put(key, Instant::now());
        }
        is_repeat
    }
}
