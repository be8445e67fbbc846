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
    /// The cache's revision at the last round.
    revision: Revision,
    /// How many bytes the cache had ever logged at the last round.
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
        let new_bytes = logged.wrapping_sub(self.logged);
        let is_too_soon = self.not_before.is_some_and(|not_before| now < not_before);
        if new_bytes <= kept / 3 || is_too_soon {
            return None;
        }
        let last_round = self.revision;
        *self = Self { revision, logged, not_before: Some(now + MIN_INTERVAL) };
        Some(last_round)
    }
}
