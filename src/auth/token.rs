//! Bearer tokens, by TokenReview. Only their hashes are kept.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::HeaderValue;
use serde_json::{Value, json};

use super::{
    AuthError, Caller, Identity, Settings,
    review::{Kind, Known, ReviewCache, ReviewError, Reviewer},
    sha256,
};
use crate::{
    api::identity::UserInfo,
    limit::{Rate, Shed},
};

/// Short, because a new token can reach an apiserver before its account does.
const REJECTION_TTL: Duration = Duration::from_secs(1);

/// How fast one connection may present tokens that we have never accepted. It is per connection
/// because, behind a balancer that translates addresses, every agent has the same one.
#[derive(Debug)]
pub struct ReviewAllowance(Option<Rate>);

impl Default for ReviewAllowance {
    fn default() -> Self {
        const PER_SECOND: f64 = 5.0;
        // kube-controller-manager starts with a token for each of its controllers.
        const BURST: u32 = 64;
        Self(Rate::new(PER_SECOND, BURST))
    }
}

impl ReviewAllowance {
    fn take(&self) -> bool {
        self.0.as_ref().is_none_or(|rate| rate.take(1).is_ok())
    }
}

/// The token of an `Authorization` header, if there is only one way to read it.
pub fn bearer(header: &HeaderValue) -> Option<&str> {
    let (scheme, token) = str::from_utf8(header.as_bytes()).ok()?.split_once(' ')?;
    // A fold is vectorised, where `all` would look at a kilobyte one byte at a time.
    let plain =
        token.bytes().fold(!token.is_empty(), |plain, byte| plain & byte.is_ascii_graphic());
    (plain && scheme.eq_ignore_ascii_case("bearer")).then_some(token)
}

pub struct Tokens {
    reviewer: Arc<Reviewer>,
    reviews: Arc<ReviewCache<Arc<Identity>>>,
    shared_identities: Arc<HashSet<String>>,
}

impl Tokens {
    pub fn new(settings: Settings, reviewer: Arc<Reviewer>) -> Self {
        let reviews = ReviewCache::new(settings.authn_ttl, REJECTION_TTL, settings.grace);
        Self { reviewer, reviews, shared_identities: Arc::new(settings.shared_identities) }
    }

    pub async fn authenticate(
        &self,
        token: &str,
        allowance: &ReviewAllowance,
    ) -> Result<Caller, AuthError> {
        let key = sha256(token.as_bytes());
        let lapsed = match self.reviews.get(&key) {
            Known::Fresh(None) => return Err(AuthError::Unauthorized),
            Known::Fresh(Some(identity)) if identity.has_expired() => return Ok(Caller::Unproven),
            Known::Fresh(Some(identity)) => return Ok(Caller::Token { identity, on_grace: false }),
            Known::Lapsed(identity) => Some(identity),
            Known::Nothing if !self.reviews.is_in_flight(&key) && !allowance.take() => {
                return Err(Shed::Reviews.into());
            }
            Known::Nothing => None,
        };
        let kind = if lapsed.is_some() { Kind::KnownToken } else { Kind::NewToken };
        // No audiences: naming any would accept tokens that were meant for someone else.
        let (spec, expires) = (json!({ "token": token }), expiry(token));
        let (reviewer, shared_identities) = (self.reviewer.clone(), self.shared_identities.clone());
        let review = Box::pin(async move {
            let Some(mut status) = reviewer.ask(kind, spec).await? else { return Ok(None) };
            let user = serde_json::from_value::<UserInfo>(status["user"].take()).ok();
            let user = user.filter(|user| !user.username.is_empty()).ok_or(ReviewError::Failed)?;
            let shared = shared_identities.contains(&user.username);
            Ok(Some(Arc::new(Identity::new(user, key, expires, shared))))
        });
        match self.reviews.review(key, review).await {
            Ok(Some(identity)) => Ok(Caller::Token { identity, on_grace: false }),
            Ok(None) => Err(AuthError::Unauthorized),
            Err(ReviewError::Failed) => Ok(Caller::Unproven),
            Err(ReviewError::Busy) => Err(Shed::Reviews.into()),
            Err(ReviewError::Unreachable) => match self.reviews.get(&key) {
                Known::Lapsed(identity) if identity.has_grace(self.reviewer.upstream_health()) => {
                    Ok(Caller::Token { identity, on_grace: true })
                }
                _ => Err(Shed::Unreachable.into()),
            },
        }
    }

    pub fn forget(&self, identity: &Identity) {
        self.reviews.forget(&identity.credential);
    }

    pub fn sweep(&self) {
        self.reviews.sweep();
    }
}

/// The `exp` of a JWT. It is believed only once the apiserver has accepted the token.
fn expiry(token: &str) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_token_is_read() {
        let read = |text: &str| {
            bearer(&HeaderValue::from_bytes(text.as_bytes()).unwrap()).map(String::from)
        };
        assert_eq!(read("bEaReR a.b-c~").unwrap(), "a.b-c~");
        for text in
            ["Bearer", "Bearer ", "Bearer  a", "Bearer a b", "Bearer a\t", "Bearer é", "Basic a"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
