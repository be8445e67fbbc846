//! The listings that are still being sent, and the old objects that their snapshots keep alive.
//!
//! Together they can hold no more than the mirrors have let go of since the oldest of them began.
//! A reader who has stopped is not polled, so its listing is taken from it from outside.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::cache::{Listing, Segments, gzip};

/// It is empty once its listing has been cut off.
type ListingCell = Mutex<Option<Listing>>;

pub struct OpenListings {
    limit: usize,
    queue: Mutex<ListingQueue>,
}

#[derive(Default)]
struct ListingQueue {
    /// The bytes that all mirrors have ever let go of.
    released: usize,
    /// The oldest is first.
    open: VecDeque<QueuedListing>,
}

struct QueuedListing {
    released_when_opened: usize,
    cell: Weak<ListingCell>,
}

pub struct OpenListing {
    cell: Arc<ListingCell>,
}

#[derive(Debug, thiserror::Error)]
#[error("the client read the list too slowly")]
pub struct TooSlow;

impl OpenListings {
    pub fn new(limit: usize) -> Self {
        Self { limit, queue: Mutex::default() }
    }

    pub fn open(&self, listing: Listing) -> OpenListing {
        let cell = Arc::new(Mutex::new(Some(listing)));
        let ListingQueue { released, open } = &mut *self.queue.lock();
        // Finished listings are removed only when the queue is full, so each costs constant time.
        if open.len() == open.capacity() {
            open.retain(|queued| queued.cell.strong_count() > 0);
            open.reserve(open.len());
        }
        open.push_back(QueuedListing {
            released_when_opened: *released,
            cell: Arc::downgrade(&cell),
        });
        OpenListing { cell }
    }

    /// A mirror has let go of objects, which a listing may still hold.
    pub fn note_released(&self, bytes: usize) {
        for listing in self.take_too_old(bytes) {
            listing.cut_off();
        }
    }

    fn take_too_old(&self, newly_released: usize) -> Vec<OpenListing> {
        let ListingQueue { released, open } = &mut *self.queue.lock();
        *released = released.wrapping_add(newly_released);
        let mut too_old = Vec::new();
        while let Some(oldest) = open.front()
            && released.wrapping_sub(oldest.released_when_opened) > self.limit
        {
            if let Some(cell) = oldest.cell.upgrade() {
                too_old.push(OpenListing { cell });
            }
            open.pop_front();
        }
        too_old
    }
}

impl OpenListing {
    pub fn next_chunk(
        &self,
        segments: &Segments,
        gzip: Option<&mut gzip::Stream>,
    ) -> Result<Option<Bytes>, TooSlow> {
        match &mut *self.cell.lock() {
            Some(listing) => Ok(listing.next_chunk(segments, gzip)),
            None => Err(TooSlow),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.cell.lock().as_ref().is_some_and(Listing::is_finished)
    }

    pub fn cut_off(&self) {
        *self.cell.lock() = None;
    }
}
