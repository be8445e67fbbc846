//! Clients, and what each may ask for.
//!
//! The apiserver's fairness sees a whole DaemonSet as one flow, since its pods share an account.
//! Here each node is a client of its own, so one agent in a crash loop starves nobody.

use std::{
    collections::HashMap,
    fmt,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep},
};

use super::{Rate, Shed, Slot, Slots, Waits};
use crate::api::{identity::UserInfo, request::Class};

/// Room for several agents on each of 50,000 nodes.
const MAX_CLIENTS: NonZeroUsize = NonZeroUsize::new(250_000).unwrap();
/// Anyone can make these, so they have a table of their own.
const MAX_UNPROVEN_CLIENTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// A client slightly over its rate waits this long, which is less than the shortest `Retry-After`.
const MAX_WAIT: Duration = Duration::from_millis(250);
const MAX_WAITING: usize = 8;
const MAX_REVIEWS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClientKey {
    pub user: String,
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Node(String),
    /// The start of the credential's hash.
    Credential(u64),
    Connection(u64),
}

impl ClientKey {
    pub fn of(user: &UserInfo, credential: u64) -> Self {
        let scope =
            user.node().map_or(Scope::Credential(credential), |node| Scope::Node(node.into()));
        Self { user: user.username.clone(), scope }
    }

    pub fn unproven(connection: u64) -> Self {
        Self { user: String::new(), scope: Scope::Connection(connection) }
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scope {
            Scope::Node(node) => write!(f, "{} on {node}", self.user),
            Scope::Credential(hash) => write!(f, "{} (credential {:08x})", self.user, hash >> 32),
            Scope::Connection(id) => write!(f, "unauthenticated (connection {id})"),
        }
    }
}

/// What a request takes from its client's bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// A read that a mirror may answer.
    Read,
    /// The rest, for such a read that turns out to be forwarded.
    Surcharge,
    /// Both at once, for a request that no mirror can answer. Were it paid in parts, a client
    /// far over its rate would spend all on first parts, and get nothing.
    Forwarded,
}

impl Cost {
    /// One plain forwarded request.
    const UNIT: u32 = 10;

    fn amount(self, class: Class) -> u32 {
        let read = Self::UNIT / 5;
        let forwarded =
            Self::UNIT * if matches!(class, Class::List | Class::Watch) { 5 } else { 1 };
        match self {
            Self::Read => read,
            Self::Surcharge => forwarded - read,
            Self::Forwarded => forwarded,
        }
    }
}

/// For each limit, 0 is none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub qps: f64,
    pub burst: u32,
    pub watches: usize,
    pub connections: usize,
}

/// One user's exceptions to the default [`Limits`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    pub qps: Option<f64>,
    pub burst: Option<u32>,
    pub watches: Option<usize>,
    pub connections: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub defaults: Limits,
    pub users: HashMap<String, Quota>,
}

impl Settings {
    fn limits(&self, user: &str) -> Limits {
        let quota = self.users.get(user).copied().unwrap_or_default();
        Limits {
            qps: quota.qps.unwrap_or(self.defaults.qps),
            burst: quota.burst.unwrap_or(self.defaults.burst),
            watches: quota.watches.unwrap_or(self.defaults.watches),
            connections: quota.connections.unwrap_or(self.defaults.connections),
        }
    }
}

pub struct Clients {
    settings: Settings,
    proven: Mutex<LruCache<Arc<ClientKey>, Arc<Client>>>,
    unproven: Mutex<LruCache<Arc<ClientKey>, Arc<Client>>>,
}

impl Clients {
    pub fn new(settings: Settings) -> Self {
        let table = |size| Mutex::new(LruCache::sparse(size));
        Self { settings, proven: table(MAX_CLIENTS), unproven: table(MAX_UNPROVEN_CLIENTS) }
    }

    pub fn get(&self, key: &Arc<ClientKey>) -> Arc<Client> {
        let table =
            if matches!(key.scope, Scope::Connection(_)) { &self.unproven } else { &self.proven };
        let new = || Arc::new(Client::new(key.clone(), self.settings.limits(&key.user)));
        table.lock().get_or_insert(key.clone(), new).clone()
    }

    /// The clients that have cost the most lately.
    pub fn heaviest(&self, count: usize) -> Vec<Report> {
        let mut clients = Vec::new();
        for table in [&self.proven, &self.unproven] {
            clients.extend(
                table
                    .lock()
                    .iter()
                    .map(|(_, client)| (client.recent_cost.load(Relaxed), client.clone())),
            );
        }
        clients.sort_unstable_by_key(|(cost, _)| std::cmp::Reverse(*cost));
        clients.iter().take(count).map(|(_, client)| client.report()).collect()
    }

