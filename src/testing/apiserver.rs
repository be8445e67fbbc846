//! A scripted apiserver's connections, and the faults that a test can give it.

use std::{collections::HashMap, future::pending, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Etcd, routes};
use crate::{
    api::Revision,
    upstream::{ConnectionKind, SendError, Transport},
};

/// What a request is for. All but `Forwarded` are the proxy's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Asked {
    Readyz,
    TokenReview,
    AccessReview,
    Discovery,
    Probe,
    /// The small request whose delay shows an overload.
    Delay,
    /// How far its watch cache has got.
    WatchCache,
    /// The whole collection: a fill, or an earlier state.
    List,
    /// The metadata of the whole collection.
    Verification,
    /// One object, from etcd.
    Get,
    /// A mirror's watch.
    Watch,
    Witness,
    Forwarded,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Status(u16),
    /// A 500 from `/readyz`, in which this check fails.
    FailingCheck(&'static str),
    /// The answer is made at once, and arrives this much later.
    Slow(Duration),
    Silent,
}

pub struct Apiserver {
    pub address: SocketAddr,
    pub(super) etcd: Arc<Etcd>,
    /// Bookmarks are sent on whole seconds from here.
    pub(super) started: Instant,
    pub(super) state: Mutex<State>,
    /// While true, the watches of mirrors deliver nothing. Witnesses go on.
    pub(super) events_held: watch::Sender<bool>,
    /// Each that is open holds a reference.
    pub(super) forwarded_watches: Arc<()>,
}

#[derive(Default)]
pub(super) struct State {
    stopped: bool,
    accepted: usize,
    /// As 1.30: no streaming lists, and a probe does not move the watch cache.
    pub old: bool,
    /// Though it is old, it serves streaming lists, and those move its watch cache.
    pub has_watch_list: bool,
    /// It ends each mirror's watch this long before its timeout.
    pub watches_end_early_by: Duration,
    /// It writes this into each object, as each version has its own ways.
    pub build: u32,
    /// The writes that its cache never saw.
    pub missed: Vec<Revision>,
    /// A watch from before this gets 410.
    pub history_from: Revision,
    /// By resource, how far probes have moved the watch cache.
    pub progress: HashMap<String, Revision>,
    pub denied_users: Vec<String>,
    /// Priority and Fairness rejects their forwarded requests.
    pub throttled_users: Vec<String>,
    /// Resources whose watch cache never starts, and whose lists fail.
    pub broken: Vec<String>,
    pub faults: HashMap<Asked, Fault>,
    pub received: Vec<Asked>,
    /// Each is replaced when it is cancelled, so that it affects only what is open then.
    pub end_watches: CancellationToken,
    close_connections: CancellationToken,
    freeze_connections: CancellationToken,
    send_goaway: CancellationToken,
}

impl Apiserver {
    pub(super) fn new(number: u8, etcd: Arc<Etcd>) -> Arc<Self> {
        Arc::new(Self {
            address: ([127, 0, 0, number], 6443).into(),
            etcd,
            started: Instant::now(),
            state: Mutex::default(),
            events_held: watch::Sender::new(false),
            forwarded_watches: Arc::default(),
        })
    }

    /// From now on, every such request meets this fault.
    pub fn fail(&self, asked: Asked, fault: Fault) {
        self.state.lock().faults.insert(asked, fault);
    }

    pub fn mend(&self, asked: Asked) {
        self.state.lock().faults.remove(&asked);
    }

    pub fn count(&self, asked: Asked) -> usize {
        self.state.lock().received.iter().filter(|received| **received == asked).count()
    }

    pub fn counts<const N: usize>(&self, asked: [Asked; N]) -> [usize; N] {
        asked.map(|asked| self.count(asked))
    }

    pub fn open_forwarded_watches(&self) -> usize {
        Arc::strong_count(&self.forwarded_watches) - 1
    }

    pub fn connections_ever(&self) -> usize {
        self.state.lock().accepted
    }

    pub fn forget_requests(&self) {
        self.state.lock().received.clear();
    }

    pub fn behave_as_1_30(&self) {
        self.state.lock().old = true;
    }

    pub fn turn_on_watch_list(&self) {
        self.state.lock().has_watch_list = true;
    }

    pub fn end_watches_early_by(&self, time: Duration) {
        self.state.lock().watches_end_early_by = time;
    }

    /// The connections that are open now finish their responses, and take no more requests.
    pub fn send_goaway(&self) {
        std::mem::take(&mut self.state.lock().send_goaway).cancel();
    }

    /// It comes back as a later version, which has streaming lists.
    pub fn start_upgraded(&self) {
        self.start();
        let mut state = self.state.lock();
        state.old = false;
        state.build += 1;
    }

    pub fn miss_the_next_write(&self) {
        self.state.lock().missed.push(self.etcd.revision() + 1);
    }

    /// Its token stays valid, but it may read nothing.
    pub fn deny(&self, user: &str) {
        self.state.lock().denied_users.push(user.into());
    }

    pub fn throttle(&self, user: &str) {
        self.state.lock().throttled_users.push(user.into());
    }

    /// As if its conversion webhook were gone.
    pub fn break_resource(&self, plural: &str) {
        self.state.lock().broken.push(plural.into());
    }

    pub fn hold_events(&self, held: bool) {
        self.events_held.send_replace(held);
    }

    pub fn end_watches(&self) {
        std::mem::take(&mut self.state.lock().end_watches).cancel();
    }

    pub fn close_connections(&self) {
        std::mem::take(&mut self.state.lock().close_connections).cancel();
    }

    /// The connections that are open now stay open, and carry nothing more.
    pub fn freeze_connections(&self) {
        std::mem::take(&mut self.state.lock().freeze_connections).cancel();
    }

    pub fn kill(&self) {
        self.state.lock().stopped = true;
        self.close_connections();
    }

    /// It has no history from before now.
    pub fn start(&self) {
        let mut state = self.state.lock();
        state.stopped = false;
        state.history_from = self.etcd.revision();
        state.progress.clear();
        state.missed.clear();
    }

    pub(super) async fn accept(
        self: &Arc<Self>,
        kind: ConnectionKind,
        is_http2: bool,
    ) -> Result<Transport, SendError> {
        let mut state = self.state.lock();
        state.accepted += 1;
        if state.stopped {
            return Err(SendError::NotSent("connection refused".into()));
        }
        let close = state.close_connections.clone();
        let freeze = state.freeze_connections.clone();
        let goaway = state.send_goaway.clone();
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        let apiserver = self.clone();
        let service = service_fn(move |request| {
            routes::answer(apiserver.clone(), kind, request).never_error()
        });
        let mut connection = if is_http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(100);
            let mut connection = Box::pin(builder.serve_connection(TokioIo::new(theirs), service));
            async move {
                tokio::select! {
                    ended = &mut connection => return ended,
                    () = goaway.cancelled() => connection.as_mut().graceful_shutdown(),
                }
                connection.await
            }
            .boxed()
        } else {
            http1::Builder::new().serve_connection(TokioIo::new(theirs), service).boxed()
        };
        tokio::spawn(close.run_until_cancelled_owned(async move {
            tokio::select! {
                biased;
                () = freeze.cancelled() => pending().await,
                _ = &mut connection => {}
            }
        }));
        Ok(Transport { io: Box::new(ours), is_http2 })
    }
}
