//! Accepting connections.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    net::{TcpListener, TcpSocket},
    time::sleep,
};
use tracing::warn;

use super::ConnectionServer;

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
    for id in 0.. {
        let (tcp, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            // Mostly out of file descriptors. Connections wait in the backlog meanwhile.
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    warn!(%error, "cannot accept connections");
                }
                sleep(Duration::from_millis(if connections.evict_one() { 1 } else { 50 })).await;
                continue;
            }
        };
        failing = false;
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let server = server.clone();
        connections.spawn(id, move || server.serve(tcp, address, id));
    }
}
