//! One agent's connection, from its handshake to its end.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryFutureExt, stream::FuturesUnordered};
use http::Request;
use hyper::{body::Incoming, service::service_fn};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tower::ServiceExt;
use tracing::debug;

use super::{Connections, Lifecycle, Stack, peer::Peer, refusal::MAX_HEAD_BYTES};
use crate::{
    auth::PeerCertificate,
    http::{Body, ServerConnection, Stall, StallDetector},
    tls::{
        Tls,
        relay_link::{CHECK_PROTOCOL, HEARTBEAT_INTERVAL},
    },
};

/// Up to here an oversized request gets a `Status`. Beyond it, hyper answers a bare 431.
const MAX_BUFFERED_HEAD: usize = 4 * MAX_HEAD_BYTES;

const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

/// What can happen to a connection besides its requests.
enum Alarm {
    HandshakeDeadline,
    DueToClose,
    CloseDeadline,
    Stalled,
}

pub struct ConnectionServer {
    pub tls: Arc<Tls>,
    pub stack: Stack,
    pub connections: Arc<Connections>,
    pub lifecycle: Arc<Lifecycle>,
    pub is_ready: Box<dyn Fn() -> bool + Send + Sync>,
    pub handshake_timeout: Duration,
    pub stall_timeout: Duration,
    /// How long a connection may last after GOAWAY.
    pub close_timeout: Duration,
}

impl ConnectionServer {
    pub(super) async fn serve(self: Arc<Self>, tcp: TcpStream, address: SocketAddr, id: u64) {
        drop(self.configure(&tcp));
        let deadline = Instant::now() + self.handshake_timeout;
        // Boxed, because this future's size is memory per agent.
        let tls =
            match Box::pin(timeout_at(deadline, self.tls.acceptor.accept(tcp).map_ok(Box::new)))
                .await
            {
                Ok(Ok(tls)) => tls,
                Ok(Err(error)) => return debug!(%address, %error, "handshake failed"),
                Err(_) => return self.connections.note_cut("handshake"),
            };
        if tls.get_ref().1.alpn_protocol() == Some(CHECK_PROTOCOL) {
            return drop(Box::pin(self.send_heartbeats(tls)).await);
        }
        let chain = tls.get_ref().1.peer_certificates();
        let certificate = chain.map(|chain| PeerCertificate::new(chain.to_vec()));
        let peer = Arc::new(Peer::new(id, address, certificate));
        let stalls = Arc::<StallDetector>::default();
        let handler = service_fn(|request: Request<Incoming>| {
            let response = self.stack.clone().oneshot((peer.clone(), request.map(Body::new)));
            let stalls = stalls.clone();
            async move { stalls.track(response.map(|Ok(response)| response)).never_error().await }
        });
        let mut connection = ServerConnection::new(tls, handler, MAX_BUFFERED_HEAD);

        let due_to_close = async {
            tokio::select! {
                () = self.lifecycle.until_due_to_close() => Alarm::DueToClose,
                () = peer.close_requested.notified() => Alarm::DueToClose,
            }
        };
        let stalled = async {
            loop {
                sleep(self.stall_timeout).await;
                match stalls.end_period() {
                    Some(Stall::Total) => return Alarm::Stalled,
                    Some(Stall::Lasting) => peer.close_requested.notify_one(),
                    None => {}
                }
            }
        };
        let close_deadline = || sleep(self.close_timeout).map(|()| Alarm::CloseDeadline).boxed();
        // In this set they are polled only when they are woken, not for every event.
        let mut alarms = FuturesUnordered::from_iter([
            sleep_until(deadline).map(|()| Alarm::HandshakeDeadline).boxed(),
            due_to_close.boxed(),
            stalled.boxed(),
        ]);
        loop {
            let alarm = tokio::select! {
                biased;
                () = &mut connection => return,
                Some(alarm) = alarms.next() => alarm,
            };
            match alarm {
                Alarm::HandshakeDeadline if connection.awaits_preface() => {
                    return self.connections.note_cut("handshake");
                }
                Alarm::HandshakeDeadline => {}
                Alarm::DueToClose => {
                    connection.graceful_shutdown();
                    // After GOAWAY, so that agents resume their watches on a new connection.
                    peer.closing.cancel();
                    alarms.push(close_deadline());
                }
                // A log cannot resume on another connection, and the apiserver would not have cut it.
                Alarm::CloseDeadline if peer.streams.taken() > 0 => alarms.push(close_deadline()),
                Alarm::CloseDeadline => return self.connections.note_cut("lingering"),
                Alarm::Stalled => return self.connections.note_cut("stalled"),
            }
        }
    }

    /// Answers a relay's check.
    async fn send_heartbeats(&self, mut tls: impl AsyncWrite + Unpin) -> std::io::Result<()> {
        while (self.is_ready)() {
            tls.write_all(b".").await?;
            tls.flush().await?;
            sleep(HEARTBEAT_INTERVAL).await;
        }
        tls.shutdown().await
    }

    /// The kernel finds dead peers, at no cost to us for idle ones.
    fn configure(&self, tcp: &TcpStream) -> std::io::Result<()> {
        tcp.set_nodelay(true)?;
        let socket = SockRef::from(tcp);
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(2 * self.stall_timeout.max(TCP_KEEPALIVE)))?;
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE / 4),
        )
    }
}
