//! The Service through which pods on the pod network reach us.
//!
//! It selects the replicas, and has one more EndpointSlice, of the apiservers. Those are marked as serving
//! but terminating, and kube-proxy uses such endpoints only while none is ready. So the fallback needs
//! nothing of ours to be alive. Pods ask both kinds of server for the same name, which we check.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use http::StatusCode;
use k8s_openapi::{
    api::{
        core::v1::{Pod, Service, ServicePort},
        discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Resource, ResourceExt,
    api::{ListParams, PostParams},
};
use tokio::time::{Instant, sleep};

use super::{
    Installation,
    addresses::{endpoints_of, replica_in},
    certificates::{Certificates, SigningCa},
    fleet::{Fleet, WatchedFleet},
    health::EnrollHealth,
    installation::{is_giving_back, value_in},
    names::{BUNDLE, SECOND_ADDRESS, SERVES_PODS, SERVICE_PART},
    state::PodState,
    writes::Writes,
};
use crate::{
    tls::relay_link::SERVICE_NAME,
    upstream::{
        ConnectionKind, Credentials, SendError, Target,
        client::{OrCannot, has_status},
        directory::Directory,
    },
};

const PORT_NAME: &str = "https";

/// Servers that have passed the check are checked again after this long.
const RECHECK_AFTER: Duration = Duration::from_secs(60);

/// What an enrolled pod is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceAddresses {
    pub ours: IpAddr,
    /// That of the `kubernetes` Service.
    pub second: IpAddr,
    /// Both have the same.
    pub port: i32,
}

#[derive(Default)]
struct ServiceKeeper {
    /// The last servers that all had a certificate for the name, and when they did.
    passed: Option<(Vec<Target>, Instant)>,
}

/// What the Service is made from.
struct ServiceInputs<'a> {
    certificates: &'a Certificates,
    /// The CAs that enrolled pods trust.
    bundle: &'a str,
    directory: &'a Directory,
    fleet: &'a Fleet,
}

/// Why pods cannot use the Service as it should be.
enum Obstacle {
    /// Pods must be kept from the replicas.
    Replica(anyhow::Error),
    Apiserver(anyhow::Error),
    /// A server could not be asked, which says nothing against it.
    Unreached(anyhow::Error),
}

impl ServiceAddresses {
    /// `None` until the Service has its fallback, and its servers have been checked.
    pub fn of(service: &Service) -> Option<Self> {
        let second = service.annotations().get(SECOND_ADDRESS)?.parse().ok()?;
        let (ours, port) = address_of(service)?;
        Some(Self { ours, second, port })
    }
}

/// Keeps the Service as it should be, for ever. It is made before anybody needs it, so that a restart
/// that follows the choice of an account finds it ready.
pub async fn follow(
    installation: &Installation,
    fleet: &WatchedFleet,
    health: &EnrollHealth,
    interval: Duration,
) {
    let mut keeper = ServiceKeeper::default();
    loop {
        let kept = keeper.round(installation, fleet, health).await;
        health.note("serve the pod network", kept.err());
        sleep(interval).await;
    }
}

impl ServiceKeeper {
    async fn round(
        &mut self,
        installation: &Installation,
        fleet: &WatchedFleet,
        health: &EnrollHealth,
    ) -> Result<()> {
        // The loop that publishes these says why they are missing.
        let Some(certificates) = health.certificates.load_full() else { return Ok(()) };
        let Ok(fleet) = fleet.current() else { return Ok(()) };
        let Some(published) = installation.published().await? else { return Ok(()) };
        let Some(settings) = installation.settings().await? else { return Ok(()) };
        let inputs = ServiceInputs {
            certificates: &certificates,
            bundle: value_in(&published, BUNDLE),
            directory: &serde_json::from_str(value_in(&published, Directory::ENDPOINTS))?,
            fleet: &fleet,
        };
        let writes = Writes { installation, may_create: !is_giving_back(&published) };
        let kept = self.keep(&writes, inputs, health).await;
        let is_needed = !settings.workloads.is_empty() || fleet.on_the_service().next().is_some();
        if is_needed { kept } else { Ok(()) }
    }

