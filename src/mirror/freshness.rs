//! Proving that a mirror includes every write that finished before a caller arrived.
//!
//! The mirror is complete up to revision C. Only an upstream read sent after the caller arrived is
//! proof, so callers wait for the next round, never for one in flight. A round probes for etcd's
//! revision R, and ends in one of these ways:
//!
//! - C reaches R, as it soon does on a busy resource. The callers get the mirror's state.
//! - The collection is read again, once for all callers. They get that state, and C stays.
//! - For a collection that is slow to read, a short second watch, the witness, shows a bookmark at
//!   or above R. C rises to it once the mirror has applied every change that the witness saw.
//! - The session ends, and its callers join the next session's first round.
//! - Upstream answers with an error, or time runs out. Silence is never proof.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Live, Mirrors,
    source::{Failure, Source},
};
use crate::{
    api::{
        Revision,
        accept::{Encoding, Form, Projection},
        event::Event,
        schema::{Schema, TypeNames, Types, WatchList},
        selector::Selector,
    },
    cache::{Inconsistent, Rebuild, Store},
    limit::Shed,
    upstream::Health,
};

/// Two slow rounds: the one in flight, and the caller's own.
const MAX_PROOF_WAIT: Duration = Duration::from_secs(15);

/// How long a busy resource is given to reach R by itself.
const BUSY_WAIT: Duration = Duration::from_millis(50);

/// The apiserver sends a last bookmark 2 s before a watch's timeout, on a tick of about a second.
const WITNESS_LIFETIME: Duration = Duration::from_secs(3);

/// An apiserver whose witness failed, as 1.30's does, is not asked again for this long.
const WITNESS_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
enum Proof {
    /// The mirror's own state is fresh enough from now on.
    Reached,
    Reread(Store),
    Failed,
}

#[derive(Default)]
pub(super) struct Proofs {
    /// For callers who need a fresh state.
    state: Rounds,
    /// For callers who need the mirror itself to be current.
    catch_up: Rounds,
    read_time: Mutex<Duration>,
    witness_failed_at: Mutex<Option<Instant>>,
}

impl Proofs {
    pub fn is_idle(&self) -> bool {
        let waiting = self.state.waiting.lock();
        waiting.next.is_none() && waiting.current.upgrade().is_none()
    }

    pub fn note_read_time(&self, took: Duration) {
        *self.read_time.lock() = took;
    }

    pub fn close(&self) {
        for rounds in [&self.state, &self.catch_up] {
            *rounds.waiting.lock() = Waiting { closed: true, ..Waiting::default() };
        }
    }
}

type Round = watch::Sender<Option<Proof>>;

#[derive(Default)]
struct Rounds {
    waiting: Mutex<Waiting>,
    wanted: Notify,
}

#[derive(Default)]
struct Waiting {
    next: Option<Round>,
    current: std::sync::Weak<Round>,
    closed: bool,
}

impl Rounds {
    /// Joins the round that has not started yet. `None` if the mirror is closed.
    fn join(&self) -> Option<watch::Receiver<Option<Proof>>> {
        let mut waiting = self.waiting.lock();
        self.wanted.notify_one();
        (!waiting.closed).then(|| waiting.next.get_or_insert_default().subscribe())
    }

    async fn start(&self) -> Arc<Round> {
        loop {
            self.wanted.notified().await;
            let mut waiting = self.waiting.lock();
            if let Some(round) = waiting.next.take().map(Arc::new) {
                waiting.current = Arc::downgrade(&round);
                return round;
            }
        }
    }
}

impl Mirrors {
    /// A state of `live` that includes every write from before `arrived`. `None` if upstream gave none.
    pub async fn prove(
        &self,
        live: &Live,
        selector: &Selector,
        arrived: Instant,
    ) -> Result<Option<Store>, Shed> {
        // Also builds the selector's indexes, so that a re-read inherits them.
        let current = live.cache().snapshot(selector);
        if live.filled_at >= arrived {
            return Ok(Some(current));
        }
        drop(current);
        let proven = async {
            loop {
                let mut round = live.proofs.state.join()?;
                let proof =
                    round.wait_for(Option::is_some).await.ok().and_then(|proof| proof.clone());
                match proof {
                    Some(Proof::Reached) => return Some(live.cache().snapshot(selector)),
                    Some(Proof::Reread(store)) => return Some(store),
                    Some(Proof::Failed) => return None,
                    None => {}
                }
            }
        };
        tokio::select! {
            store = proven => Ok(store),
            () = self.upstream.endpoints.until(Health::Down) => Err(Shed::Unreachable),
            () = sleep(MAX_PROOF_WAIT) => Err(Shed::NoProof),
        }
    }
}

impl Live {
    /// Whether a caller who arrived then has been waiting for this very fill.
    pub fn was_filled_since(&self, arrived: Instant) -> bool {
        self.filled_at >= arrived
    }

    /// Asks for the mirror to reach etcd's present revision, whether or not the future is awaited.
    /// It is done when the mirror has, or has failed to.
    pub fn catch_up(&self) -> impl Future<Output = ()> + use<> {
        let round = self.proofs.catch_up.join();
        async move {
            if let Some(mut round) = round {
                drop(timeout(2 * WITNESS_LIFETIME, round.changed()).await);
            }
        }
    }
}

