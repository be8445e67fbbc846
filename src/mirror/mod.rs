//! Mirrors: one upstream list and watch for each resource and encoding that agents read.

mod budget;
mod discovery;
mod fill;
mod fill_wait;
mod follower;
pub mod freshness;
mod live;
mod memory;
mod open_listings;
mod pages;
mod policy;
mod resumes;
mod session;
mod source;
mod subscription;
#[cfg(test)]
mod tests;
mod verification;
mod warm;

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde::Serialize;
use tokio::{
    sync::{self, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use self::{
    budget::Budget, fill_wait::FillWait, open_listings::OpenListings, verification::Verifications,
};
pub use self::{
    freshness::{ConsistentList, ConsistentRead, MaxAge, Proof},
    live::Live,
    open_listings::{OpenListing, TooSlow},
    policy::Policy,
    resumes::{HeldBridge, NoBridge, Resumes},
    subscription::Subscription,
    warm::Warm,
};
use crate::{
    api::{accept::Encoding, resource::Resource, selector::Selector},
    cache::{Ending, Listing, Segments, Usage},
    limit::{Client, Shed, Slot},
    upstream::{Health, OwnClient},
};

/// Callers choose the names, and each mirror has a task and a connection.
const MAX_MIRRORS: usize = 2048;

/// Two slow re-reads: the one under way, and the caller's own.
const MAX_PROOF_WAIT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct Settings {
    pub policy: Policy,
    pub warm: Vec<Warm>,
    pub max_staleness: Duration,
    pub probe_interval: Duration,
    /// Zero is never.
    pub verify_interval: Duration,
    pub idle_timeout: Duration,
    pub max_cache_bytes: usize,
    pub max_history_bytes: usize,
    pub bridge_gaps: bool,
    /// Caps on two of the ways to answer a consistent read. Without them, cost alone decides.
    pub max_reread_time: Option<Duration>,
    pub lone_list_qps: Option<u32>,
    pub max_forwarded_resumes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MirrorKey {
    pub resource: Resource,
    pub encoding: Encoding,
}

impl fmt::Display for MirrorKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}:{}", self.resource, self.resource.version, self.encoding.name())
    }
}

struct Mirror {
    key: MirrorKey,
    phase: watch::Sender<Phase>,
    fill_wait: FillWait,
    verifications: Arc<Verifications>,
    used_at: Mutex<Instant>,
    /// Named by `--warm`: it never expires, and refills without being asked.
    pinned: AtomicBool,
    expired: CancellationToken,
    /// Until its first fill, it counts against the client that asked for it.
    started_by: Mutex<Option<Slot>>,
}

#[derive(Clone)]
enum Phase {
    /// Callers wait, for as long as [`FillWait`] says.
    Filling,
    Live(Arc<Live>),
    /// Callers are forwarded. The first one after `retry_at` starts a new fill.
    Dropped {
        why: Arc<str>,
        retry_at: Instant,
    },
}

pub struct Mirrors {
    pub settings: Settings,
    pub segments: Arc<Segments>,
    upstream: OwnClient,
    table: RwLock<HashMap<MirrorKey, Arc<Mirror>>>,
    budget: Budget,
    listings: Arc<OpenListings>,
    verification_turn: sync::Mutex<()>,
    warmed: AtomicBool,
    metrics: Metrics,
}

#[derive(Default)]
struct Metrics {
    fills: Family<[(&'static str, &'static str); 1], Counter>,
    proofs: Family<[(&'static str, &'static str); 1], Counter>,
    events: Counter,
    verifications: verification::Findings,
    resume_bridges: Counter,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub resource: String,
    pub version: String,
    pub encoding: &'static str,
    pub state: &'static str,
    /// Why its requests are forwarded.
    pub problem: Option<String>,
    pub revision: u64,
    pub staleness_seconds: Option<f64>,
    #[serde(flatten)]
    pub usage: Usage,
    #[serde(flatten)]
    pub verified: verification::Report,
}

