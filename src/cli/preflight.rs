//! `kube-levee preflight`: whether this program would work with these settings.

use anyhow::{Context, Result};
use futures_util::future::join_all;

use super::flags::Flags;
use crate::upstream::{ConnectionKind, Credentials, Target, credentials::CredentialSource};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The chart runs it before an upgrade changes anything. It takes the settings \
                        of `serve`, and opens none of their certificates, which may not exist yet."
)]
pub struct Args {
    #[command(flatten)]
    pub serve: Flags,
}

pub async fn run(Args { mut serve }: Args) -> Result<()> {
    // `enroll` publishes this file, so it may not exist yet.
    serve.upstream.upstream_file = None;
    let settings = serve.settings()?;
    println!("The settings are valid, with {} rules.", settings.rules.len());
    if settings.upstream.urls.is_empty() {
        return Ok(());
    }

    let source = CredentialSource { front_proxy: None, ..settings.upstream.source };
    let credentials = Credentials::load(&source)?;
    let targets = Vec::from_iter(settings.upstream.urls.into_iter().map(Target::new));
    let dial = |target| Target::dial(target, &credentials, ConnectionKind::NoCertificate, &["h2"]);
    let mut reached = None;
    let outcomes = join_all(targets.iter().map(dial)).await;
    for (target, outcome) in targets.iter().zip(outcomes) {
        match outcome {
            Ok(_) => reached = Some(target),
            Err(error) => eprintln!("warning: cannot reach the upstream {target}: {error}"),
        }
    }
    // One apiserver that is down must not stand in the way of an upgrade.
    let reached = reached.context("none of the upstreams can be reached; check their addresses")?;
    println!("The upstream {reached} answers.");
    Ok(())
}
