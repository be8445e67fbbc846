//! What a mirror keeps for watches that resume from a revision that it never saw.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync, time::Instant};
use tracing::debug;

use super::{
    Live, Mirrors,
    budget::FillCharge,
    source::{Failure, Source},
};
use crate::{
    api::Revision,
    cache::{Bridge, Rebuild},
    limit::{DecayingSum, Slots},
    upstream::Preference,
};

/// Callers choose the revisions.
const MAX_REVISIONS: usize = 1024;

/// A bridge costs a list from etcd. None is started once recent ones have taken this long.
const MAX_LISTING_TIME: Duration = Duration::from_secs(3);
const LISTING_HORIZON: Duration = Duration::from_secs(300);

/// What a failure counts as, however long it took. A few are retried, and a run of them ends in 410.
const FAILURE_TIME: Duration = Duration::from_millis(250);

pub struct Resumes {
    /// The replays that stay on the apiserver for as long as their callers ask.
    pub lasting: Slots,
    /// Revisions from which a short replay gets nowhere.
    stuck: Mutex<HashSet<Revision>>,
    /// Locked while a bridge is made, so that all who wait at one revision share it.
    bridges: Arc<sync::Mutex<Bridges>>,
}

struct Bridges {
    /// `None` where there can be none.
    from: HashMap<Revision, Option<Arc<HeldBridge>>>,
    listing_seconds: DecayingSum,
}

pub struct HeldBridge {
    pub bridge: Bridge,
    _charge: FillCharge,
}

#[derive(Clone, Copy, Debug)]
pub enum NoBridge {
    /// It is worth asking again.
    Unreachable,
    /// etcd no longer has that state, or reading it would cost too much.
    Impossible,
}

impl Resumes {
    pub(super) fn new(max_lasting: usize) -> Self {
        let listing_seconds = DecayingSum::new(LISTING_HORIZON, Instant::now());
        let bridges = Arc::new(sync::Mutex::new(Bridges { from: HashMap::new(), listing_seconds }));
        Self { lasting: Slots::new(max_lasting), stuck: Mutex::default(), bridges }
    }

    pub fn is_stuck(&self, revision: Revision) -> bool {
        self.stuck.lock().contains(&revision)
    }

    pub fn note_stuck(&self, revision: Revision) {
        let mut stuck = self.stuck.lock();
        if stuck.len() >= MAX_REVISIONS {
            stuck.clear();
        }
        stuck.insert(revision);
    }

    pub(super) fn sweep(&self) {
        self.stuck.lock().clear();
        if let Ok(mut bridges) = self.bridges.try_lock() {
            bridges.from.clear();
        }
    }
}

impl Mirrors {
    /// The difference between etcd's state at `revision` and a recent state of the mirror.
    pub async fn bridge_from(
        self: Arc<Self>,
        live: Arc<Live>,
        revision: Revision,
    ) -> Result<Arc<HeldBridge>, NoBridge> {
        let resumes = live.resumes.as_ref().filter(|_| self.settings.bridge_gaps);
        let mut bridges = resumes.ok_or(NoBridge::Impossible)?.bridges.clone().lock_owned().await;
        if let Some(known) = bridges.from.get(&revision) {
            return known.clone().ok_or(NoBridge::Impossible);
        }
        let started = Instant::now();
        if bridges.listing_seconds.sum(started) >= MAX_LISTING_TIME.as_secs_f64()
            || bridges.from.len() >= MAX_REVISIONS
        {
            return Err(NoBridge::Impossible);
        }
        // It is made and counted even if this caller hangs up.
        let make = async move {
            let made = self.make_bridge(&live, revision).await;
            let is_worth_retrying = matches!(made, Err(Failure::Transient(_) | Failure::Busy(_)));
            let took = if is_worth_retrying { FAILURE_TIME } else { started.elapsed() };
            bridges.listing_seconds.add(took.as_secs_f64(), Instant::now());
            let made = match made
                .inspect_err(|failure| debug!(%failure, revision, "cannot bridge a resume"))
            {
                Err(_) if is_worth_retrying => return Err(NoBridge::Unreachable),
                made => made.ok().map(Arc::new),
            };
            bridges.from.insert(revision, made.clone());
            made.ok_or(NoBridge::Impossible)
        };
        tokio::spawn(make).await.unwrap_or(Err(NoBridge::Impossible))
    }

    async fn make_bridge(&self, live: &Live, revision: Revision) -> Result<HeldBridge, Failure> {
        let link = self.upstream.link(Preference::Any).await?;
        let mut charge = self.budget.for_fill();
        let source = Source::new(&link, &live.schema);
        let rebuild = Rebuild::new(live.cache().snapshot());
        let then =
            source.list(&live.schema, Some(revision), rebuild, |bytes| charge.set(bytes)).await?;
        let now = live.cache().snapshot();
        let bridge = Bridge::between(&then, &now)?;
        self.metrics.resume_bridges.inc();
        Ok(HeldBridge { bridge, _charge: charge })
    }
}