    /// Halves each client's recent cost, and forgets those with none left and nothing open.
    pub fn sweep(&self) {
        for table in [&self.proven, &self.unproven] {
            table.lock().retain(|_, client| {
                let cost = client.recent_cost.load(Relaxed);
                client.recent_cost.fetch_sub(cost.div_ceil(2), Relaxed);
                cost > 0 || client.watches.taken() + client.connections.taken() > 0
            });
        }
    }
}

pub struct Client {
    pub key: Arc<ClientKey>,
    pub witness_waits: Waits,
    bucket: Option<Rate>,
    /// For Leases and health checks, which must get through while the client is busy with others.
    urgent_bucket: Option<Rate>,
    waiting: Slots,
    reviews: Arc<Semaphore>,
    watches: Slots,
    connections: Slots,
    recent_cost: AtomicU64,
    requests: AtomicU64,
    forwarded: AtomicU64,
    shed: AtomicU64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub name: String,
    pub requests: u64,
    pub forwarded: u64,
    pub shed: u64,
    pub watches: usize,
}

impl Client {
    fn new(key: Arc<ClientKey>, limits: Limits) -> Self {
        let bucket = || {
            Rate::new(limits.qps * f64::from(Cost::UNIT), limits.burst.saturating_mul(Cost::UNIT))
        };
        Self {
            key,
            witness_waits: Waits::default(),
            bucket: bucket(),
            urgent_bucket: bucket(),
            waiting: Slots::new(MAX_WAITING),
            reviews: Arc::new(Semaphore::new(MAX_REVIEWS)),
            watches: Slots::new(limits.watches),
            connections: Slots::new(limits.connections),
            recent_cost: AtomicU64::new(0),
            requests: AtomicU64::new(0),
            forwarded: AtomicU64::new(0),
            shed: AtomicU64::new(0),
        }
    }

    pub async fn charge(&self, class: Class, cost: Cost) -> Result<(), Shed> {
        self.requests.fetch_add((cost != Cost::Surcharge).into(), Relaxed);
        let (forwards, cost) = (cost != Cost::Read, cost.amount(class));
        self.recent_cost.fetch_add(cost.into(), Relaxed);
        self.pay(class, cost).await?;
        self.forwarded.fetch_add(forwards.into(), Relaxed);
        Ok(())
    }

    async fn pay(&self, class: Class, cost: u32) -> Result<(), Shed> {
        let urgent = matches!(class, Class::Lease | Class::Health);
        let Some(bucket) = (if urgent { &self.urgent_bucket } else { &self.bucket }) else {
            return Ok(());
        };
        let Err(mut wait) = bucket.take(cost) else { return Ok(()) };
        let deadline = Instant::now() + MAX_WAIT;
        if let Some(_waiting) = self.waiting.take() {
            while Instant::now() + wait <= deadline {
                sleep(wait).await;
                let Err(again) = bucket.take(cost) else { return Ok(()) };
                wait = again;
            }
        }
        Err(self.refuse(Shed::ClientRate))
    }

    /// A client has only a few reviews under way, so that it cannot fill the queue that all share.
    pub async fn review_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.reviews.clone().acquire_owned().await.ok()
    }

    pub fn open_watch(&self) -> Result<Slot, Shed> {
        self.watches.take().ok_or_else(|| self.refuse(Shed::ClientWatches))
    }

    pub fn open_connection(&self) -> Result<Slot, Shed> {
        self.connections.take().ok_or_else(|| self.refuse(Shed::ClientConnections))
    }

    fn refuse(&self, why: Shed) -> Shed {
        self.shed.fetch_add(1, Relaxed);
        why
    }

    fn report(&self) -> Report {
        Report {
            name: self.key.to_string(),
            requests: self.requests.load(Relaxed),
            forwarded: self.forwarded.load(Relaxed),
            shed: self.shed.load(Relaxed),
            watches: self.watches.taken(),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use crate::testing::{Cluster, millis, timed};

    #[tokio::test(start_paused = true)]
    async fn a_client_slightly_over_its_rate_waits_rather_than_fails() {
        let proxy = Cluster::with_apiservers(1).proxy("--client-qps 20 --client-burst 1").await;
        for wait in [0, 50, 50, 50] {
            let (reply, took) = timed(proxy.get("/version")).await;
            assert_eq!((reply.status, took), (200, millis(wait)));
        }
        // Five fit in the 250 ms that a request may wait.
        let replies = join_all((0..20).map(|_| proxy.get("/version"))).await;
        let count = |outcome| replies.iter().filter(|reply| reply.outcome() == outcome).count();
        assert_eq!([count((200, "verb")), count((429, "client-rate"))], [5, 15]);
    }
}
