//! Whether a caller may make a read, by SubjectAccessReview.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use serde_json::{Value, json};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout_at},
};

use super::{
    AuthSettings, Identity, MAX_READ_WAIT,
    recent_keys::RecentKeys,
    review::{ReviewError, ReviewKind, ReviewOutcome, Reviewer},
    review_cache::{Known, ReviewCache},
    sha256,
};
use crate::{
    api::{
        options::{Freshness, Verb},
        request::Read,
        resource::Resource,
    },
    limit::Client,
};

/// The kubelet remembers a denial for as long.
const DENIAL_TTL: Duration = Duration::from_secs(30);

/// A question about getting any object has this name, which none can have. With no name at all,
/// RBAC would allow it to a role whose `resourceNames` are `[""]`.
const ANY_OBJECT: &str = "kube-levee/any";

/// A right to `get` is worth a review only if it is of use twice within this time.
const REPEAT_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Allowed,
    /// A review that has expired allows it, while upstream cannot be asked.
    AllowedOnGrace,
    /// It is not known to be allowed. The apiserver words the denial, and audits it.
    Denied,
}

pub struct Authorizer {
    reviewer: Arc<Reviewer>,
    verdicts: Arc<ReviewCache<()>>,
    /// The questions about `get` that were lately of use, and had no verdict.
    wanted: RecentKeys,
}

impl Authorizer {
    pub(super) fn new(settings: &AuthSettings, reviewer: Arc<Reviewer>) -> Self {
        Self {
            reviewer,
            verdicts: ReviewCache::new(settings.authz_ttl, DENIAL_TTL, settings.grace),
            wanted: RecentKeys::new(REPEAT_WINDOW),
        }
    }

    /// Frees the reviews that not even an outage could make usable again.
    pub fn sweep(&self) {
        self.verdicts.sweep();
        self.wanted.sweep();
    }

    pub async fn authorize(&self, identity: &Identity, client: &Client, read: &Read) -> Access {
        // Who may read all of a resource may read any part, so one verdict covers every selector.
        let broad = AccessQuestion::broad(identity, read);
        let options = &read.options;
        let narrows = read.namespace.is_some()
            || read.name().is_some()
            || !options.label_selector.is_empty()
            || !options.field_selector.is_empty();
        let deadline = Instant::now() + MAX_READ_WAIT;
        match self.decide(broad, client, deadline).await {
            Access::Denied if narrows || identity.shared => {
                self.decide(AccessQuestion { exact: true, ..broad }, client, deadline).await
            }
            access => access,
        }
    }

    /// Whether a review says that the caller may get every object of the resource. It waits for none,
    /// since forwarding a GET is as quick and as cheap.
    pub fn may_get_any(&self, identity: &Identity, client: &Client, resource: &Resource) -> bool {
        let question = AccessQuestion { identity, resource, read: None, verb: "get", exact: false };
        let key = question.key();
        let (is_allowed, needs_review) = match self.verdicts.get(&key) {
            Known::Granted { due_for_renewal, .. } => (true, due_for_renewal),
            Known::Refused => (false, false),
            Known::Lapsed { .. } | Known::Nothing => {
                let is_repeated = self.wanted.contains(&key);
                self.wanted.insert(key, Instant::now());
                (false, is_repeated)
            }
        };
        if needs_review && let Some(permit) = client.review_permit().now_or_never() {
            drop(self.review(question, permit));
        }
        is_allowed
    }

    /// For a caller whose token is due for a review, as is its right to make this read. One request with its
    /// own token settles both, so that a watch's renewal costs the apiserver no more than it would directly.
    /// The outcome is about the token. `None` if the right needs no review.
    pub(super) fn review_as_caller(
        &self,
        identity: &Identity,
        token: &str,
        read: &Read,
    ) -> Option<Shared<BoxFuture<'static, ReviewOutcome<bool>>>> {
        let question = AccessQuestion::broad(identity, read);
        let key = question.key();
        // A shared verdict is on the account without any pod, which no token stands for.
        if identity.shared
            || matches!(self.verdicts.get(&key), Known::Granted { .. } | Known::Refused)
        {
            return None;
        }
        let spec = question.spec();
        let reviewer = self.reviewer.clone();
        let token = token.to_owned();
        let attributes = spec["resourceAttributes"].clone();
        let as_caller = async move { reviewer.ask_as(&token, attributes).await }.boxed().shared();

