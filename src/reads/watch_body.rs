//! The body of a watch that a mirror serves: its events, its bookmarks and its end.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http_body::Frame;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{MAX_LIST_TIME, Reading};
use crate::{
    api::{
        Revision,
        options::{WatchOptions, WatchStart},
        render::{Detail, Renderer},
        request::Bypass,
        status::Status,
    },
    cache::{
        Ending, Interest, Next, Segments, Unresumable,
        gzip::{self, Piece},
    },
    http::Body,
    limit::{Client, Reservation, Slot},
    mirror::{Live, Mirrors, OpenListing, Subscription, TooSlow},
};

/// client-go lists again if a watch ends within a second and brought no event.
pub const MIN_WATCH_TIME: Duration = Duration::from_millis(1200);

/// A watch that is due to end first gets this many more chunks of its backlog.
const LAST_CHUNKS: u32 = 16;

/// All that a watch's body needs but the revision to start from.
pub(super) struct Plan {
    pub mirrors: Arc<Mirrors>,
    pub live: Arc<Live>,
    pub client: Arc<Client>,
    pub interest: Interest,
    pub is_gzip: bool,
    pub allows_bookmarks: bool,
    bookmark_interval: Duration,
    pub started: Instant,
    pub deadline: Instant,
    end_requested: BoxFuture<'static, ()>,
}

impl Plan {
    pub fn new(
        reading: &Reading<'_>,
        options: WatchOptions,
        end_requested: BoxFuture<'static, ()>,
    ) -> Self {
        let as_the_apiserver = || Duration::from_secs(fastrand::u64(1800..3600));
        let started = Instant::now();
        let read = reading.read;
        let savings = reading.terms.savings;
        // From 1.37, the apiserver compresses these too.
        let is_streaming_list = options.needs_watch_list
            && options.bookmarks
            && matches!(options.start, WatchStart::State(_));
        // In a shared window, the size of an event tells whoever wrote it about its neighbours' contents.
        let is_confidential = matches!(
            (&*read.resource.group, &*read.resource.plural),
            ("", "secrets" | "configmaps")
        );
        Self {
            mirrors: reading.reads.mirrors.clone(),
            live: reading.live.clone(),
            client: reading.terms.client.clone(),
            interest: Interest {
                selector: reading.selector.clone(),
                detail: reading.detail(),
                skips_noise: savings.skips_noise,
                shares_a_window: read.gzip && savings.compresses_watch && !is_confidential,
            },
            is_gzip: read.gzip && (savings.compresses_watch || is_streaming_list),
            allows_bookmarks: options.bookmarks,
            bookmark_interval: reading.reads.bookmark_interval,
            started,
            deadline: started + options.timeout.unwrap_or_else(as_the_apiserver),
            end_requested,
        }
    }

    pub fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.live.schema, detail: self.interest.detail }
    }

    pub fn earliest_silent_end(&self) -> Instant {
        self.deadline.min(self.started + MIN_WATCH_TIME)
    }

    pub fn subscribe(&self, after: Revision) -> Result<Subscription, Unresumable> {
        Subscription::new(self.live.clone(), self.interest.clone(), after)
    }

    /// Has the client pay for what its watch costs others. The slot is held while the watch lasts.
    pub fn charge(&self, subscription: &Subscription) -> Result<Option<Slot>, Bypass> {
        self.client.note_work(subscription.backlog(), 0);
        let slot = || self.client.crowding_watches.take().ok_or(Bypass::Selector);
        subscription.is_crowding().then(slot).transpose()
    }

    pub fn into_body(
        self,
        subscription: Subscription,
        after: Revision,
        initial: Option<(OpenListing, Reservation)>,
    ) -> Body {
        let now = Instant::now();
        let earliest_silent_end = self.earliest_silent_end();
        let Self {
            mirrors,
            live,
            interest,
            is_gzip,
            allows_bookmarks,
            deadline,
            end_requested,
            ..
        } = self;
        let bookmark_interval =
            (allows_bookmarks || interest.skips_noise).then_some(self.bookmark_interval);
        if after > live.revision() {
            // A watcher that is ahead of the mirror could not be bridged, so close the distance.
            drop(live.catch_up());
        }
        let end_requested = async move {
            end_requested.await;
            // A last bookmark at etcd's present revision is one that any replica can resume from.
            let finish = async { tokio::join!(live.catch_up(), sleep_until(earliest_silent_end)) };
            Box::pin(finish).await;
        };
        Body::new(WatchBody {
            subscription,
            detail: interest.detail,
            gzip: is_gzip.then(gzip::Stream::default),
            allows_bookmarks,
            requested: if initial.is_some() { 0 } else { after },
            initial,
            initial_deadline: deadline.min(now + MAX_LIST_TIME),
            bookmarked: 0,
            segments: mirrors.segments.clone(),
            timer: Box::pin(sleep_until(
                bookmark_interval.map_or(deadline, |every| deadline.min(now + every)),
            )),
            bookmark_interval,
            deadline,
            end_requested: end_requested.boxed(),
            stage: Stage::Following,
            earliest_silent_end,
        })
    }
}

