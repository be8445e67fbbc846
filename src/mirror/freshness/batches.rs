//! Callers who wait to share a re-read. They join the next batch, never one that is under way.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::cache::Store;

#[derive(Clone, Debug)]
pub enum BatchResult {
    Reread(Store),
    /// A probe showed that the mirror's own state is fresh enough.
    Reached,
    /// Forwarding each of the batch's lists costs less than a re-read.
    Forward,
    Failed,
}

/// If it is dropped unfinished, its callers join the next one.
#[derive(Default)]
pub struct Batch {
    /// What forwarding all its lists would cost.
    pub forwarding: Duration,
    result: watch::Sender<Option<BatchResult>>,
}

impl Batch {
    pub fn finish(self, result: BatchResult) {
        self.result.send_replace(Some(result));
    }
}

#[derive(Default)]
pub struct Batches {
    state: Mutex<State>,
    joined: Notify,
}

#[derive(Default)]
struct State {
    next: Option<Batch>,
    closed: bool,
}

impl Batches {
    /// `forwarding` is what forwarding the caller would cost, or `None` if that is not allowed.
    pub async fn join(&self, forwarding: Option<Duration>) -> BatchResult {
        loop {
            let mut result = {
                let mut state = self.state.lock();
                if state.closed {
                    return BatchResult::Failed;
                }
                let batch = state.next.get_or_insert_default();
                batch.forwarding =
                    batch.forwarding.saturating_add(forwarding.unwrap_or(Duration::MAX));
                batch.result.subscribe()
            };
            self.joined.notify_one();
            let finished = result.wait_for(Option::is_some).await;
            if let Some(result) = finished.ok().and_then(|result| result.clone()) {
                return result;
            }
        }
    }

    /// Waits until the next batch has a caller, and takes it.
    pub async fn take(&self) -> Batch {
        loop {
            let next = self.state.lock().next.take();
            match next.filter(|batch| !batch.result.is_closed()) {
                Some(batch) => return batch,
                None => self.joined.notified().await,
            }
        }
    }

    pub fn close(&self) {
        *self.state.lock() = State { next: None, closed: true };
    }
}
