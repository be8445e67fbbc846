//! The side that agents talk to.

mod audit;
mod census;
mod connection;
mod cork;
mod forward;
mod http2;
mod lifecycle;
mod listener;
mod observe;
mod peer;
mod prefetch;
mod refusal;
mod stack;
mod step;
mod tls;

use std::{sync::Arc, time::Duration};

use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

pub use self::{
    audit::AuditLog,
    lifecycle::Lifecycle,
    listener::bind,
    observe::Traffic,
    tls::{Certificate, Tls},
};
use crate::{
    auth::Auth,
    limit::{Clients, Gate, Slots},
    reads::Reads,
    upstream::Upstream,
};

#[derive(Clone, Debug)]
pub struct Settings {
    pub max_connections: usize,
    pub handshake_timeout: Duration,
    pub stall_timeout: Duration,
    pub max_connection_age: Duration,
    pub drain_timeout: Duration,
    pub max_staleness: Duration,
    pub max_upstream_requests: usize,
    pub max_upstream_watches: usize,
    pub observe: bool,
}

/// Everything that a request may need.
pub struct Server {
    pub settings: Settings,
    pub upstream: Arc<Upstream>,
    pub auth: Auth,
    pub clients: Clients,
    pub reads: Reads,
    pub gate: Gate,
    /// Forwarded watches, logs and upgrades.
    pub upstream_streams: Slots,
    /// Health checks of unauthenticated callers that are upstream. Each takes a connection.
    urgent_strangers: Slots,
    pub traffic: Traffic,
    /// Only when observing.
    pub census: Option<census::Census>,
    audit: Option<AuditLog>,
    pub lifecycle: watch::Sender<Lifecycle>,
    pub connections: listener::Connections,
    /// Connections, and the tunnels that outlive them.
    tasks: TaskTracker,
}

impl Server {
    pub fn new(
        settings: Settings,
        upstream: Arc<Upstream>,
        auth: Auth,
        clients: Clients,
        reads: Reads,
        audit: Option<AuditLog>,
        registry: &mut Registry,
    ) -> Arc<Self> {
        Arc::new(Self {
            gate: Gate::new(settings.max_upstream_requests),
            upstream_streams: Slots::new(settings.max_upstream_watches),
            urgent_strangers: Slots::new(16),
            traffic: Traffic::new(registry),
            lifecycle: watch::Sender::new(Lifecycle::Serving),
            connections: listener::Connections::new(settings.max_connections, registry),
            tasks: TaskTracker::new(),
            census: settings.observe.then(Default::default),
            audit,
            settings,
            upstream,
            auth,
            clients,
            reads,
        })
    }
}
