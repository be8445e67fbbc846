//! What the proxy would save, from the apiserver's audit log.
//!
//! Each event is classified as the proxy would classify its request, and weighed by the model that
//! `--observe` uses. The log does not show what a watch was sent, so that is taken from the writes.

mod advice;
mod coverage;
mod doubts;
mod event;
mod export;
mod log;
mod report;
#[cfg(test)]
pub mod tests;
mod watches;

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroUsize,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use http::{HeaderMap, Method, Uri};
use k8s_openapi::jiff::Timestamp;
use lru::LruCache;

use self::{
    coverage::{Coverage, between},
    event::{AuditEvent, AuditStage},
    report::LogSummary,
    watches::Watches,
};
pub use self::{
    log::AuditLogs,
    report::{EstimateReport, Recommendation},
};
use crate::{
    api::{
        get::Get,
        identity::CREDENTIAL_ID,
        request::{Read, RequestInfo, classify, decoded_path},
        resource::Resource,
    },
    mirror::Policy,
    rules::Glob,
    traffic::{Model, Request, RequestRoute, Size},
};

/// Logs that overlap hold some events twice. Read together, the two copies come close to each other.
const DUPLICATE_WINDOW: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const MAX_RESOURCES: usize = 1000;
const MAX_NODES: usize = 100_000;

/// A longer time comes from a clock that was set, since the apiserver ends a request well before.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);

/// kube-proxy's user, where it has a certificate in place of a service account.
const KUBE_PROXY: &str = "system:kube-proxy";

pub struct EstimateSettings {
    pub policy: Policy,
    pub replicas: u32,
    /// Who would use the proxy. If empty, every service account but the controller manager's.
    pub users: Vec<Glob>,
}

struct Estimate<S> {
    settings: EstimateSettings,
    /// Asks the cluster for the size of a resource, if there is a cluster to ask.
    size_of: S,
    model: Model,
    watches: Watches,
    /// The size of each resource that was read, by a hash of its group and plural.
    sizes: HashMap<u64, Option<Size>>,
    /// The keys of `sizes` whose resources would be cached.
    mirrors: HashSet<u64>,
    coverage: Coverage,
    gets: u64,
    /// The time that those GETs took.
    time_of_gets: Duration,
    lists: u64,
    /// Those that ended at the moment at which they began.
    untimed_lists: u64,
    seen: LruCache<u64, ()>,
    nodes: HashSet<u64>,
    addresses: HashSet<u64>,
    hasher: RandomState,
}

pub fn run(
    mut logs: AuditLogs,
    settings: EstimateSettings,
    size_of: impl FnMut(&Resource) -> Option<Size>,
) -> Result<EstimateReport> {
    let Some((first, log)) = logs.next_event()? else {
        bail!("the log is empty; does the apiserver have an audit policy?")
    };
    let mut estimate = Estimate::new(settings, size_of, first.logged_at());
    estimate.note(&first, log);
    while let Some((event, log)) = logs.next_event()? {
        estimate.note(&event, log);
    }
    estimate.watches.close_all(&mut estimate.model);
    ensure!(
        estimate.model.rows().next().is_some(),
        "the log has only the stage RequestReceived; take ResponseComplete out of the policy's `omitStages`"
    );
    Ok(EstimateReport::of(&estimate.summary(logs.damaged_share()), logs.warnings()))
}

impl EstimateSettings {
    fn would_use_the_proxy(&self, user: &str, user_agent: &str) -> bool {
        if !self.users.is_empty() {
            return self.users.iter().any(|pattern| pattern.matches(user));
        }
        (user.starts_with("system:serviceaccount:") || user == KUBE_PROXY)
            && !user_agent.starts_with("kube-controller-manager")
    }
}

