//! One write to the socket per turn of an HTTP/2 connection.
//!
//! h2 writes each frame on its own, so that a list would cost a system call for every 16 KiB.

use std::{
    io::{self, IoSlice, Write},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::server::TlsStream;

/// A TLS stream whose records wait in rustls' own buffer until that is full or the turn ends.
/// Clones share the stream.
#[derive(Clone)]
pub struct BatchedTls {
    shared: Arc<Mutex<Shared>>,
}

struct Shared {
    tls: TlsStream<TcpStream>,
    bytes_read: usize,
}

impl BatchedTls {
    pub fn new(io: TlsStream<TcpStream>) -> Self {
        Self { shared: Arc::new(Mutex::new(Shared { tls: io, bytes_read: 0 })) }
    }

    pub fn bytes_read(&self) -> usize {
        self.shared.lock().bytes_read
    }

    pub fn poll_write_batch(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut shared = self.shared.lock();
        let (tcp, session) = shared.tls.get_mut();
        while session.wants_write() {
            match session.write_tls(&mut Records(tcp)) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ready!(tcp.poll_write_ready(cx))?
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// Sends a lone record with `send`, which skips the file layer that `writev` goes through.
struct Records<'a>(&'a TcpStream);

impl Write for Records<'_> {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        self.0.try_write(record)
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        match records {
            [record] => self.write(record),
            _ => self.0.try_write_vectored(records),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncRead for BatchedTls {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut shared = self.shared.lock();
        let before = buffer.filled().len();
        let read = Pin::new(&mut shared.tls).poll_read(cx, buffer);
        shared.bytes_read = shared.bytes_read.saturating_add(buffer.filled().len() - before);
        read
    }
}

impl AsyncWrite for BatchedTls {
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
        let encrypt = || {
            let mut shared = self.shared.lock();
            let (_, session) = shared.tls.get_mut();
            session.writer().write_vectored(slices)
        };
        let taken = encrypt()?;
        if taken > 0 {
            return Poll::Ready(Ok(taken));
        }
        // The buffer of rustls is full, so it must be written out first.
        ready!(self.poll_write_batch(cx))?;
        Poll::Ready(encrypt())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Only [`Self::poll_write_batch`] flushes.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.shared.lock().tls).poll_shutdown(cx)
    }
}
