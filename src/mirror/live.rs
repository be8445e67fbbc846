//! A filled mirror, as readers see it.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{self, mpsc, oneshot, watch},
    task::spawn_blocking,
    time::{Instant, timeout},
};

use super::{
    budget::Budget,
    machine::{ConsistentRead, MaxAge, Question, ReadKind, Ruling},
    resumes::Resumes,
    settings::MirrorSettings,
};
use crate::{
    api::{Revision, schema::Schema, selector::Selector},
    cache::{BuiltIndex, Cache, Extent, Store},
    limit::{Rate, Waits},
    upstream::Target,
};

/// Enough for a probe and two witnesses.
const MAX_CATCH_UP_TIME: Duration = Duration::from_secs(6);

/// One unbroken history of a resource. A refill that cannot be bridged makes a new one, so a reader
/// that holds this never mixes two schemas or two histories.
///
/// Only the mirror's task changes its objects. Readers lock the cache to take a snapshot or their next
/// changes, and send the task a message for anything else.
pub struct Live {
    pub schema: Arc<Schema>,
    /// `None` if a watch from a revision that we never saw simply gets 410.
    pub resumes: Option<Resumes>,
    pub(super) last_break: Option<Break>,
    pub(super) standing: watch::Sender<Standing>,
    cache: Mutex<Cache>,
    task: mpsc::UnboundedSender<Message>,
    max_staleness: Duration,
    lone_lists: LoneLists,
    /// Held while an index is built.
    indexing: Arc<sync::Mutex<()>>,
}

/// Where a mirror started over, because its history could not be continued.
#[derive(Clone, Copy, Debug)]
pub struct Break {
    pub old_end: Revision,
    pub new_start: Revision,
}

/// What the task tells readers.
#[derive(Clone, Debug)]
pub struct Standing {
    pub revision: Revision,
    /// When the upstream watch was last known to be alive.
    pub alive_at: Instant,
    /// The one that feeds it, or last did.
    pub apiserver: Option<Target>,
}

/// What others tell the task. Each request sends a few at most, so the clients' limits bound the queue.
pub enum Message {
    Ask(Question, Reader),
    LaterPage,
    AddIndex {
        index: BuiltIndex,
        added: oneshot::Sender<()>,
    },
    /// Free what has gone unused.
    Sweep,
}

pub type Reader = oneshot::Sender<Ruling>;

/// A read that must include every write that finished before it arrived.
pub struct FreshRead<'a> {
    pub selector: &'a Selector,
    pub arrived: Instant,
    /// `None` for a streaming list.
    pub list: Option<FreshList<'a>>,
    pub max_age: Option<MaxAge>,
}

#[derive(Clone, Copy)]
pub struct FreshList<'a> {
    pub limit: Option<usize>,
    pub waits: &'a Waits,
}

#[derive(Debug)]
pub enum Proof {
    /// This state includes every write from before the read arrived.
    Strict(Store),
    WithinMaxAge(Store),
    /// The apiserver can answer more cheaply or sooner than we can prove.
    Forward,
    Failed,
}

/// How many lists `--lone-list-qps` lets us forward for their cost.
enum LoneLists {
    Any,
    Limited(Rate),
    None,
}

impl Live {
    pub(super) fn new(
        cache: Cache,
        last_break: Option<Break>,
        settings: &MirrorSettings,
        task: mpsc::UnboundedSender<Message>,
    ) -> Self {
        let max_lasting = settings.max_forwarded_resumes;
        let standing =
            Standing { revision: cache.revision(), alive_at: Instant::now(), apiserver: None };
        Self {
            schema: cache.schema().clone(),
            resumes: (max_lasting > 0).then(|| Resumes::new(max_lasting)),
            last_break,
            standing: watch::Sender::new(standing),
            cache: Mutex::new(cache),
            task,
            max_staleness: settings.max_staleness,
            lone_lists: LoneLists::new(settings.lone_list_qps),
            indexing: Arc::default(),
        }
    }

