//! Proving that the mirror holds every write that finished before some moment.
//!
//! The mirror is complete up to some revision. Whether anything has been written since, only the
//! apiserver can say, and only in answer to a request that was sent after the read arrived. A probe gives
//! etcd's revision at some time after it was sent. Once the mirror has reached that revision, by its own
//! watch or with a witness's help, it holds every write from before the probe was sent. So one instant,
//! `proven_at`, sums up all that is known.
//!
//! A wait ends in one of these ways. Silence is never proof.
//!
//! | What happens | The reader |
//! |---|---|
//! | The mirror reaches the probe's revision | gets the mirror's state |
//! | It does not, and no witness can help | is forwarded, but a streaming list waits for the next witness |
//! | The link is lost | goes on waiting, for the mirror to be verified |
//! | Its probe fails, the mirror is replaced, or time runs out | has no proof |

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{
    messages::{
        Action, Actions, ConsistentRead, FillOutcome, MaxAge, ProbeKind, ProofMethod, Question,
        ReadKind, Ruling, Testimony,
    },
    waiters::{Need, Waiter, Waiters},
    witnesses::Witnesses,
};
use crate::{
    api::Revision,
    mirror::{choice::Situation, costs::Costs},
};

/// The least time between probes. The apiserver asks etcd for progress only every 100 ms, and those
/// who wait for a witness wait much longer anyway.
const BUSY_PROBE_SPACING: Duration = Duration::from_millis(50);
const QUIET_PROBE_SPACING: Duration = Duration::from_millis(200);

/// How long a busy resource is given for the event that passes a probe's revision.
const BUSY_WAIT: Duration = Duration::from_millis(300);

/// Proofs run ahead for this long after the last reader who made that worth while.
const RUN_AHEAD_FOR: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Prover<R> {
    /// The mirror is complete up to here.
    revision: Revision,
    /// The mirror holds every write that finished before this.
    proven_at: Option<Instant>,
    waiters: Waiters<R>,
    /// Oldest first.
    unreached: VecDeque<UnreachedProbe>,
    witnesses: Witnesses,
    costs: Costs,
    probed_at: Instant,
    probe_spacing: Duration,
    probe_kind: ProbeKind,
    has_streaming_lists: bool,
    run_ahead: Option<RunAhead>,
}

/// An answered probe whose revision the mirror has yet to reach.
#[derive(Clone, Copy, Debug)]
struct UnreachedProbe {
    sent_at: Instant,
    revision: Revision,
    needs_witness_at: Instant,
}

/// Under `max-age`, proofs are made every so often though nobody is waiting.
#[derive(Clone, Copy, Debug)]
struct RunAhead {
    period: Duration,
    until: Instant,
}

