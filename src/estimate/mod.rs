//! What the proxy would save, from the apiserver's audit log.
//!
//! Each event is classified as the proxy would classify its request, and weighed by the model that
//! `--observe` uses. The log does not show what a watch was sent, so that is taken from the writes.

mod advice;
mod log;
#[cfg(test)]
mod tests;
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
use tokio::time::Instant;

pub use self::{
    advice::{Report, Verdict},
    log::Logs,
};
use self::{
    log::{Event, Stage},
    watches::Watches,
};
use crate::{
    api::{
        identity::CREDENTIAL_ID,
        request::{Read, RequestInfo, classify, decoded_path},
        resource::Resource,
    },
    mirror::Policy,
    rules::Glob,
    traffic::{Model, Request, Route, Size},
};

/// Logs that overlap hold some events twice. Read together, the two copies come close to each other.
const DUPLICATE_WINDOW: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const MAX_RESOURCES: usize = 1000;
const MAX_NODES: usize = 100_000;

pub struct Settings {
    pub policy: Policy,
    pub replicas: u32,
    /// Who would use the proxy. If empty, every service account but the controller manager's.
    pub users: Vec<Glob>,
}

struct Estimate<S> {
    settings: Settings,
    /// Asks the cluster, if there is one.
    size_of: S,
    model: Model,
    watches: Watches,
    /// By a hash of the group and the plural.
    sizes: HashMap<u64, Option<Size>>,
    /// Those of them that would be cached.
    mirrors: HashSet<u64>,
    /// The log's first moment, and the instant that stands for it.
    start: (Timestamp, Instant),
    now: Instant,
    seen: LruCache<u64, ()>,
    nodes: HashSet<u64>,
    addresses: HashSet<u64>,
    hasher: RandomState,
}

pub fn run(
    mut logs: Logs,
    settings: Settings,
    size_of: impl FnMut(&Resource) -> Option<Size>,
) -> Result<Report> {
    let Some(first) = logs.next_event()? else {
        bail!("the log is empty; does the apiserver have an audit policy?")
    };
    let mut estimate = Estimate::new(settings, size_of, first.stage_timestamp.0);
    estimate.note(&first);
    while let Some(event) = logs.next_event()? {
        estimate.note(&event);
    }
    estimate.watches.close_all(&mut estimate.model);
    ensure!(
        estimate.model.rows().next().is_some(),
        "the log has only the stage RequestReceived; take ResponseComplete out of the policy's `omitStages`"
    );
    Ok(estimate.report(logs.warnings()))
}

impl Settings {
    fn would_use_the_proxy(&self, user: &str, user_agent: &str) -> bool {
        if !self.users.is_empty() {
            return self.users.iter().any(|pattern| pattern.matches(user));
        }
        (user.starts_with("system:serviceaccount:") || user == "system:kube-proxy")
            && !user_agent.starts_with("kube-controller-manager")
    }
}

impl<S: FnMut(&Resource) -> Option<Size>> Estimate<S> {
    fn new(settings: Settings, size_of: S, start: Timestamp) -> Self {
        let now = Instant::now();
        Self {
            model: Model::new(settings.replicas),
            settings,
            size_of,
            watches: Watches::default(),
            sizes: HashMap::new(),
            mirrors: HashSet::new(),
            start: (start, now),
            now,
            seen: LruCache::sparse(DUPLICATE_WINDOW),
            nodes: HashSet::new(),
            addresses: HashSet::new(),
            hasher: RandomState::new(),
        }
    }

