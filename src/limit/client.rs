//! Clients, and what each may ask for.
//!
//! The apiserver's fairness sees a whole DaemonSet as one flow, since its pods share an account.
//! Here each node is a client of its own, so one agent in a crash loop starves nobody.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use serde::Serialize;
use tokio::{
    sync::{self, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep},
};

use super::{Buffers, Rate, Reservation, Shed, Slot, Slots, Waits};
use crate::api::{identity::UserInfo, request::Class};

/// A client slightly over its rate waits this long, which is less than the shortest `Retry-After`.
const MAX_WAIT: Duration = Duration::from_millis(250);
const MAX_WAITING: usize = 8;
const MAX_REVIEWS: usize = 4;
const MAX_UNFILLED_MIRRORS: usize = 64;
const MAX_CROWDING_WATCHES: usize = 64;

/// A cached list costs one more plain request for each so many objects that it scans, and for each
/// so many bytes that it sends. Either takes about as much CPU as forwarding a request does.
const OBJECTS_PER_REQUEST: usize = 2000;
const BYTES_PER_REQUEST: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClientKey {
    pub user: String,
    pub scope: ClientScope,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ClientScope {
    Node(String),
    /// The start of the credential's hash.
    Credential(u64),
    Connection(u64),
}

impl ClientKey {
    pub fn of(user: &UserInfo, credential: u64) -> Self {
        let scope = user
            .node()
            .map_or(ClientScope::Credential(credential), |node| ClientScope::Node(node.into()));
        Self { user: user.username.clone(), scope }
    }

    pub fn unproven(connection: u64) -> Self {
        Self { user: String::new(), scope: ClientScope::Connection(connection) }
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scope {
            ClientScope::Node(node) => write!(f, "{} on {node}", self.user),
            ClientScope::Credential(hash) => {
                write!(f, "{} (credential {:08x})", self.user, hash >> 32)
            }
            ClientScope::Connection(id) => write!(f, "unauthenticated (connection {id})"),
        }
    }
}

/// What a request takes from its client's bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestCost {
    /// A read that a mirror may answer.
    Read,
    /// The rest, for such a read that turns out to be forwarded.
    Surcharge,
    /// A request that is known on arrival to be forwarded, which pays both at once.
    Forwarded,
}

