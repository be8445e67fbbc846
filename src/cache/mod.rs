//! The state of one mirror, with no I/O and no clock.

mod batch;
mod comparison;
mod delivery;
mod early_bookmarks;
mod extent;
mod feed;
mod feeds;
mod frame;
mod gap;
pub mod gzip;
mod index;
mod listing;
mod log;
mod outline;
mod retained;
mod rewind;
mod segments;
mod store;
#[cfg(test)]
mod tests;
mod view;
mod window;

use std::{sync::Arc, task::Waker, time::Instant};

pub use self::{
    batch::{EventEncoder, LoggedEvent, WatchProgress},
    comparison::{Blame, Comparison, Difference, Version},
    delivery::Delivery,
    extent::Extent,
    feed::Interest,
    feeds::WatcherId,
    gap::{Encoder, Gap, NetChanges},
    index::{BuiltIndex, MissingIndex},
    listing::{Listing, Paging},
    retained::{Baseline, RetainedSnapshot},
    rewind::Rewind,
    segments::Segments,
    store::{Rebuild, Store},
    view::View,
};
use self::{
    early_bookmarks::EarlyBookmarks,
    feeds::Feeds,
    log::{Change, ChangeLog},
    retained::Retained,
};
use crate::api::{
    Malformed, Revision, event::EventType, object::Object, schema::Schema, selector::Selector,
};

/// Going further back than this many changes is left to the apiserver.
const MAX_UNDO: usize = 4096;

/// The objects of one resource, the changes that led to them, and the watchers that follow those.
///
/// One writer applies upstream's events in order. Each updates the [`Store`], which is a persistent
/// map, and is appended to a log that is bounded in bytes. A list takes a snapshot of the store,
/// which costs a few reference counts, and encodes it without holding the cache. A watcher is only
/// a position in the log. When its connection has room, it takes references to the changes that follow
/// that position, and it too encodes them without holding the cache.
///
/// The obvious way to fan out is a queue per watcher. It costs a push per watcher and event, lets
/// each slow watcher hold its own backlog, and delivers events one at a time. Here an event is
/// appended once and encoded once. A slow watcher costs nothing until the log drops what it needs,
/// and whatever it has missed goes out as one write.
///
/// The cache never wakes a task or reads a clock itself: the caller passes `now` in and gets the
/// wakers back. That is what lets a seeded simulation drive it through every order of events.
#[derive(Debug)]
pub struct Cache {
    schema: Arc<Schema>,
    store: Store,
    log: ChangeLog,
    /// The part of the log that it keeps when memory is short.
    log_share: usize,
    early_bookmarks: EarlyBookmarks,
    feeds: Feeds,
    retained: Retained,
    ending: Option<Ending>,
}

/// What a watcher gets next.
#[derive(Debug, PartialEq, Eq)]
pub enum Polled<T> {
    /// Some events, in order: a [`Delivery`], or the bytes that it has become.
    Events(T),
    /// A bookmark is due now, at [`Cache::position`].
    Bookmark,
    /// Its waker is called when there is more.
    CaughtUp,
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// What it was sent has no gap, so it may resume from there.
    Clean,
    /// What it holds cannot be continued; it must list again.
    Expired,
}

/// We never saw the state at a revision: it is before the log, or inside a bridged gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unresumable {
    /// The next revision that a watch can start from.
    pub oldest: Revision,
}