impl Mirrors {
    pub fn new(settings: Settings, upstream: OwnClient, registry: &mut Registry) -> Arc<Self> {
        let metrics = Metrics { verifications: verification::findings(), ..Metrics::default() };
        registry.register(
            "mirror_verifications",
            "Comparisons of a mirror with an apiserver, by what they found",
            metrics.verifications.clone(),
        );
        registry.register(
            "resume_bridges",
            "Lists at an earlier revision, made for watches that resume from there",
            metrics.resume_bridges.clone(),
        );
        registry.register(
            "mirror_fills",
            "Complete reads of a resource, by what came of them",
            metrics.fills.clone(),
        );
        registry.register("proofs", "Proofs of freshness, by method", metrics.proofs.clone());
        registry.register(
            "mirror_events",
            "Changes received from the apiserver",
            metrics.events.clone(),
        );
        let budget = Budget::new(settings.max_cache_bytes, settings.max_history_bytes);
        Arc::new(Self {
            segments: Arc::new(Segments::new(budget.segment_bytes())),
            listings: Arc::new(OpenListings::new(budget.pinned_bytes())),
            settings,
            upstream,
            table: RwLock::default(),
            budget,
            verification_turn: sync::Mutex::default(),
            warmed: AtomicBool::new(false),
            metrics,
        })
    }

    /// The mirror for `key`, started and awaited if need be. `None` if there can be none for now.
    pub async fn get(
        self: &Arc<Self>,
        key: &MirrorKey,
        client: &Client,
    ) -> Result<Option<Arc<Live>>, Shed> {
        let start = || self.start(key, Some(client.unfilled_mirrors.take()?));
        let Some(mirror) = self.find(key).or_else(start) else { return Ok(None) };
        *mirror.used_at.lock() = Instant::now();
        if let Phase::Live(live) = &*mirror.phase.borrow() {
            return Ok(Some(live.clone()));
        }
        mirror.refill_if_due();
        tokio::select! {
            biased;
            live = mirror.filled() => Ok(live),
            () = self.upstream.endpoints.until(Health::Down) => Err(Shed::Unreachable),
            () = mirror.fill_wait.until_over() => Ok(None),
        }
    }

    /// Makes lists by `selector` quick, if an index can.
    pub async fn index_for(&self, live: &Arc<Live>, selector: &Selector, client: &Client) {
        live.index_for(selector, client.id, &self.budget).await;
    }

    /// A listing that is cut off if its snapshot comes to keep too many old objects alive.
    pub fn open_listing(&self, listing: Listing) -> OpenListing {
        self.listings.open(listing)
    }

    /// [`Live::prove`], for as long as that is worth waiting for.
    pub async fn prove(&self, live: &Live, read: ConsistentRead<'_>) -> Result<Proof, Shed> {
        tokio::select! {
            biased;
            proof = live.prove(read) => Ok(proof),
            () = self.upstream.endpoints.until(Health::Down) => Err(Shed::Unreachable),
            () = sleep(MAX_PROOF_WAIT) => Ok(Proof::Failed),
        }
    }

    /// Warms, ends the watches of stale mirrors, and expires unused ones, for ever.
    pub async fn run(self: Arc<Self>) {
        let Settings { max_staleness, idle_timeout, .. } = self.settings;
        let period = (max_staleness.min(idle_timeout) / 8)
            .clamp(Duration::from_millis(20), Duration::from_secs(1));
        let maintain = async {
            loop {
                sleep(period).await;
                self.maintain();
            }
        };
        tokio::join!(self.keep_warm(), maintain);
    }

    /// Whether every mirror named by `--warm` has had its first fill.
    pub fn is_warm(&self) -> bool {
        self.warmed.load(Relaxed)
    }

    pub fn reports(&self) -> Vec<Report> {
        let mut mirrors = self.all();
        mirrors.sort_by(|a, b| a.key.cmp(&b.key));
        mirrors.iter().map(|mirror| mirror.report()).collect()
    }

    fn count_proof(&self, method: &'static str) {
        self.metrics.proofs.get_or_create(&[("method", method)]).inc();
    }

    fn all(&self) -> Vec<Arc<Mirror>> {
        self.table.read().values().cloned().collect()
    }

