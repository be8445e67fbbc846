//! The proxy's certificate, as an agent sees it.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Context, Result};
use http::Uri;
use rustls::{
    RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    pki_types::{CertificateDer, UnixTime},
    server::ParsedCertificate,
};

use super::{Args, Findings};
use crate::{
    tls::{
        files::{self, FileDigests},
        pki,
    },
    upstream::{ConnectionKind, Credentials, Target, cluster::Cluster},
};

impl Findings {
    /// When a balancer falls back, agents reach an apiserver under the proxy's address.
    pub(super) async fn check_fallback(
        &self,
        apiserver: &Target,
        server: &Uri,
        credentials: &Credentials,
    ) {
        let Ok(tls) = apiserver.dial(credentials, ConnectionKind::NoCertificate, &["h2"]).await
        else {
            return;
        };
        let (server, chain) = (Target::new(server.clone()), tls.get_ref().1.peer_certificates());
        let host = server.host_and_port().0;
        match chain.and_then(<[_]>::first).is_some_and(|leaf| pki::covers(leaf, host)) {
            true => self.pass(format!("agents can fall back to {apiserver}")),
            false => self.warn(
                format!(
                    "agents cannot fall back to {apiserver}, whose certificate does not name {host}"
                ),
                "add that name to it (with kubeadm, apiServer.certSANs), or use enrolment",
            ),
        }
    }

    /// Returns a connection to the proxy if agents would trust it. Only then do we send it credentials.
    pub(super) async fn check_certificate(&mut self, args: &Args) -> Result<Option<Cluster>> {
        let mut config = args.serve.upstream.choice.load()?.config;
        let roots: Vec<CertificateDer<'_>> = match &args.certificate_authority {
            Some(path) => files::read_certificates(path).context("--certificate-authority")?,
            None => config.root_cert.iter().flatten().cloned().map(Into::into).collect(),
        };
        let target =
            Target::new(args.server.clone().unwrap_or(Uri::from_static("https://127.0.0.1:7443")));
        let mut anyone = kube::Config::new(target.url.clone());
        (anyone.accept_invalid_certs, anyone.root_cert) = (true, Some(Vec::new()));
        let tls = match target
            .dial(
                &Credentials::new(anyone, FileDigests::default())?,
                ConnectionKind::NoCertificate,
                &["h2"],
            )
            .await
        {
            Ok(tls) => tls,
            Err(error) => {
                self.fail(
                    format!("cannot reach the proxy at {target}: {error}"),
                    "start it, or give its address as --server",
                );
                return Ok(None);
            }
        };
        let (leaf, intermediates) = tls
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::split_first)
            .context("no certificate")?;

        let (earlier, host, renew) =
            (self.failures, target.host_and_port().0, "issue a new one with `kube-levee certs`");
        match pki::covers(leaf, host) {
            true => self.pass(format!("the certificate names {host}")),
            false => self.fail(
                format!("the certificate does not name {host}, only {:?}", pki::names_in(leaf)),
                format!("{renew} --name {host}, or give --server as agents have it"),
            ),
        }
        let end = pki::not_after(leaf).unwrap_or(SystemTime::UNIX_EPOCH);
        let lasts = format!("the certificate ends in {} days", pki::days_until(Some(end)));
        match end.duration_since(SystemTime::now()) {
            Ok(left) if left > pki::RENEW_BEFORE => self.pass(lasts),
            Ok(_) => self.warn(lasts, renew),
            Err(_) => self.fail("the certificate has expired", renew),
        }
        // At a time when the leaf was valid, so that its expiry is not reported twice.
        let then = UnixTime::since_unix_epoch(
            end.min(SystemTime::now()).duration_since(SystemTime::UNIX_EPOCH)?,
        );
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let algorithms = files::provider().signature_verification_algorithms.all;
        match verify_server_cert_signed_by_trust_anchor(&ParsedCertificate::try_from(leaf)?, &store, intermediates, then, algorithms) {
            Ok(()) => self.pass("the certificate's chain leads to the CA that agents trust"),
            Err(error) => self.fail(
                format!("the certificate's chain does not lead to the CA that agents trust: {error}"),
                format!("{renew} --ca-cert or --signer; or give agents your CA, and name it as --certificate-authority"),
            ),
        }
        if self.failures > earlier {
            return Ok(None);
        }
        (config.root_cert, config.root_cert_file) =
            (Some(roots.iter().map(|root| root.to_vec()).collect()), None);
        (config.tls_server_name, config.proxy_url, config.accept_invalid_certs) =
            (None, None, false);
        Cluster::connect_to(&target, Arc::new(Credentials::new(config, FileDigests::default())?))
            .await
            .map(Some)
    }
}
