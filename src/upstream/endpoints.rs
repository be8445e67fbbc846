//! The set of apiservers: which are healthy, and which one gets a request.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::{Request, Response};
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use super::{
    Connection, ConnectionKind, Health, SendError,
    connection::send_http1_on,
    connector::Connector,
    endpoint::{Endpoint, Load, Report},
};
use crate::http::Body;

/// How long a request waits for the outcome of a health check when no endpoint is up.
const MAX_CHECK_WAIT: Duration = Duration::from_secs(2);

pub struct Endpoints {
    connector: Connector,
    all: ArcSwap<Vec<Arc<Endpoint>>>,
    /// That of the healthiest endpoint.
    health: watch::Sender<Health>,
}

impl Endpoints {
    pub(super) fn new(connector: Connector) -> Self {
        Self { connector, all: ArcSwap::default(), health: watch::Sender::new(Health::Checking) }
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    pub fn is_down(&self) -> bool {
        self.health() == Health::Down
    }

    pub async fn until(&self, health: Health) {
        drop(self.health.subscribe().wait_for(|now| *now == health).await);
    }

    /// Waits briefly for the endpoints that are being checked to turn out up or down.
    pub async fn until_checked(&self) {
        let mut health = self.health.subscribe();
        drop(timeout(MAX_CHECK_WAIT, health.wait_for(|health| *health != Health::Checking)).await);
    }

    pub fn reports(&self) -> Vec<Report> {
        self.all.load().iter().map(|endpoint| endpoint.report()).collect()
    }

    /// Sends on a pooled connection. Only a request that never left is tried elsewhere.
    pub(super) async fn send(
        &self,
        kind: ConnectionKind,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        let mut attempts_left = self.all.load().len() + 1;
        loop {
            let endpoint = self.choose().await?;
            let open = || async {
                if endpoint.health() != Health::Up {
                    return Err(SendError::NotSent("the apiserver went away".into()));
                }
                self.connector.open(&endpoint.target, kind).await
            };
            let slot = endpoint.pool(kind).slot(|| self.connector.credentials(), open).await;
            let error = match slot {
                Ok(slot) => match slot.connection().try_send(request).await {
                    Ok(response) => {
                        return Ok(response.map(|body| body.holding((slot, endpoint.load()))));
                    }
                    Err((error, Some(unsent))) => {
                        request = *unsent;
                        error
                    }
                    Err((error, None)) => return Err(error),
                },
                Err(error) => {
                    self.recheck(&endpoint);
                    error
                }
            };
            attempts_left = attempts_left.checked_sub(1).ok_or(error)?;
        }
    }

    /// Sends on a new HTTP/1.1 connection, which no other request will use.
    pub(super) async fn send_unshared(
        &self,
        kind: ConnectionKind,
        request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        let mut attempts_left = self.all.load().len();
        loop {
            let endpoint = self.choose().await?;
            match self.connector.route(&endpoint.target, kind).connect(false).await {
                Ok(transport) => {
                    let response = send_http1_on(transport, &endpoint.target, request).await?;
                    return Ok(response.map(|body| body.holding(endpoint.load())));
                }
                Err(error) => {
                    self.recheck(&endpoint);
                    attempts_left = attempts_left.checked_sub(1).ok_or(error)?;
                }
            }
        }
    }

    /// A connection outside the pools, for the proxy's own requests.
    pub(super) async fn open_own(&self) -> Result<(Connection, Load), SendError> {
        let endpoint = self.choose().await?;
        let opened = self.connector.open(&endpoint.target, ConnectionKind::Own).await;
        Ok((opened.inspect_err(|_| self.recheck(&endpoint))?, endpoint.load()))
    }

    pub(super) fn all(&self) -> Arc<Vec<Arc<Endpoint>>> {
        self.all.load_full()
    }

    pub(super) fn replace(&self, endpoints: Vec<Arc<Endpoint>>) {
        self.all.store(Arc::new(endpoints));
        self.publish_health();
    }

    pub(super) fn set_health(&self, endpoint: &Endpoint, health: Health, problem: Option<String>) {
        let name = &endpoint.target;
        match (endpoint.set_health(health, problem.clone()), health) {
            (Health::Down, Health::Up) => info!(endpoint = %name, "apiserver is ready"),
            (Health::Up | Health::Checking, Health::Down) => {
                warn!(endpoint = %name, problem, "apiserver is down")
            }
            _ => {}
        }
        self.publish_health();
    }

    /// Stops using an endpoint until it has passed a new check.
    fn recheck(&self, endpoint: &Endpoint) {
        if endpoint.health() == Health::Up {
            self.set_health(endpoint, Health::Checking, None);
            endpoint.recheck.notify_one();
        }
    }

    fn publish_health(&self) {
        self.health.send_if_modified(|health| {
            let best = self.all.load().iter().map(|endpoint| endpoint.health()).min();
            let best = best.unwrap_or(Health::Down);
            std::mem::replace(health, best) != best
        });
    }

    async fn choose(&self) -> Result<Arc<Endpoint>, SendError> {
        if let Some(endpoint) = self.least_loaded() {
            return Ok(endpoint);
        }
        self.until_checked().await;
        self.least_loaded().ok_or_else(|| SendError::NotSent("no apiserver is ready".into()))
    }

    /// Of the endpoints that are up.
    fn least_loaded(&self) -> Option<Arc<Endpoint>> {
        let all = self.all.load();
        let up = all.iter().filter(|endpoint| endpoint.health() == Health::Up);
        up.min_by_key(|endpoint| (endpoint.in_flight(), fastrand::u32(..))).cloned()
    }
}
