//! The requests that a mirror makes of upstream.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{budget::OverBudget, pages::MAX_PAGE_BYTES};
use crate::{
    api::{
        Malformed, Revision,
        accept::{Encoding, Form, Projection},
        event::{Event, EventType, Framer},
        list::Page,
        parse_revision, protobuf,
        resource::Resource,
        schema::Schema,
    },
    cache::{Difference, Inconsistent, Rebuild, Store, Version},
    http::Body,
    upstream::{Answer, Link, SendError, Target},
};

/// The apiserver gives up on a request after a minute.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

/// Why a mirror's session with upstream ended.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The link failed. What we hold is still good.
    #[error("{0}")]
    Transient(String),
    /// The apiserver is there, but overloaded or failing.
    #[error("{0}")]
    Busy(String),
    /// Upstream cannot give us the changes since our revision.
    #[error("{0}")]
    Gap(&'static str),
    /// What we hold cannot be continued.
    #[error(transparent)]
    Inconsistent(#[from] Inconsistent),
    /// What we hold, or have just read, is not what etcd holds.
    #[error("etcd disagrees about {:?}", .0.key)]
    Wrong(Difference),
    /// What we hold differs from this apiserver's list, and etcd could not say which is right.
    #[error("it may differ from {0}")]
    Unsettled(Target),
    /// The resource cannot be mirrored.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    OverBudget(#[from] OverBudget),
    /// Upstream does not accept some parameter.
    #[error("{0}")]
    Invalid(String),
}

impl From<SendError> for Failure {
    fn from(error: SendError) -> Self {
        Self::Transient(error.to_string())
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Self::Refused(format!("upstream sent {error}"))
    }
}

impl Failure {
    pub fn timed_out<E>(_: E) -> Self {
        Self::Transient("upstream did not answer in time".into())
    }

    pub fn from_code(code: u64, message: &str) -> Self {
        match code {
            400 | 422 => Self::Invalid(format!("upstream answered {code}: {message}")),
            403 => Self::Refused(format!("our account may not list and watch it: {message}")),
            404 => Self::Refused("upstream does not serve it".into()),
            405 | 406 => Self::Refused(format!("upstream answered {code}: {message}")),
            410 => Self::Gap("upstream no longer has our revision"),
            429 | 500.. => Self::Busy(format!("upstream answered {code}: {message}")),
            _ => Self::Transient(format!("upstream answered {code}: {message}")),
        }
    }

    fn from_answer(answer: &Answer) -> Self {
        let json = answer.json();
        let protobuf = || {
            str::from_utf8(protobuf::bytes(protobuf::envelope(&answer.body).ok()?, &[2, 3]).ok()?)
                .ok()
        };
        let message = json["message"].as_str().or_else(protobuf).unwrap_or_default();
        Self::from_code(answer.status.as_u16().into(), message)
    }
}

/// What a probe learned.
pub struct Probe {
    /// etcd's revision, at some time after the probe was sent.
    pub revision: Revision,
    pub body: Bytes,
    pub warnings: Vec<HeaderValue>,
}

/// One resource, in one form, over one link.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub link: &'a Link,
    pub resource: &'a Resource,
    pub namespaced: bool,
    pub form: Form,
}

impl<'a> Source<'a> {
    pub fn new(link: &'a Link, schema: &'a Schema) -> Self {
        let form = Form::whole(&schema.resource, schema.encoding);
        Self { link, resource: &schema.resource, namespaced: schema.namespaced, form }
    }

    /// For a schema from [`Schema::of_metadata`].
    pub fn of_metadata(self) -> Self {
        Self {
            form: Form { encoding: Encoding::Protobuf, projection: Projection::Metadata },
            ..self
        }
    }

    /// A path that selects one unused name. Any wider selector makes older apiservers scan etcd.
    pub fn probe_path(&self, more: &str) -> String {
        let path = self.resource.path(self.namespaced.then_some("default"));
        format!("{path}?fieldSelector=metadata.name%3Dkube-levee-probe{more}")
    }

    /// A consistent read of nothing. It also makes the apiserver's cache of this resource catch up.
    pub async fn probe(&self) -> Result<Probe, Failure> {
        let response = get(self.link, &self.probe_path(""), &self.form.accept(false)).await?;
        let warnings = response.headers().get_all(header::WARNING).iter().cloned().collect();
        let body = read(response).await?;
        Ok(Probe { revision: Page::parse(self.form.encoding, &body)?.revision, body, warnings })
    }

    /// How far the apiserver's own cache of this resource has got.
    pub async fn watch_cache_revision(&self) -> Result<Revision, Failure> {
        let path = self.probe_path("&resourceVersion=0");
        let body = read(get(self.link, &path, &self.form.accept(false)).await?).await?;
        Ok(Page::parse(self.form.encoding, &body)?.revision)
    }

