//! Sharing one GET's answer among callers, without ever being stale.
//!
//! An answer may serve every caller who arrived before its request was sent. So the callers of an
//! object in demand gather in rounds. The first of a round waits for others, and then sends its own
//! request, as itself. Whoever comes after that starts the next round.
//!
//! | How a fetch ends | What its waiters do |
//! |---|---|
//! | 200 or 404 | They share the answer. So do those who still wait for an earlier round |
//! | The same, but over 1 MiB or with a warning | Each sends its own request, and for a while nobody gathers |
//! | Any other status but 401, 403 and 429 | Each sends its own request |
//! | Its caller gets 401, 403 or 429, from us or from the apiserver | They gather again |
//! | Its caller hangs up, or the connection to the apiserver fails | They gather again |
//! | No answer for a second | They wait for a later round too, or start one if there is none |
//!
//! A caller whose round has failed five times sends its own request. Nothing here checks a caller's rights.

mod answer;
mod demand;
mod kept;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, sleep, timeout},
};
use tower::BoxError;

use self::kept::KeptAnswers;
pub use self::{
    answer::{Answer, is_about_the_object},
    demand::{Demand, GATHERING},
};
use crate::{api::get::Variant, http::Body, mirror::MaxAge};

const PATIENCE: Duration = Duration::from_secs(1);
const MAX_FAILURES: usize = 5;

/// A waiter that falls further behind than this misses the older endings, and has the newer ones.
const UNREAD_ENDINGS: usize = 4;

#[derive(Default)]
pub struct SharedGets {
    pub demand: Mutex<Demand>,
    /// A variant is here only while it has callers.
    rounds: Mutex<HashMap<Variant, Rounds>>,
    kept: Mutex<KeptAnswers>,
}

/// What one caller asks for, and which answers it accepts.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub variant: &'a Variant,
    pub arrived: Instant,
    /// Whether it is worth waiting for other callers.
    pub is_in_demand: bool,
    pub max_age: Option<MaxAge>,
}

/// What a caller does next.
pub enum Turn<'a> {
    /// It takes an answer whose request was sent after it arrived.
    Fresh(Arc<Answer>),
    /// It takes an older answer, which its rule allows.
    WithinMaxAge(Arc<Answer>),
    /// It sends its request for the others.
    Fetch(Fetch<'a>),
    /// It sends its request for itself.
    Alone,
}

struct Rounds {
    callers: usize,
    /// The number of the first round whose request has not been sent.
    next: u64,
    /// Whether that round has a caller who will send it.
    is_gathering: bool,
    /// The last round that was sent and when, until it ends.
    in_flight: Option<(u64, Instant)>,
    endings: broadcast::Sender<(u64, Ending)>,
}

#[derive(Clone)]
enum Ending {
    Answered(Arc<Answer>),
    /// Another fetch would most likely end the same way.
    Unshareable,
    /// It says nothing about what another caller would get.
    Failed,
}

/// One caller's hold on the rounds of its variant.
struct Seat<'a> {
    gets: &'a SharedGets,
    wanted: Wanted<'a>,
    /// This round and the later ones are sent after the caller arrived.
    first_round: u64,
}

enum Role {
    Gather(u64),
    Await(u64),
}

/// The duty to send a round's request. If it is dropped unfinished, its waiters gather again.
pub struct Fetch<'a> {
    seat: Seat<'a>,
    round: u64,
    sent_at: Instant,
    ending: Ending,
}

impl SharedGets {
    pub async fn take_turn<'a>(&'a self, wanted: Wanted<'a>) -> Turn<'a> {
        if let Some(answer) = self.kept_for(wanted) {
            return Turn::WithinMaxAge(answer);
        }
        let (seat, mut endings) = Seat::take(self, wanted);
        let mut awaited = None;
        let mut failures = 0;
        while failures < MAX_FAILURES {
            let round = match seat.join(awaited) {
                Role::Gather(round) => return Turn::Fetch(Fetch::gather(seat, round).await),
                Role::Await(round) => round,
            };
            awaited = Some(round);
            match timeout(PATIENCE, seat.end_of(round, &mut endings)).await {
                Ok(Some(turn)) => return turn,
                Ok(None) => failures += 1,
                // On a slow apiserver, its own request would end later than those that are under way.
                Err(_) => {}
            }
        }
        Turn::Alone
    }

    /// Frees the kept answers that have grown too old.
    pub fn sweep(&self) {
        self.kept.lock().sweep();
    }

    fn kept_for(&self, wanted: Wanted<'_>) -> Option<Arc<Answer>> {
        let max_age = wanted.max_age?;
        let answer = self.kept.lock().get(wanted.variant)?.clone();
        answer.is_within(max_age, wanted.arrived).then_some(answer)
    }
}

