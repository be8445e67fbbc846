//! Opening connections with the current credentials, and asking an apiserver whether it is ready.

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode};
use tokio::time::timeout;

use super::{
    Answer, Connection, ConnectionKind, Credentials, Network, SendError, Target,
    connection::send_http1, credential_store::CredentialStore, dial::Route, json_request,
};

const MIN_PING_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Connector {
    network: Arc<dyn Network>,
    credentials: Arc<CredentialStore>,
    /// How long a connection may be silent before it is pinged, and how long a check may take.
    ping_interval: Duration,
}

impl Connector {
    pub fn new(
        network: Arc<dyn Network>,
        credentials: Arc<CredentialStore>,
        probe_interval: Duration,
    ) -> Self {
        Self { network, credentials, ping_interval: probe_interval.max(MIN_PING_INTERVAL) }
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        self.credentials.current()
    }

    pub fn route(&self, target: &Target, kind: ConnectionKind) -> Route {
        let (network, credentials) = (self.network.clone(), self.credentials());
        Route { network, target: target.clone(), credentials, kind }
    }

    /// A connection for our own requests must first pass `/readyz`. An apiserver that is starting
    /// may not know its roles or CRDs yet, and would answer 403 or 404.
    pub async fn open(
        &self,
        target: &Target,
        kind: ConnectionKind,
    ) -> Result<Connection, SendError> {
        let connection = Connection::open(self.route(target, kind), self.ping_interval).await?;
        if kind == ConnectionKind::Own {
            self.check_ready(target, &connection).await?;
        }
        Ok(connection)
    }

    pub async fn check_ready(
        &self,
        target: &Target,
        connection: &Connection,
    ) -> Result<(), SendError> {
        let check = async {
            let mut request = json_request(Method::GET, "/readyz", None)?;
            self.credentials().sign(request.headers_mut()).await?;
            let mut answer = Answer::read(connection.send(request).await?).await?;
            self.credentials.note_status(answer.status);
            if answer.status == StatusCode::UNAUTHORIZED {
                // Our credentials are bad, but callers' own may still work.
                let anonymous = self.route(target, ConnectionKind::NoCertificate);
                let request = json_request(Method::GET, "/readyz", None)?;
                answer = Answer::read(send_http1(&anonymous, request).await?).await?;
            }
            let problem = || SendError::NotSent(format!("/readyz answered {}", answer.describe()));
            answer.status.is_success().then_some(()).ok_or_else(problem)
        };
        timeout(self.ping_interval, check)
            .await
            .unwrap_or_else(|_| Err(SendError::NotSent("/readyz did not answer".into())))
    }
}
