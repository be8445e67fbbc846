//! Accepting connections.

use std::{io, net::SocketAddr, sync::Arc};

use anyhow::{Result, anyhow};
use tokio::net::{TcpListener, TcpSocket};
use tracing::warn;

use super::ConnectionServer;
use crate::retry::Backoff;

/// Room for every agent reconnecting at once. The kernel caps it at `somaxconn`.
const BACKLOG: u32 = 65_535;

pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    listen(address, flag, false)
}

/// The same, for a program whose successor must listen there before it leaves.
pub fn bind_shared(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    listen(address, flag, true)
}

fn listen(address: SocketAddr, flag: &str, is_shared: bool) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(is_shared)?;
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

/// Serves until the future is dropped. Open connections go on after that.
pub async fn accept(listener: TcpListener, server: Arc<ConnectionServer>) {
    let connections = &server.connections;
    let mut failing = false;
    let mut backoff = Backoff::for_accepting();
    for id in 0.. {
        let (tcp, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                if !failing {
                    warn!(%error, "cannot accept connections");
                }
                failing = true;
                // The cause is mostly a lack of file descriptors, and an eviction frees one at once.
                if connections.evict_one() {
                    backoff.reset();
                }
                backoff.pause().await;
                continue;
            }
        };
        failing = false;
        backoff.reset();
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let server = server.clone();
        connections.spawn(id, move || server.serve(tcp, address, id));
    }
}
