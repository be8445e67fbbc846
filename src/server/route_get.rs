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
    gets::{SharedGets, Turn, Wanted, shows_the_object},
    http::Body,
    limit::{Client, Shed},
    mirror::{MirrorKey, Mirrors},
    reads::{MirroredObject, WithinMaxAge},
    upstream::Preference,
};

pub struct GetRouter {
    pub authorizer: Arc<Authorizer>,
    pub given: GivenObjects,
    pub mirrors: Arc<Mirrors>,
    pub shared: SharedGets,
    pub forwarding: Arc<Forwarding>,
    pub audit: Option<Arc<AuditLog>>,
}

/// An answer for a caller whose own request the apiserver never sees.
struct Absorbed {
    outcome: RequestOutcome,
    response: Response<Body>,
    bytes: usize,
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
        if let Some(object) = mirrored {
            let response = object.to_response();
            let absorbed =
                Absorbed { outcome: RequestOutcome::Hit, response, bytes: object.bytes() };
            return self.hand_out(admitted, &shareable, absorbed).await;
        }
        let wanted = Wanted {
            variant: &get.variant,
            arrived: admitted.call.arrived,
            is_in_demand: *is_in_demand,
            max_age: *max_age,
        };
        let absorbed = match self.shared.take_turn(wanted).await {
            Turn::Alone => return self.forward(admitted, &shareable).await,
            Turn::Fetch(fetch) => {
                let mut served = self.forward(admitted, &shareable).await?;
                fetch.finish(&mut served.response).await.map_err(|_| Shed::Unreachable)?;
                return Ok(served);
            }
            Turn::Fresh(answer) => {
                let response = answer.to_response();
                Absorbed { outcome: RequestOutcome::Collapsed, response, bytes: answer.bytes() }
            }
            Turn::WithinMaxAge(answer) => {
                let mut response = answer.to_response();
                response.extensions_mut().insert(WithinMaxAge);
                Absorbed { outcome: RequestOutcome::Hit, response, bytes: answer.bytes() }
            }
        };
        self.hand_out(admitted, &shareable, absorbed).await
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
        match response.status() {
            status if shows_the_object(status) => self.given.insert(identity, get, started),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => self.given.remove(identity, get),
            _ => {}
        }
        Ok(Served { outcome: RequestOutcome::Forwarded(Bypass::Verb), response })
    }

    async fn hand_out(
        &self,
        Admitted { call, client, .. }: Admitted,
        Shareable { get, identity, .. }: &Shareable,
        Absorbed { outcome, mut response, bytes }: Absorbed,
    ) -> Result<Served, Refusal> {
        let room = client.reserve_response(bytes).await?;
        client.note_hit();
        client.note_work(0, bytes);
        if let Some(audit) = &self.audit {
            audit.record(&call, &mut response, get.as_ref().into(), &identity.user);
        }
        Ok(Served { outcome, response: response.map(|body| body.holding(room)) })
    }
}
