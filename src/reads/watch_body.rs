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
use strawpoll::Strawpoll;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{
    MAX_LIST_TIME, Reading,
    watch_timers::{Due, WatchTimers},
};
use crate::{
    api::{
        Revision,
        options::{WatchOptions, WatchStart},
        render::{Detail, Renderer},
        request::Bypass,
        status::Status,
    },
    cache::{
        Ending, Interest, Polled, Segments, Unresumable,
        gzip::{self, Piece},
    },
    http::Body,
    limit::{Client, ListRoom, Slot},
    mirror::{Live, Mirrors, OpenListing, SentEvents, Subscription, TooSlow},
};

/// client-go lists again if a watch ends within a second and brought no event.
pub const MIN_WATCH_TIME: Duration = Duration::from_millis(1200);

/// A watch that is due to end first gets this many more chunks of its backlog.
const LAST_CHUNKS: u32 = 16;

/// Whether a watch is what an informer sends in place of a list.
pub(super) fn is_streaming_list(options: WatchOptions) -> bool {
    options.needs_watch_list && options.bookmarks && matches!(options.start, WatchStart::State(_))
}

/// The ADDED events that a watch starts with.
pub(super) struct InitialEvents {
    pub listing: OpenListing,
    pub bytes: usize,
    pub _room: ListRoom,
}

/// All that a watch's body needs but the revision to start from.
pub(super) struct WatchPlan {
    pub mirrors: Arc<Mirrors>,
    pub live: Arc<Live>,
    pub client: Arc<Client>,
    pub interest: Interest,
    pub is_gzip: bool,
    pub allows_bookmarks: bool,
    bookmark_interval: Duration,
    pub started: Instant,
    pub deadline: Instant,
    pub sent: Arc<SentEvents>,
    end_requested: BoxFuture<'static, ()>,
}

impl WatchPlan {
    pub fn new(
        reading: &Reading<'_>,
        options: WatchOptions,
        end_requested: BoxFuture<'static, ()>,
    ) -> Self {
        // The apiserver too ends a watch that names no timeout after 30 to 60 minutes.
        let default_timeout = || Duration::from_secs(fastrand::u64(1800..3600));
        let started = Instant::now();
        let read = reading.read;
        let savings = reading.terms.savings;
        // From 1.37, the apiserver compresses streaming lists too.
        let may_compress = savings.compresses_watch || is_streaming_list(options);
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
            is_gzip: read.gzip && may_compress,
            allows_bookmarks: options.bookmarks,
            bookmark_interval: reading.reads.bookmark_interval,
            started,
            deadline: started + options.timeout.unwrap_or_else(default_timeout),
            sent: Arc::default(),
            end_requested,
        }
    }

    pub fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.live.schema, detail: self.interest.detail }
    }

    /// The gzip stream for a response that is only starting, if it is to be compressed.
    pub fn new_gzip_stream(&self) -> Option<gzip::Stream> {
        self.is_gzip.then(gzip::Stream::default)
    }

    pub fn earliest_silent_end(&self) -> Instant {
        self.deadline.min(self.started + MIN_WATCH_TIME)
    }

    pub fn subscribe(&self, after: Revision) -> Result<Subscription, Unresumable> {
        Subscription::new(self.live.clone(), self.interest.clone(), after, self.sent.clone())
    }

    /// Has the client pay for what its watch costs others. The slot is held while the watch lasts.
    pub fn charge(&self, subscription: &mut Subscription) -> Result<Option<Slot>, Bypass> {
        self.client.note_work(subscription.backlog(), 0);
        if !subscription.is_crowding() {
            return Ok(None);
        }
        let slot = self.client.crowding_watches.take().ok_or(Bypass::Selector)?;
        Ok(Some(slot))
    }

    /// The body goes on with `gzip`, which may already hold the start of the response, and finishes it.
    pub fn into_body(
        self,
        subscription: Subscription,
        after: Revision,
        initial: Option<InitialEvents>,
        gzip: Option<gzip::Stream>,
    ) -> Body {
        let now = Instant::now();
        let earliest_silent_end = self.earliest_silent_end();
        let Self { mirrors, live, interest, allows_bookmarks, deadline, end_requested, .. } = self;
        let bookmark_interval =
            (allows_bookmarks || interest.skips_noise).then_some(self.bookmark_interval);
        if after > live.revision() {
            // A watcher that is ahead of the mirror could not be bridged, so the mirror must close the
            // distance. Asking is enough: the watch need not wait for that.
            let _not_awaited = live.catch_up();
        }
        let end_requested = async move {
            end_requested.await;
            // A last bookmark at etcd's present revision is one that any replica can resume from.
            let finish = async { tokio::join!(live.catch_up(), sleep_until(earliest_silent_end)) };
            Box::pin(finish).await;
        };
        let timers = WatchTimers::new(bookmark_interval, deadline, end_requested.boxed());
        Body::new(WatchBody {
            subscription,
            detail: interest.detail,
            gzip,
            allows_bookmarks,
            is_yet_to_speak: allows_bookmarks && initial.is_none(),
            requested: if initial.is_some() { 0 } else { after },
            initial,
            initial_deadline: deadline.min(now + MAX_LIST_TIME),
            bookmarked: 0,
            segments: mirrors.segments.clone(),
            timers: Strawpoll::new(timers),
            stage: WatchStage::Following,
            earliest_silent_end,
        })
    }
}

