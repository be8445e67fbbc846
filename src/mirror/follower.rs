//! The task that keeps one mirror up to date.
//!
//! The task runs sessions, one after another. A session is everything that happens on one
//! connection to one apiserver: it fills the mirror if need be, and then watches from the mirror's
//! revision. Beside the watch, on the same connection, it runs liveness probes and freshness proofs.
//! Every session ends in a [`Failure`], whose kind decides how the next one starts:
//!
//! | Failure | What is kept | Next session |
//! |---|---|---|
//! | `Transient`, `Busy` | Everything | Watches from our revision, on any apiserver, and verifies the mirror |
//! | `Gap`, `Unsettled` | The store and the watchers | Fills again, and sends watchers the difference |
//! | `Inconsistent` | Nothing. Watchers get 410 | Fills again while callers wait |
//! | `Wrong` | Nothing. Watchers get 410 | The same, from an apiserver that agrees with etcd |
//! | `Refused`, `Invalid`, `OverBudget` | Nothing. Callers are forwarded | Starts when a caller comes after a back-off |
//!
//! The obvious design is client-go's reflector over a shared pool of connections. It cannot tell a
//! quiet resource from a dead link, so it would let us serve stale data as fresh. Here a probe is
//! answered on the watch's own connection, and is void as soon as that watch fails. The reflector
//! also makes every consumer start over after a 410, which is the stampede that we exist to prevent.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::{Instrument, info, info_span, warn};

use super::{
    Mirror, Mirrors, Phase, discovery::apiserver_build, fill::Filler, session::Session,
    source::Failure,
};
use crate::{
    cache::Ending,
    upstream::{Health, Link, Preference, Target},
};

/// A fill that fails this often with the apiserver up is given up, so that callers get its answer.
const MAX_FILL_FAILURES: u32 = 4;

/// A session that lasts this long clears the record of failures.
const HEALTHY_SESSION: Duration = Duration::from_secs(10);

pub(super) async fn run(mirrors: Arc<Mirrors>, mirror: Arc<Mirror>) {
    let span = info_span!("mirror", resource = %mirror.key);
    let mut follower = Follower {
        mirrors: &mirrors,
        mirror: &mirror,
        must_fill: true,
        failures: 0,
        filler: Filler::new(&mirrors, &mirror),
        last_apiserver: None,
        next_apiserver: None,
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
    filler: Filler<'a>,
    last_apiserver: Option<Target>,
    /// The apiserver whose list it is to be filled from.
    next_apiserver: Option<Target>,
    /// The next session starts by reading the whole collection.
    must_fill: bool,
    /// Each counts a run of its kind, and sets a back-off.
    failures: u32,
    drops: u32,
}

impl Follower<'_> {
    async fn run(&mut self) {
        loop {
            self.mirrors.upstream.endpoints.until(Health::Up).await;
            let suspect = self.last_apiserver.as_ref().filter(|_| self.filler.fault.is_some());
            let next = self.next_apiserver.take();
            let preference = suspect
                .map(Preference::Against)
                .or(next.as_ref().map(Preference::For))
                .unwrap_or(Preference::Any);
            let Ok(link) = self.mirrors.upstream.link(preference).await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            self.last_apiserver = Some(link.apiserver().clone());
            let started = Instant::now();
            let Err(failure) = tokio::select! {
                ended = self.session(&link) => ended,
                () = link.until_bettered() => Err(Failure::Transient("its apiserver is not ready".into())),
            };
            drop(link);
            if started.elapsed() > HEALTHY_SESSION && !self.must_fill {
                self.failures = 0;
                self.drops = 0;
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
        let build = apiserver_build(link)
            .await
            .inspect_err(|_| self.filler.failures += u32::from(self.must_fill))?;
        // Another build may have other features, and may write the same objects in other bytes.
        self.must_fill |= build != self.filler.build && self.mirrors.settings.bridge_gaps;
        let (live, watch, is_filled) = match self.mirror.live() {
            Some(live) if !self.must_fill => (live, None, false),
            _ => {
                let (live, watch) = self
                    .filler
                    .fill(link, build)
                    .await
                    .inspect_err(|_| self.filler.failures += 1)?;
                self.must_fill = false;
                (live, watch, true)
            }
        };
        Session { mirrors: self.mirrors, live: &live, link }.run(watch, is_filled).await
    }

    async fn recover(&mut self, failure: Failure) {
        self.failures += 1;
        let given_up =
            self.filler.failures >= MAX_FILL_FAILURES && !self.mirrors.upstream.endpoints.is_down();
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
            Failure::Unsettled(ref other) => {
                (self.must_fill, self.next_apiserver) = (true, Some(other.clone()))
            }
            Failure::Inconsistent(_) => self.give_up_history(),
            Failure::Wrong(ref fault) => {
                self.filler.fault = Some(fault.clone());
                self.give_up_history();
            }
        }
        info!(%failure, "lost the upstream watch");
        if self.failures > 1 {
            sleep(backoff(Duration::from_millis(100), self.failures - 2)).await;
        }
    }

    fn give_up_history(&mut self) {
        if let Some(live) = self.mirror.live() {
            self.filler.lost_history = Some(live.revision());
            self.mirror.fill_wait.start();
            self.reset(Phase::Filling, Ending::Expired);
        }
    }

    /// Forwards the resource's requests, until one arrives after the back-off.
    async fn drop_mirror(&mut self, failure: &Failure, first_pause: Duration) {
        if self.drops == 0 {
            warn!(%failure, "not mirroring; requests are forwarded");
        }
        self.mirrors.metrics.fills.get_or_create(&[("result", "dropped")]).inc();
        let retry_at = Instant::now() + backoff(first_pause, self.drops);
        self.failures = 0;
        self.filler.failures = 0;
        self.drops += 1;
        self.reset(Phase::Dropped { why: failure.to_string().into(), retry_at }, Ending::Clean);
        drop(self.mirror.phase.subscribe().wait_for(|phase| matches!(phase, Phase::Filling)).await);
    }

    fn reset(&mut self, phase: Phase, ending: Ending) {
        self.mirror.enter(phase, ending);
        self.must_fill = true;
    }
}

/// Doubles up to 32 times the first pause, less up to a quarter.
pub(super) fn backoff(first: Duration, attempts: u32) -> Duration {
    (first * (1 << attempts.min(5))).mul_f64(1.0 - fastrand::f64() / 4.0)
}
