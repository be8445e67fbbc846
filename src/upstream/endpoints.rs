//! The set of apiservers: which are healthy, and which one gets a request.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::{Request, Response, StatusCode};
use tokio::{net::TcpStream, sync::watch, time::timeout};
use tracing::{info, warn};

use super::{
    Connection, ConnectionKind, Health, SendError, Target,
    connection::send_http1_on,
    connector::Connector,
    endpoint::{Checkup, Endpoint, EndpointReport},
    readiness::read_readyz,
    resend::Resendable,
};
use crate::http::Body;

/// How long a request waits for the outcome of a health check when no endpoint is up.
const MAX_CHECK_WAIT: Duration = Duration::from_secs(2);

/// A request gets this many attempts beyond one for each endpoint. With `--goaway-chance`,
/// one request can meet several GOAWAYs.
pub(super) const RESENDS: usize = 8;

/// Among the apiservers that are equally healthy, which to use if there is a choice.
#[derive(Clone, Copy, Debug)]
pub enum Preference<'a> {
    Any,
    For(&'a Target),
    Against(&'a Target),
}

impl Preference<'_> {
    fn dislikes(self, target: &Target) -> bool {
        match self {
            Self::Any => false,
            Self::For(wanted) => target != wanted,
            Self::Against(unwanted) => target == unwanted,
        }
    }
}

pub struct Endpoints {
    connector: Connector,
    all: ArcSwap<Vec<Arc<Endpoint>>>,
    /// The health of the healthiest endpoint. Here `Up` means usable, so it is never `Unready`.
    health: watch::Sender<Health>,
    /// Sent whenever an endpoint's health is set.
    checked: watch::Sender<()>,
}

