//! Feeds: the watchers of a mirror, grouped by what they select.
//!
//! A feed is one selector, the watchers that use it, and a short list of the log positions that it
//! recently matched. When a change is logged, each feed that could match it tests it once and notes
//! the position. Waking its watchers is a separate step, so that a burst costs one wake-up. Each
//! watcher then reads the frames that it has not been sent, straight from the log.
//!
//! The obvious way is to test every watcher's selector against every change. With 5,000 nodes that
//! each watch their own pods, that is 5,000 tests for an event that concerns one. So each feed is
//! filed under one of its equality terms, such as `spec.nodeName=n`, and a change visits only the
//! feeds that are filed under a term of its object, or under none.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use bytes::Bytes;
use slab::Slab;

use super::{
    Ending, Next,
    log::{self, Change, Log, Sequence},
};
use crate::api::{
    Revision,
    accept::Projection,
    event::EventType,
    object::Object,
    render::Renderer,
    schema::Schema,
    selector::{Attribute, Selector},
};

/// How many matches a feed remembers. A watcher further behind filters the log for itself.
const RECENT_MATCHES: usize = 128;

/// More feeds than this under one term are a crowd.
const FEW_FEEDS: usize = 16;

/// A chunk is closed once it reaches this size.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

/// After waking a feed's watchers, we delay its next wake-up by about twice the time that writing to
/// them all takes. Events that come meanwhile share one write, so a busy feed costs half a core
/// rather than every core. An event on a quiet feed goes out at once.
const WAKE_DELAY_PER_WATCHER: Duration = Duration::from_micros(30);
const MAX_WAKE_DELAY: Duration = Duration::from_millis(100);

type FeedKey = (Selector, Projection);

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
    by_key: HashMap<Arc<FeedKey>, usize>,
    /// Each feed under one of its equality terms, so that a change visits only the feeds that it
    /// could match. Feeds without such a term are under `None`.
    by_term: HashMap<Option<Term>, Vec<usize>>,
    /// Feeds whose watchers have yet to be woken.
    dirty: Vec<usize>,
    /// Watchers of a feed are woken together, and mostly need the same events.
    last_chunk: Option<(usize, Range<Sequence>, Bytes)>,
    watchers: usize,
}

#[derive(Debug)]
struct Feed {
    key: Arc<FeedKey>,
    term: Option<Term>,
    /// Every match from `recent_from` on.
    recent: VecDeque<(Sequence, EventType)>,
    recent_from: Sequence,
    watchers: Slab<Watcher>,
    dirty: bool,
    no_wake_before: Option<Instant>,
}

