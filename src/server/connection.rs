//! One agent's connection, from its handshake to its end.

use std::{
    future::poll_fn,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tower::ServiceExt;
use tracing::debug;

use super::{
    Server, Tls,
    cork::Corked,
    peer::{Peer, Tracked},
    stack::{MAX_HEAD_BYTES, Stack},
};
use crate::{auth::PeerCertificate, bell::Bell, body::Body, crew::Crew};

const MAX_STREAMS: u32 = 250;

/// Up to here an oversized request gets a `Status`. Beyond it, hyper answers a bare 431.
const MAX_BUFFERED_HEAD: usize = 4 * MAX_HEAD_BYTES;

/// Per stream. The kernel's buffer is what keeps a fast reader fed.
const SEND_BUFFER: usize = 64 << 10;

/// The apiserver's own limit for an idle connection.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(90);

const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

impl Server {
    pub(super) async fn serve_connection(
        &self,
        tcp: TcpStream,
        address: SocketAddr,
        id: u64,
        tls: &Tls,
        stack: Stack,
    ) {
        drop(self.configure(&tcp));
        // Boxed, as are the connections below: this future's size is memory per agent.
        let io = match Box::pin(timeout(self.settings.handshake_timeout, tls.acceptor.accept(tcp)))
            .await
        {
            Ok(Ok(io)) => Box::new(io),
            Ok(Err(error)) => return debug!(%address, %error, "TLS handshake failed"),
            Err(_) => return self.connections.note_cut("handshake"),
        };
        let session = io.get_ref().1;
        let http2 = session.alpn_protocol() == Some(b"h2");
        let certificate =
            session.peer_certificates().map(|chain| PeerCertificate::new(chain.to_vec()));
        let peer = Arc::new(Peer::new(id, address, certificate));
        let service = service_fn({
            let peer = peer.clone();
            move |request: Request<Incoming>| {
                let (peer, response) =
                    (peer.clone(), stack.clone().oneshot((peer.clone(), request.map(Body::new))));
                response.map_ok(|response: Response<Body>| {
                    response.map(|body| Tracked::new(body, peer))
                })
            }
        });
        if http2 {
            let (io, mut crew) = (Corked::new(*io), Crew::default());
            let mut connection = Box::pin(
                http2::Builder::new(crew.executor())
                    .max_concurrent_streams(MAX_STREAMS)
                    .max_header_list_size(MAX_BUFFERED_HEAD as u32)
                    .max_send_buf_size(SEND_BUFFER)
                    .serve_connection(TokioIo::new(io.clone()), service),
            );
            self.drive(&peer, move |cx, retire| {
                if retire {
                    connection.as_mut().graceful_shutdown();
                    crew.context().waker().wake_by_ref();
                }
                if crew.poll_with(cx, |cx| connection.as_mut().poll(cx)).is_ready() {
                    return Poll::Ready(());
                }
                // Through the same waker as h2's own writes: the socket remembers only one.
                match io.poll_uncork(&mut crew.context()) {
                    Poll::Ready(Err(_)) => Poll::Ready(()),
                    _ => Poll::Pending,
                }
            })
            .await;
        } else {
            let mut connection = Box::pin(
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(HTTP1_IDLE_TIMEOUT)
                    .max_buf_size(MAX_BUFFERED_HEAD)
                    .serve_connection(TokioIo::new(io), service)
                    .with_upgrades(),
            );
            self.drive(&peer, move |cx, retire| {
                if retire {
                    connection.as_mut().graceful_shutdown();
                }
                connection.as_mut().poll(cx).map(drop)
            })
            .await;
        }
    }

    /// The kernel finds dead peers, at no cost to us for idle ones.
    fn configure(&self, tcp: &TcpStream) -> std::io::Result<()> {
        tcp.set_nodelay(true)?;
        let socket = SockRef::from(tcp);
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(2 * self.settings.stall_timeout.max(TCP_KEEPALIVE)))?;
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE / 4),
        )
    }

    /// Runs the connection until it ends or stalls. `turn` is told, once, when to retire it.
    async fn drive(&self, peer: &Peer, mut turn: impl FnMut(&mut Context<'_>, bool) -> Poll<()>) {
        let mut retirement = pin!(
            async {
                tokio::select! {
                    () = self.retirement() => {}
                    () = peer.unwanted.notified() => {}
                }
            }
            .fuse()
        );
        let mut stalled = pin!(async {
            sleep(self.settings.stall_timeout).await;
            while !peer.end_period() {
                sleep(self.settings.stall_timeout).await;
            }
        });
        let bell = Bell::default();
        poll_fn(|cx| {
            let Some(timers) = &mut bell.answer(cx) else { return turn(cx, false) };
            if stalled.as_mut().poll(timers).is_ready() {
                self.connections.note_cut("stalled");
                return Poll::Ready(());
            }
            let retire = retirement.as_mut().poll(timers).is_ready();
            let ended = turn(cx, retire);
            // After GOAWAY, so that agents resume their watches on a new connection.
            if retire {
                peer.closing.cancel();
            }
            ended
        })
        .await;
    }
}
