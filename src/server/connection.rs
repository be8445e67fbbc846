//! One agent's connection, from its handshake to its end.

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::Fuse};
use http::Request;
use hyper::{body::Incoming, service::service_fn};
use rustls::server::Acceptor;
use socket2::{SockRef, TcpKeepalive};
use strawpoll::Strawpoll;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};
use tower::ServiceExt;
use tracing::debug;

use super::{
    Connections, Lifecycle, OffSwitch, Stack, pass_on, peer::Peer, refusal::MAX_HEAD_BYTES,
};
use crate::{
    auth::PeerCertificate,
    http::{Body, IDLE_TIMEOUT, ServerConnection, Stall, StallDetector},
    tls::{
        Tls,
        relay_link::{CHECK_PROTOCOL, HEARTBEAT_INTERVAL},
    },
    upstream::Endpoints,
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
    pub off_switch: Arc<OffSwitch>,
    pub endpoints: Arc<Endpoints>,
    pub is_ready: Box<dyn Fn() -> bool + Send + Sync>,
    pub handshake_timeout: Duration,
    pub stall_timeout: Duration,
    /// How long a connection may last after GOAWAY.
    pub close_timeout: Duration,
}

impl ConnectionServer {
    pub(super) async fn serve(self: Arc<Self>, tcp: TcpStream, address: SocketAddr, id: u64) {
        // A socket that refuses its options still works.
        let _ = self.configure(&tcp);
        let deadline = Instant::now() + self.handshake_timeout;
        // Boxed, because this future's size is memory per agent.
        let Some(tls) = Box::pin(self.accept_agent(tcp, address, id, deadline)).await else {
            return;
        };
        let (_, session) = tls.get_ref();
        let chain = session.peer_certificates();
        let certificate = chain.map(|chain| PeerCertificate::new(chain.to_vec()));
        let peer = Arc::new(Peer::new(id, address, certificate));
        let stalls = Arc::<StallDetector>::default();
        let handler = service_fn(|request: Request<Incoming>| {
            let response = self.stack.clone().oneshot((peer.clone(), request.map(Body::new)));
            // Boxed, because a stream's future lasts as long as its watch.
            let response = Box::pin(response);
            let stalls = stalls.clone();
            async move { stalls.track(response.map(|Ok(response)| response)).never_error().await }
        });
        let mut connection = ServerConnection::new(tls, handler, MAX_BUFFERED_HEAD);

        let mut handshake_deadline = pin!(sleep_until(deadline).fuse());
        let mut due_to_close = pin!(self.until_due_to_close(&peer, &stalls).fuse());
        let mut close_deadline = pin!(Fuse::terminated());
        let mut stalled = pin!(self.until_stalled(&peer, &stalls));
        loop {
            // They are polled only when one of them is woken, not for every event.
            let next_alarm = Strawpoll::new(async {
                tokio::select! {
                    () = &mut handshake_deadline => Alarm::HandshakeDeadline,
                    () = &mut due_to_close => Alarm::DueToClose,
                    () = &mut close_deadline => Alarm::CloseDeadline,
                    () = &mut stalled => Alarm::Stalled,
                }
            });
            let alarm = tokio::select! {
                biased;
                () = &mut connection => return,
                alarm = next_alarm => alarm,
            };
            match alarm {
                Alarm::HandshakeDeadline if connection.awaits_preface() => {
                    return self.connections.note_cut("handshake");
                }
                Alarm::HandshakeDeadline => {}
                Alarm::DueToClose => {
                    connection.graceful_shutdown();
                    // This follows GOAWAY, so that agents resume their watches on a new connection.
                    peer.closing.cancel();
                    close_deadline.set(sleep(self.close_timeout).fuse());
                }
                // A log cannot resume on another connection, and the apiserver would not have cut it.
                Alarm::CloseDeadline if peer.streams.taken() > 0 => {
                    close_deadline.set(sleep(self.close_timeout).fuse());
                }
                Alarm::CloseDeadline => return self.connections.note_cut("lingering"),
                Alarm::Stalled => return self.connections.note_cut("stalled"),
            }
        }
    }

