//! The settings of `serve`.

use std::{
    collections::BTreeMap, ffi::OsString, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration,
};

use clap::{ArgAction, value_parser};
use http::Uri;

use super::logging::LogFlags;
use crate::{
    api::{
        resource::{Pattern, is_dns_label, is_dns_subdomain},
        units::{parse_duration, parse_size},
    },
    limit::Quota,
    mirror::Warm,
    rules::{Glob, Rule},
    tls::pki,
    upstream::{credentials::check_server, kubeconfig::Choice},
};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Each flag is also a key of the --config file, and a KUBE_LEVEE_* variable."
)]
pub struct Flags {
    /// A YAML file whose keys are these flags' names
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Forward everything, apply no rate limit, and report what the cache would absorb
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1)]
    pub observe: bool,

    /// How many replicas observe, so that each weighs its share of the writes behind their watches
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub observe_replicas: u32,

    #[command(flatten)]
    pub log: LogFlags,

    /// Log each read served from the cache here, as Kubernetes audit events; `-` is standard output
    #[arg(long, value_name = "FILE")]
    pub audit_log_path: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Upstream")]
    pub upstream: UpstreamFlags,

    #[command(flatten, next_help_heading = "Serving")]
    pub serving: ServingFlags,

    #[command(flatten, next_help_heading = "Identity")]
    pub identity: IdentityFlags,

    #[command(flatten, next_help_heading = "Cache")]
    pub cache: CacheFlags,

    #[command(flatten, next_help_heading = "Limits")]
    pub limits: LimitFlags,

    /// Only the file can give these.
    #[arg(skip)]
    pub user_limits: Vec<(Glob, Quota)>,
    #[arg(skip)]
    pub rules: Vec<Arc<Rule>>,
    #[arg(skip)]
    pub file_is_empty: bool,

    /// Each flag's words, wherever they came from.
    #[arg(skip)]
    pub words: BTreeMap<String, Vec<OsString>>,
}

#[derive(Debug, clap::Args)]
pub struct UpstreamFlags {
    #[command(flatten)]
    pub choice: Choice,

    /// An apiserver; each address of its name is used [default: the kubeconfig's server]
    #[arg(long, value_name = "URL", value_delimiter = ',', value_parser = parse_server)]
    pub upstream: Vec<Uri>,

    /// A file of further apiservers, as `kube-levee enroll` publishes it
    #[arg(long, value_name = "FILE")]
    pub upstream_file: Option<PathBuf>,

    /// How often a quiet link is checked; at most a third of --max-staleness
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_period)]
    pub probe_interval: Duration,

    /// How often certificates, tokens, the kubeconfig and the config file are read, and names resolved
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_period)]
    pub reload_interval: Duration,
}

#[derive(Debug, clap::Args)]
pub struct ServingFlags {
    /// Where agents connect
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7443", value_parser = parse_address)]
    pub listen: SocketAddr,

    /// Where health, metrics and status are served, in plain HTTP
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7444", value_parser = parse_address)]
    pub admin_listen: SocketAddr,

    /// The serving certificate and its chain [default: one from a private CA in --state-dir]
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: Option<PathBuf>,

    /// The serving certificate's key
    #[arg(long, value_name = "FILE")]
    pub tls_private_key_file: Option<PathBuf>,

    /// A folder with another tls.crt and tls.key, which only relays are shown
    #[arg(long, value_name = "FOLDER")]
    pub relay_tls_dir: Option<PathBuf>,

    /// While this ConfigMap exists, send relays' agents away and forward everything else
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_namespaced)]
    pub off_switch: Option<(String, String)>,

    /// A further name or address for the generated certificate
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = pki::parse_name)]
    pub tls_san: Vec<String>,

    /// Where generated certificates are kept [default: ~/.local/state/kube-levee]
    #[arg(long, value_name = "FOLDER")]
    pub state_dir: Option<PathBuf>,

    /// Connections are asked to leave within the last quarter of this time; 0 is never
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = parse_duration)]
    pub max_connection_age: Duration,

    /// How long connections get to move away after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    pub drain_timeout: Duration,

    /// How long the TLS and HTTP/2 handshakes may take
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_period)]
    pub handshake_timeout: Duration,

    /// A response is cut once it has gone unread for one to two times this
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_period)]
    pub stall_timeout: Duration,
}

#[derive(Debug, clap::Args)]
pub struct IdentityFlags {
    /// The CA of client certificates [default: as the apiserver publishes it]
    #[arg(long, value_name = "FILE")]
    pub client_ca_file: Option<PathBuf>,

    /// A front-proxy certificate, to forward for certificate callers [default: impersonation]
    #[arg(long, value_name = "FILE")]
    pub proxy_client_cert_file: Option<PathBuf>,

    /// The front-proxy certificate's key
    #[arg(long, value_name = "FILE")]
    pub proxy_client_key_file: Option<PathBuf>,

