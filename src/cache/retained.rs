//! Snapshots kept for the later pages of a list.

use std::collections::VecDeque;

use super::Store;
use crate::api::{Revision, object::Object};

/// A snapshot of a quiet resource weighs nothing, so their number has a limit too.
const MAX_SNAPSHOTS: usize = 256;

/// A pager asks for its next page at once, so a snapshot that outlasts this many sweeps unused is dropped.
const IDLE_SWEEPS: u32 = 2;

/// The tree nodes that a change copies while a snapshot holds the old ones.
pub(super) const PATH_BYTES: usize = 1024;

/// A snapshot is free when taken. It comes to cost what the live store has since let go of.
#[derive(Debug, Default)]
pub struct Retained {
    /// The oldest is first.
    snapshots: VecDeque<RetainedSnapshot>,
    /// The bytes that the live store has ever let go of.
    churn: usize,
    own_weight: usize,
    limit: usize,
}

#[derive(Debug)]
pub struct RetainedSnapshot {
    store: Store,
    churn_when_taken: usize,
    /// What it did not share with the live store even then.
    own_weight: usize,
    idle_sweeps: u32,
}

/// The live store at one moment. The caller weighs a snapshot against it without holding the cache.
#[derive(Debug)]
pub struct Baseline {
    live: Store,
    churn: usize,
}

impl Baseline {
    /// It takes time for each object in which `store` differs from the live store.
    pub fn weigh(self, store: &Store) -> RetainedSnapshot {
        RetainedSnapshot {
            store: store.clone(),
            churn_when_taken: self.churn,
            own_weight: store.weight_beyond(&self.live),
            idle_sweeps: 0,
        }
    }
}

impl Retained {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.trim();
    }

    pub fn contains(&self, revision: Revision) -> bool {
        self.snapshots.iter().any(|snapshot| snapshot.store.revision == revision)
    }

    /// The snapshot at `revision`, which then counts as used.
    pub fn get(&mut self, revision: Revision) -> Option<&Store> {
        let snapshot = self.snapshots.iter_mut().rfind(|s| s.store.revision == revision)?;
        snapshot.idle_sweeps = 0;
        Some(&snapshot.store)
    }

    pub fn baseline_for(&mut self, revision: Revision, live: &Store) -> Option<Baseline> {
        if self.get(revision).is_some() {
            return None;
        }
        Some(Baseline { live: live.clone(), churn: self.churn })
    }

    /// Returns the snapshots that it does not keep.
    pub fn insert(&mut self, snapshot: RetainedSnapshot) -> Vec<RetainedSnapshot> {
        if self.contains(snapshot.store.revision) {
            return vec![snapshot];
        }
        self.own_weight += snapshot.own_weight;
        // Another snapshot may have been taken and kept while this one was weighed.
        let age = self.churn_since(&snapshot);
        let older = self.snapshots.partition_point(|other| self.churn_since(other) >= age);
        self.snapshots.insert(older, snapshot);
        self.trim()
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
        let churn = self.snapshots.front().map_or(0, |oldest| self.churn_since(oldest));
        churn + self.own_weight
    }

    fn churn_since(&self, snapshot: &RetainedSnapshot) -> usize {
        self.churn.wrapping_sub(snapshot.churn_when_taken)
    }

    /// Returns the snapshots that were over the limits.
    fn trim(&mut self) -> Vec<RetainedSnapshot> {
        let mut evicted = Vec::new();
        while self.weight() > self.limit || self.snapshots.len() > MAX_SNAPSHOTS {
            let Some(oldest) = self.snapshots.pop_front() else { break };
            self.own_weight -= oldest.own_weight;
            evicted.push(oldest);
        }
        evicted
    }

    pub fn sweep(&mut self) {
        self.snapshots.retain_mut(|snapshot| {
            snapshot.idle_sweeps += 1;
            snapshot.idle_sweeps <= IDLE_SWEEPS
        });
        self.own_weight = self.snapshots.iter().map(|snapshot| snapshot.own_weight).sum();
    }
}
