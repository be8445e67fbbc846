//! Snapshots kept for the later pages of a list.

use std::collections::VecDeque;

use super::Store;
use crate::api::{Revision, object::Object};

const MAX_SNAPSHOTS: usize = 256;
const IDLE_SWEEPS: u32 = 2;

/// The tree nodes that a change copies while a snapshot holds the old ones.
const PATH_BYTES: usize = 1024;

/// A snapshot is free when taken. It comes to cost what the live store has since let go of.
#[derive(Debug, Default)]
pub struct Retained {
    /// Oldest first.
    snapshots: VecDeque<Snapshot>,
    /// The bytes that the live store has ever let go of.
    churn: usize,
    own_weight: usize,
    limit: usize,
}

#[derive(Debug)]
struct Snapshot {
    store: Store,
    churn_when_taken: usize,
    /// What it did not share with the live store even then.
    own_weight: usize,
    idle_sweeps: u32,
}

impl Retained {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.trim();
    }

    pub fn get(&mut self, revision: Revision) -> Option<&Store> {
        let snapshot = self.snapshots.iter_mut().rfind(|s| s.store.revision == revision)?;
        snapshot.idle_sweeps = 0;
        Some(&snapshot.store)
    }

    pub fn insert(&mut self, store: &Store, live: &Store) {
        if self.get(store.revision).is_some() {
            return;
        }
        let own_weight = store.weight_beyond(live);
        self.own_weight += own_weight;
        let churn_when_taken = self.churn;
        self.snapshots.push_back(Snapshot {
            store: store.clone(),
            churn_when_taken,
            own_weight,
            idle_sweeps: 0,
        });
        self.trim();
    }

    /// The live store has changed, and let go of `replaced`.
    pub fn note(&mut self, replaced: Option<&Object>) {
        let dropped = replaced.map_or(0, Object::weight);
        self.churn = self.churn.wrapping_add(dropped + PATH_BYTES);
        self.trim();
    }

    pub fn churn(&self) -> usize {
        self.churn
    }

    pub fn weight(&self) -> usize {
        let oldest = self.snapshots.front();
        oldest.map_or(0, |oldest| self.churn.wrapping_sub(oldest.churn_when_taken))
            + self.own_weight
    }

    fn trim(&mut self) {
        while self.weight() > self.limit || self.snapshots.len() > MAX_SNAPSHOTS {
            let Some(oldest) = self.snapshots.pop_front() else { break };
            self.own_weight -= oldest.own_weight;
        }
    }

    pub fn sweep(&mut self) {
        self.snapshots.retain_mut(|snapshot| {
            snapshot.idle_sweeps += 1;
            snapshot.idle_sweeps <= IDLE_SWEEPS
        });
        self.own_weight = self.snapshots.iter().map(|snapshot| snapshot.own_weight).sum();
    }
}
