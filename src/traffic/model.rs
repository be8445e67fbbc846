//! What requests cost the apiserver, and how much of that the proxy would save. `kube-levee estimate`
//! and `--observe` both go by this.
//!
//! Work is in seconds of the apiserver's CPU. A list costs what such lists take when they do not queue.
//! A watch costs by its events. From what the cache would answer, we subtract what the proxy would itself
//! ask for: reviews, proofs, and each mirror's own watch.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroUsize,
    time::Duration,
};

use lru::LruCache;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    Names, RequestKind,
    list_shape::ListShape,
    prices::{self, GET, REVIEW, WRITE},
    table::{KindTable, RowId},
};
use crate::{
    api::{
        get::Get,
        options::{Freshness, ListOptions, Verb, WatchStart},
        request::{Read, RequestInfo},
        resource::Resource,
        selector::Operator,
    },
    gets::{Demand, GATHERING},
    mirror::{Costs, PROOF, Situation},
};

/// These two stand in for a size that nothing shows.
const USUAL_OBJECT_BYTES: u64 = 2000;
const USUAL_OBJECTS: u64 = 100;

/// These three are the defaults of `serve`.
const TOKEN_TTL: Duration = Duration::from_secs(120);
const ACCESS_TTL: Duration = Duration::from_secs(300);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// Callers who arrive within this time share a probe and a witness.
const PROOF_INTERVAL: Duration = Duration::from_millis(500);

const MAX_RESOURCES: NonZeroUsize = NonZeroUsize::new(2000).unwrap();
const MAX_SHAPES: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const MAX_REVIEWS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// A request that the apiserver has answered.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub user: &'a str,
    pub user_agent: &'a [u8],
    pub info: RequestInfo<'a>,
    /// This is set only for a list or a watch that we understand, and that succeeded.
    pub read: Option<&'a Read>,
    /// This is set only for a GET that we understand, and whose answer could be shared.
    pub get: Option<&'a Get>,
    pub route: RequestRoute,
    /// What tells its token from others. A certificate needs no review.
    pub token: Option<u64>,
    pub succeeded: bool,
    pub arrived: Instant,
    /// The time until its response ended. For a watch it is zero.
    pub took: Duration,
    /// The size of its response, uncompressed. An audit log does not have this.
    pub bytes: Option<usize>,
}

/// Which way a request would go if the proxy were installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestRoute {
    /// Its caller would not use the proxy.
    Direct,
    Forwarded,
    Cacheable,
}

/// The row that a request's work went to. The events of a watch go to the same one.
#[derive(Clone, Copy, Debug)]
pub struct ChargedRow {
    id: RowId,
    /// Whether the cache would answer the request.
    pub is_absorbed: bool,
}

/// What one request costs the apiserver, in seconds of CPU.
struct RequestWork {
    /// The work of answering it there.
    direct: f64,
    /// If the cache would answer it, the work of proving that answer fresh.
    proof: Option<f64>,
}

impl RequestWork {
    fn forwarded(direct: f64) -> Self {
        Self { direct, proof: None }
    }
}

/// The size of a whole collection.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Size {
    pub objects: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Work {
    pub requests: u64,
    /// How many of the requests the cache would answer.
    pub absorbed: u64,
    pub work_seconds: f64,
    /// This is negative if the proxy would add work.
    pub saved_work_seconds: f64,
}

/// Where the model lacked a size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guesses {
    /// The work of the lists that it weighed by their time alone, which includes any time in a queue.
    pub timed_list_seconds: f64,
    /// How many watches that would be absorbed started with a number of objects that it made up.
    pub watch_starts: u64,
}

pub struct Model {
    pub guesses: Guesses,
    replicas: u32,
    /// On Kubernetes 1.30, a witness shows nothing.
    has_witness: bool,
    rows: KindTable<Work>,
    /// What mirrors' own watches cost. It belongs to no row.
    mirror_work: f64,
    /// Each of the next three tables keeps only a hash of its keys.
    collections: LruCache<u64, Collection>,
    shapes: LruCache<u64, ListShape>,
    reviewed_until: LruCache<u64, Instant>,
    demand: Demand,
    /// For each object in demand, when the next GET would go to the apiserver.
    next_fetch: LruCache<u64, Instant>,
    hasher: RandomState,
}

/// What a mirror of one resource would know.
struct Collection {
    costs: Costs,
    size: Option<Size>,
    /// The work of its last list with all its pages: of one namespace, and of all.
    list_of_a_namespace: Option<f64>,
    list_of_all: Option<f64>,
    next_proof: Instant,
    mirrored_since: Option<Instant>,
    /// The writes that came as requests, and those that a watch showed. One write can be both.
    requested_writes: u64,
    watched_writes: u64,
}

