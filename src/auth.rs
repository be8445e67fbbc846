//! Who a caller is and what it may read, by the apiserver's own verdict.

mod access;
mod certificate;
mod client_ca;
mod review;
mod token;

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest::{SHA256, digest};
use http::{HeaderMap, header};
use prometheus_client::registry::Registry;

pub use self::{access::Access, certificate::PeerCertificate, token::ReviewAllowance};
use self::{
    client_ca::ClientCa,
    review::{ReviewCache, Reviewer},
};
use crate::{
    api::identity::UserInfo,
    limit::{ClientKey, Shed},
    upstream::{Sender, Upstream},
};

/// As in the kubelet.
const DENIAL_TTL: Duration = Duration::from_secs(30);
/// Short, because a new token can reach an apiserver before its account does.
const REJECTION_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Settings {
    pub authn_ttl: Duration,
    pub authz_ttl: Duration,
    /// How long an expired review stays usable while upstream is unreachable.
    pub grace: Duration,
    /// Accounts whose pods share their verdicts.
    pub shared_identities: HashSet<String>,
    pub client_ca_file: Option<PathBuf>,
    pub reload_interval: Duration,
}

type Digest = [u8; 32];

fn sha256(bytes: &[u8]) -> Digest {
    let mut out = Digest::default();
    out.copy_from_slice(digest(&SHA256, bytes).as_ref());
    out
}

/// A user, as proven by one credential.
#[derive(Debug)]
pub struct Identity {
    pub user: UserInfo,
    pub client: Arc<ClientKey>,
    credential: Digest,
    /// When the credential itself ends, if that is known.
    expires: Option<SystemTime>,
    /// Whether questions about a whole resource leave the pod out.
    shared: bool,
    /// Of the user in exact questions, and in broad ones.
    digest: Digest,
    broad_digest: Digest,
}

impl Identity {
    fn new(user: UserInfo, credential: Digest, expires: Option<SystemTime>, shared: bool) -> Self {
        let digest_of = |user: &UserInfo| sha256(serde_json::json!(user).to_string().as_bytes());
        let prefix = credential.first_chunk().map_or(0, |prefix| u64::from_be_bytes(*prefix));
        Self {
            client: Arc::new(ClientKey::of(&user, prefix)),
            digest: digest_of(&user),
            broad_digest: if shared { digest_of(&user.without_pod()) } else { digest_of(&user) },
            user,
            credential,
            expires,
            shared,
        }
    }

    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= SystemTime::now())
    }
}

#[derive(Clone, Debug)]
pub enum Caller {
    Token {
        identity: Arc<Identity>,
        /// Its review has expired, and upstream cannot be asked.
        on_grace: bool,
    },
    Certificate(Arc<Identity>),
    /// Anonymous, or with a credential that we could not have reviewed. Only forwarded.
    Unproven,
}

impl Caller {
    pub fn identity(&self) -> Option<&Arc<Identity>> {
        match self {
            Self::Token { identity, .. } | Self::Certificate(identity) => Some(identity),
            Self::Unproven => None,
        }
    }

    pub fn sender(&self) -> Sender<'_> {
        match self {
            Self::Token { .. } => Sender::Token,
            Self::Certificate(identity) => Sender::Certificate(&identity.user),
            Self::Unproven => Sender::Unproven,
        }
    }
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

pub struct Auth {
    settings: Settings,
    upstream: Arc<Upstream>,
    client_ca: ClientCa,
    reviewer: Arc<Reviewer>,
    tokens: Arc<ReviewCache<Arc<Identity>>>,
    verdicts: Arc<ReviewCache<()>>,
}

impl Auth {
    pub fn new(
        settings: Settings,
        upstream: Arc<Upstream>,
        registry: &mut Registry,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            client_ca: ClientCa::new(settings.client_ca_file.clone())?,
            reviewer: Arc::new(Reviewer::new(upstream.clone(), registry)),
            tokens: ReviewCache::new(settings.authn_ttl, REJECTION_TTL, settings.grace),
            verdicts: ReviewCache::new(settings.authz_ttl, DENIAL_TTL, settings.grace),
            settings,
            upstream,
        })
    }

    /// Follows the client CA, for ever.
    pub async fn run(&self) {
        self.client_ca.follow(&self.upstream, self.settings.reload_interval).await;
    }

    /// Tries what the apiserver tries, in its order: the certificate, then the token.
    pub async fn authenticate(
        &self,
        certificate: Option<&PeerCertificate>,
        headers: &HeaderMap,
        allowance: &ReviewAllowance,
    ) -> Result<Caller, AuthError> {
        let token = headers.get(header::AUTHORIZATION).and_then(token::bearer);
        if let Some(certificate) = certificate {
            // Without the CA we cannot tell whether the certificate or the token names the caller.
            let trust = self.client_ca.trust(&self.upstream).await?.ok_or(AuthError::NoClientCa)?;
            match (certificate.identity(&trust), token) {
                (Some(identity), _) => return Ok(Caller::Certificate(identity)),
                (None, None) => return Err(AuthError::Unauthorized),
                (None, Some(_)) => {}
            }
        }
        match token {
            Some(token) => self.authenticate_token(token, allowance).await,
            None => Ok(Caller::Unproven),
        }
    }

    /// Upstream answered 401 to this caller, so its review is out of date.
    pub fn forget(&self, caller: &Caller) {
        if let Caller::Token { identity, .. } = caller {
            self.tokens.forget(&identity.credential);
        }
    }

    /// Frees the reviews that not even an outage could make usable again.
    pub fn sweep(&self) {
        self.tokens.sweep();
        self.verdicts.sweep();
    }
}
