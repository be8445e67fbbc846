//! `kube-levee serve`: the parts, put together.

use std::{io::IsTerminal, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use tracing::{Level, info};
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

use super::flags::{Flags, LogFormat};
use crate::{
    admin::{Admin, process},
    auth::{self, Auth},
    limit::{self, Clients, Limits},
    mirror::{self, Mirrors, Policy},
    pki,
    reads::Reads,
    server::{self, AuditLog, Certificate, Server, Tls},
    upstream::{self, Upstream, credentials::Source},
};

/// Idle things are freed after a few of these.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

pub async fn run(flags: Flags) -> Result<()> {
    start_logging(flags.log_format, flags.log_level);
    let mut registry = Registry::with_prefix("levee");
    let upstream = Upstream::new(flags.upstream_settings()?)?;
    let auth = Auth::new(flags.auth_settings(), upstream.clone(), &mut registry)?;
    let mirrors = Mirrors::new(flags.mirror_settings(), upstream.clone(), &mut registry);
    let reads =
        Reads { mirrors: mirrors.clone(), bookmark_interval: flags.cache.bookmark_interval };
    let clients = Clients::new(flags.limit_settings());
    let audit = flags
        .audit_log_path
        .as_ref()
        .map(|path| AuditLog::open(path, &mut registry))
        .transpose()?;
    let server = Server::new(
        flags.server_settings(),
        upstream.clone(),
        auth,
        clients,
        reads,
        audit,
        &mut registry,
    );
    let tls = Arc::new(Tls::new(flags.certificate()?)?);
    let listener = server::bind(flags.serving.listen, "--listen")?;
    let admin_listener = server::bind(flags.serving.admin_listen, "--admin-listen")?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop =
        async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };

    tokio::spawn(upstream.clone().run());
    refuse_untrusted(&upstream).await?;
    info!(listen = %listener.local_addr()?, admin = %admin_listener.local_addr()?, "serving");
    tokio::spawn(mirrors.run());
    tokio::spawn(Admin::new(server.clone(), tls.clone(), registry).accept(admin_listener));
    tokio::spawn(maintain(server.clone(), tls.clone(), flags.upstream.reload_interval));

    tokio::select! {
        () = server.accept(listener, tls) => {}
        () = stop() => {}
    }
    // A second signal cuts the drain short.
    tokio::select! {
        () = server.drain() => {}
        () = stop() => {}
    }
    Ok(())
}

async fn maintain(server: Arc<Server>, tls: Arc<Tls>, reload_interval: Duration) {
    let sweep = async {
        loop {
            sleep(SWEEP_INTERVAL).await;
            server.reads.mirrors.sweep();
            server.clients.sweep();
            server.auth.sweep();
        }
    };
    tokio::join!(sweep, server.auth.run(), server.follow_outages(), tls.run(reload_interval));
}

/// An apiserver that is down may come up, but one that we do not trust is a mistake in the settings.
async fn refuse_untrusted(upstream: &Upstream) -> Result<()> {
    upstream.settle().await;
    let problems = upstream
        .endpoints()
        .into_iter()
        .filter_map(|endpoint| Some((endpoint.name, endpoint.problem?)));
    match problems
        .filter(|_| upstream.is_down())
        .find(|(_, problem)| problem.contains("invalid peer certificate"))
    {
        Some((name, problem)) => bail!(
            "{name}: {problem}; fix `certificate-authority` or `tls-server-name` in {}, or use a name that the \
             apiserver's certificate has",
            upstream.origin()
        ),
        None => Ok(()),
    }
}

