//! The proxy's cached lists, beside the apiserver's.

use anyhow::Result;
use http::StatusCode;
use kube::Client;

use super::sheet::Sheet;
use crate::{
    api::{accept::Form, list::Page},
    mirror::MirrorKey,
    upstream::{Answer, client},
};

const SAMPLED_RESOURCES: usize = 8;
const SAMPLED_OBJECTS: usize = 100;

pub async fn check(
    readable: &[MirrorKey],
    apiserver: &Client,
    proxy: &Client,
    only_forwards: bool,
    sheet: &mut Sheet,
) -> Result<()> {
    let earlier_failures = sheet.failures();
    let mut sampled = 0;
    for key in readable {
        if sampled < SAMPLED_RESOURCES
            && compare(key, apiserver, proxy, only_forwards, sheet).await?
        {
            sampled += 1;
        }
    }
    if sampled == 0 && sheet.failures() == earlier_failures && !only_forwards {
        sheet.warn(
            "could not compare the cache with the apiserver, as every resource tried is empty",
            "name one that has objects with --warm",
        );
    }
    Ok(())
}

/// `None` if the answer is not from kube-levee.
pub fn cache_status(answer: &Answer) -> Option<&str> {
    answer.headers.get("cache-status")?.to_str().ok()?.strip_prefix("kube-levee; ")
}

/// The first page of a mirror, against the apiserver's at the same revision. Returns false if both
/// are empty, which shows little.
async fn compare(
    key: &MirrorKey,
    apiserver: &Client,
    proxy: &Client,
    only_forwards: bool,
    sheet: &mut Sheet,
) -> Result<bool> {
    let resource = &key.resource;
    let accept = Form::whole(resource, key.encoding).accept(false);
    let path = |revision, matching| {
        format!(
            "{}?limit={SAMPLED_OBJECTS}&resourceVersion={revision}&resourceVersionMatch={matching}",
            resource.path(None)
        )
    };

    let ours = client::get(proxy, &path(1, "NotOlderThan"), &accept).await?;
    match cache_status(&ours) {
        Some("hit") => {}
        Some(_) if only_forwards => return Ok(true),
        Some(why) => {
            let what = format!("{resource} was not served from the cache: {}, {why}", ours.status);
            sheet.fail(what, "see why in `kube-levee status`");
            return Ok(true);
        }
        None => {
            sheet.fail(
                format!("{resource} was answered by something that is not kube-levee"),
                "check --server; a balancer may have fallen back to the apiservers",
            );
            return Ok(true);
        }
    }
    let ours = Page::parse(key.encoding, &ours.body)?;
    let theirs = client::get(apiserver, &path(ours.revision, "Exact"), &accept).await?;
    match theirs.status {
        StatusCode::OK if Page::parse(key.encoding, &theirs.body)?.items != ours.items => sheet
            .fail(
                format!("cached {resource} differ from the apiserver's"),
                "check that --upstream is this cluster, then restart the proxy",
            ),
        StatusCode::OK if ours.items.is_empty() => return Ok(false),
        StatusCode::OK => {
            sheet.pass(format!("{} cached {resource} equal the apiserver's", ours.items.len()));
        }
        StatusCode::GONE => sheet.warn(
            format!("etcd has compacted the revision of {resource}"),
            "look at its staleness in `kube-levee status`",
        ),
        status => sheet.fail(
            format!("the apiserver did not list {resource} at the cache's revision: {status}"),
            "try again; if it lasts, check that --upstream is this cluster",
        ),
    }
    Ok(true)
}
