//! Whether this node can fall back, that is, complete a TLS handshake with an apiserver.
//!
//! The answer must be known before it is needed, since a firewall shows only when the replicas are
//! gone. But thousands of relays must not load the apiservers. So a way that works is tried only every
//! few minutes, or when somebody asks, and each agent's connection counts as a trial too.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    apiservers::Apiservers,
    metrics::RelayMetrics,
    peers::{Peers, Secured, jittered},
};
use crate::retry::Backoff;

/// With jitter, the mean is five minutes.
const ROUTINE_PAUSE: Duration = Duration::from_secs(400);

/// While the way is lost, the pause doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(16);

/// Asking for a trial has no effect while the last is younger than this.
const FRESH_TIME: Duration = Duration::from_secs(10);
const MAX_WAIT_FOR_TRIAL: Duration = Duration::from_secs(5);

/// What the trials have shown.
#[derive(Default)]
struct Trials {
    last_end: Option<Instant>,
    last_success: Option<Instant>,
    /// Why the last one failed, if it did.
    failure: Option<String>,
}

impl Trials {
    fn is_fresh(&self) -> bool {
        self.last_end.is_some_and(|at| at.elapsed() < FRESH_TIME)
    }

    fn works(&self) -> bool {
        self.last_success.is_some() && self.failure.is_none()
    }
}

pub struct Fallback {
    peers: watch::Receiver<Arc<Peers>>,
    apiservers: Arc<Apiservers>,
    trials: watch::Sender<Trials>,
    trial_wanted: Notify,
}

impl Fallback {
    pub fn new(peers: watch::Receiver<Arc<Peers>>, metrics: RelayMetrics) -> Self {
        Self {
            peers,
            apiservers: Arc::new(Apiservers::new(metrics)),
            trials: watch::Sender::default(),
            trial_wanted: Notify::new(),
        }
    }

    pub fn has_ever_worked(&self) -> bool {
        self.trials.borrow().last_success.is_some()
    }

    /// Before the first trial has ended, it neither works nor has failed.
    pub fn works(&self) -> bool {
        self.trials.borrow().works()
    }

    pub fn failure(&self) -> Option<String> {
        self.trials.borrow().failure.clone()
    }

    pub async fn until_it_works(&self) {
        drop(self.trials.subscribe().wait_for(Trials::works).await);
    }

    pub fn ask_for_trial(&self) {
        self.trial_wanted.notify_one();
    }

    /// What stands in the way, by a trial that has ended in the last few seconds.
    pub async fn fresh_problem(&self) -> Option<String> {
        self.ask_for_trial();
        let mut trials = self.trials.subscribe();
        let fresh = trials.wait_for(Trials::is_fresh).map(drop);
        match timeout(MAX_WAIT_FOR_TRIAL, fresh).await {
            Ok(()) => self.failure(),
            Err(_) => Some(format!("no apiserver completed a handshake in {MAX_WAIT_FOR_TRIAL:?}")),
        }
    }

    /// A connection for an agent.
    pub async fn connect(&self, protocols: &[Vec<u8>]) -> Option<Secured> {
        let peers = self.peers.borrow().clone();
        self.count_as_trial(self.apiservers.connect(&peers, protocols)).await
    }

    /// Makes the trials that no agent makes, one at a time, for ever.
    pub async fn run(&self) {
        let mut published = self.peers.clone();
        let mut trials = self.trials.subscribe();
        let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
        loop {
            let peers = published.borrow_and_update().clone();
            self.count_as_trial(self.apiservers.greet_any(&peers)).await;
            if self.works() {
                backoff.reset();
                let has_other_apiservers = |new: &Arc<Peers>| new.apiservers != peers.apiservers;
                tokio::select! {
                    () = sleep(jittered(ROUTINE_PAUSE)) => {}
                    () = self.until_trial_is_wanted() => {}
                    () = trials.wait_for(|trials| !trials.works()).map(drop) => {}
                    Ok(()) = published.wait_for(has_other_apiservers).map_ok(drop) => {}
                }
            } else {
                tokio::select! {
                    () = backoff.pause() => {}
                    () = self.until_trial_is_wanted() => {}
                    Ok(()) = published.changed() => {}
                }
            }
        }
    }

    async fn until_trial_is_wanted(&self) {
        loop {
            self.trial_wanted.notified().await;
            if !self.trials.borrow().is_fresh() {
                return;
            }
        }
    }

    async fn count_as_trial<T>(&self, trial: impl Future<Output = Result<T, String>>) -> Option<T> {
        let started = Instant::now();
        let result = trial.await;
        self.trials.send_modify(|trials| match &result {
            Ok(_) => {
                if !trials.works() {
                    info!("this node can fall back to the apiservers");
                }
                let now = Some(Instant::now());
                *trials = Trials { last_end: now, last_success: now, failure: None };
            }
            // A failure takes seconds, so it may be older news than a success in the meantime.
            Err(_) if trials.last_success.is_some_and(|at| at > started) => {}
            Err(problem) => {
                if trials.failure.is_none() {
                    warn!(problem, "this node cannot fall back to the apiservers");
                }
                trials.last_end = Some(Instant::now());
                trials.failure = Some(problem.clone());
            }
        });
        result.ok()
    }
}
