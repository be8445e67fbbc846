//! Certificates for a test cluster.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};

use super::Scratch;

const MONTHS: Duration = Duration::from_secs(90 * 86_400);

#[derive(Clone, Debug)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Pair {
    /// Writes `NAME.crt` and `NAME.key`, and returns their paths.
    pub fn save(&self, folder: &Scratch, name: &str) -> (String, String) {
        (
            folder.write(&format!("{name}.crt"), &self.certificate),
            folder.write(&format!("{name}.key"), &self.key),
        )
    }
}

pub struct Ca(CertifiedIssuer<'static, KeyPair>);

impl Ca {
    pub fn new(name: &str) -> Self {
        let mut params = params(Some(name), &[], 10 * MONTHS);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn pair(&self) -> Pair {
        Pair { certificate: self.pem(), key: self.0.key().serialize_pem() }
    }

    pub fn server(&self, name: &str) -> Pair {
        self.server_for(name, &["127.0.0.1", "localhost"], MONTHS)
    }

    pub fn server_for(&self, name: &str, hosts: &[&str], lifetime: Duration) -> Pair {
        self.sign(params(Some(name), hosts, lifetime), ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn client(&self, name: &str, groups: &[&str]) -> Pair {
        self.client_for(Some(name), groups, MONTHS)
    }

    /// At most two groups: rcgen keeps one value per type, and has two ways to name this type.
    pub fn client_for(&self, name: Option<&str>, groups: &[&str], lifetime: Duration) -> Pair {
        let mut params = params(name, &[], lifetime);
        for (kind, group) in [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])]
            .into_iter()
            .zip(groups)
        {
            params.distinguished_name.push(kind, *group);
        }
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn sign(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Pair {
        params.extended_key_usages = vec![usage];
        let key = KeyPair::generate().unwrap();
        Pair {
            certificate: params.signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

fn params(name: Option<&str>, hosts: &[&str], lifetime: Duration) -> CertificateParams {
    let mut params =
        CertificateParams::new(hosts.iter().map(|host| host.to_string()).collect::<Vec<_>>())
            .unwrap();
    params.distinguished_name = DistinguishedName::new();
    if let Some(name) = name {
        params.distinguished_name.push(DnType::CommonName, name);
    }
    params.not_before = (SystemTime::now() - Duration::from_secs(3600)).into();
    params.not_after = (SystemTime::now() + lifetime).into();
    params
}