    fn find(&self, key: &MirrorKey) -> Option<Arc<Mirror>> {
        self.table.read().get(key).cloned()
    }

    /// Unless it has been started meanwhile.
    fn start(self: &Arc<Self>, key: &MirrorKey, started_by: Option<Slot>) -> Option<Arc<Mirror>> {
        let mut table = self.table.write();
        if table.len() >= MAX_MIRRORS && !table.contains_key(key) {
            // Names that do not exist must not keep out those that do.
            let unwanted = |m: &Mirror| {
                matches!(*m.phase.borrow(), Phase::Dropped { .. }) && !m.pinned.load(Relaxed)
            };
            let (_, dropped) = table.extract_if(|_, mirror| unwanted(mirror)).next()?;
            dropped.expired.cancel();
        }
        let mirror = table.entry(key.clone()).or_insert_with(|| {
            let mirror = Arc::new(Mirror {
                key: key.clone(),
                phase: watch::Sender::new(Phase::Filling),
                fill_wait: FillWait::started(),
                verifications: Arc::new(Verifications::new(
                    self.settings.verify_interval,
                    self.metrics.verifications.clone(),
                )),
                used_at: Mutex::new(Instant::now()),
                pinned: AtomicBool::new(false),
                expired: CancellationToken::new(),
                started_by: Mutex::new(started_by),
            });
            // A task of its own, so that the fill survives the caller who asked for it.
            tokio::spawn(follower::run(self.clone(), mirror.clone()));
            mirror
        });
        Some(mirror.clone())
    }

    fn maintain(&self) {
        self.share_history();
        for mirror in self.all() {
            if let Some(live) = mirror.live() {
                let watchers = live.update(|cache| {
                    if live.is_stale() {
                        cache.end_watches();
                    }
                    cache.usage().watchers
                });
                if watchers > 0 {
                    *mirror.used_at.lock() = Instant::now();
                }
            }
            let is_down = self.upstream.endpoints.is_down();
            if is_down {
                // A fill cannot be late before it has an apiserver to ask.
                mirror.fill_wait.start();
            }
            let filling = matches!(*mirror.phase.borrow(), Phase::Filling) && !is_down;
            if mirror.pinned.load(Relaxed) {
                mirror.refill_if_due();
            } else if !filling && mirror.used_at.lock().elapsed() > self.settings.idle_timeout {
                self.table.write().remove(&mirror.key);
                mirror.expired.cancel();
            }
        }
    }
}

impl Mirror {
    fn live(&self) -> Option<Arc<Live>> {
        match &*self.phase.borrow() {
            Phase::Live(live) => Some(live.clone()),
            _ => None,
        }
    }

    async fn filled(&self) -> Option<Arc<Live>> {
        drop(self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Filling)).await);
        self.live()
    }

    /// Moves to another phase, and ends the watches of the one that it leaves.
    fn enter(&self, phase: Phase, ending: Ending) {
        if let Phase::Live(old) = self.phase.send_replace(phase) {
            old.close(ending);
        }
    }

    fn refill_if_due(&self) {
        self.phase.send_if_modified(|phase| {
            let due =
                matches!(phase, Phase::Dropped { retry_at, .. } if *retry_at <= Instant::now());
            if due {
                self.fill_wait.start_retry();
                *phase = Phase::Filling;
            }
            due
        });
    }

    fn report(&self) -> Report {
        let phase = self.phase.borrow().clone();
        let (state, problem, live) = match phase {
            Phase::Filling => ("filling", None, None),
            Phase::Live(live) => (if live.is_stale() { "stale" } else { "live" }, None, Some(live)),
            Phase::Dropped { why, .. } => ("dropped", Some(why.to_string()), None),
        };
        Report {
            resource: self.key.resource.to_string(),
            version: self.key.resource.version.clone(),
            encoding: self.key.encoding.name(),
            state,
            problem,
            revision: live.as_ref().map_or(0, |live| live.revision()),
            staleness_seconds: live.as_ref().map(|live| live.staleness().as_secs_f64()),
            verified: self.verifications.report(),
            usage: live.map(|live| live.cache().usage()).unwrap_or_default(),
        }
    }
}
