//! When each client last wrote each resource, so that `max-age` never hides its own writes from it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::limit::ClientKey;

const MAX_ENTRIES: usize = 100_000;

pub struct OwnWrites {
    /// The longest `max-age` of any rule. No proof that could be used is older.
    remembered_for: Duration,
    /// Two keys with one hash only make a read strict that need not have been.
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    finished: HashMap<u64, Instant>,
    /// When the table was last emptied for being full. Anyone may have written before that.
    overflowed: Option<Instant>,
}

/// A resource's group and plural. All its versions are the same objects.
pub type GroupResource<'a> = (&'a str, &'a str);

impl OwnWrites {
    pub fn new(remembered_for: Duration) -> Self {
        Self { remembered_for, hasher: RandomState::new(), state: Mutex::default() }
    }

    /// A write by a caller whom we could not identify counts as everybody's.
    pub fn key(&self, client: Option<&ClientKey>, resource: GroupResource<'_>) -> u64 {
        self.hasher.hash_one((client, resource))
    }

    /// The write has just finished, or may have.
    pub fn record(&self, key: u64) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.finished.len() >= MAX_ENTRIES {
            state.finished.retain(|_, at| now - *at <= self.remembered_for);
            if state.finished.len() > MAX_ENTRIES / 2 {
                *state = State { finished: HashMap::new(), overflowed: Some(now) };
            }
        }
        state.finished.insert(key, now);
    }

    pub fn last(&self, client: &ClientKey, resource: GroupResource<'_>) -> Option<Instant> {
        let keys = [Some(client), None].map(|client| self.key(client, resource));
        let state = self.state.lock();
        keys.iter().filter_map(|key| state.finished.get(key).copied()).max().max(state.overflowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_table_forgets_no_recent_write() {
        let (writes, client) = (OwnWrites::new(Duration::from_secs(3)), ClientKey::unproven(1));
        writes.record(writes.key(Some(&client), ("", "pods")));
        (0..MAX_ENTRIES as u64).for_each(|key| writes.record(key));
        assert_eq!(writes.last(&client, ("", "pods")), Some(Instant::now()));
        assert!(writes.state.lock().finished.len() < MAX_ENTRIES);
    }
}
