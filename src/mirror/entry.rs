//! A mirror's place in the table: what callers find there, whether or not it is filled.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{key::MirrorKey, live::Live, metrics::VerificationResult, oversize::Oversize};
use crate::{api::object::Key, cache::Usage};

/// Callers wait for a fill for half of the minute that the apiserver allows a request.
const MAX_FILL_WAIT: Duration = Duration::from_secs(30);

/// While a fill makes progress, waiting is better than forwarding a herd. One that brings nothing for this
/// long may never end, and the apiserver has an answer for its callers.
const MAX_FILL_SILENCE: Duration = Duration::from_secs(8);

/// A resource that we have had to drop will probably fail again.
const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);

pub struct Mirror {
    pub key: MirrorKey,
    pub used_at: Mutex<Instant>,
    /// It is named by `--warm`, so it never expires, and is filled again without being asked.
    pub is_pinned: AtomicBool,
    pub expired: CancellationToken,
    /// It is set while the last fill is one that did not fit.
    pub oversize: Mutex<Option<Oversize>>,
    state: watch::Sender<MirrorState>,
}

#[derive(Clone)]
struct MirrorState {
    phase: MirrorPhase,
    last_verification: Option<PastVerification>,
}

#[derive(Clone)]
enum MirrorPhase {
    /// Callers wait until the earlier of the two times, and are then forwarded.
    Filling {
        end_expected_by: Instant,
        progress_expected_by: Instant,
    },
    Live(Arc<Live>),
    /// Callers are forwarded. The first one after `retry_at` starts a new fill.
    Dropped {
        why: Arc<str>,
        retry_at: Instant,
    },
}

#[derive(Clone)]
struct PastVerification {
    at: Instant,
    result: VerificationResult,
    differing_object: Option<Key>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MirrorStatus {
    pub resource: String,
    pub version: String,
    pub encoding: &'static str,
    pub state: &'static str,
    /// Why its requests are forwarded.
    pub problem: Option<String>,
    pub revision: u64,
    pub staleness_seconds: Option<f64>,
    /// The time since a caller last read or watched it.
    pub idle_seconds: f64,
    #[serde(flatten)]
    pub usage: Usage,
    pub verification: Option<VerificationResult>,
    pub verification_age_seconds: Option<f64>,
    pub differing_object: Option<Key>,
}

impl Mirror {
    pub fn new(key: MirrorKey) -> Self {
        let phase = MirrorPhase::filling_for(MAX_FILL_WAIT);
        Self {
            key,
            used_at: Mutex::new(Instant::now()),
            is_pinned: AtomicBool::new(false),
            expired: CancellationToken::new(),
            oversize: Mutex::default(),
            state: watch::Sender::new(MirrorState { phase, last_verification: None }),
        }
    }

    pub fn live(&self) -> Option<Arc<Live>> {
        match &self.state.borrow().phase {
            MirrorPhase::Live(live) => Some(live.clone()),
            _ => None,
        }
    }

    pub fn is_filling(&self) -> bool {
        self.state.borrow().is_filling()
    }

    pub fn is_dropped(&self) -> bool {
        matches!(self.state.borrow().phase, MirrorPhase::Dropped { .. })
    }

    /// Done when the fill has ended, well or badly.
    pub async fn until_not_filling(&self) {
        self.until(|state| !state.is_filling()).await;
    }

    /// Done when somebody has asked for a dropped mirror to be filled again.
    pub async fn until_wanted(&self) {
        self.until(MirrorState::is_filling).await;
    }

    /// Done when callers have waited for the fill for as long as that is worth it.
    pub async fn until_fill_is_late(&self) {
        while let Some(deadline) = self.fill_deadline() {
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }

    pub fn ask_for_refill(&self) {
        self.state.send_if_modified(|state| {
            let MirrorPhase::Dropped { retry_at, .. } = state.phase else { return false };
            let is_due = retry_at <= Instant::now();
            if is_due {
                state.phase = MirrorPhase::filling_for(MAX_RETRY_WAIT);
            }
            is_due
        });
    }

    /// Lets the callers of a fill wait as if it had only just begun.
    pub fn restart_fill_wait(&self) {
        self.change_quietly(|state| {
            if state.is_filling() {
                state.phase = MirrorPhase::filling_for(MAX_FILL_WAIT);
            }
        });
    }

    pub fn note_fill_progress(&self) {
        self.change_quietly(|state| {
            if let MirrorPhase::Filling { progress_expected_by, .. } = &mut state.phase {
                *progress_expected_by = Instant::now() + MAX_FILL_SILENCE;
            }
        });
    }

    pub fn note_verification(&self, result: VerificationResult, differing_object: Option<Key>) {
        let verification = PastVerification { at: Instant::now(), result, differing_object };
        self.change_quietly(|state| state.last_verification = Some(verification));
    }

    pub fn set_filling(&self) {
        self.set_phase(MirrorPhase::filling_for(MAX_FILL_WAIT));
    }

    pub fn set_live(&self, live: Arc<Live>) {
        self.set_phase(MirrorPhase::Live(live));
    }

    pub fn set_dropped(&self, why: &str, retry_at: Instant) {
        self.set_phase(MirrorPhase::Dropped { why: why.into(), retry_at });
    }

    pub fn status(&self) -> MirrorStatus {
        let MirrorState { phase, last_verification } = self.state.borrow().clone();
        let mut status = MirrorStatus {
            resource: self.key.resource.to_string(),
            version: self.key.resource.version.clone(),
            encoding: self.key.encoding.name(),
            state: "filling",
            problem: None,
            revision: 0,
            staleness_seconds: None,
            idle_seconds: self.used_at.lock().elapsed().as_secs_f64(),
            usage: Usage::default(),
            verification: None,
            verification_age_seconds: None,
            differing_object: None,
        };
        match phase {
            MirrorPhase::Filling { .. } => {}
            MirrorPhase::Live(live) => {
                status.state = if live.is_stale() { "stale" } else { "live" };
                status.revision = live.revision();
                status.staleness_seconds = Some(live.staleness().as_secs_f64());
                status.usage = live.cache().usage();
            }
            MirrorPhase::Dropped { why, .. } => {
                status.state = "dropped";
                status.problem = Some(why.to_string());
            }
        }
        if let Some(verification) = last_verification {
            status.verification = Some(verification.result);
            status.verification_age_seconds = Some(verification.at.elapsed().as_secs_f64());
            status.differing_object = verification.differing_object;
        }
        status
    }

    fn fill_deadline(&self) -> Option<Instant> {
        match self.state.borrow().phase {
            MirrorPhase::Filling { end_expected_by, progress_expected_by } => {
                Some(end_expected_by.min(progress_expected_by))
            }
            _ => None,
        }
    }

    fn set_phase(&self, phase: MirrorPhase) {
        self.state.send_modify(|state| state.phase = phase);
    }

    /// For a change that nobody waits for.
    fn change_quietly(&self, change: impl FnOnce(&mut MirrorState)) {
        self.state.send_if_modified(|state| {
            change(state);
            false
        });
    }

    async fn until(&self, condition: impl FnMut(&MirrorState) -> bool) {
        let mut state = self.state.subscribe();
        // The sender is our own, so this cannot fail.
        let _ = state.wait_for(condition).await;
    }
}

impl MirrorState {
    fn is_filling(&self) -> bool {
        matches!(self.phase, MirrorPhase::Filling { .. })
    }
}

impl MirrorPhase {
    fn filling_for(wait: Duration) -> Self {
        let now = Instant::now();
        Self::Filling { end_expected_by: now + wait, progress_expected_by: now + MAX_FILL_SILENCE }
    }
}
