//! All the mirrors: starting them when they are asked for, and expiring them when they no longer are.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::Method;
use parking_lot::RwLock;
use prometheus_client::registry::Registry;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    budget::Purpose,
    context::MirrorContext,
    entry::{Mirror, MirrorStatus},
    failure::Failure,
    key::MirrorKey,
    live::{FreshRead, Live, Message, Proof},
    open_listings::OpenListing,
    pages::read_store,
    resumes::{HeldChanges, NoNetChanges},
    settings::MirrorSettings,
    source::Source,
    task,
};
use crate::{
    api::{Revision, selector::Selector},
    cache::{Listing, NetChanges, Segments},
    limit::{Client, Shed, Slot},
    retry::Backoff,
    upstream::{Health, OwnClient, Preference},
};

/// Callers choose the names, and each mirror has a task and a connection.
const MAX_MIRRORS: usize = 2048;

/// CRDs that `--warm` names can appear after we start.
const REDISCOVERY_INTERVAL: Duration = Duration::from_secs(60);

/// With no apiserver, the last proof may still cover a read. The mirror's task says so well within this time.
const TIME_FOR_A_RULING: Duration = Duration::from_millis(100);

pub struct Mirrors {
    pub segments: Arc<Segments>,
    context: Arc<MirrorContext>,
    table: RwLock<HashMap<MirrorKey, Arc<Mirror>>>,
    is_warm: AtomicBool,
}

impl Mirrors {
    pub fn new(
        settings: MirrorSettings,
        upstream: OwnClient,
        registry: &mut Registry,
    ) -> Arc<Self> {
        let context = MirrorContext::new(settings, upstream, registry);
        Arc::new(Self {
            segments: Arc::new(Segments::new(context.budget.segment_bytes())),
            context: Arc::new(context),
            table: RwLock::default(),
            is_warm: AtomicBool::new(false),
        })
    }

    pub fn settings(&self) -> &MirrorSettings {
        &self.context.settings
    }

    /// The mirror for `key`, started and awaited if need be. `None` if there can be none for now.
    pub async fn get(&self, key: &MirrorKey, client: &Client) -> Result<Option<Arc<Live>>, Shed> {
        let Some(mirror) = self.find_or_start(key, client) else { return Ok(None) };
        *mirror.used_at.lock() = Instant::now();
        if let Some(live) = mirror.live() {
            return Ok(Some(live));
        }
        mirror.ask_for_refill();
        tokio::select! {
            biased;
            () = mirror.until_not_filling() => Ok(mirror.live()),
            () = self.until_upstream_is(Health::Down) => Err(Shed::Unreachable),
            () = mirror.until_fill_is_late() => Ok(mirror.live()),
        }
    }

    /// The mirror for `key`, if it is filled. Asking neither starts one, nor keeps one from expiring.
    pub fn find(&self, key: &MirrorKey) -> Option<Arc<Live>> {
        self.table.read().get(key)?.live()
    }

    /// Makes lists by `selector` quick, if an index can.
    pub async fn index_for(&self, live: &Arc<Live>, selector: &Selector, client: &Client) {
        live.index_for(selector, client.id, &self.context.budget).await;
    }

    /// A listing that is cut off if its snapshot comes to keep too many old objects alive.
    pub fn open_listing(&self, listing: Listing) -> OpenListing {
        self.context.listings.open(listing)
    }

    /// A state of the mirror that includes every write from before the read arrived, if one can be had.
    pub async fn prove(&self, live: &Live, read: FreshRead<'_>) -> Result<Proof, Shed> {
        let until_hopeless = async {
            self.until_upstream_is(Health::Down).await;
            sleep(TIME_FOR_A_RULING).await;
        };
        tokio::select! {
            biased;
            proof = live.prove(read) => Ok(proof),
            () = until_hopeless => Err(Shed::Unreachable),
        }
    }

    /// The difference between etcd's state at `revision` and a recent state of the mirror.
    pub async fn net_changes_from(
        self: Arc<Self>,
        live: Arc<Live>,
        revision: Revision,
    ) -> Result<Arc<HeldChanges>, NoNetChanges> {
        let Some(resumes) = live.resumes.as_ref().filter(|_| self.settings().bridge_gaps) else {
            return Err(NoNetChanges::Impossible);
        };
        let make = read_net_changes(self.context.clone(), live.clone(), revision);
        resumes.net_changes_from(revision, make).await
    }

