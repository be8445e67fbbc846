//! The task that keeps one mirror up to date.
//!
//! The task runs sessions, one after another. A session is everything that happens on one
//! connection to one apiserver: it fills the mirror if need be, and then watches from the mirror's
//! revision. Beside the watch, on the same connection, it runs liveness probes and freshness proofs.
//! Every session ends in a [`Failure`], whose kind decides how the next one starts:
//!
//! | Failure | What is kept | Next session |
//! |---|---|---|
//! | `Transient`, `Busy` | Everything | Watches from our revision, on any apiserver |
//! | `Gap` | The store and the watchers | Fills again, and sends watchers the difference |
//! | `Inconsistent` | Nothing. Watchers get 410 | Fills again while callers wait |
//! | `Refused`, `Invalid`, `OverBudget` | Nothing. Callers are forwarded | Starts when a caller comes after a back-off |
//!
//! The obvious design is client-go's reflector over a shared pool of connections. It cannot tell a
//! quiet resource from a dead link, so it would let us serve stale data as fresh. Here a probe is
//! answered on the watch's own connection, and is void as soon as that watch fails. The reflector
//! also makes every consumer start over after a 410, which is the stampede that we exist to prevent.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{Instrument, info, info_span, warn};

use super::{
    Live, Mirror, Mirrors, Phase,
    budget::OverBudget,
    discovery::discover,
    freshness::Prover,
    source::{Failure, Source, Watch, watch_lifetime},
};
use crate::{
    api::{event::Event, schema::WatchList},
    cache::{Ending, Inconsistent, Rebuild, Store},
    upstream::{Health, Link},
};

/// A fill that fails this often with the apiserver up is given up, so that callers get its answer.
const MAX_FILL_FAILURES: u32 = 4;

/// A session that lasts this long clears the record of failures.
const HEALTHY_SESSION: Duration = Duration::from_secs(10);

/// How long a new watch must go without an error to count as accepted.
const WATCH_ACCEPTED_AFTER: Duration = Duration::from_millis(250);

pub(super) async fn run(mirrors: Arc<Mirrors>, mirror: Arc<Mirror>) {
    let span = info_span!("mirror", name = %mirror.key);
    let mut follower = Follower {
        mirrors: &mirrors,
        mirror: &mirror,
        must_fill: true,
        failures: 0,
        failed_fills: 0,
        drops: 0,
    };
    mirror.expired.run_until_cancelled(follower.run()).instrument(span).await;
    mirror.enter(
        Phase::Dropped { why: "it expired".into(), retry_at: Instant::now() },
        Ending::Clean,
    );
}

struct Follower<'a> {
    mirrors: &'a Mirrors,
    mirror: &'a Mirror,
    /// The next session starts by reading the whole collection.
    must_fill: bool,
    /// Each counts a run of its kind, and sets a back-off.
    failures: u32,
    failed_fills: u32,
    drops: u32,
}