    /// An object's version in etcd. No list reads etcd itself on every apiserver, but a GET does.
    pub async fn version_in_etcd(&self, key: &str) -> Result<Option<Version>, Failure> {
        let (namespace, name) =
            key.split_once('/').map_or((None, key), |(ns, name)| (Some(ns), name));
        let path = format!(
            "{}/{}",
            self.resource.path(namespace),
            utf8_percent_encode(name, NON_ALPHANUMERIC)
        );
        let accept =
            Form { encoding: Encoding::Json, projection: Projection::Metadata }.accept(true);
        let exchange = async { Answer::read(self.link.get(&path, &accept).await?).await };
        let answer = timeout(REQUEST_TIMEOUT, exchange).await.map_err(Failure::timed_out)??;
        let object = answer.json();
        let text = |name: &str| object["metadata"][name].as_str().unwrap_or_default().as_bytes();
        match (answer.status, parse_revision(text("resourceVersion"))) {
            (StatusCode::OK, Some(revision)) => {
                Ok(Some(Version { uid: text("uid").into(), revision }))
            }
            (StatusCode::NOT_FOUND, _) => Ok(None),
            _ => Err(Failure::from_answer(&answer)),
        }
    }

    /// Reads the whole collection as the start of a watch, which then goes on.
    pub async fn stream(
        &self,
        schema: &Arc<Schema>,
        mut rebuild: Rebuild,
        mut charge: impl FnMut(usize) -> Result<(), OverBudget>,
    ) -> Result<(Store, Watch), Failure> {
        let path = format!("{}?{INITIAL_EVENTS}", self.resource.path(None));
        let mut watch = self.open(schema, &path, watch_lifetime()).await?;
        loop {
            match timeout(REQUEST_TIMEOUT, watch.next()).await.map_err(Failure::timed_out)?? {
                Some(Event::Change(EventType::Added, object)) => {
                    rebuild.push(object);
                    charge(rebuild.new_weight())?;
                }
                Some(Event::Bookmark(bookmark)) if bookmark.ends_initial_events => {
                    return Ok((rebuild.finish(bookmark.revision), watch));
                }
                Some(Event::Error { code, message }) => {
                    return Err(Failure::from_code(code, &message));
                }
                _ => return Err(Failure::Gap("a streaming list broke off")),
            }
        }
    }

    pub async fn watch(
        &self,
        schema: &Arc<Schema>,
        after: Revision,
        lifetime: Duration,
    ) -> Result<Watch, Failure> {
        self.open(
            schema,
            &format!("{}?resourceVersion={after}", self.resource.path(None)),
            lifetime,
        )
        .await
    }

    pub async fn open(
        &self,
        schema: &Arc<Schema>,
        path: &str,
        lifetime: Duration,
    ) -> Result<Watch, Failure> {
        let path = format!(
            "{path}&watch=true&allowWatchBookmarks=true&timeoutSeconds={}",
            lifetime.as_secs()
        );
        let ends_at = Instant::now() + lifetime;
        let body = get(self.link, &path, &self.form.accept(true)).await?.into_body();
        Ok(Watch { schema: schema.clone(), body, framer: Framer::new(schema.encoding), ends_at })
    }
}

pub const INITIAL_EVENTS: &str = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan";

/// As client-go chooses it.
pub fn watch_lifetime() -> Duration {
    Duration::from_secs(fastrand::u64(300..600))
}

/// A successful response. It waits out 429, which a new CRD gets while its storage starts.
pub async fn get(link: &Link, path: &str, accept: &str) -> Result<Response<Body>, Failure> {
    let mut pause = Duration::from_millis(25);
    loop {
        let response = timeout(REQUEST_TIMEOUT, link.get(path, accept))
            .await
            .map_err(Failure::timed_out)??;
        if response.status() == StatusCode::OK {
            return Ok(response);
        }
        let answer = timeout(REQUEST_TIMEOUT, Answer::read(response))
            .await
            .map_err(Failure::timed_out)??;
        if answer.status != StatusCode::TOO_MANY_REQUESTS || pause > Duration::from_secs(4) {
            return Err(Failure::from_answer(&answer));
        }
        sleep(pause).await;
        pause *= 2;
    }
}

pub async fn read(response: Response<Body>) -> Result<Bytes, Failure> {
    let body = timeout(REQUEST_TIMEOUT, response.into_body().read_to_end(MAX_PAGE_BYTES)).await;
    Ok(body.map_err(Failure::timed_out)?.map_err(|error| SendError::maybe_sent(&*error))?)
}

pub struct Watch {
    schema: Arc<Schema>,
    body: Body,
    framer: Framer,
    ends_at: Instant,
}

impl Watch {
    /// The next event, or `None` after a clean end.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        loop {
            if let Some(event) = self.next_buffered()? {
                return Ok(Some(event));
            }
            let chunk = timeout_at(self.ends_at + REQUEST_TIMEOUT, self.body.chunk()).await;
            match chunk
                .map_err(Failure::timed_out)?
                .map_err(|error| SendError::maybe_sent(&*error))?
            {
                Some(chunk) => self.framer.push(&chunk),
                None => return Ok(None),
            }
        }
    }

    /// The next event, if it has already arrived.
    pub fn next_buffered(&mut self) -> Result<Option<Event>, Malformed> {
        self.framer.next_frame()?.map(|frame| Event::parse(&self.schema, &frame)).transpose()
    }

    pub fn has_run_its_time(&self) -> bool {
        Instant::now() >= self.ends_at
    }
}
