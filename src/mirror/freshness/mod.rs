//! Answering a consistent read, which must include every write that finished before it arrived.
//!
//! The mirror is complete up to some revision. Whether anything has been written since, only the
//! apiserver can say, and only in answer to a request that was sent after the read arrived. There
//! are four ways to get that answer (see [`Way`]), and [`choose`] picks one for each read by cost.
//!
//! A probe gives etcd's revision at some time after it was sent. Once the mirror has reached that
//! revision, by its own watch or with a witness's help, it holds every write from before the probe
//! was sent. So one instant, [`Outcome::proven_at`], sums up all that is known. A caller waits until
//! it passes the caller's own arrival, or under `max-age`, is content if it is recent enough.
//!
//! Waiting ends in one of these ways. Silence is never proof.
//!
//! | What happens | The caller |
//! |---|---|
//! | The mirror reaches the probe's revision | gets the mirror's state |
//! | A busy resource falls quiet, or a witness shows nothing | chooses again without that way |
//! | Its batch is re-read | gets that state, and the mirror stays where it is |
//! | Its batch is too small to be worth a re-read | is forwarded |
//! | The session with upstream ends | goes on waiting, for the next session to verify the mirror |
//! | Upstream answers with an error, or time runs out | has no proof |

mod batches;
mod choice;
mod costs;
mod prover;
mod wanted;
mod witness;

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

pub(super) use self::prover::Prover;
use self::{
    batches::{BatchResult, Batches},
    wanted::Wanted,
    witness::WitnessRecord,
};
pub use self::{
    choice::{Situation, Way, choose, gathering_time},
    costs::{Costs, PROOF},
};
use super::{Live, Settings};
use crate::{
    api::{Revision, schema::Schema, selector::Selector},
    cache::{Extent, Store},
    limit::{Rate, Waits},
};

/// How long a busy resource is given for the probe, and for the event that passes its revision.
const BUSY_WAIT: Duration = Duration::from_millis(300);

/// A probe, and two witnesses.
const MAX_CATCH_UP_TIME: Duration = Duration::from_secs(6);

/// A read that needs proof.
pub struct ConsistentRead<'a> {
    pub selector: &'a Selector,
    pub arrived: Instant,
    /// `None` for a watch, which is never forwarded for this: it would stay upstream for minutes.
    pub list: Option<ConsistentList<'a>>,
    pub max_age: Option<MaxAge>,
}

#[derive(Clone, Copy)]
pub struct ConsistentList<'a> {
    pub limit: Option<usize>,
    pub waits: &'a Waits,
}

/// What a rule's `max-age` allows one read.
#[derive(Clone, Copy, Debug)]
pub struct MaxAge {
    pub age: Duration,
    /// When its client last wrote the resource. Whatever the age, the proof must be later.
    pub own_write: Option<Instant>,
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

/// What callers and a mirror's [`Prover`] tell each other.
pub(super) struct Proofs {
    costs: Mutex<Costs>,
    wanted: watch::Sender<Wanted>,
    outcome: watch::Sender<Outcome>,
    batches: Batches,
    read_arrived: Notify,
    /// `--lone-list-qps`
    forwarding: Forwarding,
    max_reread: Option<Duration>,
}

enum Forwarding {
    Unlimited,
    Limited(Rate),
    Never,
}

#[derive(Clone, Copy, Debug)]
struct Outcome {
    /// The mirror includes every write that finished before this.
    proven_at: Instant,
    /// When the last probe that was answered was sent, and the last that failed.
    probed_at: Option<Instant>,
    probe_failed_at: Option<Instant>,
    /// What the last answered probe found.
    etcd_revision: Revision,
    witness: WitnessRecord,
    /// The mirror must be verified, and that is taking too long to wait for.
    in_doubt: bool,
    closed: bool,
}

/// How a wait for the mirror ended.
enum Waited {
    Proven,
    WitnessFailed,
    Failed,
}

impl Proofs {
    /// `filled_at` is when the mirror's fill was asked for.
    pub fn new(schema: &Schema, filled_at: Instant, settings: &Settings) -> Self {
        let outcome = Outcome {
            proven_at: filled_at,
            probed_at: None,
            probe_failed_at: None,
            witness: WitnessRecord::default(),
            etcd_revision: 0,
            in_doubt: false,
            closed: false,
        };
        let limited =
            |qps: u32| Rate::new(qps.into(), qps).map_or(Forwarding::Never, Forwarding::Limited);
        Self {
            costs: Mutex::new(Costs::new(schema.resource.is_builtin(), filled_at)),
            wanted: watch::Sender::default(),
            outcome: watch::Sender::new(outcome),
            batches: Batches::default(),
            read_arrived: Notify::new(),
            forwarding: settings.lone_list_qps.map_or(Forwarding::Unlimited, limited),
            max_reread: settings.max_reread_time,
        }
    }

