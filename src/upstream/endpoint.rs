//! One apiserver: its health, its load, and its pools of connections.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{ConnectionKind, SendError, Target, pool::ConnectionPool};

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
    /// It has finished starting and answers, but some check of its `/readyz` fails.
    Unready,
    /// It was up, or is new, and is being asked again.
    Checking,
    Down,
}

impl Health {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Up | Self::Unready)
    }
}

/// What the last check of an apiserver has shown.
#[derive(Clone, Debug)]
pub(super) struct Checkup {
    pub health: Health,
    pub problem: Option<String>,
    /// Whether the problem is that we do not accept its certificate.
    pub is_untrusted: bool,
}

impl Checkup {
    pub const UP: Self = Self { health: Health::Up, problem: None, is_untrusted: false };
    pub const PENDING: Self = Self { health: Health::Checking, problem: None, is_untrusted: false };

    pub fn unready(problem: String) -> Self {
        Self { health: Health::Unready, problem: Some(problem), is_untrusted: false }
    }

    pub fn down(error: &SendError) -> Self {
        let is_untrusted = matches!(error, SendError::Untrusted(_));
        Self { health: Health::Down, problem: Some(error.to_string()), is_untrusted }
    }
}

pub(super) struct Endpoint {
    pub target: Target,
    checkup: Mutex<Checkup>,
    /// Its reference count is the load.
    load: Arc<()>,
    pools: [ConnectionPool; 4],
    /// Asks its health checker to check it now.
    pub recheck: Notify,
    /// Cancelled when its address is no longer among the upstreams.
    pub removed: CancellationToken,
}

/// A request or a mirror that an endpoint is serving.
pub(super) struct Load {
    _count: Arc<()>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointReport {
    pub name: String,
    pub state: Health,
    pub in_flight: usize,
    /// HTTP/2 connections in the pools.
    pub connections: usize,
    /// Always 0. It is a released key of `/status`.
    pub kept_alive: usize,
    pub problem: Option<String>,
    #[serde(skip)]
    pub is_untrusted: bool,
}

impl Endpoint {
    pub fn new(target: Target) -> Self {
        Self {
            target,
            checkup: Mutex::new(Checkup::PENDING),
            load: Arc::default(),
            pools: Default::default(),
            recheck: Notify::new(),
            removed: CancellationToken::new(),
        }
    }

    pub fn health(&self) -> Health {
        self.checkup.lock().health
    }

    /// Returns the health that it had.
    pub fn set_health(&self, checkup: Checkup) -> Health {
        if !checkup.health.is_usable() {
            // Open streams go on, but the pooled connections may be as dead as the connection that just failed.
            self.pools.iter().for_each(ConnectionPool::clear);
        }
        let previous = std::mem::replace(&mut *self.checkup.lock(), checkup);
        previous.health
    }

    pub fn load(&self) -> Load {
        Load { _count: self.load.clone() }
    }

    pub fn in_flight(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }

    pub fn pool(&self, kind: ConnectionKind) -> &ConnectionPool {
        &self.pools[kind as usize]
    }

    pub fn shrink_pools(&self) {
        self.pools.iter().for_each(ConnectionPool::shrink);
    }

    pub fn report(&self) -> EndpointReport {
        let Checkup { health, problem, is_untrusted } = self.checkup.lock().clone();
        let connections = self.pools.iter().map(ConnectionPool::len).sum();
        EndpointReport {
            name: self.target.to_string(),
            state: health,
            in_flight: self.in_flight(),
            connections,
            kept_alive: 0,
            problem,
            is_untrusted,
        }
    }
}
