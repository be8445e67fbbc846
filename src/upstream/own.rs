//! The requests that the proxy makes as itself.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, header};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Answer, ConnectionKind, Endpoints, Link, OwnTraffic, Preference, SendError,
    credential_store::CredentialStore, json_request,
};
use crate::http::Body;

const MIN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct OwnClient {
    pub endpoints: Arc<Endpoints>,
    pub traffic: Arc<OwnTraffic>,
    credentials: Arc<CredentialStore>,
    timeout: Duration,
}

impl OwnClient {
    pub(super) fn new(
        endpoints: Arc<Endpoints>,
        credentials: Arc<CredentialStore>,
        probe_interval: Duration,
    ) -> Self {
        Self {
            endpoints,
            traffic: Arc::default(),
            credentials,
            timeout: probe_interval.max(MIN_TIMEOUT),
        }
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

    /// A review that we ask for with a caller's token, which the apiserver has accepted before.
    pub async fn post_as(
        &self,
        token: &str,
        path: &str,
        json: &Value,
    ) -> Result<Answer, SendError> {
        let mut request = json_request(Method::POST, path, Some(json))?;
        let bearer = HeaderValue::try_from(format!("Bearer {token}"));
        let mut bearer = bearer.map_err(|error| SendError::not_sent(&error))?;
        bearer.set_sensitive(true);
        request.headers_mut().insert(header::AUTHORIZATION, bearer);
        let exchange = async {
            let kind = ConnectionKind::NoCertificate;
            let response = self.endpoints.send(kind, Preference::Any, request).await?;
            Answer::read(self.traffic.count(&Method::POST, response)).await
        };
        timeout(self.timeout, exchange).await.map_err(|elapsed| SendError::maybe_sent(&elapsed))?
    }

    /// Sends a request once, and returns when the headers of its answer have come.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, SendError> {
        self.credentials.current().sign(request.headers_mut()).await?;
        let method = request.method().clone();
        let response = self.endpoints.send(ConnectionKind::Own, Preference::Any, request).await?;
        self.credentials.note_status(response.status());
        Ok(self.traffic.count(&method, response))
    }

    /// A new connection to an apiserver that has finished starting.
    pub async fn link(&self, preference: Preference<'_>) -> Result<Link, SendError> {
        let (connection, endpoint) = self.endpoints.open_own(preference).await?;
        Ok(Link::new(
            self.endpoints.clone(),
            self.credentials.clone(),
            self.traffic.clone(),
            endpoint,
            connection,
        ))
    }
}
