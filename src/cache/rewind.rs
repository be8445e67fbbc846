//! Reaching an earlier state by undoing the changes since.

use std::sync::Arc;

use super::{Store, log::Change, retained::PATH_BYTES, view::LONG_SCAN};
use crate::api::Revision;

/// Undoing a change copies a path of the store's tree, which takes as long as testing this many objects.
const TESTS_PER_UNDO: usize = 32;

/// Undoing more changes than this takes as long as a long scan.
pub(super) const LONG_REWIND: usize = LONG_SCAN / TESTS_PER_UNDO;

/// The work of reaching an earlier state, which the caller does without holding the cache.
#[derive(Debug)]
pub struct Rewind {
    pub(super) store: Store,
    pub(super) revision: Revision,
    /// The changes since `revision`, oldest first.
    pub(super) changes: Vec<Arc<Change>>,
}

impl Rewind {
    /// What [`Self::finish`] costs, as a number of objects that could be tested in that time.
    pub fn work(&self) -> usize {
        self.changes.len() * TESTS_PER_UNDO
    }

    /// About how much of the store's tree the earlier state will not share with the present one.
    pub fn copied_bytes(&self) -> usize {
        self.changes.len() * PATH_BYTES
    }

    pub fn finish(self) -> Store {
        let mut store = self.store;
        for change in self.changes.iter().rev() {
            store.replace(change.after.as_ref(), change.before.as_ref());
        }
        store.revision = self.revision;
        store
    }
}
