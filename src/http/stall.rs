//! Noticing a client that has stopped reading.
//!
//! A body whose reader is stuck is not polled, so no timer inside the body could tell. Instead each
//! chunk is counted from when it is handed to the connection until it has been written.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http_body::{Frame, SizeHint};
use tokio::time::sleep;

use super::{Body, BodyError};

#[derive(Default)]
pub struct StallDetector {
    /// Chunks that are not yet written, by the parity of the period in which they were handed over.
    waiting: [AtomicUsize; 2],
    period: AtomicUsize,
}

impl StallDetector {
    pub fn track(self: Arc<Self>, body: Body) -> Tracked {
        Tracked { body, detector: self }
    }

    /// Done when a chunk has waited for a whole `period`.
    pub async fn until_stalled(&self, period: Duration) {
        loop {
            sleep(period).await;
            let next = self.period.load(Relaxed) + 1;
            if self.waiting[next % 2].load(Relaxed) > 0 {
                return;
            }
            self.period.store(next, Relaxed);
        }
    }
}

/// A response body whose chunks tell their connection that they are waiting for its reader.
pub struct Tracked {
    body: Body,
    detector: Arc<StallDetector>,
}

impl http_body::Body for Tracked {
    type Data = Chunk;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, BodyError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        frame.map_ok(|frame| frame.map_data(|bytes| Chunk::new(bytes, &self.detector)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// It is dropped once it is written, which may be long after its body has ended.
pub struct Chunk {
    bytes: Bytes,
    waiting_in: (Arc<StallDetector>, usize),
}

impl Chunk {
    fn new(bytes: Bytes, detector: &Arc<StallDetector>) -> Self {
        let parity = detector.period.load(Relaxed) % 2;
        detector.waiting[parity].fetch_add(1, Relaxed);
        Self { bytes, waiting_in: (detector.clone(), parity) }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let (detector, parity) = &self.waiting_in;
        detector.waiting[*parity].fetch_sub(1, Relaxed);
    }
}
