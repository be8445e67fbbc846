//! `kube-levee enroll`: its flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use http::Uri;

use super::flags::{parse_address, parse_namespaced, parse_period, parse_server};
use super::logging::LogFlags;
use crate::{
    enroll::{self, Installation, give_back},
    upstream::{self, client, credentials::CredentialSource, kubeconfig::Choice},
};

/// How often the apiservers' health is checked.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The chart runs it when enroll.enabled is set, and with --give-back when you leave."
)]
pub struct Args {
    /// The namespace and the name of the replicas' Deployment
    #[arg(long, value_name = "NAMESPACE/NAME", default_value = "kube-system/kube-levee", value_parser = parse_namespaced)]
    installation: (String, String),

    /// Replace every enrolled pod with one that is not, then remove the relays, and exit
    #[arg(long)]
    give_back: bool,

    /// How long that may take
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_period, requires = "give_back")]
    timeout: Duration,

    /// Where the apiserver calls the webhook
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7445", value_parser = parse_address)]
    listen: SocketAddr,

    #[command(flatten)]
    choice: Choice,

    /// An apiserver to try besides the kubeconfig's
    #[arg(long, value_name = "URL", value_delimiter = ',', value_parser = parse_server)]
    upstream: Vec<Uri>,

    /// A file of further ones, as this command publishes it; it need not exist yet
    #[arg(long, value_name = "FILE")]
    upstream_file: Option<PathBuf>,

    /// How often addresses and certificates are brought up to date
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_period)]
    reload_interval: Duration,

    #[command(flatten)]
    log: LogFlags,
}

pub async fn run(args: Args) -> Result<()> {
    let _ = args.log.start_logging();
    let client = client::of_any_apiserver(upstream::UpstreamSettings {
        source: CredentialSource { kubeconfig: args.choice, front_proxy: None },
        urls: args.upstream,
        directory: args.upstream_file,
        probe_interval: HEALTH_CHECK_INTERVAL,
        reload_interval: args.reload_interval,
    })?;
    let (namespace, name) = args.installation;
    let installation = Installation { client, namespace, name };
    if args.give_back {
        return give_back::run(&installation, args.timeout).await;
    }
    enroll::run(installation, args.listen, args.reload_interval).await
}
