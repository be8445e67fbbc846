//! The one list of readers who wait for a ruling.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::messages::{Action, Actions, Ruling};

/// Long enough for a lost link to be replaced and verified, and then for a proof.
pub const MAX_WAIT: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Waiter<R> {
    pub reader: R,
    pub need: Need,
    /// A proof must be later than this.
    pub arrived: Instant,
    /// When it joined the list.
    pub joined: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A proof, or else this ruling as soon as it turns out that no witness can help.
    ProofOr(Ruling),
    /// A proof, for as long as there is any hope of one.
    Proof,
    EtcdRevision,
}

/// In the order in which they joined, which is also that of their deadlines.
#[derive(Debug)]
pub struct Waiters<R> {
    list: VecDeque<Waiter<R>>,
}

impl<R> Waiters<R> {
    pub fn new() -> Self {
        Self { list: VecDeque::new() }
    }

    pub fn push(&mut self, waiter: Waiter<R>) {
        self.list.push_back(waiter);
    }

    pub fn last_joined(&self) -> Option<Instant> {
        self.list.back().map(|waiter| waiter.joined)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.list.front().map(|waiter| waiter.joined + MAX_WAIT)
    }

    /// Releases each waiter for whom `rule` has a ruling.
    pub fn settle(
        &mut self,
        actions: &mut Actions<R>,
        rule: impl Fn(&Waiter<R>) -> Option<Ruling>,
    ) {
        for waiter in std::mem::take(&mut self.list) {
            match rule(&waiter) {
                Some(ruling) => actions.push_back(Action::Rule(waiter.reader, ruling)),
                None => self.list.push_back(waiter),
            }
        }
    }

    pub fn expire(&mut self, now: Instant, actions: &mut Actions<R>) {
        while let Some(waiter) = self.list.pop_front_if(|waiter| waiter.joined + MAX_WAIT <= now) {
            actions.push_back(Action::Rule(waiter.reader, Ruling::NoProof));
        }
    }
}
