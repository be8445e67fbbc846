//! Whom the relay may connect to, and how long it waits for them.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{sleep, timeout};

use super::metrics::PeerKind;
use crate::{
    tls::relay_link::REPLICA_NAME,
    upstream::{Io, Target, directory::Replica},
};

/// On a network that drops our packets, the next peer must be tried soon.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A replica that is slower than this is better left for the next.
const REPLICA_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);

/// As long as client-go waits for a handshake.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// In a race, each attempt starts this long after the one before it.
const HEAD_START: Duration = Duration::from_millis(500);

/// The steps of opening a connection. Tests put scripted peers in place of sockets.
pub trait Dialer: Send + Sync {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>>;

    fn open(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Io>>>;

    /// TLS over `io`, which offers these ALPN names.
    fn handshake<'a>(
        &'a self,
        io: Box<dyn Io>,
        to: &'a Destination,
        protocols: &'a [Vec<u8>],
    ) -> BoxFuture<'a, io::Result<Secured>>;
}

/// A connection to a peer that has proved who it is.
pub struct Secured {
    pub io: Box<dyn Io>,
    /// The ALPN name that the peer chose.
    pub protocol: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub kind: PeerKind,
    /// Its certificate must have this name.
    pub name: String,
    pub address: SocketAddr,
}

impl Destination {
    pub fn of_replica(replica: &Replica) -> Self {
        Self { kind: PeerKind::Replica, name: REPLICA_NAME.into(), address: replica.address }
    }
}

/// The peers, as they were published at one moment.
#[derive(Clone)]
pub struct Peers {
    pub replicas: Vec<Replica>,
    pub apiservers: Vec<Target>,
    /// The apiservers that have left their Service, perhaps only to restart.
    pub departed: Vec<SocketAddr>,
    pub dialer: Arc<dyn Dialer>,
}

impl Peers {
    pub async fn connect(&self, to: &Destination, protocols: &[Vec<u8>]) -> io::Result<Secured> {
        let io = within(CONNECT_TIMEOUT, "connecting", self.dialer.open(to.address)).await?;
        let patience = match to.kind {
            PeerKind::Replica => REPLICA_HANDSHAKE_TIMEOUT,
            PeerKind::Apiserver => HANDSHAKE_TIMEOUT,
        };
        within(patience, "the TLS handshake", self.dialer.handshake(io, to, protocols)).await
    }
}

/// Limits the time of a step, and names the step if it runs out.
pub async fn within<T>(
    limit: Duration,
    step: &str,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    match timeout(limit, work).await {
        Ok(result) => result,
        Err(_) => Err(io::Error::new(io::ErrorKind::TimedOut, format!("{step} timed out"))),
    }
}

/// The first attempt that succeeds, or else the errors of all.
///
/// A quick first peer is the only one that is troubled, and a silent one costs only its head start.
pub async fn race<T, E>(attempts: Vec<impl Future<Output = Result<T, E>>>) -> Result<T, Vec<E>> {
    let mut running = FuturesUnordered::new();
    for (attempt, place) in attempts.into_iter().zip(0..) {
        running.push(async move {
            sleep(HEAD_START * place).await;
            attempt.await
        });
    }
    let mut errors = Vec::new();
    while let Some(result) = running.next().await {
        match result {
            Ok(success) => return Ok(success),
            Err(error) => errors.push(error),
        }
    }
    Err(errors)
}

/// A random time between half of `pause` and all of it, so that nodes do not act in step.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}
