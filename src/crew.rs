//! An HTTP/2 connection and its streams as one task.
//!
//! Left to itself, hyper gives each stream a task, and each event then costs two wake-ups, often on
//! two cores. `FuturesUnordered` is no cure: having polled all its futures, it wakes its task again.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{future::BoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use slab::Slab;

/// Each of the low bits calls the members whose index it is, modulo this.
const MEMBER_BITS: usize = 61;
const LEADER: u64 = 1 << MEMBER_BITS;
const RECRUITS: u64 = LEADER << 1;
/// A turn is under way, so a call need not wake the task.
const AWAKE: u64 = LEADER << 2;

/// Enough to read a request and answer it. After these, other tasks get their turn.
const MAX_PASSES: usize = 4;

/// A leader, which its owner polls, and the members that are spawned on it.
pub struct Crew {
    board: Arc<Board>,
    leader: Waker,
    members: Slab<(BoxFuture<'static, ()>, Waker)>,
}

#[derive(Default)]
struct Board {
    calls: AtomicU64,
    task: AtomicWaker,
    recruits: Mutex<Vec<BoxFuture<'static, ()>>>,
}

impl Board {
    fn call(&self, bit: u64) {
        if self.calls.fetch_or(bit, SeqCst) == 0 {
            self.task.wake();
        }
    }

    fn waker(self: &Arc<Self>, bit: u64) -> Waker {
        Arc::new(Line { board: self.clone(), bit }).into()
    }
}

/// The board itself calls the leader, which saves every event a cache miss.
impl Wake for Board {
    fn wake(self: Arc<Self>) {
        self.call(LEADER);
    }
}

struct Line {
    board: Arc<Board>,
    bit: u64,
}

impl Wake for Line {
    fn wake(self: Arc<Self>) {
        self.board.call(self.bit);
    }
}

#[derive(Clone)]
pub struct Executor(Arc<Board>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, member: F) {
        self.0.recruits.lock().push(Box::pin(member));
        self.0.call(RECRUITS);
    }
}

impl Default for Crew {
    fn default() -> Self {
        let board = Arc::new(Board { calls: LEADER.into(), ..Board::default() });
        Self { leader: board.clone().into(), board, members: Slab::new() }
    }
}

impl Crew {
    pub fn executor(&self) -> Executor {
        Executor(self.board.clone())
    }

    /// What the leader is polled with.
    pub fn context(&self) -> Context<'_> {
        Context::from_waker(&self.leader)
    }

    /// One turn: of those that were woken, the members and then the leader, while they wake each other.
    pub fn poll_with<T>(
        &mut self,
        cx: &Context<'_>,
        mut leader: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.board.task.register(cx.waker());
        for _ in 0..MAX_PASSES {
            let calls = self.board.calls.swap(AWAKE, SeqCst);
            self.poll_members(calls);
            let called = (calls | self.board.calls.fetch_and(!LEADER, SeqCst)) & LEADER != 0;
            if called && let Poll::Ready(output) = leader(&mut self.context()) {
                return Poll::Ready(output);
            }
            if self.board.calls.compare_exchange(AWAKE, 0, SeqCst, SeqCst).is_ok() {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll_members(&mut self, mut calls: u64) {
        if calls & RECRUITS != 0 {
            for recruit in self.board.recruits.lock().drain(..) {
                let bit = 1 << (self.members.vacant_key() % MEMBER_BITS);
                self.members.insert((recruit, self.board.waker(bit)));
                calls |= bit;
            }
        }
        calls &= LEADER - 1;
        while calls != 0 {
            let first = calls.trailing_zeros() as usize;
            calls &= calls - 1;
            for index in (first..self.members.capacity()).step_by(MEMBER_BITS) {
                if let Some((member, waker)) = self.members.get_mut(index)
                    && member.as_mut().poll(&mut Context::from_waker(waker)).is_ready()
                {
                    drop(self.members.remove(index));
                }
            }
        }
    }
}

/// Without a leader, it runs until its last member has ended.
impl Future for Crew {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Poll::Pending = self.poll_with(cx, |_| Poll::<Infallible>::Pending);
        let ended = self.members.is_empty() && self.board.recruits.lock().is_empty();
        if ended { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Crew {
    /// A recruit holds an [`Executor`], and so would keep itself alive.
    fn drop(&mut self) {
        let recruits = std::mem::take(&mut *self.board.recruits.lock());
        drop(recruits);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;
    use hyper::rt::Executor as _;
    use tokio::sync::oneshot;

    use super::*;
    use crate::wakes::Wakes;

    impl Wakes {
        /// How often the task was woken since the last turn, and during this one.
        fn turn(self: &Arc<Self>, crew: &mut Crew) -> (usize, usize) {
            let (before, waker) = (self.take(), self.clone().into());
            assert!(
                crew.poll_with(&Context::from_waker(&waker), |_| Poll::<()>::Pending).is_pending()
            );
            (before, self.take())
        }
    }

    #[test]
    fn an_event_for_any_member_costs_one_wake_up() {
        let (mut crew, task) = (Crew::default(), Arc::<Wakes>::default());
        let senders = Vec::from_iter((0..250).map(|_| {
            let ((sender, event), leader) = (oneshot::channel(), crew.leader.clone());
            crew.executor().execute(async move { event.await.map(|()| leader.wake()).unwrap() });
            sender
        }));
        assert_eq!(task.turn(&mut crew), (0, 0));
        for (index, sender) in senders.into_iter().enumerate().rev() {
            sender.send(()).unwrap();
            assert_eq!((task.turn(&mut crew), crew.members.len()), ((1, 0), index));
        }
        assert!(crew.now_or_never().is_some());
    }

    #[test]
    fn a_member_that_never_rests_yields_to_other_tasks() {
        let (mut crew, task) = (Crew::default(), Arc::<Wakes>::default());
        crew.executor().execute(poll_fn(|cx| {
            cx.waker().wake_by_ref();
            Poll::Pending
        }));
        assert_eq!([task.turn(&mut crew), task.turn(&mut crew)], [(0, 1); 2]);
    }

    #[test]
    fn a_recruit_that_never_ran_goes_with_its_crew() {
        let (crew, guard) = (Crew::default(), Arc::new(()));
        let held = (crew.executor(), guard.clone());
        crew.executor().execute(async move { drop(held) });
        drop(crew);
        assert_eq!(Arc::strong_count(&guard), 1);
    }
}
