//! Keeping the set of endpoints, their health and our credentials up to date.

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode, Uri};
use tokio::{
    net::lookup_host,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    Answer, Connection, Credentials, Health, Lane, SendError, Target, Upstream,
    connection::send_alone, endpoint::Endpoint, json_request,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(1);

impl Upstream {
    /// Follows the credential files and the upstreams' addresses, for ever.
    pub async fn run(self: Arc<Self>) {
        loop {
            self.refresh_endpoints().await;
            let refused =
                timeout(self.settings.reload_interval, self.unauthorized.notified()).await.is_ok();
            self.reload_credentials(refused).await;
            if refused {
                sleep(LAST_RETRY.min(self.settings.reload_interval)).await;
            }
        }
    }

    /// Opens a connection of our own, and has it pass `/readyz`. An apiserver that is starting may
    /// not know its roles or CRDs yet, and would answer 403 or 404.
    pub(super) async fn open_ready(&self, endpoint: &Endpoint) -> Result<Connection, SendError> {
        let connection = self.open(endpoint, Lane::Own).await?;
        self.check_ready(endpoint, &connection).await?;
        Ok(connection)
    }

    /// Stops using an endpoint until it has passed a new check.
    pub(super) fn doubt(&self, endpoint: &Endpoint) {
        if endpoint.health() == Health::Up {
            self.set_health(endpoint, Health::Checking, None);
            endpoint.recheck.notify_one();
        }
    }

    async fn check_ready(
        &self,
        endpoint: &Endpoint,
        connection: &Connection,
    ) -> Result<(), SendError> {
        let check = async {
            let credentials = self.credentials.load_full();
            let mut request = json_request(Method::GET, "/readyz", None)?;
            credentials.sign(request.headers_mut()).await?;
            let mut answer = Answer::read(connection.send(request).await?).await?;
            self.note_own(answer.status);
            if answer.status == StatusCode::UNAUTHORIZED {
                // Our credentials are bad, but callers' own may still work.
                let request = json_request(Method::GET, "/readyz", None)?;
                answer = Answer::read(
                    send_alone(&endpoint.target, &credentials, Lane::Bare, request).await?,
                )
                .await?;
            }
            let problem = || SendError::NotSent(format!("/readyz answered {}", answer.describe()));
            answer.status.is_success().then_some(()).ok_or_else(problem)
        };
        timeout(self.ping_interval(), check)
            .await
            .unwrap_or_else(|_| Err(SendError::NotSent("/readyz did not answer".into())))
    }

    async fn monitor(&self, endpoint: &Endpoint) {
        let mut retry = FIRST_RETRY;
        loop {
            match self.open_ready(endpoint).await {
                Ok(connection) => {
                    self.set_health(endpoint, Health::Up, None);
                    retry = FIRST_RETRY;
                    let started = Instant::now();
                    self.until_in_doubt(endpoint, &connection).await;
                    self.set_health(endpoint, Health::Checking, None);
                    tokio::time::sleep_until(started + FIRST_RETRY).await;
                }
                Err(error) => {
                    self.set_health(endpoint, Health::Down, Some(error.to_string()));
                    sleep(retry).await;
                    retry = LAST_RETRY.min(retry * 2);
                }
            }
        }
    }

    async fn until_in_doubt(&self, endpoint: &Endpoint, connection: &Connection) {
        let checks = async {
            loop {
                sleep(self.settings.probe_interval).await;
                endpoint.shrink_pools();
                if self.check_ready(endpoint, connection).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            () = checks => {}
            // This tells us of a killed apiserver before any request could reach its successor.
            () = connection.closed() => {}
            () = endpoint.recheck.notified() => {}
        }
    }

    fn set_health(&self, endpoint: &Endpoint, health: Health, problem: Option<String>) {
        let name = &endpoint.target;
        match (endpoint.set_health(health, problem.clone()), health) {
            (Health::Down, Health::Up) => info!(endpoint = %name, "apiserver is ready"),
            (Health::Up | Health::Checking, Health::Down) => {
                warn!(endpoint = %name, problem, "apiserver is down")
            }
            _ => {}
        }
        self.publish_health();
    }

    fn publish_health(&self) {
        self.health.send_if_modified(|health| {
            let best = self
                .endpoints
                .load()
                .iter()
                .map(|endpoint| endpoint.health())
                .min()
                .unwrap_or(Health::Down);
            std::mem::replace(health, best) != best
        });
    }

    async fn refresh_endpoints(self: &Arc<Self>) {
        let (credentials, old) = (self.credentials.load_full(), self.endpoints.load_full());
        let default = std::slice::from_ref(&credentials.server);
        let mut targets = Vec::new();
        for url in if self.settings.urls.is_empty() { default } else { &self.settings.urls } {
            for target in resolve(url, &credentials, &old).await {
                if !targets.contains(&target) {
                    targets.push(target);
                }
            }
        }
        let mut added = Vec::new();
        let endpoints = targets.iter().map(|target| {
            old.iter().find(|endpoint| endpoint.target == *target).cloned().unwrap_or_else(|| {
                let endpoint = Arc::new(Endpoint::new(target.clone()));
                added.push(endpoint.clone());
                endpoint
            })
        });
        self.endpoints.store(Arc::new(endpoints.collect()));
        old.iter()
            .filter(|endpoint| !targets.contains(&endpoint.target))
            .for_each(|e| e.retired.cancel());
        self.publish_health();
        for endpoint in added {
            let upstream = self.clone();
            tokio::spawn(async move {
                endpoint.retired.run_until_cancelled(upstream.monitor(&endpoint)).await
            });
        }
    }

    async fn reload_credentials(&self, refused: bool) {
        let (current, source) = (self.credentials.load_full(), self.settings.source.clone());
        let reload = move || {
            let outdated = !current.stamp.is_current() || (refused && current.has_plugin);
            outdated.then(|| Credentials::load(&source))
        };
        match spawn_blocking(reload).await {
            Ok(Some(Ok(credentials))) => {
                info!("reloaded the upstream credentials");
                self.credentials.store(Arc::new(credentials));
            }
            Ok(Some(Err(error))) => warn!("keeping the old upstream credentials: {error:#}"),
            _ if refused => warn!("the apiserver answers 401 to our own credentials; renew them"),
            _ => {}
        }
    }
}

/// A target for each address of a URL. While DNS fails, the known addresses stand.
async fn resolve(url: &Uri, credentials: &Credentials, known: &[Arc<Endpoint>]) -> Vec<Target> {
    let unresolved = Target::new(url.clone());
    if credentials.proxy.is_some() {
        return vec![unresolved];
    }
    let mut targets: Vec<_> = match lookup_host(unresolved.host_and_port()).await {
        Ok(addresses) => {
            addresses.map(|address| Target { url: url.clone(), address: Some(address) }).collect()
        }
        Err(_) => {
            known.iter().map(|endpoint| endpoint.target.clone()).filter(|t| t.url == *url).collect()
        }
    };
    if targets.is_empty() {
        // Dialling it fails with the resolver's error, which the status page then shows.
        targets.push(unresolved);
    }
    targets
}
