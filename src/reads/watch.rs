//! Answering a WATCH.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::Response;
use http_body::Frame;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{MAX_LIST_TIME, Miss, Reading, respond};
use crate::{
    api::{
        Revision,
        accept::Projection,
        options::{Freshness, WatchOptions, WatchStart},
        render::Renderer,
        request::Bypass,
        schema::WatchList,
        status::Status,
    },
    cache::{Ending, Listing, Next, Segments, Unresumable},
    http::Body,
    limit::Reservation,
    mirror::{OpenListing, Subscription, TooSlow},
};

/// client-go lists again if a watch ends within a second and brought no event.
pub const MIN_WATCH_TIME: Duration = Duration::from_millis(1200);

/// A watch that is due to end first gets this many more chunks of its backlog.
const LAST_CHUNKS: u32 = 16;

impl Reading<'_> {
    pub(super) async fn watch(
        &mut self,
        options: WatchOptions,
        end_requested: BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Miss> {
        let (live, projection) = (self.live.clone(), self.read.form.projection);
        let streams = live.schema.watch_list != WatchList::Refused;
        if options.needs_watch_list && !streams {
            return Err(Bypass::Parameter.into());
        }
        if live.is_stale() {
            return Err(Bypass::Stale.into());
        }
        let (after, state) = match options.start {
            WatchStart::After(revision) => (revision, None),
            WatchStart::Now(freshness) => (self.state(freshness).await?.revision, None),
            WatchStart::State(freshness) => {
                // Without streaming lists, the apiserver too starts from whatever it holds.
                let store = self.state(if streams { freshness } else { Freshness::Any }).await?;
                (store.revision, Some(store))
            }
        };
        let subscription = match live.subscribe(self.selector.clone(), projection, after) {
            Ok(subscription) => subscription,
            Err(_) if !matches!(options.start, WatchStart::After(_)) => {
                return Err(Bypass::NoProof.into());
            }
            Err(Unresumable::InGap(oldest)) => return Ok(self.too_old(after, oldest)),
            Err(Unresumable::BelowFloor(oldest)) => {
                return self.forward_resume().map_or_else(|| Ok(self.too_old(after, oldest)), Err);
            }
        };
        let client = self.terms.client;
        let crowding = match subscription.is_crowding() {
            true => Some(client.crowding_watches.take().ok_or(Bypass::Selector)?),
            false => None,
        };
        client.note_work(subscription.backlog(), 0);
        if after > live.revision() {
            // A watcher that is ahead of the mirror could not be bridged, so close the distance.
            drop(live.catch_up());
        }

        let mut initial = None;
        if let Some(store) = state {
            let (schema, ends) = (live.schema.clone(), streams && options.bookmarks);
            let end = ends.then(|| Renderer { schema: &schema, projection }.bookmark(after, true));
            let start = move |view| {
                Listing::initial_events(view, schema, projection, end.unwrap_or_default())
            };
            let (listing, room) = self.reads.scans.start(client, self.view(store), start).await?;
            initial = Some((self.reads.mirrors.open_listing(listing), room));
        }
        let now = Instant::now();
        let deadline =
            now + options.timeout.unwrap_or_else(|| Duration::from_secs(fastrand::u64(1800..3600)));
        let bookmark_interval = options.bookmarks.then_some(self.reads.bookmark_interval);
        let mirror = live.clone();
        let end_requested = async move {
            end_requested.await;
            // A last bookmark at etcd's present revision is one that any replica can resume from.
            let finish =
                async { tokio::join!(mirror.catch_up(), sleep_until(now + MIN_WATCH_TIME)) };
            Box::pin(finish).await;
        };
        let body = WatchBody {
            subscription,
            projection,
            requested: if initial.is_some() { 0 } else { after },
            initial,
            initial_deadline: deadline.min(now + MAX_LIST_TIME),
            bookmarked: 0,
            segments: self.reads.mirrors.segments.clone(),
            timer: Box::pin(sleep_until(
                bookmark_interval.map_or(deadline, |every| deadline.min(now + every)),
            )),
            bookmark_interval,
            deadline,
            end_requested: end_requested.boxed(),
            stage: Stage::Following,
        };
        Ok(respond(&live.schema, true, Body::new(body).holding_any(crowding)))
    }

    /// Each forwarded watch stays upstream for minutes, so only a few may be.
    fn forward_resume(&self) -> Option<Miss> {
        let allowed = self.reads.mirrors.settings.max_forwarded_resumes > 0;
        self.live
            .forwarded_watches
            .take()
            .filter(|_| allowed)
            .map(|slot| Miss::Forward(Bypass::Revision, Some(slot)))
    }

    fn too_old(&self, requested: Revision, oldest: Revision) -> Response<Body> {
        let renderer =
            Renderer { schema: &self.live.schema, projection: self.read.form.projection };
        respond(
            &self.live.schema,
            true,
            Body::streamed(renderer.error(&Status::too_old(requested, oldest))),
        )
    }
}

struct WatchBody {
    subscription: Subscription,
    projection: Projection,
    /// No bookmark is sent at or below this.
    requested: Revision,
    /// The highest bookmark so far.
    bookmarked: Revision,
    /// The initial events that are still to be sent.
    initial: Option<(OpenListing, Reservation)>,
    initial_deadline: Instant,
    segments: Arc<Segments>,
    /// `None` if the caller does not allow bookmarks.
    bookmark_interval: Option<Duration>,
    deadline: Instant,
    /// The next bookmark or the deadline, whichever is first.
    timer: Pin<Box<Sleep>>,
    end_requested: BoxFuture<'static, ()>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Following,
    Ending { chunks_left: u32 },
    Ended,
}

impl WatchBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if let Some((listing, _)) = &self.initial {
            if !listing.is_finished() && Instant::now() >= self.initial_deadline {
                listing.cut_off();
            }
            match listing.next_chunk(&self.segments) {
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
                Stage::Following if bookmark_due => Next::Bookmark,
                Stage::Following => self.subscription.poll(cx.waker()),
                Stage::Ending { chunks_left: 0 } => Next::End(Ending::Clean),
                Stage::Ending { chunks_left } => {
                    *chunks_left -= 1;
                    match self.subscription.poll(cx.waker()) {
                        Next::CaughtUp | Next::Bookmark => Next::End(Ending::Clean),
                        next => next,
                    }
                }
            };
            match next {
                Next::Events(chunk) => return Poll::Ready(Some(chunk)),
                Next::CaughtUp => return Poll::Pending,
                Next::End(ending) => return Poll::Ready(self.end(ending)),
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
        (self.stage, self.initial) = (Stage::Ended, None);
        match ending {
            Ending::Clean => self.bookmark(),
            Ending::Expired => {
                let status = Status::too_old(self.requested, self.subscription.live.revision());
                Some(self.renderer().error(&status).into())
            }
        }
    }

    fn bookmark(&mut self) -> Option<Bytes> {
        let position = self.subscription.position().max(self.bookmarked);
        self.bookmarked = position;
        let wanted = self.bookmark_interval.is_some() && position > self.requested;
        wanted.then(|| self.renderer().bookmark(position, false).into())
    }

    fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.subscription.live.schema, projection: self.projection }
    }
}

impl http_body::Body for WatchBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.get_mut().poll_chunk(cx).map(|chunk| chunk.map(|chunk| Ok(Frame::data(chunk))))
    }
}
