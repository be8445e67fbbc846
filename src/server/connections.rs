//! The open connections, and the limits on their number.
//!
//! A connection's first message says whether it is an agent's or a relay's check. Checks have places
//! of their own. A relay replaces a lost check at once, so among the agents' connections they would
//! evict each other for ever.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::AbortHandle,
};
use tokio_util::task::TaskTracker;

/// This many connections beyond the limit may wait for their first message, so that a check can get
/// in while the replica is full.
const HEADROOM: usize = 32;

pub struct Connections {
    limit: usize,
    /// One for each connection, and for each tunnel that has outlived its connection.
    tasks: TaskTracker,
    evictable: Mutex<Evictable>,
    /// Anybody can ask for a check, so they are limited too.
    max_checks: usize,
    places_for_checks: Arc<Semaphore>,
    cut: Family<[(&'static str, &'static str); 1], Counter>,
}

/// The connections on which nobody has authenticated yet, oldest first. They are closed to make room
/// for new ones, so that handshakes left half open cannot lock agents out.
#[derive(Default)]
struct Evictable {
    /// These have yet to send their first message.
    silent: BTreeMap<u64, AbortHandle>,
    admitted: BTreeMap<u64, AbortHandle>,
}

impl Connections {
    pub fn new(limit: usize, max_checks: usize, registry: &mut Registry) -> Self {
        let cut = Family::default();
        registry.register("connections_cut", "Client connections closed by force", cut.clone());
        Self {
            limit,
            tasks: TaskTracker::new(),
            evictable: Mutex::default(),
            max_checks,
            places_for_checks: Arc::new(Semaphore::new(max_checks)),
            cut,
        }
    }

    pub fn open(&self) -> usize {
        let checks = self.max_checks - self.places_for_checks.available_permits();
        self.tasks.len() + checks
    }

    /// Runs a new connection, unless there is no room for it.
    pub(super) fn spawn<F: Future<Output = ()> + Send>(
        self: &Arc<Self>,
        id: u64,
        serve: impl FnOnce() -> F + Send + 'static,
    ) {
        if self.tasks.len() >= self.limit + HEADROOM && !self.evict_one() {
            self.note_cut("full");
            return;
        }
        let connections = self.clone();
        // The lock is taken first, so that the task cannot remove its entry before it is there.
        let mut evictable = self.evictable.lock();
        let task = self.tasks.spawn(async move {
            serve().await;
            connections.exempt_from_eviction(id);
        });
        evictable.silent.insert(id, task.abort_handle());
    }

    /// Whether a connection that has sent its first message may go on, within the limit.
    pub(super) fn admit(&self, id: u64) -> bool {
        let mut evictable = self.evictable.lock();
        let Some(task) = evictable.silent.remove(&id) else { return false };
        if self.tasks.len().saturating_sub(evictable.silent.len()) > self.limit {
            let Some((_, oldest)) = evictable.admitted.pop_first() else {
                self.note_cut("full");
                return false;
            };
            oldest.abort();
            self.note_cut("evicted");
        }
        evictable.admitted.insert(id, task);
        true
    }

    pub(super) fn place_for_check(&self) -> Option<OwnedSemaphorePermit> {
        self.places_for_checks.clone().try_acquire_owned().ok()
    }

    pub(super) fn spawn_tunnel(&self, tunnel: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(tunnel);
    }

    pub(super) async fn until_all_closed(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub(super) fn exempt_from_eviction(&self, id: u64) {
        let mut evictable = self.evictable.lock();
        evictable.silent.remove(&id);
        evictable.admitted.remove(&id);
    }

    pub(super) fn evict_one(&self) -> bool {
        let Some(oldest) = self.evictable.lock().take_oldest() else { return false };
        oldest.abort();
        self.note_cut("evicted");
        true
    }

    pub(super) fn note_cut(&self, reason: &'static str) {
        self.cut.get_or_create(&[("reason", reason)]).inc();
    }
}

impl Evictable {
    fn take_oldest(&mut self) -> Option<AbortHandle> {
        let id = *self.silent.keys().take(1).chain(self.admitted.keys().take(1)).min()?;
        self.silent.remove(&id).or_else(|| self.admitted.remove(&id))
    }
}
