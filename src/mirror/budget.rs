//! How `--max-cache-bytes` is shared out.
//!
//! The shares are fixed, so that history or segments can never crowd out a store: five eighths for
//! stores, and one each for logs, retained snapshots and list segments.
//!
//! Each mirror reports what it holds to one ledger. When a share is exceeded, the ledger tells every mirror,
//! and each gives up its own part.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;

#[derive(Clone, Debug)]
pub struct Budget {
    eighth: usize,
    max_history_bytes: usize,
    ledger: Arc<Mutex<Ledger>>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "it does not fit in the memory budget; raise --max-cache-bytes, or leave it out with --no-cache"
)]
pub struct OverBudget;

/// What one mirror holds, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holding {
    pub objects: usize,
    pub indexes: usize,
    pub log: usize,
    /// What it has lately added to its log.
    pub log_demand: usize,
}

/// What one mirror may keep.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// Its log may be longer, until `are_logs_full`.
    pub log: usize,
    pub snapshots: usize,
    pub are_logs_full: bool,
    /// It must give up what can be made again: its indexes, and its net changes for resuming watches.
    pub are_stores_full: bool,
}

/// One mirror's line in the ledger, which is struck out when this is dropped.
#[derive(Debug)]
pub struct Account {
    budget: Budget,
    line: usize,
    pressure: Arc<Notify>,
}

/// What has been read from upstream and is in no mirror. It is given back when this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Budget,
    purpose: Purpose,
    bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A fill or a verification.
    List,
    /// Net changes for resuming watches, which give way to a list.
    NetChanges,
}

#[derive(Debug, Default)]
struct Ledger {
    lines: Slab<LedgerLine>,
    /// The sum over all lines.
    total: Holding,
    lists: usize,
    net_changes: usize,
}

#[derive(Debug)]
struct LedgerLine {
    holding: Holding,
    objects_when_filled: usize,
    is_evicted: bool,
    pressure: Arc<Notify>,
}

impl Budget {
    pub fn new(total: usize, max_history_bytes: usize) -> Self {
        Self { eighth: total / 8, max_history_bytes, ledger: Arc::default() }
    }

    pub fn segment_bytes(&self) -> usize {
        self.eighth
    }

    /// For the old objects that only unfinished responses still hold. It is on top of the shares.
    pub fn pinned_bytes(&self) -> usize {
        (2 * self.eighth).max(64 << 20)
    }

    /// The most that one log may hold, while the others leave room.
    pub fn max_log_bytes(&self) -> usize {
        self.eighth.min(self.max_history_bytes)
    }

    /// Whether something new may take `bytes` of the stores' share.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        bytes <= self.room_beside(self.ledger.lock().stores())
    }

    /// The least `--max-cache-bytes` under which something new could take `bytes`.
    pub fn total_needed_for(&self, bytes: usize) -> usize {
        let stores = self.ledger.lock().stores().saturating_add(bytes / 9 * 10);
        (stores / 5).saturating_mul(8)
    }

    pub fn open_account(&self, objects_when_filled: usize) -> Account {
        let pressure = Arc::new(Notify::new());
        let line = self.ledger.lock().lines.insert(LedgerLine {
            holding: Holding::default(),
            objects_when_filled,
            is_evicted: false,
            pressure: pressure.clone(),
        });
        Account { budget: self.clone(), line, pressure }
    }

    pub fn charge_for(&self, purpose: Purpose) -> Charge {
        Charge { budget: self.clone(), purpose, bytes: 0 }
    }

    fn store_bytes(&self) -> usize {
        5 * self.eighth
    }

    /// Something new must leave a tenth of what is free, so that it cannot push out a working mirror.
    fn room_beside(&self, used: usize) -> usize {
        self.store_bytes().saturating_sub(used) / 10 * 9
    }

    fn are_logs_full(&self, ledger: &Ledger) -> bool {
        ledger.total.log > self.eighth
    }

    fn are_stores_full(&self, ledger: &Ledger) -> bool {
        ledger.stores() > self.store_bytes()
    }

    fn enforce(&self, ledger: &mut Ledger) {
        if !self.are_logs_full(ledger) && !self.are_stores_full(ledger) {
            return;
        }
        while ledger.total.objects > self.store_bytes() {
            ledger.evict_most_grown();
        }
        for (_, line) in &ledger.lines {
            line.pressure.notify_one();
        }
    }
}

