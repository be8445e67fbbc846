//! The apiservers: finding them, choosing one, and talking to it as the right identity.
//!
//! From the bottom up: a [`Network`] carries bytes, a [`Connector`](connector::Connector) opens
//! connections with the current credentials, and [`Endpoints`] knows which apiservers are healthy
//! and sends requests to them. [`OwnClient`] does that as the proxy, and [`Forwarder`] as a caller.

mod answer;
mod assertion;
pub mod client;
mod connection;
mod connector;
mod credential_store;
pub mod credentials;
mod dial;
pub mod directory;
mod endpoint;
mod endpoints;
mod forward;
mod health;
pub mod kubeconfig;
mod link;
mod own;
mod own_traffic;
mod pinned;
mod pool;
mod readiness;
mod resend;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use http::Uri;

#[cfg(test)]
pub use self::dial::{Route, Transport};
pub use self::{
    answer::{Answer, json_request},
    assertion::{Asserter, FrontProxyHeaders},
    connection::{Connection, SendError},
    credentials::{ConnectionKind, Credentials},
    dial::{Io, Network, Target, TlsOverTcp, configure_socket},
    endpoint::Health,
    endpoints::{Endpoints, Preference},
    forward::{ForwardError, Forwarder, Sender},
    link::{ConnectionNumber, Link},
    own::OwnClient,
    own_traffic::OwnTraffic,
};
use self::{connector::Connector, credential_store::CredentialStore, health::HealthChecker};

#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    pub source: credentials::CredentialSource,
    /// With neither of these, the kubeconfig's server is used.
    pub urls: Vec<Uri>,
    pub directory: Option<PathBuf>,
    /// How often links are checked, and how long a check may take.
    pub probe_interval: Duration,
    /// How often files are read and names resolved.
    pub reload_interval: Duration,
}

/// The parts of this module, connected to each other. Each user takes the part that it needs.
#[derive(Clone)]
pub struct Upstream {
    pub endpoints: Arc<Endpoints>,
    pub own: OwnClient,
    pub asserter: Arc<Asserter>,
    pub forwarder: Forwarder,
    credentials: Arc<CredentialStore>,
    health_checker: HealthChecker,
    source: credentials::CredentialSource,
    reload_interval: Duration,
}

impl Upstream {
    /// Nothing is dialled until [`Self::run`].
    pub fn new(
        settings: UpstreamSettings,
        credentials: Credentials,
        network: Arc<dyn Network>,
    ) -> Self {
        let UpstreamSettings { source, urls, directory, probe_interval, reload_interval } =
            settings;
        let credentials = Arc::new(CredentialStore::new(credentials));
        let connector = Connector::new(network, credentials.clone(), probe_interval);
        let endpoints = Arc::new(Endpoints::new(connector.clone()));
        let asserter = Arc::new(Asserter::new(endpoints.clone(), credentials.clone()));
        Self {
            own: OwnClient::new(endpoints.clone(), credentials.clone(), probe_interval),
            forwarder: Forwarder::new(endpoints.clone(), asserter.clone()),
            health_checker: HealthChecker {
                endpoints: endpoints.clone(),
                connector,
                urls,
                directory,
                probe_interval,
            },
            endpoints,
            asserter,
            credentials,
            source,
            reload_interval,
        }
    }

    /// Follows the apiservers' addresses and health, and our credential files, for ever.
    pub async fn run(self) {
        tokio::join!(
            self.health_checker.follow_addresses(self.reload_interval),
            self.credentials.follow(self.source, self.reload_interval),
        );
    }
}
