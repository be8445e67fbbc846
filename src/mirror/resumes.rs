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
    cache::NetChanges,
    limit::{DecayingSum, Slots},
};

/// Callers choose the revisions, so there must be a limit.
const MAX_REVISIONS: usize = 1024;

/// Net changes cost a list from etcd. No such list is started once recent ones have taken this long.
const MAX_LISTING_TIME: Duration = Duration::from_secs(3);
const LISTING_HORIZON: Duration = Duration::from_secs(300);

/// What a failure counts as, however long it took. A few are retried, and a run of them ends in 410.
const FAILURE_TIME: Duration = Duration::from_millis(250);

pub struct Resumes {
    /// The replays that stay on the apiserver for as long as their callers ask.
    pub lasting: Slots,
    /// Revisions from which a short replay gets nowhere.
    stuck: Mutex<HashSet<Revision>>,
    /// Locked while net changes are read, so that all who wait at one revision share them.
    net_changes: Arc<sync::Mutex<KnownChanges>>,
}

struct KnownChanges {
    /// `None` where there can be none.
    from: HashMap<Revision, Option<Arc<HeldChanges>>>,
    listing_seconds: DecayingSum,
}

pub struct HeldChanges {
    pub net: NetChanges,
    pub(super) _charge: Charge,
}

#[derive(Clone, Copy, Debug)]
pub enum NoNetChanges {
    /// It is worth asking again.
    Unreachable,
    /// etcd no longer has that state, or reading it would cost too much.
    Impossible,
}

impl Resumes {
    pub(super) fn new(max_lasting: usize) -> Self {
        let listing_seconds = DecayingSum::new(LISTING_HORIZON, Instant::now());
        let net_changes =
            Arc::new(sync::Mutex::new(KnownChanges { from: HashMap::new(), listing_seconds }));
        Self { lasting: Slots::new(max_lasting), stuck: Mutex::default(), net_changes }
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
        if let Ok(mut net_changes) = self.net_changes.try_lock() {
            net_changes.from.clear();
        }
    }

    /// The net changes since `revision`, which `make` reads unless somebody else has asked for them first.
    pub(super) async fn net_changes_from(
        &self,
        revision: Revision,
        make: impl Future<Output = Result<HeldChanges, Failure>> + Send + 'static,
    ) -> Result<Arc<HeldChanges>, NoNetChanges> {
        let mut net_changes = self.net_changes.clone().lock_owned().await;
        if let Some(known) = net_changes.from.get(&revision) {
            return known.clone().ok_or(NoNetChanges::Impossible);
        }
        let started = Instant::now();
        let is_spent = net_changes.listing_seconds.sum(started) >= MAX_LISTING_TIME.as_secs_f64();
        if is_spent || net_changes.from.len() >= MAX_REVISIONS {
            return Err(NoNetChanges::Impossible);
        }
        // It runs as a task, so that it is made and counted even if this caller hangs up.
        let task = tokio::spawn(async move {
            let made = make.await;
            if let Err(failure) = &made {
                debug!(%failure, revision, "cannot read the net changes for a resume");
            }
            if matches!(made, Err(Failure::Transient(_) | Failure::Busy(_))) {
                net_changes.listing_seconds.add(FAILURE_TIME.as_secs_f64(), Instant::now());
                return Err(NoNetChanges::Unreachable);
            }
            net_changes.listing_seconds.add(started.elapsed().as_secs_f64(), Instant::now());
            let made = made.ok().map(Arc::new);
            net_changes.from.insert(revision, made.clone());
            made.ok_or(NoNetChanges::Impossible)
        });
        task.await.unwrap_or(Err(NoNetChanges::Impossible))
    }
}
