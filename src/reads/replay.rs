//! A watch from a revision that the mirror never saw: one before its log, or inside a gap.
//!
//! A 410 would make the caller list again, and forwarding the watch would leave it on the apiserver
//! for minutes. So we forward it for a few seconds, with bookmarks. We pass on what the apiserver
//! replays until that reaches a revision that the mirror has, and the mirror goes on from there in
//! the same response. The caller notices nothing, and need not allow bookmarks itself.
//!
//! | The replay | Then |
//! |---|---|
//! | reaches a revision that the mirror has | the mirror goes on |
//! | runs out of time amid events | the watch ends, and the caller's next one starts further on |
//! | gets 410, as the apiserver has restarted | we send the net changes since etcd's state at that revision, or pass on the 410 |
//! | brings nothing, as on a quiet resource of 1.30 | we send the net changes, or else the caller's next replay has no time limit |

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::{Instant, sleep_until};

use super::{
    mark_as_gzip,
    watch_body::{WatchPlan, unshared_chunk},
};
use crate::{
    api::{
        Revision,
        accept::Encoding,
        event::{Framer, Step},
    },
    cache::gzip,
    http::Body,
    limit::Slot,
    mirror::{HeldChanges, NoNetChanges, Subscription},
    traffic::FromMirror,
    upstream::Target,
};

/// The apiserver sends a bookmark about 2 s before a watch's timeout.
const REPLAY_TIME: Duration = Duration::from_secs(3);

pub struct Replay {
    plan: WatchPlan,
    /// The caller has been sent every change up to here.
    at: Revision,
    /// The revision that the caller would give if it had to watch again.
    known: Revision,
    brought_changes: bool,
    /// The mirror would not take its selector. Its next watch is forwarded for that.
    is_refused: bool,
    /// Its place among the replays that have no time limit.
    lasting: Option<Slot>,
}

/// The body of a response that starts with a replay.
struct ReplayBody {
    stage: ReplayStage,
    /// All stages write to this one stream. The mirror takes it over with the watch.
    gzip: Option<gzip::Stream>,
}

enum ReplayStage {
    Forwarding {
        replay: Replay,
        upstream: UpstreamEvents,
    },
    SendingNetChanges {
        replay: Replay,
        changes: Arc<HeldChanges>,
        /// How many of the changes it has passed.
        passed: usize,
    },
    /// The mirror has accepted the watch, and goes on once the last chunk of the replay is out.
    HandingOver {
        replay: Replay,
        subscription: Subscription,
        crowding: Option<Slot>,
    },
    Following(Body),
    Ended,
}

/// What to send, if anything, and what comes after.
struct ReplayTransition {
    frames: Option<Bytes>,
    next: ReplayStage,
}

/// The apiserver's answer to the forwarded watch.
struct UpstreamEvents {
    body: Body,
    encoding: Encoding,
    framer: Framer,
}

impl Replay {
    /// Returns `None` if the caller must get 410.
    pub(super) fn new(plan: WatchPlan, after: Revision) -> Option<Self> {
        let resumes = plan.live.resumes.as_ref()?;
        let lasting = if resumes.is_stuck(after) { Some(resumes.lasting.take()?) } else { None };
        Some(Self {
            plan,
            at: after,
            known: after,
            brought_changes: false,
            is_refused: false,
            lasting,
        })
    }

    /// The replay goes to the mirror's own apiserver, because another's cache of a quiet resource may
    /// be behind the mirror's oldest revision.
    pub fn apiserver(&self) -> Option<Target> {
        self.plan.live.apiserver()
    }

    /// Turns the caller's request into that for the replay.
    pub fn adapt(&self, request: &mut Request<Body>) {
        let own_time = self.plan.deadline - self.plan.started;
        let time = if self.lasting.is_some() { own_time } else { own_time.min(REPLAY_TIME) };
        let given = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let kept = given.filter(|(key, _)| key != "timeoutSeconds" && key != "allowWatchBookmarks");
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(kept)
            .append_pair("allowWatchBookmarks", "true")
            .append_pair("timeoutSeconds", &time.as_secs().to_string())
            .finish();
        if let Ok(uri) = format!("{}?{query}", request.uri().path()).parse() {
            *request.uri_mut() = uri;
        }
        request.headers_mut().remove(header::ACCEPT_ENCODING);
    }