    /// Warms mirrors and expires unused ones, for ever.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.keep_warm(), self.expire_idle_mirrors());
    }

    /// Frees what has gone unused for some calls.
    pub fn sweep(&self) {
        self.segments.sweep();
        for live in self.all().iter().filter_map(|mirror| mirror.live()) {
            live.send(Message::Sweep);
        }
    }

    /// Whether every mirror named by `--warm` has had its first fill.
    pub fn is_warm(&self) -> bool {
        self.is_warm.load(Relaxed)
    }

    /// How many changes the apiserver has sent to all mirrors.
    pub fn events_received(&self) -> u64 {
        self.context.metrics.events.get()
    }

    pub fn reports(&self) -> Vec<MirrorStatus> {
        let mut mirrors = self.all();
        mirrors.sort_by(|a, b| a.key.cmp(&b.key));
        mirrors.iter().map(|mirror| mirror.status()).collect()
    }

    fn all(&self) -> Vec<Arc<Mirror>> {
        self.table.read().values().cloned().collect()
    }

    async fn until_upstream_is(&self, health: Health) {
        self.context.upstream.endpoints.until(health).await;
    }

    fn find_or_start(&self, key: &MirrorKey, client: &Client) -> Option<Arc<Mirror>> {
        let found = self.table.read().get(key).cloned();
        found.or_else(|| self.start(key, Some(client.unfilled_mirrors.take()?)))
    }

    /// If another caller has started it meanwhile, returns that one.
    fn start(&self, key: &MirrorKey, started_by: Option<Slot>) -> Option<Arc<Mirror>> {
        let mut table = self.table.write();
        if let Some(mirror) = table.get(key) {
            return Some(mirror.clone());
        }
        if table.len() >= MAX_MIRRORS {
            // Names that do not exist must not keep out those that do.
            let is_unwanted =
                |mirror: &Mirror| mirror.is_dropped() && !mirror.is_pinned.load(Relaxed);
            let (_, unwanted) = table.extract_if(|_, mirror| is_unwanted(mirror)).next()?;
            unwanted.expired.cancel();
        }
        let mirror = Arc::new(Mirror::new(key.clone()));
        table.insert(key.clone(), mirror.clone());
        tokio::spawn(task::run(self.context.clone(), mirror.clone(), started_by));
        Some(mirror)
    }

    async fn expire_idle_mirrors(&self) {
        loop {
            sleep(self.settings().upkeep_interval()).await;
            for mirror in self.all() {
                self.expire_if_idle(&mirror);
            }
        }
    }

    fn expire_if_idle(&self, mirror: &Mirror) {
        let is_down = self.context.upstream.endpoints.is_down();
        if is_down {
            // A fill cannot be late before it has an apiserver to ask.
            mirror.restart_fill_wait();
        }
        if mirror.live().is_some_and(|live| live.cache().usage().watchers > 0) {
            *mirror.used_at.lock() = Instant::now();
        }
        if mirror.is_pinned.load(Relaxed) {
            return mirror.ask_for_refill();
        }
        let is_idle = mirror.used_at.lock().elapsed() > self.settings().idle_timeout;
        let is_being_filled = mirror.is_filling() && !is_down;
        if is_idle && !is_being_filled {
            self.table.write().remove(&mirror.key);
            mirror.expired.cancel();
        }
    }

    async fn keep_warm(&self) {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(4));
        loop {
            self.until_upstream_is(Health::Up).await;
            let Some(keys) = self.keys_to_warm().await else {
                backoff.pause().await;
                continue;
            };
            backoff.reset();
            let pinned = Vec::from_iter(keys.iter().filter_map(|key| self.start(key, None)));
            for mirror in self.all() {
                mirror.is_pinned.store(keys.contains(&mirror.key), Relaxed);
            }
            for mirror in pinned {
                mirror.until_not_filling().await;
            }
            self.is_warm.store(true, Relaxed);
            sleep(REDISCOVERY_INTERVAL).await;
        }
    }

    /// `None` if upstream could not say.
    async fn keys_to_warm(&self) -> Option<Vec<MirrorKey>> {
        let upstream = &self.context.upstream;
        let fetch = |path: String| async move { upstream.ask(Method::GET, &path, None).await.ok() };
        let mut all = Vec::new();
        for warm in &self.settings().warm {
            let keys = warm.resolve(fetch).await?;
            if keys.is_empty() && !self.is_warm() {
                warn!(pattern = %warm.pattern, "upstream has no such resource to warm yet");
            }
            all.extend(keys);
        }
        all.retain(|key| self.settings().policy.allows(&key.resource));
        Some(all)
    }
}

async fn read_net_changes(
    context: Arc<MirrorContext>,
    live: Arc<Live>,
    revision: Revision,
) -> Result<HeldChanges, Failure> {
    let link = context.upstream.link(Preference::Any).await?;
    let source = Source::new(&link, &live.schema);
    let mut charge = context.budget.charge_for(Purpose::NetChanges);
    let base = live.cache().snapshot();
    let then = read_store(source, &live.schema, Some(revision), base, |bytes| charge.set(bytes));
    let then = then.await?;
    let now = live.cache().snapshot();
    let measured = spawn_blocking(move || NetChanges::between(&then, &now)).await;
    let net = measured.map_err(|error| Failure::Transient(error.to_string()))??;
    context.metrics.resume_bridges.inc();
    Ok(HeldChanges { net, _charge: charge })
}
