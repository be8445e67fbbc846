//! A LIST, WATCH or GET becomes a response from a mirror, or a reason to forward it.

mod fallbacks;
mod get;
mod list;
mod replay;
mod scans;
#[cfg(test)]
mod tests;
mod watch;
mod watch_body;
mod watch_timers;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Response, header};
use tokio::time::{Instant, timeout};

pub use self::{
    fallbacks::Fallbacks, get::MirroredObject, replay::Replay, scans::Scans,
    watch_body::MIN_WATCH_TIME,
};
use crate::{
    api::{
        options::{Freshness, Verb},
        render::Detail,
        request::{Bypass, PathShape, Read},
        schema::Schema,
        selector::Selector,
    },
    cache::{Store, View},
    http::Body,
    limit::{Client, Shed},
    mirror::{FreshList, FreshRead, Live, MaxAge, MirrorKey, Mirrors, Proof},
};

/// A reader that only trickles is cut off in the end.
const MAX_LIST_TIME: Duration = Duration::from_secs(300);

/// A caller who names a revision has often just written it, and its event is on its way.
const REVISION_WAIT: Duration = Duration::from_millis(100);

/// This extension marks a response that is older than a consistent read without `max-age` could be.
#[derive(Clone, Copy, Debug)]
pub struct WithinMaxAge;

/// What rules allow an answer to leave out, or to compress.
#[derive(Clone, Copy, Debug, Default)]
pub struct Savings {
    pub compresses_watch: bool,
    pub omits_managed_fields: bool,
    pub skips_noise: bool,
}

/// The terms of a read that its request does not state: how fresh and how full the answer must be, and
/// who pays for it.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub arrived: Instant,
    pub max_age: Option<MaxAge>,
    pub savings: Savings,
    pub client: &'a Arc<Client>,
}

/// Why a mirror did not answer.
pub enum Miss {
    Forward(Bypass),
    /// A watch that must be forwarded for its start.
    Replay(Box<Replay>),
    /// A streaming list that has no proof. Its caller should list at revision `0` instead.
    FallBackToList,
    Shed(Shed),
}

impl From<Bypass> for Miss {
    fn from(why: Bypass) -> Self {
        Self::Forward(why)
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
    pub scans: Scans,
    pub fallbacks: Fallbacks,
}

/// A read that its caller is allowed to make, and the mirror for it.
struct Reading<'a> {
    reads: &'a Reads,
    read: &'a Read,
    live: Arc<Live>,
    selector: Selector,
    terms: Terms<'a>,
    used_max_age: bool,
}

impl Reads {
    /// The caller must have been authorised. A watch ends once `end_requested` is done.
    pub async fn serve(
        &self,
        read: &Read,
        terms: Terms<'_>,
        end_requested: impl FnOnce() -> BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Miss> {
        let key = MirrorKey { resource: read.resource.clone(), encoding: read.form.encoding };
        let live = self.mirrors.get(&key, terms.client).await?.ok_or(Bypass::NoMirror)?;
        // The apiserver has no path for one object of a namespaced resource outside a namespace.
        let lacks_namespace = live.schema.namespaced && read.namespace.is_none();
        if read.shape == PathShape::WatchedObject && lacks_namespace {
            return Err(Bypass::Path.into());
        }
        let options = &read.options;
        let selector = Selector::resolve(
            &live.schema,
            read.namespace.as_deref(),
            &options.labels,
            &options.fields,
        );
        let selector = selector.ok_or(Bypass::Selector)?;
        let mut reading = Reading { reads: self, read, live, selector, terms, used_max_age: false };
        let mut response = match &options.verb {
            Verb::List(options) => reading.list(options).await?,
            Verb::Watch(options) => reading.watch(*options, end_requested()).await?,
        };
        if reading.used_max_age {
            response.extensions_mut().insert(WithinMaxAge);
        }
        Ok(response)
    }
}

impl Reading<'_> {
    /// Builds an index that the selector lacks. The snapshots that are taken afterwards have it.
    async fn build_index(&self) {
        self.reads.mirrors.index_for(&self.live, &self.selector, self.terms.client).await;
    }

    /// A state of the mirror that is as fresh as asked. An exact one must not need a long rewind.
    async fn state(&mut self, freshness: Freshness) -> Result<Store, Miss> {
        let live = &self.live;
        match freshness {
            Freshness::Any => Ok(live.cache().snapshot()),
            Freshness::MostRecent => self.proven_state(self.terms.max_age).await,
            Freshness::Exact(revision) => {
                let rewind = live.cache().snapshot_at(revision).ok_or(Bypass::Revision)?;
                self.terms.client.note_work(rewind.work(), 0);
                Ok(rewind.finish())
            }
            Freshness::NotOlderThan(revision) => {
                if timeout(REVISION_WAIT, live.reached(revision)).await.is_ok() {
                    return Ok(live.cache().snapshot());
                }
                let store = self.proven_state(None).await?;
                if store.revision < revision {
                    // A revision that not even etcd has reached gets the apiserver's own refusal.
                    return Err(Bypass::Revision.into());
                }
                Ok(store)
            }
        }
    }

    fn detail(&self) -> Detail {
        Detail {
            projection: self.read.form.projection,
            omits_managed_fields: self.terms.savings.omits_managed_fields,
        }
    }

    fn view(&self, store: Store) -> View {
        View::new(store, self.selector.clone(), self.live.schema.namespaced)
    }

    async fn proven_state(&mut self, max_age: Option<MaxAge>) -> Result<Store, Miss> {
        let arrived = self.terms.arrived;
        let waits = &self.terms.client.witness_waits;
        let list = match &self.read.options.verb {
            Verb::List(options) => Some(FreshList { limit: options.limit, waits }),
            Verb::Watch(_) => None,
        };
        let read = FreshRead { selector: &self.selector, arrived, list, max_age };
        match self.reads.mirrors.prove(&self.live, read).await? {
            Proof::Strict(store) => Ok(store),
            Proof::WithinMaxAge(store) => {
                self.used_max_age = true;
                Ok(store)
            }
            Proof::Forward => Err(Bypass::Lone.into()),
            Proof::Failed => Err(Bypass::NoProof.into()),
        }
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

fn mark_as_gzip(headers: &mut HeaderMap) {
    headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
}
