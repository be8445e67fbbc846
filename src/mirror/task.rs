//! The one task of each mirror. It does what the [`Machine`] asks, and tells it what came of that.

use std::{future::pending, pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, info, info_span, warn};

use super::{
    context::MirrorContext,
    entry::Mirror,
    failure::Failure,
    fill::{FillPlan, Filled, Sequel, fill},
    live::{Break, Live, Message, Reader},
    machine::{Action, FillOutcome, Machine, MachineSettings, ProbeAnswer, Testimony},
    metrics::FillResult,
    requests::{self, Connected, OpenedWatch},
    source::UpstreamWatch,
    verification::{ListVerdict, Verification, verify},
    writer::{Summons, Writer},
};
use crate::{
    api::{Revision, event::Event, schema::WatchList},
    cache::{Cache, Difference, Encoder, Ending},
    limit::Slot,
    upstream::{Link, Preference, Target},
};

/// Keeps the mirror until it expires. Until its first fill, it counts against the client that `started_by` is of.
pub async fn run(context: Arc<MirrorContext>, mirror: Arc<Mirror>, started_by: Option<Slot>) {
    let span = info_span!("mirror", resource = %mirror.key);
    let mut task = MirrorTask::new(context, mirror.clone(), started_by);
    mirror.expired.run_until_cancelled(task.run()).instrument(span).await;
    mirror.set_dropped("it expired", Instant::now());
    task.close_history(Ending::Clean);
}

struct MirrorTask {
    context: Arc<MirrorContext>,
    mirror: Arc<Mirror>,
    machine: Machine<Reader>,
    /// `None` while the mirror holds nothing.
    writer: Option<Writer>,
    link: Option<OpenLink>,
    watch: Option<UpstreamWatch>,
    /// All that is under way over the link.
    jobs: FuturesUnordered<BoxFuture<'static, JobDone>>,
    past: Past,
    started_by: Option<Slot>,
    next_upkeep: Instant,
}

struct OpenLink {
    link: Arc<Link>,
    build: Bytes,
}

/// What later links and fills must know of earlier ones.
#[derive(Default)]
struct Past {
    /// The build of the apiserver that the objects came from.
    build: Bytes,
    /// The apiserver that fed the mirror when it was last known to be right.
    fed_by: Option<Target>,
    /// The last revision of a history that had to be given up, until a new one starts.
    lost_history: Option<Revision>,
    /// What was wrong with that history.
    fault: Option<Difference>,
    /// The apiserver whose list showed that the mirror must be filled again.
    fill_from: Option<Target>,
    last_apiserver: Option<Target>,
    /// Only the first of a run of drops is logged.
    was_dropped: bool,
}

enum JobDone {
    Connected(Connected),
    Filled(Box<Filled>),
    WatchOpened(Box<OpenedWatch>),
    Probed(Result<ProbeAnswer, Failure>),
    Witnessed(Result<Testimony, Failure>),
    Verified(Verification),
    Wanted,
    Failed(Failure),
}

impl MirrorTask {
    fn new(context: Arc<MirrorContext>, mirror: Arc<Mirror>, started_by: Option<Slot>) -> Self {
        let now = Instant::now();
        let settings = MachineSettings {
            is_builtin: mirror.key.resource.is_builtin(),
            probe_interval: context.settings.probe_interval,
            max_staleness: context.settings.max_staleness,
            verify_interval: context.settings.verify_interval,
        };
        Self {
            context,
            mirror,
            machine: Machine::new(settings, fastrand::u64(..), now),
            writer: None,
            link: None,
            watch: None,
            jobs: FuturesUnordered::new(),
            past: Past::default(),
            started_by,
            next_upkeep: now,
        }
    }

    async fn run(&mut self) {
        let mut timer = pin!(sleep_until(self.next_upkeep));
        loop {
            while let Some(action) = self.machine.poll_action(Instant::now()) {
                self.perform(action);
            }
            if let Some(writer) = &self.writer {
                writer.set_alive_at(self.machine.alive_at());
            }
            timer.as_mut().reset(self.next_timeout());
            tokio::select! {
                events = next_events(&mut self.watch) => self.handle_events(events),
                Some(done) = self.jobs.next() => self.handle_job(done),
                summons = next_summons(&mut self.writer) => self.handle_summons(summons),
                () = &mut timer => self.handle_timeout(),
            }
        }
    }

