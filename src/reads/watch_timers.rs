//! What can happen to a watch besides its events.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, Sleep, sleep_until};

pub(super) struct WatchTimers {
    /// It is `None` if there is never anything to send in place of an event.
    bookmark_interval: Option<Duration>,
    deadline: Instant,
    /// It fires at the next bookmark or the deadline, whichever is first.
    timer: Pin<Box<Sleep>>,
    end_requested: BoxFuture<'static, ()>,
}

pub(super) enum Due {
    Bookmark,
    End,
}

impl WatchTimers {
    pub fn new(
        bookmark_interval: Option<Duration>,
        deadline: Instant,
        end_requested: BoxFuture<'static, ()>,
    ) -> Self {
        let timer = Box::pin(sleep_until(next_time(bookmark_interval, deadline)));
        Self { bookmark_interval, deadline, timer, end_requested }
    }

    /// It must not be called again after [`Due::End`].
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Due> {
        if self.end_requested.poll_unpin(cx).is_ready() {
            return Poll::Ready(Due::End);
        }
        ready!(self.timer.poll_unpin(cx));
        if self.timer.deadline() >= self.deadline {
            return Poll::Ready(Due::End);
        }
        self.timer.as_mut().reset(next_time(self.bookmark_interval, self.deadline));
        Poll::Ready(Due::Bookmark)
    }
}

fn next_time(bookmark_interval: Option<Duration>, deadline: Instant) -> Instant {
    bookmark_interval.map_or(deadline, |interval| deadline.min(Instant::now() + interval))
}