impl RequestCost {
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

pub struct Client {
    pub key: Arc<ClientKey>,
    /// Unique in this process.
    pub id: u64,
    pub witness_waits: Waits,
    pub buffers: Buffers,
    /// Mirrors that it started and that have never filled. Each attempt at one costs a connection.
    pub unfilled_mirrors: Slots,
    /// Its watches whose selectors are among many that every change must be tested against.
    pub crowding_watches: Slots,
    /// The cost of work that could be counted only once it was done. The next request pays it.
    debt: AtomicU32,
    /// Its reads have been turning out to be forwarded, and it could not pay for that.
    prepays: AtomicBool,
    scanning: Arc<sync::Mutex<()>>,
    buckets: ArcSwap<Buckets>,
    waiting: Slots,
    reviews: Arc<Semaphore>,
    watches: Slots,
    connections: Slots,
    recent_cost: AtomicU64,
    requests: AtomicU64,
    forwarded: AtomicU64,
    shed: AtomicU64,
}

struct Buckets {
    limits: Limits,
    usual: Option<Rate>,
    /// For Leases and health checks, which must get through while the client is busy with others.
    urgent: Option<Rate>,
}

impl Buckets {
    fn new(limits: Limits) -> Arc<Self> {
        let bucket = || {
            Rate::new(
                limits.qps * f64::from(RequestCost::UNIT),
                limits.burst.saturating_mul(RequestCost::UNIT),
            )
        };
        Arc::new(Self { limits, usual: bucket(), urgent: bucket() })
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ClientReport {
    pub name: String,
    pub requests: u64,
    pub forwarded: u64,
    pub shed: u64,
    pub watches: usize,
}

impl Client {
    pub(super) fn new(key: Arc<ClientKey>, limits: Limits) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            key,
            id: IDS.fetch_add(1, Relaxed),
            witness_waits: Waits::default(),
            buffers: Buffers::default(),
            unfilled_mirrors: Slots::new(MAX_UNFILLED_MIRRORS),
            crowding_watches: Slots::new(MAX_CROWDING_WATCHES),
            debt: AtomicU32::new(0),
            prepays: AtomicBool::new(false),
            scanning: Arc::default(),
            buckets: Buckets::new(limits).into(),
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

    /// A client whose rate stays the same keeps its buckets as they are.
    pub(super) fn set_limits(&self, limits: Limits) {
        let old = self.buckets.load().limits;
        if old.qps != limits.qps || old.burst != limits.burst {
            self.buckets.store(Buckets::new(limits));
        }
        self.watches.set_limit(limits.watches);
        self.connections.set_limit(limits.connections);
    }

    /// What a read that a mirror may answer pays on arrival. If it paid in parts while far over its
    /// rate, a client would spend everything on first parts, and get nothing.
    pub fn cost_of_a_read(&self) -> RequestCost {
        if self.prepays.load(Relaxed) { RequestCost::Forwarded } else { RequestCost::Read }
    }

    pub async fn charge(&self, class: Class, cost: RequestCost) -> Result<(), Shed> {
        if cost != RequestCost::Surcharge {
            self.requests.fetch_add(1, Relaxed);
        }
        self.recent_cost.fetch_add(cost.amount(class).into(), Relaxed);
        let paid = match class {
            Class::Lease | Class::Health => {
                self.pay(&self.buckets.load_full().urgent, cost.amount(class)).await
            }
            _ => self.pay_with_debt(cost.amount(class)).await,
        };
        if paid.is_err() && cost == RequestCost::Surcharge {
            self.prepays.store(true, Relaxed);
        }
        paid
    }

    pub fn note_hit(&self) {
        self.prepays.store(false, Relaxed);
    }

    pub fn note_forwarded(&self) {
        self.forwarded.fetch_add(1, Relaxed);
    }

    /// Charges for a list from a mirror by what it took.
    pub fn note_work(&self, scanned: usize, bytes: usize) {
        let unit = RequestCost::UNIT as usize;
        let cost = scanned / (OBJECTS_PER_REQUEST / unit) + bytes / (BYTES_PER_REQUEST / unit);
        let cost = u32::try_from(cost).unwrap_or(u32::MAX);
        self.recent_cost.fetch_add(cost.into(), Relaxed);
        self.add_debt(cost);
    }

    /// A client makes one long scan at a time, and only once it has paid for the last.
    pub async fn scan_permit(&self) -> Result<OwnedMutexGuard<()>, Shed> {
        let permit = self.scanning.clone().lock_owned().await;
        if self.debt.load(Relaxed) > 0 {
            self.pay_with_debt(0).await?;
        }
        Ok(permit)
    }

    pub async fn reserve_response(&self, bytes: usize) -> Result<Reservation, Shed> {
        self.buffers.for_response(bytes).await.ok_or_else(|| self.refuse(Shed::ClientResponses))
    }

    fn add_debt(&self, cost: u32) {
        let _ = self.debt.fetch_update(Relaxed, Relaxed, |debt| Some(debt.saturating_add(cost)));
    }

    async fn pay_with_debt(&self, cost: u32) -> Result<(), Shed> {
        let debt = self.debt.swap(0, Relaxed);
        // The guard restores the debt unless it is paid, also if the caller hangs up while it waits.
        let mut owed = Owed { client: self, debt };
        self.pay(&self.buckets.load_full().usual, cost.saturating_add(debt)).await?;
        owed.debt = 0;
        Ok(())
    }

    async fn pay(&self, bucket: &Option<Rate>, cost: u32) -> Result<(), Shed> {
        let Some(bucket) = bucket else { return Ok(()) };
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

    pub(super) fn is_watching(&self) -> bool {
        self.watches.taken() > 0
    }

    pub(super) fn recent_cost(&self) -> u64 {
        self.recent_cost.load(Relaxed)
    }

    /// Halves its recent cost. Returns whether it is still worth remembering.
    pub(super) fn age(&self) -> bool {
        let cost = self.recent_cost();
        self.recent_cost.fetch_sub(cost.div_ceil(2), Relaxed);
        cost > 0 || self.watches.taken() + self.connections.taken() > 0
    }

    pub(super) fn report(&self) -> ClientReport {
        ClientReport {
            name: self.key.to_string(),
            requests: self.requests.load(Relaxed),
            forwarded: self.forwarded.load(Relaxed),
            shed: self.shed.load(Relaxed),
            watches: self.watches.taken(),
        }
    }
}

struct Owed<'a> {
    client: &'a Client,
    debt: u32,
}

impl Drop for Owed<'_> {
    fn drop(&mut self) {
        self.client.add_debt(self.debt);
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
