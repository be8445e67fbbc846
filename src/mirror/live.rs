//! A filled mirror, as readers see it.

use std::{sync::Arc, task::Waker, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{self, watch},
    task::spawn_blocking,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Mirrors,
    budget::{Budget, Charge},
    freshness::Proofs,
    listings::OpenListings,
};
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
    /// Empty once it is closed.
    charge: Mutex<Option<Charge>>,
    weight_when_filled: usize,
    listings: Arc<OpenListings>,
    /// Cancelled when it must make room for other mirrors.
    pub(super) evicted: CancellationToken,
    /// Held while an index is built.
    indexing: Arc<sync::Mutex<()>>,
}

impl Live {
    pub(super) fn new(
        schema: Arc<Schema>,
        store: Store,
        filled_at: Instant,
        mirrors: &Mirrors,
    ) -> Self {
        let (settings, history_limit) = (&mirrors.settings, mirrors.history_limit());
        let mut charge = mirrors.budget.for_live_store();
        charge.set(store.weight());
        Self {
            charge: Mutex::new(Some(charge)),
            weight_when_filled: store.objects_weight(),
            listings: mirrors.listings.clone(),
            evicted: CancellationToken::new(),
            indexing: Arc::default(),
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
        let released = cache.released_bytes();
        let result = change(&mut cache);
        let released = cache.released_bytes().wrapping_sub(released);
        let (revision, wakers) = (cache.revision(), cache.take_wakers(Instant::now().into()));
        self.progress.send_if_modified(|seen| std::mem::replace(seen, revision) != revision);
        self.charge.lock().iter_mut().for_each(|charge| charge.set(cache.store().weight()));
        drop(cache);
        wakers.into_iter().for_each(Waker::wake);
        self.listings.note_released(released);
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
        self.charge.lock().take();
    }

    /// How much it has gained since it was filled. `None` once it is on its way out.
    pub(super) fn growth(&self) -> Option<isize> {
        let weight = self.cache().store().objects_weight();
        (!self.evicted.is_cancelled())
            .then(|| weight.wrapping_sub(self.weight_when_filled) as isize)
    }

    pub(super) fn evict(&self) {
        self.evicted.cancel();
        self.charge.lock().take();
    }

    /// Builds one index that `selector` lacks, if there is room. Only those who lack one wait.
    pub(super) async fn index_for(
        self: &Arc<Self>,
        selector: &Selector,
        client: u64,
        budget: &Budget,
    ) {
        let missing = || {
            let missing = self.cache().missing_index(selector, client);
            missing.filter(|missing| budget.has_room_for(missing.max_weight()))
        };
        if missing().is_none() {
            return;
        }
        let turn = self.indexing.clone().lock_owned().await;
        let (Some(missing), live) = (missing(), self.clone()) else { return };
        // It is added even if this caller hangs up, so that nobody can have it built over and over.
        let build = move || {
            let built = missing.build();
            live.update(|cache| cache.add_index(built));
            drop(turn);
        };
        drop(spawn_blocking(build).await);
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

    /// See [`Cache::is_crowding`].
    pub fn is_crowding(&self) -> bool {
        self.live.cache().is_crowding(self.id)
    }

    /// How many logged changes it has yet to pass.
    pub fn backlog(&self) -> usize {
        self.live.cache().backlog(self.id)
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