    /// It also fails if pods cannot be enrolled with the Service.
    async fn keep(
        &mut self,
        writes: &Writes<'_>,
        inputs: ServiceInputs<'_>,
        health: &EnrollHealth,
    ) -> Result<()> {
        let installation = writes.installation;
        let kubernetes = installation.get::<Service>("default", "kubernetes").await?;
        let (second, port) =
            kubernetes.as_ref().and_then(address_of).context("there is no `kubernetes` Service")?;
        let Some(old) = get_or_create(writes, port, inputs.directory.service).await? else {
            return Ok(());
        };
        *health.service_address.lock() = address_of(&old).map(|(address, _)| address);
        let endpoints = endpoints_of(installation, "default", "kubernetes").await?;
        let apiservers = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.address));
        write_fallback(writes, &old, &apiservers).await?;

        let obstacle = self.check(writes, &apiservers, &inputs).await?;
        let mut new = old.clone();
        match &obstacle {
            None => {
                new.annotations_mut().insert(SECOND_ADDRESS.into(), second.to_string());
                select(&mut new, &installation.name);
            }
            Some(Obstacle::Replica(_)) => {
                new.annotations_mut().remove(SECOND_ADDRESS);
                select(&mut new, "");
            }
            Some(Obstacle::Apiserver(_)) => {
                new.annotations_mut().remove(SECOND_ADDRESS);
            }
            Some(Obstacle::Unreached(_)) => {}
        }
        if new.annotations().is_empty() && old.metadata.annotations.is_none() {
            new.metadata.annotations = None;
        }
        let is_usable = ServiceAddresses::of(&new).is_some();
        writes.write(&installation.namespace, Some(old), new).await?;
        match obstacle {
            Some(obstacle) if !is_usable => Err(obstacle.into_error()),
            _ => Ok(()),
        }
    }

    async fn check(
        &mut self,
        writes: &Writes<'_>,
        apiservers: &[SocketAddr],
        inputs: &ServiceInputs<'_>,
    ) -> Result<Option<Obstacle>> {
        if let Err(distrust) = check_that_pods_trust_the_replicas(inputs) {
            return Ok(Some(Obstacle::Replica(distrust)));
        }
        let installation = writes.installation;
        let serving = format!("{SERVES_PODS}={}", installation.name);
        let serving = ListParams::default().labels(&serving).match_any();
        let pods = installation.own::<Pod>().list(&serving).await.or_cannot("list the replicas")?;
        let ready = pods.iter().filter(|pod| PodState::of(pod).is_ready()).filter_map(replica_in);
        let replicas =
            ready.map(|replica| target_at(replica.address)).collect::<Result<Vec<_>>>()?;

        // A replica that is switched off passes pods on to the published apiservers, which may be others.
        let mut fallbacks =
            apiservers.iter().copied().map(target_at).collect::<Result<Vec<_>>>()?;
        let published = inputs.directory.targets()?;
        fallbacks.extend(published.into_iter().filter(|target| target.address.is_none()));

        let all = [&replicas[..], &fallbacks].concat();
        let has_passed = |(targets, at): &(Vec<Target>, Instant)| {
            *targets == all && at.elapsed() < RECHECK_AFTER
        };
        if self.passed.as_ref().is_some_and(has_passed) {
            return Ok(None);
        }
        self.passed = None;
        let shake_hands = async |targets: &[Target]| {
            join_all(targets.iter().map(|target| handshake(target, inputs.bundle))).await
        };
        let (replicas, fallbacks) = tokio::join!(shake_hands(&replicas), shake_hands(&fallbacks));
        let obstacle = judge_handshakes(replicas, fallbacks, apiservers.len());
        if obstacle.is_none() {
            self.passed = Some((all, Instant::now()));
        }
        Ok(obstacle)
    }
}

