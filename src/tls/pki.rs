//! Issuing serving certificates, and keeping a private CA on disk.

use std::{
    env, fs,
    net::IpAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};
use x509_parser::parse_x509_certificate;

use super::files;

pub const LIFETIME: Duration = Duration::from_secs(365 * 86_400);

/// A certificate this near its end is renewed if it is ours, and reported if it is not.
pub const RENEW_BEFORE: Duration = Duration::from_secs(30 * 86_400);

/// Certificates start this far back, for nodes whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// A certificate and its key, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

impl Issued {
    pub fn new_authority() -> Result<Self> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: authority_for(&key)?, key: key.serialize_pem() })
    }

    pub fn parse(&self) -> Result<CertifiedKey> {
        let chain = files::parse_certificates(&self.certificate)?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())?;
        Ok(CertifiedKey::from_der(chain, key, &files::provider())?)
    }
}

fn authority_for(key: &KeyPair) -> Result<String> {
    let mut params = params("kube-levee CA", &[], SystemTime::now() + 10 * LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    Ok(params.self_signed(key)?.pem())
}

pub struct Authority {
    /// Its certificate, in PEM.
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
    expires: SystemTime,
    is_root: bool,
}

impl Authority {
    pub fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let pair = files::read_key_pair(certificate, key)?;
        Self::new(&pair, &files::read_private_key(key)?, &certificate.display().to_string())
    }

    pub fn parse(pem: &Issued, name: &str) -> Result<Self> {
        Self::new(&pem.parse()?, &PrivateKeyDer::from_pem_slice(pem.key.as_bytes())?, name)
    }

    fn new(pair: &CertifiedKey, key: &PrivateKeyDer<'_>, name: &str) -> Result<Self> {
        let der = pair.end_entity_cert()?;
        let (_, parsed) = parse_x509_certificate(der)?;
        ensure!(parsed.is_ca(), "{name} is not a CA's certificate; give the cluster's ca.crt");
        let expires = not_after(der).filter(|end| *end > SystemTime::now());
        Ok(Self {
            expires: expires.with_context(|| format!("{name} has expired; renew the CA"))?,
            issuer: Issuer::from_ca_cert_der(der, KeyPair::try_from(key)?)?,
            // The file's own text will not do, because it may hold the key too.
            pem: to_pem(&pair.cert),
            is_root: is_signed_by(der, der),
        })
    }

    /// The private CA in `folder`, made if there is none. A damaged one is never replaced, since
    /// agents trust it.
    pub fn keep(folder: &Path) -> Result<Self> {
        let _lock = lock(folder)?;
        Self::keep_locked(folder)
    }

    fn keep_locked(folder: &Path) -> Result<Self> {
        let certificate = folder.join("ca.crt");
        let key = folder.join("ca.key");
        if !certificate.exists() {
            if !key.exists() {
                files::write_private(&key, &KeyPair::generate()?.serialize_pem())?;
            }
            let pair = KeyPair::try_from(&files::read_private_key(&key)?)?;
            files::write_private(&certificate, &authority_for(&pair)?)?;
        }
        Self::load(&certificate, &key)
    }

    pub fn issue(&self, names: &[String], lifetime: Duration) -> Result<Issued> {
        let mut params =
            params("kube-levee", names, self.expires.min(SystemTime::now() + lifetime))?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = new_serving_key()?;
        let chain = if self.is_root { "" } else { &self.pem };
        Ok(Issued {
            certificate: params.signed_by(&key, &self.issuer)?.pem() + chain,
            key: key.serialize_pem(),
        })
    }
}

/// Every handshake signs with it, and rcgen's default of P-384 takes several times as long.
pub fn new_serving_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

pub fn params(common_name: &str, names: &[String], end: SystemTime) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.not_before = (SystemTime::now() - CLOCK_SKEW).into();
    params.not_after = end.into();
    Ok(params)
}