impl<R> Prover<R> {
    pub fn new(is_builtin: bool, seed: u64, now: Instant) -> Self {
        Self {
            revision: 0,
            proven_at: None,
            waiters: Waiters::new(),
            unreached: VecDeque::new(),
            witnesses: Witnesses::new(seed),
            costs: Costs::new(is_builtin, now),
            probed_at: now,
            probe_spacing: QUIET_PROBE_SPACING,
            probe_kind: ProbeKind::List,
            has_streaming_lists: false,
            run_ahead: None,
        }
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn handle_question(
        &mut self,
        question: Question,
        reader: R,
        now: Instant,
        actions: &mut Actions<R>,
    ) {
        let (arrived, need) = match question {
            Question::Read(read) => match self.rule_at_once(read, now) {
                Some(ruling) => return actions.push_back(Action::Rule(reader, ruling)),
                None => (read.arrived, need_of(read.kind)),
            },
            Question::CatchUp if !self.witnesses.are_usable(now) => {
                return actions.push_back(Action::Rule(reader, Ruling::NoProof));
            }
            Question::CatchUp => (now, Need::ProofOr(Ruling::NoProof)),
            Question::EtcdRevision => (now, Need::EtcdRevision),
        };
        self.note_wanted(now);
        self.waiters.push(Waiter { reader, need, arrived, joined: now });
    }

    pub fn handle_later_page(&mut self, now: Instant) {
        self.costs.note_later_page(now);
    }

    pub fn handle_filled(&mut self, fill: FillOutcome, actions: &mut Actions<R>) {
        if !fill.keeps_readers {
            self.fail_all(actions);
        }
        self.revision = fill.revision;
        self.has_streaming_lists = fill.has_streaming_lists;
        self.prove(fill.asked_at, actions);
    }

    pub fn handle_progress(
        &mut self,
        revision: Revision,
        changes: usize,
        now: Instant,
        actions: &mut Actions<R>,
    ) {
        self.costs.note_events(changes, now);
        self.revision = self.revision.max(revision);
        self.prove_reached_probes(ProofMethod::Probe, actions);
        self.use_bookmark(now, actions);
    }

    pub fn handle_probe_answer(
        &mut self,
        sent_at: Instant,
        revision: Revision,
        now: Instant,
        actions: &mut Actions<R>,
    ) {
        self.waiters.settle(actions, |waiter| {
            let is_answered = waiter.need == Need::EtcdRevision && waiter.arrived < sent_at;
            is_answered.then_some(Ruling::EtcdRevision(revision))
        });
        let needs_witness_at = if self.costs.is_busy(now) { sent_at + BUSY_WAIT } else { now };
        self.unreached.push_back(UnreachedProbe { sent_at, revision, needs_witness_at });
        self.prove_reached_probes(ProofMethod::Probe, actions);
    }

    /// Those whom an earlier probe has answered go on waiting.
    pub fn handle_probe_failure(&mut self, sent_at: Instant, actions: &mut Actions<R>) {
        let answered_until = self.unreached.back().map(|probe| probe.sent_at);
        self.waiters.settle(actions, |waiter| {
            let was_its_probe = answered_until <= Some(waiter.arrived) && waiter.arrived < sent_at;
            was_its_probe.then_some(Ruling::NoProof)
        });
    }

    pub fn handle_witness(&mut self, testimony: Testimony, now: Instant, actions: &mut Actions<R>) {
        let could_stream = self.has_streaming_lists && self.probe_kind == ProbeKind::List;
        match testimony {
            Testimony::Bookmark { revision, last_change } => {
                self.witnesses.note_bookmark(revision, last_change, now);
                self.use_bookmark(now, actions);
            }
            // With `WatchList` on and `ConsistentListFromCache` off, only a streaming list moves the cache.
            Testimony::CacheLags if could_stream => {
                self.probe_kind = ProbeKind::StreamingList;
                self.unreached.clear();
                self.witnesses.start_afresh();
            }
            Testimony::CacheLags | Testimony::Nothing => {
                self.witnesses.close_in_vain(self.revision, now);
            }
        }
    }

    /// What was learned over that link is void. Its waiters need a new probe.
    pub fn handle_lost_link(&mut self) {
        self.unreached.clear();
        self.witnesses.start_afresh();
        self.probe_kind = ProbeKind::List;
    }

    pub fn fail_all(&mut self, actions: &mut Actions<R>) {
        self.waiters.settle(actions, |_| Some(Ruling::NoProof));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiters.next_deadline()
    }

    pub fn expire_waiters(&mut self, now: Instant, actions: &mut Actions<R>) {
        self.waiters.expire(now, actions);
    }

    /// When the next probe is due, once none is in flight.
    pub fn probe_due(&self) -> Option<Instant> {
        let answered_until = self.unreached.back().map(|probe| probe.sent_at);
        let unanswered =
            self.waiters.last_joined().filter(|joined| Some(*joined) >= answered_until);
        let for_waiters = unanswered.map(|joined| {
            // The clock must have moved on, or the probe could not be told from one sent just before.
            let after_them = joined + Duration::from_nanos(1);
            after_them.max(self.probed_at + self.probe_spacing)
        });
        let ahead = self.run_ahead.and_then(|ahead| {
            let due = self.probed_at + ahead.period;
            (due < ahead.until).then_some(due)
        });
        for_waiters.into_iter().chain(ahead).min()
    }

    pub fn start_probe(&mut self, now: Instant) -> ProbeKind {
        self.probed_at = now;
        if self.run_ahead.is_some_and(|ahead| now < ahead.until) {
            self.note_wanted(now);
        }
        self.probe_kind
    }

    /// When [`Self::poll_witness`] has something to do.
    pub fn witness_due(&self) -> Option<Instant> {
        if self.witnesses.is_open() {
            return self.witnesses.deadline();
        }
        self.unreached.front().map(|probe| probe.needs_witness_at)
    }

    pub fn poll_witness(&mut self, now: Instant, actions: &mut Actions<R>) {
        while self.witness_due().is_some_and(|due| due <= now) {
            if self.witnesses.is_open() {
                self.witnesses.close_in_vain(self.revision, now);
            } else if self.witnesses.are_usable(now) {
                self.open_witness(actions);
            } else {
                self.give_up_oldest_probe(actions);
            }
        }
    }

    /// `None` if the read must wait for a proof.
    fn rule_at_once(&mut self, read: ConsistentRead, now: Instant) -> Option<Ruling> {
        if self.proven_at > Some(read.arrived) {
            return Some(Ruling::Proven);
        }
        let cost = self.costs.of_forwarding(read.extent, now);
        if let Some(max_age) = read.max_age {
            self.consider_running_ahead(max_age.age, cost, now);
            if self.is_within(max_age, read.arrived) {
                return Some(Ruling::WithinMaxAge);
            }
        }
        let ReadKind::List { is_in_a_hurry } = read.kind else { return None };
        let situation = Situation {
            cost,
            demand: self.costs.note_list(cost, now),
            is_busy: self.costs.is_busy(now),
            has_witness: self.witnesses.are_usable(now),
            is_in_a_hurry,
        };
        situation.is_better_forwarded().then_some(Ruling::Forward)
    }

    fn is_within(&self, max_age: MaxAge, arrived: Instant) -> bool {
        let Some(proven_at) = self.proven_at else { return false };
        arrived - proven_at <= max_age.age && max_age.own_write < Some(proven_at)
    }

    /// Keeps proofs coming ahead of need, while the reads that they spare would cost more.
    fn consider_running_ahead(&mut self, max_age: Duration, cost: Duration, now: Instant) {
        if !self.witnesses.are_usable(now) && !self.costs.is_busy(now) {
            return;
        }
        // A proof is one period and one wait for a witness old when the next replaces it. That wait is
        // at most 1.35 s, so this keeps a `max-age` of 2.25 s or more without a break.
        let period = max_age.mul_f64(0.4).max(QUIET_PROBE_SPACING);
        let is_worth_it = self.costs.note_read_under_max_age(cost, period, now);
        let has_shorter_period =
            self.run_ahead.is_some_and(|ahead| ahead.period < period && now < ahead.until);
        if is_worth_it && !has_shorter_period {
            self.run_ahead = Some(RunAhead { period, until: now + RUN_AHEAD_FOR });
        }
    }

    fn note_wanted(&mut self, now: Instant) {
        if self.costs.is_busy(now) {
            self.probe_spacing = BUSY_PROBE_SPACING;
        } else {
            self.probe_spacing = QUIET_PROBE_SPACING;
            self.witnesses.note_wanted(now);
        }
    }

    fn open_witness(&mut self, actions: &mut Actions<R>) {
        // With no probe to reach, any bookmark will do.
        let target = self.unreached.back().map_or(0, |probe| probe.revision);
        let plan = self.witnesses.open(self.revision, target);
        actions.push_back(Action::Witness(plan));
    }

    fn use_bookmark(&mut self, now: Instant, actions: &mut Actions<R>) {
        let Some(bookmark) = self.witnesses.take_bookmark(self.revision) else { return };
        self.revision = self.revision.max(bookmark);
        actions.push_back(Action::Advance(bookmark));
        self.prove_reached_probes(ProofMethod::Witness, actions);
        if self.witnesses.are_wanted_steadily(now) {
            self.open_witness(actions);
        }
    }

    fn give_up_oldest_probe(&mut self, actions: &mut Actions<R>) {
        let Some(probe) = self.unreached.pop_front() else { return };
        self.waiters.settle(actions, |waiter| match waiter.need {
            Need::ProofOr(ruling) if waiter.arrived < probe.sent_at => Some(ruling),
            _ => None,
        });
    }

    fn prove_reached_probes(&mut self, method: ProofMethod, actions: &mut Actions<R>) {
        let mut newest = None;
        while let Some(probe) = self.unreached.pop_front_if(|probe| probe.revision <= self.revision)
        {
            newest = Some(probe.sent_at);
        }
        if let Some(sent_at) = newest {
            actions.push_back(Action::CountProof(method));
            self.prove(sent_at, actions);
        }
    }

    /// The mirror now holds every write that finished before `at`.
    fn prove(&mut self, at: Instant, actions: &mut Actions<R>) {
        self.proven_at = Some(at);
        self.waiters.settle(actions, |waiter| {
            let is_proven = waiter.need != Need::EtcdRevision && waiter.arrived < at;
            is_proven.then_some(Ruling::Proven)
        });
    }
}

fn need_of(kind: ReadKind) -> Need {
    match kind {
        ReadKind::List { .. } => Need::ProofOr(Ruling::Forward),
        ReadKind::ListOverTheCap => Need::ProofOr(Ruling::NoProof),
        ReadKind::StreamingList => Need::Proof,
    }
}
