//! The admin port: health and metrics for anyone, and the rest for this machine alone.

mod client;
mod config_status;
mod metrics;
pub mod process;
mod profile;
mod status;

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use http::{HeaderValue, Request, Response, StatusCode, header, uri::Authority};
use hyper::body::Incoming;
use prometheus_client::registry::Registry;
use tokio::{net::TcpListener, time::Instant};

use self::profile::Format;
#[cfg(test)]
pub use self::status::top;
pub use self::{
    client::{fetch, fetch_over},
    config_status::ConfigStatus,
};
use crate::{
    api::identity::SERVICE_ACCOUNT_PREFIX,
    http::{
        Body,
        simple::{TEXT, metrics_page, respond, serve_plain},
    },
    limit::Clients,
    mirror::{MirrorStatus, Mirrors},
    server::{
        Connections, Forwarding, Lifecycle, LifecycleState, LoadedRules, Observer, OffSwitch,
        RequestMetrics,
    },
    tls::Tls,
    traffic::{Ledger, Recent, Saving, prices},
    upstream::{Endpoints, Health, OwnTraffic},
};

/// From this many of an account's nodes on one replica, their reviews are worth sharing.
const MANY_CLIENTS: usize = 50;

const PAGE_POLICY: &str = "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'";

/// The parts of the proxy that the admin port reports on.
#[derive(Clone)]
pub struct Parts {
    /// The host's name. The chart runs at most one replica on each node.
    pub name: String,
    pub endpoints: Arc<Endpoints>,
    pub mirrors: Arc<Mirrors>,
    pub clients: Arc<Clients>,
    pub forwarding: Arc<Forwarding>,
    pub connections: Arc<Connections>,
    pub lifecycle: Arc<Lifecycle>,
    pub off_switch: Arc<OffSwitch>,
    pub requests: Arc<RequestMetrics>,
    pub recent: Arc<Recent>,
    pub ledger: Arc<Ledger>,
    pub own_traffic: Arc<OwnTraffic>,
    pub rules: LoadedRules,
    pub config: Arc<ConfigStatus>,
    pub shared_identities: Arc<HashSet<String>>,
    /// There is an observer only with `--observe`.
    pub observer: Option<Arc<Observer>>,
}

impl Parts {
    /// Why the replica is not ready, if it is not. An outage of the apiservers is no reason by itself:
    /// every replica would turn unready together, with good data in hand.
    pub fn unreadiness(&self) -> Option<&'static str> {
        let is_warm = self.mirrors.is_warm();
        match self.lifecycle.state() {
            LifecycleState::Draining(_) => Some("draining"),
            LifecycleState::CutOff => Some("cut off from every apiserver"),
            LifecycleState::Serving if is_warm && !self.off_switch.is_unread() => None,
            LifecycleState::Serving if self.endpoints.health() != Health::Up => {
                Some("waiting for an apiserver")
            }
            LifecycleState::Serving if is_warm => Some("reading the off switch"),
            LifecycleState::Serving => Some("warming"),
        }
    }

    /// What this replica has saved the apiservers since it started.
    pub fn saving(&self, mirrors: &[MirrorStatus]) -> Saving {
        let is_watching = |mirror: &&MirrorStatus| matches!(mirror.state, "live" | "stale");
        let own = &self.own_traffic;
        let events_received = self.mirrors.events_received();
        let bytes_received = own.bytes_received.get();
        let saving = Saving {
            watches_served: mirrors.iter().map(|mirror| mirror.usage.watchers as u64).sum(),
            watches_upstream: mirrors.iter().filter(is_watching).count() as u64,
            events_received,
            bytes_received,
            added_seconds: own.reads.get() as f64 * prices::GET
                + own.reviews.get() as f64 * prices::REVIEW
                + prices::of_events(events_received as f64, bytes_received as f64),
            writes_seconds: events_received as f64 * prices::WRITE,
            ..self.ledger.saving()
        };
        saving.summarised()
    }

    /// The service accounts that `--shared-identity` should name, each with its number of clients.
    pub fn unshared_accounts(&self) -> BTreeMap<String, usize> {
        let mut accounts = self.clients.watching_by_user();
        accounts.retain(|user, clients| {
            let is_unshared =
                user.starts_with(SERVICE_ACCOUNT_PREFIX) && !self.shared_identities.contains(user);
            is_unshared && *clients >= MANY_CLIENTS
        });
        accounts
    }
}

pub struct Admin {
    parts: Parts,
    registry: Registry,
    started: Instant,
}

impl Admin {
    pub fn new(parts: Parts, tls: Arc<Tls>, mut registry: Registry) -> Arc<Self> {
        registry.register_collector(Box::new(metrics::Gauges { parts: parts.clone(), tls }));
        Arc::new(Self { parts, registry, started: Instant::now() })
    }

    pub async fn accept(self: Arc<Self>, listener: TcpListener) {
        serve_plain(listener, move |request, peer| {
            let admin = self.clone();
            async move { admin.route(request, peer).await }
        })
        .await;
    }

    async fn route(&self, request: Request<Incoming>, peer: SocketAddr) -> Response<Body> {
        match request.uri().path() {
            "/livez" => respond(StatusCode::OK, TEXT, "ok\n"),
            "/readyz" => match self.parts.unreadiness() {
                None => respond(StatusCode::OK, TEXT, "ok\n"),
                Some(why) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
            },
            "/metrics" => metrics_page(&self.registry),
            // The other pages name users and nodes, so they are for this machine alone.
            _ if !is_local(&request, peer) => respond(
                StatusCode::FORBIDDEN,
                TEXT,
                "only for loopback; use `kubectl port-forward` and localhost\n",
            ),
            "/status" => {
                let status = status::status(&self.parts, self.started.elapsed());
                respond(StatusCode::OK, "application/json", status.to_string())
            }
            "/top" => match status::top(&self.parts, request.uri().query().unwrap_or_default()) {
                Ok(top) => respond(StatusCode::OK, "application/json", top.to_string()),
                Err(why) => respond(StatusCode::BAD_REQUEST, TEXT, format!("`window`: {why}\n")),
            },
            "/" => {
                let mut page =
                    respond(StatusCode::OK, "text/html; charset=utf-8", include_str!("page.html"));
                page.headers_mut()
                    .insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(PAGE_POLICY));
                page
            }
            "/page.js" => respond(StatusCode::OK, "text/javascript", include_str!("page.js")),
            "/debug/pprof/profile" => {
                profiled(&request, Format::Pprof, "application/octet-stream").await
            }
            "/debug/pprof/flamegraph" => {
                profiled(&request, Format::FlameGraph, "image/svg+xml").await
            }
            _ => respond(StatusCode::NOT_FOUND, TEXT, "not found\n"),
        }
    }
}

async fn profiled(
    request: &Request<Incoming>,
    format: Format,
    content_type: &'static str,
) -> Response<Body> {
    match profile::take(request.uri().query().unwrap_or_default(), format).await {
        Ok(bytes) => respond(StatusCode::OK, content_type, bytes),
        Err(error) => respond(StatusCode::BAD_REQUEST, TEXT, format!("{error:#}\n")),
    }
}

/// Whether a request comes from this machine, and not from a web page that is open on it.
fn is_local(request: &Request<Incoming>, peer: SocketAddr) -> bool {
    if !peer.ip().to_canonical().is_loopback() {
        return false;
    }
    let Some(host) = request.headers().get(header::HOST) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return true };
    // A web page can make its own name resolve to loopback, but it cannot do that to these.
    let host = authority.host();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