impl Model {
    pub fn new(replicas: u32) -> Self {
        Self {
            guesses: Guesses::default(),
            replicas,
            has_witness: true,
            rows: KindTable::default(),
            mirror_work: 0.0,
            collections: LruCache::sparse(MAX_RESOURCES),
            shapes: LruCache::sparse(MAX_SHAPES),
            reviewed_until: LruCache::sparse(MAX_REVIEWS),
            demand: Demand::default(),
            next_fetch: LruCache::sparse(MAX_RESOURCES),
            hasher: RandomState::new(),
        }
    }

    pub fn note_request(&mut self, request: &Request<'_>) -> ChargedRow {
        let work = match request.read {
            Some(read) => self.weigh_read(request, read),
            None if request.info.is_write() && request.succeeded => {
                self.note_write(request);
                RequestWork::forwarded(WRITE)
            }
            None if request.info.verb == "list" && request.succeeded => {
                RequestWork::forwarded(self.shape(request).weigh_page(request.took, false))
            }
            None => RequestWork { direct: GET, proof: self.would_share(request).then_some(0.0) },
        };
        let is_absorbed = work.proof.is_some();
        let saved_by_the_cache = work.proof.map_or(0.0, |proof| work.direct - proof);
        let reviews = self.weigh_reviews(request, is_absorbed);
        let (id, row) = self.rows.row(Names::of(request.user, request.user_agent, &request.info));
        row.add(&Work {
            requests: 1,
            absorbed: is_absorbed.into(),
            work_seconds: work.direct,
            saved_work_seconds: saved_by_the_cache - reviews,
        });
        ChargedRow { id, is_absorbed }
    }

    /// Adds what the apiserver sent on a watch to the row that [`Self::note_request`] gave it.
    pub fn note_events(&mut self, charged: ChargedRow, events: f64, bytes_each: f64) {
        let Some(row) = self.rows.get_mut(charged.id) else { return };
        let work = prices::of_events(events, events * bytes_each);
        row.work_seconds += work;
        if charged.is_absorbed {
            row.saved_work_seconds += work;
        }
    }

    /// Adds events that each replica's own watch would be sent.
    pub fn note_mirror_events(&mut self, events: f64, bytes_each: f64) {
        self.mirror_work +=
            prices::of_events(events, events * bytes_each) * f64::from(self.replicas);
    }

    /// How many writes to this resource its watches have shown so far.
    pub fn watched_writes(&self, resource: &Resource) -> u64 {
        let key = self.key_of(&resource.group, &resource.plural);
        self.collections.peek(&key).map_or(0, |collection| collection.watched_writes)
    }

    /// Watches that select differently may still show the same writes, so the highest count stands.
    pub fn note_watched_writes(&mut self, resource: &Resource, count: u64) {
        let key = self.key_of(&resource.group, &resource.plural);
        if let Some(collection) = self.collections.get_mut(&key) {
            collection.watched_writes = collection.watched_writes.max(count);
        }
    }

    /// The work of the writes that are in no row. All `observers` see their events, so each takes a share.
    pub fn weigh_watched_writes(&self, observers: u32) -> f64 {
        let unrequested = self.collections.iter().map(|(_, collection)| {
            let share = collection.watched_writes as f64 / f64::from(observers);
            (share - collection.requested_writes as f64).max(0.0)
        });
        WRITE * unrequested.sum::<f64>()
    }

    /// Takes the apiserver's version, such as `v1.34.3`.
    pub fn note_version(&mut self, version: &str) {
        let minor = version
            .strip_prefix("v1.")
            .and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
        self.has_witness = minor.map_or(self.has_witness, |minor| minor > 30);
    }

    pub fn note_size(&mut self, info: &RequestInfo<'_>, read: &Read, size: Size, now: Instant) {
        self.collection(info, read, now).size = Some(size);
    }

    pub fn rows(&self) -> impl Iterator<Item = &(RequestKind, Work)> {
        self.rows.iter()
    }

    pub fn total(&self, now: Instant) -> Work {
        let mirrored =
            self.collections.iter().filter_map(|(_, collection)| collection.mirrored_since);
        let probes =
            mirrored.map(|since| (now - since).div_duration_f64(PROBE_INTERVAL)).sum::<f64>();
        let upkeep = self.mirror_work + probes * GET * f64::from(self.replicas);
        let mut total = Work { saved_work_seconds: -upkeep, ..Work::default() };
        for (_, row) in self.rows() {
            total.add(row);
        }
        total
    }

