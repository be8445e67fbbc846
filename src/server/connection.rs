//! One agent's connection, from its handshake to its end.

use std::{
    convert::Infallible,
    future::poll_fn,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::server::TlsStream;
use tower::{BoxError, ServiceExt};
use tracing::debug;

use super::{
    Server, Tls,
    http2::Http2,
    peer::{Peer, Tracked},
    stack::{MAX_BUFFERED_HEAD, Stack},
};
use crate::{auth::PeerCertificate, bell::Bell, body::Body};

/// The apiserver's own limit for an idle connection.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(90);

const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

enum Protocol {
    Http2(Http2),
    Http1(Box<TlsStream<TcpStream>>),
}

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
        let (protocol, certificate) =
            match Box::pin(timeout(self.settings.handshake_timeout, handshake(tcp, tls))).await {
                Ok(Ok(greeted)) => greeted,
                Ok(Err(error)) => return debug!(%address, %error, "handshake failed"),
                Err(_) => return self.connections.note_cut("handshake"),
            };
        let peer = Arc::new(Peer::new(id, address, certificate));
        let answer = |request: Request<Body>| {
            let (peer, response) = (peer.clone(), stack.clone().oneshot((peer.clone(), request)));
            response.map(|Ok(response): Result<Response<Body>, Infallible>| {
                response.map(|body| Tracked { body, peer })
            })
        };
        match protocol {
            Protocol::Http2(mut connection) => {
                self.drive(&peer, move |cx, retire| {
                    if retire {
                        connection.retire();
                    }
                    connection.poll(cx, &answer)
                })
                .await;
            }
            Protocol::Http1(io) => {
                let service = service_fn(move |request: Request<Incoming>| {
                    answer(request.map(Body::new)).never_error()
                });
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
        let mut bell = Bell::default();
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

async fn handshake(
    tcp: TcpStream,
    tls: &Tls,
) -> Result<(Protocol, Option<PeerCertificate>), BoxError> {
    let io = Box::new(tls.acceptor.accept(tcp).await?);
    let session = io.get_ref().1;
    let certificate = session.peer_certificates().map(|chain| PeerCertificate::new(chain.to_vec()));
    let protocol = match session.alpn_protocol() {
        Some(b"h2") => Protocol::Http2(Http2::handshake(*io).await?),
        _ => Protocol::Http1(io),
    };
    Ok((protocol, certificate))
}
