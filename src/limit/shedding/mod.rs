//! Shedding without a rule. While the apiserver is overloaded, the account that causes most of the forwarded
//! work gets fewer lists at once. Nothing here does I/O: the server sends the probes.

mod controller;
mod gauge;
#[cfg(test)]
mod simulation;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use self::controller::{Allowance, Controller, MIN_SUSPECT_LISTS};
pub use self::gauge::MAX_DELAY;
use super::{ClientKey, Shed, fair_queue::FairQueue};
use crate::api::{identity::account_of, request::Bypass};

const MAX_WAIT: Duration = Duration::from_secs(5);
/// Room for a node that starts all its pods at once.
const MAX_QUEUED_PER_CLIENT: usize = 256;
const MAX_QUEUED_PER_ACCOUNT: usize = 16_384;

/// The pause between probes while some account has many lists under way. Otherwise they only keep the usual
/// delay known.
const BUSY_PAUSE: Duration = Duration::from_millis(200);
const IDLE_PAUSE: Duration = Duration::from_secs(10);

pub struct Shedder {
    state: Mutex<ShedderState>,
    /// An observer reports its cuts, and holds no list back.
    is_observing: bool,
    became_busy: Notify,
}

struct ShedderState {
    controller: Controller,
    /// Only those that have a list under way or a cut.
    accounts: HashMap<Arc<str>, Account>,
    cuts_begun: u64,
}

struct Account {
    allowance: Allowance,
    /// Its nodes take turns.
    queue: FairQueue<Arc<ClientKey>, oneshot::Sender<Place>>,
    latest: ForwardedList,
}

/// What a list asks for, and why the cache does not answer it.
#[derive(Clone, Debug)]
pub struct ForwardedList {
    pub resource: String,
    pub why: Bypass,
}

/// The right to have one list at the apiserver.
pub struct Place {
    shedder: Arc<Shedder>,
    account: Arc<str>,
}

#[derive(Clone, Debug)]
pub struct ShedderReport {
    pub delay: Duration,
    pub cuts_begun: u64,
    pub cuts: Vec<CutReport>,
}

#[derive(Clone, Debug)]
pub struct CutReport {
    pub account: Arc<str>,
    pub places: usize,
    pub queued: usize,
    pub latest: ForwardedList,
}

type Grants = Vec<(Arc<str>, oneshot::Sender<Place>)>;

impl Shedder {
    pub fn new(is_observing: bool) -> Arc<Self> {
        let controller = Controller::new(is_observing, Instant::now());
        let state = ShedderState { controller, accounts: HashMap::new(), cuts_begun: 0 };
        Arc::new(Self { state: Mutex::new(state), is_observing, became_busy: Notify::new() })
    }

    /// Waits for a place for one of `client`'s lists.
    pub async fn enter(
        self: &Arc<Self>,
        client: &Arc<ClientKey>,
        list: ForwardedList,
    ) -> Result<Place, Shed> {
        let name = Arc::<str>::from(account_of(&client.user));
        let granted = {
            let ShedderState { controller, accounts, .. } = &mut *self.state.lock();
            let account =
                accounts.entry(name.clone()).or_insert_with(|| Account::new(list.clone()));
            account.latest = list;
            let has_a_place = account.allowance.in_flight < controller.places(&account.allowance);
            account.allowance.wants_more |= !has_a_place;
            if has_a_place || self.is_observing {
                account.allowance.in_flight += 1;
                if account.allowance.in_flight == MIN_SUSPECT_LISTS {
                    self.became_busy.notify_one();
                }
                return Ok(Place { shedder: self.clone(), account: name });
            }
            account.join_the_queue(client)?
        };
        match timeout(MAX_WAIT, granted).await {
            Ok(Ok(place)) => Ok(place),
            _ => Err(Shed::Overload),
        }
    }

    /// Done when the next probe should be sent.
    pub async fn until_probe_is_due(&self) {
        sleep(BUSY_PAUSE).await;
        let is_busy =
            self.state.lock().accounts.values().any(|account| account.allowance.is_busy());
        if !is_busy {
            let _ = timeout(IDLE_PAUSE, self.became_busy.notified()).await;
        }
    }

