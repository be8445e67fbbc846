//! The apiservers: finding them, choosing one, and talking to it as the right identity.

mod assertion;
pub mod cluster;
mod connection;
pub mod credentials;
mod dial;
mod endpoint;
mod forward;
mod health;
mod keep_alive;
pub mod kubeconfig;
mod unbuffered;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Uri, header};
use serde_json::Value;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use self::{assertion::FrontProxy, endpoint::Endpoint};
pub use self::{
    assertion::FrontProxyHeaders,
    connection::{Connection, SendError},
    credentials::{Credentials, Lane},
    dial::Target,
    endpoint::Health,
    forward::{ForwardError, Sender},
};
use crate::body::Body;

/// The largest answer that we read whole, other than a page of a list. A CRD can have megabytes.
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct Settings {
    pub source: credentials::Source,
    /// Empty for the kubeconfig's server.
    pub urls: Vec<Uri>,
    /// How often links are checked, and how long a check may take.
    pub probe_interval: Duration,
    /// How often files are read and names resolved.
    pub reload_interval: Duration,
}

pub struct Upstream {
    settings: Settings,
    credentials: ArcSwap<Credentials>,
    endpoints: ArcSwap<Vec<Arc<Endpoint>>>,
    /// That of the best endpoint.
    health: watch::Sender<Health>,
    front_proxy: FrontProxy,
    /// Upstream refused our credentials: they may have been replaced.
    unauthorized: Notify,
}

/// A whole answer to one of the proxy's own requests.
#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: http::HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub async fn read(response: Response<Body>) -> Result<Self, SendError> {
        let (head, body) = response.into_parts();
        let body = body.read_to_end(MAX_ANSWER_BYTES).await;
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body: body.map_err(|error| SendError::maybe_sent(&*error))?,
        })
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The status, and what the apiserver said about it.
    pub fn describe(&self) -> String {
        match self.json()["message"].as_str() {
            Some(message) => format!("{}: {message}", self.status),
            None => self.status.to_string(),
        }
    }
}

/// A request with a JSON body, or with none.
pub fn json_request(
    method: Method,
    path: &str,
    json: Option<&Value>,
) -> Result<Request<Body>, SendError> {
    let request =
        Request::builder().method(method).uri(path).header(header::ACCEPT, "application/json");
    let request = match json {
        Some(json) => request
            .header(header::CONTENT_TYPE, "application/json")
            .body(Body::full(json.to_string())),
        None => request.body(Body::empty()),
    };
    request.map_err(|error| SendError::not_sent(&error))
}

impl Upstream {
    /// Loads the credentials. Nothing is dialled until [`Self::run`].
    pub fn new(settings: Settings) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            credentials: ArcSwap::from_pointee(Credentials::load(&settings.source)?),
            settings,
            endpoints: ArcSwap::default(),
            health: watch::Sender::new(Health::Checking),
            front_proxy: FrontProxy::default(),
            unauthorized: Notify::new(),
        }))
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    /// Waits briefly for a verdict on endpoints that are in doubt.
    pub async fn settle(&self) {
        drop(
            timeout(
                Duration::from_secs(2),
                self.health.subscribe().wait_for(|health| *health != Health::Checking),
            )
            .await,
        );
    }

    pub fn origin(&self) -> String {
        self.credentials.load().origin.clone()
    }

    pub fn is_down(&self) -> bool {
        self.health() == Health::Down
    }

    pub async fn until(&self, health: Health) {
        drop(self.health.subscribe().wait_for(|now| *now == health).await);
    }

    pub fn endpoints(&self) -> Vec<endpoint::Report> {
        self.endpoints.load().iter().map(|endpoint| endpoint.report()).collect()
    }

    /// One of the proxy's own requests. It may be sent twice, so it must not change anything.
    pub async fn ask(
        &self,
        method: Method,
        path: &str,
        json: Option<&Value>,
    ) -> Result<Answer, SendError> {
        let attempt = || async {
            let exchange = async {
                let mut request = json_request(method.clone(), path, json)?;
                self.credentials.load_full().sign(request.headers_mut()).await?;
                Answer::read(self.send(Lane::Own, request).await?).await
            };
            let limit = self.settings.probe_interval.max(Duration::from_secs(10));
            timeout(limit, exchange).await.map_err(|elapsed| SendError::maybe_sent(&elapsed))?
        };
        let answer = match attempt().await {
            Err(_) if !self.is_down() => attempt().await?,
            result => result?,
        };
        self.note_own(answer.status);
        Ok(answer)
    }

    /// A connection of the caller's own to an apiserver that has just said that it is ready.
    pub async fn link(self: &Arc<Self>) -> Result<Link, SendError> {
        let endpoint = self.choose().await?;
        let connection = self.open_ready(&endpoint).await.inspect_err(|_| self.doubt(&endpoint))?;
        Ok(Link { upstream: self.clone(), connection, _load: endpoint.load() })
    }

    /// Sends on a pooled connection. Only a request that never left is tried elsewhere.
    async fn send(
        &self,
        lane: Lane,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        let mut attempts_left = self.endpoints.load().len() + 1;
        loop {
            let endpoint = self.choose().await?;
            let error = match self.stream_slot(&endpoint, lane).await {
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
                    self.doubt(&endpoint);
                    error
                }
            };
            attempts_left = attempts_left.checked_sub(1).ok_or(error)?;
        }
    }

    async fn choose(&self) -> Result<Arc<Endpoint>, SendError> {
        if let Some(endpoint) = self.least_loaded() {
            return Ok(endpoint);
        }
        self.settle().await;
        self.least_loaded().ok_or_else(|| SendError::NotSent("no apiserver is ready".into()))
    }

    /// Of the endpoints that are up.
    fn least_loaded(&self) -> Option<Arc<Endpoint>> {
        let endpoints = self.endpoints.load();
        let up = endpoints.iter().filter(|endpoint| endpoint.health() == Health::Up);
        up.min_by_key(|endpoint| (endpoint.in_flight(), fastrand::u32(..))).cloned()
    }

    /// How long a link may be silent before it is in doubt.
    fn ping_interval(&self) -> Duration {
        self.settings.probe_interval.max(Duration::from_secs(2))
    }

    fn note_own(&self, status: StatusCode) {
        if status == StatusCode::UNAUTHORIZED {
            self.unauthorized.notify_one();
        }
    }
}

/// A mirror's own connection. Its probes share it with its watch, so they vouch for that watch,
/// and no other mirror's fill can delay its events.
pub struct Link {
    upstream: Arc<Upstream>,
    connection: Connection,
    _load: endpoint::Load,
}

impl Link {
    pub fn is_http2(&self) -> bool {
        self.connection.is_http2()
    }

    pub async fn get(&self, path: &str, accept: &str) -> Result<Response<Body>, SendError> {
        let request = Request::get(path).header(header::ACCEPT, accept).body(Body::empty());
        let mut request = request.map_err(|error| SendError::not_sent(&error))?;
        self.upstream.credentials.load_full().sign(request.headers_mut()).await?;
        let response = self.connection.send(request).await?;
        self.upstream.note_own(response.status());
        Ok(response)
    }
}