impl<S: FnMut(&Resource) -> Option<Size>> Estimate<S> {
    fn new(settings: EstimateSettings, size_of: S, log_start: Timestamp) -> Self {
        Self {
            model: Model::new(settings.replicas),
            settings,
            size_of,
            watches: Watches::default(),
            sizes: HashMap::new(),
            mirrors: HashSet::new(),
            coverage: Coverage::new(log_start),
            gets: 0,
            lists: 0,
            untimed_lists: 0,
            time_of_gets: Duration::ZERO,
            seen: LruCache::sparse(DUPLICATE_WINDOW),
            nodes: HashSet::new(),
            addresses: HashSet::new(),
            hasher: RandomState::new(),
        }
    }

    fn note(&mut self, event: &AuditEvent, log: usize) {
        if self.coverage.advance(event.logged_at()) {
            // The gap may hold their ends.
            self.watches.close_all(&mut self.model);
        }
        // A caller can choose its audit id, so that alone does not tell requests apart.
        let id = self.hash((&event.audit_id, event.received_at()));
        if !self.counts_at_this_stage(event) {
            return;
        }
        let is_duplicate = self.seen.put(self.hash((id, event.stage)), ()).is_some();
        if is_duplicate {
            return;
        }
        self.coverage.note_event_of(log);
        let ends_a_watch = event.is_watch() && event.stage != AuditStage::ResponseStarted;
        if ends_a_watch && self.watches.close(id, &mut self.model) {
            // Its request was weighed when it started.
            return;
        }
        self.weigh(id, event);
    }

    /// A request counts when it ends. A watch also counts when it starts, if there is room to follow it.
    fn counts_at_this_stage(&self, event: &AuditEvent) -> bool {
        match event.stage {
            AuditStage::RequestReceived => false,
            AuditStage::ResponseStarted => event.is_watch() && !self.watches.is_full(),
            AuditStage::ResponseComplete | AuditStage::Panic => true,
        }
    }

    fn weigh(&mut self, id: u64, event: &AuditEvent) {
        let method = method_of(&event.verb);
        let uri = event.request_uri.parse::<Uri>().unwrap_or_default();
        let path = decoded_path(&uri);
        let classified = classify(&method, &uri, &HeaderMap::new());
        let info = RequestInfo::of(&method, &uri, &path);
        let succeeded = event.succeeded();
        let read = classified.read.ok().filter(|_| succeeded);
        let get = classified.get.filter(|_| succeeded || event.response_status.code == Some(404));
        let route = self.route_of(event, read.as_deref(), get.as_deref());
        self.note_caller(event, route);
        let size = match read.as_deref() {
            Some(read) if self.needs_size(event, read, route) => self.size_of(&info, read, route),
            _ => None,
        };
        let took = between(event.received_at(), event.logged_at());
        if info.verb == "get" && classified.for_object {
            self.gets += 1;
            self.time_of_gets = self.time_of_gets.saturating_add(took);
        }
        if info.verb == "list" {
            self.lists += 1;
            self.untimed_lists += u64::from(took.is_zero());
        }
        let row = self.model.note_request(&Request {
            user: &event.user.username,
            user_agent: event.user_agent.as_bytes(),
            info,
            read: read.as_deref(),
            get: get.as_deref(),
            route,
            token: self.token_of(event),
            succeeded,
            arrived: self.coverage.instant(event.received_at()),
            took: if event.is_watch() || took > LONGEST_REQUEST { Duration::ZERO } else { took },
            bytes: None,
        });
        if info.is_write() && succeeded {
            self.watches.note_write(&info, &event.object_ref.name);
        }
        if !event.is_watch() {
            return;
        }
        let watch = read.map(|read| self.watches.start(row, &info, &read, size));
        if event.stage == AuditStage::ResponseStarted {
            self.watches.keep_open(id, watch);
        } else if let Some(watch) = watch {
            // The log does not have its start, so it gets its share of the writes so far.
            let log_so_far = self.coverage.covered().max(Duration::from_micros(1));
            let share = took.min(self.coverage.this_stretch()).div_duration_f64(log_so_far);
            self.watches.close_unseen(watch, share, &mut self.model);
        }
    }