/// Upstream said something that cannot follow from what it said before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("upstream's history is inconsistent: {0}")]
pub struct Inconsistent(pub &'static str);

impl Cache {
    pub fn new(schema: Arc<Schema>, store: Store, history_limit: usize) -> Self {
        let log = ChangeLog::new(store.revision, history_limit);
        Self::with_log(schema, store, log)
    }

    fn with_log(schema: Arc<Schema>, store: Store, log: ChangeLog) -> Self {
        Self {
            log_share: log.limit(),
            early_bookmarks: EarlyBookmarks::new(store.revision, log.logged()),
            retained: Retained::new(log.limit()),
            feeds: Feeds::default(),
            ending: None,
            schema,
            store,
            log,
        }
    }

    /// The same objects and history, without the watchers. It reads no object, so it is quick.
    pub fn copy(&self) -> Result<Self, Malformed> {
        let log = self.log.converted(|object| Ok(object.clone()))?;
        Ok(Self::with_log(self.schema.clone(), self.store.clone(), log))
    }

    /// The same objects and history under another schema, without the watchers.
    pub fn copy_for(&self, schema: Arc<Schema>) -> Result<Self, Malformed> {
        let has_same_fields = schema.fields == self.schema.fields;
        let convert = |object: &Arc<Object>| {
            if has_same_fields {
                return Ok(object.clone());
            }
            Object::parse(&schema, object.item()).map(Arc::new)
        };
        let mut store = Store::default();
        let log = self.log.converted(convert)?;
        for object in self.store.iter() {
            store.replace(None, Some(&convert(object)?));
        }
        store.revision = self.revision();
        Ok(Self::with_log(schema, store, log))
    }

    /// The revision up to which the cache is complete.
    pub fn revision(&self) -> Revision {
        self.store.revision
    }

    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Takes in the next change from upstream.
    pub fn apply(&mut self, event_type: EventType, object: Object) -> Result<(), Inconsistent> {
        let revision = object.revision;
        if revision <= self.revision() {
            return Err(Inconsistent("a change did not raise the revision"));
        }
        let before = self.store.get(&object.key).cloned();
        let fits = match &before {
            None => event_type == EventType::Added,
            Some(before) => event_type != EventType::Added && before.uid() == object.uid(),
        };
        if !fits {
            return Err(Inconsistent("a change does not fit the object that we hold"));
        }
        let after = if event_type == EventType::Deleted { None } else { Some(Arc::new(object)) };
        self.store.replace(before.as_ref(), after.as_ref());
        self.store.revision = revision;
        self.append(Change::write(revision, before, after));
        Ok(())
    }

    /// Notes that nothing else changed up to `revision`.
    pub fn advance(&mut self, revision: Revision) {
        self.store.revision = self.store.revision.max(revision);
    }

    /// Moves on to a relisted store, and sends watchers the difference in place of the changes
    /// that upstream no longer has. Nothing may have been applied since the gap was measured.
    pub fn bridge(&mut self, gap: &mut Gap) {
        let revisions = self.revision()..gap.store.revision;
        for change in gap.changes.drain(..) {
            self.append(change);
        }
        // Watchers need not hear of an object's new bytes, but lists get them.
        for old in &gap.reencoded {
            self.retained.note(Some(old));
        }
        // The caller frees the old store, after it has let go of the cache.
        std::mem::swap(&mut self.store, &mut gap.store);
        self.feeds.bridged(&revisions);
        self.log.add_gap(revisions);
    }

    /// Ends every watch, now and later.
    pub fn close(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.feeds.end_all(ending);
    }

    /// Ends the watches that are open now, and keeps the state.
    pub fn end_watches(&mut self) {
        self.feeds.end_all(Ending::Clean);
    }

    /// The watchers that have something new. The caller wakes them once it has let go of the cache.
    pub fn take_wakers(&mut self, now: Instant) -> Vec<Waker> {
        let revision = self.revision();
        let logged = self.log.logged();
        if let Some(since) = self.early_bookmarks.poll(revision, logged, self.log_share, now) {
            self.feeds.bookmark_idle_since(since);
        }
        self.feeds.take_wakers(now)
    }

    /// When [`Self::take_wakers`] will have more, even if nothing else happens.
    pub fn next_wake(&self) -> Option<Instant> {
        self.feeds.next_wake()
    }

    /// The current state. It costs the same for any number of objects.
    pub fn snapshot(&self) -> Store {
        self.store.clone()
    }

    /// Notes that `selector` is in use, and returns an index that would speed it up, unless
    /// `client` has had its share of them built.
    pub fn missing_index(&mut self, selector: &Selector, client: u64) -> Option<MissingIndex> {
        self.store.missing_index(selector, client)
    }

    pub fn add_index(&mut self, built: BuiltIndex) {
        self.store.add_index(built);
    }

    pub fn drop_indexes(&mut self) {
        self.store.indexes.clear();
    }

    /// Whether [`Self::snapshot_at`] would give a rewind that is too long for a thread that serves others.
    pub fn is_long_rewind(&self, revision: Revision) -> bool {
        let later_changes = self.changes_to_undo(revision).map_or(0, |changes| changes.len());
        !self.retained.contains(revision) && later_changes > rewind::LONG_REWIND
    }

    /// The state at exactly `revision`, if it was retained or the log can be undone that far.
    pub fn snapshot_at(&mut self, revision: Revision) -> Option<Rewind> {
        if let Some(store) = self.retained.get(revision) {
            return Some(Rewind { store: store.clone(), revision, changes: Vec::new() });
        }
        let changes = self.changes_to_undo(revision)?.cloned().collect();
        Some(Rewind { store: self.snapshot(), revision, changes })
    }

    /// What to weigh a snapshot at `revision` against. `None` if such a snapshot is retained already.
    pub fn baseline_for(&mut self, revision: Revision) -> Option<Baseline> {
        self.retained.baseline_for(revision, &self.store)
    }

    /// Keeps a snapshot for the pages that follow its first. Returns the snapshots that had to make
    /// room, for the caller to free once it has let go of the cache.
    #[must_use]
    pub fn retain(&mut self, snapshot: RetainedSnapshot) -> Vec<RetainedSnapshot> {
        self.retained.insert(snapshot)
    }

    /// Starts a watcher on the changes after `revision`, which may be ahead of the cache.
    pub fn subscribe(
        &mut self,
        interest: Interest,
        revision: Revision,
    ) -> Result<WatcherId, Unresumable> {
        let next = self.log.resume_point(revision)?;
        Ok(self.feeds.subscribe(interest, revision, next, &self.log, self.ending))
    }

    pub fn unsubscribe(&mut self, watcher: WatcherId) {
        self.feeds.unsubscribe(watcher);
    }

    pub fn encoder_for(&self, watcher: WatcherId) -> EventEncoder {
        EventEncoder {
            schema: self.schema.clone(),
            detail: self.feeds.detail_of(watcher),
            meter: self.log.frames.clone(),
        }
    }

    /// What a watcher gets next. Taking events does not move it on: [`Self::note_sent`] does.
    ///
    /// `None` means that it is far behind, and has passed over a stretch of the log that has no event for
    /// it. The caller lets go of the cache, so that the writer gets its turn, and asks again.
    pub fn poll(&mut self, watcher: WatcherId, waker: &Waker) -> Option<Polled<Delivery>> {
        self.log.forget_excess_frames();
        self.feeds.poll(watcher, waker, &self.log, &self.schema)
    }

    /// Moves a watcher past a chunk. This must come before any other question about that watcher.
    pub fn note_sent(&mut self, watcher: WatcherId, progress: WatchProgress) {
        self.feeds.note_sent(watcher, progress);
    }

    /// In place of a bookmark, for a watcher that takes none and skips noise: the newest event that it
    /// skipped, if that would move its revision on.
    pub fn take_skipped(&mut self, watcher: WatcherId) -> Option<LoggedEvent> {
        self.feeds.take_skipped(watcher, &self.log, &self.schema)
    }

    /// Whether a watcher's selector is one of many that are all tested against the same changes.
    pub fn is_crowding(&self, watcher: WatcherId) -> bool {
        self.feeds.is_crowding(watcher)
    }

    /// How many logged changes a watcher has yet to pass.
    pub fn backlog(&self, watcher: WatcherId) -> usize {
        self.log.since(self.feeds.next_of(watcher)).len()
    }

    /// The bytes of all the objects that it has ever replaced or removed. It wraps around.
    pub fn released_bytes(&self) -> usize {
        self.retained.churn()
    }

    /// The revision up to which a watcher has been sent everything: the value for its bookmarks.
    pub fn position(&self, watcher: WatcherId) -> Revision {
        self.feeds.position(watcher, &self.log, &self.schema, self.revision())
    }

    /// Forgets snapshots and indexes that have gone unused for some calls, and the last outline.
    pub fn sweep(&mut self) {
        self.retained.sweep();
        self.store.sweep_indexes();
        self.store.last_outline.forget();
    }

    /// The shares are in bytes. The log may be longer than its share, until [`Self::trim_log`].
    pub fn set_shares(&mut self, log: usize, snapshots: usize) {
        self.log_share = log.min(self.log.limit());
        self.retained.set_limit(snapshots.min(self.log.limit()));
    }

    pub fn trim_log(&mut self) {
        self.log.trim_to(self.log_share);
    }

    pub fn log_bytes(&self) -> usize {
        self.log.trimmable_weight()
    }

    /// The bytes of all the changes that it has ever logged. It wraps around.
    pub fn logged_bytes(&self) -> usize {
        self.log.logged()
    }

    pub fn usage(&self) -> Usage {
        Usage {
            objects: self.store.len(),
            store_bytes: self.store.weight(),
            history_bytes: self.log.weight() + self.retained.weight(),
            feeds: self.feeds.len(),
            watchers: self.feeds.watchers(),
        }
    }

    /// The changes after `revision`, if the log has them all and they are not too many.
    fn changes_to_undo(
        &self,
        revision: Revision,
    ) -> Option<impl ExactSizeIterator<Item = &Arc<Change>>> {
        let first = self.log.resume_point(revision).ok()?;
        let changes = self.log.since(first);
        if revision > self.revision() || changes.len() > MAX_UNDO {
            return None;
        }
        Some(changes)
    }

    fn append(&mut self, change: Change) {
        self.retained.note(change.before.as_deref());
        self.feeds.dispatch(self.log.end(), &change, &self.schema);
        self.log.push(change);
    }
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub objects: usize,
    pub store_bytes: usize,
    pub history_bytes: usize,
    pub feeds: usize,
    pub watchers: usize,
}
