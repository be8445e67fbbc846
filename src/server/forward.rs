//! Sending a request on, within the limits on forwarded work.

use std::sync::Arc;

use http::{Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tracing::debug;

use super::{
    Connections,
    call::{Admitted, Call, RuleSlots},
    forwarded_watch::{ForwardedWatch, resumes_from_revision},
    refusal::Refusal,
    streaming_list::holding_until_listed,
    upload::Upload,
};
use crate::{
    api::request::{Bypass, Class, asks_for_a_streaming_list},
    auth::{Authenticator, Caller},
    http::Body,
    limit::{
        Buffers, Client, ForwardedList, ListMemory, Permit, RequestCost, Shed, Shedder, Signal,
        Slot, Slots, UpstreamLimiter,
    },
    upstream::{ForwardError, Forwarder, Preference, SendError},
};

/// What a response that is not being read can make us hold: the window that we give the apiserver,
/// and what waits to be written to the caller.
const RESPONSE_BYTES: usize = 640 << 10;

/// Only the apiserver's Priority and Fairness sets it.
const PRIORITY_LEVEL: &str = "x-kubernetes-pf-prioritylevel-uid";

pub struct Forwarding {
    pub forwarder: Forwarder,
    pub limiter: UpstreamLimiter,
    /// There is none with `--auto-shed=false`.
    pub shedder: Option<Arc<Shedder>>,
    /// It is apart from that of cached lists, which a slow apiserver must not hold up.
    pub list_memory: ListMemory,
    /// Forwarded watches, logs and upgrades.
    pub streams: Slots,
    /// These limit the Leases and health checks of unauthenticated callers, which each take a connection.
    pub anonymous_priority_slots: Slots,
    /// A connection is too cheap to earn room for uploads of its own.
    pub anonymous_buffers: Buffers,
    /// It is told when the apiserver rejects a token that it had accepted.
    pub authenticator: Arc<Authenticator>,
    /// A tunnel counts as a connection.
    pub connections: Arc<Connections>,
    /// Whether `--observe` is given.
    pub observing: bool,
}

impl Forwarding {
    pub const ANONYMOUS_PRIORITY_SLOTS: usize = 16;

    pub(super) async fn forward(
        &self,
        admitted: Admitted,
        why: Bypass,
        preference: Preference<'_>,
    ) -> Result<Response<Body>, Refusal> {
        let Admitted { call, caller, client, paid, slot: own_slot, .. } = admitted;
        let is_dear = is_dear(&call);
        let mut request = call.request;
        let class = call.class;
        if paid == RequestCost::Read {
            client.charge(class, RequestCost::Surcharge).await?;
        }
        client.note_forwarded();

        // A shared place is held only while the apiserver works, so the upload comes first.
        let mut _upload_room = None;
        let mut unfinished_upload = None;
        if class != Class::Stream {
            let body = std::mem::replace(request.body_mut(), Body::empty());
            let buffers =
                if caller.client().is_some() { &client.buffers } else { &self.anonymous_buffers };
            let upload = Upload::receive(body, buffers).await.map_err(|_| Refusal::BrokenUpload)?;
            *request.body_mut() = upload.body;
            _upload_room = upload.reservation;
            if !upload.is_complete {
                unfinished_upload = Some(client.open_watch()?);
            }
        }
        // The apiserver goes on encoding a list after its headers, so the place lasts as long as the objects.
        let place = match &self.shedder {
            Some(shedder) if is_dear => {
                let list = ForwardedList { resource: call.info.get().resource_name(), why };
                Some(shedder.enter(&client.key, list).await?)
            }
            _ => None,
        };
        // This comes second, so that an account that is cut cannot fill the slots with those who wait.
        let lasting = matches!(class, Class::Watch | Class::Stream);
        let slot =
            if lasting { Some(self.streams.take().ok_or(Shed::UpstreamWatches)?) } else { None };
        let mut room = None;
        let mut list_room = None;
        match class {
            _ if self.observing => {}
            // Anybody can open connections, so callers whom we do not know have no part in what all share.
            Class::List if caller.client().is_some() => {
                list_room = Some(self.list_memory.reserve(&client, RESPONSE_BYTES).await?)
            }
            Class::Get | Class::List | Class::Write => {
                room = Some(client.reserve_response(RESPONSE_BYTES).await?);
            }
            _ => {}
        }
        let (permit, _priority_slot) = self.take_turn(class, &caller, &client).await?;
        // A stream or an unfinished upload gives its place back at once, because it lasts for as
        // long as a caller or a pod likes.
        let permit = permit.filter(|_| class != Class::Stream && unfinished_upload.is_none());

        let resumes = resumes_from_revision(request.uri());
        // An `exec` is a GET too, but it is not safe to repeat.
        let repeatable =
            request.method().is_safe() && !request.headers().contains_key(header::UPGRADE);
        let downstream = request.extensions_mut().remove::<OnUpgrade>();
        let rule_slots = request.extensions_mut().remove::<RuleSlots>();
        let stream = (class == Class::Stream).then(|| call.peer.streams.take());
        let sender = caller.sender();
        let peer = call.peer.ip.as_ref();
        let answer =
            self.forwarder.forward(request, sender, peer, call.for_object, preference).await;
        let mut response = answer.map_err(|error| refusal(error, repeatable))?;
        // From here on, the response goes only as fast as its caller reads.
        if let Some(permit) = permit {
            permit.note(signal(&response, class));
        }

        match (response.status(), downstream) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(downstream)) => {
                let upstream = hyper::upgrade::on(&mut response);
                self.connections.spawn_tunnel(tunnel(
                    downstream,
                    upstream,
                    (slot, own_slot, rule_slots),
                ));
                return Ok(response);
            }
            (StatusCode::UNAUTHORIZED, _) => self.authenticator.forget(&caller),
            _ => {}
        }
        let response = match place {
            Some(place) if class == Class::Watch => holding_until_listed(response, place),
            place => response.map(|body| body.holding_any(place)),
        };
        Ok(response.map(|body| match class {
            Class::Watch => {
                Body::new(ForwardedWatch::new(body, resumes, call.peer.closing.clone()))
                    .holding(slot)
            }
            Class::Stream => body.holding((slot, stream)),
            Class::List => body.holding((list_room, room)),
            _ => body.holding_any(room),
        }))
    }

    /// Leases and health checks skip the queue. Anyone can send them, so callers whom we do not know
    /// have only a few slots for that.
    async fn take_turn(
        &self,
        class: Class,
        caller: &Caller,
        client: &Client,
    ) -> Result<(Option<Permit>, Option<Slot>), Shed> {
        let urgent = matches!(class, Class::Lease | Class::Health);
        if self.observing || (urgent && caller.client().is_some()) {
            return Ok((None, None));
        }
        if urgent && let Some(slot) = self.anonymous_priority_slots.take() {
            return Ok((None, Some(slot)));
        }
        let permit = self.limiter.enter(client, class == Class::List).await?;
        Ok((Some(permit), None))
    }
}

/// Whether it is a read that is cut in an overload.
fn is_dear(call: &Call) -> bool {
    match call.class {
        Class::List => true,
        // An informer of one object may wait for the watch cache, but costs next to nothing.
        Class::Watch if call.read.as_ref().is_ok_and(|read| read.name().is_some()) => false,
        Class::Watch => asks_for_a_streaming_list(call.request.uri()),
        _ => false,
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
    if response.status() == StatusCode::TOO_MANY_REQUESTS && plain {
        let is_about_one_flow = response.headers().contains_key(PRIORITY_LEVEL);
        return if is_about_one_flow { Signal::FlowRejected } else { Signal::Rejected };
    }
    // The time of a write includes its webhooks, which are not the apiserver's load.
    if class == Class::Get { Signal::Timed } else { Signal::Untimed }
}

/// Copies bytes both ways after a 101, for `exec`, `attach`, `port-forward` and WebSocket watches.
async fn tunnel(downstream: OnUpgrade, upstream: OnUpgrade, _guards: impl Send) {
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        let _ =
            copy_bidirectional(&mut TokioIo::new(downstream), &mut TokioIo::new(upstream)).await;
    }
}
