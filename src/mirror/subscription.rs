//! One watcher's place in a mirror's log.
//!
//! It holds the cache only to take references to its next changes, and renders and compresses them after
//! it has let go. So no watcher keeps the mirror's writer waiting for that work.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
};

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::Live;
use crate::{
    api::Revision,
    cache::{Cache, EventEncoder, Interest, Polled, Unresumable, WatchProgress, WatcherId, gzip},
};

pub struct Subscription {
    pub live: Arc<Live>,
    id: WatcherId,
    encoder: EventEncoder,
    /// How far its last chunk went. The cache is told when it is next locked, which saves a lock.
    unreported: Option<WatchProgress>,
    sent: Arc<SentEvents>,
}

/// The events that a watcher has taken, and that have yet to be accounted for.
#[derive(Debug, Default)]
pub struct SentEvents {
    count: AtomicUsize,
    bytes: AtomicUsize,
}

impl SentEvents {
    /// Their number, and their size before any compression.
    pub fn take(&self) -> (usize, usize) {
        (self.count.swap(0, Relaxed), self.bytes.swap(0, Relaxed))
    }
}

impl Subscription {
    pub fn new(
        live: Arc<Live>,
        interest: Interest,
        after: Revision,
        sent: Arc<SentEvents>,
    ) -> Result<Self, Unresumable> {
        let id = live.cache().subscribe(interest, after)?;
        let encoder = live.cache().encoder_for(id);
        Ok(Self { live, id, encoder, unreported: None, sent })
    }

    /// A watcher that has a `gzip` stream gets its events as part of that.
    pub fn poll(&mut self, waker: &Waker, gzip: Option<&mut gzip::Stream>) -> Polled<Bytes> {
        let id = self.id;
        let polled = loop {
            let polled = self.cache().poll(id, waker);
            if let Some(polled) = polled {
                break polled;
            }
        };
        match polled {
            Polled::Events(delivery) => {
                let (count, bytes) = delivery.size(&self.encoder);
                self.sent.count.fetch_add(count, Relaxed);
                self.sent.bytes.fetch_add(bytes, Relaxed);
                let chunk = delivery.encode(&self.encoder, gzip);
                self.unreported = Some(chunk.progress);
                Polled::Events(chunk.bytes)
            }
            Polled::Bookmark => Polled::Bookmark,
            Polled::CaughtUp => Polled::CaughtUp,
            Polled::End(ending) => Polled::End(ending),
        }
    }

    /// See [`Cache::take_skipped`].
    pub fn take_skipped(&mut self) -> Option<Bytes> {
        let id = self.id;
        let event = self.cache().take_skipped(id)?;
        Some(self.encoder.plain(&event))
    }

    /// See [`Cache::is_crowding`].
    pub fn is_crowding(&self) -> bool {
        self.live.cache().is_crowding(self.id)
    }

    /// See [`Cache::backlog`].
    pub fn backlog(&mut self) -> usize {
        let id = self.id;
        self.cache().backlog(id)
    }

    /// See [`Cache::position`].
    pub fn position(&mut self) -> Revision {
        let id = self.id;
        self.cache().position(id)
    }

    /// Locks the cache, and tells it how far this watcher has got.
    fn cache(&mut self) -> MutexGuard<'_, Cache> {
        let mut cache = self.live.cache();
        if let Some(progress) = self.unreported.take() {
            cache.note_sent(self.id, progress);
        }
        cache
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.live.cache().unsubscribe(self.id);
    }
}
