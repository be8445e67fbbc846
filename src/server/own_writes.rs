//! When each client last wrote each resource, so that no rule hides its own writes from it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::limit::ClientKey;

const MAX_ENTRIES: usize = 100_000;

/// A full table forgets older writes.
const MIN_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct OwnWrites {
    /// Two keys with one hash only make a read strict that need not have been.
    hasher: RandomState,
    state: Mutex<WriteTimes>,
}

#[derive(Default)]
struct WriteTimes {
    finished: HashMap<u64, Instant>,
    /// Anyone may have written before this.
    forgotten_until: Option<Instant>,
}

/// A resource's group and plural. All its versions are the same objects.
pub type GroupResource<'a> = (&'a str, &'a str);

impl OwnWrites {
    pub fn begin(
        &self,
        client: Option<&ClientKey>,
        resource: GroupResource<'_>,
    ) -> WriteInFlight<'_> {
        WriteInFlight {
            own_writes: self,
            key: self.key(client, resource),
            counts: client.is_some(),
        }
    }

    /// A write by a caller whom we could not identify counts as everybody's.
    fn key(&self, client: Option<&ClientKey>, resource: GroupResource<'_>) -> u64 {
        self.hasher.hash_one((client, resource))
    }

    /// Records a write that has just finished, or whose caller has stopped waiting for it.
    fn record(&self, key: u64) {
        let mut state = self.state.lock();
        let now = Instant::now();
        if state.finished.len() >= MAX_ENTRIES {
            state.finished.retain(|_, at| now - *at <= MIN_MEMORY);
            state.forgotten_until = state.forgotten_until.max(now.checked_sub(MIN_MEMORY));
            if state.finished.len() > MAX_ENTRIES / 2 {
                *state = WriteTimes { finished: HashMap::new(), forgotten_until: Some(now) };
            }
        }
        state.finished.insert(key, now);
    }

    pub fn last(&self, client: &ClientKey, resource: GroupResource<'_>) -> Option<Instant> {
        let keys = [Some(client), None].map(|client| self.key(client, resource));
        let state = self.state.lock();
        let remembered = keys.iter().filter_map(|key| state.finished.get(key).copied()).max();
        remembered.max(state.forgotten_until)
    }
}

/// Records a write when it is dropped, because one whose caller hangs up may still take effect.
pub struct WriteInFlight<'a> {
    own_writes: &'a OwnWrites,
    key: u64,
    /// A write by an unidentified caller makes everybody's reads strict, so it must be seen to succeed.
    counts: bool,
}

impl WriteInFlight<'_> {
    pub fn finish(mut self, succeeded: bool) {
        self.counts |= succeeded;
    }
}

impl Drop for WriteInFlight<'_> {
    fn drop(&mut self) {
        if self.counts {
            self.own_writes.record(self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_table_hides_no_write() {
        let writes = OwnWrites::default();
        let client = ClientKey::unproven(1);
        for pause in [Duration::ZERO, 2 * MIN_MEMORY] {
            let written = Instant::now();
            writes.record(writes.key(Some(&client), ("", "pods")));
            (0..MAX_ENTRIES as u64 * 3 / 4).for_each(|key| writes.record(key));
            tokio::time::advance(pause).await;
            (0..MAX_ENTRIES as u64 / 2).for_each(|key| writes.record(!key));
            assert!(writes.last(&client, ("", "pods")) >= Some(written));
            assert!(writes.state.lock().finished.len() < MAX_ENTRIES);
        }
    }
}
