//! Skipping polls that cannot have news.
//!
//! A task that is woken for an event also polls its timers, its cancellation and its socket. With
//! thousands of connections each of those is a cache miss, and such misses are most of the cost of fan-out.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
};

use futures_util::task::AtomicWaker;

/// Stands between a task and things that seldom wake it, and remembers whether they have.
pub struct Bell {
    clapper: Arc<Clapper>,
    waker: Waker,
}

#[derive(Default)]
struct Clapper {
    rung: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Clapper {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, SeqCst);
        self.task.wake();
    }
}

impl Default for Bell {
    fn default() -> Self {
        let clapper = Arc::new(Clapper { rung: AtomicBool::new(true), ..Clapper::default() });
        Self { waker: clapper.clone().into(), clapper }
    }
}

impl Bell {
    /// The context to poll with, unless nothing that was polled with it has woken since.
    pub fn answer(&self, cx: &Context<'_>) -> Option<Context<'_>> {
        self.clapper.task.register(cx.waker());
        self.clapper.rung.swap(false, SeqCst).then(|| Context::from_waker(&self.waker))
    }

    /// Has the next [`Self::answer`] succeed. Call it when a poll was ready, as that leaves no waker behind.
    pub fn ring(&self) {
        self.clapper.rung.store(true, SeqCst);
    }
}
