//! Serving one TLS connection, in HTTP/2 or HTTP/1.1.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::Service,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::{
    ConnectionTasks,
    batched_tls::BatchedTls,
    stall::{StreamExecutor, Tracked},
};

type Http1Io = TokioIo<Box<TlsStream<TcpStream>>>;

const HTTP2_PREFACE_BYTES: usize = 24;
const MAX_STREAMS: u32 = 250;

/// How much of their uploads a connection and each of its streams can make us buffer. A stream gets
/// only a part, so that a few whose uploads wait do not stop the others.
const CONNECTION_WINDOW: u32 = 1 << 20;
const STREAM_WINDOW: u32 = 64 << 10;

/// Each stream has a buffer of this size. The kernel's buffer is what keeps a fast reader fed.
const SEND_BUFFER: usize = 64 << 10;

/// The apiserver's own limit for an idle connection.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// What answers a connection's requests.
pub trait Handler:
    Service<Request<Incoming>, Response = Response<Tracked>, Error = Infallible, Future: Send + 'static>
{
}

impl<S> Handler for S where
    S: Service<
            Request<Incoming>,
            Response = Response<Tracked>,
            Error = Infallible,
            Future: Send + 'static,
        >
{
}

/// A future that ends with the connection.
pub enum ServerConnection<S: Handler> {
    Http2 {
        connection: Pin<Box<http2::Connection<TokioIo<BatchedTls>, S, StreamExecutor>>>,
        io: BatchedTls,
        tasks: ConnectionTasks,
    },
    Http1(Pin<Box<http1::UpgradeableConnection<Http1Io, S>>>),
}

impl<S: Handler> ServerConnection<S> {
    /// A request whose head is over `max_head` bytes gets a bare 431.
    pub fn new(tls: Box<TlsStream<TcpStream>>, handler: S, max_head: usize) -> Self {
        let (_, session) = tls.get_ref();
        if session.alpn_protocol() != Some(b"h2") {
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .max_buf_size(max_head)
                .serve_connection(TokioIo::new(tls), handler);
            return Self::Http1(Box::pin(connection.with_upgrades()));
        }
        let io = BatchedTls::new(*tls);
        let tasks = ConnectionTasks::default();
        let connection = http2::Builder::new(StreamExecutor { tasks: tasks.executor() })
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(max_head as u32)
            .max_send_buf_size(SEND_BUFFER)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(TokioIo::new(io.clone()), handler);
        Self::Http2 { connection: Box::pin(connection), io, tasks }
    }

    /// Whether an HTTP/2 client has yet to send its preface, for which hyper would wait for ever.
    pub fn awaits_preface(&self) -> bool {
        matches!(self, Self::Http2 { io, .. } if io.bytes_read() < HTTP2_PREFACE_BYTES)
    }

    /// Takes no new requests. The connection ends with its last response.
    pub fn graceful_shutdown(&mut self) {
        match self {
            Self::Http2 { connection, tasks, .. } => {
                connection.as_mut().graceful_shutdown();
                tasks.context().waker().wake_by_ref();
            }
            Self::Http1(connection) => connection.as_mut().graceful_shutdown(),
        }
    }
}

impl<S: Handler> Future for ServerConnection<S> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match self.get_mut() {
            Self::Http2 { connection, io, tasks } => {
                let ended = tasks.poll_with(cx, |cx| connection.as_mut().poll(cx));
                // This uses the waker of h2's own writes, because the socket remembers only one.
                match io.poll_write_batch(&mut tasks.context()) {
                    Poll::Ready(Err(_)) => Poll::Ready(()),
                    _ => ended.map(drop),
                }
            }
            Self::Http1(connection) => connection.as_mut().poll(cx).map(drop),
        }
    }
}
