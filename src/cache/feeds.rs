//! Feeds: the watchers of a mirror, grouped by what they select.
//!
//! A feed is one selector, the watchers that use it, and a short list of the log positions that it
//! recently matched. When a change is logged, each feed that could match it tests it once and notes
//! the position. Waking its watchers is a separate step, so that a burst costs one wake-up. Each
//! watcher then takes the changes that it has not been sent, straight from the log.
//!
//! The obvious way is to test every watcher's selector against every change. With 5,000 nodes that
//! each watch their own pods, that is 5,000 tests for an event that concerns one. So each feed is
//! filed under one of its equality terms, such as `spec.nodeName=n`, and a change visits only the
//! feeds that are filed under a term of its object, or under none.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use slab::Slab;

use super::{
    Ending, Polled,
    batch::{LastBatch, LoggedEvent, WatchProgress},
    delivery::Delivery,
    feed::{Feed, FeedWatcher, Interest},
    log::{self, Change, ChangeLog, Sequence},
};
use crate::api::{Revision, object::Object, render::Detail, schema::Schema, selector::Attribute};

/// More feeds than this under one term are a crowd.
const FEW_FEEDS: usize = 16;

/// Each window takes memory and compresses its events once more, and one client can open many feeds.
const MAX_WINDOWS: usize = 8;

/// After waking a feed's watchers, we delay its next wake-up by about twice the time that writing to
/// them all takes. Events that come meanwhile share one write, so a busy feed costs half a core
/// rather than every core. An event on a quiet feed goes out at once.
const WAKE_DELAY_PER_WATCHER: Duration = Duration::from_micros(30);
const MAX_WAKE_DELAY: Duration = Duration::from_millis(100);

/// The hash of `attribute = value`.
type Term = u64;

#[derive(Clone, Copy, Debug)]
pub struct WatcherId {
    feed: usize,
    slot: usize,
}

#[derive(Debug, Default)]
pub struct Feeds {
    feeds: Slab<Feed>,
    by_interest: HashMap<Arc<Interest>, usize>,
    /// Each feed is under one of its equality terms, so that a change visits only the feeds that it
    /// could match. Feeds without such a term are under `None`.
    by_term: HashMap<Option<Term>, Vec<usize>>,
    /// Feeds whose watchers have yet to be woken.
    dirty: Vec<usize>,
    last_batch: LastBatch,
    watchers: usize,
    windows: usize,
}

impl Feeds {
    pub fn len(&self) -> usize {
        self.feeds.len()
    }

    pub fn watchers(&self) -> usize {
        self.watchers
    }

    pub fn subscribe(
        &mut self,
        interest: Interest,
        start: Revision,
        next: Sequence,
        log: &ChangeLog,
        ending: Option<Ending>,
    ) -> WatcherId {
        let feed = match self.by_interest.get(&interest) {
            Some(feed) => *feed,
            None => self.add_feed(interest, log.end()),
        };
        let watcher = FeedWatcher {
            start,
            sent: start,
            next,
            bookmark_due: false,
            stranded: false,
            ending,
            waker: None,
        };
        self.watchers += 1;
        let slot = self.feeds[feed].watchers.insert(watcher);
        if self.windows < MAX_WINDOWS && self.feeds[feed].open_window_if_worth_it() {
            self.windows += 1;
        }
        WatcherId { feed, slot }
    }

    pub fn unsubscribe(&mut self, id: WatcherId) {
        self.watchers -= 1;
        let feed = &mut self.feeds[id.feed];
        feed.watchers.remove(id.slot);
        if feed.close_window_unless_worth_it() {
            self.windows -= 1;
        }
        if feed.watchers.is_empty() {
            self.remove_feed(id.feed);
        }
    }

    pub fn is_crowding(&self, id: WatcherId) -> bool {
        self.by_term.get(&self.feeds[id.feed].term).is_some_and(|peers| peers.len() > FEW_FEEDS)
    }

    pub fn next_of(&self, id: WatcherId) -> Sequence {
        self.feeds[id.feed].watchers[id.slot].next
    }

    pub fn detail_of(&self, id: WatcherId) -> Detail {
        self.feeds[id.feed].interest.detail
    }

    /// Tells the feeds about the change that is about to be logged at `at`.
    pub fn dispatch(&mut self, at: Sequence, change: &Change, schema: &Schema) {
        let mut terms = vec![None];
        if self.by_term.keys().any(Option::is_some) {
            for object in change.before.iter().chain(&change.after) {
                terms.extend(terms_of(object).map(Some));
            }
            terms.sort_unstable();
            terms.dedup();
        }
        for &id in terms.iter().filter_map(|term| self.by_term.get(term)).flatten() {
            let feed = &mut self.feeds[id];
            let has_event = feed.note(at, change, schema);
            if has_event && !feed.dirty {
                feed.dirty = true;
                self.dirty.push(id);
            }
        }
    }

    pub fn bridged(&mut self, gap: &Range<Revision>) {
        self.for_each_watcher(|watcher| {
            // Its state came from elsewhere, and may hold objects that lived only inside the gap.
            watcher.stranded |= log::is_inside(gap, watcher.start);
            watcher.bookmark_due = true;
        });
    }

    /// Gives a bookmark to each watcher that has had no event since `revision`.
    pub fn bookmark_idle_since(&mut self, revision: Revision) {
        self.for_each_watcher(|watcher| watcher.bookmark_due |= watcher.sent <= revision);
    }

