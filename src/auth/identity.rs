//! Who a caller turned out to be.

use std::{sync::Arc, time::SystemTime};

use aws_lc_rs::digest::{SHA256, digest};

use crate::{
    api::identity::UserInfo,
    limit::ClientKey,
    upstream::{Health, Sender},
};

pub type Digest = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Digest {
    let mut out = Digest::default();
    out.copy_from_slice(digest(&SHA256, bytes).as_ref());
    out
}

/// A user, as proven by one credential.
#[derive(Debug)]
pub struct Identity {
    pub user: UserInfo,
    pub client: Arc<ClientKey>,
    pub(super) credential: Digest,
    /// When the credential itself ends, if that is known.
    pub(super) expires: Option<SystemTime>,
    /// Whether questions about a whole resource leave the pod out.
    pub(super) shared: bool,
    /// It stands for the user in questions about one request.
    pub(super) digest: Digest,
    /// It stands for the user in questions about a whole resource.
    pub(super) broad_digest: Digest,
}

impl Identity {
    pub(super) fn new(
        user: UserInfo,
        credential: Digest,
        expires: Option<SystemTime>,
        shared: bool,
    ) -> Self {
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

    pub(super) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= SystemTime::now())
    }

    /// Whether an expired review may stand in for one that upstream cannot give.
    pub(super) fn has_grace(&self, upstream: Health) -> bool {
        upstream != Health::Up && self.expires.is_some() && !self.has_expired()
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
    /// A token on which we have no verdict now, and who it was if we had one before. It is only
    /// forwarded, so the apiserver decides. That earlier identity sets its limits, and nothing else.
    Unreviewed(Option<Arc<Identity>>),
    /// It is anonymous, or has a credential that we cannot read. It is only forwarded.
    Unproven,
}

impl Caller {
    pub fn identity(&self) -> Option<&Arc<Identity>> {
        match self {
            Self::Token { identity, .. } | Self::Certificate(identity) => Some(identity),
            Self::Unreviewed(_) | Self::Unproven => None,
        }
    }

    /// Who it is, or last was. That is good enough for limits and counts, and for nothing else.
    pub fn last_known(&self) -> Option<&Arc<Identity>> {
        if let Self::Unreviewed(known) = self { known.as_ref() } else { self.identity() }
    }

    /// Whose limits apply, unless they are those of its connection.
    pub fn client(&self) -> Option<&Arc<ClientKey>> {
        self.last_known().map(|identity| &identity.client)
    }

    pub fn sender(&self) -> Sender<'_> {
        match self {
            Self::Token { .. } | Self::Unreviewed(Some(_)) => Sender::Token,
            Self::Unreviewed(None) => Sender::UnreviewedToken,
            Self::Certificate(identity) => Sender::Certificate(&identity.user),
            Self::Unproven => Sender::Unproven,
        }
    }
}