impl<'a> Seat<'a> {
    fn take(
        gets: &'a SharedGets,
        wanted: Wanted<'a>,
    ) -> (Self, broadcast::Receiver<(u64, Ending)>) {
        let mut table = gets.rounds.lock();
        let rounds = table.entry(wanted.variant.clone()).or_insert_with(|| Rounds {
            callers: 0,
            next: 0,
            is_gathering: false,
            in_flight: None,
            endings: broadcast::Sender::new(UNREAD_ENDINGS),
        });
        rounds.callers += 1;
        (Self { gets, wanted, first_round: rounds.next }, rounds.endings.subscribe())
    }

    /// The rounds are there for as long as a seat is.
    fn with_rounds<T>(&self, change: impl FnOnce(&mut Rounds) -> T) -> Option<T> {
        self.gets.rounds.lock().get_mut(self.wanted.variant).map(change)
    }

    /// `in_vain` is the round that the caller has waited for so far.
    fn join(&self, in_vain: Option<u64>) -> Role {
        let Wanted { arrived, max_age, .. } = self.wanted;
        let role = self.with_rounds(|rounds| {
            if let Some((round, sent_at)) = rounds.in_flight
                && Some(round) > in_vain
            {
                // Only a rule lets a caller join a GET that was under way when it arrived.
                let is_allowed = |max_age| answer::is_within(max_age, sent_at, arrived);
                if round >= self.first_round || max_age.is_some_and(is_allowed) {
                    return Role::Await(round);
                }
            }
            if rounds.is_gathering {
                return Role::Await(rounds.next);
            }
            rounds.is_gathering = true;
            Role::Gather(rounds.next)
        });
        role.unwrap_or(Role::Gather(self.first_round))
    }

    /// `None` if the round has ended, and neither it nor another has served this caller.
    async fn end_of(
        &self,
        awaited: u64,
        endings: &mut broadcast::Receiver<(u64, Ending)>,
    ) -> Option<Turn<'a>> {
        let Wanted { arrived, max_age, .. } = self.wanted;
        loop {
            let (round, ending) = match endings.recv().await {
                Ok(ended) => ended,
                Err(RecvError::Lagged(_)) => continue,
                Err(RecvError::Closed) => return None,
            };
            let is_fresh = round >= self.first_round;
            match ending {
                Ending::Answered(answer) if is_fresh => return Some(Turn::Fresh(answer)),
                Ending::Answered(answer)
                    if max_age.is_some_and(|max_age| answer.is_within(max_age, arrived)) =>
                {
                    return Some(Turn::WithinMaxAge(answer));
                }
                Ending::Unshareable if round == awaited => return Some(Turn::Alone),
                _ if round == awaited => return None,
                _ => {}
            }
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut table = self.gets.rounds.lock();
        let Some(rounds) = table.get_mut(self.wanted.variant) else { return };
        rounds.callers -= 1;
        if rounds.callers == 0 {
            table.remove(self.wanted.variant);
        }
    }
}

impl<'a> Fetch<'a> {
    async fn gather(seat: Seat<'a>, round: u64) -> Self {
        let mut fetch = Self { seat, round, sent_at: Instant::now(), ending: Ending::Failed };
        if fetch.seat.wanted.is_in_demand {
            sleep(GATHERING).await;
        }
        // The request goes some time after this, so its answer is at least this recent.
        fetch.sent_at = Instant::now();
        fetch.seat.with_rounds(|rounds| {
            rounds.close(round);
            rounds.in_flight = Some((round, fetch.sent_at));
        });
        fetch
    }

    /// Gives the waiters their part of the response. It is an error if its body broke off.
    pub async fn finish(mut self, response: &mut Response<Body>) -> Result<(), BoxError> {
        let is_about_the_caller = matches!(
            response.status(),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS
        );
        if is_about_the_caller {
            return Ok(());
        }
        if !is_about_the_object(response) {
            self.ending = Ending::Unshareable;
            return Ok(());
        }
        let Seat { gets, wanted, .. } = &self.seat;
        let Some(answer) = Answer::copy_of(response, self.sent_at).await? else {
            gets.demand.lock().note_unshareable(wanted.variant, Instant::now());
            self.ending = Ending::Unshareable;
            return Ok(());
        };
        let answer = Arc::new(answer);
        if let Some(max_age) = wanted.max_age {
            gets.kept.lock().keep(wanted.variant, answer.clone(), max_age.age);
        }
        self.ending = Ending::Answered(answer);
        Ok(())
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        self.seat.with_rounds(|rounds| {
            rounds.close(self.round);
            rounds.in_flight.take_if(|(round, _)| *round == self.round);
            // It is an error only if nobody waits.
            let _ = rounds.endings.send((self.round, self.ending.clone()));
        });
    }
}

impl Rounds {
    /// Whoever comes from now on is too late for `round`.
    fn close(&mut self, round: u64) {
        if self.next == round {
            self.next += 1;
            self.is_gathering = false;
        }
    }
}
