//! Accepting connections, within a limit.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::AbortHandle,
    time::sleep,
};
use tracing::warn;

use super::{Server, Tls, stack::stack};
use crate::limit::{Slot, Slots};

/// Room for every agent reconnecting at once. The kernel caps it at `somaxconn`.
const BACKLOG: u32 = 65_535;

pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "stop the program that has the port, or choose another",
            _ => "choose an address of this machine and a port above 1023",
        };
        anyhow!("{flag}: cannot listen on {address}: {error}; {remedy}")
    })
}

pub struct Connections {
    places: Slots,
    limit: usize,
    /// Those on which nobody has authenticated yet, oldest first. They make way for newcomers, so
    /// that handshakes left half open cannot lock agents out.
    unproven: Mutex<BTreeMap<u64, AbortHandle>>,
    cut: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Connections {
    pub fn new(limit: usize, registry: &mut Registry) -> Self {
        let cut = Family::default();
        registry.register("connections_cut", "Client connections closed by force", cut.clone());
        Self { places: Slots::new(0), limit, unproven: Mutex::default(), cut }
    }

    pub fn open(&self) -> usize {
        self.places.taken()
    }

    /// Counts as one connection for as long as it is held.
    pub(super) fn place(&self) -> Option<Slot> {
        self.places.take()
    }

    pub(super) fn exempt_from_eviction(&self, id: u64) {
        self.unproven.lock().remove(&id);
    }

    pub(super) fn note_cut(&self, reason: &'static str) {
        self.cut.get_or_create(&[("reason", reason)]).inc();
    }

    fn evict_one(&self) -> bool {
        let oldest = self.unproven.lock().pop_first();
        oldest.map(|(_, task)| task.abort()).inspect(|()| self.note_cut("evicted")).is_some()
    }
}

impl Server {
    /// Serves until the future is dropped. Open connections go on after that.
    pub async fn accept(self: &Arc<Self>, listener: TcpListener, tls: Arc<Tls>) {
        let (stack, mut failing) = (stack(self), false);
        for id in 0.. {
            let (tcp, address) = match listener.accept().await {
                Ok(accepted) => accepted,
                // Mostly out of file descriptors. Connections wait in the backlog meanwhile.
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!(%error, "cannot accept connections");
                    }
                    sleep(Duration::from_millis(if self.connections.evict_one() { 1 } else { 50 }))
                        .await;
                    continue;
                }
            };
            failing = false;
            if self.connections.open() >= self.connections.limit && !self.connections.evict_one() {
                self.connections.note_cut("full");
                continue;
            }
            let (server, tls, stack, place) =
                (self.clone(), tls.clone(), stack.clone(), self.connections.place());
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            // Locked first, so that the task cannot remove its entry before it is there.
            let mut unproven = self.connections.unproven.lock();
            let task = self.tasks.spawn(async move {
                let _place = place;
                server.serve_connection(tcp, address, id, &tls, stack).await;
                server.connections.exempt_from_eviction(id);
            });
            unproven.insert(id, task.abort_handle());
        }
    }
}