    fn next_timeout(&self) -> Instant {
        let next_wake = self.writer.as_ref().and_then(Writer::next_wake);
        let others = [self.machine.next_timeout(), next_wake];
        others.into_iter().flatten().fold(self.next_upkeep, Instant::min)
    }

    fn perform(&mut self, action: Action<Reader>) {
        let probe_interval = self.context.settings.probe_interval;
        match action {
            Action::Connect => self.connect(),
            Action::Fill => self.fill(),
            Action::OpenWatch { after } => self.open_watch(after),
            Action::Probe(kind) => self.start_beside_watch(move |link, live| async move {
                JobDone::Probed(requests::probe(&link, &live.schema, kind, probe_interval).await)
            }),
            Action::Witness(plan) => self.start_beside_watch(move |link, live| async move {
                JobDone::Witnessed(requests::witness(&link, &live.schema, plan).await)
            }),
            Action::Verify { after_lost_link } => self.verify(after_lost_link),
            Action::Disconnect(failure) => {
                if !self.past.was_dropped {
                    info!(%failure, "lost the upstream watch");
                }
                self.watch = None;
                self.jobs.clear();
                self.link = None;
            }
            Action::Advance(revision) => {
                if let Some(writer) = &mut self.writer {
                    writer.update(|cache| cache.advance(revision));
                }
            }
            Action::GiveUpHistory => {
                self.past.lost_history = self.live().map(|live| live.revision());
                self.mirror.set_filling();
                self.close_history(Ending::Expired);
            }
            Action::Drop { why, retry_at } => self.drop_mirror(&why, retry_at),
            Action::Rule(reader, ruling) => {
                // The reader may have hung up.
                let _ = reader.send(ruling);
            }
            Action::CountProof(method) => self.context.metrics.count_proof(method),
        }
    }

    fn connect(&mut self) {
        let context = self.context.clone();
        let sound = self.past.fill_from.take();
        // If the last fill had the fault too, another apiserver may not.
        let faulty = self.past.last_apiserver.clone().filter(|_| self.past.fault.is_some());
        self.start(async move {
            let preference = match (&sound, &faulty) {
                (Some(sound), _) => Preference::For(sound),
                (None, Some(faulty)) => Preference::Against(faulty),
                (None, None) => Preference::Any,
            };
            let connected = requests::connect(&context.upstream, preference).await;
            connected.map_or_else(JobDone::Failed, JobDone::Connected)
        });
    }

    fn fill(&mut self) {
        let Some(OpenLink { link, build }) = &self.link else { return };
        let plan = FillPlan {
            earlier: self.live().cloned(),
            encoder: if *build == self.past.build { Encoder::Same } else { Encoder::Other },
            fault: self.past.fault.clone(),
        };
        let context = self.context.clone();
        let mirror = self.mirror.clone();
        let link = link.clone();
        self.start(async move {
            match fill(&context, &mirror, &link, plan).await {
                Ok(filled) => JobDone::Filled(Box::new(filled)),
                Err(failure) => JobDone::Failed(failure),
            }
        });
    }

    fn open_watch(&mut self, after: Revision) {
        self.watch = None;
        let Some(build) = self.link.as_ref().map(|open| open.build.clone()) else { return };
        self.start_beside_watch(move |link, live| async move {
            match requests::open_watch(&link, &build, &live.schema, after).await {
                Ok(opened) => JobDone::WatchOpened(Box::new(opened)),
                Err(failure) => JobDone::Failed(failure),
            }
        });
    }

    fn verify(&mut self, after_lost_link: bool) {
        let context = self.context.clone();
        let suspect = self.past.fed_by.clone();
        self.start_beside_watch(move |_, live| async move {
            // After a lost link readers may be waiting, so that one takes no turn.
            let mut _turn = None;
            if !after_lost_link {
                _turn = Some(context.verification_turn.acquire().await);
            }
            JobDone::Verified(verify(&context, &live, suspect.as_ref()).await)
        });
    }

    fn drop_mirror(&mut self, why: &str, retry_at: Instant) {
        if !self.past.was_dropped {
            warn!(failure = why, "not mirroring; requests are forwarded");
        }
        self.past.was_dropped = true;
        self.context.metrics.count_fill(FillResult::Dropped);
        self.mirror.set_dropped(why, retry_at);
        self.close_history(Ending::Clean);
        let mirror = self.mirror.clone();
        self.start(async move {
            mirror.until_wanted().await;
            JobDone::Wanted
        });
    }

