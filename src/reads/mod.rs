//! A LIST or WATCH becomes a response from a mirror, or a reason to forward it.

mod list;
mod watch;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Response, header};
use tokio::time::Instant;

pub use self::watch::MIN_WATCH_TIME;
use crate::{
    api::{
        options::{Freshness, Verb},
        request::{Bypass, Read},
        schema::Schema,
        selector::Selector,
    },
    cache::Store,
    http::Body,
    limit::{Shed, Slot},
    mirror::{Live, MirrorKey, Mirrors},
};

/// An unfinished listing pins its snapshot, so a reader that only trickles is cut off in the end.
const MAX_LIST_TIME: Duration = Duration::from_secs(300);

/// Why a mirror did not answer.
#[derive(Debug)]
pub enum Miss {
    /// The slot, if any, is to be held for as long as the forwarded response lasts.
    Forward(Bypass, Option<Slot>),
    Shed(Shed),
}

impl From<Bypass> for Miss {
    fn from(why: Bypass) -> Self {
        Self::Forward(why, None)
    }
}

impl From<Shed> for Miss {
    fn from(why: Shed) -> Self {
        Self::Shed(why)
    }
}

pub struct Reads {
    pub mirrors: Arc<Mirrors>,
    pub bookmark_interval: Duration,
}

/// A read that its caller is allowed to make, and the mirror for it.
struct Reading<'a> {
    reads: &'a Reads,
    read: &'a Read,
    live: Arc<Live>,
    selector: Selector,
    arrived: Instant,
}

impl Reads {
    /// The caller must have been authorised. A watch ends once `end_requested` is done.
    pub async fn serve(
        &self,
        read: &Read,
        arrived: Instant,
        end_requested: impl FnOnce() -> BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Miss> {
        let key = MirrorKey { resource: read.resource.clone(), encoding: read.form.encoding };
        let live = self.mirrors.get(&key).await?.ok_or(Bypass::NoMirror)?;
        let options = &read.options;
        let selector = Selector::resolve(
            &live.schema,
            read.namespace.as_deref(),
            &options.labels,
            &options.fields,
        );
        let reading = Reading {
            reads: self,
            read,
            selector: selector.ok_or(Bypass::Selector)?,
            live,
            arrived,
        };
        match &options.verb {
            Verb::List(options) => reading.list(options).await,
            Verb::Watch(options) => reading.watch(*options, end_requested()).await,
        }
    }
}

impl Reading<'_> {
    /// A state of the mirror that is as fresh as asked.
    async fn state(&self, freshness: Freshness) -> Result<Store, Miss> {
        let at_least = match freshness {
            Freshness::Exact(revision) => {
                let rewind = self.live.cache().snapshot_at(revision);
                return Ok(rewind.ok_or(Bypass::Revision)?.finish());
            }
            Freshness::NotOlderThan(revision) if revision > self.live.revision() => revision,
            Freshness::Any | Freshness::NotOlderThan(_) => {
                return Ok(self.live.cache().snapshot(&self.selector));
            }
            Freshness::MostRecent => 0,
        };
        let proven = self.reads.mirrors.prove(&self.live, &self.selector, self.arrived).await?;
        // A revision that not even etcd has reached gets the apiserver's own refusal.
        Ok(Some(proven.ok_or(Shed::NoProof)?)
            .filter(|store| store.revision >= at_least)
            .ok_or(Bypass::Revision)?)
    }
}

/// A 200 with the headers that the apiserver would have sent.
fn respond(schema: &Schema, watch: bool, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, schema.encoding.content_type(watch));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    for warning in &schema.warnings {
        headers.append(header::WARNING, warning.clone());
    }
    response
}