impl Follower<'_> {
    async fn run(&mut self) {
        loop {
            self.mirrors.upstream.endpoints.until(Health::Up).await;
            let Ok(link) = self.mirrors.upstream.link().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let started = Instant::now();
            let Err(failure) = tokio::select! {
                ended = self.session(&link) => ended,
                () = link.until_bettered() => Err(Failure::Transient("its apiserver is not ready".into())),
            };
            drop(link);
            if started.elapsed() > HEALTHY_SESSION && !self.must_fill {
                (self.failures, self.drops) = (0, 0);
            }
            self.recover(failure).await;
        }
    }

    /// Everything that happens on one connection.
    async fn session(&mut self, link: &Link) -> Result<Infallible, Failure> {
        if !link.is_http2() {
            return Err(Failure::Refused(
                "upstream speaks only HTTP/1.1, over which no probe can vouch for a watch".into(),
            ));
        }
        let (live, mut watch) = match self.mirror.live() {
            Some(live) if !self.must_fill => (live, None),
            earlier => self.fill(link, earlier).await.inspect_err(|_| self.failed_fills += 1)?,
        };
        let source = Source::new(link, &live.schema);
        let prover = Prover::new(self.mirrors, &live, source);
        loop {
            let mut current = match watch.take() {
                Some(watch) => watch,
                None => {
                    // After a restore of etcd, a watch from our revision would be silent, not refused.
                    prover.probe().await?;
                    source.watch(&live.schema, live.revision(), watch_lifetime()).await?
                }
            };
            // Proofs and probes run only beside an open watch, and are void once it fails.
            tokio::select! {
                ended = follow(self.mirrors, &live, &mut current) => ended?,
                () = live.evicted.cancelled() => return Err(OverBudget.into()),
                failure = check_liveness(self.mirrors, &live, &prover) => return Err(failure),
                failure = prover.serve() => return Err(failure),
            }
            if !current.has_run_its_time() {
                return Err(match live.schema.resource.is_builtin() {
                    true => Failure::Transient("upstream ended the watch early".into()),
                    // A change of its CRD does this, and may change objects without any event.
                    false => Failure::Gap("upstream ended the watch early"),
                });
            }
        }
    }

    async fn fill(
        &mut self,
        link: &Link,
        earlier: Option<Arc<Live>>,
    ) -> Result<(Arc<Live>, Option<Watch>), Failure> {
        let schema = discover(link, &self.mirror.key).await?;
        let earlier = earlier.filter(|live| live.schema == schema);
        let rebuild = || {
            Rebuild::new(earlier.as_ref().map(|live| live.cache().snapshot()).unwrap_or_default())
        };
        let (source, asked_at) = (Source::new(link, &schema), Instant::now());
        let (mut hold, wait) = (self.mirrors.budget.for_fill(), &self.mirror.fill_wait);
        let mut charge = move |bytes| {
            wait.note_progress();
            hold(bytes)
        };
        // Under heavy writes the apiserver can cut a stream before its end. It cannot cut a page.
        let (store, watch) = if schema.watch_list != WatchList::Refused && self.failed_fills < 2 {
            source
                .stream(&schema, rebuild(), &mut charge)
                .await
                .map(|(store, watch)| (store, Some(watch)))?
        } else {
            (source.list(&schema, rebuild(), &mut charge).await?, None)
        };
        drop(charge);
        info!(objects = store.len(), revision = store.revision, took = ?asked_at.elapsed(), "filled");

        let bytes = store.objects_weight();
        let (live, result) = match earlier.filter(|live| self.bridge(live, &store)) {
            Some(live) => (live, "bridged"),
            None => {
                let result = if self.mirror.live().is_some() { "replaced" } else { "new" };
                let live = Arc::new(Live::new(schema, store, asked_at, self.mirrors));
                self.mirror.enter(Phase::Live(live.clone()), Ending::Expired);
                (live, result)
            }
        };
        self.mirrors.make_room();
        self.mirror.started_by.lock().take();
        live.note_alive(Instant::now());
        live.proofs.note_proven(asked_at);
        live.proofs.costs().note_read(bytes, asked_at.elapsed(), Instant::now());
        self.mirrors.metrics.fills.get_or_create(&[("result", result)]).inc();
        (self.must_fill, self.failed_fills) = (false, 0);
        Ok((live, watch))
    }

    fn bridge(&self, live: &Live, relisted: &Store) -> bool {
        let refused = |error: &Inconsistent| warn!(%error, "cannot bridge the gap, so agents must list again");
        self.mirrors.settings.bridge_gaps
            && live.update(|cache| cache.bridge(relisted)).inspect_err(refused).is_ok()
    }

    async fn recover(&mut self, failure: Failure) {
        self.failures += 1;
        let given_up =
            self.failed_fills >= MAX_FILL_FAILURES && !self.mirrors.upstream.endpoints.is_down();
        match failure {
            Failure::OverBudget(_) => {
                return self.drop_mirror(&failure, Duration::from_secs(30)).await;
            }
            Failure::Refused(_) | Failure::Invalid(_) => {
                return self.drop_mirror(&failure, Duration::from_secs(1)).await;
            }
            // A mirror that holds something keeps it for bridging, however stale.
            _ if given_up && self.mirror.live().is_none() => {
                return self.drop_mirror(&failure, Duration::from_secs(5)).await;
            }
            Failure::Transient(_) | Failure::Busy(_) => {}
            Failure::Gap(_) => self.must_fill = true,
            Failure::Inconsistent(_) => {
                self.mirror.fill_wait.start();
                self.reset(Phase::Filling, Ending::Expired);
            }
        }
        info!(%failure, "lost the upstream watch");
        if self.failures > 1 {
            sleep(backoff(Duration::from_millis(100), self.failures - 2)).await;
        }
    }

    /// Forwards the resource's requests, until one arrives after the back-off.
    async fn drop_mirror(&mut self, failure: &Failure, first_pause: Duration) {
        if self.drops == 0 {
            warn!(%failure, "not mirroring; requests are forwarded");
        }
        self.mirrors.metrics.fills.get_or_create(&[("result", "dropped")]).inc();
        let retry_at = Instant::now() + backoff(first_pause, self.drops);
        (self.failures, self.failed_fills, self.drops) = (0, 0, self.drops + 1);
        self.reset(Phase::Dropped { why: failure.to_string().into(), retry_at }, Ending::Clean);
        drop(self.mirror.phase.subscribe().wait_for(|phase| matches!(phase, Phase::Filling)).await);
    }

    fn reset(&mut self, phase: Phase, ending: Ending) {
        self.mirror.enter(phase, ending);
        self.must_fill = true;
    }
}

