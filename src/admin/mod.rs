//! The admin port: health and metrics for anyone, and the rest for this machine alone.

mod client;
mod metrics;
pub mod process;
mod profile;
mod status;

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};

pub use self::client::fetch;
use self::profile::Format;
use crate::{
    http::Body,
    limit::Clients,
    mirror::Mirrors,
    server::{Connections, Forwarding, Lifecycle, LifecycleState, ReadStats, RequestMetrics},
    tls::Tls,
    upstream::{Endpoints, Health},
};

const MAX_CONNECTIONS: usize = 128;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTION_TIME: Duration = Duration::from_secs(120);

const TEXT: &str = "text/plain; charset=utf-8";

const PAGE_POLICY: &str = "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'";

/// The parts of the proxy that the admin port reports on.
#[derive(Clone)]
pub struct Parts {
    pub endpoints: Arc<Endpoints>,
    pub mirrors: Arc<Mirrors>,
    pub clients: Arc<Clients>,
    pub forwarding: Arc<Forwarding>,
    pub connections: Arc<Connections>,
    pub lifecycle: Arc<Lifecycle>,
    pub requests: Arc<RequestMetrics>,
    /// Only with `--observe`.
    pub read_stats: Option<Arc<ReadStats>>,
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
        let mut open = std::collections::VecDeque::<tokio::task::JoinHandle<()>>::new();
        loop {
            let Ok((tcp, peer)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            // The oldest is closed, so that idle connections cannot fail the kubelet's probes.
            open.retain(|task| !task.is_finished());
            if open.len() >= MAX_CONNECTIONS {
                open.pop_front().inspect(|oldest| oldest.abort());
            }
            let admin = self.clone();
            open.push_back(tokio::spawn(async move {
                let service = service_fn(|request| async {
                    Ok::<_, Infallible>(admin.route(request, peer).await)
                });
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).keep_alive(false);
                drop(
                    timeout(MAX_CONNECTION_TIME, http.serve_connection(TokioIo::new(tcp), service))
                        .await,
                );
            }));
        }
    }

    async fn route(&self, request: Request<Incoming>, peer: SocketAddr) -> Response<Body> {
        match request.uri().path() {
            "/livez" => respond(StatusCode::OK, TEXT, "ok\n"),
            "/readyz" => match self.unreadiness() {
                None => respond(StatusCode::OK, TEXT, "ok\n"),
                Some(why) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
            },
            "/metrics" => {
                let mut text = String::new();
                match prometheus_text::encode(&mut text, &self.registry) {
                    Ok(()) => {
                        respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text)
                    }
                    Err(error) => {
                        respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string())
                    }
                }
            }
            // The rest names users and nodes.
            _ if !is_local(&request, peer) => respond(
                StatusCode::FORBIDDEN,
                TEXT,
                "only for loopback; use `kubectl port-forward` and localhost\n",
            ),
            "/status" => respond(StatusCode::OK, "application/json", self.status().to_string()),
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

    /// An outage alone does not count: every replica would fail together, with good data in hand.
    fn unreadiness(&self) -> Option<&'static str> {
        match self.parts.lifecycle.state() {
            LifecycleState::Draining(_) => Some("draining"),
            LifecycleState::CutOff => Some("cut off from every apiserver"),
            LifecycleState::Serving if self.parts.mirrors.is_warm() => None,
            LifecycleState::Serving if self.parts.endpoints.health() != Health::Up => {
                Some("waiting for an apiserver")
            }
            LifecycleState::Serving => Some("warming"),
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

/// The `Host` counts too: a web page can make its own name resolve to loopback.
fn is_local(request: &Request<Incoming>, peer: SocketAddr) -> bool {
    let authority = request
        .headers()
        .get(header::HOST)
        .and_then(|host| http::uri::Authority::try_from(host.as_bytes()).ok());
    let unrebindable =
        |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    peer.ip().to_canonical().is_loopback()
        && authority.is_none_or(|authority| unrebindable(authority.host()))
}

fn respond(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<bytes::Bytes>,
) -> Response<Body> {
    let mut response = Response::new(Body::full(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
