//! A queue in which each flow gets a turn, however much it has queued.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
};

#[derive(Debug)]
pub struct FairQueue<F, T> {
    queues: HashMap<F, VecDeque<T>>,
    /// Each flow that has something queued, once.
    turns: VecDeque<F>,
    len: usize,
}

impl<F, T> Default for FairQueue<F, T> {
    fn default() -> Self {
        Self { queues: HashMap::new(), turns: VecDeque::new(), len: 0 }
    }
}

impl<F: Clone + Eq + Hash, T> FairQueue<F, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn len_of(&self, flow: &F) -> usize {
        self.queues.get(flow).map_or(0, VecDeque::len)
    }

    pub fn push(&mut self, flow: F, item: T) {
        let queue = self.queues.entry(flow.clone()).or_default();
        if queue.is_empty() {
            self.turns.push_back(flow);
        }
        queue.push_back(item);
        self.len += 1;
    }

    /// The oldest item of the next flow that may go.
    pub fn pop(&mut self, may_go: impl Fn(&F) -> bool) -> Option<(F, T)> {
        let turn = self.turns.iter().position(may_go)?;
        let flow = self.turns.remove(turn)?;
        let queue = self.queues.get_mut(&flow)?;
        let item = queue.pop_front()?;
        self.len -= 1;
        if queue.is_empty() {
            self.queues.remove(&flow);
        } else {
            self.turns.push_back(flow.clone());
        }
        Some((flow, item))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.queues.retain(|_, queue| {
            queue.retain(&mut keep);
            !queue.is_empty()
        });
        self.turns.retain(|flow| self.queues.contains_key(flow));
        self.len = self.queues.values().map(VecDeque::len).sum();
    }
}
