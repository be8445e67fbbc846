//! Asking the apiserver for reviews.

use std::time::Duration;

use http::{Method, StatusCode};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};
use tracing::warn;

use crate::{
    api::identity::UserInfo,
    limit::{Slot, Slots},
    upstream::{Health, OwnClient},
};

/// Each kind of review has a queue with these limits.
const MAX_IN_FLIGHT: usize = 32;
const MAX_QUEUED: usize = 8192;
/// A larger token takes several places in the queue.
const BYTES_PER_PLACE: usize = 2048;
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ReviewError {
    Unreachable,
    /// Our queue is full, or the apiserver's.
    Busy,
    /// The apiserver would not or could not say.
    Failed,
}

/// `Some` is a grant, and `None` a refusal.
pub type ReviewOutcome<V> = Result<Option<V>, ReviewError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReviewKind {
    /// A token that we have never accepted. These have their own queue, since anyone can fill it.
    NewToken,
    KnownToken,
    Access,
}

struct ReviewQueue {
    places: Slots,
    in_flight: Semaphore,
}

impl ReviewQueue {
    async fn enter(
        &self,
        token_len: usize,
    ) -> Result<(Vec<Slot>, SemaphorePermit<'_>), ReviewError> {
        let mut places = Vec::new();
        for _ in 0..=token_len / BYTES_PER_PLACE {
            places.push(self.places.take().ok_or(ReviewError::Busy)?);
        }
        let turn = timeout(MAX_QUEUE_TIME, self.in_flight.acquire()).await;
        Ok((places, turn.ok().and_then(Result::ok).ok_or(ReviewError::Busy)?))
    }
}

pub struct Reviewer {
    upstream: OwnClient,
    queues: [ReviewQueue; 3],
    reviews: Family<[(&'static str, &'static str); 2], Counter>,
    last_warning: Mutex<Option<Instant>>,
}

impl Reviewer {
    pub fn new(upstream: OwnClient, registry: &mut Registry) -> Self {
        let reviews = Family::default();
        registry.register("reviews", "Reviews asked of the apiserver", reviews.clone());
        let queues = std::array::from_fn(|_| ReviewQueue {
            places: Slots::new(MAX_QUEUED),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
        });
        Self { upstream, queues, reviews, last_warning: Mutex::default() }
    }

    pub fn upstream_health(&self) -> Health {
        self.upstream.endpoints.health()
    }

    pub async fn ask_about_token(&self, kind: ReviewKind, token: &str) -> ReviewOutcome<UserInfo> {
        // The review names no audiences, because naming any would accept tokens that were
        // meant for someone else.
        let Some(mut status) = self.ask(kind, json!({ "token": token })).await? else {
            return Ok(None);
        };
        let user = serde_json::from_value::<UserInfo>(status["user"].take()).ok();
        user.filter(|user| !user.username.is_empty()).map(Some).ok_or(ReviewError::Failed)
    }

    /// A SelfSubjectAccessReview, sent with the caller's own token. If that is accepted, returns whether its
    /// caller is allowed.
    pub async fn ask_as(&self, token: &str, attributes: Value) -> ReviewOutcome<bool> {
        const KIND: &str = "SelfSubjectAccessReview";
        let ask = async {
            let _turn = self.queues[ReviewKind::KnownToken as usize].enter(token.len()).await?;
            let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
            let spec = json!({ "resourceAttributes": attributes });
            let review =
                json!({ "apiVersion": "authorization.k8s.io/v1", "kind": KIND, "spec": spec });
            let answer = self.upstream.post_as(token, path, &review).await;
            let answer = answer.map_err(|_| ReviewError::Unreachable)?;
            match (answer.status, answer.json()["status"]["allowed"].as_bool()) {
                (StatusCode::CREATED, Some(is_allowed)) => Ok(Some(is_allowed)),
                (StatusCode::UNAUTHORIZED, _) => Ok(None),
                _ => Err(ReviewError::Failed),
            }
        };
        self.count(KIND, ask.await)
    }

    /// Returns the review's `status`, if it is a grant.
    pub async fn ask(&self, kind: ReviewKind, spec: Value) -> ReviewOutcome<Value> {
        let (group, name, granted) = match kind {
            ReviewKind::NewToken | ReviewKind::KnownToken => {
                ("authentication.k8s.io", "TokenReview", "authenticated")
            }
            ReviewKind::Access => ("authorization.k8s.io", "SubjectAccessReview", "allowed"),
        };
        let ask = async {
            let token_len = spec["token"].as_str().map_or(0, str::len);
            let _turn = self.queues[kind as usize].enter(token_len).await?;
            let path = format!("/apis/{group}/v1/{}s", name.to_lowercase());
            let review = json!({ "apiVersion": format!("{group}/v1"), "kind": name, "spec": spec });
            let answer = self.upstream.ask(Method::POST, &path, Some(&review)).await;
            let answer = answer.map_err(|_| ReviewError::Unreachable)?;
            match (answer.status, answer.json()["status"].take()) {
                (StatusCode::CREATED, status @ Value::Object(_)) => {
                    Ok((status[granted] == true).then_some(status))
                }
                (StatusCode::TOO_MANY_REQUESTS, _) => Err(ReviewError::Busy),
                (code, _) => Err(self.failed(name, code)),
            }
        };
        self.count(name, ask.await)
    }

    fn count<V>(&self, name: &'static str, outcome: ReviewOutcome<V>) -> ReviewOutcome<V> {
        let result = match &outcome {
            Ok(Some(_)) => "granted",
            Ok(None) => "refused",
            Err(error) => error.into(),
        };
        self.reviews.get_or_create(&[("kind", name), ("result", result)]).inc();
        outcome
    }

    /// Logs only the code: the message could quote the token under review.
    fn failed(&self, name: &str, code: StatusCode) -> ReviewError {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
            *last_warning = Some(Instant::now());
            warn!(%code, "a {name} failed, so its request is forwarded; bind our account to system:auth-delegator");
        }
        ReviewError::Failed
    }
}
