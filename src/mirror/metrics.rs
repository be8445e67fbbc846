//! What all mirrors count together.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde::Serialize;
use strum::IntoEnumIterator;

use super::machine::ProofMethod;

type ByOneLabel = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Default)]
pub struct MirrorMetrics {
    pub events: Counter,
    pub resume_bridges: Counter,
    fills: ByOneLabel,
    proofs: ByOneLabel,
    verifications: ByOneLabel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum FillResult {
    New,
    Bridged,
    Replaced,
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum VerificationResult {
    Equal,
    MirrorWrong,
    ApiserverWrong,
    /// They differ, and etcd could not say which is right.
    Unsettled,
    Failed,
}

impl MirrorMetrics {
    pub fn registered_in(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        // Each series starts at 0, or an alert on its increase would miss the first.
        for result in VerificationResult::iter() {
            metrics.verifications.get_or_create(&[("result", result.into())]).inc_by(0);
        }
        // No proof is made in this way, but dashboards may name the series.
        metrics.proofs.get_or_create(&[("method", "reread")]).inc_by(0);
        registry.register(
            "mirror_verifications",
            "Comparisons of a mirror with an apiserver, by what they found",
            metrics.verifications.clone(),
        );
        registry.register(
            "resume_bridges",
            "Lists at an earlier revision, made for watches that resume from there",
            metrics.resume_bridges.clone(),
        );
        registry.register(
            "mirror_fills",
            "Complete reads of a resource, by what came of them",
            metrics.fills.clone(),
        );
        registry.register("proofs", "Proofs of freshness, by method", metrics.proofs.clone());
        registry.register(
            "mirror_events",
            "Changes received from the apiserver",
            metrics.events.clone(),
        );
        metrics
    }

    pub fn count_fill(&self, result: FillResult) {
        self.fills.get_or_create(&[("result", result.into())]).inc();
    }

    pub fn count_proof(&self, method: ProofMethod) {
        self.proofs.get_or_create(&[("method", method.into())]).inc();
    }

    pub fn count_verification(&self, result: VerificationResult) {
        self.verifications.get_or_create(&[("result", result.into())]).inc();
    }
}
