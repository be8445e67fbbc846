//! How `enroll` is doing: what its loops tell each other, its metrics and `doctor`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use tracing::{info, warn};

use super::certificates::{Certificates, SigningCa};

#[derive(Default)]
pub struct EnrollHealth {
    /// As they were last published.
    pub certificates: ArcSwapOption<Certificates>,
    /// The nodes that we have repaired, for as long as they exist.
    pub repaired: Mutex<BTreeSet<String>>,
    /// The ClusterIP of our Service, once it is known.
    pub service_address: Mutex<Option<IpAddr>>,
    /// Why each of our jobs failed the last time, if it did.
    problems: Mutex<BTreeMap<&'static str, String>>,
    failing: Gauge,
    pub repairs: Counter,
    pub nodes_without_relay: Gauge,
    pub relays_unready: Gauge,
}

impl EnrollHealth {
    pub fn new(registry: &mut Registry) -> Arc<Self> {
        let health = Self::default();
        registry.register(
            "failing",
            "1 while the last attempt to publish, repair or give back has failed",
            health.failing.clone(),
        );
        registry.register(
            "repairs",
            "Enrolled pods that were deleted because they were cut off",
            health.repairs.clone(),
        );
        registry.register(
            "nodes_without_relay",
            "Nodes whose enrolled pods have no working relay",
            health.nodes_without_relay.clone(),
        );
        registry.register(
            "relays_unready",
            "Relays that are not ready, on nodes whose kubelet is alive",
            health.relays_unready.clone(),
        );
        Arc::new(health)
    }

    /// Records how a job went, and logs when that changes.
    pub fn note(&self, job: &'static str, failure: Option<anyhow::Error>) {
        let mut problems = self.problems.lock();
        match failure.map(|error| format!("{error:#}")) {
            Some(problem) => {
                if problems.insert(job, problem.clone()).as_ref() != Some(&problem) {
                    warn!(?problem, "cannot {job}");
                }
            }
            None => {
                if problems.remove(job).is_some() {
                    info!("can {job} again");
                }
            }
        }
        self.failing.set((!problems.is_empty()).into());
    }

    pub fn problems(&self) -> Vec<String> {
        let problems = self.problems.lock();
        problems.iter().map(|(job, problem)| format!("cannot {job}: {problem}")).collect()
    }

    pub fn relay_ca(&self) -> Option<SigningCa> {
        SigningCa::parse(&self.certificates.load().as_ref()?.relay.authority)
    }
}
