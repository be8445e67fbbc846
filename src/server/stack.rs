//! The way of a request, from top to bottom.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use tower::{ServiceBuilder, util::BoxCloneSyncService};

use super::{
    ApplyRules, Authenticate, CountTraffic, Limit, RequestMetrics, Router, Screen, call::Call,
    peer::Peer, rescue::rescue, step::step,
};
use crate::http::Body;

pub type Stack = BoxCloneSyncService<(Arc<Peer>, Request<Body>), Response<Body>, Infallible>;

/// What each step needs. No step sees another's.
pub struct Steps {
    pub metrics: Arc<RequestMetrics>,
    pub authenticate: Arc<Authenticate>,
    pub screen: Arc<Screen>,
    pub count: Arc<CountTraffic>,
    pub rules: Arc<ApplyRules>,
    pub limit: Arc<Limit>,
    pub router: Arc<Router>,
}

impl Steps {
    pub fn into_stack(self) -> Stack {
        let Self { metrics, authenticate, screen, count, rules, limit, router } = self;
        let stack = ServiceBuilder::new()
            .map_request(Call::classify)
            .layer(step(metrics, RequestMetrics::call)) // Above the rest, to count refusals too.
            .layer(step((), rescue)) // Every error below becomes a `Status` here.
            .layer(step(authenticate, Authenticate::call))
            .map_request(move |request| screen.call(request)) // A cached read costs its client less.
            .layer(step(count, CountTraffic::call)) // Above the limits, to show who is refused.
            .layer(step(rules, ApplyRules::call))
            .layer(step(limit, Limit::call)) // Keyed by identity, so it follows authentication.
            .service_fn(move |admitted| router.clone().call(admitted));
        BoxCloneSyncService::new(stack)
    }
}
