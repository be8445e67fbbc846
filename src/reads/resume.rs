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
//! | gets 410, as the apiserver has restarted | we bridge from etcd's state at that revision, or pass on the 410 |
//! | brings nothing, as on a quiet resource of 1.30 | we bridge, or else the caller's next replay has no time limit |

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::{Instant, sleep_until};

use super::{mark_as_gzip, watch_body::Plan};
use crate::{
    api::{
        Revision,
        accept::Encoding,
        event::{Framer, Step},
    },
    cache::gzip,
    http::Body,
    limit::Slot,
    mirror::{HeldBridge, NoBridge},
    upstream::Target,
};

/// The apiserver sends a bookmark about 2 s before a watch's timeout.
const REPLAY_TIME: Duration = Duration::from_secs(3);

pub struct Resume {
    plan: Plan,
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

enum Stage {
    Replaying(Resume, Body, Framer),
    /// With how many of the bridge's changes it has passed.
    Bridging(Resume, Arc<HeldBridge>, usize),
    Following(Body),
    Ended,
}

/// What to send, if anything, and what comes after.
type Transition = (Option<Bytes>, Stage);

impl Resume {
    /// `None` if the caller must get 410.
    pub(super) fn new(plan: Plan, after: Revision) -> Option<Self> {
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

    /// Another apiserver's cache of a quiet resource may be behind the mirror's oldest revision.
    pub fn apiserver(&self) -> Option<Target> {
        self.plan.live.apiserver()
    }

    /// Turns the caller's request into that for the replay.
    pub fn adapt(&self, request: &mut Request<Body>) {
        let own_time = self.plan.deadline - self.plan.started;
        let time = if self.lasting.is_some() { own_time } else { own_time.min(REPLAY_TIME) };
        let given = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(
                given.filter(|(key, _)| key != "timeoutSeconds" && key != "allowWatchBookmarks"),
            )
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
        let (mut head, replay) = response.into_parts();
        head.headers.remove(header::CONTENT_LENGTH);
        let framer = Framer::new(self.plan.live.schema.encoding);
        let is_gzip = self.plan.is_gzip;
        if is_gzip {
            mark_as_gzip(&mut head.headers);
        }
        let frames = stream::unfold(Stage::Replaying(self, replay, framer), move |stage| {
            next_frame(stage, is_gzip)
        });
        Response::from_parts(head, Body::new(StreamBody::new(frames)))
    }

    async fn replay(mut self, mut replay: Body, mut framer: Framer) -> Transition {
        let Some((step, frame)) =
            next_step(self.plan.live.schema.encoding, &mut replay, &mut framer).await
        else {
            drop(replay);
            return self.after_replay().await;
        };
        let (revision, is_wanted) = match step {
            Step::Change(revision) => (revision, true),
            Step::Bookmark(revision) => (revision, self.plan.allows_bookmarks),
            Step::Error { code: 410 } => {
                drop(replay);
                return match self.bridge().await {
                    Ok(bridge) => (None, Stage::Bridging(self, bridge, 0)),
                    Err(NoBridge::Unreachable) => self.end().await,
                    Err(NoBridge::Impossible) => (Some(frame), Stage::Ended),
                };
            }
            Step::Error { .. } => return (Some(frame), Stage::Ended),
        };
        self.brought_changes |= matches!(step, Step::Change(_));
        self.reach(revision, is_wanted);
        let stage =
            self.follow().unwrap_or_else(|resume| Stage::Replaying(*resume, replay, framer));
        (is_wanted.then_some(frame), stage)
    }

    async fn after_replay(self) -> Transition {
        let now = Instant::now();
        let plan = &self.plan;
        let ran_its_time = now >= plan.started + REPLAY_TIME && now < plan.deadline;
        if ran_its_time && !self.brought_changes && !self.is_refused && self.lasting.is_none() {
            match (self.bridge().await, &self.plan.live.resumes) {
                (Ok(bridge), _) => return (None, Stage::Bridging(self, bridge, 0)),
                (Err(NoBridge::Impossible), Some(resumes)) => resumes.note_stuck(self.known),
                (Err(_), _) => {}
            }
        }
        self.end().await
    }

    fn bridge(&self) -> impl Future<Output = Result<Arc<HeldBridge>, NoBridge>> + use<> {
        let plan = &self.plan;
        let at = self.at;
        let mirrors = plan.mirrors.clone();
        let live = plan.live.clone();
        let client = plan.client.clone();
        async move {
            mirrors
                .bridge_from(live, at)
                .await
                .inspect(|held| client.note_work(held.bridge.len(), 0))
        }
    }

    async fn cross(mut self, held: Arc<HeldBridge>, mut passed: usize) -> Transition {
        let plan = &self.plan;
        let end = held.bridge.end;
        if let Some(chunk) =
            held.bridge.next_chunk(&mut passed, &plan.interest.selector, plan.renderer())
        {
            return (Some(chunk), Stage::Bridging(self, held, passed));
        }
        let bookmark = plan.allows_bookmarks.then(|| plan.renderer().bookmark(end, false).into());
        self.reach(end, bookmark.is_some());
        match self.follow() {
            Ok(following) => (bookmark, following),
            Err(resume) => (bookmark, resume.end().await.1),
        }
    }

    fn reach(&mut self, revision: Revision, is_told: bool) {
        self.at = self.at.max(revision);
        if is_told {
            self.known = self.at;
        }
    }

    /// Hands over to the mirror, if that can vouch for where we are.
    fn follow(mut self) -> Result<Stage, Box<Self>> {
        let subscription = (!self.is_refused).then(|| self.plan.subscribe(self.at));
        let Some(Ok(subscription)) = subscription else { return Err(Box::new(self)) };
        let Ok(crowding) = self.plan.charge(&subscription) else {
            self.is_refused = true;
            return Err(Box::new(self));
        };
        Ok(Stage::Following(self.plan.into_body(subscription, self.at, None).holding_any(crowding)))
    }

    async fn end(self) -> Transition {
        sleep_until(self.plan.earliest_silent_end()).await;
        (None, Stage::Ended)
    }
}

async fn next_frame(
    mut stage: Stage,
    is_gzip: bool,
) -> Option<(Result<Frame<Bytes>, Infallible>, Stage)> {
    loop {
        // A gzip body may be several streams in a row. Until the mirror takes over, each chunk is one.
        let needs_a_stream = is_gzip && !matches!(stage, Stage::Following(_));
        // Boxed, so that a watch that has been handed over does not keep their room.
        let (chunk, next) = match stage {
            Stage::Replaying(resume, replay, framer) => {
                Box::pin(resume.replay(replay, framer)).await
            }
            Stage::Bridging(resume, bridge, passed) => Box::pin(resume.cross(bridge, passed)).await,
            Stage::Following(mut body) => (Some(body.chunk().await.ok()??), Stage::Following(body)),
            Stage::Ended => return None,
        };
        // No bytes at all would not be gzip.
        let chunk =
            chunk.or_else(|| (needs_a_stream && matches!(next, Stage::Ended)).then(Bytes::new));
        match chunk.map(
            |chunk| if needs_a_stream { gzip::Stream::default().finish(&chunk) } else { chunk },
        ) {
            Some(chunk) => return Some((Ok(Frame::data(chunk)), next)),
            None => stage = next,
        }
    }
}

/// `None` however the replay ends. Only whole frames have been passed on.
async fn next_step(
    encoding: Encoding,
    replay: &mut Body,
    framer: &mut Framer,
) -> Option<(Step, Bytes)> {
    loop {
        match framer.next_frame().ok()? {
            Some(frame) => {
                let step = Step::parse(encoding, &frame).ok()?;
                return Some((step, framer.restore(frame)));
            }
            None => framer.push(&replay.chunk().await.ok()??),
        }
    }
}