    fn note_write(&mut self, request: &Request<'_>) {
        let key = self.key_of(request.info.api_group, request.info.resource);
        let Some(collection) = self.collections.peek_mut(&key) else { return };
        collection.costs.note_events(1, request.arrived);
        collection.requested_writes += 1;
        let events = collection.mirrored_since.map_or(0.0, |_| 1.0);
        let bytes = Size::of_an_object(collection.size);
        self.note_mirror_events(events, bytes);
    }

    /// Whether a mirror, or another caller's answer, would serve a GET.
    fn would_share(&mut self, request: &Request<'_>) -> bool {
        let Request { user, info, get, route, token, succeeded, arrived, .. } = *request;
        let Some(get) = get.filter(|_| route == RequestRoute::Cacheable) else { return false };
        let collection = self.collections.peek(&self.key_of(info.api_group, info.resource));
        let is_mirrored = collection.is_some_and(|collection| collection.mirrored_since.is_some());
        if is_mirrored && succeeded && get.suits_a_mirror() {
            return true;
        }
        self.demand.note(&get.variant, (user, token), arrived);
        let is_in_demand = self.demand.is_in_demand(&get.variant, self.replicas, arrived);
        if !is_in_demand || !(is_mirrored || get.resource.is_builtin()) {
            return false;
        }
        let key = self.hasher.hash_one(&get.variant);
        let next_fetch = self.next_fetch.get_or_insert_mut(key, || arrived);
        if arrived < *next_fetch {
            return true;
        }
        *next_fetch = arrived + GATHERING / self.replicas;
        false
    }

    fn weigh_read(&mut self, request: &Request<'_>, read: &Read) -> RequestWork {
        let now = request.arrived;
        let is_cacheable = request.route == RequestRoute::Cacheable;
        let collection = self.collection(&request.info, read, now);
        collection.mirrored_since = collection.mirrored_since.or(is_cacheable.then_some(now));
        match &read.options.verb {
            Verb::Watch(watch) => {
                let is_consistent = watch.start == WatchStart::State(Freshness::MostRecent);
                let direct = self.weigh_start(request, read);
                if !is_cacheable {
                    return RequestWork::forwarded(direct);
                }
                let proof = if is_consistent { self.prove(request, read, None) } else { Some(0.0) };
                RequestWork { direct, proof }
            }
            Verb::List(list) => self.weigh_list(request, read, list),
        }
    }

    /// A watch that starts with the existing objects costs what a list of them does.
    fn weigh_start(&mut self, request: &Request<'_>, read: &Read) -> f64 {
        // Whoever sees the response counts those objects as its events.
        if request.bytes.is_some() || !read.options.starts_with_the_state() || is_narrow(read) {
            return GET;
        }
        let collection = self.collection(&request.info, read, request.arrived);
        let by_size = |bytes| prices::of_a_list(read.resource.is_builtin(), bytes as usize);
        let known = match read.namespace {
            Some(_) => collection.list_of_a_namespace,
            None => collection.list_of_all.or(collection.size.map(|size| by_size(size.bytes))),
        };
        if known.is_none() && read.namespace.is_none() && request.route == RequestRoute::Cacheable {
            self.guesses.watch_starts += 1;
        }
        known.unwrap_or_else(|| by_size(USUAL_OBJECTS * USUAL_OBJECT_BYTES))
    }

    fn weigh_list(
        &mut self,
        request: &Request<'_>,
        read: &Read,
        list: &ListOptions,
    ) -> RequestWork {
        let shape = self.shape(request);
        let mut work = shape.weigh_page(request.took, list.start.is_some());
        let pages = shape.usual_pages();
        let was_absorbed = shape.was_absorbed;
        if !is_narrow(read) {
            let collection = self.collection(&request.info, read, request.arrived);
            // Under load even the quickest list has queued, so a known size sets a ceiling.
            let bytes = request.bytes.or(collection.size.map(|size| size.of_a_page(list)));
            if let Some(bytes) = bytes {
                let by_size = collection.costs.of_reading(bytes);
                work = work.min(2.0 * by_size.as_secs_f64());
            }
            if list.start.is_none() {
                match read.namespace {
                    Some(_) => collection.list_of_a_namespace = Some(work * pages),
                    None => collection.list_of_all = Some(work * pages),
                }
            }
            if bytes.is_none() {
                self.guesses.timed_list_seconds += work;
            }
        }
        let proof = match list.freshness {
            _ if request.route != RequestRoute::Cacheable => None,
            _ if list.start.is_some() => was_absorbed.then_some(0.0),
            Freshness::MostRecent => {
                self.prove(request, read, Some(Duration::from_secs_f64(work * pages)))
            }
            _ => Some(0.0),
        };
        self.shape(request).was_absorbed = proof.is_some();
        RequestWork { direct: work, proof }
    }

