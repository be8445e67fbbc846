//! What all mirrors share.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::{
    budget::Budget, metrics::MirrorMetrics, open_listings::OpenListings, settings::MirrorSettings,
};
use crate::upstream::OwnClient;

pub struct MirrorContext {
    pub settings: MirrorSettings,
    pub upstream: OwnClient,
    pub budget: Budget,
    pub listings: Arc<OpenListings>,
    /// Routine verifications run one at a time.
    pub verification_turn: Semaphore,
    pub metrics: MirrorMetrics,
}

impl MirrorContext {
    pub fn new(settings: MirrorSettings, upstream: OwnClient, registry: &mut Registry) -> Self {
        let budget = Budget::new(settings.max_cache_bytes, settings.max_history_bytes);
        Self {
            listings: Arc::new(OpenListings::new(budget.pinned_bytes())),
            settings,
            upstream,
            budget,
            verification_turn: Semaphore::new(1),
            metrics: MirrorMetrics::registered_in(registry),
        }
    }
}
