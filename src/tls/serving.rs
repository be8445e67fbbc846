//! The serving certificate, and its replacement without a restart.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use futures_util::future::join_all;
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, UnixTime},
    server::{
        ClientHello, NoServerSessionStorage, ResolvesServerCert,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::{
    files, pki,
    relay_link::{CHECK_PROTOCOL, REPLICA_NAME, SERVICE_NAME},
};
use crate::file_follower::{FileDigests, FileFollower, FileNews};

/// Where the serving certificate comes from.
#[derive(Clone, Debug)]
pub enum Certificate {
    Files {
        certificate: PathBuf,
        key: PathBuf,
    },
    /// Issued for these names by a private CA that is kept in this folder.
    Generated {
        folder: PathBuf,
        names: Vec<String>,
    },
}

impl Certificate {
    fn load(&self, files_read: &mut FileDigests) -> Result<CertifiedKey> {
        match self {
            Self::Files { certificate, key } => {
                files_read.add(certificate);
                files_read.add(key);
                files::read_key_pair(certificate, key).context("--tls-cert-file")
            }
            Self::Generated { folder, names } => {
                // Loading it renews it when it is near its end.
                files_read.add_the_time();
                pki::keep_serving_pair(folder, names).context(
                    "cannot keep a generated certificate; fix --state-dir, or pass --tls-cert-file",
                )
            }
        }
    }
}

pub struct Tls {
    pub acceptor: TlsAcceptor,
    certificates: Arc<ServingCertificates>,
}

impl Tls {
    /// Relays and enrolled pods get `for_relays`, if there is one, and everybody else `usual`.
    pub fn new(usual: Certificate, for_relays: Option<Certificate>) -> Result<Self> {
        let usual = Current::load(usual)?;
        let for_relays = for_relays.map(Current::load).transpose()?;
        let certificates = Arc::new(ServingCertificates { usual, for_relays });
        let provider = files::provider();
        let verifier = Arc::new(AnyClient(provider.signature_verification_algorithms));
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(certificates.clone());
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), CHECK_PROTOCOL.into()];
        // client-go never resumes a session, so tickets would be work for nothing.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { acceptor: Arc::new(config).into(), certificates })
    }

    /// Whether a caller who asks for [`SERVICE_NAME`] is an enrolled pod, which trusts the apiservers too.
    pub fn serves_enrolled_pods(&self) -> bool {
        self.certificates.for_enrolled_pods().is_some()
    }

    pub fn expires_at(&self) -> Option<std::time::SystemTime> {
        let end = |current: &Current| current.pair.load().cert.first().and_then(pki::not_after);
        self.certificates.all().filter_map(end).min()
    }

    /// Follows the certificates' files, for ever.
    pub async fn follow(self: Arc<Self>, interval: Duration) {
        join_all(self.certificates.all().map(|current| current.follow(interval))).await;
    }
}

#[derive(Debug)]
struct ServingCertificates {
    usual: Current,
    for_relays: Option<Current>,
}

impl ServingCertificates {
    fn all(&self) -> impl Iterator<Item = &Current> {
        [&self.usual].into_iter().chain(&self.for_relays)
    }

    /// `None` if the operator's own certificate has their name, for agents that trust nothing else.
    fn for_enrolled_pods(&self) -> Option<Arc<CertifiedKey>> {
        let ours = self.for_relays.as_ref()?.pair.load_full();
        let usual = self.usual.pair.load();
        let covers = |name| usual.cert.first().is_some_and(|leaf| pki::covers(leaf, name));
        let is_taken = covers(SERVICE_NAME) && !covers(REPLICA_NAME);
        (!is_taken).then_some(ours)
    }
}

impl ResolvesServerCert for ServingCertificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let ours = match hello.server_name() {
            Some(REPLICA_NAME) => self.for_relays.as_ref().map(|current| current.pair.load_full()),
            Some(SERVICE_NAME) => self.for_enrolled_pods(),
            _ => None,
        };
        Some(ours.unwrap_or_else(|| self.usual.pair.load_full()))
    }
}

#[derive(Debug)]
struct Current {
    source: Certificate,
    pair: ArcSwap<CertifiedKey>,
}

impl Current {
    fn load(source: Certificate) -> Result<Self> {
        let pair = source.load(&mut FileDigests::default())?;
        Ok(Self { source, pair: ArcSwap::from_pointee(pair) })
    }

    async fn follow(&self, interval: Duration) {
        let source = self.source.clone();
        let mut follower = FileFollower::new(interval, move |files_read| source.load(files_read));
        loop {
            match follower.next_look().await {
                FileNews::Loaded(pair) if pair.cert != self.pair.load().cert => {
                    info!("reloaded the serving certificate");
                    self.pair.store(Arc::new(pair));
                }
                FileNews::Broken(problem) => {
                    warn!("keeping the old serving certificate: {problem}")
                }
                FileNews::Loaded(_) | FileNews::Nothing => {}
            }
        }
    }
}

/// For a server that asks for no client certificate.
pub fn plain_server(pair: CertifiedKey) -> Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(files::provider())
        .with_safe_default_protocol_versions()?;
    let mut config =
        builder.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// Asks for a certificate and checks that the client holds its key, as the apiserver does.
/// Whether it is trusted is decided for each request, in `auth`.
#[derive(Debug)]
struct AnyClient(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
