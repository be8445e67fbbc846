//! `kube-levee serve`: from its flags to the proxy's settings.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::{flags::Flags, reload};
use crate::{
    admin::process,
    app, auth,
    limit::{self, Limits},
    mirror::{MirrorSettings, Policy},
    tls::{Certificate, files, pki},
    upstream::{self, credentials::CredentialSource, directory::Directory},
};

/// Kubernetes supports 5,000 nodes, and each runs two relays while they are being replaced.
const MAX_CHECKS: usize = 10_000;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Check the settings and the files that they name, and exit
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    pub flags: Flags,
}

pub async fn run(Args { check, flags }: Args) -> Result<()> {
    let settings = flags.settings()?;
    if check {
        check_files(&settings)?;
        writeln!(io::stdout(), "The settings are valid, with {} rules.", settings.rules.len())?;
        return Ok(());
    }
    // From now on, SIGHUP no longer ends the process.
    let hangups = signal(SignalKind::hangup())?;
    let set_log_level = flags.log.start_logging();
    app::run(settings, |parts| reload::follow(flags, hangups, set_log_level, parts)).await
}

/// It writes nothing and connects to nothing, so it also works where there is no cluster.
fn check_files(settings: &app::ProxySettings) -> Result<()> {
    let source = &settings.upstream.source;
    if source.kubeconfig.kubeconfig.is_some() {
        source.kubeconfig.load()?;
    }
    for certificate in [&settings.certificate].into_iter().chain(&settings.certificate_for_relays) {
        if let Certificate::Files { certificate, key } = certificate {
            files::read_key_pair(certificate, key).context("the serving certificate")?;
        }
    }
    if let Some((certificate, key)) = &source.front_proxy {
        files::read_key_pair(certificate, key).context("--proxy-client-cert-file")?;
    }
    if let Some(path) = &settings.auth.client_ca_file {
        files::read_certificates(path).context("--client-ca-file")?;
    }
    Ok(())
}

impl Flags {
    pub(super) fn settings(&self) -> Result<app::ProxySettings> {
        // An eighth of the descriptors is kept from agents. Relays' checks may take half of that,
        // and the rest is for upstream, the admin port and files.
        let descriptors = raise_open_file_limit();
        let max_connections =
            (self.limits.max_connections as usize).min(descriptors - descriptors / 8);
        let max_checks = MAX_CHECKS.min(descriptors - descriptors / 16 - max_connections);
        Ok(app::ProxySettings {
            upstream: self.upstream_settings()?,
            auth: self.auth_settings(),
            mirror: self.mirror_settings(),
            clients: if self.observe {
                limit::ClientSettings::default()
            } else {
                self.limit_settings()
            },
            rules: self.rules.clone(),
            certificate: self.certificate()?,
            certificate_for_relays: self.serving.relay_tls_dir.as_ref().map(|folder| {
                Certificate::Files {
                    certificate: folder.join("tls.crt"),
                    key: folder.join("tls.key"),
                }
            }),
            off_switch: self.serving.off_switch.clone(),
            listen: self.serving.listen,
            admin_listen: self.serving.admin_listen,
            audit_log_path: self.audit_log_path.clone(),
            observe: self.observe,
            observe_replicas: self.observe_replicas,
            bookmark_interval: self.cache.bookmark_interval,
            handshake_timeout: self.serving.handshake_timeout,
            stall_timeout: self.serving.stall_timeout,
            max_connection_age: self.serving.max_connection_age,
            drain_timeout: self.serving.drain_timeout,
            max_connections,
            max_checks,
            share_gets: self.cache.share_gets,
            auto_shed: self.limits.auto_shed,
            max_upstream_requests: self.limits.max_upstream_requests as usize,
            max_upstream_watches: if self.observe { 0 } else { self.limits.max_upstream_watches },
        })
    }

    fn probe_interval(&self) -> Duration {
        self.upstream.probe_interval.min(self.cache.max_staleness / 3)
    }

