//! The one limit that all forwarded work shares.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::{
    Client, Shed,
    adaptive::Signal,
    client::ClientScope,
    fair_queue::GroupedQueue,
    load::{Flow, UpstreamLoad, UserKey, user_key},
};

const MAX_WAIT: Duration = Duration::from_secs(5);
/// Room for a node that starts all its pods at once.
const MAX_QUEUED_PER_CLIENT: usize = 256;
/// Past this a client may queue only one request, and past twice this none.
const MAX_QUEUED: usize = 8192;

/// Lists yield to other requests, but get one turn in this many, so that they never starve.
const LIST_TURN: u32 = 5;

#[derive(Clone)]
pub struct UpstreamLimiter {
    state: Arc<Mutex<LimiterState>>,
}

struct LimiterState {
    load: UpstreamLoad,
    /// The second queue is for lists, and the first for all other requests.
    queues: [GroupedQueue<UserKey, Flow, oneshot::Sender<Permit>>; 2],
    purged_at: Instant,
}

/// The right to have one request upstream.
pub struct Permit {
    limiter: UpstreamLimiter,
    flow: Flow,
    list: bool,
    granted_at: Instant,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LimiterReport {
    pub limit: usize,
    pub in_flight: usize,
    pub queued: usize,
}

impl UpstreamLimiter {
    pub fn new(max: usize) -> Self {
        let state = LimiterState {
            load: UpstreamLoad::new(max),
            queues: Default::default(),
            purged_at: Instant::now(),
        };
        Self { state: Arc::new(Mutex::new(state)) }
    }

    /// Upstream is back after an outage.
    pub fn note_recovery(&self) {
        self.state.lock().load.limit.handle_recovery(Instant::now());
    }

    pub async fn enter(&self, client: &Client, list: bool) -> Result<Permit, Shed> {
        let flow =
            (!matches!(client.key.scope, ClientScope::Connection(_))).then(|| client.key.clone());
        let mut granted = {
            let mut state = self.state.lock();
            let now = Instant::now();
            // Those who are queued are there because they may not go, so this passes nobody.
            if state.load.admits(&flow, list, now) {
                state.load.add(&flow, list);
                return Ok(Permit { limiter: self.clone(), flow, list, granted_at: now });
            }
            if !state.has_room(&flow, list) {
                return Err(Shed::UpstreamBusy);
            }
            let (grant, granted) = oneshot::channel();
            state.queues[usize::from(list)].push(user_key(&flow, list), flow, grant);
            granted
        };
        self.dispatch();
        if let Ok(permit) = granted.try_recv() {
            return Ok(permit);
        }
        match timeout(MAX_WAIT, granted).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Shed::UpstreamBusy),
        }
    }

    pub fn report(&self) -> LimiterReport {
        let mut state = self.state.lock();
        state.purge();
        LimiterReport {
            limit: state.load.limit.get(Instant::now()),
            in_flight: state.load.in_flight,
            queued: state.queued(),
        }
    }

    fn dispatch(&self) {
        loop {
            let Some((flow, list, grant)) = self.state.lock().admit_next() else { return };
            let permit = Permit { limiter: self.clone(), flow, list, granted_at: Instant::now() };
            // If the waiter has gone, the permit is dropped here, which takes the lock again.
            let _ = grant.send(permit);
        }
    }
}

impl LimiterState {
    fn queued(&self) -> usize {
        self.queues.iter().map(GroupedQueue::len).sum()
    }

    /// Forgets the waiters that have given up.
    fn purge(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.retain(|waiter| !waiter.is_closed()));
        self.purged_at = Instant::now();
    }

    fn has_room(&mut self, flow: &Flow, list: bool) -> bool {
        if self.queued() > 0 && self.purged_at.elapsed() > Duration::from_secs(1) {
            self.purge();
        }
        let allowed = match self.queued() / MAX_QUEUED {
            0 => MAX_QUEUED_PER_CLIENT,
            1 => 1,
            _ => 0,
        };
        self.queues[usize::from(list)].len_of(&user_key(flow, list), flow) < allowed
    }

    fn admit_next(&mut self) -> Option<(Flow, bool, oneshot::Sender<Permit>)> {
        if self.queued() == 0 {
            return None;
        }
        let now = Instant::now();
        let lists_first = self.load.admitted % LIST_TURN == LIST_TURN - 1;
        for list in [lists_first, !lists_first] {
            if !self.load.has_place(list, now) {
                continue;
            }
            let queue = &mut self.queues[usize::from(list)];
            while let Some((flow, grant)) = queue.pop(
                |user| self.load.admits_user(user, now),
                |flow| self.load.admits_client(flow, now),
            ) {
                if !grant.is_closed() {
                    self.load.add(&flow, list);
                    return Some((flow, list, grant));
                }
            }
        }
        None
    }
}

impl Permit {
    pub fn note(&self, signal: Signal) {
        let load = &mut self.limiter.state.lock().load;
        load.handle_answer(&self.flow, self.list, signal, self.granted_at, Instant::now());
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.limiter.state.lock().load.remove(self.flow.take(), self.list);
        self.limiter.dispatch();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

    use super::*;
    use crate::limit::{ClientKey, ClientSettings, Clients};

    fn client(name: &str) -> Arc<Client> {
        let clients = Clients::new(ClientSettings::default());
        clients.get(&Arc::new(ClientKey { user: name.into(), scope: ClientScope::Credential(0) }))
    }

    /// The order in which queued requests get through a limiter of one. Capitals are lists.
    async fn order(requests: &str) -> String {
        let limiter = UpstreamLimiter::new(1);
        let blocker = limiter.enter(&client("blocker"), false).await.unwrap();
        let mut waiting = FuturesUnordered::new();
        for name in requests.chars() {
            let limiter = limiter.clone();
            waiting.push(async move {
                let permit = limiter.enter(&client(&name.to_string()), name.is_uppercase()).await;
                permit.map(|_| name).unwrap()
            });
        }
        assert_eq!(waiting.next().now_or_never(), None);
        drop(blocker);
        waiting.collect().await
    }

    #[tokio::test]
    async fn clients_take_turns() {
        assert_eq!(order("aaaabbc").await, "abcabaa");
    }

    #[tokio::test]
    async fn lists_yield_but_do_not_starve() {
        assert_eq!(order("LLwwwwwwww").await, "wwwLwwwwLw");
    }

    #[tokio::test]
    async fn lists_leave_room_for_other_requests() {
        let limiter = UpstreamLimiter::new(4);
        let enter = |name, list| limiter.enter(&client(name), list).now_or_never();
        let held = ["a", "b", "c", "d"].map(|name| enter(name, true));
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, true, false]);
        assert!(enter("e", false).is_some());
    }

    #[tokio::test]
    async fn one_client_cannot_hold_every_permit() {
        let limiter = UpstreamLimiter::new(4);
        let greedy = client("greedy");
        let _held = (limiter.enter(&greedy, false).await, limiter.enter(&greedy, false).await);
        assert!(limiter.enter(&greedy, false).now_or_never().is_none());
        assert!(limiter.enter(&client("other"), false).await.is_ok());
        assert_eq!((limiter.report().in_flight, limiter.report().queued), (2, 0));
    }
}