struct WatchBody {
    subscription: Subscription,
    detail: Detail,
    gzip: Option<gzip::Stream>,
    allows_bookmarks: bool,
    /// It has yet to find out whether it starts with events, or else with a bookmark.
    is_yet_to_speak: bool,
    /// No bookmark is sent below this, and only a first one at it.
    requested: Revision,
    /// The highest bookmark so far.
    bookmarked: Revision,
    /// The initial events that are still to be sent.
    initial: Option<InitialEvents>,
    initial_deadline: Instant,
    segments: Arc<Segments>,
    /// They are polled only when one of them is woken, not for every event.
    timers: Strawpoll<WatchTimers>,
    stage: WatchStage,
    /// Before this, the watch ends only with an event or a bookmark.
    earliest_silent_end: Instant,
}

enum WatchStage {
    Following,
    Ending {
        chunks_left: u32,
    },
    /// Nothing more is sent. It ends when the timer fires.
    Lingering(Pin<Box<Sleep>>),
    Ended,
}

impl WatchBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if let Some(InitialEvents { listing, .. }) = &self.initial {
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
            let bookmark_due = matches!(self.stage, WatchStage::Following) && self.poll_timers(cx);
            let next = match &mut self.stage {
                WatchStage::Ended => return Poll::Ready(None),
                WatchStage::Lingering(timer) => return timer.poll_unpin(cx).map(|()| None),
                WatchStage::Following if bookmark_due => Polled::Bookmark,
                WatchStage::Following => self.subscription.poll(cx.waker(), self.gzip.as_mut()),
                WatchStage::Ending { chunks_left: 0 } => Polled::End(Ending::Clean),
                WatchStage::Ending { chunks_left } => {
                    *chunks_left -= 1;
                    match self.subscription.poll(cx.waker(), self.gzip.as_mut()) {
                        Polled::CaughtUp | Polled::Bookmark => Polled::End(Ending::Clean),
                        next => next,
                    }
                }
            };
            let is_first = std::mem::take(&mut self.is_yet_to_speak);
            match next {
                Polled::Events(chunk) => return Poll::Ready(Some(chunk)),
                Polled::CaughtUp if is_first => {
                    if let Some(bookmark) = self.first_bookmark() {
                        return Poll::Ready(Some(bookmark));
                    }
                }
                Polled::CaughtUp => return Poll::Pending,
                Polled::End(ending) => match self.end(ending) {
                    Some(last) => return Poll::Ready(Some(last)),
                    None if Instant::now() < self.earliest_silent_end => {
                        let timer = Box::pin(sleep_until(self.earliest_silent_end));
                        self.stage = WatchStage::Lingering(timer);
                    }
                    None => {}
                },
                Polled::Bookmark => {
                    if let Some(bookmark) = self.bookmark() {
                        return Poll::Ready(Some(bookmark));
                    }
                }
            }
        }
    }

    /// Starts the ending if it is time. Returns whether a bookmark is due.
    fn poll_timers(&mut self, cx: &mut Context<'_>) -> bool {
        match Pin::new(&mut self.timers).poll_fn(cx, |timers, cx| timers.get_mut().poll(cx)) {
            Poll::Ready(Due::Bookmark) => true,
            Poll::Ready(Due::End) => {
                self.stage = WatchStage::Ending { chunks_left: LAST_CHUNKS };
                false
            }
            Poll::Pending => false,
        }
    }

    /// Ends the watch, and returns its last frame if it has one.
    fn end(&mut self, ending: Ending) -> Option<Bytes> {
        self.stage = WatchStage::Ended;
        self.initial = None;
        match ending {
            Ending::Clean => self.bookmark(),
            Ending::Expired => {
                let status = Status::too_old(self.requested, self.subscription.live.revision());
                let error = self.renderer().error(&status);
                Some(self.own(error.into()))
            }
        }
    }

    /// client-go lists again if a watch is cut within a second and has brought nothing, as when a replica
    /// is killed. A bookmark prevents that, even one at the revision that the caller already has.
    fn first_bookmark(&mut self) -> Option<Bytes> {
        if self.subscription.live.revision() < self.requested {
            return None;
        }
        let bookmark = self.renderer().bookmark(self.requested, false);
        Some(self.own(bookmark.into()))
    }

    /// A bookmark, or what stands in for one, if that would move the caller's revision on.
    fn bookmark(&mut self) -> Option<Bytes> {
        if !self.allows_bookmarks {
            let skipped = self.subscription.take_skipped()?;
            return Some(self.own(skipped));
        }
        self.bookmarked = self.bookmarked.max(self.subscription.position());
        if self.bookmarked <= self.requested {
            return None;
        }
        let bookmark = self.renderer().bookmark(self.bookmarked, false);
        Some(self.own(bookmark.into()))
    }

    fn own(&mut self, frame: Bytes) -> Bytes {
        unshared_chunk(frame, self.gzip.as_mut())
    }

    fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.subscription.live.schema, detail: self.detail }
    }
}

/// What to send for frames that no other watcher gets. Compressing them would cost CPU for each watcher.
pub(super) fn unshared_chunk(frames: Bytes, gzip: Option<&mut gzip::Stream>) -> Bytes {
    match gzip {
        Some(gzip) => gzip.push(&Piece::stored(&frames)),
        None => frames,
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
        let chunk = match ready!(body.poll_chunk(cx)) {
            Some(chunk) => Some(chunk),
            None => body.gzip.take().map(gzip::Stream::finish),
        };
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }
}
