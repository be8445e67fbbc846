//! Counting each request, and telling its caller how it was served.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use http::{HeaderName, HeaderValue, Response};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};
use serde::Serialize;
use tower::ServiceExt;
use tracing::debug;

use super::{
    Server,
    stack::{Call, Next},
};
use crate::{api::request::Bypass, body::Body, limit::Shed};

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Hit,
    Forwarded(Bypass),
    Shed(Shed),
    Refused(&'static str),
}

impl Outcome {
    pub fn mark(self, mut response: Response<Body>) -> Response<Body> {
        response.extensions_mut().insert(self);
        response
    }

    fn reason(self) -> &'static str {
        match self {
            Self::Hit => "",
            Self::Forwarded(why) => why.into(),
            Self::Shed(why) => why.into(),
            Self::Refused(why) => why,
        }
    }

    /// RFC 9211.
    fn cache_status(self) -> Option<HeaderValue> {
        match self {
            Self::Hit => Some(HeaderValue::from_static("kube-levee; hit")),
            _ => format!("kube-levee; fwd=bypass; detail={}", self.reason()).try_into().ok(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Labels {
    class: &'static str,
    outcome: &'static str,
    reason: &'static str,
    code: u16,
}

#[derive(Debug, Serialize)]
pub struct Count {
    outcome: &'static str,
    reason: &'static str,
    count: u64,
}

pub struct Traffic {
    requests: Family<Labels, Counter>,
    latency: Family<[(&'static str, &'static str); 1], Histogram>,
    /// By outcome and reason.
    report: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
}

impl Traffic {
    pub fn new(registry: &mut Registry) -> Self {
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.00025, 4.0, 10));
        let (requests, latency) = (Family::default(), Family::new_with_constructor(buckets));
        registry.register("requests", "Requests answered, by how and why", requests.clone());
        registry.register_with_unit(
            "request_duration",
            "Time until the response's headers",
            Unit::Seconds,
            latency.clone(),
        );
        Self { requests, latency, report: Mutex::default() }
    }

    pub fn report(&self) -> Vec<Count> {
        self.report
            .lock()
            .iter()
            .map(|(&(outcome, reason), &count)| Count { outcome, reason, count })
            .collect()
    }
}

pub async fn observe(
    server: Arc<Server>,
    call: Box<Call>,
    next: impl Next<Box<Call>, Infallible>,
) -> Result<Response<Body>, Infallible> {
    let (class, arrived, peer) = (call.class.into(), call.arrived, call.peer.clone());
    let (uri, audit_id) = (call.request.uri().clone(), call.audit_id.clone());
    let mut response = next.oneshot(call).await?;

    let outcome = response.extensions().get().copied().unwrap_or(Outcome::Refused("unknown"));
    let labels = Labels {
        class,
        outcome: outcome.into(),
        reason: outcome.reason(),
        code: response.status().as_u16(),
    };
    let traffic = &server.traffic;
    traffic.requests.get_or_create(&labels).inc();
    traffic
        .latency
        .get_or_create(&[("outcome", labels.outcome)])
        .observe(arrived.elapsed().as_secs_f64());
    *traffic.report.lock().entry((labels.outcome, labels.reason)).or_default() += 1;
    // Only the path: the query of an `exec` holds its command line.
    debug!(peer = %peer.address, path = ?uri.path(), class, labels.outcome, labels.reason, labels.code, "request");

    let headers = response.headers_mut();
    if let Some(cache_status) = outcome.cache_status() {
        headers.append(CACHE_STATUS, cache_status);
    }
    headers.entry(AUDIT_ID).or_insert(audit_id);
    Ok(response)
}

/// The caller's own, or a new one.
pub fn audit_id(headers: &http::HeaderMap) -> HeaderValue {
    let new = || {
        uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes())
            .into_uuid()
            .to_string()
            .try_into()
            .ok()
    };
    headers.get(AUDIT_ID).cloned().or_else(new).unwrap_or(HeaderValue::from_static(""))
}
