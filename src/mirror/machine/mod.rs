//! The one place that decides whether a mirror can be trusted. It has no I/O and no clock.
//!
//! The mirror's task tells it what happened through the `handle_*` methods, does what
//! [`Machine::poll_action`] asks, and calls that again by [`Machine::next_timeout`] at the latest. A seeded
//! simulation drives it in the same way.
//!
//! Everything happens over one link to one apiserver: a fill if need be, then a watch, and beside the watch
//! the probes and witnesses. A [`Failure`] ends the link, and its kind decides how the next one starts:
//!
//! | Failure | What is kept | What follows |
//! |---|---|---|
//! | `Transient`, `Busy` | Everything | A watch from our revision, on any apiserver, and a verification |
//! | `Gap` | The store and the watchers | A fill, whose difference is sent to the watchers |
//! | `Inconsistent`, `Wrong` | Nothing. Watchers get 410 | A fill, for which callers wait |
//! | `Refused`, `Invalid`, `OverBudget`, `TooLarge` | Nothing. Callers are forwarded | A fill, when a caller comes after a pause |
//!
//! A GOAWAY is no failure. The link sends new requests on a new connection, and the watch stays where it is.
//!
//! The obvious design is client-go's reflector over a shared pool of connections. It cannot tell a
//! quiet resource from a dead link, so it would let us serve stale data as fresh. Here a quiet watch counts
//! as alive only while probes are answered on its own connection. The reflector also makes every consumer
//! start over after a 410, which is the stampede that we exist to prevent.

mod messages;
mod prover;
mod retries;
mod schedule;
#[cfg(test)]
mod simulation;
mod waiters;
mod witnesses;

use std::time::Duration;

use tokio::time::Instant;

use self::{messages::Actions, prover::Prover, retries::Retries, schedule::VerificationSchedule};
pub use self::{
    messages::{
        Action, ConsistentRead, FillOutcome, Judgement, MaxAge, ProbeAnswer, ProbeKind,
        ProofMethod, Question, ReadKind, Ruling, Testimony, WitnessPlan,
    },
    witnesses::WITNESS_LIFETIME,
};
use super::failure::Failure;
use crate::{api::Revision, cache::Inconsistent, upstream::ConnectionNumber};

/// Once a lost link has been replaced, reads wait this long for the verification.
const MAX_VERIFICATION_WAIT: Duration = Duration::from_secs(8);

/// The apiserver refuses a watch in its first event, so a new one shows nothing until it is this old.
const WATCH_ACCEPTED_AFTER: Duration = Duration::from_millis(250);

/// A watch that lasts this long clears the record of failures.
const HEALTHY_WATCH: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct MachineSettings {
    pub is_builtin: bool,
    pub probe_interval: Duration,
    pub max_staleness: Duration,
    pub verify_interval: Duration,
}

