//! When idle watchers need a bookmark, so that their revisions do not leave the log.
//!
//! A watcher of one node's pods may get no event while the log turns over. Had it to resume then,
//! here or on another replica, its revision would be too old. So there is a round of bookmarks each
//! time that a third of the log is new, and no revision gets to be older than two thirds of it.

use std::time::{Duration, Instant};

use crate::api::Revision;

/// However short the log, bookmarks must not outnumber its events by far.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct EarlyBookmarks {
    /// At the last round: the cache's revision, and how many bytes it had ever logged.
    revision: Revision,
    logged: usize,
    not_before: Option<Instant>,
}

impl EarlyBookmarks {
    pub fn new(revision: Revision, logged: usize) -> Self {
        Self { revision, logged, not_before: None }
    }

    /// If a round is due, the revision of the one before. The log keeps at least `kept` bytes.
    pub fn poll(
        &mut self,
        revision: Revision,
        logged: usize,
        kept: usize,
        now: Instant,
    ) -> Option<Revision> {
        let is_due = logged.wrapping_sub(self.logged) > kept / 3 && self.not_before <= Some(now);
        let next = Self { revision, logged, not_before: Some(now + MIN_INTERVAL) };
        is_due.then(|| std::mem::replace(self, next).revision)
    }
}
