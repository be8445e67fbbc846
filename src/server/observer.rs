//! `--observe`: every request is forwarded, and the model says what the cache would have saved.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, Method, Response, StatusCode, header};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::call::Screened;
use crate::{
    api::{
        get::Get,
        request::{Bypass, Class, OwnedRequestInfo, Read},
    },
    auth::{Caller, Identity},
    gets::is_about_the_object,
    http::Body,
    traffic::{ChargedRow, Length, Model, Request, RequestRoute, Work},
    upstream::OwnClient,
};

const REPORTED_ROWS: usize = 25;

pub struct Observer {
    state: Mutex<ObserverState>,
    /// How many replicas observe this cluster, including this one.
    replicas: u32,
    hasher: RandomState,
}

struct ObserverState {
    model: Model,
    /// The open watches that a mirror would serve, by a hash of what they select.
    selections: HashMap<u64, Selection>,
}

/// Watches that get the same events.
struct Selection {
    watches: usize,
    /// Whether one of them counts those events for all.
    is_counted: bool,
    /// The resource's writes before the first of these watches, and the events counted since.
    writes: u64,
}

/// One request. The model hears of a watch when it starts, and of any other when it is dropped.
pub struct Observed {
    observer: Arc<Observer>,
    info: Arc<OwnedRequestInfo>,
    user_agent: Option<HeaderValue>,
    identity: Option<Arc<Identity>>,
    read: Option<Arc<Read>>,
    get: Option<Arc<Get>>,
    is_cacheable: bool,
    has_token: bool,
    stays_open: bool,
    sent: Instant,
    status: Option<StatusCode>,
    length: Length,
    row: Option<ChargedRow>,
    /// Its key among the selections.
    selection: Option<u64>,
    /// Whether it is the watch that counts its selection's events.
    counts: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ObserverReport {
    absorbable: u64,
    work_seconds: f64,
    saved_work_seconds: f64,
    saved_work_percent: f64,
    reads: Vec<ObservedRow>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct ObservedRow {
    user: String,
    verb: String,
    resource: String,
    requests: u64,
    absorbable: u64,
    work_seconds: f64,
    saved_work_seconds: f64,
}

impl Observer {
    pub fn new(replicas: u32) -> Self {
        // The model weighs what this replica alone would ask for.
        let state = ObserverState { model: Model::new(1), selections: HashMap::new() };
        Self { state: Mutex::new(state), replicas, hasher: RandomState::new() }
    }

    pub(super) fn begin(
        self: &Arc<Self>,
        Screened { call, caller, cacheable, shareable }: &Screened,
    ) -> Box<Observed> {
        Box::new(Observed {
            observer: self.clone(),
            info: call.info.clone(),
            user_agent: call.request.headers().get(header::USER_AGENT).cloned(),
            identity: caller.identity().cloned(),
            read: call.read.clone().ok(),
            get: call.get.clone(),
            is_cacheable: matches!(cacheable, Err(Bypass::Observe))
                || matches!(shareable, Err(Bypass::Observe)),
            has_token: matches!(caller, Caller::Token { .. }),
            stays_open: matches!(call.class, Class::Watch | Class::Stream),
            sent: Instant::now(),
            status: None,
            length: Length::Plain(0),
            row: None,
            selection: None,
            counts: false,
        })
    }

    /// Tells the model whether the apiserver has witnesses, for ever.
    pub async fn follow_version(&self, upstream: OwnClient) {
        loop {
            if let Ok(answer) = upstream.ask(Method::GET, "/version", None).await
                && let Some(version) = answer.json()["gitVersion"].as_str()
            {
                self.state.lock().model.note_version(version);
            }
            sleep(Duration::from_secs(300)).await;
        }
    }

    pub fn report(&self) -> ObserverReport {
        let model = &self.state.lock().model;
        let mut reads = BTreeMap::<_, Work>::new();
        for (kind, work) in model.rows().filter(|(kind, _)| matches!(&*kind.verb, "list" | "watch"))
        {
            reads.entry((&kind.user, &kind.verb, &kind.resource)).or_default().add(work);
        }
        let mut reads = Vec::from_iter(reads);
        reads.sort_by_key(|(_, work)| Reverse(work.requests));
        let reads = reads.into_iter().take(REPORTED_ROWS).map(|((user, verb, resource), work)| {
            ObservedRow {
                user: user.clone(),
                verb: verb.clone(),
                resource: resource.clone(),
                requests: work.requests,
                absorbable: work.absorbed,
                work_seconds: work.work_seconds,
                saved_work_seconds: work.saved_work_seconds,
            }
        });
        let mut total = model.total(Instant::now());
        total.work_seconds += model.weigh_watched_writes(self.replicas);
        ObserverReport {
            absorbable: total.absorbed,
            work_seconds: total.work_seconds,
            saved_work_seconds: total.saved_work_seconds,
            saved_work_percent: total.saving(),
            reads: reads.collect(),
        }
    }
}

impl Observed {
    pub fn answered(mut self: Box<Self>, response: &Response<Body>) -> Box<Self> {
        self.status = Some(response.status());
        self.get.take_if(|_| !is_about_the_object(response));
        self.length = Length::of(response.headers());
        if self.stays_open {
            let row = self.tell_model(Duration::ZERO);
            self.row = Some(row);
            if let Some(read) = self.read.as_deref().filter(|_| row.is_absorbed) {
                let key = self.observer.hasher.hash_one(read.selection());
                let ObserverState { model, selections } = &mut *self.observer.state.lock();
                let writes = model.watched_writes(&read.resource);
                let new = Selection { watches: 0, is_counted: false, writes };
                selections.entry(key).or_insert(new).watches += 1;
                self.selection = Some(key);
            }
        }
        self
    }

    pub fn note_data(&mut self, data: &[u8]) {
        let Some(row) = self.row else {
            self.length.add(data);
            return;
        };
        // The apiserver flushes each event, so a piece of a watch is taken for one.
        let ObserverState { model, selections } = &mut *self.observer.state.lock();
        model.note_events(row, 1.0, data.len() as f64);
        let Some(selection) = self.selection.and_then(|key| selections.get_mut(&key)) else {
            return;
        };
        // A mirror gets once what each of these watchers gets.
        model.note_mirror_events(1.0 / selection.watches as f64, data.len() as f64);
        // Most writes do not pass through us, and the cache saves none of their work. The objects
        // that a watch starts with were not written now.
        if let Some(read) = &self.read
            && !read.options.starts_with_the_state()
            && (self.counts || !selection.is_counted)
        {
            self.counts = true;
            selection.is_counted = true;
            selection.writes += 1;
            model.note_watched_writes(&read.resource, selection.writes);
        }
    }

    fn tell_model(&self, took: Duration) -> ChargedRow {
        let identity = self.identity.as_ref();
        let succeeded = self.status.is_some_and(|status| status.is_success());
        let get = self.get.as_deref();
        self.observer.state.lock().model.note_request(&Request {
            user: identity.map_or("", |identity| &identity.user.username),
            user_agent: self.user_agent.as_ref().map_or(&[], HeaderValue::as_bytes),
            info: self.info.get(),
            read: self.read.as_deref().filter(|_| succeeded),
            get,
            route: if self.is_cacheable && (succeeded || get.is_some()) {
                RequestRoute::Cacheable
            } else {
                RequestRoute::Forwarded
            },
            token: identity
                .filter(|_| self.has_token)
                .map(|identity| self.observer.hasher.hash_one(&identity.client)),
            succeeded,
            arrived: self.sent,
            took,
            bytes: Some(self.length.bytes()),
        })
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        if let Some(key) = &self.selection {
            let selections = &mut self.observer.state.lock().selections;
            match selections.get_mut(key) {
                Some(selection) if selection.watches > 1 => {
                    selection.watches -= 1;
                    selection.is_counted &= !self.counts;
                }
                _ => {
                    selections.remove(key);
                }
            }
        } else if self.status.is_some() && !self.stays_open {
            self.tell_model(self.sent.elapsed());
        }
    }
}
