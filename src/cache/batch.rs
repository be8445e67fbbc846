//! Joining the events that a watcher has yet to be sent into one chunk.

use std::ops::Range;

use bytes::Bytes;

use super::{frame::Frame, gzip::Piece, log::Sequence};
use crate::api::Revision;

/// A chunk is closed once its events have this size.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

/// An event of a feed, and where it is in the log.
pub(super) type Pending<'a> = (Sequence, Revision, &'a Frame);

/// Some consecutive events of one feed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Batch {
    pub covered: Range<Sequence>,
    /// That of the last event.
    pub revision: Revision,
    pub count: usize,
    pub plain_len: usize,
}

/// Watchers of a feed are woken together, and mostly need the same events. So the last chunk that was
/// joined is kept, with its feed.
#[derive(Debug, Default)]
pub(super) struct LastChunk<T>(Option<(usize, Range<Sequence>, T)>);

impl Batch {
    /// The leading events that fill a chunk.
    pub fn of<'a>(mut events: impl Iterator<Item = Pending<'a>>) -> Option<Self> {
        let (first, revision, frame) = events.next()?;
        let mut batch =
            Self { covered: first..first + 1, revision, count: 1, plain_len: frame.plain.len() };
        while batch.plain_len < CHUNK_BYTES
            && let Some((at, revision, frame)) = events.next()
        {
            let count = batch.count + 1;
            let plain_len = batch.plain_len + frame.plain.len();
            batch = Self { covered: first..at + 1, revision, count, plain_len };
        }
        Some(batch)
    }

    /// `events` are those that it was made of.
    pub fn plain<'a>(&self, events: impl Iterator<Item = Pending<'a>>) -> Bytes {
        let mut frames = events.take(self.count).map(|(_, _, frame)| &frame.plain);
        if self.count == 1 {
            return frames.next().cloned().unwrap_or_default();
        }
        let mut chunk = Vec::with_capacity(self.plain_len);
        frames.for_each(|frame| chunk.extend_from_slice(frame));
        chunk.into()
    }

    /// The same, with each event deflated by itself.
    pub fn deflated<'a>(&self, events: impl Iterator<Item = Pending<'a>> + Clone) -> Piece {
        let mut pieces = events.take(self.count).map(|(_, _, frame)| frame.deflated());
        if self.count == 1 {
            pieces.next().cloned().unwrap_or_default()
        } else {
            Piece::joined(pieces)
        }
    }
}

impl<T: Clone> LastChunk<T> {
    pub fn get(&mut self, feed: usize, batch: &Batch, join: impl FnOnce() -> T) -> T {
        match &self.0 {
            // It is shared already, and would push out one that is not.
            _ if batch.count == 1 => join(),
            Some((id, covered, chunk)) if *id == feed && *covered == batch.covered => chunk.clone(),
            _ => self.0.insert((feed, batch.covered.clone(), join())).2.clone(),
        }
    }

    pub fn forget(&mut self, feed: usize) {
        self.0.take_if(|(id, ..)| *id == feed);
    }
}
