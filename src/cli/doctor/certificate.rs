//! The proxy's certificate, as an agent sees it.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Context, Result};
use http::Uri;
use kube::Client;
use rustls::{
    RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    pki_types::{CertificateDer, UnixTime},
    server::ParsedCertificate,
};

use super::{Args, sheet::Sheet};
use crate::{
    file_follower::FileDigests,
    tls::{files, pki},
    upstream::{ConnectionKind, Credentials, Target, client},
};

const RENEW: &str = "issue a new one with `kube-levee certs`";

/// When a balancer falls back, agents reach an apiserver under the proxy's address.
pub async fn check_fallback(
    apiserver: &Target,
    server: &Uri,
    credentials: &Credentials,
    sheet: &Sheet,
) {
    let Ok(tls) = apiserver.dial(credentials, ConnectionKind::NoCertificate, &["h2"]).await else {
        return;
    };
    let server = Target::new(server.clone());
    let (host, _) = server.host_and_port();
    let (_, session) = tls.get_ref();
    let leaf = session.peer_certificates().and_then(<[_]>::first);
    if leaf.is_some_and(|leaf| pki::covers(leaf, host)) {
        sheet.pass(format!("agents can fall back to {apiserver}"));
        return;
    }
    sheet.warn(
        format!("agents cannot fall back to {apiserver}, whose certificate does not name {host}"),
        "add that name to it (with kubeadm, apiServer.certSANs), or use enrolment",
    );
}

/// Returns a client of the proxy if agents would trust it. Only then do we send it credentials.
pub async fn check(args: &Args, sheet: &mut Sheet) -> Result<Option<Client>> {
    let mut config = args.serve.upstream.choice.load()?.config;
    let roots: Vec<CertificateDer<'_>> = match &args.certificate_authority {
        Some(path) => files::read_certificates(path).context("--certificate-authority")?,
        None => config.root_cert.iter().flatten().cloned().map(Into::into).collect(),
    };
    let url = args.server.clone().unwrap_or(Uri::from_static("https://127.0.0.1:7443"));
    let target = Target::new(url);

    let mut trusting_anyone = kube::Config::new(target.url.clone());
    trusting_anyone.accept_invalid_certs = true;
    trusting_anyone.root_cert = Some(Vec::new());
    let trusting_anyone = Credentials::new(trusting_anyone, FileDigests::default())?;
    let tls = match target.dial(&trusting_anyone, ConnectionKind::NoCertificate, &["h2"]).await {
        Ok(tls) => tls,
        Err(error) => {
            let what = format!("cannot reach the proxy at {target}: {error}");
            sheet.fail(what, "start it, or give its address as --server");
            return Ok(None);
        }
    };
    let (_, session) = tls.get_ref();
    let (host, _) = target.host_and_port();
    let chain = session.peer_certificates().unwrap_or_default();
    let earlier_failures = sheet.failures();
    check_chain(chain, host, &roots, sheet)?;
    if sheet.failures() > earlier_failures {
        return Ok(None);
    }

    config.root_cert = Some(roots.iter().map(|root| root.to_vec()).collect());
    config.root_cert_file = None;
    config.tls_server_name = None;
    config.proxy_url = None;
    config.accept_invalid_certs = false;
    let credentials = Arc::new(Credentials::new(config, FileDigests::default())?);
    client::of_server(&target, credentials).await.map(Some)
}

fn check_chain(
    chain: &[CertificateDer<'_>],
    host: &str,
    roots: &[CertificateDer<'_>],
    sheet: &mut Sheet,
) -> Result<()> {
    let (leaf, intermediates) = chain.split_first().context("no certificate")?;
    if pki::covers(leaf, host) {
        sheet.pass(format!("the certificate names {host}"));
    } else {
        sheet.fail(
            format!("the certificate does not name {host}, only {:?}", pki::names_in(leaf)),
            format!("{RENEW} --name {host}, or give --server as agents have it"),
        );
    }

    let end = pki::not_after(leaf).unwrap_or(SystemTime::UNIX_EPOCH);
    let lasts = format!("the certificate ends in {} days", pki::days_until(Some(end)));
    match end.duration_since(SystemTime::now()) {
        Ok(left) if left > pki::RENEW_BEFORE => sheet.pass(lasts),
        Ok(_) => sheet.warn(lasts, RENEW),
        Err(_) => sheet.fail("the certificate has expired", RENEW),
    }

    // The chain is checked at a time when the leaf was valid, so that its expiry is not reported twice.
    let then = end.min(SystemTime::now()).duration_since(SystemTime::UNIX_EPOCH)?;
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    let verified = verify_server_cert_signed_by_trust_anchor(
        &ParsedCertificate::try_from(leaf)?,
        &store,
        intermediates,
        UnixTime::since_unix_epoch(then),
        files::provider().signature_verification_algorithms.all,
    );
    match verified {
        Ok(()) => sheet.pass("the certificate's chain leads to the CA that agents trust"),
        Err(error) => sheet.fail(
            format!("the certificate's chain does not lead to the CA that agents trust: {error}"),
            format!(
                "{RENEW} --ca-cert or --signer; or give agents your CA, and name it as \
                 --certificate-authority"
            ),
        ),
    }
    Ok(())
}
