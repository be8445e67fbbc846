//! One feed: a selector, its watchers, and the log positions that it recently matched.

use std::{collections::VecDeque, ops::Range, sync::Arc, task::Waker, time::Instant};

use bytes::Bytes;
use slab::Slab;

use super::{
    Ending,
    batch::{Batch, LastChunk, Pending},
    gzip::{Piece, Stream},
    log::{Change, Log, Sequence},
    window::Window,
};
use crate::api::{
    Revision,
    event::EventType,
    render::{Detail, Renderer},
    schema::Schema,
    selector::Selector,
};

/// How many matches a feed remembers. A watcher further behind filters the log for itself.
const RECENT_MATCHES: usize = 128;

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
    pub watchers: Slab<Watcher>,
    pub dirty: bool,
    pub no_wake_before: Option<Instant>,
    /// Every match from `recent_from` on.
    recent: VecDeque<(Sequence, EventType)>,
    recent_from: Sequence,
    last_skipped: Option<Sequence>,
    window: Option<Box<Window>>,
}

#[derive(Debug)]
pub(super) struct Watcher {
    /// It gets only changes that follow this revision.
    pub start: Revision,
    /// The revision of the last event that it was sent.
    pub sent: Revision,
    pub next: Sequence,
    pub bookmark_due: bool,
    /// It started ahead of the cache, at a revision that turned out to be inside a gap.
    pub stranded: bool,
    pub ending: Option<Ending>,
    pub waker: Option<Waker>,
}

/// All the feeds of a mirror share these.
#[derive(Debug, Default)]
pub(super) struct LastChunks {
    pub plain: LastChunk<Bytes>,
    pub deflated: LastChunk<Piece>,
}

/// The log no longer has an event that a watcher needs.
pub(super) struct FellBehind;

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
            && let Some((forgotten, _)) = self.recent.pop_front()
        {
            self.recent_from = forgotten + 1;
        }
        self.recent.push_back((at, event_type));
        true
    }

    /// Returns whether it opened one.
    pub fn open_window_if_worth_it(&mut self) -> bool {
        let opens = self.window.is_none()
            && self.interest.shares_a_window
            && self.watchers.len() >= MIN_WATCHERS_OF_A_WINDOW;
        if opens {
            self.window = Some(Box::new(Window::new()));
        }
        opens
    }

    /// Returns whether it closed one.
    pub fn close_window_unless_worth_it(&mut self) -> bool {
        self.window.take_if(|_| self.watchers.len() < MIN_WATCHERS_OF_A_WINDOW / 2).is_some()
    }

    pub fn is_caught_up(&self, watcher: &Watcher, log: &Log, schema: &Schema) -> bool {
        watcher.ending != Some(Ending::Expired)
            && self.pending(watcher, log, schema).is_ok_and(|mut pending| pending.next().is_none())
    }

    /// A watcher's next events, in its `gzip` stream if it has one. `id` is this feed's.
    pub fn next_chunk(
        &mut self,
        (id, slot): (usize, usize),
        (log, schema): (&Log, &Schema),
        last: &mut LastChunks,
        gzip: Option<&mut Stream>,
    ) -> Result<Option<Bytes>, FellBehind> {
        let mut window = self.window.take();
        let renderer = Renderer { schema, detail: self.interest.detail };
        let taken = self.pending(&self.watchers[slot], log, schema).map(|pending| {
            let events = pending.map(|(at, change, event_type)| {
                (at, change.revision, change.frame(renderer, event_type, &log.frames))
            });
            match gzip {
                Some(gzip) => self.deflated(events, window.as_deref_mut(), gzip, |batch, join| {
                    last.deflated.get(id, batch, join)
                }),
                None => Batch::of(events.clone()).map(|batch| {
                    (
                        batch.covered.end,
                        batch.revision,
                        last.plain.get(id, &batch, || batch.plain(events)),
                    )
                }),
            }
        });
        self.window = window;
        let watcher = &mut self.watchers[slot];
        let (next, sent, chunk) = taken?
            .map_or((log.end(), watcher.sent, None), |(next, sent, chunk)| {
                (next, sent, Some(chunk))
            });
        watcher.next = next;
        watcher.sent = sent;
        Ok(chunk)
    }

    /// The newest update that was skipped, if a watcher has had all other events and none since that.
    pub fn take_skipped(&mut self, slot: usize, log: &Log, schema: &Schema) -> Option<Bytes> {
        let change = log.get(self.last_skipped?)?;
        let watcher = &self.watchers[slot];
        if change.revision <= watcher.sent || !self.is_caught_up(watcher, log, schema) {
            return None;
        }
        self.watchers[slot].sent = change.revision;
        let renderer = Renderer { schema, detail: self.interest.detail };
        Some(change.frame(renderer, EventType::Modified, &log.frames).plain.clone())
    }

    fn deflated<'a>(
        &self,
        events: impl Iterator<Item = Pending<'a>> + Clone,
        window: Option<&mut Window>,
        gzip: &mut Stream,
        remembered: impl FnOnce(&Batch, &dyn Fn() -> Piece) -> Piece,
    ) -> Option<(Sequence, Revision, Bytes)> {
        let (first, ..) = events.clone().next()?;
        let mut alone_until = Sequence::MAX;
        if let Some(window) = window {
            if first >= window.end() {
                window.extend(events.clone(), self.has_events_in(window.end()..first));
            }
            match window.take(first, gzip) {
                Ok(in_step) => return Some(in_step),
                Err(until) => alone_until = until.max(first + 1),
            }
        }
        let batch = Batch::of(events.clone().take_while(|(at, ..)| *at < alone_until))?;
        let piece = remembered(&batch, &|| batch.deflated(events.clone()));
        Some((batch.covered.end, batch.revision, gzip.push(&piece)))
    }

    /// Or may have.
    fn has_events_in(&self, range: Range<Sequence>) -> bool {
        let next = self.recent.get(self.recent.partition_point(|(at, _)| *at < range.start));
        !range.is_empty()
            && (range.start < self.recent_from || next.is_some_and(|(at, _)| *at < range.end))
    }

    /// An object that enters or leaves the selection is never skipped.
    fn skips(&self, change: &Change, event_type: EventType, schema: &Schema) -> bool {
        self.interest.skips_noise && event_type == EventType::Modified && change.is_noise(schema)
    }

    /// The events that a watcher has yet to be sent.
    fn pending<'a>(
        &'a self,
        watcher: &'a Watcher,
        log: &'a Log,
        schema: &'a Schema,
    ) -> Result<impl Iterator<Item = (Sequence, &'a Change, EventType)> + Clone, FellBehind> {
        let recent = self.recent.range(self.recent.partition_point(|(at, _)| *at < watcher.next)..);
        let first_needed = match watcher.next < self.recent_from {
            true => Some(watcher.next),
            false => recent.clone().next().map(|(at, _)| *at),
        };
        if watcher.stranded || first_needed.is_some_and(|at| at < log.start()) {
            return Err(FellBehind);
        }
        let older = log
            .since(watcher.next)
            .take_while(|(at, _)| *at < self.recent_from)
            .filter_map(|(at, change)| {
                Some((at, change, change.event_for(&self.interest.selector)?))
            })
            .filter(|(_, change, event_type)| !self.skips(change, *event_type, schema));
        let recent = recent.filter_map(|(at, event_type)| Some((*at, log.get(*at)?, *event_type)));
        Ok(older.chain(recent).filter(|(_, change, _)| change.follows(watcher.start)))
    }
}
