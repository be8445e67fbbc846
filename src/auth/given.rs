//! Which objects the apiserver has lately given to which credential. That is a verdict on `get` too,
//! and one that costs no review.

use tokio::time::Instant;

use super::{AuthSettings, Digest, Identity, recent_keys::RecentKeys, sha256};
use crate::api::get::Get;

pub struct GivenObjects {
    keys: RecentKeys,
}

impl GivenObjects {
    pub fn new(settings: &AuthSettings) -> Self {
        // It stands for both reviews, so it outlasts neither.
        Self { keys: RecentKeys::new(settings.authn_ttl.min(settings.authz_ttl)) }
    }

    pub fn contains(&self, identity: &Identity, get: &Get) -> bool {
        self.keys.contains(&key(identity, get))
    }

    /// The apiserver has answered this caller's own request, which was sent after `since`.
    pub fn insert(&self, identity: &Identity, get: &Get, since: Instant) {
        self.keys.insert(key(identity, get), since);
    }

    pub fn remove(&self, identity: &Identity, get: &Get) {
        self.keys.remove(&key(identity, get));
    }

    pub fn sweep(&self) {
        self.keys.sweep();
    }
}

fn key(identity: &Identity, get: &Get) -> Digest {
    // No part of a path that we understand has a slash, so no two objects share a text.
    let collection = get.resource.path(get.namespace.as_deref());
    let parts: [&[u8]; 5] =
        [&identity.credential, &identity.digest, collection.as_bytes(), b"/", get.name.as_bytes()];
    sha256(&parts.concat())
}
