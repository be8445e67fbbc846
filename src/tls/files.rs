//! Reading credentials from files, and writing them.

use std::{
    fs,
    io::Write,
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::{
    CipherSuite,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// Reads text as editors save it: UTF-8 or UTF-16, with or without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let utf16 = |rest: &[u8], read_unit: fn([u8; 2]) -> u16| {
        let (pairs, _) = rest.as_chunks();
        let units = Vec::from_iter(pairs.iter().copied().map(read_unit));
        String::from_utf16(&units).ok()
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Into::into),
    };
    text.with_context(|| format!("{} is not text; save it as UTF-8", path.display()))
}

pub fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| anyhow!("damaged PEM ({error}); copy the certificate again, whole"))?;
    ensure!(
        !certificates.is_empty(),
        "no certificate found; give PEM with a `BEGIN CERTIFICATE` block"
    );
    for certificate in &certificates {
        x509_parser::parse_x509_certificate(certificate)
            .map_err(|error| anyhow!("damaged certificate ({error}); copy it again, whole"))?;
    }
    Ok(certificates)
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    parse_certificates(&read_text(path)?).with_context(|| path.display().to_string())
}

pub fn read_private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let pem = read_text(path)?;
    let path = path.display();
    ensure!(
        !pem.contains("ENCRYPTED"),
        "{path}: the key is encrypted; decrypt it with `openssl pkey`"
    );
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| {
        anyhow!("{path}: no private key found; give a PKCS#8, PKCS#1 or SEC1 key in PEM")
    })
}

/// A certificate chain and the key that belongs to it.
pub fn read_key_pair(certificate: &Path, key: &Path) -> Result<CertifiedKey> {
    let pair = CertifiedKey::from_der(
        read_certificates(certificate)?,
        read_private_key(key)?,
        &provider(),
    );
    let certificate = certificate.display();
    let key = key.display();
    pair.map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            anyhow!("{key} is not the key of the first certificate in {certificate}; give a matching pair")
        }
        error => anyhow!(
            "{certificate} and {key}: {error}; use an X.509 v3 certificate with an ECDSA, Ed25519 or \
             RSA (2048 bits or more) key"
        ),
    })
}

/// Replaces a file all at once. A new one is readable only by its owner.
pub fn write_private(path: &Path, contents: &str) -> Result<()> {
    let temporary = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let write = || {
        let mut file =
            fs::File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
        // A service that could read the old file must be able to read the new one.
        if let Ok(old) = fs::metadata(path) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        file.write_all(contents.as_bytes())?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    };
    let written = write();
    if written.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    written.with_context(|| format!("cannot write {}", path.display()))
}

pub fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()))
}

/// Sets the process's default, on which kube builds its TLS settings. It prefers AES-128, as Go does.
pub fn install_provider() {
    let mut provider = aws_lc_rs::default_provider();
    provider
        .cipher_suites
        .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    // This fails only if a default is installed already.
    let _ = provider.install_default();
}
