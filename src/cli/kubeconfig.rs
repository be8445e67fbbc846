//! `kube-levee kubeconfig`: a kubeconfig that points at the proxy.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::Uri;
use rustls::CertificateError;
use serde_json::json;
use tokio::time::timeout;

use super::flags::{parse_namespaced, parse_period, parse_server};
use crate::{
    tls::{files, pki},
    upstream::{ConnectionKind, Credentials, SendError, Target, client, kubeconfig::Choice},
};

/// The proxy need not be reachable from here.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Without --service-account or --token-file, it holds your kubeconfig's current user."
)]
pub struct Args {
    /// The proxy's address, as agents reach it
    #[arg(long, value_name = "URL", default_value = "https://127.0.0.1:7443", value_parser = parse_server)]
    server: Uri,

    #[command(flatten)]
    trust: ProxyTrust,

    /// Hold a new token of this service account
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_namespaced)]
    service_account: Option<(String, String)>,

    /// How long that token lasts
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_period)]
    duration: Duration,

    /// Read the token from this file where the kubeconfig is used, as an agent's pod does
    #[arg(long, value_name = "FILE", conflicts_with = "service_account")]
    token_file: Option<PathBuf>,

    /// Write to this new file, readable only by you [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    source: Choice,
}

/// How to verify the proxy's certificate.
#[derive(Debug, clap::Args)]
pub struct ProxyTrust {
    /// The CA of the proxy's certificate [default: the private CA in --state-dir, and the cluster's]
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,

    /// Where `serve` keeps its private CA [default: ~/.local/state/kube-levee]
    #[arg(long, value_name = "FOLDER", env = "KUBE_LEVEE_STATE_DIR", hide_env = true)]
    state_dir: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(path) = &args.output {
        ensure!(!path.exists(), "{} exists; remove it, or choose another --output", path.display());
    }
    let source = args.source.load().map(|loaded| loaded.config);
    let made_a_ca = args.trust.folder()?.filter(|folder| !folder.join("ca.crt").exists());
    let authorities = args.trust.authorities(source.as_ref().ok())?;
    if let Err(error) = handshake(&args.server, &authorities).await {
        warn_of_failed_handshake(&error, &args.server, made_a_ca.as_deref());
    }
    let namespace =
        source.as_ref().map_or("default", |config| &config.default_namespace).to_owned();
    let (user, namespace) = match (&args.service_account, &args.token_file) {
        (Some((namespace, name)), _) => {
            let cluster = client::of_kubeconfig(&args.source).await?;
            let issued = client::new_token(&cluster, namespace, name, args.duration).await?;
            eprintln!("The token ends at {}.", issued.expiration_timestamp.0);
            (json!({ "token": issued.token }), namespace.clone())
        }
        (None, Some(path)) => (json!({ "tokenFile": std::path::absolute(path)? }), namespace),
        (None, None) => (serde_json::to_value(source?.auth_info)?, namespace),
    };
    let server = args.server.to_string();
    let cluster = json!({
        "server": server.trim_end_matches('/'),
        "certificate-authority-data": BASE64_STANDARD.encode(authorities),
    });
    let context = json!({ "cluster": "kube-levee", "user": "kube-levee", "namespace": namespace });
    let yaml = serde_saphyr::to_string(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "kube-levee",
        "clusters": [{ "name": "kube-levee", "cluster": cluster }],
        "contexts": [{ "name": "kube-levee", "context": context }],
        "users": [{ "name": "kube-levee", "user": user }],
    }))?;
    match &args.output {
        Some(path) => files::write_private(path, &yaml),
        None => Ok(io::stdout().write_all(yaml.as_bytes())?),
    }
}

/// The proxy need not be reachable from here, so only a sign of a wrong kubeconfig is reported.
fn warn_of_failed_handshake(error: &anyhow::Error, server: &Uri, made_a_ca: Option<&Path>) {
    let remedy = "give the --state-dir that `serve` has, or --certificate-authority";
    match (error.downcast_ref(), made_a_ca) {
        (Some(SendError::Untrusted(why)), _) if is_about_the_name(why) => eprintln!(
            "warning: the proxy's certificate does not name the host of {server}; give `serve` --tls-san"
        ),
        (Some(SendError::Untrusted(_)), _) => eprintln!(
            "warning: this kubeconfig does not trust the proxy at {server} ({error}); {remedy}"
        ),
        (_, Some(folder)) => eprintln!(
            "warning: {} had no CA, so this kubeconfig trusts a new one. If the proxy already has a certificate, {remedy}",
            folder.display()
        ),
        (_, None) => {}
    }
}

fn is_about_the_name(error: &CertificateError) -> bool {
    matches!(
        error,
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. }
    )
}

/// It sends no credential.
async fn handshake(server: &Uri, authorities: &str) -> Result<()> {
    let credentials = Credentials::trusting(server.clone(), authorities)?;
    let target = Target::new(server.clone());
    timeout(HANDSHAKE_TIMEOUT, target.dial(&credentials, ConnectionKind::NoCertificate, &["h2"]))
        .await??;
    Ok(())
}

impl ProxyTrust {
    /// `None` if a CA is given.
    fn folder(&self) -> Result<Option<PathBuf>> {
        if self.certificate_authority.is_some() {
            return Ok(None);
        }
        match &self.state_dir {
            Some(folder) => Ok(Some(folder.clone())),
            None => pki::default_state_dir().map(Some),
        }
    }

    /// The CAs to trust, in PEM. By default it works whichever of the two signed the certificate.
    pub fn authorities(&self, source: Option<&kube::Config>) -> Result<String> {
        let certificates = match &self.certificate_authority {
            Some(path) => files::read_certificates(path).context("--certificate-authority")?,
            None => {
                let folder = self.folder()?.unwrap_or_default();
                let mut certificates =
                    files::parse_certificates(&pki::Authority::keep(&folder)?.pem)?;
                let of_cluster = source.and_then(|config| config.root_cert.clone());
                certificates.extend(of_cluster.unwrap_or_default().into_iter().map(Into::into));
                certificates
            }
        };
        Ok(pki::to_pem(&certificates))
    }
}