impl Obstacle {
    fn into_error(self) -> anyhow::Error {
        match self {
            Self::Replica(error) => error.context("pods on the pod network go to the apiservers"),
            Self::Apiserver(error) | Self::Unreached(error) => {
                error.context("no pod on the pod network is enrolled")
            }
        }
    }
}

enum Handshake {
    Good,
    Untrusted(anyhow::Error),
    Unreached(anyhow::Error),
}

/// Every replica must be good, no apiserver may be bad, and one of the first `behind_the_service` must be good.
fn judge_handshakes(
    replicas: Vec<Handshake>,
    apiservers: Vec<Handshake>,
    behind_the_service: usize,
) -> Option<Obstacle> {
    let mut unreached = None;
    for handshake in replicas {
        match handshake {
            Handshake::Good => {}
            Handshake::Untrusted(error) => return Some(Obstacle::Replica(error)),
            Handshake::Unreached(error) => unreached = Some(error),
        }
    }
    let mut fallbacks = apiservers.iter().take(behind_the_service);
    if !fallbacks.any(|handshake| matches!(handshake, Handshake::Good)) {
        unreached = Some(anyhow!("no apiserver behind the `kubernetes` Service can be reached"));
    }
    for handshake in apiservers {
        if let Handshake::Untrusted(error) = handshake {
            return Some(Obstacle::Apiserver(error));
        }
    }
    unreached.map(Obstacle::Unreached)
}

/// It does what an enrolled pod does, and sends no credential.
async fn handshake(target: &Target, bundle: &str) -> Handshake {
    let credentials = match Credentials::trusting(target.url.clone(), bundle) {
        Ok(credentials) => credentials.asking_for(SERVICE_NAME),
        Err(error) => return Handshake::Unreached(error),
    };
    match target.dial(&credentials, ConnectionKind::NoCertificate, &["h2"]).await {
        Ok(_) => Handshake::Good,
        Err(error @ SendError::Untrusted(_)) => Handshake::Untrusted(anyhow!(
            "{target} has no certificate for {SERVICE_NAME} that pods would trust: {error}"
        )),
        Err(error) => Handshake::Unreached(anyhow!("{target}: {error}")),
    }
}

fn target_at(address: SocketAddr) -> Result<Target> {
    let url = format!("https://{SERVICE_NAME}:{}", address.port()).parse()?;
    Ok(Target { url, address: Some(address) })
}

/// Most programs read their CAs only as they start. These pods are never restarted for that.
fn check_that_pods_trust_the_replicas(inputs: &ServiceInputs<'_>) -> Result<()> {
    let ca = SigningCa::parse(&inputs.certificates.replica.authority);
    let distrusts = |pod: &PodState| ca.as_ref().is_some_and(|ca| !ca.is_trusted_by(pod));
    match inputs.fleet.on_the_service().find(|pod| !pod.is_terminating && distrusts(pod)) {
        Some(pod) => bail!("the pod {pod} does not trust the replicas' new CA; restart it"),
        None => Ok(()),
    }
}

/// A Service that was deleted gets its `earlier_address` again if it can, since enrolled pods have that for life.
async fn get_or_create(
    writes: &Writes<'_>,
    port: i32,
    earlier_address: Option<IpAddr>,
) -> Result<Option<Service>> {
    let installation = writes.installation;
    if let Some(service) = installation.service().await? {
        return Ok(Some(service));
    }
    let at = |address: Option<IpAddr>| {
        let metadata = writes.metadata(&installation.named(SERVICE_PART));
        let mut service = Service { metadata, ..Service::default() };
        let spec = service.spec.insert(Default::default());
        spec.cluster_ip = address.map(|address| address.to_string());
        spec.ports = Some(vec![ServicePort {
            name: Some(PORT_NAME.into()),
            port,
            target_port: Some(IntOrString::String(PORT_NAME.into())),
            ..ServicePort::default()
        }]);
        select(&mut service, &installation.name);
        service
    };
    if earlier_address.is_some() && writes.may_create {
        match installation.own().create(&PostParams::default(), &at(earlier_address)).await {
            // Another Service has taken the address.
            Err(error) if has_status(&error, StatusCode::UNPROCESSABLE_ENTITY) => {}
            created => return created.map(Some).or_cannot("create our Service again"),
        }
    }
    writes.write(&installation.namespace, None, at(None)).await?;
    installation.service().await
}