/// Only our own events are logged in detail: those of libraries can hold headers.
fn start_logging(format: LogFormat, level: Level) {
    let output = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let output = match format {
        LogFormat::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => output.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry()
        .with(output)
        .with(Targets::new().with_target("kube_levee", level))
        .init();
}

impl Flags {
    fn probe_interval(&self) -> Duration {
        self.upstream.probe_interval.min(self.cache.max_staleness / 3)
    }

    pub(super) fn upstream_settings(&self) -> Result<upstream::Settings> {
        let front_proxy = pair(
            (&self.identity.proxy_client_cert_file, "--proxy-client-cert-file"),
            (&self.identity.proxy_client_key_file, "--proxy-client-key-file"),
        )?;
        Ok(upstream::Settings {
            source: Source { kubeconfig: self.upstream.choice.clone(), front_proxy },
            urls: self.upstream.upstream.clone(),
            probe_interval: self.probe_interval(),
            reload_interval: self.upstream.reload_interval,
        })
    }

    fn auth_settings(&self) -> auth::Settings {
        auth::Settings {
            authn_ttl: self.identity.authn_cache_ttl,
            authz_ttl: self.identity.authz_cache_ttl,
            grace: self.cache.max_staleness,
            shared_identities: self.identity.shared_identity.iter().cloned().collect(),
            client_ca_file: self.identity.client_ca_file.clone(),
            reload_interval: self.upstream.reload_interval,
        }
    }

    pub(super) fn mirror_settings(&self) -> mirror::Settings {
        let cache = &self.cache;
        let half_of_memory = || process::memory_limit().map_or(2 << 30, |limit| limit / 2);
        mirror::Settings {
            policy: Policy::new(
                cache.cache.iter().chain(cache.warm.iter().map(|warm| &warm.pattern)),
                &cache.no_cache,
            ),
            warm: if self.observe { Vec::new() } else { cache.warm.clone() },
            max_staleness: cache.max_staleness,
            probe_interval: self.probe_interval(),
            idle_timeout: cache.mirror_idle_timeout,
            max_cache_bytes: cache.max_cache_bytes.unwrap_or_else(half_of_memory),
            max_history_bytes: cache.max_history_bytes,
            bridge_gaps: cache.bridge_gaps,
            max_reread_time: cache.max_reread_time,
            lone_list_qps: cache.lone_list_qps,
            max_forwarded_resumes: cache.max_forwarded_resumes,
        }
    }

    fn limit_settings(&self) -> limit::Settings {
        if self.observe {
            return limit::Settings::default();
        }
        let defaults = Limits {
            qps: self.limits.client_qps,
            burst: self.limits.client_burst,
            watches: self.limits.max_client_watches,
            connections: self.limits.max_client_connections,
        };
        limit::Settings { defaults, users: self.user_limits.clone() }
    }

    fn server_settings(&self) -> server::Settings {
        // An eighth of the descriptors is kept for upstream, the admin port and files.
        let descriptors = raise_open_file_limit();
        server::Settings {
            max_connections: (self.limits.max_connections as usize)
                .min(descriptors - descriptors / 8),
            handshake_timeout: self.serving.handshake_timeout,
            stall_timeout: self.serving.stall_timeout,
            max_connection_age: self.serving.max_connection_age,
            drain_timeout: self.serving.drain_timeout,
            max_staleness: self.cache.max_staleness,
            max_upstream_requests: self.limits.max_upstream_requests as usize,
            max_upstream_watches: if self.observe { 0 } else { self.limits.max_upstream_watches },
            observe: self.observe,
        }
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
        names.extend(
            Some(serving.listen.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string()),
        );
        names.extend_from_slice(&serving.tls_san);
        Ok(Certificate::Generated {
            folder: serving.state_dir.clone().map_or_else(pki::default_state_dir, Ok)?,
            names,
        })
    }
}

type FileFlag<'a> = (&'a Option<PathBuf>, &'static str);

fn pair(certificate: FileFlag<'_>, key: FileFlag<'_>) -> Result<Option<(PathBuf, PathBuf)>> {
    match (certificate.0, key.0) {
        (Some(certificate), Some(key)) => Ok(Some((certificate.clone(), key.clone()))),
        (None, None) => Ok(None),
        _ => bail!("{} and {} go together; give both or neither", certificate.1, key.1),
    }
}

/// Each agent takes a descriptor, and the usual soft limit is 1,024. Returns the limit in force.
pub fn raise_open_file_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}