    pub fn costs(&self) -> MutexGuard<'_, Costs> {
        self.costs.lock()
    }

    /// The mirror now includes every write that finished before `at`.
    pub fn note_proven(&self, at: Instant) {
        self.outcome.send_modify(|outcome| outcome.proven_at = outcome.proven_at.max(at));
    }

    pub fn set_in_doubt(&self, in_doubt: bool) {
        self.outcome.send_modify(|outcome| outcome.in_doubt = in_doubt);
    }

    pub fn close(&self) {
        self.outcome.send_modify(|outcome| outcome.closed = true);
        self.batches.close();
    }

    fn outcome(&self) -> Outcome {
        *self.outcome.borrow()
    }

    fn may_forward(&self) -> bool {
        match &self.forwarding {
            Forwarding::Unlimited => true,
            Forwarding::Limited(rate) => rate.take(1).is_ok(),
            Forwarding::Never => false,
        }
    }

    /// Counts a read's cost as demand, and says what else there is to choose by.
    fn situation(&self, read: &ConsistentRead<'_>, cost: Duration, store: &Store) -> Situation {
        let witness = self.outcome().witness;
        let now = Instant::now();
        let mut costs = self.costs();
        let situation = Situation {
            forward: read.list.map(|_| cost),
            reread: costs.of_reading(store.objects_weight(), now),
            demand: costs.demand.per_second(now),
            demand_without_witness: costs.demand_without_witness.per_second(now),
            busy: costs.is_busy(now),
            has_witness: witness.works(now),
            in_a_hurry: read.list.is_some_and(|list| list.waits.are_too_long()),
            max_reread: self.max_reread,
        };
        if read.list.is_some() {
            costs.demand.add(cost.as_secs_f64(), now);
            if situation.in_a_hurry || !situation.has_witness {
                costs.demand_without_witness.add(cost.as_secs_f64(), now);
            }
        }
        situation
    }

    /// Keeps proofs coming ahead of need, while the reads that they spare would cost more.
    fn run_ahead(&self, max_age: Duration, cost: Duration) {
        let period = Wanted::period_for(max_age);
        let now = Instant::now();
        let demand = {
            let demand = &mut self.costs().demand_under_max_age;
            demand.add(cost.as_secs_f64(), now);
            demand.per_second(now)
        };
        if demand > PROOF.div_duration_f64(period) {
            self.wanted.send_modify(|wanted| wanted.run_ahead(period, now));
        }
    }

    /// Asks for a probe that is sent after `since`, whether or not the future is awaited.
    fn wait(&self, since: Instant, witness: bool) -> impl Future<Output = Waited> + use<> {
        let mut outcome = self.outcome.subscribe();
        let failures = self.outcome().witness.failures();
        self.wanted.send_modify(|wanted| wanted.ask(since, witness));
        let ended = move |outcome: &Outcome| match outcome {
            Outcome { closed: true, .. } | Outcome { in_doubt: true, .. } => Some(Waited::Failed),
            _ if outcome.proven_at > since => Some(Waited::Proven),
            _ if outcome.probe_failed_at > Some(since) && outcome.probed_at <= Some(since) => {
                Some(Waited::Failed)
            }
            _ if witness && outcome.witness.failures() > failures => Some(Waited::WitnessFailed),
            _ => None,
        };
        async move {
            let outcome = outcome.wait_for(|outcome| ended(outcome).is_some()).await;
            outcome.ok().and_then(|outcome| ended(&outcome)).unwrap_or(Waited::Failed)
        }
    }
}

