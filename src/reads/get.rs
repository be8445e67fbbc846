//! Answering a GET that names a revision, from a mirror that is already there.

use std::sync::Arc;

use http::Response;

use super::respond;
use crate::{
    api::{
        accept::Projection,
        get::Get,
        object::Object,
        options::Freshness,
        render::{Detail, Renderer},
        schema::Schema,
    },
    http::Body,
    mirror::{MirrorKey, Mirrors},
};

/// The object that a GET asks for. Its caller has yet to be authorised.
pub struct MirroredObject {
    object: Arc<Object>,
    schema: Arc<Schema>,
    projection: Projection,
}

impl MirroredObject {
    /// `None` also if the mirror lacks the object: only the apiserver says that there is none.
    pub fn find(mirrors: &Mirrors, get: &Get) -> Option<Self> {
        let oldest = match get.freshness {
            Freshness::Any => 0,
            Freshness::NotOlderThan(revision) => revision,
            Freshness::MostRecent | Freshness::Exact(_) => return None,
        };
        let form = get.form?;
        let key = MirrorKey { resource: get.resource.clone(), encoding: form.encoding };
        let live = mirrors.find(&key).filter(|live| !live.is_stale())?;
        let key = match &get.namespace {
            Some(namespace) => format!("{namespace}/{}", get.name),
            None => get.name.clone(),
        };
        let cache = live.cache();
        let object = cache.store().get(&key).filter(|_| cache.revision() >= oldest)?;
        Some(Self {
            object: object.clone(),
            schema: live.schema.clone(),
            projection: form.projection,
        })
    }

    pub fn bytes(&self) -> usize {
        self.object.item().len()
    }

    pub fn to_response(&self) -> Response<Body> {
        let detail = Detail { projection: self.projection, omits_managed_fields: false };
        let body = Renderer { schema: &self.schema, detail }.object(&self.object);
        respond(&self.schema, false, Body::full(body))
    }
}