    /// The caller's response, from the apiserver's answer to the adapted request.
    pub fn go_on_from(self, response: Response<Body>) -> Response<Body> {
        if response.status() != StatusCode::OK {
            return response;
        }
        let (mut head, body) = response.into_parts();
        head.headers.remove(header::CONTENT_LENGTH);
        head.extensions
            .insert(FromMirror { listed_bytes: 0, events: Some(self.plan.sent.clone()) });
        if self.plan.is_gzip {
            mark_as_gzip(&mut head.headers);
        }
        let gzip = self.plan.new_gzip_stream();
        let encoding = self.plan.live.schema.encoding;
        let upstream = UpstreamEvents { body, encoding, framer: Framer::new(encoding) };
        let body = ReplayBody { stage: ReplayStage::Forwarding { replay: self, upstream }, gzip };
        let frames = stream::unfold(body, |body| async {
            let (chunk, body) = body.next_chunk().await?;
            Some((Ok::<_, Infallible>(Frame::data(chunk)), body))
        });
        Response::from_parts(head, Body::new(StreamBody::new(frames)))
    }

    /// Passes on the apiserver's next event.
    async fn forward(mut self, mut upstream: UpstreamEvents) -> ReplayTransition {
        // The forwarded watch is closed before any wait, so that it holds no place upstream meanwhile.
        let Some((step, frame)) = upstream.next().await else {
            drop(upstream);
            return self.after_upstream_ended().await;
        };
        let (revision, is_wanted) = match step {
            Step::Change(revision) => {
                self.brought_changes = true;
                (revision, true)
            }
            Step::Bookmark(revision) => (revision, self.plan.allows_bookmarks),
            Step::Error { code: 410 } => {
                drop(upstream);
                return self.after_history_was_lost(frame).await;
            }
            Step::Error { .. } => return ReplayTransition::last(frame),
        };
        self.reach(revision, is_wanted);
        let next = match self.hand_over() {
            Ok(handing_over) => handing_over,
            Err(replay) => ReplayStage::Forwarding { replay: *replay, upstream },
        };
        ReplayTransition { frames: is_wanted.then_some(frame), next }
    }

    /// `gone` is the apiserver's event with the 410.
    async fn after_history_was_lost(self, gone: Bytes) -> ReplayTransition {
        match self.net_changes().await {
            Ok(changes) => self.start_sending(changes),
            Err(NoNetChanges::Unreachable) => self.end(None).await,
            Err(NoNetChanges::Impossible) => ReplayTransition::last(gone),
        }
    }

    async fn after_upstream_ended(self) -> ReplayTransition {
        let now = Instant::now();
        let ran_its_time = now >= self.plan.started + REPLAY_TIME && now < self.plan.deadline;
        let got_nowhere = ran_its_time && !self.brought_changes;
        if !got_nowhere || self.is_refused || self.lasting.is_some() {
            return self.end(None).await;
        }
        match self.net_changes().await {
            Ok(changes) => return self.start_sending(changes),
            Err(NoNetChanges::Impossible) => {
                if let Some(resumes) = &self.plan.live.resumes {
                    resumes.note_stuck(self.known);
                }
            }
            Err(NoNetChanges::Unreachable) => {}
        }
        self.end(None).await
    }

    /// The difference between etcd's state where the caller is and a state of the mirror. The future
    /// borrows nothing, because a plan cannot be shared between threads.
    fn net_changes(&self) -> impl Future<Output = Result<Arc<HeldChanges>, NoNetChanges>> + use<> {
        let at = self.at;
        let mirrors = self.plan.mirrors.clone();
        let live = self.plan.live.clone();
        let client = self.plan.client.clone();
        async move {
            let changes = mirrors.net_changes_from(live, at).await?;
            client.note_work(changes.net.len(), 0);
            Ok(changes)
        }
    }

    fn start_sending(self, changes: Arc<HeldChanges>) -> ReplayTransition {
        let next = ReplayStage::SendingNetChanges { replay: self, changes, passed: 0 };
        ReplayTransition { frames: None, next }
    }

