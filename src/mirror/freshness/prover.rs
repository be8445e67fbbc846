//! The requests that prove a mirror fresh. They share the connection of its watch.

use std::{collections::VecDeque, convert::Infallible, future::pending, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::debug;

use super::{
    batches::{Batch, BatchResult},
    choice::{gathering_time, is_worth_rereading},
    costs::PROOF,
    witness::Witness,
};
use crate::{
    api::{Revision, schema::WatchList},
    cache::{Inconsistent, Rebuild, Store},
    mirror::{
        Live, Mirrors,
        source::{Failure, Source},
    },
};

/// Where no witness works, a quiet mirror may not reach any of them for a long time.
const MAX_UNREACHED: usize = 64;

/// The pause between checks of the apiserver's watch cache doubles, until one gives an answer.
const FIRST_RECHECK: Duration = Duration::from_secs(1);
const LAST_RECHECK: Duration = Duration::from_secs(64);

/// A probe whose revision the mirror has yet to reach.
#[derive(Clone, Copy, Debug)]
struct Unreached {
    sent_at: Instant,
    revision: Revision,
}

pub struct Prover<'a> {
    mirrors: &'a Mirrors,
    live: &'a Live,
    source: Source<'a>,
    /// Oldest first.
    unreached: watch::Sender<VecDeque<Unreached>>,
}

type Ended = Result<Infallible, Failure>;

impl<'a> Prover<'a> {
    pub fn new(mirrors: &'a Mirrors, live: &'a Live, source: Source<'a>) -> Self {
        Self { mirrors, live, source, unreached: watch::Sender::default() }
    }

    /// etcd's present revision.
    pub async fn probe(&self) -> Result<Revision, Failure> {
        let complete_to = self.live.revision();
        not_before(complete_to, self.source.probe().await?.revision)
    }

    /// Serves callers until the session fails.
    pub async fn serve(&self) -> Failure {
        let Err(failure) = tokio::select! {
            ended = self.send_probes() => ended,
            ended = self.follow_mirror() => ended,
            ended = self.run_witnesses() => ended,
            ended = self.serve_batches() => ended,
            ended = self.check_watch_cache() => ended,
        };
        failure
    }

    /// One at a time, so that all who arrive meanwhile share the next.
    async fn send_probes(&self) -> Ended {
        let proofs = &self.live.proofs;
        let mut wanted = proofs.wanted.subscribe();
        let mut last = proofs.outcome().proven_at;
        loop {
            let now = Instant::now();
            let plan = *wanted.borrow_and_update();
            let due = plan.next_probe(last, now);
            if due.is_none_or(|due| due > now) {
                tokio::select! {
                    () = async { match due { Some(due) => sleep_until(due).await, None => pending().await } } => {}
                    _ = wanted.changed() => {}
                }
                continue;
            }
            if plan.ahead_period(now).is_some()
                && proofs.outcome().witness.works(now)
                && !proofs.costs().is_busy(now)
            {
                let just_before = now - Duration::from_nanos(1);
                proofs.wanted.send_modify(|wanted| wanted.ask(just_before, true));
            }
            last = now;
            match unless_session_ends(self.probe().await)? {
                Some(revision) => {
                    proofs.outcome.send_modify(|outcome| {
                        (outcome.probed_at, outcome.etcd_revision) = (Some(now), revision)
                    });
                    self.unreached.send_modify(|unreached| {
                        unreached.truncate(MAX_UNREACHED - 1);
                        unreached.push_back(Unreached { sent_at: now, revision });
                    });
                }
                None => proofs.outcome.send_modify(|outcome| outcome.probe_failed_at = Some(now)),
            }
        }
    }

    /// Turns each probe into a proof once the mirror has reached its revision.
    async fn follow_mirror(&self) -> Ended {
        let mut unreached = self.unreached.subscribe();
        loop {
            let oldest = unreached.borrow_and_update().front().copied();
            match oldest {
                Some(oldest) => self.live.reached(oldest.revision).await,
                None => drop(unreached.changed().await),
            }
            self.publish_reached("probe");
        }
    }

    fn publish_reached(&self, method: &'static str) {
        let revision = self.live.revision();
        let mut newest = None;
        self.unreached.send_if_modified(|unreached| {
            while let Some(probe) = unreached.pop_front_if(|probe| probe.revision <= revision) {
                newest = Some(probe.sent_at);
            }
            newest.is_some()
        });
        if let Some(sent_at) = newest {
            self.live.proofs.note_proven(sent_at);
            self.mirrors.count_proof(method);
        }
    }

