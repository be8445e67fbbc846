//! The requests and bytes of the last minute, by kind and by node: what `kube-levee top` shows.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Names, RequestKind, table::KindTable};

const MAX_TICKS: usize = 12;

pub struct Recent {
    tables: Mutex<RecentTables>,
}

struct RecentTables {
    kinds: KindTable<RecentRow>,
    nodes: KindTable<RecentRow>,
    /// When the totals were noted, newest first. At first, the oldest is when counting began.
    ticks: VecDeque<Instant>,
}

#[derive(Default)]
struct RecentRow {
    /// Open responses share it, so that they count their bytes without a lock.
    totals: Arc<Counts<AtomicU64>>,
    /// The totals at each tick since the row was made, newest first.
    history: VecDeque<Counts<u64>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts<T> {
    pub hits: T,
    pub forwarded: T,
    /// Requests that the proxy itself refused, for any reason.
    pub shed: T,
    /// The size of response bodies, as they were sent.
    pub bytes: T,
}

/// Where one request is counted: its kind, and its node.
pub struct Tally {
    of_kind: Arc<Counts<AtomicU64>>,
    of_node: Arc<Counts<AtomicU64>>,
}

/// Rates, each for one second. The busiest rows come first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TrafficRates {
    /// How long a time the rates cover.
    pub seconds: f64,
    pub rows: Vec<KindRates>,
    pub nodes: Vec<NodeRates>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct KindRates {
    #[serde(flatten)]
    pub kind: RequestKind,
    #[serde(flatten)]
    pub rates: Counts<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeRates {
    /// The node's name, or its address if the caller's credential names no node.
    pub node: String,
    #[serde(flatten)]
    pub rates: Counts<f64>,
}

impl Recent {
    /// How often [`Self::tick`] must be called.
    pub const TICK: Duration = Duration::from_secs(5);
    pub const MAX_WINDOW: Duration = Self::TICK.saturating_mul(MAX_TICKS as u32);

    pub fn new(now: Instant) -> Self {
        let tables = RecentTables {
            kinds: KindTable::default(),
            nodes: KindTable::default(),
            ticks: [now].into(),
        };
        Self { tables: Mutex::new(tables) }
    }

    pub fn tally(&self, names: Names<'_>, node: &str) -> Tally {
        let RecentTables { kinds, nodes, .. } = &mut *self.tables.lock();
        let (_, of_kind) = kinds.row(names);
        let (_, of_node) = nodes.row(Names::only(node));
        Tally { of_kind: of_kind.totals.clone(), of_node: of_node.totals.clone() }
    }

    /// Notes the totals, and forgets the rows that have been idle for the whole window.
    pub fn tick(&self, now: Instant) {
        let RecentTables { kinds, nodes, ticks } = &mut *self.tables.lock();
        ticks.truncate(MAX_TICKS - 1);
        ticks.push_front(now);
        for table in [kinds, nodes] {
            table.retain(|row| {
                let is_open = Arc::strong_count(&row.totals) > 1;
                let totals = row.read();
                row.history.truncate(MAX_TICKS - 1);
                row.history.push_front(totals);
                let was_idle = row.history.get(MAX_TICKS - 1) == Some(&totals);
                is_open || !was_idle
            });
        }
    }

    /// The rates since the oldest tick that is within `window`.
    pub fn report(&self, window: Duration, now: Instant) -> TrafficRates {
        let RecentTables { kinds, nodes, ticks } = &*self.tables.lock();
        let at = ticks.iter().rposition(|tick| now - *tick <= window).unwrap_or(0);
        let seconds = ticks.get(at).map_or(0.0, |tick| (now - *tick).as_secs_f64()).max(1.0);
        let rates = |(kind, row): &(RequestKind, RecentRow)| {
            let totals = row.read();
            let then = row.history.get(at).copied().unwrap_or_default();
            if totals == then {
                return None;
            }
            let rates = totals.zip(then, |now, then| (now - then) as f64 / seconds);
            Some((kind.clone(), rates))
        };
        let nodes = nodes.iter().filter_map(rates).map(|(kind, rates)| (kind.user, rates));
        TrafficRates::new(seconds, kinds.iter().filter_map(rates), nodes)
    }
}

impl RecentRow {
    fn read(&self) -> Counts<u64> {
        Counts {
            hits: self.totals.hits.load(Relaxed),
            forwarded: self.totals.forwarded.load(Relaxed),
            shed: self.totals.shed.load(Relaxed),
            bytes: self.totals.bytes.load(Relaxed),
        }
    }
}

impl Tally {
    pub fn add(&self, which: impl Fn(&Counts<AtomicU64>) -> &AtomicU64, amount: usize) {
        for counts in [&self.of_kind, &self.of_node] {
            which(counts).fetch_add(amount as u64, Relaxed);
        }
    }
}

impl<T> Counts<T> {
    fn zip<U>(self, other: Self, combine: impl Fn(T, T) -> U) -> Counts<U> {
        Counts {
            hits: combine(self.hits, other.hits),
            forwarded: combine(self.forwarded, other.forwarded),
            shed: combine(self.shed, other.shed),
            bytes: combine(self.bytes, other.bytes),
        }
    }
}

impl Counts<f64> {
    pub fn requests(&self) -> f64 {
        self.hits + self.forwarded + self.shed
    }
}

impl TrafficRates {
    /// The rates of several replicas together.
    pub fn sum(reports: Vec<Self>) -> Self {
        let seconds = reports.iter().map(|report| report.seconds).fold(0.0, f64::max);
        let mut rows = Vec::new();
        let mut nodes = Vec::new();
        for report in reports {
            rows.extend(report.rows.into_iter().map(|row| (row.kind, row.rates)));
            nodes.extend(report.nodes.into_iter().map(|row| (row.node, row.rates)));
        }
        Self::new(seconds, rows.into_iter(), nodes.into_iter())
    }

    pub fn first(mut self, count: usize) -> Self {
        self.rows.truncate(count);
        self.nodes.truncate(count);
        self
    }

    fn new(
        seconds: f64,
        rows: impl Iterator<Item = (RequestKind, Counts<f64>)>,
        nodes: impl Iterator<Item = (String, Counts<f64>)>,
    ) -> Self {
        Self {
            seconds,
            rows: busiest_first(rows).map(|(kind, rates)| KindRates { kind, rates }).collect(),
            nodes: busiest_first(nodes).map(|(node, rates)| NodeRates { node, rates }).collect(),
        }
    }
}

/// Sums the rates of equal keys. A watch is all bytes, so 100 KB weigh as much as a request.
fn busiest_first<K: Ord>(
    rows: impl Iterator<Item = (K, Counts<f64>)>,
) -> impl Iterator<Item = (K, Counts<f64>)> {
    let mut sums = BTreeMap::<K, Counts<f64>>::new();
    for (key, rates) in rows {
        let sum = sums.entry(key).or_default();
        *sum = sum.zip(rates, |a, b| a + b);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, rates)| Reverse((rates.requests() * 1e5 + rates.bytes) as u64));
    sums.into_iter()
}