    pub fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock()
    }

    pub fn revision(&self) -> Revision {
        self.standing.borrow().revision
    }

    pub fn apiserver(&self) -> Option<Target> {
        self.standing.borrow().apiserver.clone()
    }

    /// The time since the upstream watch was last known to be alive.
    pub fn staleness(&self) -> Duration {
        self.standing.borrow().alive_at.elapsed()
    }

    pub fn is_stale(&self) -> bool {
        self.staleness() > self.max_staleness
    }

    pub async fn reached(&self, revision: Revision) {
        let mut standing = self.standing.subscribe();
        // The sender is our own, so this cannot fail.
        let _ = standing.wait_for(|standing| standing.revision >= revision).await;
    }

    /// Asks for the mirror to reach etcd's present revision, whether or not the future is awaited.
    /// It is done when the mirror has, or has failed to.
    pub fn catch_up(&self) -> impl Future<Output = ()> + use<> {
        let ruling = self.ask(Question::CatchUp);
        async move {
            let _ = timeout(MAX_CATCH_UP_TIME, ruling).await;
        }
    }

    /// Whether a watcher at `revision` may hold what was wrong with the history that this one replaced.
    /// It was not connected when the others got 410, and the apiserver would resume it.
    pub async fn is_from_a_lost_history(&self, revision: Revision) -> bool {
        let Some(Break { old_end, new_start }) = self.last_break else { return false };
        if revision < new_start {
            return true;
        }
        // After a restore of etcd, the old history's revisions are ones that etcd has yet to reach.
        let in_old_history = revision.min(old_end);
        if self.revision() >= in_old_history {
            return false;
        }
        // The box keeps this rare wait out of every watch's future.
        let ruling = Box::pin(timeout(MAX_CATCH_UP_TIME, self.ask(Question::EtcdRevision))).await;
        matches!(ruling, Ok(Ruling::EtcdRevision(in_etcd)) if in_etcd < in_old_history)
    }

    /// A caller has asked for a page after the first.
    pub fn note_later_page(&self) {
        self.send(Message::LaterPage);
    }

    pub(super) async fn prove(&self, read: FreshRead<'_>) -> Proof {
        let kind = match read.list {
            Some(list) => ReadKind::List { is_in_a_hurry: list.waits.are_too_long() },
            None => ReadKind::StreamingList,
        };
        let extent = self.extent_of(&read);
        let question =
            ConsistentRead { kind, arrived: read.arrived, extent, max_age: read.max_age };
        let asked_at = Instant::now();
        let mut ruling = self.ask(Question::Read(question)).await;
        if ruling == Ruling::Forward && !self.lone_lists.allow_one() {
            let question = ConsistentRead { kind: ReadKind::ListOverTheCap, ..question };
            ruling = self.ask(Question::Read(question)).await;
        }
        if let Some(list) = read.list {
            list.waits.record(asked_at);
        }
        match ruling {
            Ruling::Proven => Proof::Strict(self.cache().snapshot()),
            Ruling::WithinMaxAge => Proof::WithinMaxAge(self.cache().snapshot()),
            Ruling::Forward => Proof::Forward,
            Ruling::NoProof | Ruling::EtcdRevision(_) => Proof::Failed,
        }
    }

    /// Builds one index that `selector` lacks, if there is room. Only those who lack one wait.
    pub(super) async fn index_for(
        self: &Arc<Self>,
        selector: &Selector,
        client: u64,
        budget: &Budget,
    ) {
        let missing_index = || {
            let missing = self.cache().missing_index(selector, client);
            missing.filter(|missing| budget.has_room_for(missing.max_weight()))
        };
        if missing_index().is_none() {
            return;
        }
        let turn = self.indexing.clone().lock_owned().await;
        // The builder before us may have built this very index.
        let Some(missing) = missing_index() else { return };
        // It is added even if this caller hangs up, so that nobody can have it built over and over.
        let live = self.clone();
        let build = async move {
            let _turn = turn;
            let Ok(index) = spawn_blocking(move || missing.build()).await else { return };
            let (added, is_added) = oneshot::channel();
            live.send(Message::AddIndex { index, added });
            live.reply(is_added).await;
        };
        let _ = tokio::spawn(build).await;
    }

    pub(super) fn send(&self, message: Message) {
        // If this history has been replaced, nobody is listening and nothing needs doing.
        let _ = self.task.send(message);
    }

    fn extent_of(&self, read: &FreshRead<'_>) -> Extent {
        let store = self.cache().snapshot();
        let limit = read.list.and_then(|list| list.limit);
        Extent::of(&store, read.selector, self.schema.namespaced, limit)
    }

    fn ask(&self, question: Question) -> impl Future<Output = Ruling> + use<> {
        let (reader, ruling) = oneshot::channel();
        self.send(Message::Ask(question, reader));
        let ruling = self.reply(ruling);
        async move { ruling.await.unwrap_or(Ruling::NoProof) }
    }

    /// `None` if this history is replaced first. A message that is sent just then may never be dropped.
    fn reply<T>(&self, reply: oneshot::Receiver<T>) -> impl Future<Output = Option<T>> + use<T> {
        let task = self.task.clone();
        async move {
            tokio::select! {
                biased;
                reply = reply => reply.ok(),
                () = task.closed() => None,
            }
        }
    }
}

impl LoneLists {
    fn new(per_second: Option<u32>) -> Self {
        let Some(per_second) = per_second else { return Self::Any };
        Rate::new(per_second.into(), per_second).map_or(Self::None, Self::Limited)
    }

    fn allow_one(&self) -> bool {
        match self {
            Self::Any => true,
            Self::Limited(rate) => rate.take(1).is_ok(),
            Self::None => false,
        }
    }
}
