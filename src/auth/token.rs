//! Bearer tokens, by TokenReview. Only their hashes are kept.

use std::{
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::HeaderValue;
use serde_json::{Value, json};

use super::{
    Auth, AuthError, Caller, Identity,
    review::{Kind, Known, ReviewError},
    sha256,
};
use crate::{api::identity::UserInfo, limit::Shed};

/// How fast one connection may present tokens that we have never accepted. It is per connection
/// because, behind a balancer that translates addresses, every agent has the same one.
#[derive(Debug)]
pub struct ReviewAllowance(DefaultDirectRateLimiter);

impl Default for ReviewAllowance {
    fn default() -> Self {
        const PER_SECOND: NonZeroU32 = NonZeroU32::new(5).unwrap();
        // kube-controller-manager starts with a token for each of its controllers.
        const BURST: NonZeroU32 = NonZeroU32::new(64).unwrap();
        Self(RateLimiter::direct(Quota::per_second(PER_SECOND).allow_burst(BURST)))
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

impl Auth {
    pub(super) async fn authenticate_token(
        &self,
        token: &str,
        allowance: &ReviewAllowance,
    ) -> Result<Caller, AuthError> {
        let key = sha256(token.as_bytes());
        let lapsed = match self.tokens.get(&key) {
            Known::Fresh(None) => return Err(AuthError::Unauthorized),
            Known::Fresh(Some(identity)) if identity.has_expired() => return Ok(Caller::Unproven),
            Known::Fresh(Some(identity)) => return Ok(Caller::Token { identity, on_grace: false }),
            Known::Lapsed(identity) => Some(identity),
            Known::Nothing if !self.tokens.is_in_flight(&key) && allowance.0.check().is_err() => {
                return Err(Shed::Reviews.into());
            }
            Known::Nothing => None,
        };
        let kind = if lapsed.is_some() { Kind::KnownToken } else { Kind::NewToken };
        // No audiences: naming any would accept tokens that were meant for someone else.
        let (spec, expires) = (json!({ "token": token }), expiry(token));
        let (reviewer, settings) = (self.reviewer.clone(), self.settings.clone());
        let review = Box::pin(async move {
            let Some(mut status) = reviewer.ask(kind, spec).await? else { return Ok(None) };
            let user = serde_json::from_value::<UserInfo>(status["user"].take()).ok();
            let user = user.filter(|user| !user.username.is_empty()).ok_or(ReviewError::Failed)?;
            let shared = settings.shared_identities.contains(&user.username);
            Ok(Some(Arc::new(Identity::new(user, key, expires, shared))))
        });
        match self.tokens.review(key, review).await {
            Ok(Some(identity)) => Ok(Caller::Token { identity, on_grace: false }),
            Ok(None) => Err(AuthError::Unauthorized),
            Err(ReviewError::Failed) => Ok(Caller::Unproven),
            Err(ReviewError::Busy) => Err(Shed::Reviews.into()),
            Err(ReviewError::Unreachable) => match self.tokens.get(&key) {
                Known::Lapsed(identity) if self.has_grace(&identity) => {
                    Ok(Caller::Token { identity, on_grace: true })
                }
                _ => Err(Shed::Unreachable.into()),
            },
        }
    }

    /// Whether a lapsed review may stand in for one that upstream cannot give.
    pub(super) fn has_grace(&self, identity: &Identity) -> bool {
        let reachable = self.upstream.health() == crate::upstream::Health::Up;
        !reachable && identity.expires.is_some() && !identity.has_expired()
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
