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

use flate2::{Compress, Compression};

use super::{
    batch::{CHUNK_BYTES, EventBatch, EventEncoder, WatchChunk, WatchProgress},
    gzip::{Piece, Stream},
    log::Sequence,
};

/// A window compresses once for many watchers, so it can try harder than for a list.
const LEVEL: Compression = Compression::new(7);

/// A fresh start costs about as much as two events do by themselves.
const MIN_BYTES_BETWEEN_STARTS: usize = 128 << 10;

/// A watcher that lags by more falls out of step.
const MAX_KEPT_BYTES: usize = 256 << 10;
const MAX_KEPT_BLOCKS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Window {
    /// It is large, so it is made with the first block, when nobody holds the cache for it.
    compressor: Option<Compress>,
    /// The blocks are in the order of the log.
    blocks: VecDeque<Block>,
    kept_bytes: usize,
    bytes_since_start: usize,
    start_is_wanted: bool,
    /// The blocks that were last sent together, by their ids.
    last_in_step: LastJoined,
    /// The events that were last sent to a watcher out of step, by their positions in the log.
    last_out_of_step: LastJoined,
}

#[derive(Debug)]
struct Block {
    /// The id is unique in this process, since a watcher may outlast a window.
    id: u64,
    /// The id of the block that it refers to. A fresh start has none.
    follows: Option<u64>,
    /// Where its first event is in the log.
    start: Sequence,
    progress: WatchProgress,
    piece: Piece,
}

/// Keeps one joined piece, because the next watcher is likely to need the same.
#[derive(Debug, Default)]
struct LastJoined {
    parts: Option<Range<u64>>,
    piece: Piece,
}

impl LastJoined {
    fn get(&mut self, parts: Range<u64>, join: impl FnOnce() -> Piece) -> &Piece {
        if self.parts.as_ref() != Some(&parts) {
            self.piece = join();
            self.parts = Some(parts);
        }
        &self.piece
    }
}

impl Window {
    /// The next chunk of `stream`, which starts with the first event of `batch`. The feed has no event
    /// from `quiet_since` up to that one.
    pub fn chunk_for(
        &mut self,
        batch: &EventBatch,
        quiet_since: Sequence,
        encoder: &EventEncoder,
        stream: &mut Stream,
    ) -> WatchChunk {
        if batch.start() >= self.end() {
            let leaves_a_hole = self.end() < quiet_since;
            self.extend(batch, encoder, leaves_a_hole);
        }
        let index = self.blocks.partition_point(|block| block.start < batch.start());
        let is_in_step = self.blocks.get(index).is_some_and(|block| {
            let can_inflate = block.follows.is_none() || block.follows == stream.last_block;
            block.start == batch.start() && can_inflate
        });
        if is_in_step {
            self.chunk_in_step(index, stream)
        } else {
            self.chunk_out_of_step(index, batch, encoder, stream)
        }
    }

    /// Where its last block ends.
    fn end(&self) -> Sequence {
        self.blocks.back().map_or(0, |block| block.progress.next)
    }

    /// Compresses `batch` as a new last block. After a hole, the watchers who need the events in the
    /// hole are out of step.
    fn extend(&mut self, batch: &EventBatch, encoder: &EventEncoder, leaves_a_hole: bool) {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let start_is_due =
            self.start_is_wanted && self.bytes_since_start >= MIN_BYTES_BETWEEN_STARTS;
        let follows = match self.blocks.back() {
            Some(last) if !leaves_a_hole && !start_is_due => Some(last.id),
            _ => None,
        };
        let compressor = self.compressor.get_or_insert_with(|| Compress::new(LEVEL, false));
        if follows.is_none() {
            compressor.reset();
            self.bytes_since_start = 0;
            self.start_is_wanted = false;
        }
        let plain = batch.plain(encoder);
        let Some(piece) = Piece::continuing(compressor, &plain) else {
            // The compressor's state is unknown now, so no block may follow those that it made.
            *self = Self::default();
            return;
        };
        self.bytes_since_start += plain.len();
        self.kept_bytes += piece.bytes.len();
        while (self.kept_bytes > MAX_KEPT_BYTES || self.blocks.len() >= MAX_KEPT_BLOCKS)
            && let Some(oldest) = self.blocks.pop_front()
        {
            self.kept_bytes -= oldest.piece.bytes.len();
        }
        self.blocks.push_back(Block {
            id: IDS.fetch_add(1, Relaxed),
            follows,
            start: batch.start(),
            progress: batch.progress(),
            piece,
        });
    }

    /// The block at `index`, and those that follow it, up to the size of a chunk.
    fn chunk_in_step(&mut self, index: usize, stream: &mut Stream) -> WatchChunk {
        let first = &self.blocks[index];
        let mut last = first;
        let mut len = first.piece.bytes.len();
        let mut count = 1;
        for block in self.blocks.range(index + 1..) {
            // Only a block that follows another is sure to leave no hole.
            if len >= CHUNK_BYTES || block.follows.is_none() {
                break;
            }
            last = block;
            len += block.piece.bytes.len();
            count += 1;
        }
        let piece = if count == 1 {
            &first.piece
        } else {
            let pieces = self.blocks.range(index..index + count).map(|block| &block.piece);
            self.last_in_step.get(first.id..last.id, || Piece::joined(pieces))
        };
        let bytes = stream.push(piece);
        stream.last_block = Some(last.id);
        WatchChunk { bytes, progress: last.progress }
    }

    /// The events of `batch`, each deflated by itself, up to where the watcher may get into step. That
    /// is the first fresh start from `index` on, or else the block that is made next.
    fn chunk_out_of_step(
        &mut self,
        index: usize,
        batch: &EventBatch,
        encoder: &EventEncoder,
        stream: &mut Stream,
    ) -> WatchChunk {
        let until = match self.blocks.range(index..).find(|block| block.follows.is_none()) {
            Some(fresh_start) => fresh_start.start,
            None => {
                self.start_is_wanted = true;
                self.end()
            }
        };
        let events = batch.events();
        let count = events.partition_point(|event| event.at < until).max(1);
        let progress = events[count - 1].progress();
        let piece = if count == events.len() {
            batch.deflated(encoder)
        } else {
            let join = || encoder.join_deflated(&events[..count]);
            self.last_out_of_step.get(batch.start()..progress.next, join)
        };
        WatchChunk { bytes: stream.push(piece), progress }
    }
}
