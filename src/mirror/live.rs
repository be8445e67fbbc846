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
    Mirror, Mirrors, Resumes,
    budget::{Budget, Charge},
    freshness::Proofs,
    open_listings::OpenListings,
    verification::Verifications,
};
use crate::{
    api::{Revision, schema::Schema, selector::Selector},
    cache::{Cache, Ending},
    limit::DecayingSum,
    upstream::Target,
};

/// How far back a log's growth counts towards its share.
const DEMAND_HORIZON: Duration = Duration::from_secs(60);

/// Where a mirror started over, because its history could not be continued.
#[derive(Clone, Copy, Debug)]
pub struct Break {
    pub old_end: Revision,
    pub new_start: Revision,
}

/// One unbroken history of a resource. A refill that cannot be bridged makes a new one, so a reader
/// that holds this never mixes two schemas or two histories.
pub struct Live {
    pub schema: Arc<Schema>,
    /// `None` if a watch from a revision that we never saw simply gets 410.
    pub resumes: Option<Resumes>,
    pub(super) verifications: Arc<Verifications>,
    pub(super) last_break: Option<Break>,
    /// The one that feeds it, or last did.
    apiserver: Mutex<Option<Target>>,
    cache: Mutex<Cache>,
    pub(super) proofs: Proofs,
    progress: watch::Sender<Revision>,
    alive_at: Mutex<Instant>,
    max_staleness: Duration,
    /// For its store and its log. Empty once it is closed.
    charges: Mutex<Option<[Charge; 2]>>,
    /// The bytes that it has lately logged.
    log_demand: Mutex<DecayingSum>,
    weight_when_filled: usize,
    listings: Arc<OpenListings>,
    /// Cancelled when it must make room for other mirrors.
    pub(super) evicted: CancellationToken,
    /// Held while an index is built.
    indexing: Arc<sync::Mutex<()>>,
}

impl Live {
    pub(super) fn new(
        cache: Cache,
        filled_at: Instant,
        last_break: Option<Break>,
        mirror: &Mirror,
        mirrors: &Mirrors,
    ) -> Self {
        let Mirrors { settings, budget, .. } = mirrors;
        let schema = cache.schema().clone();
        let max_lasting = settings.max_forwarded_resumes;
        let live = Self {
            resumes: (max_lasting > 0).then(|| Resumes::new(max_lasting)),
            verifications: mirror.verifications.clone(),
            last_break,
            apiserver: Mutex::default(),
            charges: Mutex::new(Some([budget.for_live_store(), budget.for_log()])),
            log_demand: Mutex::new(DecayingSum::new(DEMAND_HORIZON, filled_at)),
            weight_when_filled: cache.store().objects_weight(),
            listings: mirrors.listings.clone(),
            evicted: CancellationToken::new(),
            indexing: Arc::default(),
            proofs: Proofs::new(&schema, filled_at, settings),
            progress: watch::Sender::new(cache.revision()),
            alive_at: Mutex::new(Instant::now()),
            max_staleness: settings.max_staleness,
            cache: Mutex::new(cache),
            schema,
        };
        live.update(|_| ());
        live
    }

    pub fn apiserver(&self) -> Option<Target> {
        self.apiserver.lock().clone()
    }

    pub(super) fn replace_apiserver(&self, apiserver: Target) -> Option<Target> {
        self.apiserver.lock().replace(apiserver)
    }

    /// Whether a watcher at `revision` may hold what was wrong with the history that this one replaced.
    /// It was not connected when the others got 410, and the apiserver would resume it.
    pub async fn is_from_a_lost_history(&self, revision: Revision) -> bool {
        let Some(Break { old_end, new_start }) = self.last_break else { return false };
        // After a restore of etcd, the old history's revisions are ones that etcd has yet to reach.
        let is_unreached = |reached: Revision| reached < revision.min(old_end);
        revision < new_start
            || (is_unreached(self.revision())
                && Box::pin(self.etcd_revision()).await.is_some_and(is_unreached))
    }

    pub(super) fn log_demand(&self) -> f64 {
        self.log_demand.lock().sum(Instant::now())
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

    /// Changes the cache, then wakes those whom the change concerns.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Cache) -> T) -> T {
        let mut cache = self.cache();
        let released = cache.released_bytes();
        let logged = cache.logged_bytes();
        let result = change(&mut cache);
        let released = cache.released_bytes().wrapping_sub(released);
        let now = Instant::now();
        self.log_demand.lock().add(cache.logged_bytes().wrapping_sub(logged) as f64, now);
        let revision = cache.revision();
        let wakers = cache.take_wakers(now.into());
        self.progress.send_if_modified(|seen| std::mem::replace(seen, revision) != revision);
        if let Some([store, log]) = &mut *self.charges.lock() {
            store.set(cache.store().weight());
            log.set(cache.log_bytes());
        }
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
        self.charges.lock().take();
    }

    /// How much it has gained since it was filled. `None` once it is on its way out.
    pub(super) fn growth(&self) -> Option<isize> {
        let weight = self.cache().store().objects_weight();
        (!self.evicted.is_cancelled())
            .then(|| weight.wrapping_sub(self.weight_when_filled) as isize)
    }

    pub(super) fn evict(&self) {
        self.evicted.cancel();
        self.charges.lock().take();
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
