//! A mirror's own way to one apiserver.

use std::sync::Arc;

use http::{Method, Request, Response, header};
use tokio::sync::Mutex;

use super::{
    Connection, ConnectionKind, Endpoints, OwnTraffic, SendError, Target,
    credential_store::CredentialStore,
    endpoint::{Endpoint, Load},
    endpoints::RESENDS,
};
use crate::http::Body;

/// A mirror's probes share a connection with its watch, so an answered probe shows that the watch's
/// connection is alive. And no other mirror's fill can delay its events.
///
/// After a GOAWAY, new requests go on a new connection, while open responses stay on the old one.
pub struct Link {
    endpoints: Arc<Endpoints>,
    credentials: Arc<CredentialStore>,
    traffic: Arc<OwnTraffic>,
    endpoint: Arc<Endpoint>,
    /// Held while it is replaced, so that requests share the next one.
    current: Mutex<NumberedConnection>,
    _load: Load,
}

/// Which of a link's connections carried a response.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionNumber(pub u64);

#[derive(Clone)]
struct NumberedConnection {
    number: ConnectionNumber,
    connection: Arc<Connection>,
}

impl ConnectionNumber {
    pub fn of(response: &Response<Body>) -> Self {
        response.extensions().get().copied().unwrap_or_default()
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Link {
    pub(super) fn new(
        endpoints: Arc<Endpoints>,
        credentials: Arc<CredentialStore>,
        traffic: Arc<OwnTraffic>,
        endpoint: Arc<Endpoint>,
        connection: Connection,
    ) -> Self {
        let number = ConnectionNumber::default();
        let current = Mutex::new(NumberedConnection { number, connection: Arc::new(connection) });
        Self { endpoints, credentials, traffic, current, _load: endpoint.load(), endpoint }
    }

    pub fn apiserver(&self) -> &Target {
        &self.endpoint.target
    }

    pub async fn is_http2(&self) -> bool {
        self.current.lock().await.connection.is_http2()
    }

    /// Done when its apiserver has stopped being ready, and another is. One that has lost etcd keeps
    /// its watches open, and silent.
    pub async fn until_bettered(&self) {
        self.endpoints.until_bettered(&self.endpoint).await;
    }

    pub async fn get(&self, path: &str, accept: &str) -> Result<Response<Body>, SendError> {
        let mut resends = 0;
        loop {
            let request = Request::get(path).header(header::ACCEPT, accept).body(Body::empty());
            let mut request = request.map_err(|error| SendError::not_sent(&error))?;
            self.credentials.current().sign(request.headers_mut()).await?;
            let NumberedConnection { number, connection } = self.current.lock().await.clone();
            match connection.send(request).await {
                Ok(mut response) => {
                    self.credentials.note_status(response.status());
                    response.extensions_mut().insert(number);
                    let response = self.traffic.count(&Method::GET, response);
                    return Ok(response.map(|body| body.holding(connection)));
                }
                Err(SendError::NotSent(_)) if resends < RESENDS => self.replace(number).await?,
                Err(error) => return Err(error),
            }
            resends += 1;
        }
    }

    /// Does nothing if another request has already replaced that connection.
    async fn replace(&self, closed: ConnectionNumber) -> Result<(), SendError> {
        let mut current = self.current.lock().await;
        if current.number == closed {
            let connection = self.endpoints.open(&self.endpoint, ConnectionKind::Own).await?;
            *current =
                NumberedConnection { number: closed.next(), connection: Arc::new(connection) };
        }
        Ok(())
    }
}
