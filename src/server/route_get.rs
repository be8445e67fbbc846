//! The last step of a GET that a mirror, or another caller's answer, may serve.

use std::sync::Arc;

use http::{Response, StatusCode};
use tokio::time::Instant;

use super::{
    AuditLog, Forwarding,
    call::{Admitted, RequestOutcome, Served, Shareable},
    refusal::Refusal,
};
use crate::{
    api::{accept::Encoding, request::Bypass, resource::Resource},
    auth::{Authorizer, GivenObjects},
    gets::{SharedGets, Turn, Wanted, is_about_the_object},
    http::Body,
    limit::{Client, Reservation, Shed},
    mirror::{MirrorKey, Mirrors},
    reads::{MirroredObject, WithinMaxAge},
    upstream::Preference,
};

pub struct GetRouter {
    pub authorizer: Arc<Authorizer>,
    pub given: GivenObjects,
    pub mirrors: Arc<Mirrors>,
    pub shared: Arc<SharedGets>,
    pub forwarding: Arc<Forwarding>,
    pub audit: Option<Arc<AuditLog>>,
}

/// An answer for a caller whose own request the apiserver never sees.
struct Absorbed {
    outcome: RequestOutcome,
    response: Response<Body>,
    room: Reservation,
}

impl GetRouter {
    pub(super) async fn call(
        &self,
        admitted: Admitted,
        shareable: Shareable,
    ) -> Result<Served, Refusal> {
        let Shareable { get, is_in_demand, max_age, .. } = &shareable;
        let mirrored = MirroredObject::find(&self.mirrors, get);
        let may_share =
            (*is_in_demand || max_age.is_some()) && self.is_the_same_for_all(&get.resource);
        if mirrored.is_none() && !may_share {
            return self.forward(admitted, &shareable).await;
        }
        // No byte of a mirror, or of another's answer, leaves before the caller is authorised.
        if !self.is_authorised(&shareable, &admitted.client) {
            return self.forward(admitted, &shareable).await;
        }
        let client = admitted.client.clone();
        if let Some(object) = mirrored {
            // The room comes first, because the response is a copy.
            let room = take_room(&client, object.bytes()).await?;
            let absorbed =
                Absorbed { outcome: RequestOutcome::Hit, response: object.to_response(), room };
            return Ok(self.hand_out(admitted, &shareable, absorbed));
        }
        // A client that must wait for its own limits would keep a whole round waiting.
        if !client.buffers.has_room_for_a_response() {
            return self.forward(admitted, &shareable).await;
        }
        let wanted = Wanted {
            variant: &get.variant,
            arrived: admitted.call.arrived,
            is_in_demand: *is_in_demand,
            max_age: *max_age,
        };
        let (outcome, answer) = match self.shared.take_turn(wanted).await {
            Turn::Alone => return self.forward(admitted, &shareable).await,
            Turn::Fetch(fetch) => {
                let mut served = self.forward(admitted, &shareable).await?;
                fetch.finish(&mut served.response).await.map_err(|_| Shed::Unreachable)?;
                return Ok(served);
            }
            Turn::Fresh(answer) => (RequestOutcome::Collapsed, answer),
            Turn::WithinMaxAge(answer) => (RequestOutcome::Hit, answer),
        };
        let room = take_room(&client, answer.bytes()).await?;
        let mut response = answer.to_response();
        if outcome == RequestOutcome::Hit {
            response.extensions_mut().insert(WithinMaxAge);
        }
        Ok(self.hand_out(admitted, &shareable, Absorbed { outcome, response, room }))
    }

    /// Frees what has expired.
    pub fn sweep(&self) {
        self.given.sweep();
        self.shared.sweep();
    }

    /// An aggregated API may answer each caller differently. A mirror shows that a resource is not one.
    fn is_the_same_for_all(&self, resource: &Resource) -> bool {
        let is_mirrored = |encoding| {
            self.mirrors.find(&MirrorKey { resource: resource.clone(), encoding }).is_some()
        };
        resource.is_builtin() || is_mirrored(Encoding::Json) || is_mirrored(Encoding::Protobuf)
    }

    fn is_authorised(&self, Shareable { get, identity, .. }: &Shareable, client: &Client) -> bool {
        self.given.contains(identity, get)
            || self.authorizer.may_get_any(identity, client, &get.resource)
    }

    /// Sends the caller's own request, and notes what the answer says about its rights.
    async fn forward(&self, admitted: Admitted, shareable: &Shareable) -> Result<Served, Refusal> {
        let Shareable { get, identity, .. } = shareable;
        let started = Instant::now();
        let response = self.forwarding.forward(admitted, Bypass::Verb, Preference::Any).await?;
        if is_about_the_object(&response) {
            self.given.insert(identity, get, started);
            self.note_demand(shareable);
        } else if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            self.given.remove(identity, get);
        }
        Ok(Served { outcome: RequestOutcome::Forwarded(Bypass::Verb), response })
    }

    fn hand_out(&self, admitted: Admitted, shareable: &Shareable, absorbed: Absorbed) -> Served {
        let Absorbed { outcome, mut response, room } = absorbed;
        admitted.client.note_hit();
        self.note_demand(shareable);
        if let Some(audit) = &self.audit {
            let read = shareable.get.as_ref().into();
            audit.record(&admitted.call, &mut response, read, &shareable.identity.user);
        }
        Served { outcome, response: response.map(|body| body.holding(room)) }
    }

    /// Only GETs that were answered count, so that callers who are refused make nobody wait.
    fn note_demand(&self, Shareable { get, identity, .. }: &Shareable) {
        self.shared.demand.lock().note(&get.variant, &identity.client, Instant::now());
    }
}

/// Charges a client for an answer of so many bytes, and holds its memory for it.
async fn take_room(client: &Client, bytes: usize) -> Result<Reservation, Shed> {
    client.note_work(0, bytes);
    client.reserve_response(bytes).await
}