    /// While callers keep coming, each witness opens at the bookmark of the one before, and probes
    /// go out meanwhile. A caller then waits for one tick of the apiserver, never for two.
    async fn run_witnesses(&self) -> Ended {
        let proofs = &self.live.proofs;
        let mut witness = Witness::new(self.live, self.source);
        let mut wanted = proofs.wanted.subscribe();
        let mut unreached = self.unreached.subscribe();
        let mut at_a_bookmark = false;
        loop {
            let plan = *wanted.borrow_and_update();
            let target = unreached.borrow_and_update().back().map(|probe| probe.revision);
            let target = target.filter(|target| {
                *target > self.live.revision() && plan.needs_witness(proofs.outcome().proven_at)
            });
            if target.is_none() && !(at_a_bookmark && plan.keeps_witness(Instant::now())) {
                at_a_bookmark = false;
                tokio::select! {
                    _ = wanted.changed() => {}
                    _ = unreached.changed() => {}
                }
                continue;
            }
            let seen = unless_session_ends(witness.run(target.unwrap_or(0)).await)?.flatten();
            at_a_bookmark = seen.is_some();
            match seen {
                Some(bookmark) => {
                    self.live.update(|cache| cache.advance(bookmark));
                    proofs.outcome.send_modify(|outcome| outcome.witness.note_success());
                    self.publish_reached("witness");
                }
                None if target > Some(self.live.revision()) => {
                    proofs.wanted.send_modify(|wanted| wanted.forget_witness());
                    proofs
                        .outcome
                        .send_modify(|outcome| outcome.witness.note_failure(Instant::now()));
                }
                None => {}
            }
        }
    }

    /// Finds out whether probes move the apiserver's watch cache, and asks again while reads come.
    async fn check_watch_cache(&self) -> Ended {
        // Streaming lists need the same feature.
        if self.live.schema.watch_list != WatchList::Refused {
            return pending().await;
        }
        let proofs = &self.live.proofs;
        let mut pause = FIRST_RECHECK;
        loop {
            if let Some(moves) = unless_session_ends(self.probes_move_cache().await)?.flatten() {
                proofs.outcome.send_modify(|outcome| outcome.witness.lists_read_etcd = !moves);
                pause = LAST_RECHECK;
            }
            sleep(pause).await;
            pause = LAST_RECHECK.min(2 * pause);
            proofs.read_arrived.notified().await;
        }
    }

    /// `None` if the cache was at etcd's revision anyway, or a change took it there.
    async fn probes_move_cache(&self) -> Result<Option<bool>, Failure> {
        let before = self.source.watch_cache_revision().await?;
        let etcd = self.probe().await?;
        let after = self.source.watch_cache_revision().await?;
        let is_telling = after < etcd || before.max(self.live.revision()) < etcd;
        Ok(is_telling.then_some(after >= etcd))
    }

    async fn serve_batches(&self) -> Ended {
        loop {
            let batch = self.live.proofs.batches.take().await;
            let started = Instant::now();
            let bytes = self.live.cache().store().objects_weight();
            let cost = self.live.proofs.costs().of_reading(bytes, started);
            let result = self.serve_batch(&batch, cost).await;
            batch.finish(unless_session_ends(result)?.unwrap_or(BatchResult::Failed));
            sleep_until(started + gathering_time(cost)).await;
        }
    }

    async fn serve_batch(&self, batch: &Batch, cost: Duration) -> Result<BatchResult, Failure> {
        if !is_worth_rereading(batch.forwarding, cost) {
            return Ok(BatchResult::Forward);
        }
        // In a quiet cluster a probe is enough, and beside a large read it costs nothing.
        if cost > 10 * PROOF && self.probe().await? <= self.live.revision() {
            self.mirrors.count_proof("probe");
            return Ok(BatchResult::Reached);
        }
        let store = self.reread().await?;
        self.mirrors.count_proof("reread");
        Ok(BatchResult::Reread(store))
    }

    async fn reread(&self) -> Result<Store, Failure> {
        let earlier = self.live.cache().snapshot();
        let started = Instant::now();
        let rebuild = Rebuild::new(earlier.clone());
        let mut charge = self.mirrors.budget.for_fill();
        let store =
            self.source.list(&self.live.schema, None, rebuild, |bytes| charge.set(bytes)).await?;
        not_before(earlier.revision, store.revision)?;
        self.live.verifications.note_reread(&earlier, &store);
        self.live.proofs.costs().note_read(
            store.objects_weight(),
            started.elapsed(),
            Instant::now(),
        );
        Ok(store)
    }
}

/// Checks a revision of etcd against the one that the mirror had before it was asked for.
fn not_before(complete_to: Revision, revision: Revision) -> Result<Revision, Failure> {
    if revision < complete_to {
        return Err(Inconsistent("etcd's revision went back, as after a restore").into());
    }
    Ok(revision)
}

/// An overloaded apiserver fails one proof, and must not cost us a healthy watch as well.
fn unless_session_ends<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(failure @ (Failure::Transient(_) | Failure::Inconsistent(_) | Failure::Refused(_))) => {
            Err(failure)
        }
        Err(failure) => {
            debug!(%failure, "a freshness proof failed");
            Ok(None)
        }
    }
}