    pub(super) fn upstream_settings(&self) -> Result<upstream::UpstreamSettings> {
        let front_proxy = pair(
            (&self.identity.proxy_client_cert_file, "--proxy-client-cert-file"),
            (&self.identity.proxy_client_key_file, "--proxy-client-key-file"),
        )?;
        if let Some(path) = &self.upstream.upstream_file {
            Directory::read(path).context("--upstream-file")?;
        }
        Ok(upstream::UpstreamSettings {
            source: CredentialSource { kubeconfig: self.upstream.choice.clone(), front_proxy },
            urls: self.upstream.upstream.clone(),
            directory: self.upstream.upstream_file.clone(),
            probe_interval: self.probe_interval(),
            reload_interval: self.upstream.reload_interval,
        })
    }

    fn auth_settings(&self) -> auth::AuthSettings {
        auth::AuthSettings {
            authn_ttl: self.identity.authn_cache_ttl,
            authz_ttl: self.identity.authz_cache_ttl,
            grace: self.cache.max_staleness,
            shared_identities: self.identity.shared_identity.iter().cloned().collect(),
            local_token_checks: self.identity.local_token_checks,
            client_ca_file: self.identity.client_ca_file.clone(),
            reload_interval: self.upstream.reload_interval,
        }
    }

    pub(super) fn mirror_settings(&self) -> MirrorSettings {
        let cache = &self.cache;
        let half_of_memory = || process::memory_limit().map_or(2 << 30, |limit| limit / 2);
        MirrorSettings {
            policy: Policy::new(
                cache.cache.iter().chain(cache.warm.iter().map(|warm| &warm.pattern)),
                &cache.no_cache,
            ),
            warm: if self.observe { Vec::new() } else { cache.warm.clone() },
            max_staleness: cache.max_staleness,
            probe_interval: self.probe_interval(),
            verify_interval: cache.verify_interval,
            idle_timeout: cache.mirror_idle_timeout,
            max_cache_bytes: cache.max_cache_bytes.unwrap_or_else(half_of_memory),
            max_history_bytes: cache.max_history_bytes,
            bridge_gaps: cache.bridge_gaps,
            lone_list_qps: cache.lone_list_qps,
            max_forwarded_resumes: cache.max_forwarded_resumes,
        }
    }

    pub(super) fn limit_settings(&self) -> limit::ClientSettings {
        let defaults = Limits {
            qps: self.limits.client_qps,
            burst: self.limits.client_burst,
            watches: self.limits.max_client_watches,
            connections: self.limits.max_client_connections,
        };
        limit::ClientSettings { defaults, users: self.user_limits.clone() }
    }

    fn certificate(&self) -> Result<Certificate> {
        let serving = &self.serving;
        let given = pair(
            (&serving.tls_cert_file, "--tls-cert-file"),
            (&serving.tls_private_key_file, "--tls-private-key-file"),
        )?;
        if let Some((certificate, key)) = given {
            return Ok(Certificate::Files { certificate, key });
        }
        let mut names = ["localhost", "127.0.0.1", "::1"].map(String::from).to_vec();
        names.extend(pki::parse_name(&rustix::system::uname().nodename().to_string_lossy()));
        if !serving.listen.ip().is_unspecified() {
            names.push(serving.listen.ip().to_string());
        }
        names.extend_from_slice(&serving.tls_san);
        Ok(Certificate::Generated {
            folder: serving.state_dir.clone().map_or_else(pki::default_state_dir, Ok)?,
            names,
        })
    }
}

type FileFlag<'a> = (&'a Option<PathBuf>, &'static str);

fn pair(certificate: FileFlag<'_>, key: FileFlag<'_>) -> Result<Option<(PathBuf, PathBuf)>> {
    let (certificate, certificate_flag) = certificate;
    let (key, key_flag) = key;
    match (certificate, key) {
        (Some(certificate), Some(key)) => Ok(Some((certificate.clone(), key.clone()))),
        (None, None) => Ok(None),
        _ => bail!("{certificate_flag} and {key_flag} go together; give both or neither"),
    }
}

/// Each agent takes a descriptor, and the usual soft limit is 1,024. Returns the limit in force.
pub fn raise_open_file_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}