        let reviewer = self.reviewer.clone();
        let answer = as_caller.clone();
        let review = async move {
            match answer.await {
                Ok(Some(is_allowed)) => Ok(is_allowed.then_some(())),
                _ => Ok(reviewer.ask(ReviewKind::Access, spec).await?.map(|_status| ())),
            }
        };
        drop(self.verdicts.review(key, Box::pin(review)));
        Some(as_caller)
    }

    async fn decide(
        &self,
        question: AccessQuestion<'_>,
        client: &Client,
        deadline: Instant,
    ) -> Access {
        let within_grace = match self.verdicts.get(&question.key()) {
            Known::Granted { due_for_renewal, .. } => {
                if due_for_renewal && let Some(permit) = client.review_permit().now_or_never() {
                    // The review runs in a task of its own, and this caller does not wait for it.
                    drop(self.review(question, permit));
                }
                return Access::Allowed;
            }
            Known::Refused => return Access::Denied,
            Known::Lapsed { within_grace, .. } => within_grace,
            Known::Nothing => false,
        };
        let outcome = timeout_at(deadline, async {
            let permit = client.review_permit().await;
            self.review(question, permit).await
        });
        match outcome.await.unwrap_or(Err(ReviewError::Busy)) {
            Ok(Some(())) => Access::Allowed,
            Ok(None) => Access::Denied,
            Err(_) => {
                let was_allowed = within_grace || self.may_watch_the_same(question);
                let has_grace = question.identity.has_grace(self.reviewer.upstream_health());
                if was_allowed && has_grace { Access::AllowedOnGrace } else { Access::Denied }
            }
        }
    }

    fn review(
        &self,
        question: AccessQuestion<'_>,
        permit: Option<OwnedSemaphorePermit>,
    ) -> BoxFuture<'static, ReviewOutcome<()>> {
        let reviewer = self.reviewer.clone();
        let spec = question.spec();
        let review = async move {
            let _permit = permit;
            let grant = reviewer.ask(ReviewKind::Access, spec).await?;
            Ok(grant.map(|_status| ()))
        };
        self.verdicts.review(question.key(), Box::pin(review))
    }

    /// An informer that starts with streaming lists is only ever reviewed for `watch`, but in an outage
    /// it falls back to a list at `0`. That holds just the objects that its watch from `0` would be sent.
    fn may_watch_the_same(&self, question: AccessQuestion<'_>) -> bool {
        let verb = question.read.map(|read| &read.options.verb);
        let Some(Verb::List(list)) = verb else { return false };
        if list.freshness != Freshness::Any {
            return false;
        }
        match self.verdicts.get(&AccessQuestion { verb: "watch", ..question }.key()) {
            Known::Granted { .. } => true,
            Known::Lapsed { within_grace, .. } => within_grace,
            Known::Refused | Known::Nothing => false,
        }
    }
}

#[derive(Clone, Copy)]
struct AccessQuestion<'a> {
    identity: &'a Identity,
    resource: &'a Resource,
    /// A question about `get` has none.
    read: Option<&'a Read>,
    verb: &'a str,
    /// Whether it is about this very request, rather than the whole resource.
    exact: bool,
}

impl<'a> AccessQuestion<'a> {
    fn broad(identity: &'a Identity, read: &'a Read) -> Self {
        Self {
            identity,
            resource: &read.resource,
            read: Some(read),
            verb: read.verb(),
            exact: false,
        }
    }

    /// What is asked, besides who asks. Both the review and its cache key are made from this.
    fn attributes(&self) -> [(&'static str, &str); 8] {
        let read = self.read.filter(|_| self.exact);
        let name = if self.read.is_none() { Some(ANY_OBJECT) } else { read.and_then(Read::name) };
        [
            ("verb", self.verb),
            ("group", &self.resource.group),
            ("version", &self.resource.version),
            ("resource", &self.resource.plural),
            ("namespace", read.and_then(|read| read.namespace.as_deref()).unwrap_or_default()),
            ("name", name.unwrap_or_default()),
            ("labelSelector", read.map_or("", |read| &read.options.label_selector)),
            ("fieldSelector", read.map_or("", |read| &read.options.field_selector)),
        ]
    }

    fn key(&self) -> super::Digest {
        let mut bytes = Vec::with_capacity(256);
        bytes.extend(if self.exact { self.identity.digest } else { self.identity.broad_digest });
        for (_, value) in self.attributes() {
            bytes.extend((value.len() as u32).to_le_bytes());
            bytes.extend(value.as_bytes());
        }
        sha256(&bytes)
    }

    fn spec(&self) -> Value {
        let user = &self.identity.user;
        let user = if self.identity.shared && !self.exact { &user.without_pod() } else { user };
        let mut attributes = json!({});
        for (name, value) in self.attributes().into_iter().filter(|(_, value)| !value.is_empty()) {
            attributes[name] = if name.ends_with("Selector") {
                json!({ "rawSelector": value })
            } else {
                json!(value)
            };
        }
        json!({
            "user": user.username,
            "uid": user.uid,
            "groups": user.groups,
            "extra": user.extra,
            "resourceAttributes": attributes,
        })
    }
}
