//! Agents watch, while objects are updated at a steady rate.

use std::{
    collections::HashMap,
    io::Write,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use flate2::write::MultiGzDecoder;
use http::Method;
use memchr::memmem::Finder;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    AgentTally, Fixture, ObjectKind, Population, Sample, Side, Updates,
    agent::{Agent, AgentRequest, StreamPart},
    fixture::node,
    meter::apiserver_watches,
    progress,
};
use crate::api::{Revision, accept::Encoding, event::Framer, list::Page, parse_revision, protobuf};

/// After the last update, how long agents get to receive what they are owed.
const CATCH_UP: Duration = Duration::from_secs(60);

/// Real agents inflate on their own machines. So ours keep what is compressed, with the time of its
/// arrival, until the updates have ended and nothing has come for this long.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct FanOut {
    pub agents: usize,
    /// Updates a second. At 0, agents only stay connected.
    pub rate: f64,
    pub duration: Duration,
    /// Further watches of each agent, whose selectors are its own and match nothing.
    pub idle_watches: usize,
}

/// An update that the apiserver acknowledged.
#[derive(Clone, Copy, Debug)]
pub(super) struct Update {
    object: usize,
    revision: Revision,
    sent_at: Instant,
}

impl Update {
    /// Whether it goes to an agent that watches the object `own`, or else all of them.
    fn is_selected_by(&self, own: Option<usize>) -> bool {
        own.is_none_or(|own| own == self.object)
    }
}

impl FanOut {
    pub async fn run(self, fixture: &Fixture, side: &Side, objects: &Population) -> Result<Sample> {
        let per_node = objects.kind == ObjectKind::NodePods;
        let nothing = format!("{}?fieldSelector=metadata.name%3Dnone", objects.path);
        let mut agents = side.connect(fixture.tokens(self.agents)?).await?;
        let first = agents.first_mut().context("no agents")?;
        // The first request may start a mirror. Watches start from the state that it then has.
        let any_state = AgentRequest::get(format!("{nothing}&resourceVersion=0"));
        first.fetch(&AgentRequest { accept: objects.kind.accept(), ..any_state }).await?;
        let empty_list = fixture.admin.send(Method::GET, &nothing, None).await?;
        let from = Page::parse(Encoding::Json, &empty_list.body)?.revision;

        // Nothing is sent on this channel. It closes when each agent has dropped its sender.
        let (opened, mut all_opened) = mpsc::channel::<()>(1);
        let all_updates = watch::Sender::new(None);
        let give_up = CancellationToken::new();
        let mut watchers = JoinSet::new();
        for (number, agent) in agents.into_iter().enumerate() {
            let selector = if per_node {
                format!("&fieldSelector=spec.nodeName%3D{}", node(number))
            } else {
                String::new()
            };
            let path = format!(
                "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds=3600{selector}",
                objects.path
            );
            let own = per_node.then_some(number);
            let watcher = WatchingAgent {
                agent,
                path,
                kind: objects.kind,
                own,
                from,
                seen: Vec::new(),
                framer: Framer::new(objects.kind.encoding()),
                inflater: None,
                compressed: Vec::new(),
                tally: AgentTally::default(),
            };
            watchers.spawn(watcher.run(
                number,
                self.idle_watches,
                opened.clone(),
                all_updates.subscribe(),
                give_up.clone(),
            ));
        }
        drop(opened);
        timeout(4 * CATCH_UP, all_opened.recv()).await.context("the watches did not open")?;

        let spread = if per_node { self.agents } else { objects.count };
        let work = async {
            let updates =
                update(fixture, objects, spread, self.rate, sleep(self.duration), &side.name)
                    .await?;
            // Agents that are done keep their connections, so that closing them is not measured.
            let updates = Arc::new(if objects.updates.are_skipped { Vec::new() } else { updates });
            all_updates.send_replace(Some(updates.clone()));
            let mut finished = std::pin::pin!(watchers.join_all());
            let finished = match timeout(CATCH_UP, &mut finished).await {
                Ok(finished) => finished,
                Err(_) => {
                    give_up.cancel();
                    finished.await
                }
            };
            Ok((updates, finished))
        };
        let ((updates, watchers), sample) = side.measure(work).await?;
        // The agents are still watching, and whatever a proxy opened only to start them has ended.
        let apiserver_watches = apiserver_watches(&fixture.admin, &objects.resource).await;
        let tallies = watchers
            .into_iter()
            .map(|watcher| Ok(watcher?.check(&updates)))
            .collect::<Result<_>>()?;
        let workload = format!("fan-out, {}, {}/s", objects.kind.describe(), self.rate);
        Ok(Sample { apiserver_watches, ..sample.tallied(workload, tallies) })
    }
}

