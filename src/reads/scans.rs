//! Starting a listing at its client's expense, and at nobody else's.

use std::{num::NonZeroUsize, sync::Arc, thread::available_parallelism};

use tokio::{
    runtime::Handle,
    sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
};

use super::Miss;
use crate::{
    api::request::Bypass,
    cache::{Listing, Rewind, Store},
    limit::{Client, ListMemory, ListRoom},
};

/// Long scans, counts and rewinds run on threads of their own, on at most half the cores. Clients take
/// turns.
pub struct Scans {
    threads: Arc<Semaphore>,
    memory: Arc<ListMemory>,
}

/// A client's turn at one of those threads.
pub(super) struct ScanTurn {
    of_client: OwnedMutexGuard<()>,
    thread: OwnedSemaphorePermit,
    memory: Arc<ListMemory>,
}

/// A listing, and its response's part of the memory for lists.
pub(super) struct StartedListing {
    pub listing: Listing,
    pub room: ListRoom,
}

impl Default for Scans {
    fn default() -> Self {
        let cores = available_parallelism().map_or(1, NonZeroUsize::get);
        Self { threads: Arc::new(Semaphore::new(cores.div_ceil(2))), memory: Arc::default() }
    }
}

impl Scans {
    /// Waits until `client` has paid for its last long work, and a thread is free.
    pub(super) async fn turn(&self, client: &Client) -> Result<ScanTurn, Miss> {
        let of_client = client.scan_permit().await?;
        let thread = self.threads.clone().acquire_owned().await.map_err(|_| Bypass::NoMirror)?;
        Ok(ScanTurn { of_client, thread, memory: self.memory.clone() })
    }

    /// Runs `make`, in turn on another thread if it `is_long`, and charges `client` for it.
    pub(super) async fn start(
        &self,
        client: &Arc<Client>,
        is_long: bool,
        make: impl FnOnce() -> Listing + Send + 'static,
    ) -> Result<StartedListing, Miss> {
        if is_long {
            let turn = self.turn(client).await?;
            return turn.start(client, 0, make).await;
        }
        let listing = make();
        client.note_work(listing.work(), listing.items_len());
        let room = self.memory.reserve(client, listing.max_held_bytes()).await?;
        Ok(StartedListing { listing, room })
    }
}

impl ScanTurn {
    /// Has `make` list the state that `rewind` reaches, and charges `client` for both.
    pub async fn start_after_rewind(
        self,
        client: &Arc<Client>,
        rewind: Rewind,
        make: impl FnOnce(Store) -> Listing + Send + 'static,
    ) -> Result<StartedListing, Miss> {
        client.note_work(rewind.work(), 0);
        let copied_bytes = rewind.copied_bytes();
        let runtime = Handle::current();
        let rewind_and_make = move || {
            let store = rewind.finish();
            let last_reference = FreedOnAnotherThread { store: store.clone(), runtime };
            make(store.holding(last_reference))
        };
        self.start(client, copied_bytes, rewind_and_make).await
    }

    /// `snapshot_bytes` is the memory that the listing's snapshot shares with nothing.
    async fn start(
        self,
        client: &Arc<Client>,
        snapshot_bytes: usize,
        make: impl FnOnce() -> Listing + Send + 'static,
    ) -> Result<StartedListing, Miss> {
        let Self { of_client, thread, memory } = self;
        let payer = client.clone();
        // The work keeps the turn and makes the charge, so a caller who hangs up gains nothing by it.
        let work = spawn_blocking(move || {
            let _thread = thread;
            let listing = make();
            payer.note_work(listing.work(), listing.items_len());
            (listing, of_client)
        });
        // A client has only one such listing that waits for room.
        let (listing, _of_client) = work.await.map_err(|_| Bypass::NoMirror)?;
        let room = memory.reserve(client, listing.max_held_bytes() + snapshot_bytes).await?;
        Ok(StartedListing { listing, room })
    }
}

/// Freeing the tree that a long rewind copied is long work too. It must not fall to whoever lets go of
/// the snapshot last, which may be a thread that serves connections, or the mirror's writer.
struct FreedOnAnotherThread {
    store: Store,
    runtime: Handle,
}

impl Drop for FreedOnAnotherThread {
    fn drop(&mut self) {
        let store = std::mem::take(&mut self.store);
        self.runtime.spawn_blocking(move || drop(store));
    }
}
