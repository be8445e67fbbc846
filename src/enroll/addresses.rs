//! Finding the addresses to publish: those of the replicas, the apiservers and ourselves.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::select_ok;
use k8s_openapi::api::{core::v1::Pod, discovery::v1::EndpointSlice};
use kube::api::ListParams;
use tokio::time::Instant;

use super::{
    Installation,
    installation::EnrolmentSettings,
    sightings::Sightings,
    state::{has_ended, port_of},
};
use crate::{
    tls::relay_link::SERVICE_NAME,
    upstream::{
        ConnectionKind, Credentials,
        client::OrCannot,
        directory::{Directory, PublishedApiserver, Replica},
    },
};

#[derive(Default)]
pub struct Addresses {
    sightings: Sightings,
}

impl Addresses {
    /// `old` is what is published now. The error that may come with the directory says why it does
    /// not follow the settings.
    pub async fn find(
        &mut self,
        installation: &Installation,
        settings: &EnrolmentSettings,
        cluster_ca: &str,
        old: Option<Directory>,
    ) -> Result<(Directory, Option<anyhow::Error>)> {
        let old = old.unwrap_or_default().apiservers;
        let mut directory = Directory {
            replicas: replicas(installation, settings).await?,
            enroll: own_address(installation).await?,
            ..Directory::default()
        };
        let mut problem = None;
        if !settings.upstreams.is_empty() {
            let given = settings.upstreams.iter();
            let given = Vec::from_iter(
                given.map(|url| PublishedApiserver { url: url.clone(), address: None }),
            );
            // A typo must not replace the addresses that every relay falls back to.
            if given != old {
                problem = reach_any(&given, cluster_ca).await.err();
            }
            directory.apiservers = if problem.is_none() { given } else { old.clone() };
        }
        if directory.apiservers.is_empty() {
            self.follow_the_service(installation, old).await?;
            directory.apiservers = self.sightings.all();
            directory.departed = self.sightings.departed();
        }
        Ok((directory, problem))
    }

    async fn follow_the_service(
        &mut self,
        installation: &Installation,
        published: Vec<PublishedApiserver>,
    ) -> Result<()> {
        if self.sightings.is_empty() {
            self.sightings.note(published, Instant::now());
        }
        let endpoints = endpoints_of(installation, "default", "kubernetes").await?;
        let present =
            endpoints.into_iter().map(|ServiceEndpoint { address, .. }| PublishedApiserver {
                // Every apiserver's certificate has this name, while few have its address.
                url: format!("https://{SERVICE_NAME}:{}", address.port()),
                address: Some(address),
            });
        self.sightings.note(present, Instant::now());
        ensure!(
            !self.sightings.is_empty(),
            "the `kubernetes` Service has no addresses; set `upstreams`"
        );
        Ok(())
    }
}

/// Done as soon as one of them has completed a handshake. It sends no credential.
async fn reach_any(apiservers: &[PublishedApiserver], cluster_ca: &str) -> Result<()> {
    let reach = async |apiserver: &PublishedApiserver| {
        let target = apiserver.target()?;
        let credentials = Credentials::trusting(target.url.clone(), cluster_ca)?;
        let dialled = target.dial(&credentials, ConnectionKind::NoCertificate, &["h2"]).await;
        dialled.map(drop).map_err(|error| anyhow!("{target}: {error}"))
    };
    let reached = select_ok(apiservers.iter().map(|apiserver| Box::pin(reach(apiserver)))).await;
    reached.map(drop).context("`upstreams` is not in force, since none of them can be reached")
}

/// Ready or not: each relay judges that for itself.
async fn replicas(
    installation: &Installation,
    settings: &EnrolmentSettings,
) -> Result<Vec<Replica>> {
    let params = ListParams::default().labels(&settings.replica_selector).match_any();
    let pods = installation.own::<Pod>().list(&params).await.or_cannot("list the replicas")?;
    let replicas = BTreeSet::from_iter(pods.iter().filter_map(replica_in));
    Ok(Vec::from_iter(replicas))
}

pub fn replica_in(pod: &Pod) -> Option<Replica> {
    let status = pod.status.as_ref().filter(|_| !has_ended(pod))?;
    let host = status.pod_ip.as_ref()?.parse().ok()?;
    let address = SocketAddr::new(host, port_of(pod, "https")?);
    Some(Replica { name: pod.spec.as_ref()?.node_name.clone()?, address })
}

/// While one `enroll` replaces another, both must choose the same: the lowest that is ready.
async fn own_address(installation: &Installation) -> Result<Option<SocketAddr>> {
    let service = installation.named("enroll");
    let endpoints = endpoints_of(installation, &installation.namespace, &service).await?;
    let best = endpoints.iter().min_by_key(|endpoint| (!endpoint.is_ready, endpoint.address));
    Ok(best.map(|endpoint| endpoint.address))
}

pub struct ServiceEndpoint {
    pub address: SocketAddr,
    is_ready: bool,
}

/// For a Service that has one port.
pub async fn endpoints_of(
    installation: &Installation,
    namespace: &str,
    service: &str,
) -> Result<Vec<ServiceEndpoint>> {
    let params = ListParams::default().labels(&format!("kubernetes.io/service-name={service}"));
    let slices = installation.api_in::<EndpointSlice>(namespace).list(&params.match_any()).await;
    let mut endpoints = Vec::new();
    for slice in slices.or_cannot(format!("list the endpoints of {namespace}/{service}"))? {
        let port = slice.ports.iter().flatten().find_map(|port| port.port?.try_into().ok());
        let Some(port) = port else { continue };
        for endpoint in slice.endpoints {
            let is_ready = endpoint.conditions.and_then(|known| known.ready) != Some(false);
            for host in endpoint.addresses.iter().filter_map(|host| host.parse().ok()) {
                endpoints.push(ServiceEndpoint { address: SocketAddr::new(host, port), is_ready });
            }
        }
    }
    Ok(endpoints)
}
