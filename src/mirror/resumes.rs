//! What a mirror keeps for watches that resume from a revision that it never saw.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync, time::Instant};
use tracing::debug;

use super::{budget::Charge, failure::Failure};
use crate::{
    api::Revision,
    cache::Bridge,
    limit::{DecayingSum, Slots},
};

/// Callers choose the revisions, so there must be a limit.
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
    pub(super) _charge: Charge,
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

    /// The bridge from `revision`, which `make` makes unless somebody else has asked for it first.
    pub(super) async fn bridge_from(
        &self,
        revision: Revision,
        make: impl Future<Output = Result<HeldBridge, Failure>> + Send + 'static,
    ) -> Result<Arc<HeldBridge>, NoBridge> {
        let mut bridges = self.bridges.clone().lock_owned().await;
        if let Some(known) = bridges.from.get(&revision) {
            return known.clone().ok_or(NoBridge::Impossible);
        }
        let started = Instant::now();
        let is_spent = bridges.listing_seconds.sum(started) >= MAX_LISTING_TIME.as_secs_f64();
        if is_spent || bridges.from.len() >= MAX_REVISIONS {
            return Err(NoBridge::Impossible);
        }
        // It runs as a task, so that it is made and counted even if this caller hangs up.
        let task = tokio::spawn(async move {
            let made = make.await;
            if let Err(failure) = &made {
                debug!(%failure, revision, "cannot bridge a resume");
            }
            if matches!(made, Err(Failure::Transient(_) | Failure::Busy(_))) {
                bridges.listing_seconds.add(FAILURE_TIME.as_secs_f64(), Instant::now());
                return Err(NoBridge::Unreachable);
            }
            bridges.listing_seconds.add(started.elapsed().as_secs_f64(), Instant::now());
            let made = made.ok().map(Arc::new);
            bridges.from.insert(revision, made.clone());
            made.ok_or(NoBridge::Impossible)
        });
        task.await.unwrap_or(Err(NoBridge::Impossible))
    }
}