/// `R` is the way back to a reader.
#[derive(Debug)]
pub struct Machine<R> {
    settings: MachineSettings,
    trust: Trust,
    link: LinkState,
    /// When the watch was last known to be alive.
    alive_at: Instant,
    probed_at: Instant,
    /// There is one at a time, so that all who arrive meanwhile share the next.
    probe_in_flight: Option<SentProbe>,
    prover: Prover<R>,
    verifications: VerificationSchedule,
    retries: Retries,
    actions: Actions<R>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trust {
    /// It holds nothing, and will be filled.
    Empty,
    /// It holds nothing, and is not filled until a caller asks again.
    Dropped,
    /// It has missed changes that no watch can bring, and will be filled again.
    Behind,
    /// An apiserver disagrees with it. Or the one that fed it may be gone, and that one's mistakes must not
    /// outlive it.
    Unverified {
        /// Reads wait for the verification until then. It is set when there is a watch again.
        awaited_until: Option<Instant>,
    },
    /// Only in this state are proofs made.
    Trusted,
}

#[derive(Clone, Copy, Debug)]
enum LinkState {
    Closed {
        /// `None` while the mirror is dropped.
        retry_at: Option<Instant>,
    },
    Connecting,
    Filling,
    OpeningWatch {
        /// The connection of a watch that has just ended long before its time.
        cut_short_on: Option<ConnectionNumber>,
    },
    Watching(OpenWatch),
}

#[derive(Clone, Copy, Debug)]
struct OpenWatch {
    opened_at: Instant,
    connection: ConnectionNumber,
}

#[derive(Clone, Copy, Debug)]
struct SentProbe {
    sent_at: Instant,
    /// The mirror's revision at that time.
    revision: Revision,
    /// Otherwise it only shows that the watch is alive.
    is_for_a_proof: bool,
}

impl<R> Machine<R> {
    pub fn new(settings: MachineSettings, seed: u64, now: Instant) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            settings,
            trust: Trust::Empty,
            link: LinkState::Closed { retry_at: Some(now) },
            alive_at: now,
            probed_at: now,
            probe_in_flight: None,
            prover: Prover::new(settings.is_builtin, rng.u64(..), now),
            verifications: VerificationSchedule::new(settings.verify_interval, rng.fork()),
            retries: Retries::new(&mut rng),
            actions: Actions::new(),
        }
    }

    pub fn alive_at(&self) -> Instant {
        self.alive_at
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<Action<R>> {
        if self.actions.is_empty() {
            self.handle_time(now);
        }
        self.actions.pop_front()
    }

    /// When [`Self::poll_action`] will have more, even if nothing is handled before.
    pub fn next_timeout(&self) -> Option<Instant> {
        let timeouts = [
            self.prover.next_deadline(),
            self.verification_awaited_until().filter(|_| self.prover.next_deadline().is_some()),
            self.connect_due(),
            self.proof_probe_due(),
            self.liveness_probe_due(),
            self.witness_due(),
            self.verification_due(),
        ];
        timeouts.into_iter().flatten().min()
    }

    pub fn handle_question(&mut self, question: Question, reader: R, now: Instant) {
        if !self.holds_objects() || is_due(self.verification_awaited_until(), now) {
            return self.actions.push_back(Action::Rule(reader, Ruling::NoProof));
        }
        self.prover.handle_question(question, reader, now, &mut self.actions);
    }

    /// A caller has asked for a page after the first.
    pub fn handle_later_page(&mut self, now: Instant) {
        self.prover.handle_later_page(now);
    }

    /// A caller wants a mirror that was dropped.
    pub fn handle_demand(&mut self, now: Instant) {
        if self.trust == Trust::Dropped {
            self.trust = Trust::Empty;
            self.link = LinkState::Closed { retry_at: Some(now) };
        }
    }

    /// Another build of the apiserver may have other features, and may write the same objects in other bytes.
    pub fn handle_connected(&mut self, is_another_build: bool) {
        if is_another_build && self.holds_objects() {
            self.trust = Trust::Behind;
        }
        if matches!(self.trust, Trust::Empty | Trust::Behind) {
            self.link = LinkState::Filling;
            self.actions.push_back(Action::Fill);
        } else {
            self.open_watch(None);
        }
    }

    pub fn handle_filled(&mut self, fill: FillOutcome, now: Instant) {
        self.trust = Trust::Trusted;
        self.alive_at = now;
        self.retries.note_fill();
        self.verifications.after_interval(now);
        self.prover.handle_filled(fill, &mut self.actions);
        self.open_watch(None);
    }

    /// `etcd_revision` is from just before. After a restore of etcd, the watch would be silent, not refused.
    pub fn handle_watch_opened(
        &mut self,
        connection: ConnectionNumber,
        etcd_revision: Revision,
        asked_after: Revision,
        now: Instant,
    ) {
        let LinkState::OpeningWatch { cut_short_on } = self.link else { return };
        if etcd_revision < asked_after {
            return self.handle_failure(revision_went_back(), now);
        }
        // An apiserver that shuts down ends its watches and its connections. Behind a balancer, that is
        // the only sign that we now talk to another.
        if cut_short_on.is_some_and(|earlier| earlier != connection) {
            return self.handle_failure(Failure::Transient("its apiserver went away".into()), now);
        }
        self.link = LinkState::Watching(OpenWatch { opened_at: now, connection });
        if let Trust::Unverified { awaited_until } = &mut self.trust {
            awaited_until.get_or_insert(now + MAX_VERIFICATION_WAIT);
        }
    }

    /// The watch has brought the mirror to `revision`, by bookmarks and by that many changes.
    pub fn handle_progress(&mut self, revision: Revision, changes: usize, now: Instant) {
        self.alive_at = now;
        self.prover.handle_progress(revision, changes, now, &mut self.actions);
    }

    /// The events before the failure have brought the mirror to `revision`.
    pub fn handle_broken_watch(&mut self, revision: Revision, failure: Failure, now: Instant) {
        self.prover.handle_lost_link();
        self.prover.handle_progress(revision, 0, now, &mut self.actions);
        self.handle_failure(failure, now);
    }

    /// The watch has ended without an error.
    pub fn handle_watch_end(&mut self, was_cut_short: bool, now: Instant) {
        let LinkState::Watching(watch) = self.link else { return };
        self.note_health_of_watch(now);
        if !was_cut_short {
            return self.open_watch(None);
        }
        if !self.settings.is_builtin {
            // A change of its CRD does this, and may change objects without any event.
            return self.handle_failure(Failure::Gap("upstream ended the watch early"), now);
        }
        // The apiserver also ends a watch whose reader has fallen behind.
        if self.retries.note_failure() {
            return self.open_watch(Some(watch.connection));
        }
        self.handle_failure(Failure::Transient("upstream keeps ending the watch".into()), now);
    }

    pub fn handle_probe(&mut self, answer: Result<ProbeAnswer, Failure>, now: Instant) {
        let Some(probe) = self.probe_in_flight.take() else { return };
        match answer {
            Ok(answer) if answer.revision < probe.revision => {
                self.handle_failure(revision_went_back(), now);
            }
            Ok(answer) => self.handle_probe_answer(probe, answer, now),
            Err(failure) if ends_the_link(&failure) => self.handle_failure(failure, now),
            Err(failure) => {
                self.prover.handle_probe_failure(probe.sent_at, &mut self.actions);
                // Under overload a new watch would be harder to get than this one is to keep.
                if now - self.alive_at >= self.settings.max_staleness / 2 {
                    self.handle_failure(Failure::Busy(failure.to_string()), now);
                }
            }
        }
    }

    pub fn handle_witness(&mut self, testimony: Result<Testimony, Failure>, now: Instant) {
        match testimony {
            Ok(testimony) => self.prover.handle_witness(testimony, now, &mut self.actions),
            Err(failure) if ends_the_link(&failure) => self.handle_failure(failure, now),
            Err(_) => self.prover.handle_witness(Testimony::Nothing, now, &mut self.actions),
        }
    }

    /// The mirror is replaced only on evidence against it.
    pub fn handle_verification(&mut self, judgement: Judgement, now: Instant) {
        match judgement {
            Judgement::Right => {
                self.trust = Trust::Trusted;
                self.verifications.after_interval(now);
            }
            Judgement::Unknown if self.trust == Trust::Trusted => {
                self.verifications.after_interval(now);
            }
            Judgement::Disputed => {
                self.trust = Trust::Unverified { awaited_until: Some(now) };
                self.verifications.after_a_pause(now);
            }
            Judgement::Unknown => self.verifications.after_a_pause(now),
            Judgement::Outdated => {
                self.handle_failure(Failure::Gap("it holds an object that etcd has not"), now);
            }
            Judgement::Wrong(key) => self.handle_failure(Failure::Wrong(key), now),
        }
    }

    pub fn handle_failure(&mut self, failure: Failure, now: Instant) {
        self.note_health_of_watch(now);
        self.probe_in_flight = None;
        self.prover.handle_lost_link();
        let why = failure.to_string();
        let is_first = self.retries.note_failure();
        // A mirror that holds something keeps it for bridging, however long its fills fail.
        let gives_up = self.trust == Trust::Empty && self.retries.note_failed_fill();
        let recovery = Recovery::after(&failure, gives_up, &mut self.retries);
        self.actions.push_back(Action::Disconnect(failure));

        let pause = match recovery {
            Recovery::Drop(pause) => return self.drop_mirror(why, now + pause),
            Recovery::Reconnect if matches!(self.link, LinkState::Filling) => {
                self.retries.before_refill()
            }
            Recovery::Reconnect => {
                self.distrust(is_first, now);
                self.retries.before_reconnect()
            }
            Recovery::Bridge => {
                if self.holds_objects() {
                    self.trust = Trust::Behind;
                }
                self.retries.before_refill()
            }
            Recovery::StartOver => {
                self.give_up_history();
                self.retries.before_refill()
            }
        };
        let retry_at = if is_first { now } else { now + pause };
        self.link = LinkState::Closed { retry_at: Some(retry_at) };
    }

    fn handle_time(&mut self, now: Instant) {
        self.prover.expire_waiters(now, &mut self.actions);
        if is_due(self.verification_awaited_until(), now) {
            self.prover.fail_all(&mut self.actions);
        }
        if is_due(self.connect_due(), now) {
            self.link = LinkState::Connecting;
            self.actions.push_back(Action::Connect);
        }
        if is_due(self.witness_due(), now) {
            self.prover.poll_witness(now, &mut self.actions);
        }
        if is_due(self.proof_probe_due(), now) {
            let kind = self.prover.start_probe(now);
            self.send_probe(kind, true, now);
        }
        if is_due(self.liveness_probe_due(), now) {
            self.send_probe(ProbeKind::List, false, now);
        }
        if is_due(self.verification_due(), now) {
            self.verifications.start();
            let after_lost_link = self.trust != Trust::Trusted;
            self.actions.push_back(Action::Verify { after_lost_link });
        }
    }

    fn handle_probe_answer(&mut self, probe: SentProbe, answer: ProbeAnswer, now: Instant) {
        if probe.is_for_a_proof {
            self.prover.handle_probe_answer(probe.sent_at, answer.revision, now, &mut self.actions);
        }
        let LinkState::Watching(watch) = self.link else { return };
        if answer.connection == watch.connection {
            self.alive_at = self.alive_at.max(probe.sent_at);
            return;
        }
        // After a GOAWAY no probe can vouch for the watch's connection. A watch that shows no life of
        // its own must move to the new one.
        let is_quiet = now >= self.alive_at.max(watch.opened_at) + self.settings.probe_interval;
        if is_quiet {
            self.note_health_of_watch(now);
            self.open_watch(None);
        }
    }

    fn holds_objects(&self) -> bool {
        !matches!(self.trust, Trust::Empty | Trust::Dropped)
    }

    fn watch(&self) -> Option<OpenWatch> {
        match self.link {
            LinkState::Watching(watch) => Some(watch),
            _ => None,
        }
    }

    fn can_prove(&self) -> bool {
        self.trust == Trust::Trusted && self.watch().is_some()
    }

    fn verification_awaited_until(&self) -> Option<Instant> {
        match self.trust {
            Trust::Unverified { awaited_until } => awaited_until,
            _ => None,
        }
    }

    fn connect_due(&self) -> Option<Instant> {
        match self.link {
            LinkState::Closed { retry_at } => retry_at,
            _ => None,
        }
    }

    fn proof_probe_due(&self) -> Option<Instant> {
        self.prover.probe_due().filter(|_| self.can_prove() && self.probe_in_flight.is_none())
    }

    fn witness_due(&self) -> Option<Instant> {
        self.prover.witness_due().filter(|_| self.can_prove())
    }

    /// A ping would prove only the connection, which a balancer can keep up with nothing behind it.
    fn liveness_probe_due(&self) -> Option<Instant> {
        let watch = self.watch().filter(|_| self.probe_in_flight.is_none())?;
        let accepted_at = watch.opened_at + WATCH_ACCEPTED_AFTER;
        let mut quiet_since = self.alive_at;
        if self.probed_at >= watch.opened_at {
            quiet_since = quiet_since.max(self.probed_at);
        }
        Some(accepted_at.max(quiet_since + self.settings.probe_interval))
    }

    /// A watch that upstream refuses leads to a fill, which makes a verification needless.
    fn verification_due(&self) -> Option<Instant> {
        let accepted_at = self.watch()?.opened_at + WATCH_ACCEPTED_AFTER;
        Some(self.verifications.due()?.max(accepted_at))
    }

    fn send_probe(&mut self, kind: ProbeKind, is_for_a_proof: bool, now: Instant) {
        let revision = self.prover.revision();
        self.probe_in_flight = Some(SentProbe { sent_at: now, revision, is_for_a_proof });
        self.probed_at = now;
        self.actions.push_back(Action::Probe(kind));
    }

    fn open_watch(&mut self, cut_short_on: Option<ConnectionNumber>) {
        self.link = LinkState::OpeningWatch { cut_short_on };
        self.actions.push_back(Action::OpenWatch { after: self.prover.revision() });
    }

    fn note_health_of_watch(&mut self, now: Instant) {
        if self.watch().is_some_and(|watch| now >= watch.opened_at + HEALTHY_WATCH) {
            self.retries.note_healthy_watch();
            if self.trust == Trust::Trusted {
                self.verifications.forget_failures();
            }
        }
    }

    /// A link that keeps failing must not have the collection listed each time.
    fn distrust(&mut self, is_first_failure: bool, now: Instant) {
        match self.trust {
            Trust::Trusted => {
                self.trust = Trust::Unverified { awaited_until: None };
                if is_first_failure {
                    self.verifications.at_once(now);
                } else {
                    self.verifications.after_a_pause(now);
                }
            }
            Trust::Unverified { .. } if self.verifications.is_running() => {
                self.verifications.after_a_pause(now);
            }
            _ => {}
        }
    }

    fn give_up_history(&mut self) {
        if self.holds_objects() {
            self.trust = Trust::Empty;
            self.prover.fail_all(&mut self.actions);
            self.actions.push_back(Action::GiveUpHistory);
        }
    }

    fn drop_mirror(&mut self, why: String, retry_at: Instant) {
        self.trust = Trust::Dropped;
        self.link = LinkState::Closed { retry_at: None };
        self.prover.fail_all(&mut self.actions);
        self.actions.push_back(Action::Drop { why, retry_at });
    }
}

/// The rows of the table at the top.
enum Recovery {
    Reconnect,
    Bridge,
    StartOver,
    Drop(Duration),
}

impl Recovery {
    fn after(failure: &Failure, gives_up: bool, retries: &mut Retries) -> Self {
        match failure {
            Failure::OverBudget(_) | Failure::TooLarge { .. } => {
                Self::Drop(retries.after_overflow())
            }
            Failure::Refused(_) | Failure::Invalid(_) => Self::Drop(retries.after_refusal()),
            _ if gives_up => Self::Drop(retries.after_failed_fills()),
            Failure::Transient(_) | Failure::Busy(_) => Self::Reconnect,
            Failure::Gap(_) => Self::Bridge,
            Failure::Inconsistent(_) | Failure::Wrong(_) => Self::StartOver,
        }
    }
}

/// An overloaded apiserver fails one probe or witness, and must not cost us a healthy watch as well.
fn ends_the_link(failure: &Failure) -> bool {
    matches!(failure, Failure::Transient(_) | Failure::Refused(_))
}

fn revision_went_back() -> Failure {
    Inconsistent("etcd's revision went back, as after a restore").into()
}

fn is_due(due: Option<Instant>, now: Instant) -> bool {
    due.is_some_and(|due| due <= now)
}
