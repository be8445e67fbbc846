//! The machine in a simulated cluster, whose every choice comes from one seed.
//!
//! The cluster has writers, readers, an apiserver whose cache can miss a write, and a network that delays,
//! stalls and cuts. The mirror is modelled as the set of writes that it holds, so each ruling can be checked.
//! `LEVEE_SIMULATION_SEEDS` sets how many seeds run, and `LEVEE_SIMULATION_SEED` replays one with its trace.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{waiters::MAX_WAIT, *};
use crate::{
    cache::Extent,
    mirror::budget::OverBudget,
    testing::{millis, seconds},
};

const PROBE_INTERVAL: Duration = seconds(10);
const MAX_AGE: Duration = seconds(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Release {
    Current,
    /// No request moves its watch cache.
    V1_30,
    /// Only streaming lists do.
    V1_30WithWatchList,
}

#[derive(Debug)]
struct EtcdWrite {
    revision: Revision,
    at: Instant,
    /// The apiserver's cache never saw it.
    is_hidden: bool,
    /// Until then, a direct read could have missed it too.
    hidden_until: Option<Instant>,
}

#[derive(Debug)]
struct Asking {
    question: Question,
    asked_at: Instant,
    etcd_revision: Revision,
    is_answered: bool,
}

#[derive(Debug)]
enum Happening {
    /// Something of the cluster's own doing.
    Chance,
    Demand,
    /// A request reaches the apiserver, and later its outcome reaches us.
    Served(Errand),
    Returned(ErrandResult),
    /// The watch brings everything up to this revision.
    Delivery(Revision),
}

#[derive(Clone, Copy, Debug)]
enum Errand {
    Connect,
    Fill { asked_at: Instant },
    Watch { after: Revision },
    Probe(ProbeKind),
    Witness(WitnessPlan),
    Verify { revision: Revision },
}

#[derive(Debug)]
enum ErrandResult {
    Connected,
    Filled { outcome: FillOutcome, writes: BTreeSet<Revision> },
    WatchOpened { after: Revision, etcd_revision: Revision, connection: ConnectionNumber },
    Probed(Result<ProbeAnswer, Failure>),
    Witnessed(Result<Testimony, Failure>),
    Verified(Judgement),
    Failed(Failure),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct SimulationTotals {
    proven: usize,
    within_max_age: usize,
    forwarded: usize,
    unproven: usize,
    witness_proofs: usize,
    goaways: usize,
    moved_watches: usize,
    lost_links: usize,
    verifications: usize,
    wrong_mirrors: usize,
    drops: usize,
}

struct World {
    seed: u64,
    rng: fastrand::Rng,
    started: Instant,
    now: Instant,
    /// By time, and then by the order in which they were planned.
    agenda: BTreeMap<(Instant, usize), Happening>,
    planned: usize,
    chances_left: usize,
    trace: Option<Vec<String>>,
    totals: SimulationTotals,

    machine: Machine<usize>,
    readers: Vec<Asking>,
    waiting: usize,

    release: Release,
    is_builtin: bool,
    /// Otherwise nothing worse than a GOAWAY happens.
    has_faults: bool,
    /// The usual time between two things that the cluster does.
    pace: Duration,
    etcd_revision: Revision,
    /// Only those to the mirror's resource.
    writes: Vec<EtcdWrite>,
    watch_cache: Revision,

    has_link: bool,
    is_stalled: bool,
    connection: ConnectionNumber,
    /// How far the open watch has delivered.
    watch: Option<Revision>,
    last_delivery: Instant,
    /// The writes that the mirror holds, and its revision.
    mirror: Option<(BTreeSet<Revision>, Revision)>,
    needs_verifying: bool,
    unverified_since: Option<Instant>,
}

impl World {
    fn new(seed: u64, keeps_trace: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let now = Instant::now();
        let settings = MachineSettings {
            is_builtin: rng.bool(),
            probe_interval: PROBE_INTERVAL,
            max_staleness: seconds(60),
            verify_interval: seconds([0, 20, 600][rng.usize(..3)]),
        };
        let releases =
            [Release::Current, Release::Current, Release::V1_30, Release::V1_30WithWatchList];
        Self {
            seed,
            started: now,
            now,
            agenda: BTreeMap::new(),
            planned: 0,
            chances_left: 120,
            trace: keeps_trace.then(Vec::new),
            totals: SimulationTotals::default(),
            machine: Machine::new(settings, rng.u64(..), now),
            readers: Vec::new(),
            waiting: 0,
            release: releases[rng.usize(..4)],
            is_builtin: settings.is_builtin,
            has_faults: rng.u8(..4) > 0,
            pace: millis([10, 100, 500, 3000][rng.usize(..4)]),
            etcd_revision: 1,
            writes: Vec::new(),
            watch_cache: 1,
            has_link: false,
            is_stalled: false,
            connection: ConnectionNumber::default(),
            watch: None,
            last_delivery: now,
            mirror: None,
            needs_verifying: false,
            unverified_since: None,
            rng,
        }
    }

    fn run(&mut self) {
        self.plan(Duration::ZERO, Happening::Chance);
        self.run_until("the cluster has done everything", |world| world.chances_left == 0);
        self.has_faults = false;
        self.run_until("every reader has a ruling", |world| world.waiting == 0);

        // Whatever has happened, the mirror comes back by itself and can be proven fresh.
        self.run_until("the mirror is trusted", |world| {
            world.machine.can_prove() && !world.is_stalled && world.agenda.is_empty()
        });
        self.write(false);
        self.ask(self.read(ReadKind::StreamingList, None));
        let proven = self.totals.proven;
        self.run_until("the last reader has a ruling", |world| world.waiting == 0);
        let is_found_wrong = self.mirror.is_none();
        self.check(self.totals.proven > proven || is_found_wrong, "the last read had no proof");
    }

    fn run_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let give_up_at = self.now + seconds(3600);
        loop {
            while let Some(action) = self.machine.poll_action(self.now) {
                self.note(&action);
                self.perform(action);
            }
            let is_overdue = |since| self.now >= since + seconds(8);
            let waits_too_long = self.waiting > 0 && self.unverified_since.is_some_and(is_overdue);
            self.check(!waits_too_long, "a reader waits for a verification for over 8 s");
            if is_done(self) {
                return;
            }
            self.check(self.now < give_up_at, &format!("gave up waiting until {what}"));
            self.step();
        }
    }

    /// The machine is polled only when it has asked for that or something has happened, as in its task.
    fn step(&mut self) {
        let timeout = self.machine.next_timeout();
        self.check(timeout.is_none_or(|due| due > self.now), "the task would spin");
        let next = self.agenda.first_key_value().map(|((at, _), _)| *at);
        let Some(now) = next.into_iter().chain(timeout).min() else {
            return self.check(false, "nothing will ever happen again");
        };
        self.now = now;
        if next == Some(now) {
            let (_, happening) = self.agenda.pop_first().unwrap();
            self.note(&happening);
            match happening {
                Happening::Chance => self.take_a_chance(),
                Happening::Demand => self.machine.handle_demand(now),
                Happening::Served(errand) => self.serve(errand),
                Happening::Returned(reply) => self.report(reply),
                Happening::Delivery(revision) => self.deliver(revision),
            }
        }
    }

    fn take_a_chance(&mut self) {
        self.chances_left -= 1;
        if self.chances_left > 0 {
            let is_at_once = self.rng.u8(..4) == 0;
            let pause = if is_at_once { Duration::ZERO } else { self.up_to(3 * self.pace) };
            self.plan(pause, Happening::Chance);
        }
        match self.rng.u8(..100) {
            0..25 => self.write(false),
            25..42 => self.etcd_revision += 1,
            42..82 => self.ask_something(),
            82..86 => self.send_bookmark(),
            86..90 if self.has_link => {
                self.totals.goaways += 1;
                self.connection = self.connection.next();
            }
            90..92 => self.end_watch(false),
            92..94 if self.has_faults => self.write(true),
            94..100 if self.has_faults && self.has_link => self.break_something(),
            _ => {}
        }
    }

    fn break_something(&mut self) {
        match self.rng.u8(..12) {
            0..4 => {
                self.restart_apiserver();
                self.machine.handle_failure(Failure::Transient("reset".into()), self.now);
            }
            // A shutdown behind a balancer, which shows only in a new connection and an early end.
            4..6 if self.watch.is_some()
                && !self.is_stalled
                && self.is_on_the_current_connection() =>
            {
                self.restart_apiserver();
                self.connection = self.connection.next();
                self.end_watch(true);
            }
            6..8 => self.end_watch(true),
            8 if self.watch.is_some() => self.is_stalled = true,
            9 if self.watch.is_some() => self.machine.handle_failure(Failure::Gap("410"), self.now),
            10 if self.mirror.is_some() => self.machine.handle_failure(OverBudget.into(), self.now),
            _ => {}
        }
    }

    fn is_on_the_current_connection(&self) -> bool {
        self.machine.watch().is_some_and(|watch| watch.connection == self.connection)
    }

    fn restart_apiserver(&mut self) {
        for write in self.writes.iter_mut().filter(|write| write.is_hidden) {
            write.is_hidden = false;
            write.hidden_until = Some(self.now);
        }
        self.watch_cache = self.etcd_revision;
    }

    fn end_watch(&mut self, is_cut_short: bool) {
        if self.watch.is_some() && !self.is_stalled {
            self.close_watch();
            self.machine.handle_watch_end(is_cut_short, self.now);
        }
    }

    fn close_watch(&mut self) {
        self.watch = None;
        self.agenda.retain(|_, happening| !matches!(happening, Happening::Delivery(_)));
    }

    fn write(&mut self, is_hidden: bool) {
        self.etcd_revision += 1;
        let revision = self.etcd_revision;
        self.writes.push(EtcdWrite { revision, at: self.now, is_hidden, hidden_until: None });
        if !is_hidden {
            self.watch_cache = revision;
            self.send_bookmark();
        }
    }

    /// Sends all that the watch cache has, in order, and at times very late.
    fn send_bookmark(&mut self) {
        if self.watch.is_none() || self.is_stalled {
            return;
        }
        let lags = self.has_faults && self.rng.u8(..10) == 0;
        let delay = if lags { self.up_to(seconds(6)) } else { self.latency() };
        self.last_delivery = self.last_delivery.max(self.now + delay);
        self.plan(self.last_delivery - self.now, Happening::Delivery(self.watch_cache));
    }

    fn deliver(&mut self, up_to: Revision) {
        let after = self.watch.unwrap();
        let changes = Vec::from_iter(self.visible_writes(after, up_to));
        self.watch = Some(after.max(up_to));
        let (held, revision) = self.mirror.as_mut().unwrap();
        let goes_back = changes.first().is_some_and(|first| first <= revision);
        held.extend(&changes);
        *revision = up_to.max(*revision);
        self.machine.handle_progress(*revision, changes.len(), self.now);
        self.check(!goes_back, "the mirror was advanced past a change that it lacked");
    }

    fn visible_writes(&self, after: Revision, up_to: Revision) -> impl Iterator<Item = Revision> {
        let visible = self.writes.iter().filter(|write| !write.is_hidden);
        visible.map(|write| write.revision).filter(move |at| after < *at && *at <= up_to)
    }

    fn ask_something(&mut self) {
        let own_write = self.writes.last().map(|write| write.at).filter(|_| self.rng.bool());
        let max_age = (self.rng.u8(..3) == 0).then_some(MaxAge { age: MAX_AGE, own_write });
        let question = match self.rng.u8(..10) {
            0 => Question::CatchUp,
            1 => Question::EtcdRevision,
            2 => self.read(ReadKind::List { is_in_a_hurry: true }, max_age),
            3..6 => self.read(ReadKind::List { is_in_a_hurry: false }, max_age),
            6..8 => self.read(ReadKind::ListOverTheCap, max_age),
            _ => self.read(ReadKind::StreamingList, max_age),
        };
        self.ask(question);
    }

    fn read(&self, kind: ReadKind, max_age: Option<MaxAge>) -> Question {
        let bytes = 4 << 20;
        let extent =
            Extent { page_bytes: bytes, page_is_full: false, range_bytes: bytes, scanned: 0 };
        Question::Read(ConsistentRead { kind, arrived: self.now, extent, max_age })
    }

    fn ask(&mut self, question: Question) {
        self.note(&question);
        self.machine.handle_question(question, self.readers.len(), self.now);
        let etcd_revision = self.etcd_revision;
        self.readers.push(Asking {
            question,
            asked_at: self.now,
            etcd_revision,
            is_answered: false,
        });
        self.waiting += 1;
    }

    fn perform(&mut self, action: Action<usize>) {
        match action {
            Action::Connect => {
                self.has_link = true;
                self.send(Errand::Connect);
            }
            Action::Fill => self.send(Errand::Fill { asked_at: self.now }),
            Action::OpenWatch { after } => {
                self.totals.moved_watches += usize::from(self.watch.is_some());
                self.check(after == self.mirror.as_ref().unwrap().1, "a watch starts elsewhere");
                self.close_watch();
                self.send(Errand::Watch { after });
            }
            Action::Probe(kind) => self.send(Errand::Probe(kind)),
            Action::Witness(plan) => self.send(Errand::Witness(plan)),
            Action::Verify { after_lost_link } => {
                self.totals.verifications += 1;
                self.check(after_lost_link == self.needs_verifying, "a needless verification");
                self.send(Errand::Verify { revision: self.mirror.as_ref().unwrap().1 });
            }
            Action::Disconnect(_) => self.disconnect(),
            Action::Advance(bookmark) => {
                let (_, revision) = self.mirror.as_mut().unwrap();
                *revision = bookmark.max(*revision);
            }
            Action::GiveUpHistory => {
                self.check(self.lacks_a_write(Revision::MAX), "a sound mirror was given up");
                self.forget_mirror();
            }
            Action::Drop { retry_at, .. } => {
                self.totals.drops += 1;
                self.forget_mirror();
                self.plan(retry_at - self.now, Happening::Demand);
            }
            Action::Rule(reader, ruling) => self.judge(reader, ruling),
            Action::CountProof(method) => {
                self.totals.witness_proofs += usize::from(method == ProofMethod::Witness);
            }
        }
    }

    fn disconnect(&mut self) {
        self.totals.lost_links += 1;
        self.has_link = false;
        self.is_stalled = false;
        self.watch = None;
        self.needs_verifying = true;
        if self.machine.trust == Trust::Behind {
            self.unverified_since = None;
        }
        self.agenda.retain(|_, happening| matches!(happening, Happening::Chance));
    }

    fn forget_mirror(&mut self) {
        self.mirror = None;
        self.unverified_since = None;
    }

    fn send(&mut self, errand: Errand) {
        self.check(self.has_link, "a request without a link");
        let delay = match errand {
            // A bookmark comes at one of the next two ticks.
            Errand::Witness(_) => self.up_to(seconds(2)),
            _ => self.latency(),
        };
        self.plan(delay, Happening::Served(errand));
    }

    fn serve(&mut self, errand: Errand) {
        if self.is_stalled || (self.has_faults && self.rng.u8(..12) == 0) {
            return self.fail(errand);
        }
        let mut delay = self.latency();
        let reply = match errand {
            Errand::Connect => ErrandResult::Connected,
            Errand::Fill { asked_at } => {
                delay += self.up_to(self.pace * 5);
                let outcome = FillOutcome {
                    revision: self.etcd_revision,
                    asked_at,
                    keeps_readers: self.mirror.is_some() && self.rng.u8(..4) > 0,
                    has_streaming_lists: self.release != Release::V1_30,
                };
                ErrandResult::Filled {
                    outcome,
                    writes: self.visible_writes(0, Revision::MAX).collect(),
                }
            }
            Errand::Watch { after } => {
                let etcd_revision = self.etcd_revision;
                ErrandResult::WatchOpened { after, etcd_revision, connection: self.connection }
            }
            Errand::Probe(kind) => {
                let moves_cache = match self.release {
                    Release::Current => true,
                    Release::V1_30 => false,
                    Release::V1_30WithWatchList => kind == ProbeKind::StreamingList,
                };
                if moves_cache {
                    self.watch_cache = self.etcd_revision;
                }
                let answer =
                    ProbeAnswer { revision: self.etcd_revision, connection: self.connection };
                ErrandResult::Probed(Ok(answer))
            }
            Errand::Witness(plan) => ErrandResult::Witnessed(Ok(self.testify(plan))),
            Errand::Verify { revision } => {
                delay += self.up_to(self.pace * 5);
                match self.lacks_a_write(revision) {
                    true => ErrandResult::Verified(Judgement::Wrong("object".into())),
                    false => ErrandResult::Verified(Judgement::Right),
                }
            }
        };
        self.plan(delay, Happening::Returned(reply));
    }

    fn testify(&self, plan: WitnessPlan) -> Testimony {
        if self.watch_cache < plan.target && plan.checks_watch_cache {
            return Testimony::CacheLags;
        }
        if self.watch_cache < plan.target || self.watch_cache <= plan.after {
            return Testimony::Nothing;
        }
        let last_change = self.visible_writes(plan.after, self.watch_cache).last();
        Testimony::Bookmark {
            revision: self.watch_cache,
            last_change: last_change.unwrap_or(plan.after),
        }
    }

    /// With an error, or by running into the errand's time limit.
    fn fail(&mut self, errand: Errand) {
        let is_silent = self.is_stalled || self.rng.bool();
        let failure = match self.rng.u8(..20) {
            _ if is_silent => Failure::Busy("silence".into()),
            0 => Failure::Refused("403".into()),
            1..4 => Failure::Gap("410"),
            4..8 => Failure::Transient("reset".into()),
            _ => Failure::Busy("500".into()),
        };
        let (time_limit, reply) = match errand {
            Errand::Probe(_) => (PROBE_INTERVAL, ErrandResult::Probed(Err(failure))),
            Errand::Witness(_) => (WITNESS_LIFETIME, ErrandResult::Witnessed(Err(failure))),
            Errand::Verify { .. } if self.rng.bool() => {
                (seconds(1), ErrandResult::Verified(Judgement::Disputed))
            }
            Errand::Verify { .. } => (seconds(70), ErrandResult::Verified(Judgement::Unknown)),
            _ => (seconds(70), ErrandResult::Failed(failure)),
        };
        let delay = if is_silent { time_limit } else { self.latency() };
        self.plan(delay, Happening::Returned(reply));
    }

    fn report(&mut self, reply: ErrandResult) {
        let now = self.now;
        match reply {
            ErrandResult::Connected => {
                let is_another_build = self.has_faults && self.rng.u8(..10) == 0;
                self.machine.handle_connected(is_another_build);
            }
            ErrandResult::Filled { outcome, writes } => {
                self.mirror = Some((writes, outcome.revision));
                self.needs_verifying = false;
                self.unverified_since = None;
                self.machine.handle_filled(outcome, now);
            }
            ErrandResult::WatchOpened { after, etcd_revision, connection } => {
                self.watch = Some(after);
                self.last_delivery = now;
                self.machine.handle_watch_opened(connection, etcd_revision, after, now);
                if self.needs_verifying && self.machine.watch().is_some() {
                    self.unverified_since.get_or_insert(now);
                }
                self.send_bookmark();
            }
            ErrandResult::Probed(answer) => self.machine.handle_probe(answer, now),
            ErrandResult::Witnessed(testimony) => self.machine.handle_witness(testimony, now),
            ErrandResult::Verified(judgement) => {
                if judgement == Judgement::Right {
                    self.needs_verifying = false;
                    self.unverified_since = None;
                }
                self.needs_verifying |= judgement == Judgement::Disputed;
                self.totals.wrong_mirrors += usize::from(matches!(judgement, Judgement::Wrong(_)));
                self.machine.handle_verification(judgement, now);
            }
            ErrandResult::Failed(failure) => self.machine.handle_failure(failure, now),
        }
        if self.machine.trust == Trust::Behind {
            self.unverified_since = None;
        }
    }

    fn lacks_a_write(&self, up_to: Revision) -> bool {
        let (held, revision) = self.mirror.as_ref().unwrap();
        let mut owed = self.writes.iter().filter(|write| write.revision <= up_to.min(*revision));
        owed.any(|write| !held.contains(&write.revision))
    }

    fn judge(&mut self, reader: usize, ruling: Ruling) {
        let Asking { question, asked_at, etcd_revision, is_answered } = self.readers[reader];
        self.check(!is_answered, "a reader got two rulings");
        self.check(self.now <= asked_at + MAX_WAIT, "a reader was forgotten");
        self.readers[reader].is_answered = true;
        self.waiting -= 1;
        match (question, ruling) {
            (Question::Read(_), Ruling::Proven) => {
                self.totals.proven += 1;
                self.check_holds_writes(asked_at, asked_at);
            }
            (Question::Read(read), Ruling::WithinMaxAge) => {
                self.totals.within_max_age += 1;
                let MaxAge { age, own_write } = read.max_age.unwrap();
                // A write at the very instant of a probe may come just after it.
                let oldest_allowed = asked_at - age - Duration::from_nanos(1);
                self.check_holds_writes(
                    own_write.max(Some(oldest_allowed)).unwrap(),
                    oldest_allowed,
                );
            }
            (Question::Read(read), Ruling::Forward) => {
                self.totals.forwarded += 1;
                self.check(matches!(read.kind, ReadKind::List { .. }), "it may not be forwarded");
            }
            (Question::CatchUp, Ruling::Proven) => {
                self.check(
                    self.mirror.as_ref().unwrap().1 >= etcd_revision,
                    "it has not caught up",
                );
            }
            (Question::EtcdRevision, Ruling::EtcdRevision(found)) => {
                self.check(found >= etcd_revision, "an old revision of etcd");
            }
            (_, Ruling::NoProof) => self.totals.unproven += 1,
            _ => self.check(false, "a ruling that does not fit its question"),
        }
    }

    /// A write is excused if the apiserver still hid it at `read_at`.
    fn check_holds_writes(&self, until: Instant, read_at: Instant) {
        let (held, _) = self.mirror.as_ref().unwrap();
        for write in self.writes.iter().take_while(|write| write.at <= until) {
            let is_excused = write.is_hidden || Some(read_at) <= write.hidden_until;
            if !is_excused && !held.contains(&write.revision) {
                self.check(false, &format!("a read misses {write:?}"));
            }
        }
    }

    fn plan(&mut self, delay: Duration, happening: Happening) {
        self.planned += 1;
        self.agenda.insert((self.now + delay, self.planned), happening);
    }

    /// It is often zero, so that many things happen at one instant.
    fn latency(&mut self) -> Duration {
        if self.rng.bool() { Duration::ZERO } else { self.up_to(millis(40)) }
    }

    fn up_to(&mut self, longest: Duration) -> Duration {
        millis(self.rng.u64(..=longest.as_millis() as u64))
    }

    fn note(&mut self, what: &dyn std::fmt::Debug) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:?} {what:?}", self.now - self.started));
        }
    }

    #[track_caller]
    fn check(&self, holds: bool, fault: &str) {
        if !holds {
            let trace = self.trace.as_deref().unwrap_or_default().join("\n");
            let World { seed, release, is_builtin, .. } = self;
            panic!(
                "{trace}\nLEVEE_SIMULATION_SEED={seed} ({release:?}, built in: {is_builtin}): {fault}"
            );
        }
    }
}

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|number| number.parse().unwrap())
}

#[test]
fn no_read_misses_a_write_and_no_reader_is_forgotten() {
    if let Some(seed) = number_in("LEVEE_SIMULATION_SEED") {
        return World::new(seed, true).run();
    }
    let mut totals = SimulationTotals::default();
    for seed in 0..number_in("LEVEE_SIMULATION_SEEDS").unwrap_or(3000) {
        let mut world = World::new(seed, false);
        world.totals = totals.clone();
        let has_faults = world.has_faults;
        world.run();
        let keeps_its_link = world.totals.lost_links == totals.lost_links;
        world.check(has_faults || keeps_its_link, "a GOAWAY or a timely end cost the link");
        totals = world.totals;
    }
    println!("{totals:?}");
    assert!(!format!("{totals:?}").contains(": 0"), "something never happened: {totals:?}");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let run = |seed| {
        let mut world = World::new(seed, false);
        world.run();
        (world.totals, world.planned, world.now - world.started)
    };
    for seed in 0..20 {
        assert_eq!(run(seed), run(seed));
        assert_ne!(run(seed), run(seed + 1));
    }
}
