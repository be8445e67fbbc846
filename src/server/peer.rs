//! What the requests of one connection share.

use std::{
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::listener::Connections;
use crate::{
    auth::{PeerCertificate, ReviewAllowance},
    body::{Body, BodyError},
    limit::{Client, Shed, Slot},
};

pub struct Peer {
    pub id: u64,
    pub address: SocketAddr,
    pub certificate: Option<PeerCertificate>,
    pub review_allowance: ReviewAllowance,
    /// Cancelled once GOAWAY is on its way: watches then wind up.
    pub closing: CancellationToken,
    pub(super) unwanted: Notify,
    /// Its place among the connections of the first client that authenticated on it.
    owner: OnceLock<Slot>,
    /// Responses that have handed over a chunk and not been asked for the next, by the parity of
    /// the period in which they did.
    waiting: [AtomicUsize; 2],
    period: AtomicUsize,
}

impl Peer {
    pub(super) fn new(id: u64, address: SocketAddr, certificate: Option<PeerCertificate>) -> Self {
        Self {
            id,
            address,
            certificate,
            review_allowance: ReviewAllowance::default(),
            closing: CancellationToken::new(),
            unwanted: Notify::new(),
            owner: OnceLock::new(),
            waiting: Default::default(),
            period: AtomicUsize::new(0),
        }
    }

    /// Counts the connection against `client`, unless it is counted already.
    pub(super) fn claim(&self, client: &Client, connections: &Connections) -> Result<(), Shed> {
        if self.owner.get().is_none() {
            let slot = client.open_connection().inspect_err(|_| self.unwanted.notify_one())?;
            drop(self.owner.set(slot));
            connections.exempt_from_eviction(self.id);
        }
        Ok(())
    }

    /// Starts a new period. Returns whether a response has been stuck for all of the last one.
    /// hyper stops polling a body whose reader is stuck, so no timer inside the body could tell.
    pub(super) fn end_period(&self) -> bool {
        let next = self.period.load(Relaxed) + 1;
        let stalled = self.waiting[next % 2].load(Relaxed) > 0;
        self.period.store(next, Relaxed);
        stalled
    }
}

/// A response body that tells its connection when it is waiting for its reader.
pub struct Tracked {
    body: Body,
    peer: Arc<Peer>,
    waiting_in: Option<usize>,
}

impl Tracked {
    pub fn new(body: Body, peer: Arc<Peer>) -> Self {
        Self { body, peer, waiting_in: None }
    }

    fn stop_waiting(&mut self) {
        if let Some(parity) = self.waiting_in.take() {
            self.peer.waiting[parity].fetch_sub(1, Relaxed);
        }
    }
}

impl http_body::Body for Tracked {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        self.stop_waiting();
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        if frame.is_ready() {
            let parity = self.peer.period.load(Relaxed) % 2;
            self.peer.waiting[parity].fetch_add(1, Relaxed);
            self.waiting_in = Some(parity);
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}
