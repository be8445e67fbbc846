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

use bytes::{Buf, Bytes};
use http::HeaderValue;
use http_body::{Frame, SizeHint};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::listener::Connections;
use crate::{
    auth::{PeerCertificate, ReviewAllowance},
    body::{Body, BodyError},
    limit::{Client, Shed, Slot},
};

/// In this order, so that what every chunk touches lies beside the reference count.
#[repr(C)]
pub struct Peer {
    /// Chunks that are not yet written, by the parity of the period in which they were handed over.
    waiting: [AtomicUsize; 2],
    period: AtomicUsize,
    pub id: u64,
    pub address: SocketAddr,
    /// For `X-Forwarded-For`.
    pub ip: Option<HeaderValue>,
    pub certificate: Option<PeerCertificate>,
    pub review_allowance: ReviewAllowance,
    /// Cancelled once GOAWAY is on its way: watches then wind up.
    pub closing: CancellationToken,
    pub(super) unwanted: Notify,
    /// Its place among the connections of the first client that authenticated on it.
    owner: OnceLock<Slot>,
}

impl Peer {
    pub(super) fn new(id: u64, address: SocketAddr, certificate: Option<PeerCertificate>) -> Self {
        Self {
            id,
            address,
            ip: address.ip().to_string().try_into().ok(),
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

    /// Starts a new period. Returns whether a chunk has been stuck for all of the last one.
    /// A body whose reader is stuck is not polled, so no timer inside the body could tell.
    pub(super) fn end_period(&self) -> bool {
        let next = self.period.load(Relaxed) + 1;
        let stalled = self.waiting[next % 2].load(Relaxed) > 0;
        self.period.store(next, Relaxed);
        stalled
    }
}

/// A response body whose chunks tell their connection that they are waiting for its reader.
pub struct Tracked {
    pub body: Body,
    pub peer: Arc<Peer>,
}

impl http_body::Body for Tracked {
    type Data = Chunk;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, BodyError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        frame.map_ok(|frame| frame.map_data(|bytes| Chunk::new(bytes, &self.peer)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// It is dropped once it is written, which may be long after its body has ended.
#[derive(Default)]
pub struct Chunk {
    bytes: Bytes,
    waiting_in: Option<(Arc<Peer>, usize)>,
}

impl Chunk {
    fn new(bytes: Bytes, peer: &Arc<Peer>) -> Self {
        let parity = peer.period.load(Relaxed) % 2;
        peer.waiting[parity].fetch_add(1, Relaxed);
        Self { bytes, waiting_in: Some((peer.clone(), parity)) }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Some((peer, parity)) = &self.waiting_in {
            peer.waiting[*parity].fetch_sub(1, Relaxed);
        }
    }
}
