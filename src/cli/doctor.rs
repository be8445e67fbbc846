//! `kube-levee doctor`: checks a deployment, and says what to do about each fault.

mod certificate;
mod enrolment;

use std::{fmt::Display, path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use http::{Method, StatusCode, Uri};
use serde_json::json;

use super::flags::{Flags, parse_server};
use crate::{
    api::{accept::Form, list::Page},
    enroll::{Api, Installation},
    mirror::{MirrorKey, Warm},
    upstream::{Answer, Credentials, Target, cluster::Cluster, directory::Directory},
};

const SAMPLED_RESOURCES: usize = 8;
const SAMPLED_OBJECTS: usize = 100;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Give it the settings and the credentials that `serve` has, or run it in the proxy's pod. \
                  On a cluster with enrolment, and without --server, it checks the enrolment instead."
)]
pub struct Args {
    /// The proxy's address, as agents reach it [default: https://127.0.0.1:7443]
    #[arg(long, value_name = "URL", value_parser = parse_server)]
    server: Option<Uri>,

    /// The CA that agents trust [default: the cluster's]
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,

    #[command(flatten)]
    pub serve: Flags,
}

#[derive(Default)]
struct Findings {
    failures: usize,
}

impl Findings {
    fn conclude(&self) -> Result<()> {
        ensure!(self.failures == 0, "{} of the checks failed", self.failures);
        Ok(())
    }

    fn pass(&self, what: impl Display) {
        println!("ok    {what}");
    }

    fn warn(&self, what: impl Display, remedy: impl Display) {
        println!("warn  {what}\n      -> {remedy}");
    }

    fn fail(&mut self, what: impl Display, remedy: impl Display) {
        self.failures += 1;
        println!("FAIL  {what}\n      -> {remedy}");
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (settings, mut findings) = (args.serve.upstream_settings()?, Findings::default());
    let credentials = Arc::new(Credentials::load(&settings.source)?);
    let enrolled = Installation::find_all(&Api::connect(settings.clone())?).await;
    if args.server.is_none() && !enrolled.is_empty() {
        for installation in &enrolled {
            findings.check_enrolment(installation, &installation.survey().await?);
        }
        return findings.conclude();
    }
    let mut targets = Vec::from_iter(settings.urls.iter().cloned().map(Target::new));
    match &settings.directory {
        Some(path) => targets.extend(Directory::read(path)?.targets()?),
        None if targets.is_empty() => targets.push(Target::new(credentials.server.clone())),
        None => {}
    }
    let mut apiserver = None;
    for target in &targets {
        apiserver = findings.check_upstream(target, &credentials).await.or(apiserver);
        // A relay has its own way back to the apiservers.
        if let Some(server) = args.server.as_ref().filter(|_| settings.directory.is_none()) {
            findings.check_fallback(target, server, &credentials).await;
        }
    }
    let readable = match &apiserver {
        Some(apiserver) => findings.check_rights(apiserver, &args.serve).await?,
        None => Vec::new(),
    };
    let proxy = findings.check_certificate(&args).await?;
    if let Some((apiserver, proxy)) = apiserver.zip(proxy) {
        let (mut sampled, failures) = (0, findings.failures);
        for key in &readable {
            if sampled < SAMPLED_RESOURCES
                && findings.compare(key, &apiserver, &proxy, args.serve.observe).await?
            {
                sampled += 1;
            }
        }
        if sampled == 0 && findings.failures == failures && !args.serve.observe {
            findings.warn(
                "could not compare the cache with the apiserver, as every resource tried is empty",
                "name one that has objects with --warm",
            );
        }
    }
    findings.conclude()
}

fn cache_status(answer: &Answer) -> Option<&str> {
    answer.headers.get("cache-status")?.to_str().ok()?.strip_prefix("kube-levee; ")
}

impl Findings {
    async fn check_upstream(
        &mut self,
        target: &Target,
        credentials: &Arc<Credentials>,
    ) -> Option<Cluster> {
        let ask = async {
            let cluster = Cluster::connect_to(target, credentials.clone()).await?;
            anyhow::Ok((cluster.send(Method::GET, "/readyz", None).await?, cluster))
        };
        let (problem, remedy) = match ask.await {
            Err(error) if format!("{error:#}").contains("certificate") => (
                format!("{error:#}"),
                "use a name that the apiserver's certificate has, and the cluster's CA",
            ),
            Err(error) => (
                format!("{error:#}"),
                "check --upstream, and that this machine can reach it without the pod network",
            ),
            Ok((answer, _)) if cache_status(&answer).is_some() => (
                "it loops back to kube-levee".into(),
                "set --upstream to the apiservers' own addresses, not the one that agents use",
            ),
            Ok((answer, _)) if answer.status == StatusCode::UNAUTHORIZED => {
                ("it refuses our credentials".into(), "renew the proxy's token or certificate")
            }
            Ok((answer, _)) if !answer.status.is_success() => {
                (format!("it is not ready: {}", answer.describe()), "look at its /readyz?verbose")
            }
            Ok((_, cluster)) => {
                self.pass(format!("upstream {target} is ready"));
                return Some(cluster);
            }
        };
        self.fail(format!("upstream {target}: {problem}"), remedy);
        None
    }

