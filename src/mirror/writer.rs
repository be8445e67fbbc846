//! The only code that changes a filled mirror's objects. The mirror's task owns it.

use std::{sync::Arc, task::Waker, time::Duration};

use tokio::{sync::mpsc, time::Instant};

use super::{
    budget::{Account, Holding, OverBudget},
    context::MirrorContext,
    failure::Failure,
    live::{Break, Live, Message},
};
use crate::{
    api::event::Event,
    cache::{Cache, Ending},
    limit::DecayingSum,
    upstream::Target,
};

/// How far back a log's growth counts towards its share of the memory.
const DEMAND_HORIZON: Duration = Duration::from_secs(60);

pub struct Writer {
    pub live: Arc<Live>,
    context: Arc<MirrorContext>,
    inbox: mpsc::UnboundedReceiver<Message>,
    account: Account,
    log_demand: DecayingSum,
    next_wake: Option<Instant>,
}

/// Why the writer is needed.
pub enum Summons {
    Message(Message),
    MemoryIsShort,
}

impl Writer {
    pub fn new(cache: Cache, last_break: Option<Break>, context: Arc<MirrorContext>) -> Self {
        let (task, inbox) = mpsc::unbounded_channel();
        let account = context.budget.open_account(cache.store().objects_weight());
        let mut writer = Self {
            live: Arc::new(Live::new(cache, last_break, &context.settings, task)),
            context,
            inbox,
            account,
            log_demand: DecayingSum::new(DEMAND_HORIZON, Instant::now()),
            next_wake: None,
        };
        writer.wake_watchers();
        writer
    }

    pub async fn next_summons(&mut self) -> Summons {
        tokio::select! {
            Some(message) = self.inbox.recv() => Summons::Message(message),
            () = self.account.until_pressed() => Summons::MemoryIsShort,
        }
    }

    /// When watchers whose wake-up was put off are due.
    pub fn next_wake(&self) -> Option<Instant> {
        self.next_wake
    }

    pub fn wake_watchers(&mut self) {
        self.update(|_| ());
    }

    /// Returns how many of the events were changes.
    pub fn apply(&mut self, events: Vec<Event>) -> Result<usize, Failure> {
        self.update(|cache| {
            let mut changes = 0;
            for event in events {
                match event {
                    Event::Change(event_type, object) => {
                        cache.apply(event_type, object)?;
                        changes += 1;
                    }
                    Event::Bookmark(bookmark) => cache.advance(bookmark.revision),
                    Event::Error { code, message } => {
                        return Err(Failure::from_code(code, &message));
                    }
                }
            }
            Ok(changes)
        })
    }

    /// Changes the cache, then wakes those whom the change concerns.
    pub fn update<T>(&mut self, change: impl FnOnce(&mut Cache) -> T) -> T {
        let now = Instant::now();
        let mut cache = self.live.cache();
        let released_before = cache.released_bytes();
        let logged_before = cache.logged_bytes();
        let result = change(&mut cache);

        let released = cache.released_bytes().wrapping_sub(released_before);
        let logged = cache.logged_bytes().wrapping_sub(logged_before);
        self.log_demand.add(logged as f64, now);
        let objects = cache.store().objects_weight();
        let holding = Holding {
            objects,
            indexes: cache.store().weight() - objects,
            log: cache.log_bytes(),
            log_demand: self.log_demand.sum(now) as usize,
        };
        let revision = cache.revision();
        self.live.standing.send_if_modified(|standing| {
            let before = std::mem::replace(&mut standing.revision, revision);
            before != revision
        });
        let wakers = cache.take_wakers(now.into());
        self.next_wake = cache.next_wake().map(Instant::from);
        drop(cache);

        wakers.into_iter().for_each(Waker::wake);
        self.account.report(holding);
        self.context.listings.note_released(released);
        result
    }

    /// Keeps to what the budget allows it now.
    pub fn fit_the_budget(&mut self) -> Result<(), OverBudget> {
        let allowance = self.account.allowance()?;
        if allowance.are_stores_full {
            self.forget_net_changes();
        }
        self.update(|cache| {
            cache.set_shares(allowance.log, allowance.snapshots);
            if allowance.are_logs_full {
                cache.trim_log();
            }
            if allowance.are_stores_full {
                cache.drop_indexes();
            }
        });
        Ok(())
    }

    pub fn sweep(&mut self) {
        self.update(Cache::sweep);
        self.forget_net_changes();
    }

    pub fn set_alive_at(&self, alive_at: Instant) {
        // Nobody waits for this to change.
        self.live.standing.send_if_modified(|standing| {
            standing.alive_at = alive_at;
            false
        });
    }

    pub fn set_apiserver(&self, apiserver: Target) {
        self.live.standing.send_modify(|standing| standing.apiserver = Some(apiserver));
    }

    /// Gives back its part of the budget. Readers who still wait for a ruling get none.
    pub fn retire(self) -> Retired {
        Retired(self.live)
    }

    fn forget_net_changes(&self) {
        if let Some(resumes) = &self.live.resumes {
            resumes.sweep();
        }
    }
}

/// A history that nobody writes any more.
pub struct Retired(Arc<Live>);

impl Retired {
    /// Ends its watches, now and later.
    pub fn close(self, ending: Ending) {
        let mut cache = self.0.cache();
        cache.close(ending);
        let mut wakers = cache.take_wakers(Instant::now().into());
        // Nobody will come back for the wake-ups that have been put off.
        while let Some(due) = cache.next_wake() {
            wakers.extend(cache.take_wakers(due));
        }
        drop(cache);
        wakers.into_iter().for_each(Waker::wake);
    }
}
