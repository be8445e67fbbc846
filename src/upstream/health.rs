//! Finding the apiservers' addresses, and checking the health of each.

use std::{path::PathBuf, sync::Arc, time::Duration};

use http::{StatusCode, Uri};
use tokio::{
    net::lookup_host,
    time::{Instant, sleep, sleep_until},
};
use tracing::warn;

use super::{
    Connection, Credentials, Endpoints, Health, Target,
    connector::Connector,
    directory::Directory,
    endpoint::{Checkup, Endpoint},
    readiness::read_readyz,
};
use crate::{
    file_follower::{FileFollower, FileNews},
    retry::Backoff,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct HealthChecker {
    pub endpoints: Arc<Endpoints>,
    pub connector: Connector,
    pub urls: Vec<Uri>,
    pub directory: Option<PathBuf>,
    pub probe_interval: Duration,
}

impl HealthChecker {
    /// Reads the published file and resolves the names at each interval, for ever.
    pub async fn follow_addresses(&self, interval: Duration) {
        let path = self.directory.clone();
        let mut follower = FileFollower::new(interval, move |files_read| {
            let Some(path) = &path else { return Ok(Vec::new()) };
            files_read.add(path);
            Directory::read(path)?.targets()
        });
        let mut published = Vec::new();
        let mut news = follower.look().await;
        loop {
            match news {
                FileNews::Loaded(targets) => published = targets,
                FileNews::Broken(problem) => warn!("keeping the known apiservers: {problem}"),
                FileNews::Nothing => {}
            }
            let targets = self.resolve_all(&published).await;
            self.replace_endpoints(&targets);
            news = follower.next_look().await;
        }
    }

    async fn resolve_all(&self, published: &[Target]) -> Vec<Target> {
        let credentials = self.connector.credentials();
        let mut given = Vec::from_iter(self.urls.iter().cloned().map(Target::new));
        given.extend_from_slice(published);
        if given.is_empty() && self.directory.is_none() {
            given.push(Target::new(credentials.server.clone()));
        }
        let known = self.endpoints.all();
        let mut targets = Vec::new();
        for given in given {
            for target in resolve(given, &credentials, &known).await {
                if !targets.contains(&target) {
                    targets.push(target);
                }
            }
        }
        targets
    }

    /// Each new address gets a task that checks it until it is removed.
    fn replace_endpoints(&self, targets: &[Target]) {
        let old = self.endpoints.all();
        let mut endpoints = Vec::new();
        let mut added = Vec::new();
        for target in targets {
            if let Some(known) = old.iter().find(|endpoint| endpoint.target == *target) {
                endpoints.push(known.clone());
                continue;
            }
            let endpoint = Arc::new(Endpoint::new(target.clone()));
            endpoints.push(endpoint.clone());
            added.push(endpoint);
        }
        self.endpoints.replace(endpoints);
        for endpoint in old.iter().filter(|endpoint| !targets.contains(&endpoint.target)) {
            endpoint.removed.cancel();
        }
        for endpoint in added {
            let checker = self.clone();
            tokio::spawn(async move {
                endpoint.removed.run_until_cancelled(checker.follow(&endpoint)).await
            });
        }
    }

    async fn follow(&self, endpoint: &Endpoint) {
        let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
        loop {
            match self.connector.open_own(&endpoint.target).await {
                Ok((connection, checkup)) => {
                    self.endpoints.set_health(endpoint, checkup);
                    backoff.reset();
                    let started = Instant::now();
                    self.until_suspect(endpoint, &connection).await;
                    self.endpoints.set_health(endpoint, Checkup::PENDING);
                    // An apiserver that closes each connection at once must not make this loop spin.
                    sleep_until(started + FIRST_RETRY).await;
                }
                Err(error) => {
                    self.endpoints.set_health(endpoint, Checkup::down(&error));
                    backoff.pause().await;
                }
            }
        }
    }

    /// Done when a check gets no usable answer, the connection closes, or a request could not connect.
    async fn until_suspect(&self, endpoint: &Endpoint, connection: &Connection) {
        let checks = async {
            loop {
                let is_ready = endpoint.health() == Health::Up;
                sleep(if is_ready { self.probe_interval } else { LAST_RETRY }).await;
                endpoint.shrink_pools();
                let Ok(answer) = self.connector.ask_readyz(&endpoint.target, connection).await
                else {
                    break;
                };
                match read_readyz(&answer) {
                    Ok(checkup) => self.endpoints.set_health(endpoint, checkup),
                    // It is the same process as before, and only busy.
                    Err(_) if answer.status == StatusCode::TOO_MANY_REQUESTS => {}
                    Err(_) => break,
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
}

/// A target for each address of a URL. While DNS fails, the known addresses stand.
async fn resolve(
    unresolved: Target,
    credentials: &Credentials,
    known: &[Arc<Endpoint>],
) -> Vec<Target> {
    let url = &unresolved.url.clone();
    if credentials.proxy.is_some() || unresolved.address.is_some() {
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
