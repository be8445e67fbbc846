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

/// Stands between a task and things that seldom wake it, and remembers whether they have.
#[derive(Default)]
pub struct Bell(Option<(Arc<Clapper>, Waker)>);

struct Clapper {
    rung: AtomicBool,
    task: Waker,
}

impl Wake for Clapper {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

impl Bell {
    /// The context to poll with, unless nothing that was polled with it has woken since.
    pub fn answer(&mut self, cx: &Context<'_>) -> Option<Context<'_>> {
        // Whatever holds the waker of another task must be polled again.
        self.0.take_if(|(clapper, _)| !clapper.task.will_wake(cx.waker()));
        let (clapper, waker) = self.0.get_or_insert_with(|| {
            let clapper = Arc::new(Clapper { rung: true.into(), task: cx.waker().clone() });
            (clapper.clone(), clapper.into())
        });
        // The processor runs on past a load that misses its cache, but waits for a swap.
        let rung = clapper.rung.load(SeqCst) && clapper.rung.swap(false, SeqCst);
        rung.then(|| Context::from_waker(waker))
    }

    /// Has the next [`Self::answer`] succeed. Call it when a poll was ready, as that leaves no waker behind.
    pub fn ring(&self) {
        if let Some((clapper, _)) = &self.0 {
            clapper.rung.store(true, SeqCst);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wakes::Wakes;

    fn answer(bell: &mut Bell, task: &Waker) -> Option<Waker> {
        bell.answer(&Context::from_waker(task)).map(|cx| cx.waker().clone())
    }

    #[test]
    fn each_ring_is_answered_once_and_wakes_the_latest_task() {
        let mut bell = Bell::default();
        for wakes in [Arc::<Wakes>::default(), Arc::default()] {
            let task = Waker::from(wakes.clone());
            let source = answer(&mut bell, &task).unwrap();
            for rings in 1..=2 {
                assert!(answer(&mut bell, &task).is_none());
                source.wake_by_ref();
                assert_eq!(wakes.count(), rings);
                assert!(answer(&mut bell, &task).is_some());
            }
        }
    }
}
