//! What the unit tests share: a scripted cluster, and the proxy in front of it, all in one process.
//!
//! Nothing here opens a socket, so a test can run under `start_paused`, where minutes take
//! microseconds and events come in exactly the order that it chooses. The scripted apiserver does
//! only what `tests/cluster` shows the real one to do. Use it for our own timing and ordering.

mod apiserver;
mod etcd;
mod proxy;
mod routes;
mod wakes;
mod wire;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

pub use self::{
    apiserver::{Apiserver, Asked, Fault},
    etcd::Etcd,
    proxy::{Proxy, Reply},
    wakes::Wakes,
    wire::BIG,
};
use crate::upstream::{Network, Route, SendError, Transport};

/// A custom resource. Its group has a `gadgets` too.
pub const WIDGETS: &str = "/apis/a.test/v1/widgets";
pub const STREAMING_LIST: &str = "/apis/a.test/v1/widgets?watch=true&allowWatchBookmarks=true\
                                  &sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
pub const NODES: &str = "/api/v1/nodes";

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone)]
pub struct Cluster {
    pub etcd: Arc<Etcd>,
    pub apiservers: Vec<Arc<Apiserver>>,
}

impl Cluster {
    pub fn with_apiservers(count: u8) -> Self {
        let etcd = Arc::<Etcd>::default();
        Self { apiservers: (1..=count).map(|n| Apiserver::new(n, etcd.clone())).collect(), etcd }
    }

    /// One apiserver, one widget `a`, and a proxy whose mirror of the widgets is filled.
    pub async fn with_mirror(flags: &str) -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
        Self::with_apiservers(1).into_mirrored(flags, "[]").await
    }

    /// The same for this cluster, with these rules in YAML.
    pub async fn into_mirrored(
        self,
        flags: &str,
        rules: &str,
    ) -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
        self.etcd.put("widgets", "a");
        let proxy = self.proxy_with_rules(flags, rules).await;
        let path = format!("{WIDGETS}?resourceVersion=0&labelSelector=host=a");
        assert_eq!(proxy.get(&path).await.hit(), ["a"]);
        sleep(seconds(1)).await;
        self.apiservers[0].forget_requests();
        (self.etcd, self.apiservers[0].clone(), proxy)
    }
}

impl Network for Cluster {
    fn connect<'a>(
        &'a self,
        route: &'a Route,
        offer_http2: bool,
    ) -> BoxFuture<'a, Result<Transport, SendError>> {
        let apiserver = self.apiservers.iter().find(|a| Some(a.address) == route.target.address);
        Box::pin(apiserver.unwrap().accept(route.kind, offer_http2))
    }
}

/// What `work` gave, and how long it took on the paused clock.
pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let started = Instant::now();
    (work.await, started.elapsed())
}

/// Waits until `check` holds, and returns how long that took, to 10 ms.
pub async fn until(what: &str, mut check: impl FnMut() -> bool) -> Duration {
    let started = Instant::now();
    while !check() {
        assert!(started.elapsed() < seconds(300), "gave up waiting until {what}");
        sleep(millis(10)).await;
    }
    started.elapsed()
}