impl Endpoints {
    pub(super) fn new(connector: Connector) -> Self {
        Self {
            connector,
            all: ArcSwap::default(),
            health: watch::Sender::new(Health::Checking),
            checked: watch::Sender::new(()),
        }
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    pub fn is_down(&self) -> bool {
        self.health() == Health::Down
    }

    pub async fn until(&self, health: Health) {
        let _ = self.health.subscribe().wait_for(|now| *now == health).await;
    }

    /// Waits briefly for the endpoints that are being checked to turn out up or down.
    pub async fn until_checked(&self) {
        let mut health = self.health.subscribe();
        let _ =
            timeout(MAX_CHECK_WAIT, health.wait_for(|health| *health != Health::Checking)).await;
    }

    pub fn reports(&self) -> Vec<EndpointReport> {
        self.all.load().iter().map(|endpoint| endpoint.report()).collect()
    }

    /// Sends on a pooled connection. Only a request that the apiserver cannot have acted on is sent
    /// again: one that never left, or that it turned away when it closed the connection.
    pub(super) async fn send(
        &self,
        kind: ConnectionKind,
        preference: Preference<'_>,
        request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        let mut request = Resendable::new(request);
        let mut attempts_left = self.all.load().len() + RESENDS;
        loop {
            let endpoint = self.choose(preference).await?;
            let open = || self.open(&endpoint, kind);
            let error = match endpoint.pool(kind).slot(|| self.connector.credentials(), open).await
            {
                Ok(slot) => match request.send_on(slot.connection()).await {
                    Ok(response) => {
                        return Ok(response.map(|body| body.holding((slot, endpoint.load()))));
                    }
                    Err(error @ (SendError::NotSent(_) | SendError::Untrusted(_)))
                        if request.can_be_sent() =>
                    {
                        endpoint.pool(kind).remove(&slot);
                        error
                    }
                    Err(error) => return Err(error),
                },
                Err(error) => error,
            };
            if attempts_left == 0 {
                return Err(error);
            }
            attempts_left -= 1;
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
            let endpoint = self.choose(Preference::Any).await?;
            match self.connector.route(&endpoint.target, kind).connect(false).await {
                Ok(transport) => {
                    let response = send_http1_on(transport, &endpoint.target, request).await?;
                    return Ok(response.map(|body| body.holding(endpoint.load())));
                }
                Err(error) => {
                    self.recheck(&endpoint);
                    if attempts_left == 0 {
                        return Err(error);
                    }
                    attempts_left -= 1;
                }
            }
        }
    }

    /// A connection without TLS to any apiserver that is ready.
    pub async fn dial_tcp(&self) -> Result<TcpStream, SendError> {
        let endpoint = self.choose(Preference::Any).await?;
        let dialled = endpoint.target.dial_tcp(&self.connector.credentials()).await;
        dialled.inspect_err(|_| self.recheck(&endpoint))
    }

    /// A connection outside the pools, for the proxy's own requests.
    pub(super) async fn open_own(
        &self,
        preference: Preference<'_>,
    ) -> Result<(Connection, Arc<Endpoint>), SendError> {
        let endpoint = self.choose(preference).await?;
        Ok((self.open(&endpoint, ConnectionKind::Own).await?, endpoint))
    }

    /// Done when `endpoint` is not ready, and another is.
    pub(super) async fn until_bettered(&self, endpoint: &Endpoint) {
        let is_bettered = |(): &()| {
            matches!(endpoint.health(), Health::Unready | Health::Down)
                && self.all.load().iter().any(|other| other.health() == Health::Up)
        };
        let _ = self.checked.subscribe().wait_for(is_bettered).await;
    }

    pub(super) fn all(&self) -> Arc<Vec<Arc<Endpoint>>> {
        self.all.load_full()
    }

    pub(super) fn replace(&self, endpoints: Vec<Arc<Endpoint>>) {
        self.all.store(Arc::new(endpoints));
        self.publish_health();
    }

    pub(super) fn set_health(&self, endpoint: &Endpoint, checkup: Checkup) {
        let name = &endpoint.target;
        let previous = endpoint.set_health(checkup.clone());
        let Checkup { health, problem, .. } = checkup;
        match (previous, health) {
            (Health::Down | Health::Unready, Health::Up) => {
                info!(endpoint = %name, "apiserver is ready")
            }
            (Health::Up | Health::Checking | Health::Down, Health::Unready) => {
                warn!(endpoint = %name, problem, "apiserver is not ready; using it only if none is")
            }
            (Health::Up | Health::Unready | Health::Checking, Health::Down) => {
                warn!(endpoint = %name, problem, "apiserver is down")
            }
            _ => {}
        }
        self.publish_health();
    }

    pub(super) async fn open(
        &self,
        endpoint: &Endpoint,
        kind: ConnectionKind,
    ) -> Result<Connection, SendError> {
        if !endpoint.health().is_usable() {
            return Err(SendError::NotSent("the apiserver went away".into()));
        }
        let opened = self.connector.open(&endpoint.target, kind).await;
        let connection = opened.inspect_err(|_| self.recheck(endpoint))?;
        if kind == ConnectionKind::Own {
            let answer = self.connector.ask_readyz(&endpoint.target, &connection).await;
            // An apiserver that is only busy can still serve everybody else.
            let is_busy =
                answer.as_ref().is_ok_and(|answer| answer.status == StatusCode::TOO_MANY_REQUESTS);
            let checkup = answer.and_then(|answer| read_readyz(&answer));
            if checkup.is_err() && !is_busy {
                self.recheck(endpoint);
            }
            checkup?;
        }
        Ok(connection)
    }

    /// Stops using an endpoint until it has passed a new check.
    fn recheck(&self, endpoint: &Endpoint) {
        if endpoint.health().is_usable() {
            self.set_health(endpoint, Checkup::PENDING);
            endpoint.recheck.notify_one();
        }
    }

    fn publish_health(&self) {
        self.health.send_if_modified(|health| {
            let best = self.all.load().iter().map(|endpoint| endpoint.health()).min();
            let best = match best {
                Some(best) if best.is_usable() => Health::Up,
                Some(best) => best,
                None => Health::Down,
            };
            let has_changed = *health != best;
            *health = best;
            has_changed
        });
        self.checked.send_replace(());
    }

    async fn choose(&self, preference: Preference<'_>) -> Result<Arc<Endpoint>, SendError> {
        if let Some(endpoint) = self.least_loaded(preference) {
            return Ok(endpoint);
        }
        self.until_checked().await;
        self.least_loaded(preference)
            .ok_or_else(|| SendError::NotSent("no apiserver is ready".into()))
    }

    /// Chooses among the endpoints that are ready or, if none is, among those that still answer.
    fn least_loaded(&self, preference: Preference<'_>) -> Option<Arc<Endpoint>> {
        let all = self.all.load();
        let usable = all.iter().filter(|endpoint| endpoint.health().is_usable());
        usable
            .min_by_key(|endpoint| {
                (
                    endpoint.health(),
                    preference.dislikes(&endpoint.target),
                    endpoint.in_flight(),
                    fastrand::u32(..),
                )
            })
            .cloned()
    }
}