impl Account {
    pub fn report(&self, holding: Holding) {
        let mut ledger = self.budget.ledger.lock();
        if ledger.lines[self.line].is_evicted {
            return;
        }
        let before = ledger.set(self.line, holding);
        // Otherwise mirrors that have nothing more to give up would wake each other for ever.
        if holding.exceeds(before) {
            self.budget.enforce(&mut ledger);
        }
    }

    /// Done when memory is short, so that the allowance must be applied.
    pub async fn until_pressed(&self) {
        self.pressure.notified().await;
    }

    /// An error means that the whole mirror must go.
    pub fn allowance(&self) -> Result<Allowance, OverBudget> {
        let ledger = self.budget.ledger.lock();
        let line = &ledger.lines[self.line];
        if line.is_evicted {
            return Err(OverBudget);
        }
        let equal_part = 1.0 / ledger.lines.len() as f64;
        let part_by_demand = match ledger.total.log_demand {
            0 => equal_part,
            total => line.holding.log_demand as f64 / total as f64,
        };
        // A quarter is shared equally, so that no flood can take a quiet resource's history.
        let part = 0.25 * equal_part + 0.75 * part_by_demand;
        // An eighth is left free, so that the logs are not trimmed again at the next event.
        let for_all_logs = 0.875 * self.budget.eighth as f64;
        Ok(Allowance {
            log: (for_all_logs * part) as usize,
            snapshots: self.budget.eighth / ledger.lines.len(),
            are_logs_full: self.budget.are_logs_full(&ledger),
            are_stores_full: self.budget.are_stores_full(&ledger),
        })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut ledger = self.budget.ledger.lock();
        ledger.set(self.line, Holding::default());
        ledger.lines.remove(self.line);
    }
}

impl Charge {
    /// `bytes` is all that it holds now.
    pub fn set(&mut self, bytes: usize) -> Result<(), OverBudget> {
        let mut ledger = self.budget.ledger.lock();
        *ledger.charged_for(self.purpose) -= std::mem::take(&mut self.bytes);
        let used = match self.purpose {
            Purpose::List => ledger.stores() - ledger.net_changes,
            Purpose::NetChanges => ledger.stores(),
        };
        if bytes > self.budget.room_beside(used) {
            return Err(OverBudget);
        }
        self.bytes = bytes;
        *ledger.charged_for(self.purpose) += bytes;
        self.budget.enforce(&mut ledger);
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        *self.budget.ledger.lock().charged_for(self.purpose) -= self.bytes;
    }
}

impl Holding {
    fn exceeds(self, other: Self) -> bool {
        self.objects > other.objects || self.indexes > other.indexes || self.log > other.log
    }
}

impl Ledger {
    /// All that counts against the stores' share.
    fn stores(&self) -> usize {
        self.total.objects + self.total.indexes + self.lists + self.net_changes
    }

    fn charged_for(&mut self, purpose: Purpose) -> &mut usize {
        match purpose {
            Purpose::List => &mut self.lists,
            Purpose::NetChanges => &mut self.net_changes,
        }
    }

    /// Returns what the line held before.
    fn set(&mut self, line: usize, new: Holding) -> Holding {
        let old = std::mem::replace(&mut self.lines[line].holding, new);
        self.total = Holding {
            objects: self.total.objects - old.objects + new.objects,
            indexes: self.total.indexes - old.indexes + new.indexes,
            log: self.total.log - old.log + new.log,
            log_demand: self.total.log_demand - old.log_demand + new.log_demand,
        };
        old
    }

    /// That need not be the mirror whose event was the last straw.
    fn evict_most_grown(&mut self) {
        let growth =
            |line: &LedgerLine| line.holding.objects as isize - line.objects_when_filled as isize;
        let holders = self.lines.iter_mut().filter(|(_, line)| line.holding.objects > 0);
        if let Some((number, line)) = holders.max_by_key(|(_, line)| growth(line)) {
            line.is_evicted = true;
            self.set(number, Holding::default());
        }
    }
}