    fn route_of(&self, event: &AuditEvent, read: Option<&Read>, get: Option<&Get>) -> RequestRoute {
        if !self.settings.would_use_the_proxy(&event.user.username, &event.user_agent) {
            return RequestRoute::Direct;
        }
        let policy = &self.settings.policy;
        let is_cached = read.is_some_and(|read| policy.allows(&read.resource))
            || get.is_some_and(|get| policy.allows_shared_gets(&get.resource));
        if is_cached && event.impersonated_user.is_none() {
            RequestRoute::Cacheable
        } else {
            RequestRoute::Forwarded
        }
    }

    fn needs_size(&self, event: &AuditEvent, read: &Read, route: RequestRoute) -> bool {
        if route == RequestRoute::Cacheable {
            return true;
        }
        // Anyone's list may have queued, and then only its size tells what it cost.
        !event.is_watch() && self.settings.policy.allows(&read.resource)
    }

    /// The size of the resource that is read. The cluster is asked once for each resource.
    fn size_of(
        &mut self,
        info: &RequestInfo<'_>,
        read: &Read,
        route: RequestRoute,
    ) -> Option<Size> {
        let key = self.hash((info.api_group, info.resource));
        if !self.sizes.contains_key(&key) && self.sizes.len() < MAX_RESOURCES {
            let size = (self.size_of)(&read.resource);
            if let Some(size) = size {
                self.model.note_size(info, read, size, self.coverage.now());
            }
            self.sizes.insert(key, size);
        }
        let size = *self.sizes.get(&key)?;
        if route == RequestRoute::Cacheable {
            self.mirrors.insert(key);
        }
        size
    }

    /// Learns the apiserver's version from its own requests, and counts the nodes.
    fn note_caller(&mut self, event: &AuditEvent, route: RequestRoute) {
        let user = &event.user;
        if user.username == "system:apiserver"
            && let Some(version) = event.user_agent.strip_prefix("kube-apiserver/")
        {
            self.model.note_version(version);
        }
        if self.nodes.len() < MAX_NODES
            && let Some(node) = user.node().or_else(|| user.username.strip_prefix("system:node:"))
        {
            self.nodes.insert(self.hash(node));
        }
        if route == RequestRoute::Cacheable
            && self.addresses.len() < MAX_NODES
            && let Some(address) = event.source_ips.first()
        {
            self.addresses.insert(self.hash(address));
        }
    }

    /// What tells the caller's token from others, if it has one.
    fn token_of(&self, event: &AuditEvent) -> Option<u64> {
        let user = &event.user;
        if !user.username.starts_with("system:serviceaccount:") {
            return None;
        }
        // Older apiservers do not log a credential's id, so the caller's address stands in for it.
        let id = user.extra.get(CREDENTIAL_ID).unwrap_or(&event.source_ips);
        Some(self.hash((&user.username, id)))
    }

    fn summary(&self, damaged_share: f64) -> LogSummary<'_> {
        let mirror_sizes = self.mirrors.iter().filter_map(|key| self.sizes.get(key));
        LogSummary {
            settings: &self.settings,
            model: &self.model,
            total: self.model.total(self.coverage.now()),
            coverage: &self.coverage,
            damaged_share,
            untimed_share: self.untimed_lists as f64 / self.lists.max(1) as f64,
            mean_get_seconds: self.time_of_gets.as_secs_f64() / self.gets.max(1) as f64,
            nodes: if self.nodes.is_empty() { self.addresses.len() } else { self.nodes.len() },
            mirror_sizes: mirror_sizes.copied().collect(),
        }
    }

    fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }
}

fn method_of(verb: &str) -> Method {
    match verb {
        "create" | "post" => Method::POST,
        "update" | "put" => Method::PUT,
        "patch" => Method::PATCH,
        "delete" | "deletecollection" => Method::DELETE,
        _ => Method::GET,
    }
}