    /// `delay` is how long the apiserver took over a small request, or `None` if that could not be sent.
    pub fn handle_probe(self: &Arc<Self>, delay: Option<Duration>) {
        let mut grants = Grants::new();
        {
            let state = &mut *self.state.lock();
            state.judge(delay);
            let ShedderState { controller, accounts, .. } = state;
            for (name, account) in accounts.iter_mut() {
                account.admit(controller, name, &mut grants);
                account.allowance.wants_more = account.queue.len() > 0;
            }
            accounts.retain(|_, account| !account.is_idle());
        }
        self.hand_out(grants);
    }

    pub fn report(&self) -> ShedderReport {
        let ShedderState { controller, accounts, cuts_begun } = &*self.state.lock();
        let cut_accounts = accounts.iter().filter(|(_, account)| account.allowance.is_cut());
        let mut cuts = Vec::from_iter(cut_accounts.map(|(name, account)| CutReport {
            account: name.clone(),
            places: controller.places(&account.allowance),
            queued: account.queue.len(),
            latest: account.latest.clone(),
        }));
        cuts.sort_by(|a, b| a.account.cmp(&b.account));
        ShedderReport { delay: controller.delay(), cuts_begun: *cuts_begun, cuts }
    }

    /// The lock must not be held: if a waiter has gone, its place is dropped here.
    fn hand_out(self: &Arc<Self>, grants: Grants) {
        for (account, grant) in grants {
            let _ = grant.send(Place { shedder: self.clone(), account });
        }
    }
}

impl ShedderState {
    fn judge(&mut self, delay: Option<Duration>) {
        for account in self.accounts.values_mut() {
            account.allowance.queued = account.queue.len();
            account.queue.retain(|waiter| !waiter.is_closed());
        }
        let allowances = self.accounts.values_mut().map(|account| &mut account.allowance);
        let mut allowances = Vec::from_iter(allowances);
        let were_cut = Vec::from_iter(allowances.iter().map(|allowance| allowance.is_cut()));
        self.controller.handle_probe(delay, &mut allowances, Instant::now());

        for ((name, account), was_cut) in self.accounts.iter().zip(were_cut) {
            match (was_cut, account.allowance.is_cut()) {
                (false, true) => {
                    self.cuts_begun += 1;
                    let resource = &account.latest.resource;
                    warn!(account = ?name, ?resource, "the apiserver is overloaded; cutting an account's lists");
                }
                (true, false) => info!(account = ?name, "lifted the cut of an account's lists"),
                _ => {}
            }
        }
    }
}

impl Account {
    fn new(latest: ForwardedList) -> Self {
        Self { allowance: Allowance::default(), queue: FairQueue::default(), latest }
    }

    fn join_the_queue(
        &mut self,
        client: &Arc<ClientKey>,
    ) -> Result<oneshot::Receiver<Place>, Shed> {
        let has_room = self.queue.len() < MAX_QUEUED_PER_ACCOUNT
            && self.queue.len_of(client) < MAX_QUEUED_PER_CLIENT;
        if !has_room {
            return Err(Shed::Overload);
        }
        let (grant, granted) = oneshot::channel();
        self.queue.push(client.clone(), grant);
        Ok(granted)
    }

    /// Gives its free places to those who wait.
    fn admit(&mut self, controller: &Controller, name: &Arc<str>, grants: &mut Grants) {
        while self.allowance.in_flight < controller.places(&self.allowance)
            && let Some((_, grant)) = self.queue.pop(|_| true)
        {
            if !grant.is_closed() {
                self.allowance.in_flight += 1;
                grants.push((name.clone(), grant));
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.allowance.in_flight == 0 && !self.allowance.is_cut()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut grants = Grants::new();
        {
            let ShedderState { controller, accounts, .. } = &mut *self.shedder.state.lock();
            let Some(account) = accounts.get_mut(&self.account) else { return };
            account.allowance.in_flight -= 1;
            account.admit(controller, &self.account, &mut grants);
            if account.is_idle() {
                accounts.remove(&self.account);
            }
        }
        self.shedder.hand_out(grants);
    }
}
