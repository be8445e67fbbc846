//! `kube-levee doctor`: checks a deployment, and says what to do about each fault.
//!
//! | Where it runs | What it checks |
//! |---|---|
//! | On a workstation, or in `enroll`'s pod | The whole installation |
//! | In a relay's pod | The same, which `enroll` does for it |
//! | In a replica's pod | That too, if there is enrolment, and then one proxy |
//! | With `--server`, or where there is no installation | One proxy |

mod cache;
mod certificate;
mod sheet;
mod upstream;

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use http::Uri;

use self::sheet::Sheet;
use super::flags::{Flags, parse_namespaced, parse_server};
use crate::{
    admin,
    enroll::{Installation, PodPorts, survey},
    upstream::{Credentials, Target, client, directory::Directory},
};

#[derive(Debug, clap::Args)]
#[command(after_help = "Where it finds the chart installed, it checks the whole installation. To \
                        check one proxy, give --server and the settings and credentials that `serve` \
                        has, or run it in the proxy's pod.")]
pub struct Args {
    /// The proxy's address, as agents reach it [default: https://127.0.0.1:7443]
    #[arg(long, value_name = "URL", value_parser = parse_server)]
    server: Option<Uri>,

    /// The CA that agents trust [default: the cluster's]
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,

    /// Check only this installation of the chart [default: all that it finds]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_namespaced)]
    installation: Option<(String, String)>,

    #[command(flatten)]
    pub serve: Flags,

    /// Why the config file could not be read. That must not hide the installation's other faults.
    #[arg(skip)]
    pub config_problem: Option<anyhow::Error>,
}

impl Args {
    /// The addresses and the key with which the pod of a replica or a relay asks `enroll`.
    pub fn published_files(&self) -> Option<(&PathBuf, &PathBuf)> {
        let Flags { upstream, serving, .. } = &self.serve;
        upstream.upstream_file.as_ref().zip(serving.relay_tls_dir.as_ref())
    }
}

pub async fn run(args: Args) -> Result<()> {
    let mut sheet = Sheet::default();
    if let Some((endpoints, tls_dir)) = args.published_files() {
        let mut is_off = false;
        match survey::ask_enroll_for_findings(endpoints, tls_dir).await {
            Ok(findings) => {
                sheet.add(&findings.all);
                is_off = findings.is_off;
            }
            Err(error) => sheet.fail(
                format!("cannot ask `kube-levee enroll` about the installation: {error:#}"),
                "check that it is ready and that this node reaches its port, or run doctor with \
                 your own kubeconfig",
            ),
        }
        if let Some(problem) = &args.config_problem {
            sheet.fail(format!("{problem:#}"), "mend it, or this replica will not start again");
            return sheet.conclude();
        }
        // Only a replica's pod has a server. While it is off, its relay leads to an apiserver.
        if args.server.is_some() && !is_off {
            check_proxy(&args, &mut sheet).await?;
        }
        return sheet.conclude();
    }
    if args.server.is_some() || !check_installations(&args, &mut sheet).await? {
        check_proxy(&args, &mut sheet).await?;
    }
    sheet.conclude()
}

/// Returns false if there is none that we may see.
async fn check_installations(args: &Args, sheet: &mut Sheet) -> Result<bool> {
    let flags = &args.serve;
    // Only our own pods have the published file.
    let is_in_our_pod = flags.upstream.upstream_file.is_some();
    let search = async {
        let client = if is_in_our_pod {
            client::of_any_apiserver(flags.upstream_settings()?)?
        } else {
            client::of_kubeconfig(&flags.upstream.choice).await?
        };
        let found = match args.installation.clone() {
            Some((namespace, name)) => {
                vec![Installation { client: client.clone(), namespace, name }]
            }
            None => Installation::find_all(&client, None).await?.unwrap_or_default(),
        };
        anyhow::Ok((client, found))
    };
    let (client, installations) = match search.await {
        Ok(found) => found,
        // A replica's kubeconfig names the `kubernetes` Service, which it need not be able to reach.
        Err(_) if !flags.upstream.upstream.is_empty() => return Ok(false),
        Err(error) => {
            let what = format!("cannot look for an installation of the chart: {error:#}");
            sheet.fail(what, "check the kubeconfig, or give --server to check one proxy");
            return Ok(false);
        }
    };
    let ports = if is_in_our_pod { PodPorts::Direct } else { PodPorts::Forwarded(client) };
    for installation in &installations {
        if installations.len() > 1 {
            sheet::print_line(format_args!("{}/{}:", installation.namespace, installation.name));
        }
        sheet.add(&survey::examine(installation, &ports).await?.all);
    }
    Ok(!installations.is_empty())
}

async fn check_proxy(args: &Args, sheet: &mut Sheet) -> Result<()> {
    let settings = args.serve.upstream_settings()?;
    let credentials = Arc::new(Credentials::load(&settings.source)?);
    let mut targets = Vec::from_iter(settings.urls.iter().cloned().map(Target::new));
    match &settings.directory {
        Some(path) => targets.extend(Directory::read(path)?.targets()?),
        None if targets.is_empty() => targets.push(Target::new(credentials.server.clone())),
        None => {}
    }
    let mut apiserver = None;
    for target in &targets {
        if let Some(ready) = upstream::check_readiness(target, &credentials, sheet).await {
            apiserver = Some(ready);
        }
        // A relay has its own way back to the apiservers.
        if let Some(server) = args.server.as_ref().filter(|_| settings.directory.is_none()) {
            certificate::check_fallback(target, server, &credentials, sheet).await;
        }
    }
    let readable = match &apiserver {
        Some(apiserver) => upstream::check_rights(apiserver, &args.serve, sheet).await?,
        None => Vec::new(),
    };
    let is_off = check_local_status(&args.serve, sheet).await;
    let proxy = certificate::check(args, sheet).await?;
    if let Some((apiserver, proxy)) = apiserver.zip(proxy) {
        let only_forwards = args.serve.observe || is_off;
        cache::check(&readable, &apiserver, &proxy, only_forwards, sheet).await?;
    }
    Ok(())
}

/// Asks the proxy on this machine, if it has our config file. Returns whether it is switched off.
async fn check_local_status(flags: &Flags, sheet: &mut Sheet) -> bool {
    let status = async {
        flags.config.as_ref()?;
        let admin = format!("http://127.0.0.1:{}", flags.serving.admin_listen.port());
        let text = admin::fetch(&admin.parse().ok()?, "/status").await.ok()?;
        serde_json::from_str::<serde_json::Value>(&text).ok()
    };
    let Some(status) = status.await else { return false };
    if let Some(problem) = status["config"]["problem"].as_str() {
        sheet.fail(format!("the config file is not in force: {problem}"), "mend it");
    }
    let waiting = &status["config"]["needsRestart"];
    if waiting.as_array().is_some_and(|keys| !keys.is_empty()) {
        sheet.fail(format!("the config keys {waiting} are not in force"), "restart the proxy");
    }
    if let Some(state) = status["state"].as_str().filter(|state| *state != "ready") {
        sheet.fail(format!("the proxy is not ready: {state}"), "see `kube-levee status`");
    }
    let unshared = survey::unshared_accounts_in(&status);
    sheet.add(&Vec::from_iter(unshared.iter().map(|user| survey::Finding::unshared_account(user))));
    let is_off = status["switchedOff"] == true;
    if is_off {
        sheet.warn("the proxy is switched off", "`kube-levee on` has it use its cache again");
    }
    is_off
}