    fn handle_events(&mut self, events: Result<Vec<Event>, Failure>) {
        let now = Instant::now();
        let Some(writer) = &mut self.writer else { return };
        if events.as_ref().is_ok_and(Vec::is_empty) {
            let was_cut_short = self.watch.take().is_some_and(|watch| watch.is_cut_short());
            return self.machine.handle_watch_end(was_cut_short, now);
        }
        let applied = events.and_then(|events| writer.apply(events));
        let revision = writer.live.revision();
        match applied {
            Ok(changes) => {
                self.context.metrics.events.inc_by(changes as u64);
                self.machine.handle_progress(revision, changes, now);
            }
            Err(failure) => self.machine.handle_broken_watch(revision, failure, now),
        }
    }

    fn handle_job(&mut self, done: JobDone) {
        let now = Instant::now();
        match done {
            JobDone::Connected(connected) => self.handle_connected(connected),
            JobDone::Filled(filled) => self.handle_filled(*filled),
            JobDone::WatchOpened(opened) => {
                let OpenedWatch { watch, after, etcd_revision } = *opened;
                self.machine.handle_watch_opened(watch.connection, etcd_revision, after, now);
                self.watch = Some(watch);
            }
            JobDone::Probed(answer) => self.machine.handle_probe(answer, now),
            JobDone::Witnessed(testimony) => self.machine.handle_witness(testimony, now),
            JobDone::Verified(verification) => self.handle_verification(verification),
            JobDone::Wanted => self.machine.handle_demand(now),
            JobDone::Failed(failure) => self.machine.handle_failure(failure, now),
        }
    }

    fn handle_connected(&mut self, Connected { link, build }: Connected) {
        let link = Arc::new(link);
        self.past.last_apiserver = Some(link.apiserver().clone());
        if let Some(writer) = &self.writer {
            writer.set_apiserver(link.apiserver().clone());
        }
        // Without bridging, a fill would make every watcher list again.
        let needs_refill = build != self.past.build && self.context.settings.bridge_gaps;
        self.machine.handle_connected(needs_refill);
        self.link = Some(OpenLink { link: link.clone(), build });
        self.start(async move {
            link.until_bettered().await;
            JobDone::Failed(Failure::Transient("its apiserver is not ready".into()))
        });
    }

    fn handle_filled(&mut self, Filled { sequel, asked_at, charge }: Filled) {
        drop(charge);
        let keeps_readers = matches!(sequel, Sequel::Bridged(_));
        let result = match sequel {
            Sequel::Bridged(mut gap) => {
                if let Some(writer) = &mut self.writer {
                    writer.update(|cache| cache.bridge(&mut gap));
                }
                FillResult::Bridged
            }
            Sequel::UnderNewSchema(cache) => {
                // The earlier watches end, and each resumes from the copy's log.
                let last_break = self.live().and_then(|live| live.last_break);
                self.start_history(cache, last_break, Ending::Clean);
                FillResult::Bridged
            }
            Sequel::NewHistory(cache) => self.start_over(cache),
        };
        self.context.metrics.count_fill(result);
        self.started_by = None;

        let (Some(writer), Some(OpenLink { link, build })) = (&self.writer, &self.link) else {
            return;
        };
        writer.set_apiserver(link.apiserver().clone());
        self.past = Past {
            build: build.clone(),
            fed_by: Some(link.apiserver().clone()),
            last_apiserver: Some(link.apiserver().clone()),
            ..Past::default()
        };
        let outcome = FillOutcome {
            revision: writer.live.revision(),
            asked_at,
            keeps_readers,
            has_streaming_lists: writer.live.schema.watch_list != WatchList::Refused,
        };
        self.machine.handle_filled(outcome, Instant::now());
        self.next_upkeep = Instant::now();
    }