/// An empty `kubernetes` Service changes nothing.
async fn write_fallback(
    writes: &Writes<'_>,
    service: &Service,
    apiservers: &[SocketAddr],
) -> Result<()> {
    let Some(first) = apiservers.first() else { return Ok(()) };
    let installation = writes.installation;
    let name = format!("{}-fallback", service.name_any());
    let old = installation.get::<EndpointSlice>(&installation.namespace, &name).await?;
    let mut new = old.clone().unwrap_or_else(|| EndpointSlice {
        metadata: writes.metadata(&name),
        ..EndpointSlice::default()
    });
    new.labels_mut().insert("kubernetes.io/service-name".into(), service.name_any());
    new.labels_mut()
        .insert("endpointslice.kubernetes.io/managed-by".into(), "kube-levee.io".into());
    new.metadata.owner_references = Some(Vec::from_iter(service.owner_ref(&())));
    new.address_type = if first.is_ipv4() { "IPv4" } else { "IPv6" }.into();
    new.ports = Some(vec![EndpointPort {
        name: Some(PORT_NAME.into()),
        port: Some(first.port().into()),
        protocol: Some("TCP".into()),
        ..EndpointPort::default()
    }]);
    let last_resort =
        EndpointConditions { ready: Some(false), serving: Some(true), terminating: Some(true) };
    let endpoint = |address: &SocketAddr| Endpoint {
        addresses: vec![address.ip().to_string()],
        conditions: Some(last_resort.clone()),
        ..Endpoint::default()
    };
    new.endpoints = apiservers.iter().map(endpoint).collect();
    writes.write(&installation.namespace, old, new).await
}

/// Only replicas that can serve pods have this label. So after a rollback to others, none is selected.
fn select(service: &mut Service, installation: &str) {
    let selector = BTreeMap::from([(SERVES_PODS.into(), installation.into())]);
    service.spec.get_or_insert_default().selector = Some(selector);
}

/// Its ClusterIP, and its first port.
fn address_of(service: &Service) -> Option<(IpAddr, i32)> {
    let spec = service.spec.as_ref()?;
    let address = spec.cluster_ip.as_ref()?.parse().ok()?;
    Some((address, spec.ports.as_ref()?.first()?.port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_enrolled_only_once_both_kinds_of_server_have_shown_the_name() {
        let handshakes = |letters: &str| {
            Vec::from_iter(letters.chars().map(|letter| match letter {
                'g' => Handshake::Good,
                'b' => Handshake::Untrusted(anyhow!("bad")),
                _ => Handshake::Unreached(anyhow!("unreached")),
            }))
        };
        // The apiservers after the second are those of `upstreams`.
        for (replicas, apiservers, expected) in [
            ("gg", "gg", "none"),
            ("", "ug", "none"),
            ("gu", "gg", "unreached"),
            ("gg", "uug", "unreached"),
            ("gg", "", "unreached"),
            ("ub", "gg", "replica"),
            ("gu", "gb", "apiserver"),
            ("gg", "ggb", "apiserver"),
        ] {
            let found = match judge_handshakes(handshakes(replicas), handshakes(apiservers), 2) {
                None => "none",
                Some(Obstacle::Replica(_)) => "replica",
                Some(Obstacle::Apiserver(_)) => "apiserver",
                Some(Obstacle::Unreached(_)) => "unreached",
            };
            assert_eq!(found, expected, "{replicas} {apiservers}");
        }
    }
}
