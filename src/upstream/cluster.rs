//! The commands' own requests to a cluster, as the kubeconfig's user.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{HeaderValue, Method, Request, StatusCode, header};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{
    Answer, Connection, ConnectionKind, Credentials, Target, TlsOverTcp, credentials::Source,
    dial::Route, json_request, kubeconfig::Choice,
};

use crate::http::Body;

const TIMEOUT: Duration = Duration::from_secs(60);
/// After 429, as in client-go.
const MAX_RETRIES: u32 = 10;

pub struct Cluster {
    pub credentials: Arc<Credentials>,
    target: Target,
    connection: Mutex<Arc<Connection>>,
}

impl Cluster {
    pub async fn connect(choice: &Choice) -> Result<Self> {
        let credentials =
            Arc::new(Credentials::load(&Source { kubeconfig: choice.clone(), front_proxy: None })?);
        Self::connect_to(&Target::new(credentials.server.clone()), credentials).await
    }

    pub async fn connect_to(target: &Target, credentials: Arc<Credentials>) -> Result<Self> {
        let connection = Mutex::new(open(target, &credentials).await?);
        Ok(Self { credentials, target: target.clone(), connection })
    }

    /// The apiserver closes a connection that has been idle for 90 s.
    async fn connection(&self) -> Result<Arc<Connection>> {
        let mut connection = self.connection.lock().await;
        if !connection.is_current(&self.credentials) {
            *connection = open(&self.target, &self.credentials).await?;
        }
        Ok(connection.clone())
    }

    /// Any answer, whatever its status. A PATCH is a merge patch.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Answer> {
        let mut request = json_request(method, path, body)?;
        if request.method() == Method::PATCH {
            request.headers_mut().insert(
                header::CONTENT_TYPE,
                HeaderValue::from_static("application/merge-patch+json"),
            );
        }
        self.exchange(request).await
    }

    pub async fn get(&self, path: &str, accept: &str) -> Result<Answer> {
        self.exchange(Request::get(path).header(header::ACCEPT, accept).body(Body::empty())?).await
    }

    async fn exchange(&self, mut request: Request<Body>) -> Result<Answer> {
        let path = request.uri().clone();
        self.credentials.sign(request.headers_mut()).await?;
        let connection = self.connection().await?;
        let answer =
            timeout(TIMEOUT, async { Answer::read(connection.send(request).await?).await });
        Ok(answer.await.with_context(|| format!("no answer to {path}"))??)
    }

    /// The body of a successful answer.
    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let mut answer = self.send(method.clone(), path, body).await?;
        for _ in 0..MAX_RETRIES {
            if answer.status != StatusCode::TOO_MANY_REQUESTS {
                break;
            }
            sleep(Duration::from_secs(1)).await;
            answer = self.send(method.clone(), path, body).await?;
        }
        ensure!(answer.status.is_success(), "{method} {path}: {}", answer.describe());
        Ok(answer.json())
    }

    /// A new token of a service account, and when it ends.
    pub async fn token(
        &self,
        namespace: &str,
        account: &str,
        lifetime: Duration,
    ) -> Result<(String, String)> {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let request = json!({ "spec": { "expirationSeconds": lifetime.as_secs() } });
        let status = &self.call(Method::POST, &path, Some(&request)).await?["status"];
        let text =
            |key| status[key].as_str().map(String::from).context("the apiserver gave no token");
        Ok((text("token")?, text("expirationTimestamp")?))
    }
}

async fn open(target: &Target, credentials: &Arc<Credentials>) -> Result<Arc<Connection>> {
    let route = Route {
        network: Arc::new(TlsOverTcp),
        target: target.clone(),
        credentials: credentials.clone(),
        kind: ConnectionKind::Own,
    };
    let connection = Connection::open(route, TIMEOUT).await;
    connection.map(Arc::new).with_context(|| format!("cannot connect to {target}"))
}
