//! A feed's events as one deflate stream, compressed once for all its watchers.
//!
//! An event deflated by itself shrinks to about a third. Deflated after its neighbours it shrinks to a
//! tenth, because deflate can refer to the last 32 KiB. But such a block makes sense only to a reader
//! who has inflated exactly the blocks before it. We call such a watcher *in step*.
//!
//! A watcher is out of step when it has just joined, has lagged, or has been sent a bookmark of its
//! own. It then gets each event deflated by itself, up to the next block that refers to nothing earlier.
//! We start such a block when somebody is waiting for one, and the last has paid for itself.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use flate2::{Compress, Compression};

use super::{
    batch::{Batch, CHUNK_BYTES, Pending},
    gzip::{Piece, Stream},
    log::Sequence,
};
use crate::api::Revision;

/// It runs once for many watchers, so it can try harder than for a list.
const LEVEL: Compression = Compression::new(7);

/// A fresh start costs about as much as two events do by themselves.
const MIN_BYTES_BETWEEN_STARTS: usize = 128 << 10;

/// A watcher that lags by more falls out of step.
const MAX_KEPT_BYTES: usize = 256 << 10;
const MAX_KEPT_BLOCKS: usize = 256;

#[derive(Debug)]
pub(super) struct Window {
    compressor: Compress,
    /// In the order of the log.
    blocks: VecDeque<Block>,
    kept_bytes: usize,
    bytes_since_start: usize,
    start_is_wanted: bool,
    /// The blocks that were last sent together. The next watcher is likely to need the same.
    last_joined: Option<(Range<u64>, Piece)>,
}

#[derive(Debug)]
struct Block {
    /// Unique in this process, since a watcher may outlast a window.
    id: u64,
    /// `None` for a fresh start.
    follows: Option<u64>,
    covered: Range<Sequence>,
    revision: Revision,
    piece: Piece,
}

impl Window {
    pub fn new() -> Self {
        Self {
            compressor: Compress::new(LEVEL, false),
            blocks: VecDeque::new(),
            kept_bytes: 0,
            bytes_since_start: 0,
            start_is_wanted: false,
            last_joined: None,
        }
    }

    /// Where its last block ends.
    pub fn end(&self) -> Sequence {
        self.blocks.back().map_or(0, |block| block.covered.end)
    }

    /// Compresses the leading `events`, which must be at or past [`Self::end`]. If the feed has others
    /// in between, the watchers who need those will be out of step.
    pub fn extend<'a>(
        &mut self,
        events: impl Iterator<Item = Pending<'a>> + Clone,
        leaves_a_hole: bool,
    ) {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let Some(batch) = Batch::of(events.clone()) else { return };
        let starts = leaves_a_hole
            || (self.start_is_wanted && self.bytes_since_start >= MIN_BYTES_BETWEEN_STARTS);
        let follows = self.blocks.back().map(|block| block.id).filter(|_| !starts);
        if follows.is_none() {
            self.compressor.reset();
            self.bytes_since_start = 0;
            self.start_is_wanted = false;
        }
        let Some(piece) = Piece::continuing(&mut self.compressor, &batch.plain(events)) else {
            return *self = Self::new();
        };
        self.bytes_since_start += batch.plain_len;
        self.kept_bytes += piece.bytes.len();
        while (self.kept_bytes > MAX_KEPT_BYTES || self.blocks.len() >= MAX_KEPT_BLOCKS)
            && let Some(oldest) = self.blocks.pop_front()
        {
            self.kept_bytes -= oldest.piece.bytes.len();
        }
        let Batch { covered, revision, .. } = batch;
        self.blocks.push_back(Block {
            id: IDS.fetch_add(1, Relaxed),
            follows,
            covered,
            revision,
            piece,
        });
    }

    /// The blocks for a watcher whose next event is at `first`, with where they end and their last
    /// revision. If it is out of step, the error says where it should ask again.
    pub fn take(
        &mut self,
        first: Sequence,
        stream: &mut Stream,
    ) -> Result<(Sequence, Revision, Bytes), Sequence> {
        let at = self.blocks.partition_point(|block| block.covered.start < first);
        let fits = |block: &&Block| {
            block.covered.start == first
                && block.follows.is_none_or(|id| Some(id) == stream.last_block)
        };
        let Some(start) = self.blocks.get(at).filter(fits) else {
            let next_start = self.blocks.range(at..).find(|block| block.follows.is_none());
            self.start_is_wanted |= next_start.is_none();
            // Short of the end, so that it can join at whatever block is made next.
            return Err(next_start.map_or(self.end(), |block| block.covered.start));
        };
        let mut last = start;
        let mut len = start.piece.bytes.len();
        let mut count = 1;
        // Only a block that follows another is sure to leave no hole.
        for block in self.blocks.range(at + 1..).take_while(|block| block.follows.is_some()) {
            if len >= CHUNK_BYTES {
                break;
            }
            last = block;
            len += block.piece.bytes.len();
            count += 1;
        }
        let piece = match &self.last_joined {
            _ if count == 1 => &start.piece,
            Some((ids, piece)) if *ids == (start.id..last.id) => piece,
            _ => {
                let joined =
                    Piece::joined(self.blocks.range(at..at + count).map(|block| &block.piece));
                &self.last_joined.insert((start.id..last.id, joined)).1
            }
        };
        let bytes = stream.push(piece);
        stream.last_block = Some(last.id);
        Ok((last.covered.end, last.revision, bytes))
    }
}
