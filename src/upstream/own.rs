//! The requests that the proxy makes as itself.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, header};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Answer, Connection, ConnectionKind, Endpoints, Preference, SendError, Target,
    credential_store::CredentialStore,
    endpoint::{Endpoint, Load},
    json_request,
};
use crate::http::Body;

const MIN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct OwnClient {
    pub endpoints: Arc<Endpoints>,
    credentials: Arc<CredentialStore>,
    timeout: Duration,
}

impl OwnClient {
    pub(super) fn new(
        endpoints: Arc<Endpoints>,
        credentials: Arc<CredentialStore>,
        probe_interval: Duration,
    ) -> Self {
        Self { endpoints, credentials, timeout: probe_interval.max(MIN_TIMEOUT) }
    }

    /// The request may be sent twice, so it must not change anything.
    pub async fn ask(
        &self,
        method: Method,
        path: &str,
        json: Option<&Value>,
    ) -> Result<Answer, SendError> {
        let attempt = || async {
            let exchange = async {
                let request = json_request(method.clone(), path, json)?;
                Answer::read(self.send(request).await?).await
            };
            timeout(self.timeout, exchange)
                .await
                .map_err(|elapsed| SendError::maybe_sent(&elapsed))?
        };
        match attempt().await {
            Err(_) if !self.endpoints.is_down() => attempt().await,
            result => result,
        }
    }

    /// Sends a request once, and returns when the headers of its answer have come.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, SendError> {
        self.credentials.current().sign(request.headers_mut()).await?;
        let response = self.endpoints.send(ConnectionKind::Own, Preference::Any, request).await?;
        self.credentials.note_status(response.status());
        Ok(response)
    }

    /// A new connection to an apiserver that has finished starting.
    pub async fn link(&self, preference: Preference<'_>) -> Result<Link, SendError> {
        let (connection, endpoint) = self.endpoints.open_own(preference).await?;
        Ok(Link { client: self.clone(), connection, _load: endpoint.load(), endpoint })
    }
}

/// A mirror's own connection. Its probes share it with its watch, so an answered probe shows that
/// the watch's connection is alive. And no other mirror's fill can delay its events.
pub struct Link {
    client: OwnClient,
    endpoint: Arc<Endpoint>,
    connection: Connection,
    _load: Load,
}

impl Link {
    pub fn apiserver(&self) -> &Target {
        &self.endpoint.target
    }

    pub fn is_http2(&self) -> bool {
        self.connection.is_http2()
    }

    /// Done when its apiserver has stopped being ready, and another is. One that has lost etcd keeps
    /// its watches open, and silent.
    pub async fn until_bettered(&self) {
        self.client.endpoints.until_bettered(&self.endpoint).await;
    }

    pub async fn get(&self, path: &str, accept: &str) -> Result<Response<Body>, SendError> {
        let request = Request::get(path).header(header::ACCEPT, accept).body(Body::empty());
        let mut request = request.map_err(|error| SendError::not_sent(&error))?;
        self.client.credentials.current().sign(request.headers_mut()).await?;
        let response = self.connection.send(request).await?;
        self.client.credentials.note_status(response.status());
        Ok(response)
    }
}
