//! An HTTP/2 connection and its streams, run as one tokio task.
//!
//! hyper wants to spawn a future for each stream. [`ConnectionTasks`] is the executor that it
//! spawns them on. Each such future, and the connection itself, has a waker that sets one bit of a
//! shared [`WakeSet`], and only the first bit wakes the tokio task. That task then takes a turn: it
//! polls the streams whose bits are set, and then the connection, which writes what they produced.
//!
//! The obvious way is to let hyper spawn on tokio. A watch event then wakes the stream's task, which
//! wakes the connection's task, often on another core, and each stream's frames leave in a write of
//! their own. `FuturesUnordered` is no cure: having polled all its futures, it wakes its task again.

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

/// Low bit `i` stands for the spawned futures whose index is `i`, modulo this.
const SPAWNED_BITS: usize = 61;
const CONNECTION: u64 = 1 << SPAWNED_BITS;
/// A future has been spawned, and not yet polled.
const NEWLY_SPAWNED: u64 = CONNECTION << 1;
/// A turn is under way, so setting a bit need not wake the task.
const AWAKE: u64 = CONNECTION << 2;

/// Enough to read a request and answer it. After these, other tasks get their turn.
const MAX_PASSES: usize = 4;

/// The futures that hyper has spawned for one connection. The owner polls the connection through it.
pub struct ConnectionTasks {
    woken: Arc<WakeSet>,
    connection: Waker,
    spawned: Slab<(BoxFuture<'static, ()>, Waker)>,
}

/// Which futures have been woken since they were last polled.
#[derive(Default)]
struct WakeSet {
    bits: AtomicU64,
    task: AtomicWaker,
    newly_spawned: Mutex<Vec<BoxFuture<'static, ()>>>,
}

impl WakeSet {
    fn set(&self, bit: u64) {
        if self.bits.fetch_or(bit, SeqCst) == 0 {
            self.task.wake();
        }
    }

    fn waker(self: &Arc<Self>, bit: u64) -> Waker {
        Arc::new(SpawnedWaker { woken: self.clone(), bit }).into()
    }
}

/// The set itself is the connection's waker.
impl Wake for WakeSet {
    fn wake(self: Arc<Self>) {
        self.set(CONNECTION);
    }
}

struct SpawnedWaker {
    woken: Arc<WakeSet>,
    bit: u64,
}

impl Wake for SpawnedWaker {
    fn wake(self: Arc<Self>) {
        self.woken.set(self.bit);
    }
}

#[derive(Clone)]
pub struct Executor {
    woken: Arc<WakeSet>,
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        self.woken.newly_spawned.lock().push(Box::pin(future));
        self.woken.set(NEWLY_SPAWNED);
    }
}

impl Default for ConnectionTasks {
    fn default() -> Self {
        let woken = Arc::new(WakeSet { bits: CONNECTION.into(), ..WakeSet::default() });
        Self { connection: woken.clone().into(), woken, spawned: Slab::new() }
    }
}

impl ConnectionTasks {
    pub fn executor(&self) -> Executor {
        Executor { woken: self.woken.clone() }
    }

    /// What the connection is polled with.
    pub fn context(&self) -> Context<'_> {
        Context::from_waker(&self.connection)
    }

    /// One turn: polls the woken futures and then the connection, for as long as they wake each other.
    pub fn poll_with<T>(
        &mut self,
        cx: &Context<'_>,
        mut connection: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.woken.task.register(cx.waker());
        for _ in 0..MAX_PASSES {
            let bits = self.woken.bits.swap(AWAKE, SeqCst);
            self.poll_spawned(bits);
            let bits_meanwhile = self.woken.bits.fetch_and(!CONNECTION, SeqCst);
            let is_woken = (bits | bits_meanwhile) & CONNECTION != 0;
            if is_woken && let Poll::Ready(output) = connection(&mut self.context()) {
                return Poll::Ready(output);
            }
            if self.woken.bits.compare_exchange(AWAKE, 0, SeqCst, SeqCst).is_ok() {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll_spawned(&mut self, mut bits: u64) {
        if bits & NEWLY_SPAWNED != 0 {
            for future in self.woken.newly_spawned.lock().drain(..) {
                let bit = 1 << (self.spawned.vacant_key() % SPAWNED_BITS);
                self.spawned.insert((future, self.woken.waker(bit)));
                bits |= bit;
            }
        }
        bits &= CONNECTION - 1;
        while bits != 0 {
            let first = bits.trailing_zeros() as usize;
            bits &= bits - 1;
            for index in (first..self.spawned.capacity()).step_by(SPAWNED_BITS) {
                if let Some((future, waker)) = self.spawned.get_mut(index)
                    && future.as_mut().poll(&mut Context::from_waker(waker)).is_ready()
                {
                    self.spawned.try_remove(index);
                }
            }
        }
    }
}

/// Awaited directly, it runs until its last spawned future has ended.
impl Future for ConnectionTasks {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Poll::Pending = self.poll_with(cx, |_| Poll::<Infallible>::Pending);
        let ended = self.spawned.is_empty() && self.woken.newly_spawned.lock().is_empty();
        if ended { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for ConnectionTasks {
    /// A future that was never polled holds an [`Executor`], and so would keep itself alive.
    fn drop(&mut self) {
        let newly_spawned = std::mem::take(&mut *self.woken.newly_spawned.lock());
        // They are dropped outside the lock, because dropping one may spawn another.
        drop(newly_spawned);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;
    use hyper::rt::Executor as _;
    use tokio::sync::oneshot;

    use super::*;
    use crate::testing::Wakes;

    impl Wakes {
        /// How often the task was woken since the last turn, and during this one.
        fn turn(self: &Arc<Self>, tasks: &mut ConnectionTasks) -> (usize, usize) {
            let before = self.take();
            let waker = self.clone().into();
            assert!(
                tasks.poll_with(&Context::from_waker(&waker), |_| Poll::<()>::Pending).is_pending()
            );
            (before, self.take())
        }
    }

    #[test]
    fn an_event_for_any_stream_costs_one_wake_up() {
        let mut tasks = ConnectionTasks::default();
        let task = Arc::<Wakes>::default();
        let senders = Vec::from_iter((0..250).map(|_| {
            let (sender, event) = oneshot::channel();
            let connection = tasks.connection.clone();
            tasks
                .executor()
                .execute(async move { event.await.map(|()| connection.wake()).unwrap() });
            sender
        }));
        assert_eq!(task.turn(&mut tasks), (0, 0));
        for (index, sender) in senders.into_iter().enumerate().rev() {
            sender.send(()).unwrap();
            assert_eq!((task.turn(&mut tasks), tasks.spawned.len()), ((1, 0), index));
        }
        assert!(tasks.now_or_never().is_some());
    }

    #[test]
    fn a_stream_that_is_always_ready_yields_to_other_tasks() {
        let mut tasks = ConnectionTasks::default();
        let task = Arc::<Wakes>::default();
        tasks.executor().execute(poll_fn(|cx| {
            cx.waker().wake_by_ref();
            Poll::Pending
        }));
        assert_eq!([task.turn(&mut tasks), task.turn(&mut tasks)], [(0, 1); 2]);
    }

    #[test]
    fn a_future_that_never_ran_is_dropped_with_its_connection() {
        let tasks = ConnectionTasks::default();
        let guard = Arc::new(());
        let held = (tasks.executor(), guard.clone());
        tasks.executor().execute(async move { drop(held) });
        drop(tasks);
        assert_eq!(Arc::strong_count(&guard), 1);
    }
}