    /// Makes the choice that a replica would make. `None` if the read would be forwarded.
    fn prove(
        &mut self,
        request: &Request<'_>,
        read: &Read,
        forward: Option<Duration>,
    ) -> Option<f64> {
        let now = request.arrived;
        let replicas = self.replicas;
        let has_witness = self.has_witness;
        let Collection { costs, next_proof, .. } = self.collection(&request.info, read, now);
        let is_busy = costs.is_busy(now);
        if let Some(cost) = forward {
            let demand = costs.note_list(cost, now) / f64::from(replicas);
            let situation = Situation { cost, demand, is_busy, has_witness, is_in_a_hurry: false };
            if situation.is_better_forwarded() {
                return None;
            }
        }
        if is_busy {
            return Some(GET);
        }
        if now < *next_proof {
            return Some(0.0);
        }
        *next_proof = now + PROOF_INTERVAL / replicas;
        Some(PROOF.as_secs_f64())
    }

    /// The work of the reviews that this request would cause. A token is reviewed by one replica,
    /// because its node keeps to that one. An account's access is reviewed by each of them.
    fn weigh_reviews(&mut self, request: &Request<'_>, is_absorbed: bool) -> f64 {
        let Request { user, info, route, token, arrived, .. } = *request;
        let mut reviews = 0;
        let shows_a_token = route != RequestRoute::Direct && token.is_some();
        if shows_a_token && self.needs_review(token, TOKEN_TTL, arrived) {
            reviews += 1;
        }
        let access = (user, info.verb, info.api_group, info.resource);
        let needs_access =
            route == RequestRoute::Cacheable && (is_absorbed || request.get.is_none());
        if needs_access && self.needs_review(access, ACCESS_TTL, arrived) {
            reviews += self.replicas;
        }
        REVIEW * f64::from(reviews)
    }

    fn needs_review(&mut self, question: impl Hash, ttl: Duration, now: Instant) -> bool {
        let key = self.hasher.hash_one(question);
        let is_due = self.reviewed_until.get(&key).is_none_or(|until| *until <= now);
        if is_due {
            self.reviewed_until.put(key, now + ttl);
        }
        is_due
    }

    fn key_of(&self, group: &str, plural: &str) -> u64 {
        self.hasher.hash_one((group, plural))
    }

    fn collection(&mut self, info: &RequestInfo<'_>, read: &Read, now: Instant) -> &mut Collection {
        let key = self.key_of(info.api_group, info.resource);
        self.collections.get_or_insert_mut(key, || Collection {
            costs: Costs::new(read.resource.is_builtin(), now),
            size: None,
            list_of_a_namespace: None,
            list_of_all: None,
            next_proof: now,
            mirrored_since: None,
            requested_writes: 0,
            watched_writes: 0,
        })
    }

    fn shape(&mut self, Request { user, info, read, .. }: &Request<'_>) -> &mut ListShape {
        let key =
            (user, info.api_group, info.resource, info.namespace.is_empty(), read.map(is_narrow));
        self.shapes.get_or_insert_mut(self.hasher.hash_one(key), ListShape::default)
    }
}

/// Whether a read selects by a value, such as its own node's name, and not just by leaving a few objects out.
pub fn is_narrow(read: &Read) -> bool {
    read.options.fields.iter().any(|term| term.equal)
        || read.options.labels.iter().any(|term| matches!(term.operator, Operator::In(_)))
}

impl Size {
    pub fn of_an_object(collection: Option<Self>) -> f64 {
        let average = collection.and_then(|size| size.bytes.checked_div(size.objects));
        average.unwrap_or(USUAL_OBJECT_BYTES) as f64
    }

    fn of_a_page(self, list: &ListOptions) -> usize {
        // The apiserver ignores the limit of a list at any revision.
        let limit = list.limit.filter(|_| list.freshness != Freshness::Any);
        let share = limit.map_or(1.0, |limit| (limit as f64 / self.objects.max(1) as f64).min(1.0));
        (self.bytes as f64 * share) as usize
    }
}

impl Work {
    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.absorbed += other.absorbed;
        self.work_seconds += other.work_seconds;
        self.saved_work_seconds += other.saved_work_seconds;
    }

    /// The saved work, in percent of all the work.
    pub fn saving(&self) -> f64 {
        100.0 * self.saved_work_seconds / self.work_seconds.max(GET)
    }
}
