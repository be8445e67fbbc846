//! The open connections of all agents, and the limit on their number.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tokio::task::AbortHandle;
use tokio_util::task::TaskTracker;

pub struct Connections {
    limit: usize,
    /// One for each connection, and for each tunnel that has outlived its connection.
    tasks: TaskTracker,
    /// Those on which nobody has authenticated yet, oldest first. They are closed to make room for
    /// new ones, so that handshakes left half open cannot lock agents out.
    evictable: Mutex<BTreeMap<u64, AbortHandle>>,
    cut: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Connections {
    pub fn new(limit: usize, registry: &mut Registry) -> Self {
        let cut = Family::default();
        registry.register("connections_cut", "Client connections closed by force", cut.clone());
        Self { limit, tasks: TaskTracker::new(), evictable: Mutex::default(), cut }
    }

    pub fn open(&self) -> usize {
        self.tasks.len()
    }

    /// Runs a new connection, unless there is no room for it.
    pub(super) fn spawn<F: Future<Output = ()> + Send>(
        self: &Arc<Self>,
        id: u64,
        serve: impl FnOnce() -> F + Send + 'static,
    ) {
        if self.open() >= self.limit && !self.evict_one() {
            return self.note_cut("full");
        }
        // Locked first, so that the task cannot remove its entry before it is there.
        let (mut evictable, connections) = (self.evictable.lock(), self.clone());
        let task = self.tasks.spawn(async move {
            serve().await;
            connections.exempt_from_eviction(id);
        });
        evictable.insert(id, task.abort_handle());
    }

    pub(super) fn spawn_tunnel(&self, tunnel: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(tunnel);
    }

    pub(super) async fn until_all_closed(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub(super) fn exempt_from_eviction(&self, id: u64) {
        self.evictable.lock().remove(&id);
    }

    pub(super) fn evict_one(&self) -> bool {
        let oldest = self.evictable.lock().pop_first();
        oldest.map(|(_, task)| task.abort()).inspect(|()| self.note_cut("evicted")).is_some()
    }

    pub(super) fn note_cut(&self, reason: &'static str) {
        self.cut.get_or_create(&[("reason", reason)]).inc();
    }
}
