//! An HTTP/2 connection and its streams as one task, which writes to its socket once per turn.
//!
//! Left to itself, hyper gives each stream a task, and h2 writes each frame on its own. An event
//! then costs two wake-ups, often on two cores, and a list costs a system call for every 16 KiB.

use std::{
    io::{self, IoSlice, Write},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker, ready},
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::server::TlsStream;

use crate::bell::Bell;

/// Collects the streams that hyper starts.
#[derive(Clone, Default)]
pub struct Spawner(Arc<Mutex<Vec<BoxFuture<'static, ()>>>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, stream: F) {
        self.0.lock().push(Box::pin(stream));
    }
}

/// A TLS stream whose records wait in rustls' own buffer until that is full or the turn ends.
#[derive(Clone)]
pub struct Corked(Arc<Socket>);

struct Socket {
    tls: Mutex<TlsStream<TcpStream>>,
    readable: Bell,
}

impl Corked {
    pub fn new(io: TlsStream<TcpStream>) -> Self {
        Self(Arc::new(Socket { tls: Mutex::new(io), readable: Bell::default() }))
    }

    fn poll_uncork(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.tls.lock()).poll_flush(cx)
    }
}

impl AsyncRead for Corked {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Some(cx) = &mut self.0.readable.answer(cx) else { return Poll::Pending };
        let read = ready!(Pin::new(&mut *self.0.tls.lock()).poll_read(cx, buffer));
        self.0.readable.ring();
        Poll::Ready(read)
    }
}

impl AsyncWrite for Corked {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let encrypt = || self.0.tls.lock().get_mut().1.writer().write_vectored(slices);
        match encrypt()? {
            0 => ready!(self.poll_uncork(cx))?,
            taken => return Poll::Ready(Ok(taken)),
        }
        Poll::Ready(encrypt())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// [`Task`] flushes.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.tls.lock()).poll_shutdown(cx)
    }
}

/// The connection's waker. It is deaf while the streams run, as the connection is polled next anyway.
#[derive(Default)]
struct Alarm {
    deaf: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if !self.deaf.load(SeqCst) {
            self.task.wake();
        }
    }
}

pub struct Task<C> {
    pub connection: Pin<Box<C>>,
    io: Corked,
    spawner: Spawner,
    streams: FuturesUnordered<BoxFuture<'static, ()>>,
    alarm: Arc<Alarm>,
    waker: Waker,
}

impl<C> Task<C> {
    /// `connection` must have been built on this `io` and this `spawner`.
    pub fn new(connection: C, io: Corked, spawner: Spawner) -> Self {
        let alarm = Arc::<Alarm>::default();
        Self {
            connection: Box::pin(connection),
            io,
            spawner,
            streams: FuturesUnordered::new(),
            waker: alarm.clone().into(),
            alarm,
        }
    }
}

impl<C: Future> Future for Task<C> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        this.alarm.task.register(cx.waker());
        let connection_cx = &mut Context::from_waker(&this.waker);
        // A second pass lets a new request be answered in the turn that read it.
        for pass in 0..2 {
            this.alarm.deaf.store(true, SeqCst);
            while let Poll::Ready(Some(())) = this.streams.poll_next_unpin(cx) {}
            this.alarm.deaf.store(false, SeqCst);
            if this.connection.as_mut().poll(connection_cx).is_ready() {
                return Poll::Ready(());
            }
            let mut started = this.spawner.0.lock();
            if started.is_empty() {
                break;
            }
            this.streams.extend(started.drain(..));
            if pass == 1 {
                cx.waker().wake_by_ref();
            }
        }
        // Through the same waker as h2's own writes: the socket remembers only one.
        match this.io.poll_uncork(connection_cx) {
            Poll::Ready(Err(_)) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }
}