/// Updates the first `spread` objects in turn, on schedule whatever becomes of earlier updates.
pub(super) async fn update(
    fixture: &Fixture,
    objects: &Population,
    spread: usize,
    rate: f64,
    until: impl Future,
    who: &str,
) -> Result<Vec<Update>> {
    let started = Instant::now();
    let mut writes = JoinSet::new();
    let bar = indicatif::ProgressBar::new_spinner().with_message(format!("{who}: updating"));
    let schedule = async {
        for number in (0..).take_while(|_| rate > 0.0) {
            sleep_until(started + Duration::from_secs_f64(number as f64 / rate)).await;
            let admin = fixture.admin.clone();
            let object = number % spread.max(1);
            let Updates { method, subresource, body, .. } = objects.updates;
            let path = objects.object_path(object) + subresource;
            let body = body(object);
            writes.spawn(async move {
                let sent_at = Instant::now();
                let written = admin.call(method.clone(), &path, Some(&body)).await?;
                let revision = written["metadata"]["resourceVersion"].as_str();
                let revision = revision.context("no resourceVersion")?.parse()?;
                anyhow::Ok(Update { object, revision, sent_at })
            });
            bar.tick();
        }
        std::future::pending::<()>().await;
    };
    tokio::select! {
        biased;
        _ = until => {}
        () = schedule => {}
    }
    let bar = progress(who, "finishing updates", writes.len());
    let mut updates = Vec::new();
    while let Some(write) = writes.join_next().await {
        updates.push(write??);
        bar.inc(1);
    }
    updates.sort_by_key(|update| update.revision);
    Ok(updates)
}

/// Holds every update that was made, once the last one has been acknowledged.
type AllUpdates = watch::Receiver<Option<Arc<Vec<Update>>>>;

struct WatchingAgent {
    agent: Agent,
    path: String,
    kind: ObjectKind,
    /// The one object that it selects, if not all.
    own: Option<usize>,
    from: Revision,
    seen: Vec<(Revision, Instant)>,
    framer: Framer,
    inflater: Option<MultiGzDecoder<Vec<u8>>>,
    compressed: Vec<(Vec<u8>, Instant)>,
    tally: AgentTally,
}

impl WatchingAgent {
    async fn run(
        mut self,
        number: usize,
        idle: usize,
        opened: mpsc::Sender<()>,
        mut all_updates: AllUpdates,
        give_up: CancellationToken,
    ) -> Result<Self> {
        let accept = self.kind.accept();
        let request = |path| AgentRequest { accept, gzip: true, ..AgentRequest::get(path) };
        let mut idle_paths: HashMap<u32, String> = HashMap::new();
        for i in 0..idle {
            let path = format!(
                "{}&resourceVersion={}&labelSelector=idle%3D{number}-{i}",
                self.path, self.from
            );
            idle_paths.insert(self.agent.start(&request(path.clone())), path);
        }
        let mut main = self.agent.start(&request(self.resume_path()));
        let mut opened = Some(opened);
        let mut unopened = idle + 1;
        let mut last_owed = None;
        let mut pause = None;
        let mut updates_ended =
            std::pin::pin!(async { all_updates.wait_for(Option::is_some).await.ok()?.clone() });
        let mut gave_up = std::pin::pin!(give_up.cancelled());
        while last_owed.is_none_or(|last| self.from < last) {
            let (stream, part) = tokio::select! {
                biased;
                next = self.agent.next() => next?,
                updates = &mut updates_ended, if last_owed.is_none() => {
                    last_owed = Some(self.last_owed(&updates.unwrap_or_default()));
                    continue;
                }
                () = async { sleep(QUIET).await }, if last_owed.is_some() && !self.compressed.is_empty() => {
                    self.inflate()?;
                    continue;
                }
                () = &mut gave_up => break,
            };
            match part {
                StreamPart::Head(head) if head.status == 200 => {
                    self.tally.hits += u64::from(head.hit);
                    if stream == main {
                        self.inflater = head.gzip.then(|| MultiGzDecoder::new(Vec::new()));
                    }
                    unopened = unopened.saturating_sub(1);
                    // Dropping the sender tells the run that all of this agent's watches are open.
                    opened.take_if(|_| unopened == 0);
                }
                StreamPart::Head(head) if head.retry_after.is_some() => pause = head.retry_after,
                StreamPart::Head(head) => bail!("a watch got {}", head.status),
                StreamPart::Data(data) if stream == main && pause.is_none() => {
                    self.tally.bytes += data.len() as u64;
                    match self.inflater {
                        Some(_) => self.compressed.push((data.to_vec(), Instant::now())),
                        None => self.read(&data, Instant::now())?,
                    }
                }
                StreamPart::Data(_) => {}
                // As an informer does, it resumes from its last event.
                StreamPart::End | StreamPart::Reset => {
                    self.tally.retries += 1;
                    sleep(Duration::from_secs(pause.take().unwrap_or(0))).await;
                    if let Some(path) = idle_paths.remove(&stream) {
                        idle_paths.insert(self.agent.start(&request(path.clone())), path);
                    } else if stream == main {
                        self.inflate()?;
                        self.framer = Framer::new(self.kind.encoding());
                        main = self.agent.start(&request(self.resume_path()));
                    }
                }
            }
        }
        self.inflate()?;
        Ok(self)
    }