    async fn until_due_to_close(&self, peer: &Peer, stalls: &StallDetector) {
        tokio::select! {
            () = self.lifecycle.until_due_to_close() => {}
            () = peer.close_requested.notified() => {}
            // An agent that leaks connections counts on the apiserver to close them.
            () = stalls.until_idle_for(IDLE_TIMEOUT) => {}
        }
    }

    /// Done when no request on the connection is getting anywhere.
    async fn until_stalled(&self, peer: &Peer, stalls: &StallDetector) {
        loop {
            sleep(self.stall_timeout).await;
            match stalls.end_period() {
                Some(Stall::Total) => return,
                Some(Stall::Lasting) => peer.close_requested.notify_one(),
                None => {}
            }
        }
    }

    /// An agent's connection, after its handshake. A relay's check is answered here instead.
    async fn accept_agent(
        self: &Arc<Self>,
        tcp: TcpStream,
        address: SocketAddr,
        id: u64,
        deadline: Instant,
    ) -> Option<Box<TlsStream<TcpStream>>> {
        if self.off_switch.is_off() && self.tls.serves_enrolled_pods() {
            let is_a_pod = self.finish_step(pass_on::is_an_enrolled_pod(&tcp), address, deadline);
            if is_a_pod.await? {
                if self.connections.admit(id) {
                    pass_on::to_an_apiserver(
                        tcp,
                        &self.endpoints,
                        &self.off_switch,
                        &self.lifecycle,
                    )
                    .await;
                }
                return None;
            }
        }
        let hello = LazyConfigAcceptor::new(Acceptor::default(), tcp);
        let hello = self.finish_step(hello, address, deadline).await?;
        let is_check = hello.client_hello().alpn().is_some_and(|names| names.eq([CHECK_PROTOCOL]));
        // A check for which there is no place is treated as any other unauthenticated connection.
        let place = if is_check { self.connections.place_for_check() } else { None };
        if place.is_none() && !self.connections.admit(id) {
            return None;
        }
        let handshake = hello.into_stream(self.tls.acceptor.config().clone());
        if !is_check {
            return self.finish_step(handshake, address, deadline).await.map(Box::new);
        }
        let server = self.clone();
        let check = async move {
            let tls = server.finish_step(handshake, address, deadline).await?;
            server.send_heartbeats(tls).await.ok()
        };
        if let Some(place) = place {
            // In a task of its own, it no longer counts among the agents' connections.
            tokio::spawn(async move {
                let _place = place;
                check.await;
            });
        } else {
            check.await;
        }
        None
    }

    /// Waits for one step of a TLS handshake.
    async fn finish_step<T>(
        &self,
        step: impl Future<Output = io::Result<T>>,
        address: SocketAddr,
        deadline: Instant,
    ) -> Option<T> {
        match timeout_at(deadline, step).await {
            Ok(Ok(done)) => return Some(done),
            Ok(Err(error)) => debug!(%address, %error, "handshake failed"),
            Err(_) => self.connections.note_cut("handshake"),
        }
        None
    }

    /// Answers a relay's check.
    async fn send_heartbeats(&self, mut tls: impl AsyncWrite + Unpin) -> io::Result<()> {
        while (self.is_ready)() && self.off_switch.is_on() {
            let sent = Instant::now();
            tls.write_all(b".").await?;
            tls.flush().await?;
            // The relay must hear of the switch before its agents reconnect.
            let _ = timeout(HEARTBEAT_INTERVAL, self.off_switch.until_turned_off(sent)).await;
        }
        tls.shutdown().await
    }

    /// The kernel finds dead peers, at no cost to us for idle ones.
    fn configure(&self, tcp: &TcpStream) -> io::Result<()> {
        tcp.set_nodelay(true)?;
        let socket = SockRef::from(tcp);
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(2 * self.stall_timeout.max(TCP_KEEPALIVE)))?;
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE / 4),
        )
    }
}
