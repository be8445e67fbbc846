//! Sending a request on, within the limits on forwarded work.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Response, StatusCode, header};
use http_body::Frame;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{io::copy_bidirectional, time::sleep};
use tracing::debug;

use super::{Connections, call::Admitted, refusal::Refusal};
use crate::{
    api::request::Class,
    auth::Authenticator,
    http::{Body, BodyError},
    limit::{Cost, Shed, Signal, Slots, UpstreamLimiter},
    reads::MIN_WATCH_TIME,
    upstream::{ForwardError, Forwarder, SendError},
};

/// We do not parse a forwarded watch, so we allow this long for its initial events.
const INITIAL_EVENTS_TIME: std::time::Duration = std::time::Duration::from_secs(60);

pub struct Forwarding {
    pub forwarder: Forwarder,
    pub limiter: UpstreamLimiter,
    /// Forwarded watches, logs and upgrades.
    pub streams: Slots,
    /// For the Leases and health checks of unauthenticated callers. Each takes a connection.
    pub anonymous_priority_slots: Slots,
    /// It is told when the apiserver rejects a token that it had accepted.
    pub authenticator: Arc<Authenticator>,
    /// A tunnel counts as a connection.
    pub connections: Arc<Connections>,
    /// `--observe`
    pub observing: bool,
}

impl Forwarding {
    pub const ANONYMOUS_PRIORITY_SLOTS: usize = 16;

    pub(super) async fn forward(&self, admitted: Admitted) -> Result<Response<Body>, Refusal> {
        let Admitted { call, caller, client, paid, .. } = admitted;
        let (mut request, class) = (call.request, call.class);
        if paid == Cost::Read {
            client.charge(class, Cost::Surcharge).await?;
        }
        let lasting = matches!(class, Class::Watch | Class::Stream);
        let slot = lasting.then(|| self.streams.take().ok_or(Shed::UpstreamWatches)).transpose()?;
        // Urgent requests skip the queue. Anyone can send them, so anonymous callers have only a few slots.
        let urgent = matches!(class, Class::Lease | Class::Health);
        let place = urgent
            .then(|| self.anonymous_priority_slots.take())
            .flatten()
            .filter(|_| caller.identity().is_none());
        let permit = if self.observing || place.is_some() || (urgent && caller.identity().is_some())
        {
            None
        } else {
            let permit = self.limiter.enter(&client, class == Class::List).await?;
            // A stream only takes its turn: a pod behind `proxy` might never answer.
            Some(permit).filter(|_| class != Class::Stream)
        };
        let resumes = resumes_from_revision(request.uri());

        // An `exec` is a GET too, but it is not safe to repeat.
        let repeatable =
            request.method().is_safe() && !request.headers().contains_key(header::UPGRADE);
        let downstream = request.extensions_mut().remove::<OnUpgrade>();
        let (sender, peer) = (caller.sender(), call.peer.ip.as_ref());
        let answer = self.forwarder.forward(request, sender, peer, call.for_object).await;
        let mut response = answer.map_err(|error| refusal(error, repeatable))?;
        if let Some(permit) = &permit {
            permit.note(signal(&response, class));
        }

        match (response.status(), downstream) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(downstream)) => {
                let upstream = hyper::upgrade::on(&mut response);
                self.connections.spawn_tunnel(tunnel(
                    downstream,
                    upstream,
                    (slot, client.open_watch()),
                ));
                return Ok(response);
            }
            (StatusCode::UNAUTHORIZED, _) => self.authenticator.forget(&caller),
            _ => {}
        }
        Ok(response.map(|body| match class {
            Class::Watch => {
                let closing = call.peer.closing.clone().cancelled_owned();
                let end_requested = futures_util::future::join(
                    closing,
                    sleep(if resumes { MIN_WATCH_TIME } else { INITIAL_EVENTS_TIME }),
                )
                .map(drop)
                .boxed();
                Body::new(ForwardedWatch { body, end_requested, resumes }).holding(slot)
            }
            Class::Stream => body.holding(slot),
            _ => body.holding(permit),
        }))
    }
}

fn refusal(error: ForwardError, repeatable: bool) -> Refusal {
    debug!(%error, "forwarding failed");
    match error {
        ForwardError::CannotAssert(why) => Refusal::CannotAssert(why),
        ForwardError::Send(SendError::MaybeSent(_)) if !repeatable => Refusal::Interrupted,
        ForwardError::Send(_) => Shed::Unreachable.into(),
    }
}

fn signal(response: &Response<Body>, class: Class) -> Signal {
    // Overload is refused in plain text. A 429 with a `Status` is about one object or resource,
    // such as an eviction that a disruption budget forbids.
    let plain = response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|media| media.as_bytes().starts_with(b"text/plain"));
    match class {
        _ if response.status() == StatusCode::TOO_MANY_REQUESTS && plain => Signal::Rejected,
        // The time of a write includes its upload, which is the caller's to drag out.
        Class::Get => Signal::Timed,
        _ => Signal::Untimed,
    }
}

/// Whether a watch has no initial events, so that each of its events is a place to resume from.
fn resumes_from_revision(uri: &http::Uri) -> bool {
    let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    query
        .find(|(key, _)| key == "resourceVersion")
        .is_some_and(|(_, value)| !matches!(&*value, "" | "0"))
        && !uri.query().unwrap_or_default().contains("sendInitialEvents")
}

/// Copies bytes both ways after a 101, for `exec`, `attach`, `port-forward` and WebSocket watches.
async fn tunnel(downstream: OnUpgrade, upstream: OnUpgrade, _guards: impl Send) {
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        drop(copy_bidirectional(&mut TokioIo::new(downstream), &mut TokioIo::new(upstream)).await);
    }
}

/// Ends cleanly when its connection is closing or upstream fails. A reset would make client-go list.
struct ForwardedWatch {
    body: Body,
    end_requested: BoxFuture<'static, ()>,
    /// If not, a failure may have cut its initial events short, and must not look like an end.
    resumes: bool,
}

impl http_body::Body for ForwardedWatch {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(frame) => Poll::Ready(frame.filter(|frame| frame.is_ok() || !self.resumes)),
            Poll::Pending => self.end_requested.poll_unpin(cx).map(|()| None),
        }
    }
}
