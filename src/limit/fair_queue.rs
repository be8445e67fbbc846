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

/// Groups take turns, and within each its flows do. A group that may not go is passed over as a whole.
#[derive(Debug)]
pub struct GroupedQueue<G, F, T> {
    groups: HashMap<G, FairQueue<F, T>>,
    /// Each group that has something queued, once.
    turns: VecDeque<G>,
    len: usize,
}

impl<G, F, T> Default for GroupedQueue<G, F, T> {
    fn default() -> Self {
        Self { groups: HashMap::new(), turns: VecDeque::new(), len: 0 }
    }
}

impl<G: Clone + Eq + Hash, F: Clone + Eq + Hash, T> GroupedQueue<G, F, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn len_of(&self, group: &G, flow: &F) -> usize {
        self.groups.get(group).map_or(0, |queue| queue.len_of(flow))
    }

    pub fn push(&mut self, group: G, flow: F, item: T) {
        let queue = self.groups.entry(group.clone()).or_default();
        if queue.len() == 0 {
            self.turns.push_back(group);
        }
        queue.push(flow, item);
        self.len += 1;
    }

    pub fn pop(
        &mut self,
        group_may_go: impl Fn(&G) -> bool,
        flow_may_go: impl Fn(&F) -> bool,
    ) -> Option<(F, T)> {
        let mut open = self.turns.iter().enumerate().filter(|(_, group)| group_may_go(group));
        let (turn, popped) = open.find_map(|(turn, group)| {
            Some((turn, self.groups.get_mut(group)?.pop(&flow_may_go)?))
        })?;
        self.len -= 1;
        let group = self.turns.remove(turn)?;
        if self.groups.get(&group).is_some_and(|queue| queue.len() > 0) {
            self.turns.push_back(group);
        } else {
            self.groups.remove(&group);
        }
        Some(popped)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.groups.retain(|_, queue| {
            queue.retain(&mut keep);
            queue.len() > 0
        });
        self.turns.retain(|group| self.groups.contains_key(group));
        self.len = self.groups.values().map(FairQueue::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn passing_over_a_group_costs_the_same_however_many_of_its_flows_wait() {
        for nodes in [20, 2000] {
            let mut queue = GroupedQueue::default();
            (0..nodes).for_each(|node| queue.push("blocked", node, ()));
            queue.push("other", 0, ());
            let tests = Cell::new(0);
            let tested = |may_go| {
                tests.set(tests.get() + 1);
                may_go
            };
            let mut pop = || queue.pop(|group| tested(*group == "other"), |_| tested(true));
            assert_eq!([pop(), pop()], [Some((0, ())), None]);
            assert_eq!((tests.get(), queue.len()), (4, nodes));
        }
    }
}
