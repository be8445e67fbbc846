//! What a watcher takes from the cache, to render and compress after it has let go of the cache.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    batch::{EventBatch, EventEncoder, WatchChunk},
    gzip::Stream,
    log::Sequence,
    window::Window,
};

/// References to a watcher's next events.
#[derive(Debug)]
pub struct Delivery {
    pub(super) batch: EventBatch,
    pub(super) window: Option<SharedWindow>,
}

/// A feed's window, and what it must know about the feed to take in a batch.
#[derive(Debug)]
pub(super) struct SharedWindow {
    /// Only watchers take this lock, and never while they hold the cache.
    pub window: Arc<Mutex<Window>>,
    /// The feed has no event from this position up to the batch.
    pub quiet_since: Sequence,
}

impl Delivery {
    /// The number of its events, and their size before any compression.
    pub fn size(&self, encoder: &EventEncoder) -> (usize, usize) {
        let events = self.batch.events();
        (events.len(), events.iter().map(|event| event.frame_len(encoder.detail)).sum())
    }

    /// A watcher that has a `gzip` stream gets its events as part of that. A window may then give it
    /// fewer or more events than it took, so only the chunk says how far the watcher has got.
    pub fn encode(self, encoder: &EventEncoder, gzip: Option<&mut Stream>) -> WatchChunk {
        let Self { batch, window } = self;
        let Some(gzip) = gzip else {
            return WatchChunk { bytes: batch.plain(encoder), progress: batch.progress() };
        };
        let Some(SharedWindow { window, quiet_since }) = window else {
            let bytes = gzip.push(batch.deflated(encoder));
            return WatchChunk { bytes, progress: batch.progress() };
        };
        window.lock().chunk_for(&batch, quiet_since, encoder, gzip)
    }
}
