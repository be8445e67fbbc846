//! Opening connections with the current credentials, and asking an apiserver whether it is ready.

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode};
use tokio::time::timeout;

use super::{
    Answer, Connection, ConnectionKind, Credentials, Network, SendError, Target,
    connection::send_http1, credential_store::CredentialStore, dial::Route, endpoint::Checkup,
    json_request, readiness::read_readyz,
};

const MIN_PING_INTERVAL: Duration = Duration::from_secs(2);

/// The apiserver gives each of its checks of etcd 2 s.
const MIN_READYZ_TIMEOUT: Duration = Duration::from_secs(5);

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
        let network = self.network.clone();
        let credentials = self.credentials();
        Route { network, target: target.clone(), credentials, kind }
    }

    pub async fn open(
        &self,
        target: &Target,
        kind: ConnectionKind,
    ) -> Result<Connection, SendError> {
        Connection::open(self.route(target, kind), self.ping_interval).await
    }

    /// A connection for our own requests, which must first get an answer from `/readyz`. An
    /// apiserver that is starting may not know its roles or CRDs yet, and would answer 403 or 404.
    pub(super) async fn open_own(
        &self,
        target: &Target,
    ) -> Result<(Connection, Checkup), SendError> {
        let connection = self.open(target, ConnectionKind::Own).await?;
        let answer = self.ask_readyz(target, &connection).await?;
        Ok((connection, read_readyz(&answer)?))
    }

    pub async fn ask_readyz(
        &self,
        target: &Target,
        connection: &Connection,
    ) -> Result<Answer, SendError> {
        let check = async {
            let mut request = json_request(Method::GET, "/readyz", None)?;
            self.credentials().sign(request.headers_mut()).await?;
            let answer = Answer::read(connection.send(request).await?).await?;
            self.credentials.note_status(answer.status);
            if answer.status != StatusCode::UNAUTHORIZED {
                return Ok(answer);
            }
            // Our credentials are bad, but callers' own may still work.
            let anonymous = self.route(target, ConnectionKind::NoCertificate);
            let request = json_request(Method::GET, "/readyz", None)?;
            Answer::read(send_http1(&anonymous, request).await?).await
        };
        timeout(self.ping_interval.max(MIN_READYZ_TIMEOUT), check)
            .await
            .unwrap_or_else(|_| Err(SendError::NotSent("/readyz did not answer".into())))
    }
}