impl Live {
    /// It may wait for as long as upstream is silent, so the caller sets a time limit.
    pub async fn prove(&self, read: ConsistentRead<'_>) -> Proof {
        let proofs = &self.proofs;
        let now = Instant::now();
        let snapshot = || self.cache().snapshot();
        // In this order, so that the state is at least as recent as the proof.
        let Outcome { proven_at, witness, in_doubt, closed, .. } = proofs.outcome();
        let store = snapshot();
        if closed || in_doubt {
            return Proof::Failed;
        }
        if proven_at > read.arrived {
            return Proof::Strict(store);
        }
        proofs.read_arrived.notify_one();
        let limit = read.list.and_then(|list| list.limit);
        let extent = Extent::of(&store, read.selector, self.schema.namespaced, limit);
        let cost = proofs.costs().of_forwarding(extent, witness.lists_read_etcd, now);
        if let Some(MaxAge { age, own_write }) = read.max_age {
            if witness.works(now) || proofs.costs().is_busy(now) {
                proofs.run_ahead(age, cost);
            }
            if read.arrived - proven_at <= age && own_write < Some(proven_at) {
                return Proof::WithinMaxAge(store);
            }
        }
        let mut situation = proofs.situation(&read, cost, &store);
        drop(store);

        loop {
            let waited = match choose(situation) {
                Way::Forward if proofs.may_forward() => return Proof::Forward,
                Way::Forward => {
                    situation.forward = None;
                    continue;
                }
                Way::Probe => match timeout(BUSY_WAIT, proofs.wait(read.arrived, false)).await {
                    Ok(waited) => waited,
                    Err(_) => {
                        situation.busy = false;
                        continue;
                    }
                },
                Way::Witness => {
                    let waited = proofs.wait(read.arrived, true).await;
                    read.list.inspect(|list| list.waits.record(read.arrived));
                    waited
                }
                Way::Reread => match proofs.batches.join(situation.forward).await {
                    BatchResult::Reread(store) => return Proof::Strict(store),
                    BatchResult::Reached => Waited::Proven,
                    BatchResult::Forward if proofs.may_forward() => return Proof::Forward,
                    BatchResult::Forward => {
                        situation.forward = None;
                        continue;
                    }
                    BatchResult::Failed => Waited::Failed,
                },
            };
            match waited {
                Waited::Proven => return Proof::Strict(snapshot()),
                Waited::WitnessFailed => {
                    situation.has_witness = false;
                    situation.demand_without_witness = situation.demand;
                }
                Waited::Failed => return Proof::Failed,
            }
        }
    }

    /// Asks for the mirror to reach etcd's present revision, whether or not the future is awaited.
    /// It is done when the mirror has, or has failed to.
    pub fn catch_up(&self) -> impl Future<Output = ()> + use<> {
        let witness = self.proofs.outcome().witness;
        let now = Instant::now();
        let wait = witness.works(now).then(|| self.proofs.wait(now, true));
        async move {
            if let Some(wait) = wait {
                drop(timeout(MAX_CATCH_UP_TIME, wait).await);
            }
        }
    }

    /// etcd's revision at some time from now on, unless the probe fails.
    pub async fn etcd_revision(&self) -> Option<Revision> {
        let now = Instant::now();
        let mut outcome = self.proofs.outcome.subscribe();
        self.proofs.wanted.send_modify(|wanted| wanted.ask(now, false));
        let probed = outcome.wait_for(|outcome| outcome.probed_at > Some(now));
        Some(timeout(MAX_CATCH_UP_TIME, probed).await.ok()?.ok()?.etcd_revision)
    }

    /// A caller has asked for a page after the first.
    pub fn note_later_page(&self) {
        self.proofs.costs().note_later_page(Instant::now());
    }
}