/// Doubles up to 32 times the first pause, less up to a quarter.
fn backoff(first: Duration, attempts: u32) -> Duration {
    (first * (1 << attempts.min(5))).mul_f64(1.0 - fastrand::f64() / 4.0)
}

/// Applies a watch's events until it ends cleanly.
async fn follow(mirrors: &Mirrors, live: &Live, watch: &mut Watch) -> Result<(), Failure> {
    let mut events = Vec::new();
    loop {
        let next_wake = live.cache().next_wake();
        let event = match next_wake {
            Some(due) => timeout_at(due.into(), watch.next()).await,
            None => Ok(watch.next().await),
        };
        let Ok(event) = event else {
            live.update(|_| ());
            continue;
        };
        let Some(event) = event? else { return Ok(()) };
        events.push(event);
        while let Some(event) = watch.next_buffered()? {
            events.push(event);
        }
        let changes = events.iter().filter(|event| matches!(event, Event::Change(..))).count();
        mirrors.metrics.events.inc_by(changes as u64);
        live.proofs.costs().note_events(changes, Instant::now());
        live.update(|cache| {
            for event in events.drain(..) {
                match event {
                    Event::Change(event_type, object) => cache.apply(event_type, object)?,
                    Event::Bookmark(bookmark) => cache.advance(bookmark.revision),
                    Event::Error { code, message } => {
                        return Err(Failure::from_code(code, &message));
                    }
                }
            }
            Ok(())
        })?;
        live.note_alive(Instant::now());
        mirrors.make_room();
    }
}

/// Probes whenever the watch has been silent. A ping would prove only the link, which a balancer
/// can keep up with nothing behind it.
async fn check_liveness(mirrors: &Mirrors, live: &Live, prover: &Prover<'_>) -> Failure {
    let interval = mirrors.settings.probe_interval;
    sleep(WATCH_ACCEPTED_AFTER).await;
    loop {
        if live.staleness() < interval {
            sleep(interval.saturating_sub(live.staleness())).await;
            continue;
        }
        let sent_at = Instant::now();
        // The apiserver itself may wait 3 s for its cache.
        match timeout(interval.max(Duration::from_secs(4)), prover.probe()).await {
            Ok(Ok(_)) => live.note_alive(sent_at),
            // Under overload a new watch would be harder to get than this one is to keep.
            Ok(Err(Failure::Busy(_))) | Err(_)
                if live.staleness() < mirrors.settings.max_staleness / 2 => {}
            Ok(Err(failure)) => return failure,
            Err(_) => return Failure::Transient("a probe went unanswered".into()),
        }
        sleep_until(sent_at + interval).await;
    }
}
