//! The admission webhook. It never refuses a pod: it changes it, or leaves it as it is.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use http::{Response, StatusCode};
use json_patch::Patch;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
};
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};
use tracing::{debug, info, warn};

use super::{
    Installation,
    decision::{self, Candidate, Facts},
    edits::Edits,
    facts,
    fleet::WatchedFleet,
    health::EnrollHealth,
    installation::value_in,
    names::BUNDLE,
    skip::Skip,
    state::{NodeState, node_of},
    writes::Writes,
};
use crate::{
    api::resource::is_dns_subdomain,
    http::{
        Body,
        simple::{TEXT, respond},
    },
    upstream::client::OrCannot,
};

/// The chart gives the apiserver's call a little longer.
pub const MAX_DECISION_TIME: Duration = Duration::from_secs(4);

/// Anyone who reaches the port can ask, and each decision takes a few requests to the apiserver.
const MAX_DECISIONS: usize = 16;

/// An agent's pod is a tenth of this. One that is larger starts unchanged.
const MAX_REVIEW_BYTES: usize = 256 << 10;

pub struct Webhook {
    installation: Installation,
    fleet: Arc<WatchedFleet>,
    health: Arc<EnrollHealth>,
    decisions: Semaphore,
}

impl Webhook {
    pub fn new(
        installation: Installation,
        fleet: Arc<WatchedFleet>,
        health: Arc<EnrollHealth>,
    ) -> Self {
        Self { installation, fleet, health, decisions: Semaphore::new(MAX_DECISIONS) }
    }

    pub async fn answer(&self, body: Body) -> Response<Body> {
        let body = body.read_to_end(MAX_REVIEW_BYTES).await.unwrap_or_default();
        // The turn comes before parsing, which takes many times the memory.
        let deadline = Instant::now() + MAX_DECISION_TIME;
        let Ok(_turn) = timeout_at(deadline, self.decisions.acquire()).await else {
            return respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, "too many reviews at once\n");
        };
        let review = serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body);
        let Some(request) = review.ok().and_then(|review| review.try_into().ok()) else {
            let remedy = "send an AdmissionReview of at most 256 KiB\n";
            return respond(StatusCode::BAD_REQUEST, TEXT, remedy);
        };
        let unchanged = AdmissionResponse::from(&request);
        let patch = self.patch_for(request, deadline).await;
        let changed = patch.and_then(|patch| unchanged.clone().with_patch(patch).ok());
        let review = changed.unwrap_or(unchanged).into_review();
        respond(StatusCode::OK, "application/json", json!(review).to_string())
    }

    async fn patch_for(
        &self,
        request: AdmissionRequest<DynamicObject>,
        deadline: Instant,
    ) -> Option<Patch> {
        // This is how `doctor` sees that the apiserver reaches us.
        if request.kind.kind == "ConfigMap" {
            let mut edits = Edits::default();
            edits.add("data", json!({ "reached": "true" }));
            return Some(edits.into_patch());
        }
        let mut object = request.object?;
        let namespace = request.namespace.unwrap_or_default();
        let pod = object.metadata.generate_name.clone().unwrap_or_default();
        object.metadata.namespace = Some(namespace.clone());
        let decided = timeout_at(deadline, self.decide(object, request.dry_run)).await;
        match decided.context("the apiserver took too long").flatten() {
            Ok(Ok(patch)) if patch.is_empty() => {}
            Ok(Ok(patch)) => {
                info!(?namespace, ?pod, "enrolled a pod");
                return Some(patch);
            }
            Ok(Err(why)) => info!(?namespace, ?pod, why = ?why.to_string(), "left a pod as it is"),
            Err(error) => {
                warn!(?namespace, ?pod, error = ?format!("{error:#}"), "left a pod as it is");
            }
        }
        None
    }

    async fn decide(&self, object: DynamicObject, is_dry_run: bool) -> Result<Result<Patch, Skip>> {
        let pod: Pod = object.try_parse()?;
        if let Some(patch) = decision::readmit(&pod, &self.installation.named("relay")) {
            return Ok(Ok(patch));
        }
        let mut facts = facts::gather(&self.installation, &pod).await?;
        // A new node may not have reached our watch yet.
        let node = match node_of(&pod).filter(|name| is_dns_subdomain(name)) {
            Some(name) => {
                let nodes = Api::<Node>::all(self.installation.client.clone());
                nodes.get_opt(name).await.or_cannot("read the pod's node")?
            }
            None => None,
        };
        let node = node.as_ref().map(NodeState::of);
        let candidate = node.as_ref().map(|node| {
            let was_repaired = self.health.repaired.lock().contains(&node.name);
            Candidate { node, may_be_trusted: !was_repaired }
        });
        let fleet = self.fleet.current()?;
        let decide =
            |facts: &Facts| decision::enrol(&pod, facts, candidate, &fleet, SystemTime::now());
        let decided = decide(&facts);
        let (Err(Skip::NoBundle), Some(published), false) =
            (&decided, &facts.published, is_dry_run)
        else {
            return Ok(decided);
        };
        // A namespace that was applied together with its DaemonSet is younger than our last round.
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let writes = Writes { installation: &self.installation, may_create: true };
        if let Err(error) = writes.publish_bundle(namespace, value_in(published, BUNDLE)).await {
            // Usually the review of a sibling has just done it.
            debug!("{error:#}");
        }
        facts.bundle = self.installation.published_in(namespace).await?;
        Ok(decide(&facts))
    }
}
