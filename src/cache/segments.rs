//! Runs of consecutive list items, encoded and compressed once for all who list them.
//!
//! A segment is named by the exact objects in it, so it needs no invalidation: a list at any
//! revision and with any selector reuses it if, and only if, it holds the same run.

use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;

use super::gzip::Piece;
use crate::api::render::Detail;

/// A miss here costs only a copy, so keeping more would just double the size of large mirrors.
const MAX_PLAIN_BYTES: usize = 32 << 20;

/// About what a segment takes in a pool, besides its bytes and its key.
const ENTRY_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    /// The first items of a list.
    FirstItems,
    /// Later items, which in JSON start with a comma.
    LaterItems,
    AddedEvents,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SegmentKey {
    pub layout: Layout,
    pub detail: Detail,
    pub serials: Arc<[u64]>,
}

/// All mirrors share these. Compressed segments have their own pool, as they are dear to rebuild.
#[derive(Debug)]
pub struct Segments {
    pub(super) plain_limit: usize,
    plain: Mutex<SegmentPool>,
    compressed: Mutex<SegmentPool>,
}

#[derive(Debug)]
struct SegmentPool {
    entries: LruCache<SegmentKey, PooledSegment>,
    weight: usize,
    limit: usize,
    built: u64,
}

#[derive(Debug, Default)]
struct PooledSegment {
    segment: Arc<OnceLock<Piece>>,
    weight: usize,
    /// No list has used it since the last sweep.
    idle: bool,
}

impl Segments {
    pub fn new(limit: usize) -> Self {
        let pool = |limit| {
            Mutex::new(SegmentPool { entries: LruCache::unbounded(), weight: 0, limit, built: 0 })
        };
        let plain_limit = (limit / 2).min(MAX_PLAIN_BYTES);
        Self { plain_limit, plain: pool(plain_limit), compressed: pool(limit - plain_limit) }
    }

    pub(super) fn get(&self, key: &SegmentKey, gzip: bool, build: impl FnOnce() -> Piece) -> Piece {
        let pool = if gzip { &self.compressed } else { &self.plain };
        let slot = {
            let mut pool = pool.lock();
            let entry = pool.entries.get_or_insert_mut_ref(key, PooledSegment::default);
            entry.idle = false;
            entry.segment.clone()
        };
        // It is built outside the lock. Those who need this same segment wait for it.
        let segment = slot.get_or_init(|| {
            let segment = build();
            let weight = segment.bytes.len() + size_of_val(&*key.serials) + ENTRY_BYTES;
            pool.lock().weigh(key, weight);
            segment
        });
        segment.clone()
    }

    /// Drops the segments that no list has used since the last call.
    pub fn sweep(&self) {
        for pool in [&self.plain, &self.compressed] {
            let mut pool = pool.lock();
            pool.entries.retain(|_, entry| {
                let was_used = !entry.idle;
                entry.idle = true;
                was_used
            });
            pool.weight = pool.entries.iter().map(|(_, entry)| entry.weight).sum();
        }
    }

    pub fn weight(&self) -> usize {
        self.plain.lock().weight + self.compressed.lock().weight
    }

    /// How many segments have ever been encoded.
    pub fn built(&self) -> u64 {
        self.plain.lock().built + self.compressed.lock().built
    }
}

impl SegmentPool {
    fn weigh(&mut self, key: &SegmentKey, weight: usize) {
        self.built += 1;
        if let Some(entry) = self.entries.peek_mut(key) {
            self.weight -= entry.weight;
            self.weight += weight;
            entry.weight = weight;
        }
        while self.weight > self.limit
            && let Some((_, evicted)) = self.entries.pop_lru()
        {
            self.weight -= evicted.weight;
        }
    }
}
