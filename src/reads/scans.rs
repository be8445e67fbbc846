//! Starting a listing at its client's expense, and at nobody else's.

use std::{num::NonZeroUsize, sync::Arc, thread::available_parallelism};

use tokio::{sync::Semaphore, task::spawn_blocking};

use super::Miss;
use crate::{
    api::request::Bypass,
    cache::{Listing, View},
    limit::{Client, Reservation},
};

/// Long scans run on threads of their own, on at most half the cores. Clients take turns.
pub struct Scans(Arc<Semaphore>);

impl Default for Scans {
    fn default() -> Self {
        let cores = available_parallelism().map_or(1, NonZeroUsize::get);
        Self(Arc::new(Semaphore::new(cores.div_ceil(2))))
    }
}

impl Scans {
    /// The listing that `start` makes of `view`, and the room that its response may take.
    pub(super) async fn start(
        &self,
        client: &Client,
        view: View,
        start: impl FnOnce(View) -> Listing + Send + 'static,
    ) -> Result<(Listing, Reservation), Miss> {
        let (listing, _turn) = if view.is_long_scan() {
            let turn = client.scan_permit().await?;
            let thread = self.0.clone().acquire_owned().await;
            // The scan keeps both, so a caller who hangs up cannot start another beside it.
            let scan = spawn_blocking(move || ((start(view), drop(thread)).0, Some(turn)));
            scan.await.map_err(|_| Bypass::NoMirror)?
        } else {
            (start(view), None)
        };
        let (tested, bytes) = listing.work();
        client.note_work(tested, bytes);
        let room = client.reserve_response(listing.max_held_bytes()).await?;
        Ok((listing, room))
    }
}
