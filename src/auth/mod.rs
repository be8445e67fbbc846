//! Who a caller is and what it may read, by the apiserver's own verdict.

mod access;
mod certificate;
mod client_ca;
mod given;
mod identity;
mod local;
mod recent_keys;
mod review;
mod review_cache;
#[cfg(test)]
mod tests;
mod token;

use std::{collections::HashSet, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use http::{HeaderMap, header};
use prometheus_client::registry::Registry;

pub use self::{
    access::{Access, Authorizer},
    certificate::PeerCertificate,
    given::GivenObjects,
    identity::{Caller, Identity},
    token::ReviewAllowance,
};
use self::{
    client_ca::ClientCa,
    identity::{Digest, sha256},
    review::Reviewer,
    token::Tokens,
};
use crate::{
    api::request::Read,
    limit::Shed,
    upstream::{Asserter, OwnClient},
};

/// After this, a read is forwarded. Until then waiting is better: a herd of new agents has a queue
/// of reviews, and forwarding their reads is the load that we exist to prevent.
const MAX_READ_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct AuthSettings {
    pub authn_ttl: Duration,
    pub authz_ttl: Duration,
    /// How long an expired review stays usable while upstream is unreachable.
    pub grace: Duration,
    /// Accounts whose pods share their verdicts.
    pub shared_identities: HashSet<String>,
    /// Whether those accounts' tokens may be accepted without a review of their own.
    pub local_token_checks: bool,
    pub client_ca_file: Option<PathBuf>,
    pub reload_interval: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    #[error("Unauthorized")]
    Unauthorized,
    #[error("it knows no client CA")]
    NoClientCa,
    #[error(transparent)]
    Shed(#[from] Shed),
}

/// Both halves, which share one queue of reviews.
pub fn new(
    settings: AuthSettings,
    upstream: OwnClient,
    asserter: Arc<Asserter>,
    registry: &mut Registry,
) -> anyhow::Result<(Arc<Authenticator>, Arc<Authorizer>)> {
    let reviewer = Arc::new(Reviewer::new(upstream.clone(), registry));
    let authorizer = Arc::new(Authorizer::new(&settings, reviewer.clone()));
    let authenticator = Authenticator {
        client_ca: ClientCa::new(&settings, upstream, asserter)?,
        tokens: Tokens::new(settings, reviewer, authorizer.clone(), registry),
    };
    Ok((Arc::new(authenticator), authorizer))
}

/// Finds out who a caller is.
pub struct Authenticator {
    client_ca: ClientCa,
    tokens: Tokens,
}

impl Authenticator {
    /// Follows the client CA, and what local checks need, for ever.
    pub async fn run(&self, own: &OwnClient) {
        let local_checks = self.tokens.local_checks.as_ref().map(|checks| checks.run(own));
        tokio::join!(self.client_ca.follow(), OptionFuture::from(local_checks));
    }

    /// Tries what the apiserver tries, in its order: the certificate, then the token. `read` is the
    /// request, if a mirror might answer it.
    pub async fn authenticate(
        &self,
        certificate: Option<&PeerCertificate>,
        headers: &HeaderMap,
        allowance: &ReviewAllowance,
        read: Option<&Read>,
    ) -> Result<Caller, AuthError> {
        let token = headers.get(header::AUTHORIZATION).and_then(token::bearer);
        if let Some(certificate) = certificate {
            // Without the CA we cannot tell whether the certificate or the token names the caller.
            let trust = self.client_ca.trust().await?.ok_or(AuthError::NoClientCa)?;
            match (certificate.identity(&trust), token) {
                (Some(identity), _) => return Ok(Caller::Certificate(identity)),
                (None, None) => return Err(AuthError::Unauthorized),
                (None, Some(_)) => {}
            }
        }
        match token {
            Some(token) => self.tokens.authenticate(token, allowance, read).await,
            None => Ok(Caller::Unproven),
        }
    }

    /// Upstream answered 401 to this caller, so its review is out of date.
    pub fn forget(&self, caller: &Caller) {
        if let Caller::Token { identity, .. } | Caller::Unreviewed(Some(identity)) = caller {
            self.tokens.forget(identity);
        }
    }

    /// Frees the reviews that not even an outage could make usable again.
    pub fn sweep(&self) {
        self.tokens.sweep();
    }
}
