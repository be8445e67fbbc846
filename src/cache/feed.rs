//! One feed: a selector, its watchers, and the log positions that it recently matched.

use std::{collections::VecDeque, sync::Arc, task::Waker, time::Instant};

use parking_lot::Mutex;
use slab::Slab;

use super::{
    Ending,
    batch::{LoggedEvent, PendingEvent},
    delivery::SharedWindow,
    log::{Change, ChangeLog, Sequence},
    window::Window,
};
use crate::api::{Revision, event::EventType, render::Detail, schema::Schema, selector::Selector};

/// How many matches a feed remembers. A watcher further behind filters the log for itself.
const RECENT_MATCHES: usize = 128;

/// A watcher that filters the log for itself holds the cache for only this many changes at a time.
const MAX_TESTED_AT_ONCE: Sequence = 256;

/// A window takes half a megabyte, and compresses each event once more.
const MIN_WATCHERS_OF_A_WINDOW: usize = 16;

/// Which events a watcher gets, and how. Each such choice has its own feed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Interest {
    pub selector: Selector,
    pub detail: Detail,
    pub skips_noise: bool,
    /// Its watchers take gzip, and one event may be compressed against another.
    pub shares_a_window: bool,
}

impl From<Selector> for Interest {
    fn from(selector: Selector) -> Self {
        Self { selector, detail: Detail::FULL, skips_noise: false, shares_a_window: false }
    }
}

#[derive(Debug)]
pub(super) struct Feed {
    pub interest: Arc<Interest>,
    /// The hash of the equality that it is filed under.
    pub term: Option<u64>,
    pub watchers: Slab<FeedWatcher>,
    /// Its watchers have yet to be woken.
    pub dirty: bool,
    pub no_wake_before: Option<Instant>,
    /// Every match from `recent_from` on.
    recent: VecDeque<RecentMatch>,
    recent_from: Sequence,
    last_skipped: Option<Sequence>,
    window: Option<Arc<Mutex<Window>>>,
}

#[derive(Debug)]
struct RecentMatch {
    at: Sequence,
    event_type: EventType,
}

#[derive(Debug)]
pub(super) struct FeedWatcher {
    /// It gets only changes that follow this revision.
    pub start: Revision,
    /// The revision of the last event that it was sent.
    pub sent: Revision,
    /// It needs no change before this position in the log.
    pub next: Sequence,
    pub bookmark_due: bool,
    /// It started ahead of the cache, at a revision that turned out to be inside a gap.
    pub stranded: bool,
    pub ending: Option<Ending>,
    pub waker: Option<Waker>,
}

impl Feed {
    pub fn new(interest: Arc<Interest>, term: Option<u64>, recent_from: Sequence) -> Self {
        Self {
            interest,
            term,
            watchers: Slab::with_capacity(1),
            dirty: false,
            no_wake_before: None,
            recent: VecDeque::new(),
            recent_from,
            last_skipped: None,
            window: None,
        }
    }

    /// Returns whether its watchers get the change that is about to be logged at `at`.
    pub fn note(&mut self, at: Sequence, change: &Change, schema: &Schema) -> bool {
        let Some(event_type) = change.event_for(&self.interest.selector) else { return false };
        if self.skips(change, event_type, schema) {
            self.last_skipped = Some(at);
            return false;
        }
        if self.recent.len() == RECENT_MATCHES
            && let Some(forgotten) = self.recent.pop_front()
        {
            self.recent_from = forgotten.at + 1;
        }
        self.recent.push_back(RecentMatch { at, event_type });
        true
    }

    /// Returns whether it opened one.
    pub fn open_window_if_worth_it(&mut self) -> bool {
        let opens = self.window.is_none()
            && self.interest.shares_a_window
            && self.watchers.len() >= MIN_WATCHERS_OF_A_WINDOW;
        if opens {
            self.window = Some(Arc::default());
        }
        opens
    }

