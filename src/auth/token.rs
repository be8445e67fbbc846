//! Bearer tokens, by review or by a local check. Only their hashes are kept.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::future::{BoxFuture, OptionFuture};
use http::HeaderValue;
use prometheus_client::registry::Registry;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{
    AuthError, AuthSettings, Authorizer, Caller, Digest, Identity, MAX_READ_WAIT,
    local::LocalChecks,
    review::{ReviewKind, ReviewOutcome, Reviewer},
    review_cache::{Known, ReviewCache},
    sha256,
};
use crate::{
    api::{identity::SERVICE_ACCOUNT_PREFIX, request::Read},
    limit::{Rate, Shed},
    upstream::Health,
};

/// A rejection is soon forgotten, because a new token can reach an apiserver before its account does.
const REJECTION_TTL: Duration = Duration::from_secs(1);

/// For a request that is forwarded anyway, a review only says whose limits apply.
const MAX_OTHER_WAIT: Duration = Duration::from_secs(2);

/// How fast one connection may present tokens that we have never accepted. It is per connection
/// because, behind a balancer that translates addresses, every agent has the same one.
#[derive(Debug)]
pub struct ReviewAllowance {
    rate: Option<Rate>,
}

impl Default for ReviewAllowance {
    fn default() -> Self {
        const PER_SECOND: f64 = 5.0;
        // kube-controller-manager starts with a token for each of its controllers.
        const BURST: u32 = 64;
        Self { rate: Rate::new(PER_SECOND, BURST) }
    }
}

impl ReviewAllowance {
    fn take(&self) -> bool {
        self.rate.as_ref().is_none_or(|rate| rate.take(1).is_ok())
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
    authorizer: Arc<Authorizer>,
    /// There are none without `--local-token-checks`.
    pub local_checks: Option<LocalChecks>,
}

impl Tokens {
    pub fn new(
        settings: AuthSettings,
        reviewer: Arc<Reviewer>,
        authorizer: Arc<Authorizer>,
        registry: &mut Registry,
    ) -> Self {
        let new_checks = || LocalChecks::new(&settings, reviewer.clone(), registry);
        Self {
            local_checks: settings.local_token_checks.then(new_checks),
            reviews: ReviewCache::new(settings.authn_ttl, REJECTION_TTL, settings.grace),
            shared_identities: Arc::new(settings.shared_identities),
            reviewer,
            authorizer,
        }
    }

    /// Only a `read`, which might come from a mirror, is worth a long wait for a review.
    pub async fn authenticate(
        &self,
        token: &str,
        allowance: &ReviewAllowance,
        read: Option<&Read>,
    ) -> Result<Caller, AuthError> {
        let key = sha256(token.as_bytes());
        let deadline = Instant::now() + if read.is_some() { MAX_READ_WAIT } else { MAX_OTHER_WAIT };
        if let Some(local_checks) = &self.local_checks
            && matches!(self.reviews.get(&key), Known::Lapsed { .. } | Known::Nothing)
            && let Some(caller) =
                Box::pin(local_checks.check(key, token, read.is_some(), deadline)).await
        {
            return Ok(caller);
        }
        let (known, within_grace) = match self.reviews.get(&key) {
            Known::Refused => return Err(AuthError::Unauthorized),
            Known::Granted { value, .. } if value.has_expired() => {
                return Ok(Caller::Unreviewed(None));
            }
            Known::Granted { value: identity, due_for_renewal } => {
                if due_for_renewal {
                    // The review runs in a task of its own, and this caller does not wait for it.
                    drop(self.review(key, token, ReviewKind::KnownToken));
                }
                return Ok(Caller::Token { identity, on_grace: false });
            }
            Known::Lapsed { value, within_grace } => {
                (Some(value).filter(|known| !known.has_expired()), within_grace)
            }
            Known::Nothing => {
                let known = self.local_checks.as_ref().and_then(|checks| checks.last_known(&key));
                if known.is_none() && !self.reviews.is_in_flight(&key) && !allowance.take() {
                    return Err(Shed::Reviews.into());
                }
                (known, false)
            }
        };
        let review = match &known {
            Some(identity) => self.review_again(identity, token, read),
            None => self.review(key, token, ReviewKind::NewToken),
        };
        if read.is_none() && known.is_some() {
            return Ok(Caller::Unreviewed(known));
        }
        let outcome = timeout_at(deadline, review).await;
        let health = self.reviewer.upstream_health();
        match (outcome, known) {
            (Ok(Ok(Some(identity))), _) => Ok(Caller::Token { identity, on_grace: false }),
            (Ok(Ok(None)), _) => Err(AuthError::Unauthorized),
            (_, Some(identity)) if within_grace && identity.has_grace(health) => {
                Ok(Caller::Token { identity, on_grace: true })
            }
            _ if health == Health::Down => Err(Shed::Unreachable.into()),
            // A review that failed is no verdict.
            (_, known) => Ok(Caller::Unreviewed(known)),
        }
    }

    fn review(
        &self,
        key: Digest,
        token: &str,
        kind: ReviewKind,
    ) -> BoxFuture<'static, ReviewOutcome<Arc<Identity>>> {
        self.reviews.review(key, self.token_review(key, token, kind))
    }

    /// Who a service account's token stands for cannot change, so any request that it passes renews it.
    fn review_again(
        &self,
        identity: &Arc<Identity>,
        token: &str,
        read: Option<&Read>,
    ) -> BoxFuture<'static, ReviewOutcome<Arc<Identity>>> {
        let key = identity.credential;
        let is_of_an_account = identity.user.username.starts_with(SERVICE_ACCOUNT_PREFIX);
        let read = read.filter(|_| is_of_an_account && !self.reviews.is_in_flight(&key));
        let as_caller =
            read.and_then(|read| self.authorizer.review_as_caller(identity, token, read));
        let token_review = self.token_review(key, token, ReviewKind::KnownToken);
        let identity = identity.clone();
        let review = async move {
            match OptionFuture::from(as_caller).await {
                Some(Ok(accepted)) => Ok(accepted.map(|_is_allowed| identity)),
                None | Some(Err(_)) => token_review.await,
            }
        };
        self.reviews.review(key, Box::pin(review))
    }

    /// Nothing is asked until the future is polled.
    fn token_review(
        &self,
        key: Digest,
        token: &str,
        kind: ReviewKind,
    ) -> BoxFuture<'static, ReviewOutcome<Arc<Identity>>> {
        let token = token.to_owned();
        let reviewer = self.reviewer.clone();
        let shared_identities = self.shared_identities.clone();
        Box::pin(async move {
            let Some(user) = reviewer.ask_about_token(kind, &token).await? else { return Ok(None) };
            let shared = shared_identities.contains(&user.username);
            Ok(Some(Arc::new(Identity::new(user, key, expiry(&token), shared))))
        })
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
