//! Which certificates are due, as a function of those that exist.
//!
//! client-go reads its CA only when it starts, so an agent goes on trusting only the CAs that there
//! were then. A new CA therefore joins the bundle years before the relay's certificate moves to it.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{names::RELAY_HOST, state::PodState};
use crate::tls::{
    files,
    pki::{self, Authority, Issued, LIFETIME, RENEW_BEFORE},
    relay_link::{REPLICA_NAME, SERVICE_NAME},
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

#[derive(Clone)]
pub struct Certificates {
    pub authority: Stored,
    pub relay: Stored,
    pub replica: Stored,
}

impl Stored {
    /// `None` if a key is missing.
    pub fn read(secret: &Secret) -> Option<Self> {
        let pem = |key| String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
        let pair = Issued { certificate: pem("tls.crt")?, key: pem("tls.key")? };
        Some(Self { pair, authority: pem("ca.crt")? })
    }

    pub fn to_data(&self) -> BTreeMap<String, ByteString> {
        let Issued { certificate, key } = &self.pair;
        let files = [("tls.crt", certificate), ("tls.key", key), ("ca.crt", &self.authority)];
        files.map(|(name, pem)| (name.into(), ByteString(pem.clone().into_bytes()))).into()
    }

    pub fn covers(&self, name: &str) -> bool {
        let Ok(pair) = self.pair.parse() else { return false };
        pair.cert.first().is_some_and(|certificate| pki::covers(certificate, name))
    }

    /// One that is damaged has no time left.
    pub fn lasts(&self, time: Duration, now: SystemTime) -> bool {
        let end = self.pair.parse().ok().and_then(|pair| pki::not_after(pair.cert.first()?));
        end.is_some_and(|end| end > now + time)
    }
}

impl Certificates {
    /// Keeps those that are still good, in the order of [`SECRETS`](super::names::SECRETS).
    pub fn renew(
        [authority, relay, replica]: [Option<Stored>; 3],
        now: SystemTime,
    ) -> Result<Self> {
        let authority = match authority.filter(|old| old.lasts(RENEW_AUTHORITY_BEFORE, now)) {
            Some(old) => old,
            None => {
                let pair = Issued::new_authority()?;
                Stored { authority: pair.certificate.clone(), pair }
            }
        };
        let relay = match relay.filter(|old| old.lasts(RENEW_BEFORE, now)) {
            Some(old) => old,
            // Every node has its key, so it names nothing that one node could use against another.
            None => issue(&authority, &[RELAY_HOST], 10 * LIFETIME)?,
        };
        let is_good =
            |old: &Stored| old.lasts(RENEW_REPLICA_BEFORE, now) && old.covers(SERVICE_NAME);
        let replica = match replica.filter(is_good) {
            Some(old) => old,
            None => issue(&authority, &[REPLICA_NAME, SERVICE_NAME], LIFETIME)?,
        };
        Ok(Self { authority, relay, replica })
    }

    pub fn all(&self) -> [&Stored; 3] {
        [&self.authority, &self.relay, &self.replica]
    }

    /// Our part of the CAs that enrolled pods trust. The relay's comes first.
    pub fn trust_for_pods(&self) -> String {
        let mut authorities = self.trust_for(&self.relay);
        if !authorities.contains(&self.replica.authority) {
            authorities += &self.replica.authority;
        }
        authorities
    }

    /// The CAs to trust for `certificate`: the one that signed it, and the one that will sign the next.
    pub fn trust_for(&self, certificate: &Stored) -> String {
        let mut authorities = vec![&*certificate.authority, &self.authority.authority];
        authorities.dedup();
        authorities.concat()
    }
}

pub fn issue(authority: &Stored, names: &[&str], lifetime: Duration) -> Result<Stored> {
    let names = Vec::from_iter(names.iter().map(|name| name.to_string()));
    let pair = Authority::parse(&authority.pair, "our CA")?.issue(&names, lifetime)?;
    Ok(Stored { pair, authority: authority.authority.clone() })
}

/// A short name for each certificate in a PEM file.
pub fn fingerprints(pem: &str) -> Vec<String> {
    let certificates = files::parse_certificates(pem).unwrap_or_default();
    let fingerprint =
        |der: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(&digest(&SHA256, der).as_ref()[..9]);
    certificates.iter().map(|der| fingerprint(der)).collect()
}

/// The CA that signed the relay's certificate, or the replicas'.
#[derive(Clone, Debug)]
pub struct SigningCa {
    pub fingerprint: String,
    pub valid_from: SystemTime,
}

impl SigningCa {
    /// From the first certificate in `pem`.
    pub fn parse(pem: &str) -> Option<Self> {
        let valid_from = pki::not_before(files::parse_certificates(pem).ok()?.first()?)?;
        Some(Self { fingerprint: fingerprints(pem).into_iter().next()?, valid_from })
    }

    pub fn is_trusted_by(&self, pod: &PodState) -> bool {
        match &pod.trusts {
            Some(fingerprints) => fingerprints.split(',').any(|given| given == self.fingerprint),
            // An earlier release enrolled it, and did not note its CAs.
            None => pod.created >= self.valid_from,
        }
    }
}

/// Shows `enroll` that its caller has the key of a relay or a replica, without revealing that key.
pub fn proof_of_key(pem: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, pem.trim().as_bytes()))
}