    fn resume_path(&self) -> String {
        format!("{}&resourceVersion={}", self.path, self.from)
    }

    /// The revision of the last update that it must receive, or 0 if there is none.
    fn last_owed(&self, updates: &[Update]) -> Revision {
        let last = updates.iter().rfind(|update| update.is_selected_by(self.own));
        last.map_or(0, |update| update.revision)
    }

    fn inflate(&mut self) -> Result<()> {
        for (data, arrived) in std::mem::take(&mut self.compressed) {
            let inflater = self.inflater.as_mut().context("no gzip stream")?;
            let started = Instant::now();
            inflater.write_all(&data)?;
            inflater.flush()?;
            self.tally.inflating += started.elapsed();
            let plain = std::mem::take(inflater.get_mut());
            self.read(&plain, arrived)?;
        }
        Ok(())
    }

    fn read(&mut self, data: &[u8], arrived: Instant) -> Result<()> {
        self.framer.push(data);
        while let Some(frame) = self.framer.next_frame()? {
            if let Some(revision) = changed_revision(self.kind.encoding(), &frame)? {
                self.seen.push((revision, arrived));
                self.from = revision;
            }
        }
        Ok(())
    }

    /// Checks that it got each of its updates once, in order, and nothing else.
    fn check(mut self, updates: &[Update]) -> AgentTally {
        let mut seen = self.seen.iter();
        for update in updates.iter().filter(|update| update.is_selected_by(self.own)) {
            match seen.next() {
                Some((revision, at)) if *revision == update.revision => {
                    self.tally.latencies.push(*at - update.sent_at)
                }
                Some(_) => self.tally.wrong += 1,
                None => self.tally.failed += 1,
            }
        }
        self.tally.wrong += seen.len() as u64;
        self.tally
    }
}

/// The revision of an event, unless it is a bookmark.
fn changed_revision(encoding: Encoding, frame: &[u8]) -> Result<Option<Revision>> {
    let kind = match encoding {
        Encoding::Json => frame.get(r#"{"type":""#.len()..).unwrap_or_default(),
        Encoding::Protobuf => protobuf::bytes(frame, &[1])?,
    };
    if kind.starts_with(b"ERROR") {
        bail!("a watch failed: {}", String::from_utf8_lossy(frame).escape_debug());
    }
    if kind.starts_with(b"BOOKMARK") {
        return Ok(None);
    }
    let digits = match encoding {
        Encoding::Json => revision_in_json(frame),
        Encoding::Protobuf => {
            let object = protobuf::envelope(protobuf::bytes(frame, &[2, 1])?)?;
            protobuf::bytes(object, &[2, 1, 6])?
        }
    };
    Ok(parse_revision(digits))
}

/// Searches for the key, because parsing an event would cost us more than it costs to serve it.
fn revision_in_json(frame: &[u8]) -> &[u8] {
    const KEY: &[u8] = br#""resourceVersion":""#;
    static FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(KEY));
    let Some(at) = FINDER.find(frame) else { return &[] };
    frame[at + KEY.len()..].split(|byte| *byte == b'"').next().unwrap_or_default()
}
