//! The client of `enroll` and of the commands: kube's typed API, over our own connections.
//!
//! kube's connector knows one server and one of its addresses. Ours read a kubeconfig as kubectl
//! does, try every address, and can choose among several apiservers.

use std::{fmt::Display, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use http::{Request, Response, StatusCode, header};
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec, TokenRequestStatus},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, api::PostParams};
use tokio::{sync::Mutex, time::timeout};
use tower::{BoxError, service_fn};

use super::{
    Answer, Connection, ConnectionKind, Credentials, OwnClient, SendError, Target, TlsOverTcp,
    Upstream, UpstreamSettings, connection::send_http1, credentials::CredentialSource, dial::Route,
    kubeconfig::Choice,
};
use crate::{http::Body, retry::Backoff};

/// How long the headers of an answer may take, as in the apiserver.
const TIMEOUT: Duration = Duration::from_secs(60);

/// How often a request is sent again after a 429, as in client-go.
const MAX_RETRIES: usize = 10;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(2);

/// A client of whichever apiserver is ready: the kubeconfig's, or one that the settings name.
pub fn of_any_apiserver(mut settings: UpstreamSettings) -> Result<Client> {
    let credentials = Credentials::load(&settings.source)?;
    settings.urls.push(credentials.server.clone());
    let upstream = Upstream::new(settings, credentials, Arc::new(TlsOverTcp));
    tokio::spawn(upstream.clone().run());
    Ok(Servers::Any(upstream.own).into_client())
}

/// A client of the kubeconfig's server.
pub async fn of_kubeconfig(choice: &Choice) -> Result<Client> {
    let source = CredentialSource { kubeconfig: choice.clone(), front_proxy: None };
    let credentials = Arc::new(Credentials::load(&source)?);
    of_server(&Target::new(credentials.server.clone()), credentials).await
}

/// A client of one server, whether it is ready or not.
pub async fn of_server(target: &Target, credentials: Arc<Credentials>) -> Result<Client> {
    let route = Route {
        network: Arc::new(TlsOverTcp),
        target: target.clone(),
        credentials,
        kind: ConnectionKind::Own,
    };
    let connection = Connection::open(route.clone(), TIMEOUT).await;
    let connection = connection.with_context(|| format!("cannot connect to {target}"))?;
    let connection = Mutex::new(Arc::new(connection));
    Ok(Servers::One { route, connection }.into_client())
}

/// The answer to a GET as it came, whatever its status.
pub async fn get(client: &Client, path: &str, accept: &str) -> Result<Answer> {
    let request = Request::get(path).header(header::ACCEPT, accept).body(Vec::new())?;
    exchange(client, request).await
}

pub async fn exchange(client: &Client, request: Request<Vec<u8>>) -> Result<Answer> {
    let path = request.uri().clone();
    let response = client.send(request.map(Into::into)).await.or_cannot(format!("ask {path}"))?;
    Ok(Answer::read(response.map(Body::new)).await?)
}

/// A new token of a service account.
pub async fn new_token(
    client: &Client,
    namespace: &str,
    account: &str,
    lifetime: Duration,
) -> Result<TokenRequestStatus> {
    let expiration_seconds = Some(lifetime.as_secs().try_into()?);
    let spec = TokenRequestSpec { expiration_seconds, ..Default::default() };
    let request = TokenRequest { spec, ..Default::default() };
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let issued = accounts.create_token_request(account, &PostParams::default(), &request).await;
    let issued = issued.or_cannot(format!("get a token of {namespace}/{account}"))?;
    issued.status.context("the apiserver gave no token")
}

/// Whether the apiserver answered with this status.
pub fn has_status(error: &kube::Error, status: StatusCode) -> bool {
    matches!(error, kube::Error::Api(answer) if answer.code == status.as_u16())
}

pub trait OrCannot<T> {
    /// Words a failure for an operator. kube's own message holds a dump of the whole `Status`.
    fn or_cannot(self, what: impl Display) -> Result<T>;
}

impl<T> OrCannot<T> for kube::Result<T> {
    fn or_cannot(self, what: impl Display) -> Result<T> {
        self.map_err(|error| match error {
            kube::Error::Api(status) => anyhow!("cannot {what}: {}", status.message),
            kube::Error::Service(cause) => anyhow!("cannot {what}: {cause}"),
            other => anyhow!("cannot {what}: {other}"),
        })
    }
}

enum Servers {
    Any(OwnClient),
    One { route: Route, connection: Mutex<Arc<Connection>> },
}

impl Servers {
    fn into_client(self) -> Client {
        let servers = Arc::new(self);
        let service = service_fn(move |request| servers.clone().send(request));
        Client::new(service, "default")
    }

    async fn send(
        self: Arc<Self>,
        request: Request<kube::client::Body>,
    ) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let mut retries = 0;
        let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
        loop {
            let request = Request::from_parts(head.clone(), Body::full(body.clone()));
            let response = timeout(TIMEOUT, self.send_once(request)).await;
            let response = response.map_err(|_| "no answer came in time")??;
            if response.status() != StatusCode::TOO_MANY_REQUESTS || retries == MAX_RETRIES {
                return Ok(response);
            }
            retries += 1;
            backoff.pause().await;
        }
    }

    async fn send_once(&self, mut request: Request<Body>) -> Result<Response<Body>, SendError> {
        let (route, connection) = match self {
            Self::Any(own) => return own.send(request).await,
            Self::One { route, connection } => (route, connection),
        };
        route.credentials.sign(request.headers_mut()).await?;
        if request.headers().contains_key(header::UPGRADE) {
            return send_http1(route, request).await;
        }
        let current = {
            let mut connection = connection.lock().await;
            // The apiserver closes a connection that has been idle for 90 s.
            if !connection.is_current(&route.credentials) {
                *connection = Arc::new(Connection::open(route.clone(), TIMEOUT).await?);
            }
            connection.clone()
        };
        current.send(request).await
    }
}
