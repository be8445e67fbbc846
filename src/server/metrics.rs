//! The step that counts each request, and tells its caller how it was served.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use http::{HeaderName, HeaderValue, Response, StatusCode, Uri};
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
use tracing::{Level, debug, enabled};

use super::{
    audit::{AUDIT_ID, audit_id},
    call::{Call, NextStep, RequestOutcome, RuleUsed, Served},
};
use crate::{api::request::Class, http::Body, traffic::reasons};

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

impl RequestOutcome {
    fn reason(self) -> &'static str {
        match self {
            Self::Hit | Self::Collapsed => "",
            Self::Forwarded(why) => why.into(),
            Self::Shed(why) => why.into(),
            Self::Refused(why) => why,
        }
    }

    fn explanation(self) -> Option<String> {
        match self {
            Self::Hit | Self::Refused(_) => None,
            Self::Collapsed => Some("a GET that shared another caller's answer".into()),
            Self::Forwarded(why) => Some(reasons::explanation(why).into()),
            Self::Shed(why) => Some(why.to_string()),
        }
    }

    /// The `Cache-Status` header, as RFC 9211 defines it.
    fn cache_status(self) -> Option<HeaderValue> {
        match self {
            Self::Hit => Some(HeaderValue::from_static("kube-levee; hit")),
            Self::Collapsed => Some(HeaderValue::from_static("kube-levee; fwd=miss; collapsed")),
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
pub struct OutcomeCount {
    outcome: &'static str,
    reason: &'static str,
    explanation: Option<String>,
    count: u64,
}

pub struct RequestMetrics {
    requests: Family<Labels, Counter>,
    latency: Family<[(&'static str, &'static str); 1], Histogram>,
    series: Mutex<BTreeMap<(Class, RequestOutcome, StatusCode), RequestSeries>>,
}

/// All that one kind of answer needs, so that a request makes one look-up.
struct RequestSeries {
    count: Counter,
    latency: Histogram,
    cache_status: Option<HeaderValue>,
}

impl RequestMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.00025, 4.0, 10));
        let requests = Family::default();
        let latency = Family::new_with_constructor(buckets);
        registry.register("requests", "Requests answered, by how and why", requests.clone());
        registry.register_with_unit(
            "request_duration",
            "Time until the response's headers",
            Unit::Seconds,
            latency.clone(),
        );
        Self { requests, latency, series: Mutex::default() }
    }

    /// The requests so far, by outcome and reason.
    pub fn report(&self) -> Vec<OutcomeCount> {
        let mut counts = BTreeMap::<RequestOutcome, u64>::new();
        for (&(_, outcome, _), series) in &*self.series.lock() {
            *counts.entry(outcome).or_default() += series.count.get();
        }
        let mut rows = Vec::from_iter(counts.into_iter().map(|(outcome, count)| OutcomeCount {
            outcome: outcome.into(),
            reason: outcome.reason(),
            explanation: outcome.explanation(),
            count,
        }));
        rows.sort_by_key(|row| (row.outcome, row.reason));
        rows
    }

    /// Returns the answer's `Cache-Status`.
    fn record(
        &self,
        class: Class,
        outcome: RequestOutcome,
        status: StatusCode,
        took: Duration,
    ) -> Option<HeaderValue> {
        let mut series = self.series.lock();
        let series = series.entry((class, outcome, status)).or_insert_with(|| {
            let labels = Labels {
                class: class.into(),
                outcome: outcome.into(),
                reason: outcome.reason(),
                code: status.as_u16(),
            };
            RequestSeries {
                count: self.requests.get_or_create_owned(&labels),
                latency: self.latency.get_or_create_owned(&[("outcome", labels.outcome)]),
                cache_status: outcome.cache_status(),
            }
        });
        series.count.inc();
        series.latency.observe(took.as_secs_f64());
        series.cache_status.clone()
    }

    pub(super) async fn call(
        self: Arc<Self>,
        call: Box<Call>,
        next: impl NextStep<Box<Call>, Infallible>,
    ) -> Result<Response<Body>, Infallible> {
        let class = call.class;
        let arrived = call.arrived;
        let peer = call.peer.address;
        let uri = enabled!(Level::DEBUG).then(|| call.request.uri().clone());
        let callers_id = call.request.headers().get(AUDIT_ID).cloned();
        let Served { outcome, mut response } = next.oneshot(call).await?;

        let mut cache_status = self.record(class, outcome, response.status(), arrived.elapsed());
        // Only the path is logged, because the query of an `exec` holds its command line.
        debug!(
            %peer,
            path = ?uri.as_ref().map_or("", Uri::path),
            class = <&str>::from(class),
            outcome = <&str>::from(outcome),
            reason = outcome.reason(),
            code = response.status().as_u16(),
            "request"
        );

        if let Some(RuleUsed(rule)) = response.extensions_mut().remove()
            && let Some(status) = &cache_status
        {
            let with_rule = [status.as_bytes(), b"; rule=\"", rule.name.as_bytes(), b"\""].concat();
            cache_status = with_rule.try_into().ok();
        }
        if let Some(cache_status) = cache_status {
            response.headers_mut().append(CACHE_STATUS, cache_status);
        }
        // An audit ID never repeats, so it is kept out of HPACK's table.
        audit_id(&mut response, callers_id).set_sensitive(true);
        Ok(response)
    }
}
