//! The requests that a mirror makes of upstream.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::{Instant, timeout, timeout_at};

use super::failure::Failure;
use crate::{
    api::{
        Malformed, Revision,
        accept::{Encoding, Form, Projection},
        event::{Event, Framer},
        list::Page,
        parse_revision,
        resource::Resource,
        schema::Schema,
    },
    cache::Version,
    http::Body,
    retry::Backoff,
    upstream::{Answer, ConnectionNumber, Link, SendError},
};

/// The apiserver gives up on a request after a minute.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

/// We give up on an answer, or a page of a list, that is larger than this.
pub const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A new CRD gets 429 while its storage starts. We wait that out for this long.
const MAX_THROTTLED_TIME: Duration = Duration::from_secs(6);

/// The answer to a list of one unused name.
pub struct EmptyList {
    /// etcd's revision, at some time after the list was sent.
    pub revision: Revision,
    pub body: Bytes,
    pub warnings: Vec<HeaderValue>,
    pub connection: ConnectionNumber,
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
        let form = Form { encoding: Encoding::Protobuf, projection: Projection::Metadata };
        Self { form, ..self }
    }

    /// A path that selects one unused name. Any wider selector makes older apiservers scan etcd.
    pub fn probe_path(&self, more: &str) -> String {
        let path = self.resource.path(self.namespaced.then_some("default"));
        format!("{path}?fieldSelector=metadata.name%3Dkube-levee-probe{more}")
    }

    /// A consistent read of nothing. It also makes the apiserver's cache of this resource catch up.
    pub async fn probe(&self) -> Result<EmptyList, Failure> {
        let response = get(self.link, &self.probe_path(""), &self.form.accept(false)).await?;
        let warnings = response.headers().get_all(header::WARNING).iter().cloned().collect();
        let connection = ConnectionNumber::of(&response);
        let body = read(response).await?;
        let revision = Page::parse(self.form.encoding, &body)?.revision;
        Ok(EmptyList { revision, body, warnings, connection })
    }

    /// The same as a streaming list, whose first bookmark has etcd's revision.
    pub async fn streaming_probe(&self, schema: &Arc<Schema>) -> Result<UpstreamWatch, Failure> {
        let path = self.probe_path("&sendInitialEvents=true&resourceVersionMatch=NotOlderThan");
        self.open_watch(schema, &path, Duration::from_secs(10)).await
    }

    /// How far the apiserver's own cache of this resource has got.
    pub async fn watch_cache_revision(&self) -> Result<Revision, Failure> {
        let path = self.probe_path("&resourceVersion=0");
        let response = get(self.link, &path, &self.form.accept(false)).await?;
        let body = read(response).await?;
        Ok(Page::parse(self.form.encoding, &body)?.revision)
    }

    /// How many objects there are, at the cost of reading one.
    pub async fn count(&self) -> Result<usize, Failure> {
        let path = format!("{}?limit=1", self.resource.path(None));
        let body = read(get(self.link, &path, &self.form.accept(false)).await?).await?;
        let page = Page::parse(self.form.encoding, &body)?;
        Ok(page.remaining.saturating_add(page.items.len()))
    }

    /// An object's version in etcd. No list reads etcd itself on every apiserver, but a GET does.
    pub async fn version_in_etcd(&self, key: &str) -> Result<Option<Version>, Failure> {
        let (namespace, name) = match key.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (None, key),
        };
        let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
        let path = format!("{}/{name}", self.resource.path(namespace));
        let form = Form { encoding: Encoding::Json, projection: Projection::Metadata };
        let exchange = async {
            let response = self.link.get(&path, &form.accept(true)).await?;
            Answer::read(response).await
        };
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

    pub async fn watch(
        &self,
        schema: &Arc<Schema>,
        after: Revision,
        lifetime: Duration,
    ) -> Result<UpstreamWatch, Failure> {
        let path = format!("{}?resourceVersion={after}", self.resource.path(None));
        self.open_watch(schema, &path, lifetime).await
    }

    async fn open_watch(
        &self,
        schema: &Arc<Schema>,
        path: &str,
        lifetime: Duration,
    ) -> Result<UpstreamWatch, Failure> {
        let seconds = lifetime.as_secs();
        let path = format!("{path}&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}");
        let asked_at = Instant::now();
        let response = get(self.link, &path, &self.form.accept(true)).await?;
        Ok(UpstreamWatch {
            connection: ConnectionNumber::of(&response),
            schema: schema.clone(),
            body: response.into_body(),
            framer: Framer::new(schema.encoding),
            asked_at,
            lifetime,
        })
    }
}

/// A successful response.
pub async fn get(link: &Link, path: &str, accept: &str) -> Result<Response<Body>, Failure> {
    let give_up_at = Instant::now() + MAX_THROTTLED_TIME;
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    loop {
        let sent = timeout(REQUEST_TIMEOUT, link.get(path, accept)).await;
        let response = sent.map_err(Failure::timed_out)??;
        if response.status() == StatusCode::OK {
            return Ok(response);
        }
        let read = timeout(REQUEST_TIMEOUT, Answer::read(response)).await;
        let answer = read.map_err(Failure::timed_out)??;
        if answer.status != StatusCode::TOO_MANY_REQUESTS || Instant::now() >= give_up_at {
            return Err(Failure::from_answer(&answer));
        }
        backoff.pause().await;
    }
}

pub async fn read(response: Response<Body>) -> Result<Bytes, Failure> {
    let reading = response.into_body().read_to_end(MAX_ANSWER_BYTES);
    let body = timeout(REQUEST_TIMEOUT, reading).await.map_err(Failure::timed_out)?;
    Ok(body.map_err(|error| SendError::maybe_sent(&*error))?)
}

pub struct UpstreamWatch {
    pub connection: ConnectionNumber,
    schema: Arc<Schema>,
    body: Body,
    framer: Framer,
    asked_at: Instant,
    lifetime: Duration,
}

impl UpstreamWatch {
    /// The next event, or `None` after a clean end. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        let overdue_at = self.asked_at + self.lifetime + REQUEST_TIMEOUT;
        loop {
            if let Some(event) = self.next_buffered()? {
                return Ok(Some(event));
            }
            let chunk =
                timeout_at(overdue_at, self.body.chunk()).await.map_err(Failure::timed_out)?;
            match chunk.map_err(|error| SendError::maybe_sent(&*error))? {
                Some(chunk) => self.framer.push(&chunk),
                None => return Ok(None),
            }
        }
    }

    /// The next event, if it has already arrived.
    pub fn next_buffered(&mut self) -> Result<Option<Event>, Malformed> {
        let Some(frame) = self.framer.next_frame()? else { return Ok(None) };
        Event::parse(&self.schema, &frame).map(Some)
    }

    /// Whether an end now is too early to be its timeout, even by a clock that runs faster than ours.
    pub fn is_cut_short(&self) -> bool {
        self.asked_at.elapsed() < self.lifetime.mul_f64(0.9)
    }
}