    /// Sends the next chunk of the net changes, or else the bookmark that follows them.
    async fn send_net_changes(
        mut self,
        changes: Arc<HeldChanges>,
        mut passed: usize,
    ) -> ReplayTransition {
        let selector = &self.plan.interest.selector;
        let frames = changes.net.next_chunk(&mut passed, selector, self.plan.renderer());
        if frames.is_some() {
            let next = ReplayStage::SendingNetChanges { replay: self, changes, passed };
            return ReplayTransition { frames, next };
        }
        let end = changes.net.end;
        let mut bookmark = None;
        if self.plan.allows_bookmarks {
            bookmark = Some(self.plan.renderer().bookmark(end, false).into());
        }
        self.reach(end, bookmark.is_some());
        match self.hand_over() {
            Ok(next) => ReplayTransition { frames: bookmark, next },
            Err(replay) => replay.end(bookmark).await,
        }
    }

    /// Notes that the caller has every change up to `revision`, and whether it is told so.
    fn reach(&mut self, revision: Revision, is_told: bool) {
        self.at = self.at.max(revision);
        if is_told {
            self.known = self.at;
        }
    }

    /// Hands over to the mirror, if that can vouch for where we are. Otherwise it returns itself.
    fn hand_over(mut self) -> Result<ReplayStage, Box<Self>> {
        if self.is_refused {
            return Err(Box::new(self));
        }
        let Ok(mut subscription) = self.plan.subscribe(self.at) else {
            return Err(Box::new(self));
        };
        let Ok(crowding) = self.plan.charge(&mut subscription) else {
            self.is_refused = true;
            return Err(Box::new(self));
        };
        self.lasting = None;
        Ok(ReplayStage::HandingOver { replay: self, subscription, crowding })
    }

    /// Ends the watch without an error, and late enough that client-go does not list again.
    async fn end(self, frames: Option<Bytes>) -> ReplayTransition {
        sleep_until(self.plan.earliest_silent_end()).await;
        ReplayTransition { frames, next: ReplayStage::Ended }
    }
}

impl ReplayTransition {
    fn last(frame: Bytes) -> Self {
        Self { frames: Some(frame), next: ReplayStage::Ended }
    }
}

impl ReplayBody {
    /// The next chunk and the rest of the body, or `None` at its end.
    async fn next_chunk(self) -> Option<(Bytes, Self)> {
        let Self { mut stage, mut gzip } = self;
        loop {
            // The futures are boxed, so that a watch that has been handed over does not keep their room.
            let transition = match stage {
                ReplayStage::Forwarding { replay, upstream } => {
                    Box::pin(replay.forward(upstream)).await
                }
                ReplayStage::SendingNetChanges { replay, changes, passed } => {
                    Box::pin(replay.send_net_changes(changes, passed)).await
                }
                ReplayStage::HandingOver { replay, subscription, crowding } => {
                    let body = replay.plan.into_body(subscription, replay.at, None, gzip.take());
                    let next = ReplayStage::Following(body.holding_any(crowding));
                    ReplayTransition { frames: None, next }
                }
                ReplayStage::Following(mut body) => {
                    let Ok(Some(chunk)) = body.chunk().await else { return None };
                    return Some((chunk, Self { stage: ReplayStage::Following(body), gzip: None }));
                }
                ReplayStage::Ended => {
                    let last = gzip?.finish();
                    return Some((last, Self { stage: ReplayStage::Ended, gzip: None }));
                }
            };
            stage = transition.next;
            if let Some(frames) = transition.frames {
                let chunk = unshared_chunk(frames, gzip.as_mut());
                return Some((chunk, Self { stage, gzip }));
            }
        }
    }
}

impl UpstreamEvents {
    /// The next whole event, and its frame. It is `None` however the apiserver's answer ends.
    async fn next(&mut self) -> Option<(Step, Bytes)> {
        loop {
            if let Some(frame) = self.framer.next_frame().ok()? {
                let step = Step::parse(self.encoding, &frame).ok()?;
                return Some((step, self.framer.restore(frame)));
            }
            let Ok(Some(chunk)) = self.body.chunk().await else { return None };
            self.framer.push(&chunk);
        }
    }
}