/// The serving certificate in `folder`, issued anew if it is missing, old, or short of a name.
pub fn keep_serving_pair(folder: &Path, names: &[String]) -> Result<CertifiedKey> {
    let _lock = lock(folder)?;
    let authority = Authority::keep_locked(folder)?;
    let certificate = folder.join("tls.crt");
    let key = folder.join("tls.key");
    let kept = files::read_key_pair(&certificate, &key).ok();
    let mut names = names.to_vec();
    if let Some(leaf) = kept.as_ref().and_then(|pair| pair.cert.first()) {
        let lasts = not_after(leaf)
            .is_some_and(|end| end >= authority.expires.min(SystemTime::now() + RENEW_BEFORE));
        let signed =
            files::parse_certificates(&authority.pem)?.iter().any(|ca| is_signed_by(leaf, ca));
        if lasts && signed && names.iter().all(|name| covers(leaf, name)) {
            return kept.context("no certificate");
        }
        // Another proxy may share the folder, and need the names that it has.
        names.extend(names_in(leaf));
    }
    names.sort();
    names.dedup();
    let issued = authority.issue(&names, LIFETIME)?;
    files::write_private(&key, &issued.key)?;
    files::write_private(&certificate, &issued.certificate)?;
    files::read_key_pair(&certificate, &key)
}

pub fn default_state_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".local/state")));
    Ok(base
        .context("there is no home folder to keep certificates in; pass --state-dir")?
        .join("kube-levee"))
}

/// Checks a DNS name or an IP address that a certificate is to be valid for.
pub fn parse_name(name: &str) -> Result<String, &'static str> {
    match ServerName::try_from(name.strip_prefix("*.").unwrap_or(name)) {
        Ok(_) => Ok(name.into()),
        Err(_) => Err("write a DNS name or an IP address, without a scheme or a port"),
    }
}

pub fn not_before(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    let (_, parsed) = parse_x509_certificate(certificate).ok()?;
    Some(parsed.validity().not_before.to_datetime().into())
}

pub fn not_after(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    let (_, parsed) = parse_x509_certificate(certificate).ok()?;
    Some(parsed.validity().not_after.to_datetime().into())
}

pub fn days_until(end: Option<SystemTime>) -> u64 {
    end.and_then(|end| end.duration_since(SystemTime::now()).ok())
        .map_or(0, |left| left.as_secs() / 86_400)
}

pub fn covers(certificate: &CertificateDer<'_>, name: &str) -> bool {
    let Ok(name) = ServerName::try_from(name.replace('*', "any")) else { return false };
    let Ok(parsed) = ParsedCertificate::try_from(certificate) else { return false };
    verify_server_name(&parsed, &name).is_ok()
}

pub fn names_in(certificate: &CertificateDer<'_>) -> Vec<String> {
    use x509_parser::extensions::GeneralName;

    let Ok((_, parsed)) = parse_x509_certificate(certificate) else { return Vec::new() };
    let Ok(Some(names)) = parsed.subject_alternative_name() else { return Vec::new() };
    let text = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(IpAddr::from([a, b, c, d]).to_string()),
        GeneralName::IPAddress(bytes) => {
            Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string())
        }
        _ => None,
    };
    names.value.general_names.iter().filter_map(text).collect()
}

fn is_signed_by(certificate: &CertificateDer<'_>, ca: &CertificateDer<'_>) -> bool {
    let Ok((_, certificate)) = parse_x509_certificate(certificate) else { return false };
    let Ok((_, ca)) = parse_x509_certificate(ca) else { return false };
    certificate.verify_signature(Some(ca.public_key())).is_ok()
}

/// Two processes that start together must not each make a CA.
fn lock(folder: &Path) -> Result<fs::File> {
    let open = || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let file = fs::File::open(folder)?;
        file.lock()?;
        std::io::Result::Ok(file)
    };
    open().map_err(|error| anyhow!("cannot use the folder {}: {error}", folder.display()))
}

pub fn to_pem(certificates: &[CertificateDer<'_>]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    certificates
        .iter()
        .map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), config))
        .collect()
}
