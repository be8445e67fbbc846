//! Whether a caller may make a read, by SubjectAccessReview.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{
    AuthSettings, Identity, MAX_READ_WAIT,
    review::{ReviewError, ReviewKind, ReviewOutcome, Reviewer},
    review_cache::{Known, ReviewCache},
    sha256,
};
use crate::{
    api::{
        options::{Freshness, Verb},
        request::Read,
    },
    limit::Client,
};

/// The kubelet remembers a denial for as long.
const DENIAL_TTL: Duration = Duration::from_secs(30);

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
}

impl Authorizer {
    pub(super) fn new(settings: &AuthSettings, reviewer: Arc<Reviewer>) -> Self {
        Self {
            reviewer,
            verdicts: ReviewCache::new(settings.authz_ttl, DENIAL_TTL, settings.grace),
        }
    }

    /// Frees the reviews that not even an outage could make usable again.
    pub fn sweep(&self) {
        self.verdicts.sweep();
    }

    pub async fn authorize(&self, identity: &Identity, client: &Client, read: &Read) -> Access {
        // Who may read all of a resource may read any part, so one verdict covers every selector.
        let broad = AccessQuestion { identity, read, verb: read.verb(), exact: false };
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

    /// For a caller whose token is due for a review, as is its right to make this read. One request with its
    /// own token settles both, so that a watch's renewal costs the apiserver no more than it would directly.
    /// The outcome is about the token. `None` if the right needs no review.
    pub(super) fn review_as_caller(
        &self,
        identity: &Identity,
        token: &str,
        read: &Read,
    ) -> Option<Shared<BoxFuture<'static, ReviewOutcome<bool>>>> {
        let question = AccessQuestion { identity, read, verb: read.verb(), exact: false };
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
        drop(self.verdicts.review(key, async move {
            match answer.await {
                Ok(Some(is_allowed)) => Ok(is_allowed.then_some(())),
                _ => Ok(reviewer.ask(ReviewKind::Access, spec).await?.map(|_status| ())),
            }
        }));
        Some(as_caller)
    }

    async fn decide(
        &self,
        question: AccessQuestion<'_>,
        client: &Client,
        deadline: Instant,
    ) -> Access {
        let key = question.key();
        let review = |permit| {
            let reviewer = self.reviewer.clone();
            let spec = question.spec();
            self.verdicts.review(key, async move {
                let _permit = permit;
                let grant = reviewer.ask(ReviewKind::Access, spec).await?;
                Ok(grant.map(|_status| ()))
            })
        };
        let within_grace = match self.verdicts.get(&key) {
            Known::Granted { due_for_renewal, .. } => {
                if due_for_renewal && let Some(permit) = client.review_permit().now_or_never() {
                    // The review runs in a task of its own, and this caller does not wait for it.
                    drop(review(permit));
                }
                return Access::Allowed;
            }
            Known::Refused => return Access::Denied,
            Known::Lapsed { within_grace, .. } => within_grace,
            Known::Nothing => false,
        };
        let outcome = timeout_at(deadline, async {
            let permit = client.review_permit().await;
            review(permit).await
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

    /// An informer that starts with streaming lists is only ever reviewed for `watch`, but in an outage
    /// it falls back to a list at `0`. That holds just the objects that its watch from `0` would be sent.
    fn may_watch_the_same(&self, question: AccessQuestion<'_>) -> bool {
        let Verb::List(list) = &question.read.options.verb else { return false };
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
    read: &'a Read,
    verb: &'a str,
    /// Whether it is about this very request, rather than the whole resource.
    exact: bool,
}

impl AccessQuestion<'_> {
    /// What is asked, besides who asks. Both the review and its cache key are made from this.
    fn attributes(&self) -> [(&'static str, &str); 8] {
        let Read { resource, namespace, options, .. } = self.read;
        let if_exact = |value| if self.exact { value } else { "" };
        [
            ("verb", self.verb),
            ("group", &resource.group),
            ("version", &resource.version),
            ("resource", &resource.plural),
            ("namespace", if_exact(namespace.as_deref().unwrap_or_default())),
            ("name", if_exact(self.read.name().unwrap_or_default())),
            ("labelSelector", if_exact(&options.label_selector)),
            ("fieldSelector", if_exact(&options.field_selector)),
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