#[derive(Debug)]
struct Watcher {
    /// It gets only changes that follow this revision.
    start: Revision,
    /// The revision of the last event that it was sent.
    sent: Revision,
    next: Sequence,
    bookmark_due: bool,
    /// It started ahead of the cache, at a revision that turned out to be inside a gap.
    stranded: bool,
    ending: Option<Ending>,
    waker: Option<Waker>,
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
        key: FeedKey,
        start: Revision,
        next: Sequence,
        log: &Log,
        ending: Option<Ending>,
    ) -> WatcherId {
        let feed = self.by_key.get(&key).copied().unwrap_or_else(|| self.add_feed(key, log.end()));
        let watcher = Watcher {
            start,
            sent: start,
            next,
            bookmark_due: false,
            stranded: false,
            ending,
            waker: None,
        };
        self.watchers += 1;
        WatcherId { feed, slot: self.feeds[feed].watchers.insert(watcher) }
    }

    pub fn unsubscribe(&mut self, id: WatcherId) {
        self.watchers -= 1;
        self.feeds[id.feed].watchers.remove(id.slot);
        if self.feeds[id.feed].watchers.is_empty() {
            self.remove_feed(id.feed);
        }
    }

    pub fn is_crowding(&self, id: WatcherId) -> bool {
        self.by_term.get(&self.feeds[id.feed].term).is_some_and(|peers| peers.len() > FEW_FEEDS)
    }

    pub fn next_of(&self, id: WatcherId) -> Sequence {
        self.feeds[id.feed].watchers[id.slot].next
    }

    /// Tells the feeds about the change that is about to be logged at `at`.
    pub fn dispatch(&mut self, at: Sequence, change: &Change) {
        let mut terms = vec![None];
        if self.by_term.keys().any(Option::is_some) {
            terms.extend(
                [&change.before, &change.after]
                    .into_iter()
                    .flatten()
                    .flat_map(|o| terms_of(o))
                    .map(Some),
            );
            terms.sort_unstable();
            terms.dedup();
        }
        for &id in terms.iter().filter_map(|term| self.by_term.get(term)).flatten() {
            let feed = &mut self.feeds[id];
            let Some(event_type) = change.event_for(&feed.key.0) else { continue };
            if feed.recent.len() == RECENT_MATCHES
                && let Some((forgotten, _)) = feed.recent.pop_front()
            {
                feed.recent_from = forgotten + 1;
            }
            feed.recent.push_back((at, event_type));
            if !std::mem::replace(&mut feed.dirty, true) {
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
            feed.no_wake_before =
                Some(now + MAX_WAKE_DELAY.min(WAKE_DELAY_PER_WATCHER * feed.watchers.len() as u32));
            wakers.extend(feed.watchers.iter_mut().filter_map(|(_, watcher)| watcher.waker.take()));
            false
        });
        wakers
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.dirty.iter().filter_map(|id| self.feeds.get(*id)?.no_wake_before).min()
    }

    pub fn poll(&mut self, id: WatcherId, waker: &Waker, log: &Log, schema: &Schema) -> Next {
        let feed = &self.feeds[id.feed];
        let watcher = &feed.watchers[id.slot];
        if watcher.ending == Some(Ending::Expired) {
            return Next::End(Ending::Expired);
        }
        let Some(pending) = feed.pending(watcher, log) else { return Next::End(Ending::Clean) };
        let renderer = Renderer { schema, projection: feed.key.1 };
        let frames = pending.map(|(at, change, event_type)| {
            (at, change.revision, change.frame(renderer, event_type))
        });
        let batch = batch(frames, id.feed, &mut self.last_chunk);

        let watcher = &mut self.feeds[id.feed].watchers[id.slot];
        if let Some((next, revision, chunk)) = batch {
            (watcher.next, watcher.sent) = (next, revision);
            return Next::Events(chunk);
        }
        watcher.next = log.end();
        if let Some(ending) = watcher.ending {
            Next::End(ending)
        } else if std::mem::take(&mut watcher.bookmark_due) {
            Next::Bookmark
        } else {
            watcher.waker = Some(waker.clone());
            Next::CaughtUp
        }
    }

    pub fn position(&self, id: WatcherId, log: &Log, complete_to: Revision) -> Revision {
        let feed = &self.feeds[id.feed];
        let watcher = &feed.watchers[id.slot];
        let caught_up = watcher.ending != Some(Ending::Expired)
            && feed.pending(watcher, log).is_some_and(|mut pending| pending.next().is_none());
        if caught_up { watcher.sent.max(complete_to) } else { watcher.sent }
    }

    fn add_feed(&mut self, key: FeedKey, recent_from: Sequence) -> usize {
        // Of `type=host,node=N`, every feed has the first term. We take the one that fewest feeds share.
        let terms = key.0.equalities().map(|(attribute, value)| term(attribute, value.as_bytes()));
        let term = terms.min_by_key(|term| self.by_term.get(&Some(*term)).map_or(0, Vec::len));
        let key = Arc::new(key);
        let id = self.feeds.insert(Feed {
            key: key.clone(),
            term,
            recent: VecDeque::new(),
            recent_from,
            watchers: Slab::with_capacity(1),
            dirty: false,
            no_wake_before: None,
        });
        self.by_key.insert(key, id);
        self.by_term.entry(term).or_default().push(id);
        id
    }

    fn remove_feed(&mut self, id: usize) {
        let feed = self.feeds.remove(id);
        self.by_key.remove(&feed.key);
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
        self.last_chunk.take_if(|(feed, ..)| *feed == id);
    }

    fn for_each_watcher(&mut self, mut update: impl FnMut(&mut Watcher)) {
        for (id, feed) in &mut self.feeds {
            feed.watchers.iter_mut().for_each(|(_, watcher)| update(watcher));
            feed.no_wake_before = None;
            if !std::mem::replace(&mut feed.dirty, true) {
                self.dirty.push(id);
            }
        }
    }
}

impl Feed {
    /// The events that a watcher has yet to be sent, or `None` if the log lacks any of them.
    fn pending<'a>(
        &'a self,
        watcher: &'a Watcher,
        log: &'a Log,
    ) -> Option<impl Iterator<Item = (Sequence, &'a Change, EventType)> + Clone> {
        let recent = self.recent.range(self.recent.partition_point(|(at, _)| *at < watcher.next)..);
        let first_needed = match watcher.next < self.recent_from {
            true => Some(watcher.next),
            false => recent.clone().next().map(|(at, _)| *at),
        };
        if watcher.stranded || first_needed.is_some_and(|at| at < log.start()) {
            return None;
        }
        let older = log
            .since(watcher.next)
            .take_while(|(at, _)| *at < self.recent_from)
            .filter_map(|(at, change)| Some((at, change, change.event_for(&self.key.0)?)));
        let recent = recent.filter_map(|(at, event_type)| Some((*at, log.get(*at)?, *event_type)));
        Some(older.chain(recent).filter(|(_, change, _)| change.follows(watcher.start)))
    }
}

/// Joins leading frames into one chunk. Returns where they end, their last revision, and the chunk.
fn batch<'a>(
    frames: impl Iterator<Item = (Sequence, Revision, &'a Bytes)> + Clone,
    feed: usize,
    last_chunk: &mut Option<(usize, Range<Sequence>, Bytes)>,
) -> Option<(Sequence, Revision, Bytes)> {
    let mut rest = frames.clone();
    let (first, mut revision, frame) = rest.next()?;
    let (mut covered, mut count, mut len) = (first..first + 1, 1, frame.len());
    while len < CHUNK_BYTES
        && let Some((at, later, frame)) = rest.next()
    {
        (covered.end, revision, count, len) = (at + 1, later, count + 1, len + frame.len());
    }
    let chunk = match last_chunk {
        _ if count == 1 => frame.clone(),
        Some((id, range, chunk)) if *id == feed && *range == covered => chunk.clone(),
        _ => {
            let mut chunk = Vec::with_capacity(len);
            frames.take(count).for_each(|(_, _, frame)| chunk.extend_from_slice(frame));
            last_chunk.insert((feed, covered.clone(), chunk.into())).2.clone()
        }
    };
    Some((covered.end, revision, chunk))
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
