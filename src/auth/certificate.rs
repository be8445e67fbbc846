//! Client certificates, read as the apiserver reads them.

use std::{
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::{parse_x509_certificate, x509::AttributeTypeAndValue};

use super::{Identity, client_ca::ClientTrust, sha256};
use crate::{
    api::identity::{AUTHENTICATED, CREDENTIAL_ID, UserInfo},
    tls::pki::not_after,
};

const UID_ATTRIBUTE: &str = "1.3.6.1.4.1.57683.2";

/// A rejection stands this long, in case it was only for a certificate not yet valid.
const REJECTION_TTL: Duration = Duration::from_secs(1);

/// The chain that a connection presented. The handshake proved that the peer holds its key, and
/// nothing more: an untrusted certificate beside a good token is no error.
#[derive(Debug)]
pub struct PeerCertificate {
    chain: Vec<CertificateDer<'static>>,
    verdict: Mutex<Option<CertificateVerdict>>,
}

#[derive(Debug)]
struct CertificateVerdict {
    trust: Weak<ClientTrust>,
    until: SystemTime,
    identity: Option<Arc<Identity>>,
}

impl PeerCertificate {
    pub fn new(chain: Vec<CertificateDer<'static>>) -> Self {
        Self { chain, verdict: Mutex::default() }
    }

    /// The chain is verified again when the CA changes or the certificate expires, even on an open
    /// connection.
    pub(super) fn identity(&self, trust: &Arc<ClientTrust>) -> Option<Arc<Identity>> {
        let mut verdict = self.verdict.lock();
        let now = SystemTime::now();
        verdict.take_if(|verdict| {
            verdict.until <= now || !verdict.trust.ptr_eq(&Arc::downgrade(trust))
        });
        let verdict = verdict.get_or_insert_with(|| {
            let identity = self.verify(trust).map(Arc::new);
            let until = identity
                .as_ref()
                .and_then(|identity| identity.expires)
                .unwrap_or(now + REJECTION_TTL);
            CertificateVerdict { trust: Arc::downgrade(trust), until, identity }
        });
        verdict.identity.clone()
    }

    fn verify(&self, trust: &ClientTrust) -> Option<Identity> {
        let (leaf, intermediates) = self.chain.split_first()?;
        trust.verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).ok()?;
        let (_, parsed) = parse_x509_certificate(leaf).ok()?;
        let subject = parsed.subject();
        let text =
            |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().ok().map(String::from);

        // Of several common names, Go keeps the last.
        let username = text(subject.iter_common_name().last()?).filter(|name| !name.is_empty())?;
        let mut groups = subject.iter_organization().map(text).collect::<Option<Vec<_>>>()?;
        let decided = |group: &String| group == AUTHENTICATED || group == "system:unauthenticated";
        if username != "system:anonymous" && !groups.iter().any(decided) {
            groups.push(AUTHENTICATED.into());
        }
        let uids =
            subject.iter_attributes().filter(|a| a.attr_type().to_id_string() == UID_ATTRIBUTE);
        let uid = match uids.collect::<Vec<_>>()[..] {
            [] => String::new(),
            [uid] => text(uid).filter(|uid| !uid.is_empty())?,
            _ => return None,
        };
        let fingerprint = sha256(leaf);
        let hex: String = fingerprint.iter().map(|byte| format!("{byte:02x}")).collect();
        let extra = [(CREDENTIAL_ID.into(), vec![format!("X509SHA256={hex}")])].into();
        let expires = self.chain.iter().filter_map(not_after).min();
        Some(Identity::new(UserInfo { username, uid, groups, extra }, fingerprint, expires, false))
    }
}
