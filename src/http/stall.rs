//! Noticing a client that has stopped reading, or asking.
//!
//! A body whose reader is stuck is not polled, so no timer inside the body could tell. Instead each
//! chunk is counted from when it is handed to the connection until it has been written.

use std::{
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::{
    FutureExt,
    future::{AbortHandle, abortable},
};
use http::Response;
use http_body::{Frame, SizeHint};
use hyper::rt::Executor;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{Body, BodyError, body::Guards, connection_tasks};

tokio::task_local! {
    /// Resets the HTTP/2 stream whose future is being polled.
    static STREAM: AbortHandle;
}

/// Spawns hyper's streams so that each can be reset. hyper itself has no way to do that.
#[derive(Clone)]
pub struct StreamExecutor {
    pub(super) tasks: connection_tasks::Executor,
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let (stream, reset) = abortable(stream);
        self.tasks.execute(STREAM.scope(reset, stream.map(drop)));
    }
}

/// The requests of one connection.
#[derive(Default)]
pub struct StallDetector {
    requests: Mutex<Vec<Weak<Progress>>>,
    last_end: Arc<Mutex<Option<Instant>>>,
}

/// The progress of one request. It lasts until the body has ended and its last chunk is written.
struct Progress {
    /// Chunks that are not yet written, by the parity of the period in which they were handed over.
    waiting: [AtomicUsize; 2],
    period: AtomicUsize,
    reset: Option<AbortHandle>,
    guards: Mutex<Guards>,
    last_end: Arc<Mutex<Option<Instant>>>,
}

impl Drop for Progress {
    fn drop(&mut self) {
        *self.last_end.lock() = Some(Instant::now());
    }
}

impl StallDetector {
    /// Follows a request from now until its response is written. Await it in the future that hyper polls.
    pub async fn track(&self, response: impl Future<Output = Response<Body>>) -> Response<Tracked> {
        let reset = STREAM.try_with(AbortHandle::clone).ok();
        let progress = Arc::new(Progress {
            waiting: Default::default(),
            period: AtomicUsize::new(0),
            reset,
            guards: Mutex::default(),
            last_end: self.last_end.clone(),
        });
        self.add(&progress);
        response.await.map(|mut body| {
            *progress.guards.lock() = body.take_guards();
            Tracked { body, progress }
        })
    }

    /// Starts a new period, and resets each stream that has had a chunk waiting for all of the last.
    pub fn end_period(&self) -> Option<Stall> {
        let open = Vec::from_iter(self.requests.lock().iter().filter_map(Weak::upgrade));
        let mut stalled = 0;
        let mut outlasted_reset = false;
        for request in &open {
            let next = request.period.load(Relaxed) + 1;
            if request.waiting[next % 2].load(Relaxed) > 0 {
                if let Some(reset) = &request.reset {
                    outlasted_reset |= reset.is_aborted();
                    reset.abort();
                }
                stalled += 1;
            } else {
                request.period.store(next, Relaxed);
            }
        }
        if stalled > 0 && stalled == open.len() {
            return Some(Stall::Total);
        }
        outlasted_reset.then_some(Stall::Lasting)
    }

    /// Done once the connection has had no request open for this long.
    pub async fn until_idle_for(&self, time: Duration) {
        let mut due = Instant::now() + time;
        loop {
            sleep_until(due).await;
            let now = Instant::now();
            let is_in_use = self.requests.lock().iter().any(|request| request.strong_count() > 0);
            let idle_since = if is_in_use { Some(now) } else { *self.last_end.lock() };
            match idle_since {
                Some(since) if now < since + time => due = since + time,
                _ => return,
            }
        }
    }

    fn add(&self, progress: &Arc<Progress>) {
        let mut requests = self.requests.lock();
        if requests.len() == requests.capacity() {
            requests.retain(|request| request.strong_count() > 0);
        }
        requests.push(Arc::downgrade(progress));
    }
}

/// A stall that resetting its stream does not end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// hyper is done with the stream, whose last chunk still waits. Only closing frees that.
    Lasting,
    /// No request on the connection is getting anywhere.
    Total,
}

/// A response body whose chunks record that they are waiting for its reader.
pub struct Tracked {
    body: Body,
    progress: Arc<Progress>,
}

impl http_body::Body for Tracked {
    type Data = Chunk;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, BodyError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        frame.map_ok(|frame| frame.map_data(|bytes| Chunk::new(bytes, &self.progress)))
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
    progress: Arc<Progress>,
    /// The parity of the period in which it was handed over.
    parity: usize,
}

impl Chunk {
    fn new(bytes: Bytes, progress: &Arc<Progress>) -> Self {
        let parity = progress.period.load(Relaxed) % 2;
        progress.waiting[parity].fetch_add(1, Relaxed);
        Self { bytes, progress: progress.clone(), parity }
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
        self.progress.waiting[self.parity].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use http_body_util::BodyExt;

    use super::*;
    use crate::testing::{seconds, timed};

    /// The only chunk of a response, once hyper has taken it and dropped the body.
    async fn last_chunk(detector: &StallDetector, guard: Arc<()>) -> Frame<Chunk> {
        let response = ready(Response::new(Body::full("x").holding(guard)));
        let tracked = STREAM.scope(AbortHandle::new_pair().0, detector.track(response)).await;
        tracked.into_body().frame().await.unwrap().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_idle_from_the_end_of_its_last_request() {
        for open_for in [0, 30, 500] {
            let detector = StallDetector::default();
            let chunk = last_chunk(&detector, Arc::new(())).await;
            let finish = async {
                tokio::time::sleep(seconds(open_for)).await;
                drop(chunk);
            };
            let ((_, took), ()) = tokio::join!(timed(detector.until_idle_for(seconds(90))), finish);
            assert_eq!(took, seconds(open_for + 90));
        }
    }

    #[tokio::test]
    async fn a_stalled_last_chunk_keeps_its_guards_and_outlasts_a_reset() {
        let detector = StallDetector::default();
        let guard = Arc::new(());
        let chunk = last_chunk(&detector, guard.clone()).await;
        // A request that awaits its headers keeps the stall from being total.
        let mut neighbour = Box::pin(detector.track(pending()));
        assert!((&mut neighbour).now_or_never().is_none());
        assert_eq!([(); 3].map(|()| detector.end_period()), [None, None, Some(Stall::Lasting)]);
        drop(neighbour);
        assert_eq!((detector.end_period(), Arc::strong_count(&guard)), (Some(Stall::Total), 2));
        drop(chunk);
        assert_eq!((detector.end_period(), Arc::strong_count(&guard)), (None, 1));
    }
}
