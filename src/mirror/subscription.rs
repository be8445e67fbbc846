//! One watcher's place in a mirror's log.

use std::{sync::Arc, task::Waker};

use bytes::Bytes;

use super::Live;
use crate::{
    api::Revision,
    cache::{Interest, Next, Unresumable, WatcherId, gzip},
};

pub struct Subscription {
    pub live: Arc<Live>,
    id: WatcherId,
}

impl Subscription {
    pub fn new(live: Arc<Live>, interest: Interest, after: Revision) -> Result<Self, Unresumable> {
        let id = live.cache().subscribe(interest, after)?;
        Ok(Self { live, id })
    }

    pub fn poll(&self, waker: &Waker, gzip: Option<&mut gzip::Stream>) -> Next {
        self.live.cache().poll(self.id, waker, gzip)
    }

    /// See [`Cache::take_skipped`].
    pub fn take_skipped(&self) -> Option<Bytes> {
        self.live.cache().take_skipped(self.id)
    }

    /// See [`Cache::is_crowding`].
    pub fn is_crowding(&self) -> bool {
        self.live.cache().is_crowding(self.id)
    }

    /// How many logged changes it has yet to pass.
    pub fn backlog(&self) -> usize {
        self.live.cache().backlog(self.id)
    }

    pub fn position(&self) -> Revision {
        self.live.cache().position(self.id)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.live.cache().unsubscribe(self.id);
    }
}
