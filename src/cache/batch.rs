//! The next events of a watcher, as references into the log, and the bytes that they become.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{
    frame::{Frame, FrameMeter},
    gzip::Piece,
    log::{Change, Sequence},
};
use crate::api::{
    Revision,
    event::EventType,
    render::{Detail, Renderer},
    schema::Schema,
};

/// A chunk is closed once its events have about this size.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

/// A change as one feed sees it, while the cache is held.
#[derive(Clone, Copy)]
pub(super) struct PendingEvent<'a> {
    pub at: Sequence,
    pub change: &'a Arc<Change>,
    pub event_type: EventType,
}

/// A change as one feed sees it. It stays valid after the log has dropped the change.
#[derive(Debug)]
pub struct LoggedEvent {
    pub(super) at: Sequence,
    change: Arc<Change>,
    event_type: EventType,
}

/// How far a watcher has been sent its events.
#[derive(Clone, Copy, Debug)]
pub struct WatchProgress {
    /// The position in the log after its last event.
    pub(super) next: Sequence,
    /// The revision of its last event.
    pub(super) revision: Revision,
}

/// What to send to a watcher, and how far that takes it.
#[derive(Debug)]
pub struct WatchChunk {
    pub bytes: Bytes,
    pub progress: WatchProgress,
}

/// One or more consecutive events of one feed. Most batches have one, and need no allocation.
#[derive(Debug)]
pub(super) enum EventBatch {
    One(LoggedEvent),
    Several(Arc<SharedEvents>),
}

/// Events that are joined once for all the watchers who need exactly these.
#[derive(Debug)]
pub(super) struct SharedEvents {
    events: Vec<LoggedEvent>,
    plain: OnceLock<Bytes>,
    deflated: OnceLock<Piece>,
}

/// The watchers of a feed are woken together, and mostly need the same events. So a mirror keeps the
/// last batch of several events that any watcher took.
#[derive(Debug, Default)]
pub(super) struct LastBatch {
    feed: usize,
    shared: Option<Arc<SharedEvents>>,
}

/// Renders the events of one watcher. It needs no access to the cache.
#[derive(Debug)]
pub struct EventEncoder {
    pub(super) schema: Arc<Schema>,
    pub(super) detail: Detail,
    pub(super) meter: FrameMeter,
}

impl From<PendingEvent<'_>> for LoggedEvent {
    fn from(event: PendingEvent<'_>) -> Self {
        Self { at: event.at, change: event.change.clone(), event_type: event.event_type }
    }
}

impl LoggedEvent {
    pub(super) fn frame_len(&self, detail: Detail) -> usize {
        self.change.frame_len(detail, self.event_type)
    }

    /// How far a watcher is once it has been sent this event.
    pub(super) fn progress(&self) -> WatchProgress {
        WatchProgress { next: self.at + 1, revision: self.change.revision }
    }
}

impl LastBatch {
    /// The leading events of `pending` that fill a chunk, or `None` if there are no events.
    pub fn batch_of<'a>(
        &mut self,
        feed: usize,
        pending: impl Iterator<Item = PendingEvent<'a>> + Clone,
        detail: Detail,
    ) -> Option<EventBatch> {
        let size_of = |event: PendingEvent<'_>| event.change.frame_len(detail, event.event_type);
        let mut rest = pending.clone();
        let first = rest.next()?;
        let mut count = 1;
        let mut bytes = size_of(first);
        while bytes < CHUNK_BYTES
            && let Some(event) = rest.next()
        {
            count += 1;
            bytes += size_of(event);
        }
        if count == 1 {
            return Some(EventBatch::One(first.into()));
        }
        if let Some(shared) = &self.shared
            && self.feed == feed
            && shared.events.len() == count
            && shared.events[0].at == first.at
        {
            return Some(EventBatch::Several(shared.clone()));
        }
        let mut events = Vec::with_capacity(count);
        events.extend(pending.take(count).map(LoggedEvent::from));
        let shared =
            Arc::new(SharedEvents { events, plain: OnceLock::new(), deflated: OnceLock::new() });
        self.feed = feed;
        self.shared = Some(shared.clone());
        Some(EventBatch::Several(shared))
    }

    pub fn forget(&mut self, feed: usize) {
        if self.feed == feed {
            self.shared = None;
        }
    }
}

impl EventBatch {
    /// The slice is never empty.
    pub fn events(&self) -> &[LoggedEvent] {
        match self {
            Self::One(event) => std::slice::from_ref(event),
            Self::Several(shared) => &shared.events,
        }
    }

    /// Where its first event is in the log.
    pub fn start(&self) -> Sequence {
        self.events()[0].at
    }

    pub fn progress(&self) -> WatchProgress {
        let events = self.events();
        events[events.len() - 1].progress()
    }

    pub fn plain(&self, encoder: &EventEncoder) -> Bytes {
        match self {
            Self::One(event) => encoder.plain(event),
            Self::Several(shared) => {
                shared.plain.get_or_init(|| encoder.join_plain(&shared.events)).clone()
            }
        }
    }

    /// Its events, each deflated by itself.
    pub fn deflated(&self, encoder: &EventEncoder) -> &Piece {
        match self {
            Self::One(event) => encoder.frame(event).deflated(),
            Self::Several(shared) => {
                shared.deflated.get_or_init(|| encoder.join_deflated(&shared.events))
            }
        }
    }
}

impl EventEncoder {
    pub fn plain(&self, event: &LoggedEvent) -> Bytes {
        self.frame(event).plain.clone()
    }

    /// The events one after the other, each deflated by itself.
    pub(super) fn join_deflated(&self, events: &[LoggedEvent]) -> Piece {
        Piece::joined(events.iter().map(|event| self.frame(event).deflated()))
    }

    fn join_plain(&self, events: &[LoggedEvent]) -> Bytes {
        let len = events.iter().map(|event| self.frame(event).plain.len()).sum();
        let mut chunk = Vec::with_capacity(len);
        for event in events {
            chunk.extend_from_slice(&self.frame(event).plain);
        }
        chunk.into()
    }

    fn frame<'a>(&self, event: &'a LoggedEvent) -> &'a Frame {
        let renderer = Renderer { schema: &self.schema, detail: self.detail };
        event.change.frame(renderer, event.event_type, &self.meter)
    }
}