    /// Returns the mirrors that the proxy is allowed to fill.
    async fn check_rights(&mut self, apiserver: &Cluster, flags: &Flags) -> Result<Vec<MirrorKey>> {
        let may = async |verb: &str, group: &str, resource: &str| {
            let review = json!({ "spec": { "resourceAttributes": { "verb": verb, "group": group, "resource": resource } } });
            let review = apiserver
                .call(
                    Method::POST,
                    "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
                    Some(&review),
                )
                .await?;
            anyhow::Ok(review["status"]["allowed"] == true)
        };
        for (group, reviews) in [
            ("authentication.k8s.io", "tokenreviews"),
            ("authorization.k8s.io", "subjectaccessreviews"),
        ] {
            match may("create", group, reviews).await? {
                true => self.pass(format!("we may create {reviews}")),
                false => self.fail(
                    format!("we may not create {reviews}, so nothing is cached"),
                    "bind the proxy's account to the ClusterRole system:auth-delegator",
                ),
            }
        }
        let config_map =
            "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
        if !apiserver.send(Method::GET, config_map, None).await?.status.is_success() {
            self.warn("we cannot read the client CA that the apiserver publishes", "for certificate callers, bind the Role extension-apiserver-authentication-reader in kube-system");
        }

        // What the settings name must work. With nothing named, any of the defaults may be unused.
        let settings = flags.mirror_settings();
        let mut wanted = flags.cache.warm.clone();
        wanted.extend(
            flags.cache.cache.iter().filter_map(|pattern| pattern.to_string().parse::<Warm>().ok()),
        );
        let named = !wanted.is_empty();
        if !named {
            wanted.extend(
                ["nodes", "pods", "services", "endpointslices.discovery.k8s.io"]
                    .into_iter()
                    .flat_map(str::parse),
            );
        }
        let mut readable = Vec::new();
        for warm in wanted {
            let keys = warm
                .resolve(|path| async move { apiserver.send(Method::GET, &path, None).await.ok() })
                .await
                .unwrap_or_default();
            if keys.is_empty() {
                self.warn(
                    format!("the cluster has no {}", warm.pattern),
                    "check the spelling, unless its CRD is still to come",
                );
            }
            for key in keys.into_iter().filter(|key| settings.policy.allows(&key.resource)) {
                let (resource, remedy) = (
                    &key.resource,
                    "grant both to the proxy's account in a ClusterRole, or leave it out with --no-cache",
                );
                let refused = format!("we may not list and watch {resource}, so it is forwarded");
                match may("list", &resource.group, &resource.plural).await?
                    && may("watch", &resource.group, &resource.plural).await?
                {
                    true => {
                        self.pass(format!("we may list and watch {resource}"));
                        readable.push(key);
                    }
                    false if named => self.fail(refused, remedy),
                    false => self.warn(refused, remedy),
                }
            }
        }
        Ok(readable)
    }

    /// The first page of a mirror, against the apiserver's at the same revision. Returns false if both
    /// are empty, which shows little.
    async fn compare(
        &mut self,
        key: &MirrorKey,
        apiserver: &Cluster,
        proxy: &Cluster,
        observing: bool,
    ) -> Result<bool> {
        let (resource, encoding) = (&key.resource, key.encoding);
        let accept = Form::whole(resource, encoding).accept(false);
        let path = |revision, matching| {
            format!(
                "{}?limit={SAMPLED_OBJECTS}&resourceVersion={revision}&resourceVersionMatch={matching}",
                resource.path(None)
            )
        };

        let ours = proxy.get(&path(1, "NotOlderThan"), &accept).await?;
        match cache_status(&ours) {
            Some("hit") => {}
            Some(_) if observing => return Ok(true),
            Some(why) => {
                let what = format!(
                    "{resource} was not served from the cache: {}, {}",
                    ours.status,
                    why.escape_debug()
                );
                self.fail(what, "see why in `kube-levee status`");
                return Ok(true);
            }
            None => {
                self.fail(
                    format!("{resource} was answered by something that is not kube-levee"),
                    "check --server; a balancer may have fallen back to the apiservers",
                );
                return Ok(true);
            }
        }
        let ours = Page::parse(encoding, &ours.body)?;
        let theirs = apiserver.get(&path(ours.revision, "Exact"), &accept).await?;
        match theirs.status {
            StatusCode::OK if Page::parse(encoding, &theirs.body)?.items == ours.items => {
                if ours.items.is_empty() {
                    return Ok(false);
                }
                self.pass(format!("{} cached {resource} equal the apiserver's", ours.items.len()));
            }
            StatusCode::GONE => self.warn(
                format!("etcd has compacted the revision of {resource}"),
                "look at its staleness in `kube-levee status`",
            ),
            status if status != StatusCode::OK => self.fail(
                format!("the apiserver did not list {resource} at the cache's revision: {status}"),
                "try again; if it lasts, check that --upstream is this cluster",
            ),
            _ => self.fail(
                format!("cached {resource} differ from the apiserver's"),
                "check that --upstream is this cluster, then restart the proxy",
            ),
        }
        Ok(true)
    }
}
