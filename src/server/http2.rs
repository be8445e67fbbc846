//! Serving HTTP/2.
//!
//! This uses h2 without hyper, which asks for window before every chunk. h2 answers each such
//! question with a wake-up, so every watch event would be polled for twice.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, Waker, ready},
    time::SystemTime,
};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use h2::{
    Reason, RecvStream, SendStream,
    server::{Builder, Connection, SendResponse},
};
use http::{HeaderValue, Request, Response, header};
use http_body::{Body as _, Frame};
use hyper::rt::Executor;
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::{
    cork::Corked,
    peer::{Chunk, Tracked},
    prefetch::prefetch,
    stack::MAX_BUFFERED_HEAD,
};
use crate::{body::Body, crew::Crew};

const MAX_STREAMS: u32 = 250;

/// How much of its uploads a connection can make us buffer.
const RECEIVE_WINDOW: u32 = 1 << 20;

/// Per stream. The kernel's buffer is what keeps a fast reader fed.
const SEND_BUFFER: usize = 64 << 10;

/// A stream hands over this much before it asks whether its reader is keeping up.
const ASK_EVERY: usize = 16 << 10;

/// It lies in its task, so that a turn can at once prefetch both h2's state and TLS's.
pub struct Http2 {
    connection: Box<Connection<Corked, Chunk>>,
    io: Corked,
    crew: Crew,
}

impl Http2 {
    pub async fn handshake(tls: TlsStream<TcpStream>) -> Result<Self, h2::Error> {
        let io = Corked::new(tls);
        let mut handshake = Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_BUFFERED_HEAD as u32)
            .max_send_buffer_size(SEND_BUFFER)
            .initial_window_size(RECEIVE_WINDOW)
            .initial_connection_window_size(RECEIVE_WINDOW)
            .handshake(io.share());
        let connection = poll_fn(|cx| {
            let preface = handshake.poll_unpin(cx);
            // Our SETTINGS need not wait for it. A failure shows at the next read.
            drop(io.poll_uncork(cx));
            preface
        });
        Ok(Self { connection: Box::new(connection.await?), io, crew: Crew::default() })
    }

    /// Sends GOAWAY. The connection ends with its last stream.
    pub fn retire(&mut self) {
        self.connection.graceful_shutdown();
        self.crew.context().waker().wake_by_ref();
    }

    /// One turn. It is ready when the connection has ended.
    pub fn poll<F>(&mut self, cx: &Context<'_>, answer: &impl Fn(Request<Body>) -> F) -> Poll<()>
    where
        F: Future<Output = Response<Tracked>> + Send + 'static,
    {
        prefetch(&*self.connection);
        self.io.prefetch();
        let streams = self.crew.executor();
        let accepting = self.crew.poll_with(cx, |cx| {
            while let Some(Ok((request, reply))) = ready!(self.connection.poll_accept(cx)) {
                let response = answer(request.map(Upload::into_body));
                streams.execute(respond(response, reply, cx.waker().clone()).map(drop));
            }
            Poll::Ready(())
        });
        // Through the same waker as h2's own writes: the socket remembers only one.
        match self.io.poll_uncork(&mut self.crew.context()) {
            Poll::Ready(Err(_)) => Poll::Ready(()),
            _ => accepting,
        }
    }
}

/// Whatever is dropped unfinished, h2 resets.
async fn respond(
    response: impl Future<Output = Response<Tracked>>,
    mut reply: SendResponse<Chunk>,
    connection: Waker,
) -> Result<(), h2::Error> {
    let (stream, body) = {
        let mut response = pin!(response);
        let unless_reset = poll_fn(|cx| match response.as_mut().poll(cx) {
            Poll::Ready(response) => Poll::Ready(Ok(response)),
            Poll::Pending => reply.poll_reset(cx)?.map(|reason| Err(h2::Error::from(reason))),
        });
        let (mut head, body) = unless_reset.await?.into_parts();

        if !head.headers.contains_key(header::DATE)
            && let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now()))
        {
            head.headers.insert(header::DATE, now);
        }
        if body.is_end_stream() {
            return reply.send_response(Response::from_parts(head, ()), true).map(drop);
        }
        if let Some(len) = body.size_hint().exact() {
            head.headers.entry(header::CONTENT_LENGTH).or_insert_with(|| len.into());
        }
        (reply.send_response(Response::from_parts(head, ()), false)?, body)
    };
    Download { body, stream, connection, unasked: 0, held: None }.await
}

/// A response's body, on its way into its stream.
struct Download {
    body: Tracked,
    stream: SendStream<Chunk>,
    connection: Waker,
    /// Bytes handed over since the stream was last seen to have room.
    unasked: usize,
    /// It waits for room with the next chunk in hand, since only chunks show that a reader is stuck.
    held: Option<Chunk>,
}

impl Download {
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        self.stream.reserve_capacity(1);
        while self.stream.capacity() == 0 {
            ready!(self.stream.poll_capacity(cx)).ok_or(h2::Error::from(Reason::CANCEL))??;
        }
        // A quiet watch must not keep the last byte of the connection's window from the others.
        self.stream.reserve_capacity(0);
        // h2 passes that byte on, but would not notice that it can then be sent.
        self.connection.wake_by_ref();
        self.unasked = 0;
        Poll::Ready(Ok(()))
    }
}

impl Future for Download {
    type Output = Result<(), h2::Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let frame = match self.held.take() {
                Some(chunk) => Some(Ok(Frame::data(chunk))),
                None => match Pin::new(&mut self.body).poll_frame(cx) {
                    Poll::Ready(frame) => frame,
                    Poll::Pending => {
                        return self.stream.poll_reset(cx)?.map(|reason| Err(reason.into()));
                    }
                },
            };
            let (chunk, last) = match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(chunk))) => (chunk, self.body.is_end_stream()),
                Some(Ok(Err(other))) => match other.into_trailers() {
                    Ok(trailers) => return Poll::Ready(self.stream.send_trailers(trailers)),
                    Err(_) => continue,
                },
                Some(Err(_)) => {
                    self.stream.send_reset(Reason::INTERNAL_ERROR);
                    return Poll::Ready(Ok(()));
                }
                None => (Chunk::default(), true),
            };
            if last {
                return Poll::Ready(self.stream.send_data(chunk, true));
            }
            if self.unasked >= ASK_EVERY && self.poll_room(cx)?.is_pending() {
                self.held = Some(chunk);
                return Poll::Pending;
            }
            // An empty frame takes room too.
            self.unasked += chunk.remaining().max(size_of::<Chunk>());
            self.stream.send_data(chunk, false)?;
        }
    }
}

/// A request's body. Its trailers are left out, as the apiserver would ignore them.
struct Upload(RecvStream);

impl Upload {
    fn into_body(stream: RecvStream) -> Body {
        if stream.is_end_stream() { Body::empty() } else { Body::new(Self(stream)) }
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(data) = ready!(self.0.poll_data(cx)?) else { return Poll::Ready(None) };
        self.0.flow_control().release_capacity(data.len())?;
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}
