//! A filled mirror, as readers see it.

use std::{sync::Arc, task::Waker, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::watch, time::Instant};

use super::{Settings, freshness::Proofs};
use crate::{
    api::{Revision, accept::Projection, schema::Schema, selector::Selector},
    cache::{Cache, Ending, Next, Store, Unresumable, WatcherId},
    limit::Slots,
};

/// One unbroken history of a resource. A refill that cannot be bridged makes a new one, so a reader
/// that holds this never mixes two schemas or two histories.
pub struct Live {
    pub schema: Arc<Schema>,
    /// Watches from before our history that were passed to the apiserver and are still open.
    pub forwarded_watches: Slots,
    cache: Mutex<Cache>,
    pub(super) proofs: Proofs,
    progress: watch::Sender<Revision>,
    alive_at: Mutex<Instant>,
    max_staleness: Duration,
}

impl Live {
    pub(super) fn new(
        schema: Arc<Schema>,
        store: Store,
        filled_at: Instant,
        history_limit: usize,
        settings: &Settings,
    ) -> Self {
        Self {
            forwarded_watches: Slots::new(settings.max_forwarded_resumes),
            proofs: Proofs::new(&schema, filled_at, settings),
            progress: watch::Sender::new(store.revision),
            alive_at: Mutex::new(Instant::now()),
            max_staleness: settings.max_staleness,
            cache: Mutex::new(Cache::new(schema.clone(), store, history_limit)),
            schema,
        }
    }

    pub fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock()
    }

    pub fn revision(&self) -> Revision {
        *self.progress.borrow()
    }

    /// The time since the upstream watch was last known to be alive.
    pub fn staleness(&self) -> Duration {
        self.alive_at.lock().elapsed()
    }

    pub fn is_stale(&self) -> bool {
        self.staleness() > self.max_staleness
    }

    pub fn subscribe(
        self: &Arc<Self>,
        selector: Selector,
        projection: Projection,
        after: Revision,
    ) -> Result<Subscription, Unresumable> {
        let id = self.cache().subscribe(selector, projection, after)?;
        Ok(Subscription { live: self.clone(), id })
    }

    /// Changes the cache, then wakes those whom the change concerns.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Cache) -> T) -> T {
        let mut cache = self.cache();
        let result = change(&mut cache);
        let (revision, wakers) = (cache.revision(), cache.take_wakers(Instant::now().into()));
        self.progress.send_if_modified(|seen| std::mem::replace(seen, revision) != revision);
        drop(cache);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    pub async fn reached(&self, revision: Revision) {
        drop(self.progress.subscribe().wait_for(|reached| *reached >= revision).await);
    }

    pub(super) fn note_alive(&self, at: Instant) {
        let mut alive_at = self.alive_at.lock();
        *alive_at = at.max(*alive_at);
    }

    pub(super) fn close(&self, ending: Ending) {
        self.update(|cache| cache.close(ending));
        self.proofs.close();
    }
}

/// One watcher's place in a mirror's log.
pub struct Subscription {
    pub live: Arc<Live>,
    id: WatcherId,
}

impl Subscription {
    pub fn poll(&self, waker: &Waker) -> Next {
        self.live.cache().poll(self.id, waker)
    }

    pub fn position(&self) -> Revision {
        self.live.cache().position(self.id)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.live.cache().unsubscribe(self.id);
    }
}
