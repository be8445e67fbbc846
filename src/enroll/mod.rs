//! An installation of the chart: enrolling agents, repairing them and giving them back, and what the
//! commands see of it.
//!
//! One program keeps our CA and the certificates, publishes the addresses, answers the admission
//! webhook, and deletes enrolled pods that must go. It has its own Deployment and account, because
//! the replicas face every agent and must not hold that power. All its state is in the cluster, so
//! it can be stopped at any moment.
//!
//! Each decision is a function without I/O: [`decision`], [`repair::plan`] and [`give_back::plan`].

mod addresses;
mod certificates;
mod cni_config;
mod decision;
mod edits;
mod facts;
mod fleet;
pub mod give_back;
mod health;
mod installation;
mod kube_proxy;
mod names;
pub mod off_switch;
mod placement;
mod pod_ports;
mod port;
mod publish;
mod redirect;
mod repair;
mod service;
mod sightings;
mod skip;
mod state;
pub mod survey;
#[cfg(test)]
mod tests;
mod watched;
mod webhook;
mod workload;
mod writes;

use std::{collections::BTreeSet, io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use prometheus_client::registry::Registry;
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use self::{
    fleet::WatchedFleet, health::EnrollHealth, port::EnrollPort, publish::Publisher,
    repair::Repairer,
};
pub use self::{
    installation::{Installation, within},
    names::REPLICA_SELECTOR,
    pod_ports::PodPorts,
    state::{PodState, port_of},
};
use crate::{retry::Backoff, server::StopSignals};

/// Less than the chart's minReadySeconds, after which the predecessor is stopped.
const MAX_TIME_TO_TAKE_OVER: Duration = Duration::from_secs(6);

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs until a signal comes.
pub async fn run(installation: Installation, listen: SocketAddr, interval: Duration) -> Result<()> {
    let mut stop = StopSignals::listen()?;
    let mut registry = Registry::with_prefix("levee_enroll");
    let health = EnrollHealth::new(&mut registry);
    let fleet = Arc::new(WatchedFleet::start(&installation));
    let port = EnrollPort::new(installation.clone(), fleet.clone(), health.clone(), registry);
    let repairer = Repairer { installation: &installation, fleet: &fleet, health: &health };

    let publish = async {
        let mut publisher = Publisher::new(&installation);
        // A new installation's objects appear within moments, and its relays wait for us.
        let mut backoff = Backoff::new(interval / 10, interval / 5);
        loop {
            let published = publish_once(&mut publisher, &fleet, &health, &port).await;
            health.note("publish certificates and addresses", published.err());
            let has_worked = health.certificates.load().is_some();
            if has_worked {
                sleep(interval).await;
            } else {
                backoff.pause().await;
            }
        }
    };
    let serve = async {
        let listener = take_port(listen, &health).await?;
        info!(listen = %listener.local_addr()?, "serving");
        port.serve(listener).await;
        Ok(())
    };
    tokio::select! {
        ended = serve => ended,
        () = publish => Ok(()),
        () = service::follow(&installation, &fleet, &health, interval) => Ok(()),
        () = repairer.run() => Ok(()),
        () = give_back::follow(&installation, &fleet, &health, interval) => Ok(()),
        () = stop.next() => Ok(()),
    }
}

async fn publish_once(
    publisher: &mut Publisher<'_>,
    fleet: &WatchedFleet,
    health: &EnrollHealth,
    port: &EnrollPort,
) -> Result<()> {
    let fleet = fleet.current().unwrap_or_default();
    let namespaces = BTreeSet::from_iter(fleet.enrolled().map(|pod| pod.namespace.clone()));
    let service_address = *health.service_address.lock();
    let published = publisher.publish(namespaces, service_address).await?;
    port.use_authority(&published.certificates.authority)?;
    health.certificates.store(Some(Arc::new(published.certificates)));
    published.problem.map_or(Ok(()), Err)
}

/// Our predecessor may have the port, if only one node can hold us. It then answers our health checks, and
/// will be stopped on the strength of that. So we must show that we work, or exit.
async fn take_port(address: SocketAddr, health: &EnrollHealth) -> Result<TcpListener> {
    if let Some(listener) = bind_if_free(address).await? {
        return Ok(listener);
    }
    let works = async {
        while health.certificates.load().is_none() {
            sleep(POLL_INTERVAL).await;
        }
    };
    if timeout(MAX_TIME_TO_TAKE_OVER, works).await.is_err() {
        let problems = health.problems().join("; ");
        bail!("{address} is taken, and we do not work yet, so we leave it be: {problems}");
    }
    warn!(%address, "waiting for the port; if no older `enroll` has it, change enroll.webhookPort");
    loop {
        sleep(POLL_INTERVAL).await;
        if let Some(listener) = bind_if_free(address).await? {
            return Ok(listener);
        }
    }
}

async fn bind_if_free(address: SocketAddr) -> Result<Option<TcpListener>> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        bound => bound.map(Some).with_context(|| format!("--listen: cannot listen on {address}")),
    }
}
