//! `--local-token-checks`: accepting a shared account's token without a review of its own.
//!
//! Of the apiserver's checks of such a token, we make those that differ between its pods. The rest we
//! infer from a precedent: its recent verdict on another token of the same kind.
//!
//! | The apiserver checks | Here |
//! |---|---|
//! | The signature, and the times | [`SigningKeys::verify`], and [`claims::Claims::user`] |
//! | That it still has the key, and knows the issuer and an audience | The precedent |
//! | That the account exists, with that uid | The precedent |
//! | That the pod exists, with that uid | [`AccountPods`] |
//! | Any other binding | The token is reviewed |
//!
//! A local check never refuses, and its verdict is never remembered.

mod claims;
mod keys;
mod pods;
mod precedent;

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::Mutex;
use prometheus_client::{metrics::counter::Counter, registry::Registry};
use tokio::time::{Instant, timeout_at};

use self::{
    claims::{Reference, TokenKind},
    keys::SigningKeys,
    pods::AccountPods,
    precedent::{PRECEDENT_TTL, Precedent},
};
use super::{AuthSettings, Caller, Digest, Identity, review::Reviewer};
use crate::{api::identity::service_account, upstream::OwnClient};

/// A watch of pods is shown to be current every 7 s, as of about 3 s earlier.
const PODS_TTL: Duration = Duration::from_secs(15);

const MAX_TOKENS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
const MAX_KINDS: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

pub struct LocalChecks {
    keys: SigningKeys,
    /// By user name. Only these accounts are checked here.
    accounts: HashMap<String, AccountPods>,
    /// Only to spare the signature's check on each request.
    signed: Mutex<LruCache<Digest, Arc<SignedToken>>>,
    precedents: Mutex<LruCache<TokenKind, Arc<Precedent>>>,
    reviewer: Arc<Reviewer>,
    grace: Duration,
    accepted: Counter,
}

/// A token that one of the apiserver's keys has signed.
struct SignedToken {
    identity: Arc<Identity>,
    key_id: String,
    pod: Option<Reference>,
    precedent: Arc<Precedent>,
}

impl LocalChecks {
    pub fn new(settings: &AuthSettings, reviewer: Arc<Reviewer>, registry: &mut Registry) -> Self {
        let accounts = settings.shared_identities.iter().filter_map(|user| {
            // They go into a path, so they must be valid.
            let (namespace, name) = service_account(user)?;
            Some((user.clone(), AccountPods::new(namespace, name)))
        });
        let accepted = Counter::default();
        let help = "Requests whose token was accepted without a review of its own";
        registry.register("local_token_checks", help, accepted.clone());
        Self {
            keys: SigningKeys::default(),
            accounts: accounts.collect(),
            signed: Mutex::new(LruCache::sparse(MAX_TOKENS)),
            precedents: Mutex::new(LruCache::sparse(MAX_KINDS)),
            reviewer,
            grace: settings.grace,
            accepted,
        }
    }

    /// Follows the keys and the pods, for ever.
    pub async fn run(&self, own: &OwnClient) {
        let pods = join_all(self.accounts.values().map(|pods| pods.follow(own)));
        tokio::join!(self.keys.follow(own), pods);
    }

    /// `None` if the token must be reviewed. Only a request that `is_read` waits for a precedent's renewal.
    pub async fn check(
        &self,
        digest: Digest,
        token: &str,
        is_read: bool,
        deadline: Instant,
    ) -> Option<Caller> {
        let signed = self.verify(digest, token)?;
        let SignedToken { identity, precedent, .. } = &*signed;
        // A token of a pod that is gone must not stand for its kind.
        timeout_at(deadline, self.pod_seen_at(&signed)).await.ok()??;
        precedent.renew(&self.reviewer, token, identity);
        if !precedent.is_younger_than(PRECEDENT_TTL) {
            if !is_read && precedent.is_younger_than(PRECEDENT_TTL + self.grace) {
                return Some(Caller::Unreviewed(Some(identity.clone())));
            }
            let _ = timeout_at(deadline, precedent.until_reviewed()).await;
        }

        let pod_seen_at = timeout_at(deadline, self.pod_seen_at(&signed)).await.ok()??;
        let holds_with = |grace: Duration| {
            precedent.is_younger_than(PRECEDENT_TTL + grace)
                && pod_seen_at.elapsed() < PODS_TTL + grace
        };
        let on_grace = !holds_with(Duration::ZERO);
        let has_grace =
            || holds_with(self.grace) && identity.has_grace(self.reviewer.upstream_health());
        if identity.has_expired() || (on_grace && !has_grace()) {
            return None;
        }
        self.accepted.inc();
        Some(Caller::Token { identity: identity.clone(), on_grace })
    }

    /// Whose token this is, if it fails the check only because what we know has grown old.
    pub fn last_known(&self, digest: &Digest) -> Option<Arc<Identity>> {
        let signed = self.signed.lock().peek(digest).cloned()?;
        let pods = self.accounts.get(&signed.identity.user.username)?;
        let had_its_pod = signed.pod.as_ref().is_none_or(|pod| pods.had(pod));
        let had_a_precedent = signed.precedent.accepted_at().is_some();
        (had_its_pod && had_a_precedent && !signed.identity.has_expired())
            .then(|| signed.identity.clone())
    }

    async fn pod_seen_at(&self, token: &SignedToken) -> Option<Instant> {
        let Some(pod) = &token.pod else { return Some(Instant::now()) };
        self.accounts.get(&token.identity.user.username)?.seen_alive_at(pod).await
    }

    fn verify(&self, digest: Digest, token: &str) -> Option<Arc<SignedToken>> {
        let known = self.signed.lock().get(&digest).cloned();
        let signed = known.or_else(|| self.verify_anew(digest, token))?;
        (self.keys.has(&signed.key_id) && !signed.identity.has_expired()).then_some(signed)
    }

    fn verify_anew(&self, digest: Digest, token: &str) -> Option<Arc<SignedToken>> {
        let (key_id, claims) = self.keys.verify(token)?;
        let user = claims.user(SystemTime::now())?;
        if !self.accounts.contains_key(&user.username) {
            return None;
        }
        let kind = claims.kind(&key_id, &user);
        let precedent = self.precedents.lock().get_or_insert(kind, Arc::default).clone();
        let identity = Arc::new(Identity::new(user, digest, Some(claims.expires()), true));
        let signed = Arc::new(SignedToken { identity, key_id, pod: claims.into_pod(), precedent });
        self.signed.lock().put(digest, signed.clone());
        Some(signed)
    }
}
