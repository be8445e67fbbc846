//! Enrolment: pointing agents at their node's relay as their pods are created, and giving them back.
//!
//! One program keeps our CA and the certificates, publishes the addresses, and answers the admission
//! webhook. It has its own Deployment and account, because the replicas face every agent and must not
//! hold that power. All its state is in the cluster, so it can be stopped at any moment.

mod api;
mod certificates;
mod decision;
mod give_back;
mod installation;
mod kube_proxy;
mod pod;
mod publish;
mod sightings;
mod survey;
#[cfg(test)]
mod tests;
mod webhook;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::sleep;
use tracing::{info, warn};

pub use self::{api::Api, installation::Installation, survey::Survey};
use self::{publish::Publisher, webhook::Webhook};
use crate::server::{self, StopSignals};

/// Runs until a signal comes.
pub async fn run(installation: Installation, listen: SocketAddr, interval: Duration) -> Result<()> {
    let (listener, mut stop) = (server::bind(listen, "--listen")?, StopSignals::listen()?);
    info!(listen = %listener.local_addr()?, "serving");
    let webhook = Arc::new(Webhook::new(installation.clone()));
    let publish = async {
        let mut publisher = Publisher::new(&installation, &webhook);
        loop {
            if let Err(error) = publisher.publish().await {
                warn!("cannot publish certificates and addresses: {error:#}");
            }
            sleep(interval).await;
        }
    };
    tokio::select! {
        () = publish => {}
        () = webhook.clone().serve(listener) => {}
        () = stop.next() => {}
    }
    Ok(())
}
