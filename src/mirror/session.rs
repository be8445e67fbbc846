//! Keeping a filled mirror up to date over one connection: its watch, and the checks beside it.

use std::{convert::Infallible, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{
    Live, Mirrors,
    budget::OverBudget,
    freshness::Prover,
    source::{Failure, Source, Watch, watch_lifetime},
    verification::Verifier,
};
use crate::{api::event::Event, upstream::Link};

/// How long a new watch must go without an error to count as accepted.
const WATCH_ACCEPTED_AFTER: Duration = Duration::from_millis(250);

pub struct Session<'a> {
    pub mirrors: &'a Mirrors,
    pub live: &'a Live,
    pub link: &'a Link,
}

impl Session<'_> {
    /// Unless the mirror `is_filled` over this link, nothing proves it fresh until it is verified.
    pub async fn run(&self, watch: Option<Watch>, is_filled: bool) -> Result<Infallible, Failure> {
        let Self { mirrors, live, link } = *self;
        let verifier = Verifier { mirrors, live };
        let is_verified = watch::Sender::new(is_filled);
        let was_fed_by = live.replace_apiserver(link.apiserver().clone());
        let is_watching = watch::Sender::new(false);
        let verify = async {
            // A watch that upstream refuses leads to a fill, which makes a verification needless.
            drop(is_watching.subscribe().wait_for(|watching| *watching).await);
            if !is_filled {
                verifier.after_lost_link(was_fed_by.as_ref().unwrap_or(link.apiserver())).await?;
                is_verified.send_replace(true);
            }
            Err(verifier.periodically(link.apiserver()).await)
        };
        tokio::select! {
            ended = verify => ended,
            ended = self.keep_watching(watch, &is_watching, &is_verified) => ended,
        }
    }

    async fn keep_watching(
        &self,
        mut first: Option<Watch>,
        is_watching: &watch::Sender<bool>,
        is_verified: &watch::Sender<bool>,
    ) -> Result<Infallible, Failure> {
        let Self { mirrors, live, link } = *self;
        let source = Source::new(link, &live.schema);
        let prover = Prover::new(mirrors, live, source);
        loop {
            let mut current = match first.take() {
                Some(watch) => watch,
                None => {
                    // After a restore of etcd, a watch from our revision would be silent, not refused.
                    prover.probe().await?;
                    source.watch(&live.schema, live.revision(), watch_lifetime()).await?
                }
            };
            let check_liveness = async {
                sleep(WATCH_ACCEPTED_AFTER).await;
                is_watching.send_replace(true);
                check_liveness(mirrors, live, &prover).await
            };
            let prove = async {
                drop(is_verified.subscribe().wait_for(|verified| *verified).await);
                prover.serve().await
            };
            // Proofs and probes run only beside an open watch, and are void once it fails.
            tokio::select! {
                ended = follow(mirrors, live, &mut current) => ended?,
                () = live.evicted.cancelled() => return Err(OverBudget.into()),
                failure = check_liveness => return Err(failure),
                failure = prove => return Err(failure),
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
