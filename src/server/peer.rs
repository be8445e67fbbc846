//! What the requests of one connection share.

use std::{net::SocketAddr, sync::OnceLock};

use http::HeaderValue;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Connections;
use crate::{
    auth::{PeerCertificate, ReviewAllowance},
    limit::{Client, Shed, Slot, Slots},
};

pub struct Peer {
    pub id: u64,
    pub address: SocketAddr,
    /// Its address as a value for `X-Forwarded-For`.
    pub ip: Option<HeaderValue>,
    pub certificate: Option<PeerCertificate>,
    pub review_allowance: ReviewAllowance,
    /// Cancelled once GOAWAY is on its way: watches then end.
    pub closing: CancellationToken,
    /// Its open logs and proxied requests.
    pub(super) streams: Slots,
    pub(super) close_requested: Notify,
    /// Its place among the connections of the first client that authenticated on it.
    owner: OnceLock<Slot>,
}

impl Peer {
    pub fn new(id: u64, address: SocketAddr, certificate: Option<PeerCertificate>) -> Self {
        Self {
            id,
            address,
            ip: address.ip().to_string().try_into().ok(),
            certificate,
            review_allowance: ReviewAllowance::default(),
            closing: CancellationToken::new(),
            streams: Slots::new(0),
            close_requested: Notify::new(),
            owner: OnceLock::new(),
        }
    }

    /// Counts the connection against `client`, unless it is counted already.
    pub(super) fn claim(&self, client: &Client, connections: &Connections) -> Result<(), Shed> {
        if self.owner.get().is_none() {
            let slot =
                client.open_connection().inspect_err(|_| self.close_requested.notify_one())?;
            // If another request has claimed the connection meanwhile, this slot is given back.
            let _ = self.owner.set(slot);
            connections.exempt_from_eviction(self.id);
        }
        Ok(())
    }
}