    /// An account whose pods share one verdict on each resource
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    pub shared_identity: Vec<String>,

    /// Accept those accounts' tokens by their signatures and their pods, without a review of each
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1)]
    pub local_token_checks: bool,

    /// How long an accepted token is remembered
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    pub authn_cache_ttl: Duration,

    /// How long a granted right is remembered
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    pub authz_cache_ttl: Duration,
}

#[derive(Debug, clap::Args)]
pub struct CacheFlags {
    /// Also mirror this: `resource.group`, `*.group` or `*`
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub cache: Vec<Pattern>,

    /// Never mirror this
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub no_cache: Vec<Pattern>,

    /// Mirror this before reporting ready, and keep it; add `:json` for a built-in read in JSON
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub warm: Vec<Warm>,

    /// Let callers who ask for one object share answers, and answer GETs of a revision from mirrors
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1)]
    pub share_gets: bool,

    /// How long a mirror serves after it last heard from an apiserver
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_period)]
    pub max_staleness: Duration,

    /// When upstream loses its history, send watchers the difference rather than 410
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1)]
    pub bridge_gaps: bool,

    /// About how often each mirror is compared with an apiserver; 0 is only after a lost connection
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    pub verify_interval: Duration,

    /// Memory for all mirrors [default: half of the cgroup's or the machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_cache_bytes: Option<usize>,

    /// The most memory for one mirror's recent changes, from which watches resume
    #[arg(long, value_name = "SIZE", default_value = "64Mi", value_parser = parse_size)]
    pub max_history_bytes: usize,

    /// A mirror that nobody lists or watches for this long is dropped
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_period)]
    pub mirror_idle_timeout: Duration,

    /// How often a watch gets a bookmark
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_period)]
    pub bookmark_interval: Duration,

    /// Forward at most this many consistent lists a second for each mirror; 0 is none [default: by cost]
    #[arg(long, value_name = "N")]
    pub lone_list_qps: Option<u32>,

    /// Accepted, and has no effect
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub max_reread_time: Option<Duration>,

    /// Watches per resource that may stay forwarded for starting before our history; with 0, all such get 410
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub max_forwarded_resumes: usize,
}

#[derive(Debug, clap::Args)]
pub struct LimitFlags {
    /// Each client's rate, in plain forwarded requests; 0 is unlimited
    #[arg(long, value_name = "N", default_value_t = 100.0, value_parser = parse_rate)]
    pub client_qps: f64,

    /// Each client's burst, in plain forwarded requests; 0 is unlimited
    // 110 pods, each with 13 plain requests and 4 lists at five times the cost, and a tenth more.
    #[arg(long, value_name = "N", default_value_t = 4000)]
    pub client_burst: u32,

    /// Watches and streams that one client may have open; 0 is unlimited
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_client_watches: usize,

    /// Connections that one client may have open; 0 is unlimited
    #[arg(long, value_name = "N", default_value_t = 500)]
    pub max_client_connections: usize,

    /// Connections from all clients; lowered to fit the limit on open files
    #[arg(long, value_name = "N", default_value_t = 50_000, value_parser = value_parser!(u32).range(1..))]
    pub max_connections: u32,

    /// While the apiserver is overloaded, forward fewer lists at once for the account that causes it
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1)]
    pub auto_shed: bool,

    /// The ceiling of the adaptive limit on forwarded requests
    #[arg(long, value_name = "N", default_value_t = 400, value_parser = value_parser!(u32).range(1..))]
    pub max_upstream_requests: u32,

    /// Forwarded watches, logs and upgrades that may be open; 0 is unlimited
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    pub max_upstream_watches: usize,
}

pub fn parse_server(text: &str) -> Result<Uri, &'static str> {
    let url = text.parse().unwrap_or_default();
    check_server(&url).map(|()| url)
}

pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        // The chart puts a node's address in brackets without knowing its family.
        Some((host, port)) if host.ends_with(']') => {
            format!("{}:{port}", host.trim_matches(['[', ']']))
        }
        _ => text.into(),
    };
    text.parse()
        .map_err(|_| "write an IP address and a port, such as `0.0.0.0:7443` or `[::]:7443`")
}

pub fn parse_period(text: &str) -> Result<Duration, &'static str> {
    Some(parse_duration(text)?)
        .filter(|period| period.as_millis() > 0)
        .ok_or("write a duration of at least `1ms`")
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate >= 0.0)
        .ok_or("write a number, 0 or above")
}

/// Reads `NAMESPACE/NAME`.
pub fn parse_namespaced(text: &str) -> Result<(String, String), &'static str> {
    let parts = text
        .split_once('/')
        .filter(|(namespace, name)| is_dns_label(namespace) && is_dns_subdomain(name));
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or("write NAMESPACE/NAME, such as `kube-system/kube-proxy`")
}
