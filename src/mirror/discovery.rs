//! Learning how upstream serves a resource, by asking it rather than by its version number.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    failure::Failure,
    key::MirrorKey,
    source::{self, Source},
};
use crate::{
    api::{
        Malformed,
        accept::{Encoding, Form, Projection},
        builtin,
        event::Event,
        list::Page,
        resource::Resource,
        schema::{Field, Schema, TypeNames, Types, WatchList},
    },
    upstream::Link,
};

#[derive(Debug, Default, Deserialize)]
pub struct ResourceList {
    #[serde(default)]
    pub resources: Vec<ResourceInfo>,
}

#[derive(Debug, Deserialize)]
pub struct ResourceInfo {
    pub name: String,
    namespaced: bool,
    kind: String,
    verbs: Option<Vec<String>>,
    #[serde(rename = "storageVersionHash")]
    storage: Option<String>,
}

impl ResourceInfo {
    pub fn is_watchable(&self) -> bool {
        let verbs = self.verbs.as_deref().unwrap_or_default();
        ["list", "watch"].iter().all(|needed| verbs.iter().any(|verb| verb == needed))
    }
}

pub async fn discover(link: &Link, key: &MirrorKey) -> Result<Arc<Schema>, Failure> {
    let MirrorKey { resource, encoding } = key;
    let list: ResourceList = get_json(link, &resource.discovery_path()).await?;
    let info =
        list.resources.into_iter().find(|info| info.name == resource.plural && info.is_watchable());
    let info = info
        .ok_or_else(|| Failure::Refused("upstream does not serve it for list and watch".into()))?;
    let source = Source {
        link,
        resource,
        namespaced: info.namespaced,
        form: Form::whole(resource, *encoding),
    };

    let candidates = if resource.is_builtin() {
        builtin::fields(resource)
    } else {
        custom_fields(source, &info).await?
    };
    let probe = source.probe().await?;
    let page = Page::parse(*encoding, &probe.body)?;
    let (kind, candidates) = match source.form.projection {
        Projection::Full => (info.kind, candidates),
        Projection::Metadata => (TypeNames::METADATA.kind.into(), Vec::new()),
    };
    let types = Types { api_version: page.api_version, kind, list_kind: page.kind };
    // We write these into JSON without escaping them.
    let plain = |name: &String| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-./".contains(&b))
    };
    if ![&types.api_version, &types.kind, &types.list_kind].into_iter().all(plain) {
        return Err(Malformed("type names").into());
    }
    let schema = Arc::new(Schema {
        resource: resource.clone(),
        encoding: *encoding,
        types,
        namespaced: info.namespaced,
        fields: accepted_fields(source, candidates).await?,
        watch_list: WatchList::Refused,
        warnings: probe.warnings,
    });
    let watch_list = watch_list_support(source, &schema).await?;
    Ok(Arc::new(Schema { watch_list, ..Arc::unwrap_or_clone(schema) }))
}

async fn get_json<T: DeserializeOwned>(link: &Link, path: &str) -> Result<T, Failure> {
    let body = source::read(source::get(link, path, "application/json").await?).await?;
    Ok(serde_json::from_slice(&body).map_err(|_| Malformed("discovery"))?)
}

/// The selectable fields of a custom resource. An aggregated API is refused: its revisions and its
/// answers follow rules of its own, and may depend on who asks.
async fn custom_fields(source: Source<'_>, info: &ResourceInfo) -> Result<Vec<Field>, Failure> {
    let Source { link, resource, .. } = source;
    let aggregated = || Failure::Refused("it is an aggregated API, not a custom resource".into());
    // A custom resource is stored in etcd and written from a map, which shows even in an empty list.
    // These checks need no right beyond listing it.
    let in_json = Source { form: Form::whole(resource, Encoding::Json), ..source };
    let body = in_json.probe().await?.body;
    let is_from_a_map = body.starts_with(br#"{"apiVersion":"#)
        && memchr::memmem::find(&body, br#""continue":"""#).is_some();
    if info.storage.is_none() || !is_from_a_map {
        return Err(aggregated());
    }
    let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{resource}");
    let response = link.get(&path, "application/json").await?;
    match response.status().as_u16() {
        200 => {
            let crd = serde_json::from_slice(&source::read(response).await?)
                .map_err(|_| Malformed("CRD"))?;
            Ok(selectable_fields(&crd, resource))
        }
        // Selectors on its fields are then forwarded.
        403 => Ok(Vec::new()),
        404 => Err(aggregated()),
        code => Err(Failure::from_code(code.into(), "cannot read its CRD")),
    }
}

fn selectable_fields(crd: &Value, resource: &Resource) -> Vec<Field> {
    let versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    versions
        .filter(|version| version["name"] == *resource.version)
        .flat_map(|version| version["selectableFields"].as_array().into_iter().flatten())
        .filter_map(|field| field["jsonPath"].as_str()?.strip_prefix('.'))
        .filter(|path| path.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)))
        .map(|path| Field::new(path, path, &[]))
        .collect()
}

/// Field labels come and go between versions. One that upstream refuses, we must not accept.
async fn accepted_fields(
    source: Source<'_>,
    candidates: Vec<Field>,
) -> Result<Vec<Field>, Failure> {
    let accepts = async |fields: &[Field]| {
        let terms: String = fields.iter().map(|field| format!(",{}%3D", field.label)).collect();
        let path = source.probe_path(&format!("{terms}&resourceVersion=0"));
        match source::get(source.link, &path, &source.form.accept(false)).await {
            Ok(response) => source::read(response).await.map(|_| true),
            Err(Failure::Invalid(_)) => Ok(false),
            Err(failure) => Err(failure),
        }
    };
    if candidates.is_empty() || accepts(&candidates).await? {
        return Ok(candidates);
    }
    let mut accepted = Vec::new();
    for field in candidates {
        if accepts(std::slice::from_ref(&field)).await? {
            accepted.push(field);
        }
    }
    Ok(accepted)
}

async fn watch_list_support(
    source: Source<'_>,
    schema: &Arc<Schema>,
) -> Result<WatchList, Failure> {
    let mut watch = match source.streaming_probe(schema).await {
        Err(Failure::Invalid(_)) => return Ok(WatchList::Refused),
        watch => watch?,
    };
    loop {
        let support = match watch.next().await? {
            Some(Event::Change(..)) => continue,
            Some(Event::Bookmark(end)) if end.has_blueprint => WatchList::ServedWithBlueprint,
            Some(Event::Bookmark(end)) if end.ends_initial_events => WatchList::Served,
            // 1.30 does not ask etcd for progress, so it accepts a streaming list and may then time out.
            Some(Event::Error { code: 504, .. }) => WatchList::Served,
            // An etcd that is too old to report its progress causes a 500.
            Some(Event::Error { code, message }) if code != 500 => {
                return Err(Failure::from_code(code, &message));
            }
            _ => WatchList::Refused,
        };
        return Ok(support);
    }
}

/// Something that differs between builds of the apiserver. It is empty if we may not ask.
pub async fn apiserver_build(link: &Link) -> Result<Bytes, Failure> {
    match source::get(link, "/version", "application/json").await {
        Ok(response) => source::read(response).await,
        Err(Failure::Refused(_)) => Ok(Bytes::new()),
        Err(failure) => Err(failure),
    }
}
