//! Checking a mirror against the apiservers, and both against etcd.
//!
//! A mirror is only as right as the watch that fed it. If an apiserver's cache misses a deletion, no
//! later event says so, and the object would stay in our answers after that apiserver is gone.
//!
//! So we list the metadata of the collection, from another apiserver if there is one, and compare
//! names, uids and revisions. The list is at exactly the mirror's revision, so that writes in flight
//! are in neither. It may come from a faulty cache itself, so etcd settles each difference.

use std::{future::pending, time::Duration};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde::Serialize;
use strum::IntoEnumIterator;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::{debug, error, warn};

use super::{
    Live, Mirrors,
    follower::backoff,
    source::{Failure, Source},
};
use crate::{
    api::{Revision, object::Key},
    cache::{Blame, Comparison, Difference, Store},
    upstream::{Preference, Target},
};

/// After a lost link, consistent reads wait this long for a verification. Then they are forwarded.
const MAX_WAIT: Duration = Duration::from_secs(8);

/// A re-read that differs from the mirror has one follow, but no sooner than this after the last.
/// Mostly, an object was only being deleted.
const MIN_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Finding {
    Equal,
    MirrorWrong,
    ApiserverWrong,
    /// They differ, and etcd could not say which is right.
    Unsettled,
    Failed,
}

pub type Findings = Family<[(&'static str, &'static str); 1], Counter>;

/// Each series starts at 0, or an alert on its increase would miss the first.
pub fn findings() -> Findings {
    let findings = Findings::default();
    Finding::iter().for_each(|finding| drop(findings.get_or_create(&[("result", finding.into())])));
    findings
}

/// When one mirror was last verified, what came of it, and when it is next due.
pub struct Verifications {
    /// Zero is never.
    interval: Duration,
    findings: Findings,
    last: Mutex<Option<(Instant, Finding, Option<Key>)>>,
    due: watch::Sender<Option<Instant>>,
    /// A re-read asks only the mirror's own apiserver, so it can put the next one off only until then.
    due_at_the_latest: Mutex<Option<Instant>>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub verification: Option<Finding>,
    pub verification_age_seconds: Option<f64>,
    pub differing_object: Option<Key>,
}

impl Verifications {
    pub fn new(interval: Duration, findings: Findings) -> Self {
        Self {
            interval,
            findings,
            last: Mutex::default(),
            due: watch::Sender::default(),
            due_at_the_latest: Mutex::default(),
        }
    }

    /// The mirror has just been filled or verified.
    pub fn start_interval(&self) {
        *self.due_at_the_latest.lock() = self.after_intervals(2.0);
        self.due.send_replace(self.after_intervals(0.75 + fastrand::f64() / 2.0));
    }

    fn after_intervals(&self, count: f64) -> Option<Instant> {
        let time = Duration::try_from_secs_f64(self.interval.as_secs_f64() * count).ok()?;
        Instant::now().checked_add(time).filter(|_| !time.is_zero())
    }

    /// `reread` was asked for after the mirror held `before`.
    pub fn note_reread(&self, before: &Store, reread: &Store) {
        let mut comparison = Comparison::with(before);
        reread.iter().for_each(|object| comparison.push(object));
        if comparison.finish().is_empty() {
            self.due.send_replace(self.after_intervals(1.0).min(*self.due_at_the_latest.lock()));
            return self.record(Finding::Equal, None);
        }
        let soon =
            self.last.lock().as_ref().map_or_else(Instant::now, |(at, ..)| *at + MIN_INTERVAL);
        self.due.send_modify(|due| *due = Some(due.map_or(soon, |due| due.min(soon))));
    }

    pub fn report(&self) -> Report {
        self.last.lock().clone().map_or_else(Report::default, |(at, finding, key)| Report {
            verification: Some(finding),
            verification_age_seconds: Some(at.elapsed().as_secs_f64()),
            differing_object: key,
        })
    }

    fn record(&self, finding: Finding, key: Option<Key>) {
        self.findings.get_or_create(&[("result", finding.into())]).inc();
        *self.last.lock() = Some((Instant::now(), finding, key));
    }

    async fn until_due(&self) {
        let mut due = self.due.subscribe();
        loop {
            let at = *due.borrow_and_update();
            tokio::select! {
                () = async { match at { Some(at) => sleep_until(at).await, None => pending().await } } => return,
                _ = due.changed() => {}
            }
        }
    }
}

/// Verifies one mirror. Its errors end the mirror's session.
pub struct Verifier<'a> {
    pub mirrors: &'a Mirrors,
    pub live: &'a Live,
}

enum Verdict {
    Equal,
    MirrorWrong(Difference),
    ApiserverWrong(Key),
    Unsettled(Key),
}