    fn handle_verification(&mut self, Verification { verdict, apiserver }: Verification) {
        self.context.metrics.count_verification(verdict.result());
        self.mirror.note_verification(verdict.result(), verdict.differing_object().cloned());
        self.machine.handle_verification(verdict.judgement(), Instant::now());
        match verdict {
            ListVerdict::Equal | ListVerdict::ApiserverWrong(_) => {
                self.past.fed_by = self.past.last_apiserver.clone();
            }
            ListVerdict::MirrorWrong(difference) => {
                self.past.fault = Some(difference);
                self.past.fill_from = apiserver;
            }
            ListVerdict::MirrorOutdated(_) => self.past.fill_from = apiserver,
            ListVerdict::Unsettled(_) | ListVerdict::Failed => {}
        }
    }

    fn handle_summons(&mut self, summons: Summons) {
        let now = Instant::now();
        let Some(writer) = &mut self.writer else { return };
        match summons {
            Summons::Message(Message::Ask(question, reader)) => {
                self.machine.handle_question(question, reader, now);
            }
            Summons::Message(Message::LaterPage) => self.machine.handle_later_page(now),
            Summons::Message(Message::AddIndex { index, added }) => {
                writer.update(|cache| cache.add_index(index));
                let _ = added.send(());
            }
            Summons::Message(Message::Sweep) => writer.sweep(),
            Summons::MemoryIsShort => self.fit_the_budget(),
        }
    }

    /// The machine's own timeouts are met when it is next polled.
    fn handle_timeout(&mut self) {
        let now = Instant::now();
        if self.next_upkeep <= now {
            self.next_upkeep = now + self.context.settings.upkeep_interval();
            self.upkeep();
        } else if let Some(writer) = &mut self.writer {
            writer.wake_watchers();
        }
    }

    fn upkeep(&mut self) {
        if let Some(writer) = &mut self.writer
            && writer.live.is_stale()
        {
            writer.update(Cache::end_watches);
        }
        self.fit_the_budget();
    }

    fn fit_the_budget(&mut self) {
        if let Some(writer) = &mut self.writer
            && let Err(over_budget) = writer.fit_the_budget()
        {
            self.machine.handle_failure(over_budget.into(), Instant::now());
        }
    }

    fn start_over(&mut self, cache: Cache) -> FillResult {
        let mut result = FillResult::New;
        if let Some(old_end) = self.live().map(|live| live.revision()) {
            self.past.lost_history = self.context.settings.bridge_gaps.then_some(old_end);
            result = FillResult::Replaced;
        }
        let new_start = cache.revision();
        let last_break = self.past.lost_history.map(|old_end| Break { old_end, new_start });
        self.start_history(cache, last_break, Ending::Expired);
        result
    }

    /// `ending` is for the watches of the history before.
    fn start_history(&mut self, cache: Cache, last_break: Option<Break>, ending: Ending) {
        // The old one leaves the budget first, or the two together could push out another mirror.
        let old = self.writer.take().map(Writer::retire);
        let writer = Writer::new(cache, last_break, self.context.clone());
        self.mirror.set_live(writer.live.clone());
        self.writer = Some(writer);
        if let Some(old) = old {
            old.close(ending);
        }
    }

    fn close_history(&mut self, ending: Ending) {
        if let Some(writer) = self.writer.take() {
            writer.retire().close(ending);
        }
    }

    fn live(&self) -> Option<&Arc<Live>> {
        self.writer.as_ref().map(|writer| &writer.live)
    }

    fn start(&self, job: impl Future<Output = JobDone> + Send + 'static) {
        self.jobs.push(job.boxed());
    }

    /// The machine asks for these only while there is a link and a filled mirror.
    fn start_beside_watch<F>(&self, job: impl FnOnce(Arc<Link>, Arc<Live>) -> F)
    where
        F: Future<Output = JobDone> + Send + 'static,
    {
        if let (Some(open), Some(live)) = (&self.link, self.live()) {
            self.start(job(open.link.clone(), live.clone()));
        }
    }
}

/// All the events that have arrived, or none if the watch has ended cleanly.
async fn next_events(watch: &mut Option<UpstreamWatch>) -> Result<Vec<Event>, Failure> {
    let Some(watch) = watch else { return pending().await };
    let mut events = Vec::from_iter(watch.next().await?);
    while let Some(event) = watch.next_buffered()? {
        events.push(event);
    }
    Ok(events)
}

async fn next_summons(writer: &mut Option<Writer>) -> Summons {
    match writer {
        Some(writer) => writer.next_summons().await,
        None => pending().await,
    }
}