    fn note(&mut self, event: &Event) {
        let received = event.request_received_timestamp.0;
        let is_watch = event.verb == "watch";
        // A caller can choose its audit id, so that alone does not tell requests apart.
        let id = self.hash((&event.audit_id, received));
        let is_start = event.stage == Stage::ResponseStarted;
        let counts = if is_start {
            is_watch && !self.watches.is_full()
        } else {
            event.stage != Stage::RequestReceived
        };
        if !counts || self.seen.put(self.hash((id, event.stage)), ()).is_some() {
            return;
        }
        self.now = self.now.max(self.instant(event.stage_timestamp.0));
        if is_watch && !is_start && self.watches.close(id, &mut self.model) {
            return;
        }
        let method = method_of(&event.verb);
        let uri = event.request_uri.parse::<Uri>().unwrap_or_default();
        let path = decoded_path(&uri);
        let classified = classify(&method, &uri, &HeaderMap::new());
        let succeeded =
            event.response_status.code.is_none_or(|code| code < 400) && event.stage != Stage::Panic;
        let info = RequestInfo::of(&method, &uri, &path);
        let read = classified.read.ok().filter(|_| succeeded);
        let route = self.route_of(event, read.as_deref());
        self.note_caller(event, route);
        // Anyone's list may have queued, and then only its size tells what it cost.
        let size = read
            .as_deref()
            .filter(|read| {
                route == Route::Cacheable
                    || !is_watch && self.settings.policy.allows(&read.resource)
            })
            .and_then(|read| self.size_of(&info, read, route));
        let took = between(received, event.stage_timestamp.0);
        let row = self.model.note_request(&Request {
            user: &event.user.username,
            user_agent: event.user_agent.as_bytes(),
            info,
            read: read.as_deref(),
            route,
            token: self.token_of(event),
            succeeded,
            arrived: self.instant(received),
            took: if is_watch { Duration::ZERO } else { took },
            bytes: None,
        });
        if info.is_write() && succeeded {
            self.watches.note_write(&info, &event.object_ref.name);
        }
        let watch = read
            .filter(|_| is_watch)
            .map(|read| self.watches.start(row, &info, &read, size, &mut self.model));
        if is_start {
            self.watches.keep_open(id, watch);
        } else if let Some(watch) = watch {
            // The log does not have its start, so it gets its share of the writes so far.
            let share =
                took.div_duration_f64((self.now - self.start.1).max(Duration::from_micros(1)));
            self.watches.close_unseen(watch, share.min(1.0), &mut self.model);
        }
    }

    fn route_of(&self, event: &Event, read: Option<&Read>) -> Route {
        match read {
            _ if !self.settings.would_use_the_proxy(&event.user.username, &event.user_agent) => {
                Route::Direct
            }
            Some(read)
                if event.impersonated_user.is_none()
                    && self.settings.policy.allows(&read.resource) =>
            {
                Route::Cacheable
            }
            _ => Route::Forwarded,
        }
    }

    /// The cluster is asked once for each resource.
    fn size_of(&mut self, info: &RequestInfo<'_>, read: &Read, route: Route) -> Option<Size> {
        let key = self.hash((info.api_group, info.resource));
        if !self.sizes.contains_key(&key) && self.sizes.len() < MAX_RESOURCES {
            let size = (self.size_of)(&read.resource)
                .inspect(|size| self.model.note_size(info, read, *size, self.now));
            self.sizes.insert(key, size);
        }
        let size = *self.sizes.get(&key)?;
        if route == Route::Cacheable {
            self.mirrors.insert(key);
        }
        size
    }

    fn note_caller(&mut self, event: &Event, route: Route) {
        let user = &event.user;
        if let Some(version) = event
            .user_agent
            .strip_prefix("kube-apiserver/")
            .filter(|_| user.username == "system:apiserver")
        {
            self.model.note_version(version);
        }
        let node = user
            .node()
            .or_else(|| user.username.strip_prefix("system:node:"))
            .map(|node| self.hash(node));
        let address = event
            .source_ips
            .first()
            .filter(|_| route == Route::Cacheable)
            .map(|address| self.hash(address));
        for (set, new) in [(&mut self.nodes, node), (&mut self.addresses, address)] {
            set.extend(new.filter(|_| set.len() < MAX_NODES));
        }
    }

    /// Older apiservers do not log a credential's id.
    fn token_of(&self, Event { user, source_ips, .. }: &Event) -> Option<u64> {
        let id = user.extra.get(CREDENTIAL_ID).unwrap_or(source_ips);
        user.username.starts_with("system:serviceaccount:").then(|| self.hash((&user.username, id)))
    }

    fn instant(&self, at: Timestamp) -> Instant {
        self.start.1 + between(self.start.0, at)
    }

    fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }
}

/// Zero if `end` is the earlier one.
fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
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