impl Verifier<'_> {
    /// Tries until it has a verdict. It takes no turn, as callers may be waiting.
    pub async fn after_lost_link(&self, was_fed_by: &Target) -> Result<(), Failure> {
        let attempts = async {
            let mut failures = 0;
            while !self.verify(was_fed_by).await? {
                sleep(backoff(Duration::from_secs(1), failures)).await;
                failures += 1;
            }
            self.live.proofs.set_in_doubt(false);
            Ok(())
        };
        let stop_waiting = async {
            sleep(MAX_WAIT).await;
            self.live.proofs.set_in_doubt(true);
            pending().await
        };
        tokio::select! {
            result = attempts => result,
            never = stop_waiting => never,
        }
    }

    pub async fn periodically(&self, fed_by: &Target) -> Failure {
        loop {
            self.live.verifications.until_due().await;
            let _turn = self.mirrors.verification_turn.lock().await;
            if let Err(failure) = self.verify(fed_by).await {
                return failure;
            }
        }
    }

    /// Returns whether the mirror was found right, as opposed to nothing being found.
    async fn verify(&self, fed_by: &Target) -> Result<bool, Failure> {
        let (finding, key, result) = match self.compare(fed_by).await {
            Ok((Verdict::Equal, _)) => (Finding::Equal, None, Ok(true)),
            Ok((Verdict::ApiserverWrong(key), apiserver)) => {
                warn!(object = ?key, %apiserver, "an apiserver's cache differs from etcd; restart that apiserver");
                (Finding::ApiserverWrong, Some(key), Ok(true))
            }
            Ok((Verdict::MirrorWrong(difference), _)) => {
                error!(object = ?difference.key, "the mirror differs from etcd, so agents must list again");
                (
                    Finding::MirrorWrong,
                    Some(difference.key.clone()),
                    Err(Failure::Wrong(difference)),
                )
            }
            Ok((Verdict::Unsettled(key), apiserver)) => {
                warn!(object = ?key, %apiserver, "the mirror may differ from an apiserver; filling it again");
                (Finding::Unsettled, Some(key), Err(Failure::Unsettled(apiserver)))
            }
            Err(failure) => {
                debug!(%failure, "a verification failed");
                (Finding::Failed, None, Ok(false))
            }
        };
        self.live.verifications.record(finding, key);
        self.live.verifications.start_interval();
        result
    }

    /// With the apiserver that was asked.
    async fn compare(&self, fed_by: &Target) -> Result<(Verdict, Target), Failure> {
        let link = self.mirrors.upstream.link(Preference::Against(fed_by)).await?;
        let source = Source::new(&link, &self.live.schema);
        let ours = self.live.cache().snapshot();
        let (differences, listed_at) =
            match self.differences(source, &ours, Some(ours.revision)).await {
                // The resource has been so quiet that etcd has compacted our revision.
                Err(Failure::Gap(_)) => self.differences(source, &ours, None).await?,
                listed => listed?,
            };
        let mut verdict = Verdict::Equal;
        for difference in differences {
            let stands = || difference.stands_in(self.live.cache().store());
            let blame = match source.version_in_etcd(&difference.key).await {
                Err(Failure::Refused(_)) => None,
                in_etcd => Some(difference.blame(in_etcd?, ours.revision)),
            };
            verdict = match blame {
                Some(Blame::List) => Verdict::ApiserverWrong(difference.key),
                Some(Blame::Store) => Verdict::MirrorWrong(difference),
                Some(Blame::Neither) => continue,
                _ if !stands() => continue,
                Some(Blame::StoreUnlessJustDeleted) if listed_at == ours.revision => {
                    Verdict::MirrorWrong(difference)
                }
                Some(Blame::StoreUnlessJustDeleted) | None => Verdict::Unsettled(difference.key),
            };
            if !matches!(verdict, Verdict::ApiserverWrong(_)) {
                break;
            }
        }
        Ok((verdict, link.apiserver().clone()))
    }

    async fn differences(
        &self,
        source: Source<'_>,
        ours: &Store,
        at: Option<Revision>,
    ) -> Result<(Vec<Difference>, Revision), Failure> {
        let schema = self.live.schema.of_metadata();
        let mut comparison = Comparison::with(ours);
        let take = |object| (comparison.push(&object), 0).1;
        let mut charge = self.mirrors.budget.for_fill();
        let listed_at =
            source.of_metadata().read_pages(&schema, at, take, |bytes| charge.set(bytes)).await?;
        Ok((comparison.finish(), listed_at))
    }
}

/// Refuses a new fill that has the same fault as the mirror that it is to replace.
pub async fn check_refill(
    source: Source<'_>,
    store: &Store,
    fault: &Difference,
) -> Result<(), Failure> {
    if !fault.stands_in(store) {
        return Ok(());
    }
    match fault.blame(source.version_in_etcd(&fault.key).await?, store.revision) {
        Blame::List | Blame::Neither => Ok(()),
        Blame::Store | Blame::StoreUnlessJustDeleted => Err(Failure::Wrong(fault.clone())),
    }
}
