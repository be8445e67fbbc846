//! Whether a caller may make a read, by SubjectAccessReview.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use super::{
    Identity, Settings,
    review::{Kind, Known, ReviewCache, ReviewError, Reviewer},
    sha256,
};
use crate::{
    api::request::Read,
    limit::{Client, Shed},
};

/// As in the kubelet.
const DENIAL_TTL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Allowed,
    /// By a review that has expired, while upstream cannot be asked.
    AllowedOnGrace,
    /// Not known to be allowed. The apiserver words the denial, and audits it.
    Denied,
}

pub struct Authorizer {
    reviewer: Arc<Reviewer>,
    verdicts: Arc<ReviewCache<()>>,
}

impl Authorizer {
    pub(super) fn new(settings: &Settings, reviewer: Arc<Reviewer>) -> Self {
        Self {
            reviewer,
            verdicts: ReviewCache::new(settings.authz_ttl, DENIAL_TTL, settings.grace),
        }
    }

    /// Frees the reviews that not even an outage could make usable again.
    pub fn sweep(&self) {
        self.verdicts.sweep();
    }

    pub async fn authorize(
        &self,
        identity: &Identity,
        client: &Client,
        read: &Read,
    ) -> Result<Access, Shed> {
        // Who may read all of a resource may read any part, so one verdict covers every selector.
        let broad = Question { identity, read, exact: false };
        let access = self.decide(broad, client).await;
        let options = &read.options;
        let narrows = read.namespace.is_some()
            || !options.label_selector.is_empty()
            || !options.field_selector.is_empty();
        match access {
            Ok(Access::Denied) | Err(Shed::Unreachable) if narrows || identity.shared => {
                self.decide(Question { exact: true, ..broad }, client).await
            }
            access => access,
        }
    }

    async fn decide(&self, question: Question<'_>, client: &Client) -> Result<Access, Shed> {
        let key = question.key();
        let outcome = match self.verdicts.get(&key) {
            Known::Fresh(outcome) => Ok(outcome),
            _ => {
                let permit = client.review_permit().await;
                let (reviewer, spec) = (self.reviewer.clone(), question.spec());
                let review = Box::pin(async move {
                    let _permit = permit;
                    Ok(reviewer.ask(Kind::Access, spec).await?.map(drop))
                });
                self.verdicts.review(key, review).await
            }
        };
        match outcome {
            Ok(Some(())) => Ok(Access::Allowed),
            Ok(None) | Err(ReviewError::Failed) => Ok(Access::Denied),
            Err(ReviewError::Busy) => Err(Shed::Reviews),
            Err(ReviewError::Unreachable) => match self.verdicts.get(&key) {
                Known::Lapsed(())
                    if question.identity.has_grace(self.reviewer.upstream_health()) =>
                {
                    Ok(Access::AllowedOnGrace)
                }
                _ => Err(Shed::Unreachable),
            },
        }
    }
}

#[derive(Clone, Copy)]
struct Question<'a> {
    identity: &'a Identity,
    read: &'a Read,
    /// About this very request, rather than the whole resource.
    exact: bool,
}

impl Question<'_> {
    /// What is asked, besides who asks. Both the review and its cache key are made from this.
    fn attributes(&self) -> [(&'static str, &str); 8] {
        let Read { resource, namespace, options, .. } = self.read;
        let if_exact = |value| if self.exact { value } else { "" };
        [
            ("verb", self.read.verb()),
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
