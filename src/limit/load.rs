//! The forwarded requests that are upstream, and whether there is room for one more.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use tokio::time::Instant;

use super::{
    ClientKey,
    adaptive::{AdaptiveLimit, Signal},
};

const MAX_THROTTLED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// All unauthenticated callers are one flow: a connection is too cheap to earn a turn.
pub type Flow = Option<Arc<ClientKey>>;

/// A user's lists, or its other requests: the nearest that we know to one of the apiserver's flows.
pub type UserKey = (String, bool);

pub struct UpstreamLoad {
    pub limit: AdaptiveLimit,
    max: usize,
    pub in_flight: usize,
    lists: usize,
    by_flow: HashMap<Flow, usize>,
    by_user: HashMap<UserKey, usize>,
    /// Users whom the apiserver has rejected back off on their own.
    throttled: LruCache<UserKey, AdaptiveLimit>,
    /// How many requests have ever been let through.
    pub admitted: u32,
}

pub fn user_key(flow: &Flow, list: bool) -> UserKey {
    (flow.as_ref().map(|client| client.user.clone()).unwrap_or_default(), list)
}

impl UpstreamLoad {
    pub fn new(max: usize) -> Self {
        Self {
            limit: AdaptiveLimit::new(max),
            max,
            in_flight: 0,
            lists: 0,
            by_flow: HashMap::new(),
            by_user: HashMap::new(),
            throttled: LruCache::sparse(MAX_THROTTLED),
            admitted: 0,
        }
    }

    /// Whether any place is free. Lists may have three quarters of the places.
    pub fn has_place(&self, list: bool, now: Instant) -> bool {
        let limit = self.limit.get(now);
        self.in_flight < limit && (!list || self.lists < most_of(limit))
    }

    pub fn admits(&self, flow: &Flow, list: bool, now: Instant) -> bool {
        self.has_place(list, now)
            && self.admits_client(flow, now)
            && self.admits_user(&user_key(flow, list), now)
    }

    /// One client may have half of the places.
    pub fn admits_client(&self, flow: &Flow, now: Instant) -> bool {
        self.held_by(flow) < self.limit.get(now).div_ceil(2)
    }

    /// All the clients of one user may have three quarters.
    pub fn admits_user(&self, user: &UserKey, now: Instant) -> bool {
        let own_limit = self.throttled.peek(user).map_or(usize::MAX, |own| own.get(now));
        let limit = own_limit.min(most_of(self.limit.get(now)));
        self.by_user.get(user).is_none_or(|held| *held < limit)
    }

    pub fn add(&mut self, flow: &Flow, list: bool) {
        self.admitted = self.admitted.wrapping_add(1);
        self.in_flight += 1;
        self.lists += usize::from(list);
        *self.by_user.entry(user_key(flow, list)).or_default() += 1;
        *self.by_flow.entry(flow.clone()).or_default() += 1;
    }

    pub fn remove(&mut self, flow: Flow, list: bool) {
        fn decrement<K: Eq + std::hash::Hash>(counts: &mut HashMap<K, usize>, key: K) {
            if let Some(held @ 2..) = counts.remove(&key) {
                counts.insert(key, held - 1);
            }
        }
        self.in_flight -= 1;
        self.lists -= usize::from(list);
        decrement(&mut self.by_user, user_key(&flow, list));
        decrement(&mut self.by_flow, flow);
    }

    pub fn handle_answer(
        &mut self,
        flow: &Flow,
        list: bool,
        signal: Signal,
        sent_at: Instant,
        now: Instant,
    ) {
        let others = self.in_flight - self.held_by(flow);
        self.limit.handle_answer(signal, sent_at, now, others);
        let user = user_key(flow, list);
        if signal == Signal::FlowRejected {
            let held = self.by_user.get(&user).copied().unwrap_or(1);
            let own = self
                .throttled
                .get_or_insert_mut(user, || AdaptiveLimit::starting_at(held, self.max));
            own.handle_answer(Signal::Rejected, sent_at, now, 0);
        } else if let Some(own) = self.throttled.get_mut(&user) {
            own.handle_answer(Signal::Untimed, sent_at, now, 0);
            if own.is_at_its_maximum() {
                self.throttled.pop(&user);
            }
        }
    }

    fn held_by(&self, flow: &Flow) -> usize {
        self.by_flow.get(flow).copied().unwrap_or(0)
    }
}

fn most_of(limit: usize) -> usize {
    (limit * 3 / 4).max(1)
}
