//! What the machine is told, and what it asks for.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::{
    api::{Revision, object::Key},
    cache::Extent,
    mirror::failure::Failure,
    upstream::ConnectionNumber,
};

/// What a reader wants to know.
#[derive(Clone, Copy, Debug)]
pub enum Question {
    /// Does the mirror hold every write that finished before this read arrived?
    Read(ConsistentRead),
    /// Can the mirror be brought up to etcd's present revision?
    CatchUp,
    EtcdRevision,
}

#[derive(Clone, Copy, Debug)]
pub struct ConsistentRead {
    pub kind: ReadKind,
    pub arrived: Instant,
    pub extent: Extent,
    pub max_age: Option<MaxAge>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadKind {
    List {
        /// Its client has lately waited too long for proofs.
        is_in_a_hurry: bool,
    },
    /// A list that `--lone-list-qps` does not let us forward for its cost.
    ListOverTheCap,
    /// It is never forwarded for its cost, because its watch would stay upstream for minutes.
    StreamingList,
}

/// What a rule's `max-age` allows one read.
#[derive(Clone, Copy, Debug)]
pub struct MaxAge {
    pub age: Duration,
    /// When its client last wrote the resource. Whatever the age, the proof must be later.
    pub own_write: Option<Instant>,
}

/// Each [`Question`] gets exactly one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Proven,
    WithinMaxAge,
    /// The apiserver can answer more cheaply or sooner than we can prove.
    Forward,
    NoProof,
    EtcdRevision(Revision),
}

/// What the mirror's task must do, in this order. `R` is the way back to a reader.
#[derive(Debug)]
pub enum Action<R> {
    /// Open a link. The outcome goes to `handle_connected` or `handle_failure`.
    Connect,
    /// Read the whole collection. The outcome goes to `handle_filled` or `handle_failure`.
    Fill,
    /// Close any watch and open another. The outcome goes to `handle_watch_opened` or `handle_failure`.
    OpenWatch {
        after: Revision,
    },
    /// The outcome goes to `handle_probe`.
    Probe(ProbeKind),
    /// The outcome goes to `handle_witness`.
    Witness(WitnessPlan),
    /// The outcome goes to `handle_verification`.
    Verify {
        after_lost_link: bool,
    },
    /// Close the link and abandon all of the above. None of their outcomes may be reported.
    Disconnect(Failure),
    /// Nothing has changed up to this revision that the cache does not hold.
    Advance(Revision),
    /// End the watches with 410, and let callers wait for the next fill.
    GiveUpHistory,
    /// Forward the resource's requests. The first caller after `retry_at` goes to `handle_demand`.
    Drop {
        why: String,
        retry_at: Instant,
    },
    Rule(R, Ruling),
    CountProof(ProofMethod),
}

pub type Actions<R> = VecDeque<Action<R>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum ProofMethod {
    Probe,
    Witness,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    List,
    /// For an apiserver whose watch cache only streaming lists bring up to date.
    StreamingList,
}

#[derive(Clone, Copy, Debug)]
pub struct ProbeAnswer {
    /// etcd's revision, at some time after the probe was sent.
    pub revision: Revision,
    pub connection: ConnectionNumber,
}

#[derive(Clone, Copy, Debug)]
pub struct WitnessPlan {
    pub after: Revision,
    /// It watches until a bookmark at or above this.
    pub target: Revision,
    /// It first asks whether the apiserver's watch cache has reached the target, so that a witness
    /// that cannot succeed fails at once.
    pub checks_watch_cache: bool,
}

/// What a witness saw.
#[derive(Clone, Copy, Debug)]
pub enum Testimony {
    Bookmark {
        revision: Revision,
        last_change: Revision,
    },
    /// The probe has not moved the apiserver's watch cache.
    CacheLags,
    Nothing,
}

#[derive(Clone, Copy, Debug)]
pub struct FillOutcome {
    pub revision: Revision,
    /// When the first page was asked for.
    pub asked_at: Instant,
    /// Readers who hold the mirror as it was before the fill will see the new state.
    pub keeps_readers: bool,
    pub has_streaming_lists: bool,
}

/// What a verification showed about the mirror.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Judgement {
    Right,
    /// It has missed a write to this object.
    Wrong(Key),
    /// It holds an object that etcd no longer has. The deletion was missed, or is on its way.
    Outdated,
    /// An apiserver disagrees with it, and nothing says which is right.
    Disputed,
    Unknown,
}
