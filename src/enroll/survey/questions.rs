//! What `doctor` asks of each kind of our pods.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use rustls::{ClientConfig, RootCertStore, pki_types::ServerName};
use serde_json::Value;
use tokio_rustls::TlsConnector;

use super::findings::{Findings, RelayAnswer, ReplicaAnswer};
use crate::{
    admin,
    enroll::{PodPorts, PodState, certificates::proof_of_key, port::ENROLL_NAME},
    file_follower::FileDigests,
    tls::files,
    upstream::{Credentials, Target, client, directory::Directory},
};

/// Some mirrors are read only when a pod starts, which on a quiet cluster is rare.
const UNREAD_AFTER: Duration = Duration::from_secs(3600);

/// Its `/status` answers only on loopback, so this goes mostly by its metrics.
pub async fn ask_replica(ports: &PodPorts, pod: &PodState, port: u16) -> Result<ReplicaAnswer> {
    let metrics = ports.fetch(pod, port, "/metrics").await?;
    let is_set = |name: &str| {
        let mut values =
            metrics.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        values.any(|value| value.parse() != Ok(0.0))
    };
    let mut unshared_accounts = Vec::new();
    if is_set("levee_unshared_accounts") {
        let status = ports.fetch(pod, port, "/status").await.ok();
        let status = status.and_then(|text| serde_json::from_str(&text).ok());
        unshared_accounts = match status {
            Some(status) => unshared_accounts_in(&status),
            None => {
                vec!["an account, which doctor names when it runs with your kubeconfig,".into()]
            }
        };
    }
    Ok(ReplicaAnswer {
        unshared_accounts,
        config_is_broken: is_set("levee_config_broken"),
        config_needs_restart: is_set("levee_config_keys_needing_restart"),
        is_off: is_set("levee_switched_off"),
        mirrors: metrics.lines().filter_map(use_of_mirror).collect(),
    })
}

pub fn unshared_accounts_in(status: &Value) -> Vec<String> {
    let accounts = status["unsharedAccounts"].as_object().into_iter().flatten();
    accounts.map(|(user, _)| user.clone()).collect()
}

/// The mirror that a line of metrics is about, and whether it has been read lately.
fn use_of_mirror(line: &str) -> Option<(String, bool)> {
    let (labels, seconds) = line.strip_prefix("levee_mirror_idle_seconds{")?.split_once("} ")?;
    let label = |name: &str| {
        let mut values = labels.split(',').filter_map(|pair| pair.strip_prefix(name));
        Some(values.next()?.trim_matches(['=', '"']))
    };
    let name = format!("{}:{}", label("resource")?, label("encoding")?);
    Some((name, seconds.parse::<f64>().ok()? < UNREAD_AFTER.as_secs_f64()))
}

pub async fn ask_relay(ports: &PodPorts, pod: &PodState, port: u16) -> Result<RelayAnswer> {
    Ok(serde_json::from_str(&ports.fetch(pod, port, "/status").await?)?)
}

/// Returns what it is failing to do.
pub async fn ask_enroll(
    ports: &PodPorts,
    pod: &PodState,
    port: u16,
    our_ca: &str,
) -> Result<Vec<String>> {
    // A forwarded port leads to loopback, where `enroll` does not listen.
    if let PodPorts::Forwarded(client) = ports {
        let PodState { namespace, name, .. } = pod;
        let path =
            format!("/api/v1/namespaces/{namespace}/pods/https:{name}:{port}/proxy/problems");
        let answer = client::get(client, &path, "application/json").await?;
        ensure!(answer.status.is_success(), "{}", answer.describe());
        return Ok(serde_json::from_slice(&answer.body)?);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(files::parse_certificates(our_ca).context("our CA")?);
    let config = ClientConfig::builder_with_provider(files::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connect = async {
        let stream = ports.connect(pod, port).await?;
        let name = ServerName::try_from(ENROLL_NAME)?;
        Ok(TlsConnector::from(Arc::new(config)).connect(name, stream).await?)
    };
    Ok(serde_json::from_str(&admin::fetch_over(connect, ENROLL_NAME, "/problems").await?)?)
}

/// For the pod of a replica or a relay, whose account may not look at the installation. It has the
/// published files and its own key, and with those it has `enroll` look.
pub async fn ask_enroll_for_findings(endpoints: &Path, tls_dir: &Path) -> Result<Findings> {
    let address = Directory::read(endpoints)?.enroll.context("its address is not published")?;
    let url: http::Uri = format!("https://{ENROLL_NAME}:{}", address.port()).parse()?;
    let authorities = files::read_certificates(&endpoints.with_file_name(Directory::REPLICA_CA))?;
    let mut config = kube::Config::new(url.clone());
    config.root_cert = Some(authorities.iter().map(|der| der.to_vec()).collect());
    config.auth_info.token =
        Some(proof_of_key(&files::read_text(&tls_dir.join("tls.key"))?).into());
    let credentials = Arc::new(Credentials::new(config, FileDigests::default())?);

    let enroll = client::of_server(&Target { url, address: Some(address) }, credentials).await?;
    let answer = client::get(&enroll, "/findings", "application/json").await?;
    ensure!(answer.status.is_success(), "{}", String::from_utf8_lossy(&answer.body).trim());
    Ok(serde_json::from_slice(&answer.body)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_unread_after_an_hour() {
        let line = |seconds| {
            format!(
                r#"levee_mirror_idle_seconds{{resource="a.b",version="v1",encoding="json"}} {seconds}"#
            )
        };
        assert_eq!(use_of_mirror(&line(3599.5)), Some(("a.b:json".into(), true)));
        assert_eq!(use_of_mirror(&line(3600.5)), Some(("a.b:json".into(), false)));
        assert_eq!(use_of_mirror("levee_mirror_objects{} 1"), None);
    }
}
