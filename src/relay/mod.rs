//! The relay: a node's way to the replicas, and to the apiservers while no replica answers.
//!
//! Agents take one URL, trust one CA, and never fall back. The relay gives them all three on
//! loopback. It ends their TLS, opens its own, and copies bytes. It parses none of their HTTP and has
//! no credential, so whatever an agent sends arrives as that agent's own.

mod admin_port;
mod agent_port;
mod apiservers;
mod complaints;
mod fallback;
mod metrics;
mod mounts;
mod peers;
mod route;
mod router;
mod sockets;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use prometheus_client::registry::Registry;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tracing::info;

use self::{
    admin_port::AdminPort, agent_port::AgentPort, metrics::RelayMetrics, mounts::Mounts,
    router::NodeRouter,
};
use crate::server::{self, StopSignals};

/// Less than the chart's minReadySeconds, after which the predecessor is stopped.
const MAX_TIME_TO_TAKE_OVER: Duration = Duration::from_secs(6);

#[derive(Clone, Debug)]
pub struct RelaySettings {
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
    pub max_connections: usize,
}

/// Relays until a signal comes and every connection has had a quiet moment to end in.
pub async fn run(settings: RelaySettings) -> Result<()> {
    let mounts = Mounts::load(settings.clone())?;
    let mut stop = StopSignals::listen()?;
    let mut registry = Registry::with_prefix("levee_relay");
    let metrics = RelayMetrics::new(&mut registry);
    let router =
        NodeRouter::new(settings.node_name.clone(), mounts.peers.subscribe(), metrics.clone());
    let router = Arc::new(router);
    let agents = AgentPort::new(&settings, router.clone(), mounts.own.subscribe(), metrics.clone());
    let admin =
        AdminPort { router: router.clone(), own: mounts.own.subscribe(), metrics, registry };

    // These two go on after the signal, for the connections that are still being opened.
    tokio::spawn(async move { mounts.follow().await });
    tokio::spawn({
        let router = router.clone();
        async move { router.run().await }
    });

    tokio::select! {
        allowed = until_fit_to_take_over(settings.listen, &router) => allowed?,
        () = stop.next() => return Ok(()),
    }
    let listener = server::bind_shared(settings.listen, "--listen")?;
    let admin_listener = server::bind_shared(settings.admin_listen, "--admin-listen")?;
    info!(listen = %listener.local_addr()?, admin = %admin_listener.local_addr()?, "serving");
    tokio::select! {
        () = agents.accept(&listener) => {}
        () = admin.serve(admin_listener) => {}
        () = stop.next() => {}
    }
    // A second signal cuts the wait short.
    tokio::select! {
        () = agents.close(listener) => {}
        () = stop.next() => {}
    }
    Ok(())
}

/// Beside a working predecessor, we would take half of its new connections, and it would answer our
/// health checks. So we must show that we work, or exit.
async fn until_fit_to_take_over(listen: SocketAddr, router: &NodeRouter) -> Result<()> {
    let works = async {
        let has_predecessor = TcpStream::connect(listen).await.is_ok();
        while has_predecessor && !router.has_reached_anything() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    // The connection above never completes if the predecessor hangs with a full backlog.
    let is_in_time = timeout(MAX_TIME_TO_TAKE_OVER, works).await.is_ok();
    ensure!(
        is_in_time || router.has_reached_anything(),
        "this relay reaches no replica and no apiserver, so it leaves the port to the one that is running"
    );
    Ok(())
}