    /// Returns whether it closed one.
    pub fn close_window_unless_worth_it(&mut self) -> bool {
        let closes = self.window.is_some() && self.watchers.len() < MIN_WATCHERS_OF_A_WINDOW / 2;
        if closes {
            self.window = None;
        }
        closes
    }

    /// Its window, if it has one, for a batch that starts at `start`.
    pub fn window_for(&self, start: Sequence) -> Option<SharedWindow> {
        let window = self.window.clone()?;
        let earlier_matches = self.recent.partition_point(|recent| recent.at < start);
        let quiet_since = match earlier_matches.checked_sub(1) {
            Some(last) => self.recent[last].at + 1,
            // The feed may have had any number of events before those that it remembers.
            None => self.recent_from.min(start),
        };
        Some(SharedWindow { window, quiet_since })
    }

    /// Whether the log no longer has an event that `watcher` may need.
    pub fn has_lost(&self, watcher: &FeedWatcher, log: &ChangeLog) -> bool {
        if watcher.stranded {
            return true;
        }
        if watcher.next >= log.start() {
            return false;
        }
        if watcher.next < self.recent_from {
            return true;
        }
        self.recent_since(watcher.next).next().is_some_and(|recent| recent.at < log.start())
    }

    /// Whether `watcher` is known to have been sent all its events.
    pub fn is_caught_up(&self, watcher: &FeedWatcher, log: &ChangeLog, schema: &Schema) -> bool {
        watcher.ending != Some(Ending::Expired)
            && !self.has_lost(watcher, log)
            && self.search_end(watcher, log) == log.end()
            && self.pending(watcher, log, schema).next().is_none()
    }

    /// How far into the log [`Self::pending`] looks.
    pub fn search_end(&self, watcher: &FeedWatcher, log: &ChangeLog) -> Sequence {
        let limit = watcher.next + MAX_TESTED_AT_ONCE;
        if limit < self.recent_from { limit } else { log.end() }
    }

    /// The events that `watcher` has yet to be sent, up to [`Self::search_end`].
    pub fn pending<'a>(
        &'a self,
        watcher: &'a FeedWatcher,
        log: &'a ChangeLog,
        schema: &'a Schema,
    ) -> impl Iterator<Item = PendingEvent<'a>> + Clone {
        let end = self.search_end(watcher, log);
        let older = (watcher.next..end.min(self.recent_from)).filter_map(move |at| {
            let change = log.get(at)?;
            let event_type = change.event_for(&self.interest.selector)?;
            if self.skips(change, event_type, schema) {
                return None;
            }
            Some(PendingEvent { at, change, event_type })
        });
        let recent = self.recent_since(watcher.next).take_while(move |recent| recent.at < end);
        let recent = recent.filter_map(move |&RecentMatch { at, event_type }| {
            Some(PendingEvent { at, change: log.get(at)?, event_type })
        });
        older.chain(recent).filter(move |event| event.change.follows(watcher.start))
    }

    /// The newest update that was skipped, if a watcher has had all other events and none since that.
    pub fn take_skipped(
        &mut self,
        slot: usize,
        log: &ChangeLog,
        schema: &Schema,
    ) -> Option<LoggedEvent> {
        let at = self.last_skipped?;
        let change = log.get(at)?;
        let watcher = &self.watchers[slot];
        if change.revision <= watcher.sent || !self.is_caught_up(watcher, log, schema) {
            return None;
        }
        self.watchers[slot].sent = change.revision;
        Some(PendingEvent { at, change, event_type: EventType::Modified }.into())
    }

    fn recent_since(&self, from: Sequence) -> impl Iterator<Item = &RecentMatch> + Clone {
        let earlier_matches = self.recent.partition_point(|recent| recent.at < from);
        self.recent.range(earlier_matches..)
    }

    /// An object that enters or leaves the selection is never skipped.
    fn skips(&self, change: &Change, event_type: EventType, schema: &Schema) -> bool {
        self.interest.skips_noise && event_type == EventType::Modified && change.is_noise(schema)
    }
}
