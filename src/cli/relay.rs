//! `kube-levee relay`: its flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Result;

use super::flags::{parse_address, parse_period};
use super::logging::LogFlags;
use crate::relay::{self, RelaySettings};

/// A node has a few agents, and a few short-lived processes for each pod that is starting.
const MAX_CONNECTIONS: usize = 2048;

#[derive(Debug, clap::Args)]
#[command(after_help = "The chart runs it on every node when enroll.enabled is set.")]
pub struct Args {
    /// This node's name, which decides the replica that it prefers
    #[arg(long, value_name = "NAME")]
    node_name: String,

    /// The addresses and CAs that `kube-levee enroll` publishes
    #[arg(long, value_name = "FOLDER")]
    directory: PathBuf,

    /// The tls.crt and tls.key that agents are shown
    #[arg(long, value_name = "FOLDER")]
    tls_dir: PathBuf,

    /// Where agents connect
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7442", value_parser = parse_address)]
    listen: SocketAddr,

    /// Where health and metrics are served, in plain HTTP
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7441", value_parser = parse_address)]
    admin_listen: SocketAddr,

    /// How often the files are read
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_period)]
    reload_interval: Duration,

    /// When a replica is back, connections are moved to it within about this time
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = parse_period)]
    return_time: Duration,

    #[command(flatten)]
    log: LogFlags,
}

pub async fn run(args: Args) -> Result<()> {
    let Args {
        node_name,
        directory,
        tls_dir,
        listen,
        admin_listen,
        reload_interval,
        return_time,
        log,
    } = args;
    let _ = log.start_logging();
    let descriptors = super::serve::raise_open_file_limit();
    // Each connection takes two descriptors. An eighth is kept for health checks and files.
    let max_connections = MAX_CONNECTIONS.min((descriptors - descriptors / 8) / 2);
    relay::run(RelaySettings {
        listen,
        admin_listen,
        node_name,
        directory,
        tls_dir,
        reload_interval,
        return_time,
        max_connections,
    })
    .await
}