/// Runs the rounds of one mirror, on the connection of its watch.
pub(super) struct Prover<'a> {
    mirrors: &'a Mirrors,
    live: &'a Live,
    source: Source<'a>,
}

impl<'a> Prover<'a> {
    pub fn new(mirrors: &'a Mirrors, live: &'a Live, source: Source<'a>) -> Self {
        Self { mirrors, live, source }
    }

    /// etcd's present revision.
    pub async fn probe(&self) -> Result<Revision, Failure> {
        let complete_to = self.live.revision();
        let revision = self.source.probe().await?.revision;
        if revision < complete_to {
            return Err(Inconsistent("etcd's revision went back, as after a restore").into());
        }
        Ok(revision)
    }

    pub async fn serve(&self) -> Failure {
        let states = async {
            loop {
                let round = self.live.proofs.state.start().await;
                round.send_replace(Some(
                    unless_session_ends(self.prove_state().await)?.unwrap_or(Proof::Failed),
                ));
            }
        };
        let catch_ups = async {
            loop {
                let _round = self.live.proofs.catch_up.start().await;
                if self.witness_may_work() {
                    unless_session_ends(async { self.witness(self.probe().await?).await }.await)?;
                }
            }
        };
        let Err(failure): Result<std::convert::Infallible, Failure> = tokio::select! {
            failed = states => failed,
            failed = catch_ups => failed,
        };
        failure
    }

    async fn prove_state(&self) -> Result<Proof, Failure> {
        let busy = self.live.staleness() < 4 * BUSY_WAIT;
        let target = self.probe().await?;
        let patience = if busy { BUSY_WAIT } else { Duration::ZERO };
        let slow_to_read =
            *self.live.proofs.read_time.lock() > self.mirrors.settings.max_reread_time;
        let (proof, method) = if self.live.revision() >= target
            || timeout(patience, self.live.reached(target)).await.is_ok()
        {
            (Proof::Reached, "probe")
        } else if slow_to_read && self.witness_may_work() && self.witness(target).await? {
            (Proof::Reached, "witness")
        } else {
            (Proof::Reread(self.reread(target).await?), "reread")
        };
        self.mirrors.metrics.proofs.get_or_create(&[("method", method)]).inc();
        Ok(proof)
    }

    async fn reread(&self, target: Revision) -> Result<Store, Failure> {
        let (schema, started) = (&self.live.schema, Instant::now());
        let rebuild = Rebuild::new(self.live.cache().store().clone());
        // Where the probe has brought the apiserver's cache to R, this spares a second such wait.
        let not_before = (schema.watch_list != WatchList::Refused).then_some(target);
        let store = self
            .source
            .list(schema, not_before, rebuild, &mut self.mirrors.budget.for_live_store())
            .await?;
        self.live.proofs.note_read_time(started.elapsed());
        Ok(store)
    }

    fn witness_may_work(&self) -> bool {
        self.live.proofs.witness_failed_at.lock().is_none_or(|at| at.elapsed() > WITNESS_PAUSE)
    }

    /// Whether the mirror has reached `target` by the time that a witness ends.
    async fn witness(&self, target: Revision) -> Result<bool, Failure> {
        let witnessed = async {
            let TypeNames { api_version, kind, list_kind } = TypeNames::METADATA;
            let schema = Arc::new(Schema {
                encoding: Encoding::Protobuf,
                types: Types {
                    api_version: api_version.into(),
                    kind: kind.into(),
                    list_kind: list_kind.into(),
                },
                fields: Vec::new(),
                ..Schema::clone(&self.live.schema)
            });
            let form = Form { encoding: Encoding::Protobuf, projection: Projection::Metadata };
            let mut last_change = self.live.revision();
            let mut watch = Source { form, ..self.source }
                .watch(&schema, last_change, WITNESS_LIFETIME)
                .await?;
            loop {
                match watch.next().await? {
                    Some(Event::Change(_, object)) => last_change = object.revision,
                    Some(Event::Bookmark(bookmark)) if bookmark.revision >= target => {
                        self.live.reached(last_change).await;
                        self.live.update(|cache| cache.advance(bookmark.revision));
                        return Ok(true);
                    }
                    Some(Event::Bookmark(_)) => {}
                    Some(Event::Error { .. }) | None => return Ok::<_, Failure>(false),
                }
            }
        };
        let reached = tokio::select! {
            biased;
            () = self.live.reached(target) => true,
            reached = witnessed => reached?,
            () = sleep(WITNESS_LIFETIME) => false,
        };
        if !reached {
            *self.live.proofs.witness_failed_at.lock() = Some(Instant::now());
        }
        Ok(reached)
    }
}

/// An overloaded apiserver fails a round, and must not cost us a healthy watch as well.
fn unless_session_ends<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(failure @ (Failure::Transient(_) | Failure::Inconsistent(_) | Failure::Refused(_))) => {
            Err(failure)
        }
        Err(failure) => {
            tracing::debug!(%failure, "a freshness proof failed");
            Ok(None)
        }
    }
}