    pub fn end_all(&mut self, ending: Ending) {
        self.for_each_watcher(|watcher| {
            if watcher.ending != Some(Ending::Expired) {
                watcher.ending = Some(ending);
            }
        });
    }

    pub fn take_wakers(&mut self, now: Instant) -> Vec<Waker> {
        let mut wakers = Vec::new();
        self.dirty.retain(|id| {
            let Some(feed) = self.feeds.get_mut(*id) else { return false };
            if feed.no_wake_before.is_some_and(|until| now < until) {
                return true;
            }
            feed.dirty = false;
            let delay = WAKE_DELAY_PER_WATCHER * feed.watchers.len() as u32;
            feed.no_wake_before = Some(now + delay.min(MAX_WAKE_DELAY));
            wakers.extend(feed.watchers.iter_mut().filter_map(|(_, watcher)| watcher.waker.take()));
            false
        });
        wakers
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.dirty.iter().filter_map(|id| self.feeds.get(*id)?.no_wake_before).min()
    }

    /// See [`Cache::poll`](super::Cache::poll).
    pub fn poll(
        &mut self,
        id: WatcherId,
        waker: &Waker,
        log: &ChangeLog,
        schema: &Schema,
    ) -> Option<Polled<Delivery>> {
        let feed = &mut self.feeds[id.feed];
        let watcher = &feed.watchers[id.slot];
        if watcher.ending == Some(Ending::Expired) {
            return Some(Polled::End(Ending::Expired));
        }
        if feed.has_lost(watcher, log) {
            return Some(Polled::End(Ending::Clean));
        }
        let pending = feed.pending(watcher, log, schema);
        if let Some(batch) = self.last_batch.batch_of(id.feed, pending, feed.interest.detail) {
            let window = feed.window_for(batch.start());
            return Some(Polled::Events(Delivery { batch, window }));
        }

        let searched_to = feed.search_end(watcher, log);
        let watcher = &mut feed.watchers[id.slot];
        watcher.next = searched_to;
        if searched_to < log.end() {
            return None;
        }
        if let Some(ending) = watcher.ending {
            return Some(Polled::End(ending));
        }
        if watcher.bookmark_due {
            watcher.bookmark_due = false;
            return Some(Polled::Bookmark);
        }
        watcher.waker = Some(waker.clone());
        Some(Polled::CaughtUp)
    }

    pub fn note_sent(&mut self, id: WatcherId, progress: WatchProgress) {
        let watcher = &mut self.feeds[id.feed].watchers[id.slot];
        watcher.next = progress.next;
        watcher.sent = progress.revision;
    }

    pub fn position(
        &self,
        id: WatcherId,
        log: &ChangeLog,
        schema: &Schema,
        complete_to: Revision,
    ) -> Revision {
        let feed = &self.feeds[id.feed];
        let watcher = &feed.watchers[id.slot];
        if feed.is_caught_up(watcher, log, schema) {
            watcher.sent.max(complete_to)
        } else {
            watcher.sent
        }
    }

    pub fn take_skipped(
        &mut self,
        id: WatcherId,
        log: &ChangeLog,
        schema: &Schema,
    ) -> Option<LoggedEvent> {
        self.feeds[id.feed].take_skipped(id.slot, log, schema)
    }

    fn add_feed(&mut self, interest: Interest, recent_from: Sequence) -> usize {
        // Of `type=host,node=N`, every feed has the first term. We take the one that fewest feeds share.
        let terms = interest
            .selector
            .equalities()
            .map(|(attribute, value)| term(attribute, value.as_bytes()));
        let term = terms.min_by_key(|term| self.by_term.get(&Some(*term)).map_or(0, Vec::len));
        let interest = Arc::new(interest);
        let id = self.feeds.insert(Feed::new(interest.clone(), term, recent_from));
        self.by_interest.insert(interest, id);
        self.by_term.entry(term).or_default().push(id);
        id
    }

    fn remove_feed(&mut self, id: usize) {
        let feed = self.feeds.remove(id);
        self.by_interest.remove(&feed.interest);
        if let Some(peers) = self.by_term.get_mut(&feed.term) {
            peers.retain(|peer| *peer != id);
            if peers.is_empty() {
                self.by_term.remove(&feed.term);
            }
        }
        // Another feed may get this id.
        if feed.dirty {
            self.dirty.retain(|dirty| *dirty != id);
        }
        self.last_batch.forget(id);
    }

    /// Updates every watcher, and has them all woken without delay.
    fn for_each_watcher(&mut self, mut update: impl FnMut(&mut FeedWatcher)) {
        for (id, feed) in &mut self.feeds {
            for (_, watcher) in &mut feed.watchers {
                update(watcher);
            }
            feed.no_wake_before = None;
            if !feed.dirty {
                feed.dirty = true;
                self.dirty.push(id);
            }
        }
    }
}

fn term(attribute: &Attribute, value: &[u8]) -> Term {
    match attribute {
        Attribute::Label(key) => hash((key.as_bytes(), value)),
        attribute => hash((attribute, value)),
    }
}

fn terms_of(object: &Object) -> impl Iterator<Item = Term> {
    let name = term(&Attribute::Name, object.name().as_bytes());
    let namespace = term(&Attribute::Namespace, object.namespace().as_bytes());
    let fields = object.fields().enumerate().map(|(at, value)| term(&Attribute::Field(at), value));
    [name, namespace].into_iter().chain(fields).chain(object.labels().map(hash))
}

fn hash(value: impl Hash) -> Term {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