struct WatchBody {
    subscription: Subscription,
    detail: Detail,
    gzip: Option<gzip::Stream>,
    allows_bookmarks: bool,
    /// No bookmark is sent at or below this.
    requested: Revision,
    /// The highest bookmark so far.
    bookmarked: Revision,
    /// The initial events that are still to be sent.
    initial: Option<(OpenListing, Reservation)>,
    initial_deadline: Instant,
    segments: Arc<Segments>,
    /// `None` if there is never anything to send in place of an event.
    bookmark_interval: Option<Duration>,
    deadline: Instant,
    /// The next bookmark or the deadline, whichever is first.
    timer: Pin<Box<Sleep>>,
    end_requested: BoxFuture<'static, ()>,
    stage: Stage,
    /// Before this, it ends only with an event or a bookmark.
    earliest_silent_end: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Following,
    Ending {
        chunks_left: u32,
    },
    /// Nothing more is sent. It ends when the timer fires.
    Lingering,
    Ended,
}

impl WatchBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if let Some((listing, _)) = &self.initial {
            if !listing.is_finished() && Instant::now() >= self.initial_deadline {
                listing.cut_off();
            }
            match listing.next_chunk(&self.segments, self.gzip.as_mut()) {
                Ok(Some(chunk)) => return Poll::Ready(Some(chunk)),
                Ok(None) => self.initial = None,
                // Its revisions so far are in no order, so none of them is a place to resume from.
                Err(TooSlow) => return Poll::Ready(self.end(Ending::Expired)),
            }
        }
        loop {
            let bookmark_due = self.stage == Stage::Following && self.poll_timers(cx);
            let next = match &mut self.stage {
                Stage::Ended => return Poll::Ready(None),
                Stage::Lingering => return self.timer.poll_unpin(cx).map(|()| None),
                Stage::Following if bookmark_due => Next::Bookmark,
                Stage::Following => self.subscription.poll(cx.waker(), self.gzip.as_mut()),
                Stage::Ending { chunks_left: 0 } => Next::End(Ending::Clean),
                Stage::Ending { chunks_left } => {
                    *chunks_left -= 1;
                    match self.subscription.poll(cx.waker(), self.gzip.as_mut()) {
                        Next::CaughtUp | Next::Bookmark => Next::End(Ending::Clean),
                        next => next,
                    }
                }
            };
            match next {
                Next::Events(chunk) => return Poll::Ready(Some(chunk)),
                Next::CaughtUp => return Poll::Pending,
                Next::End(ending) => match self.end(ending) {
                    Some(last) => return Poll::Ready(Some(last)),
                    None if Instant::now() < self.earliest_silent_end => {
                        self.timer.as_mut().reset(self.earliest_silent_end);
                        self.stage = Stage::Lingering;
                    }
                    None => {}
                },
                Next::Bookmark => {
                    if let Some(bookmark) = self.bookmark() {
                        return Poll::Ready(Some(bookmark));
                    }
                }
            }
        }
    }

    /// Starts the ending if it is time. Returns whether a bookmark is due.
    fn poll_timers(&mut self, cx: &mut Context<'_>) -> bool {
        let fired = self.timer.poll_unpin(cx).is_ready();
        if (fired && self.timer.deadline() >= self.deadline)
            || self.end_requested.poll_unpin(cx).is_ready()
        {
            self.stage = Stage::Ending { chunks_left: LAST_CHUNKS };
        } else if fired && let Some(interval) = self.bookmark_interval {
            self.timer.as_mut().reset(self.deadline.min(Instant::now() + interval));
        }
        fired
    }

    /// The last frame, if there is one.
    fn end(&mut self, ending: Ending) -> Option<Bytes> {
        self.stage = Stage::Ended;
        self.initial = None;
        match ending {
            Ending::Clean => self.bookmark(),
            Ending::Expired => {
                let status = Status::too_old(self.requested, self.subscription.live.revision());
                Some(self.own(self.renderer().error(&status).into()))
            }
        }
    }

    fn bookmark(&mut self) -> Option<Bytes> {
        if !self.allows_bookmarks {
            return self.subscription.take_skipped().map(|event| self.own(event));
        }
        let position = self.subscription.position().max(self.bookmarked);
        self.bookmarked = position;
        (position > self.requested)
            .then(|| self.own(self.renderer().bookmark(position, false).into()))
    }

    /// What to send for a frame that no other watcher gets.
    fn own(&mut self, frame: Bytes) -> Bytes {
        self.gzip.as_mut().map(|gzip| gzip.push(&Piece::stored(&frame))).unwrap_or(frame)
    }

    fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.subscription.live.schema, detail: self.detail }
    }
}

impl http_body::Body for WatchBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let body = self.get_mut();
        let chunk = ready!(body.poll_chunk(cx)).or_else(|| Some(body.gzip.take()?.finish(&[])));
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }
}
