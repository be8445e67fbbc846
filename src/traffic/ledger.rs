//! The apiserver's work on the requests that have come to this replica: what we absorbed, and what we
//! forwarded. A list is priced by its size either way, since one from the cache has no time to go by.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use http::Response;
use parking_lot::Mutex;

use super::{
    Length, Names, Saving, prices, reasons,
    saving::{AccountWork, ForwardedWork},
    table::KindTable,
};
use crate::{
    api::{
        builtin,
        identity::account_of,
        request::{Bypass, RequestInfo},
    },
    mirror::SentEvents,
};

#[derive(Default)]
pub struct Ledger {
    accounts: Mutex<KindTable<Arc<Account>>>,
    forwarded: Mutex<KindTable<BTreeMap<Bypass, Arc<Seconds>>>>,
}

/// In a response's extensions: what a mirror puts into it.
#[derive(Clone)]
pub struct FromMirror {
    /// The size of a list's items, or of those that a watch starts with.
    pub listed_bytes: usize,
    pub events: Option<Arc<SentEvents>>,
}

/// A request that has an answer.
pub struct Answered<'a> {
    pub user: &'a str,
    pub info: RequestInfo<'a>,
    /// `None` if it was absorbed.
    pub forwarded_for: Option<Bypass>,
}

/// Open responses share it, so that they add to it without a lock.
#[derive(Default)]
struct Account {
    absorbed: Seconds,
    forwarded: Seconds,
    events_sent: AtomicU64,
    bytes_sent: AtomicU64,
}

/// It counts nanoseconds.
#[derive(Default)]
struct Seconds(AtomicU64);

/// Where the rest of one response is counted.
pub struct Entry {
    account: Arc<Account>,
    body: BodyKind,
}

enum BodyKind {
    Absorbed {
        events: Option<Arc<SentEvents>>,
    },
    ForwardedWatch {
        row: Arc<Seconds>,
    },
    ForwardedList {
        row: Arc<Seconds>,
        length: Length,
        is_builtin: bool,
    },
    /// Its size makes no difference.
    Other,
}

impl Ledger {
    pub fn open<B>(&self, request: Answered<'_>, response: &mut Response<B>) -> Entry {
        let Answered { user, info, forwarded_for } = request;
        let account = self.accounts.lock().row(Names::only(account_of(user))).1.clone();
        let is_builtin = builtin::is_group(info.api_group);
        let from_mirror = response.extensions_mut().remove::<FromMirror>();
        let Some(why) = forwarded_for else {
            let listed_bytes = from_mirror.as_ref().map_or(0, |mirror| mirror.listed_bytes);
            account.absorbed.add(prices::of_a_list(is_builtin, listed_bytes));
            let events = from_mirror.and_then(|mirror| mirror.events);
            return Entry { account, body: BodyKind::Absorbed { events } };
        };
        let names = Names::of(user, b"", &info);
        let row = self.forwarded.lock().row(names).1.entry(why).or_default().clone();
        let succeeded = response.status().is_success();
        let work = if info.is_write() && succeeded { prices::WRITE } else { prices::GET };
        account.charge(&row, work);
        let body = match (from_mirror, info.verb) {
            // The apiserver starts this watch, and a mirror goes on with it.
            (Some(FromMirror { events, .. }), _) => BodyKind::Absorbed { events },
            (None, "watch") => BodyKind::ForwardedWatch { row },
            (None, "list") => {
                BodyKind::ForwardedList { row, length: Length::of(response.headers()), is_builtin }
            }
            _ => BodyKind::Other,
        };
        Entry { account, body }
    }

    /// The part of the saving that is about callers' requests.
    pub fn saving(&self) -> Saving {
        let mut saving = Saving::default();
        for (kind, account) in self.accounts.lock().iter() {
            let absorbed_seconds = account.absorbed.get();
            let forwarded_seconds = account.forwarded.get();
            saving.absorbed_seconds += absorbed_seconds;
            saving.forwarded_seconds += forwarded_seconds;
            saving.events_sent += account.events_sent.load(Relaxed);
            saving.bytes_sent += account.bytes_sent.load(Relaxed);
            let user = kind.user.clone();
            saving.accounts.push(AccountWork { user, absorbed_seconds, forwarded_seconds });
        }
        for (kind, by_reason) in self.forwarded.lock().iter() {
            for (why, work) in by_reason {
                let (explanation, remedy) = reasons::about(*why, &kind.verb, &kind.resource);
                saving.forwarded.push(ForwardedWork {
                    user: kind.user.clone(),
                    verb: kind.verb.clone(),
                    resource: kind.resource.clone(),
                    reason: <&str>::from(why).into(),
                    explanation: explanation.into(),
                    remedy,
                    work_seconds: work.get(),
                });
            }
        }
        saving
    }
}

impl Entry {
    pub fn note_data(&mut self, data: &[u8]) {
        let account = &self.account;
        match &mut self.body {
            BodyKind::Absorbed { events } => {
                account.bytes_sent.fetch_add(data.len() as u64, Relaxed);
                let Some((count, bytes)) = events.as_deref().map(SentEvents::take) else { return };
                account.events_sent.fetch_add(count as u64, Relaxed);
                account.absorbed.add(prices::of_events(count as f64, bytes as f64));
            }
            // The apiserver flushes each event, so a piece of a watch is taken for one.
            BodyKind::ForwardedWatch { row } => {
                account.charge(row, prices::of_events(1.0, data.len() as f64));
            }
            BodyKind::ForwardedList { length, .. } => length.add(data),
            BodyKind::Other => {}
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let BodyKind::ForwardedList { row, length, is_builtin } = &self.body {
            // The request itself was charged when its answer began.
            let work = prices::of_a_list(*is_builtin, length.bytes()) - prices::GET;
            self.account.charge(row, work);
        }
    }
}

impl Account {
    fn charge(&self, row: &Seconds, work: f64) {
        self.forwarded.add(work);
        row.add(work);
    }
}

impl Seconds {
    fn add(&self, seconds: f64) {
        self.0.fetch_add((seconds * 1e9) as u64, Relaxed);
    }

    fn get(&self) -> f64 {
        self.0.load(Relaxed) as f64 / 1e9
    }
}
