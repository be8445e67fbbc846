//! Which certificates are due, as a function of those that exist.
//!
//! client-go reads its CA only when it starts, so an agent goes on trusting only the CAs that there
//! were then. A new CA therefore joins the bundle years before the relay's certificate moves to it.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::installation::RELAY_HOST;
use crate::tls::{
    pki::{self, Authority, Issued, LIFETIME, RENEW_BEFORE},
    relay_link::REPLICA_NAME,
};

const RENEW_AUTHORITY_BEFORE: Duration = LIFETIME.saturating_mul(3);
const RENEW_REPLICA_BEFORE: Duration = RENEW_BEFORE.saturating_mul(4);

/// What one Secret holds.
#[derive(Clone, PartialEq, Eq)]
pub struct Stored {
    pub pair: Issued,
    /// The certificate of the CA that signed it.
    pub authority: String,
}

pub struct Certificates {
    pub authority: Stored,
    pub relay: Stored,
    pub replica: Stored,
}

impl Stored {
    /// One that is damaged has no time left.
    pub fn lasts(&self, time: Duration, now: SystemTime) -> bool {
        let end = self.pair.parse().ok().and_then(|pair| pki::not_after(pair.cert.first()?));
        end.is_some_and(|end| end > now + time)
    }
}

impl Certificates {
    /// Keeps those that are still good, in the order of [`SECRETS`](super::installation::SECRETS).
    pub fn renew(
        [authority, relay, replica]: [Option<Stored>; 3],
        now: SystemTime,
    ) -> Result<Self> {
        let authority = match authority.filter(|old| old.lasts(RENEW_AUTHORITY_BEFORE, now)) {
            Some(old) => old,
            None => Issued::new_authority()
                .map(|pair| Stored { authority: pair.certificate.clone(), pair })?,
        };
        let relay = match relay.filter(|old| old.lasts(RENEW_BEFORE, now)) {
            Some(old) => old,
            // Every node has its key, so it names nothing that one node could use against another.
            None => issue(&authority, RELAY_HOST, 10 * LIFETIME)?,
        };
        let replica = match replica.filter(|old| old.lasts(RENEW_REPLICA_BEFORE, now)) {
            Some(old) => old,
            None => issue(&authority, REPLICA_NAME, LIFETIME)?,
        };
        Ok(Self { authority, relay, replica })
    }

    pub fn all(&self) -> [&Stored; 3] {
        [&self.authority, &self.relay, &self.replica]
    }

    /// The CAs to trust for `certificate`: the one that signed it, and the one that will sign the next.
    pub fn trust_for(&self, certificate: &Stored) -> String {
        let mut authorities = vec![&*certificate.authority, &self.authority.authority];
        authorities.dedup();
        authorities.concat()
    }
}

pub fn issue(authority: &Stored, name: &str, lifetime: Duration) -> Result<Stored> {
    let pair = Authority::parse(&authority.pair, "our CA")?.issue(&[name.into()], lifetime)?;
    Ok(Stored { pair, authority: authority.authority.clone() })
}
