//! The apiservers, and the proxy's rights there.

use std::sync::Arc;

use anyhow::Result;
use http::StatusCode;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview},
    core::v1::ConfigMap,
};
use kube::{Api, Client, api::PostParams};

use super::{cache::cache_status, sheet::Sheet};
use crate::{
    cli::flags::Flags,
    mirror::{MirrorKey, Warm},
    upstream::{
        Credentials, SendError, Target,
        client::{self, OrCannot},
    },
};

const JSON: &str = "application/json";

/// Returns a client of that apiserver if it is ready.
pub async fn check_readiness(
    target: &Target,
    credentials: &Arc<Credentials>,
    sheet: &mut Sheet,
) -> Option<Client> {
    let ask = async {
        let apiserver = client::of_server(target, credentials.clone()).await?;
        anyhow::Ok((client::get(&apiserver, "/readyz", JSON).await?, apiserver))
    };
    let (problem, remedy) = match ask.await {
        Err(error) if matches!(error.downcast_ref(), Some(SendError::Untrusted(_))) => (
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
        Ok((_, apiserver)) => {
            sheet.pass(format!("upstream {target} is ready"));
            return Some(apiserver);
        }
    };
    sheet.fail(format!("upstream {target}: {problem}"), remedy);
    None
}

/// Returns the mirrors that the proxy is allowed to fill.
pub async fn check_rights(
    apiserver: &Client,
    flags: &Flags,
    sheet: &mut Sheet,
) -> Result<Vec<MirrorKey>> {
    for (group, reviews) in [
        ("authentication.k8s.io", "tokenreviews"),
        ("authorization.k8s.io", "subjectaccessreviews"),
    ] {
        if may(apiserver, "create", group, reviews).await? {
            sheet.pass(format!("we may create {reviews}"));
        } else {
            sheet.fail(
                format!("we may not create {reviews}, so nothing is cached"),
                "bind the proxy's account to the ClusterRole system:auth-delegator",
            );
        }
    }
    let config_maps = Api::<ConfigMap>::namespaced(apiserver.clone(), "kube-system");
    if config_maps.get("extension-apiserver-authentication").await.is_err() {
        sheet.warn(
            "we cannot read the client CA that the apiserver publishes",
            "for certificate callers, bind the Role extension-apiserver-authentication-reader in \
             kube-system",
        );
    }

    // What the settings name must work. With nothing named, any of the defaults may be unused.
    let mut wanted = flags.cache.warm.clone();
    let patterns = flags.cache.cache.iter();
    wanted.extend(patterns.filter_map(|pattern| pattern.to_string().parse::<Warm>().ok()));
    let is_named = !wanted.is_empty();
    if !is_named {
        let defaults = ["nodes", "pods", "services", "endpointslices.discovery.k8s.io"];
        wanted.extend(defaults.into_iter().flat_map(str::parse));
    }
    let policy = flags.mirror_settings().policy;
    let mut readable = Vec::new();
    for warm in wanted {
        let ask = |path: String| async move { client::get(apiserver, &path, JSON).await.ok() };
        let keys = warm.resolve(ask).await.unwrap_or_default();
        if keys.is_empty() {
            sheet.warn(
                format!("the cluster has no {}", warm.pattern),
                "check the spelling, unless its CRD is still to come",
            );
        }
        for key in keys.into_iter().filter(|key| policy.allows(&key.resource)) {
            let resource = &key.resource;
            let may_list = may(apiserver, "list", &resource.group, &resource.plural).await?;
            let may_watch = may(apiserver, "watch", &resource.group, &resource.plural).await?;
            if may_list && may_watch {
                sheet.pass(format!("we may list and watch {resource}"));
                readable.push(key);
                continue;
            }
            let refused = format!("we may not list and watch {resource}, so it is forwarded");
            let remedy = "grant both to the proxy's account in a ClusterRole, or leave it out with --no-cache";
            if is_named { sheet.fail(refused, remedy) } else { sheet.warn(refused, remedy) }
        }
    }
    Ok(readable)
}

async fn may(apiserver: &Client, verb: &str, group: &str, resource: &str) -> Result<bool> {
    let mut review = SelfSubjectAccessReview::default();
    review.spec.resource_attributes = Some(ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(group.into()),
        resource: Some(resource.into()),
        ..ResourceAttributes::default()
    });
    let answer = Api::all(apiserver.clone()).create(&PostParams::default(), &review).await;
    let status = answer.or_cannot("ask for our rights")?.status;
    Ok(status.is_some_and(|status| status.allowed))
}
