//! The relay: a node's way to the replicas, and to the apiservers while no replica answers.
//!
//! Agents take one URL, trust one CA, and never fall back. The relay gives them all three on
//! loopback. It ends their TLS, opens its own, and copies bytes. It parses no HTTP and has no
//! credential, so whatever an agent sends arrives as that agent's own.

mod connection;
mod metrics;
mod peers;
mod router;

use std::{future::ready, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::{Response, StatusCode};
use prometheus_client::registry::Registry;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use self::{metrics::Metrics, peers::Peers, router::Router};
use crate::{
    http::{
        Body,
        simple::{TEXT, metrics_page, respond, serve_plain},
    },
    server::{self, StopSignals},
    tls::files,
};

/// A node has a few agents, and a few short-lived processes for each pod that is starting.
const MAX_CONNECTIONS: usize = 2048;

/// Less than the chart's minReadySeconds, after which the predecessor is stopped.
const MAX_TIME_TO_TAKE_OVER: Duration = Duration::from_secs(6);

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub node_name: String,
    /// Where the published ConfigMap is mounted.
    pub directory: PathBuf,
    /// Where the relay's own Secret is mounted.
    pub tls_dir: PathBuf,
    pub reload_interval: Duration,
    /// Within this time, connections leave for a better route.
    pub return_time: Duration,
}

struct Relay {
    settings: Settings,
    peers: watch::Sender<Arc<Peers>>,
    router: Router,
    metrics: Metrics,
    stopping: CancellationToken,
}

/// Relays until a signal comes and every connection has had a quiet moment to end in.
pub async fn run(settings: Settings) -> Result<()> {
    let peers = watch::Sender::new(Arc::new(Peers::load(&settings)?));
    let (mut stop, mut registry) = (StopSignals::listen()?, Registry::with_prefix("levee_relay"));
    let metrics = Metrics::new(&mut registry);
    let router = Router::new(settings.node_name.clone(), peers.subscribe(), metrics.clone());
    let relay =
        Arc::new(Relay { settings, peers, router, metrics, stopping: CancellationToken::new() });

    let connections = TaskTracker::new();
    tokio::select! {
        ended = relay.listen(registry, &connections) => ended?,
        () = relay.router.run() => {}
        () = relay.follow_files() => {}
        () = stop.next() => {}
    }
    relay.stopping.cancel();
    connections.close();
    tokio::select! {
        () = connections.wait() => {}
        () = stop.next() => {}
    }
    Ok(())
}

impl Relay {
    async fn listen(self: &Arc<Self>, registry: Registry, connections: &TaskTracker) -> Result<()> {
        // Beside a working predecessor, we would take half of its new connections, and it would answer
        // our probes. So we must show that we work, or exit.
        if TcpStream::connect(self.settings.listen).await.is_ok() {
            let works = async {
                while !self.router.reaches_anything() {
                    sleep(Duration::from_millis(50)).await;
                }
            };
            timeout(MAX_TIME_TO_TAKE_OVER, works).await.ok().context(
                "this relay reaches no replica and no apiserver, so it leaves the port to the one that is running",
            )?;
        }
        let listener = server::bind_shared(self.settings.listen, "--listen")?;
        let admin_listener = server::bind_shared(self.settings.admin_listen, "--admin-listen")?;
        info!(listen = %listener.local_addr()?, admin = %admin_listener.local_addr()?, "serving");
        let (admin, registry) = (self.clone(), Arc::new(registry));
        tokio::join!(
            self.accept(listener, connections),
            serve_plain(admin_listener, move |request, _| ready(
                admin.answer(request.uri().path(), &registry)
            )),
        );
        Ok(())
    }

    async fn accept(self: &Arc<Self>, listener: TcpListener, connections: &TaskTracker) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((tcp, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let relay = self.clone();
            connections.spawn(async move { (relay.serve(tcp).await, place).0 });
        }
    }

    async fn follow_files(&self) {
        loop {
            sleep(self.settings.reload_interval).await;
            let (settings, old) = (self.settings.clone(), self.peers.borrow().clone());
            let reload =
                move || (!old.files_read.is_current()).then(|| Peers::load(&settings)).transpose();
            match files::off_thread(reload).await {
                Ok(Some(peers)) => {
                    info!(
                        replicas = peers.replicas.len(),
                        apiservers = peers.apiservers.len(),
                        "reloaded"
                    );
                    self.peers.send_replace(Arc::new(peers));
                }
                Ok(None) => {}
                Err(error) => warn!("keeping the old addresses and certificates: {error:#}"),
            }
        }
    }

    fn answer(&self, path: &str, registry: &Registry) -> Response<Body> {
        match path {
            "/readyz" if !self.router.reaches_anything() => respond(
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                "it reaches no replica and no apiserver\n",
            ),
            "/livez" | "/readyz" => respond(StatusCode::OK, TEXT, "ok\n"),
            "/metrics" => metrics_page(registry),
            _ => respond(StatusCode::NOT_FOUND, TEXT, "not found\n"),
        }
    }
}
