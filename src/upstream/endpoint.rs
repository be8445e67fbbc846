//! One apiserver: its health, its load, and its pools of connections.
//!
//! hyper-util's pool never opens a second connection at the stream limit, where a request would
//! wait behind watches that last for an hour. So we count streams ourselves.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Connection, Credentials, Lane, SendError, Target, Upstream, keep_alive::KeptAlive};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::IntoStaticStr,
    strum::EnumIter,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Health {
    Up,
    /// It was up, or is new, and is being asked again.
    Checking,
    Down,
}

pub(super) struct Endpoint {
    pub target: Target,
    state: Mutex<(Health, Option<String>)>,
    /// Its reference count is the load.
    load: Arc<()>,
    pools: [Pool; 3],
    pub kept_alive: KeptAlive,
    pub recheck: Notify,
    pub retired: CancellationToken,
}

#[derive(Default)]
struct Pool {
    /// The reference count of each, less the pool's own, is its number of streams.
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Requests that all find the pool full share one new connection.
    dialing: tokio::sync::Mutex<()>,
}

/// A request or a mirror that an endpoint is serving.
pub(super) struct Load {
    _count: Arc<()>,
}

/// The right to one stream on a connection.
pub(super) struct StreamSlot(Arc<Connection>);

impl StreamSlot {
    pub fn connection(&self) -> &Connection {
        &self.0
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub name: String,
    pub state: Health,
    pub in_flight: usize,
    /// HTTP/2 connections in the pools.
    pub connections: usize,
    /// Idle HTTP/1.1 connections.
    pub kept_alive: usize,
    pub problem: Option<String>,
}

impl Endpoint {
    pub fn new(target: Target) -> Self {
        Self {
            target,
            state: Mutex::new((Health::Checking, None)),
            load: Arc::default(),
            pools: Default::default(),
            kept_alive: KeptAlive::default(),
            recheck: Notify::new(),
            retired: CancellationToken::new(),
        }
    }

    pub fn health(&self) -> Health {
        self.state.lock().0
    }

    /// Returns the health that it had.
    pub fn set_health(&self, health: Health, problem: Option<String>) -> Health {
        if health != Health::Up {
            // Their streams go on, but they may be as dead as the connection that just failed.
            self.pools.iter().for_each(|pool| pool.connections.lock().clear());
            self.kept_alive.clear();
        }
        std::mem::replace(&mut *self.state.lock(), (health, problem)).0
    }

    pub fn load(&self) -> Load {
        Load { _count: self.load.clone() }
    }

    pub fn in_flight(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }

    /// Closes idle HTTP/2 connections, but for the first of each pool, and old HTTP/1.1 ones.
    pub fn shrink_pools(&self) {
        self.kept_alive.close_old();
        for pool in &self.pools {
            let mut first = true;
            pool.connections
                .lock()
                .retain(|c| std::mem::take(&mut first) || Arc::strong_count(c) > 1);
        }
    }

    pub fn report(&self) -> Report {
        let (state, problem) = self.state.lock().clone();
        let connections = self.pools.iter().map(|pool| pool.connections.lock().len()).sum();
        Report {
            name: self.target.to_string(),
            state,
            in_flight: self.in_flight(),
            connections,
            kept_alive: self.kept_alive.len(),
            problem,
        }
    }
}

impl Pool {
    fn free_slot(&self, credentials: &Arc<Credentials>) -> Option<StreamSlot> {
        let mut connections = self.connections.lock();
        connections.retain(|connection| connection.is_current(credentials));
        connections
            .iter()
            .find(|c| Arc::strong_count(c) <= c.max_streams())
            .cloned()
            .map(StreamSlot)
    }
}

impl Upstream {
    pub(super) async fn stream_slot(
        &self,
        endpoint: &Endpoint,
        lane: Lane,
    ) -> Result<StreamSlot, SendError> {
        let pool = &endpoint.pools[lane as usize];
        if let Some(slot) = pool.free_slot(&self.credentials.load()) {
            return Ok(slot);
        }
        // Boxed, so that every request's future need not have room for a handshake.
        Box::pin(async {
            let _dialing = pool.dialing.lock().await;
            if let Some(slot) = pool.free_slot(&self.credentials.load()) {
                return Ok(slot);
            }
            if endpoint.health() != Health::Up {
                return Err(SendError::NotSent("the apiserver went away".into()));
            }
            let connection = Arc::new(match lane {
                Lane::Own => self.open_ready(endpoint).await?,
                lane => self.open(endpoint, lane).await?,
            });
            pool.connections.lock().push(connection.clone());
            Ok(StreamSlot(connection))
        })
        .await
    }

    pub(super) async fn open(
        &self,
        endpoint: &Endpoint,
        lane: Lane,
    ) -> Result<Connection, SendError> {
        Connection::open(&endpoint.target, self.credentials.load_full(), lane, self.ping_interval())
            .await
    }
}
