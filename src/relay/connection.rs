//! One agent's connection, from its handshake to its end.

use std::{io, sync::Arc, time::Duration};

use rustls::server::Acceptor;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    net::TcpStream,
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};
use tracing::debug;

use super::{Relay, metrics::Peer, peers::Upstream, router::Route};
use crate::reads::MIN_WATCH_TIME;

/// As long as client-go waits for a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A replica that stops listening ends its check within a heartbeat. If it has not by this time, it
/// is only this connection that fails, and goes to an apiserver.
const MAX_WAIT_FOR_REPLICA: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

const MAX_WAIT_FOR_QUIET: Duration = Duration::from_secs(10);

/// One TLS record.
const BUFFER_BYTES: usize = 16 << 10;

impl Relay {
    pub(super) async fn serve(&self, tcp: TcpStream) {
        let (agent, upstream, route) = match timeout(HANDSHAKE_TIMEOUT, self.open(tcp)).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(error)) => return debug!(%error, "handshake failed"),
            Err(_) => return debug!("handshake timed out"),
        };
        let _open = self.metrics.open(if route.replica.is_some() {
            Peer::Replica
        } else {
            Peer::Apiserver
        });
        let ((from_agent, to_agent), (from_upstream, to_upstream)) =
            (split(agent), split(upstream));
        let activity = Notify::new();
        tokio::select! {
            _ = copy(from_agent, to_upstream, &activity) => {}
            _ = copy(from_upstream, to_agent, &activity) => {}
            () = route.fell_silent.cancelled() => {}
            () = self.until_due_to_leave(&route, &activity) => {}
        }
    }

    /// The agent's handshake ends only after ours, so that both agree on one protocol.
    async fn open(
        &self,
        tcp: TcpStream,
    ) -> io::Result<(TlsStream<TcpStream>, Upstream, Arc<Route>)> {
        tcp.set_nodelay(true)?;
        let hello = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
        let protocols =
            Vec::from_iter(hello.client_hello().alpn().into_iter().flatten().map(Vec::from));
        let (upstream, route) = self.connect(&protocols).await;
        let mut config = self.peers.borrow().serving.clone();
        config.alpn_protocols = Vec::from_iter(upstream.get_ref().1.alpn_protocol().map(Vec::from));
        Ok((hello.into_stream(Arc::new(config)).await?, upstream, route))
    }

    /// It goes on trying, because an agent takes a connection that closes at once as a reason to list again.
    async fn connect(&self, protocols: &[Vec<u8>]) -> (Upstream, Arc<Route>) {
        let started = Instant::now();
        loop {
            let (route, peers) = (self.router.route().await, self.peers.borrow().clone());
            if let Some(replica) = &route.replica {
                match route
                    .fell_silent
                    .run_until_cancelled(peers.connect_to_replica(replica, protocols))
                    .await
                {
                    Some(Ok(upstream)) => return (upstream, route),
                    _ => self.metrics.note_failure(Peer::Replica),
                }
            }
            let is_detour = route.replica.is_some();
            if (!is_detour || started.elapsed() > MAX_WAIT_FOR_REPLICA)
                && let Some(upstream) = self.router.connect_to_any_apiserver(protocols).await
            {
                return (upstream, if is_detour { Route::detour() } else { route });
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// We cannot ask an agent to leave, only cut it. So we wait for a moment when no watch has just
    /// begun and, most likely, no request is under way.
    async fn until_due_to_leave(&self, route: &Route, activity: &Notify) {
        let paced = async {
            route.was_bettered.cancelled().await;
            // The first quarter lets short-lived processes finish. The rest spreads the nodes out.
            sleep(self.settings.return_time.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
        };
        self.stopping.run_until_cancelled(paced).await;
        let quiet = async { while timeout(MIN_WATCH_TIME, activity.notified()).await.is_ok() {} };
        drop(timeout(MAX_WAIT_FOR_QUIET, quiet).await);
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    activity: &Notify,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
        activity.notify_one();
    }
    to.shutdown().await
}
