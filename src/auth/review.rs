//! Asking the apiserver for reviews, and remembering its answers.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::{Method, StatusCode};
use lru::LruCache;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::{Value, json};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tracing::warn;

use super::Digest;
use crate::{
    limit::Slots,
    upstream::{Health, OwnClient},
};

const MAX_GRANTS: NonZeroUsize = NonZeroUsize::new(500_000).unwrap();
/// Refusals have a table of their own, so that junk cannot push out what is good.
const MAX_REFUSALS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// For the queue of each kind.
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
pub type Outcome<V> = Result<Option<V>, ReviewError>;

pub enum Known<V> {
    Fresh(Option<V>),
    /// A grant that has expired, but recently enough to stand in during an outage.
    Lapsed(V),
    Nothing,
}

pub struct ReviewCache<V> {
    tables: Mutex<Tables<V>>,
    grant_ttl: Duration,
    refusal_ttl: Duration,
    grace: Duration,
}

struct Tables<V> {
    /// Times are when the review was asked for, which is the earliest that it can describe.
    grants: LruCache<Digest, (V, Instant)>,
    refusals: LruCache<Digest, Instant>,
    in_flight: HashMap<Digest, Shared<BoxFuture<'static, Outcome<V>>>>,
}

impl<V: Clone + Send + Sync + 'static> ReviewCache<V> {
    pub fn new(grant_ttl: Duration, refusal_ttl: Duration, grace: Duration) -> Arc<Self> {
        let (grants, refusals) = (LruCache::sparse(MAX_GRANTS), LruCache::sparse(MAX_REFUSALS));
        let tables = Mutex::new(Tables { grants, refusals, in_flight: HashMap::new() });
        Arc::new(Self { tables, grant_ttl, refusal_ttl: refusal_ttl.min(grant_ttl), grace })
    }

    pub fn get(&self, key: &Digest) -> Known<V> {
        self.look_up(&mut self.tables.lock(), key)
    }

    /// Runs `review`, unless the same one is in flight. It finishes even if every waiter hangs up.
    pub async fn review(
        self: &Arc<Self>,
        key: Digest,
        review: impl Future<Output = Outcome<V>> + Send + 'static,
    ) -> Outcome<V> {
        let shared = {
            let mut tables = self.tables.lock();
            if let Known::Fresh(outcome) = self.look_up(&mut tables, &key) {
                return Ok(outcome);
            }
            let start = || {
                let task = tokio::spawn(self.clone().record(key, review));
                task.map(|joined| joined.unwrap_or(Err(ReviewError::Failed))).boxed().shared()
            };
            tables.in_flight.entry(key).or_insert_with(start).clone()
        };
        shared.await
    }

    pub fn is_in_flight(&self, key: &Digest) -> bool {
        self.tables.lock().in_flight.contains_key(key)
    }

    pub fn forget(&self, key: &Digest) {
        self.tables.lock().grants.pop(key);
    }

    pub fn sweep(&self) {
        let mut tables = self.tables.lock();
        tables.grants.retain(|_, (_, at)| at.elapsed() < self.grant_ttl + self.grace);
        tables.refusals.retain(|_, at| at.elapsed() < self.refusal_ttl);
    }

    fn look_up(&self, tables: &mut Tables<V>, key: &Digest) -> Known<V> {
        match tables.grants.get(key).map(|(value, at)| (value, at.elapsed())) {
            Some((value, age)) if age < self.grant_ttl => Known::Fresh(Some(value.clone())),
            Some((value, age)) if age < self.grant_ttl + self.grace => Known::Lapsed(value.clone()),
            _ if tables.refusals.get(key).is_some_and(|at| at.elapsed() < self.refusal_ttl) => {
                Known::Fresh(None)
            }
            _ => Known::Nothing,
        }
    }

    async fn record(
        self: Arc<Self>,
        key: Digest,
        review: impl Future<Output = Outcome<V>>,
    ) -> Outcome<V> {
        let asked_at = Instant::now();
        let outcome = review.await;
        let mut tables = self.tables.lock();
        tables.in_flight.remove(&key);
        match &outcome {
            Ok(Some(value)) => {
                tables.refusals.pop(&key);
                tables.grants.put(key, (value.clone(), asked_at));
            }
            Ok(None) => {
                tables.grants.pop(&key);
                tables.refusals.put(key, asked_at);
            }
            Err(_) => {}
        }
        outcome
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A token that we have never accepted. These have their own queue, since anyone can fill it.
    NewToken,
    KnownToken,
    Access,
}

pub struct Reviewer {
    upstream: OwnClient,
    queues: [(Slots, Semaphore); 3],
    reviews: Family<[(&'static str, &'static str); 2], Counter>,
    last_warning: Mutex<Option<Instant>>,
}

impl Reviewer {
    pub fn new(upstream: OwnClient, registry: &mut Registry) -> Self {
        let reviews = Family::default();
        registry.register("reviews", "Reviews asked of the apiserver", reviews.clone());
        let queues = [(); 3].map(|()| (Slots::new(MAX_QUEUED), Semaphore::new(MAX_IN_FLIGHT)));
        Self { upstream, queues, reviews, last_warning: Mutex::default() }
    }

    pub fn upstream_health(&self) -> Health {
        self.upstream.endpoints.health()
    }

    /// Returns the review's `status`, if it is a grant.
    pub async fn ask(&self, kind: Kind, spec: Value) -> Outcome<Value> {
        let (group, name, granted) = match kind {
            Kind::NewToken | Kind::KnownToken => {
                ("authentication.k8s.io", "TokenReview", "authenticated")
            }
            Kind::Access => ("authorization.k8s.io", "SubjectAccessReview", "allowed"),
        };
        let ask = async {
            let (queue, in_flight) = &self.queues[kind as usize];
            let places = 0..=spec["token"].as_str().map_or(0, str::len) / BYTES_PER_PLACE;
            let _queued = places
                .map(|_| queue.take())
                .collect::<Option<Vec<_>>>()
                .ok_or(ReviewError::Busy)?;
            let _sending = timeout(MAX_QUEUE_TIME, in_flight.acquire())
                .await
                .map_err(|_| ReviewError::Busy)?;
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
        let outcome = ask.await;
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
