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

type Slot = Mutex<Option<Listing>>;

pub struct OpenListings {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The bytes that all mirrors have ever let go of.
    released: usize,
    /// Oldest first, each with the value of `released` when it began.
    open: VecDeque<(usize, Weak<Slot>)>,
}

pub struct OpenListing(Arc<Slot>);

#[derive(Debug, thiserror::Error)]
#[error("the client read the list too slowly")]
pub struct TooSlow;

impl OpenListings {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default() }
    }

    pub fn open(&self, listing: Listing) -> OpenListing {
        let slot = Arc::new(Mutex::new(Some(listing)));
        let State { released, open } = &mut *self.state.lock();
        if open.len() == open.capacity() {
            open.retain(|(_, slot)| slot.strong_count() > 0);
            open.reserve(open.len());
        }
        open.push_back((*released, Arc::downgrade(&slot)));
        OpenListing(slot)
    }

    /// A mirror has let go of objects, which a listing may still hold.
    pub fn note_released(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.released = state.released.wrapping_add(bytes);
        let released = state.released;
        let mut too_old = Vec::new();
        while let Some((_, slot)) =
            state.open.pop_front_if(|(began, _)| released.wrapping_sub(*began) > self.limit)
        {
            too_old.extend(slot.upgrade());
        }
        drop(state);
        too_old.iter().for_each(|slot| drop(slot.lock().take()));
    }
}

impl OpenListing {
    pub fn next_chunk(
        &self,
        segments: &Segments,
        gzip: Option<&mut gzip::Stream>,
    ) -> Result<Option<Bytes>, TooSlow> {
        Ok(self.0.lock().as_mut().ok_or(TooSlow)?.next_chunk(segments, gzip))
    }

    pub fn is_finished(&self) -> bool {
        self.0.lock().as_ref().is_some_and(Listing::is_finished)
    }

    pub fn cut_off(&self) {
        self.0.lock().take();
    }
}
