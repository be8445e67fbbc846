//! The last step: answer from a mirror, or forward.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use http::Response;
use tokio::time::sleep;

use super::{
    AuditLog, Forwarding, GetRouter,
    call::{Admitted, Cacheable, Call, RequestOutcome, Served},
    peer::Peer,
    refusal::Refusal,
};
use crate::{
    api::request::Bypass,
    auth::{Access, Authorizer, Caller},
    http::Body,
    limit::Client,
    reads::{Miss, Reads, Replay, Terms},
    upstream::{Endpoints, Health, Preference},
};

/// A watch that was allowed on an expired review is closed within this time after the apiserver
/// returns, so that it is reviewed again.
const REVIEW_SPREAD: Duration = Duration::from_secs(10);

pub struct Router {
    pub authorizer: Arc<Authorizer>,
    pub reads: Reads,
    pub forwarding: Arc<Forwarding>,
    pub endpoints: Arc<Endpoints>,
    pub gets: Arc<GetRouter>,
    pub audit: Option<Arc<AuditLog>>,
}

impl Router {
    pub(super) async fn call(self: Arc<Self>, mut admitted: Admitted) -> Result<Served, Refusal> {
        if let Some(shareable) = admitted.shareable.take() {
            return Box::pin(self.gets.call(admitted, shareable)).await;
        }
        let Admitted { call, caller, cacheable, client, .. } = &mut admitted;
        let answer = match cacheable {
            Ok(cacheable) => self.read_from_mirror(call, cacheable, caller, client).await,
            Err(why) => Err((*why).into()),
        };
        let why = match answer {
            Ok(response) => {
                client.note_hit();
                return Ok(Served { outcome: RequestOutcome::Hit, response });
            }
            Err(Miss::Shed(why)) => return Err(why.into()),
            Err(Miss::Forward(why)) => why,
            Err(Miss::FallBackToList) => return Err(Refusal::NoProof),
            Err(Miss::Replay(replay)) => return Box::pin(self.replay(admitted, *replay)).await,
        };
        let response = self.forwarding.forward(admitted, why, Preference::Any).await?;
        Ok(Served { outcome: RequestOutcome::Forwarded(why), response })
    }

    /// The apiserver starts the watch, as its caller, and the mirror goes on with it.
    async fn replay(&self, mut admitted: Admitted, replay: Replay) -> Result<Served, Refusal> {
        replay.adapt(&mut admitted.call.request);
        let apiserver = replay.apiserver();
        let preference = apiserver.as_ref().map_or(Preference::Any, Preference::For);
        let response = self.forwarding.forward(admitted, Bypass::Revision, preference).await?;
        let response = replay.go_on_from(response);
        Ok(Served { outcome: RequestOutcome::Forwarded(Bypass::Revision), response })
    }

    /// The only way for a list or a watch to a mirror: no cached byte leaves before the caller is authorised.
    async fn read_from_mirror(
        &self,
        // The borrow is exclusive only because a request's body cannot be shared between threads.
        call: &mut Call,
        Cacheable { read, identity, max_age, savings }: &Cacheable,
        caller: &Caller,
        client: &Arc<Client>,
    ) -> Result<Response<Body>, Miss> {
        let on_grace = match self.authorizer.authorize(identity, client, read).await {
            Access::Denied => return Err(Bypass::Denied.into()),
            Access::AllowedOnGrace => true,
            Access::Allowed => matches!(caller, Caller::Token { on_grace: true, .. }),
        };
        let peer = &call.peer;
        let terms = Terms { arrived: call.arrived, max_age: *max_age, savings: *savings, client };
        let mut response = self.reads.serve(read, terms, || self.watch_end(peer, on_grace)).await?;
        if let Some(audit) = &self.audit {
            audit.record(call, &mut response, read.as_ref().into(), &identity.user);
        }
        Ok(response)
    }

    /// Done when a watch on this connection should end.
    fn watch_end(&self, peer: &Peer, on_grace: bool) -> BoxFuture<'static, ()> {
        let closing = peer.closing.clone();
        if !on_grace {
            return closing.cancelled_owned().boxed();
        }
        let endpoints = self.endpoints.clone();
        let recovery = async move {
            endpoints.until(Health::Up).await;
            sleep(REVIEW_SPREAD.mul_f64(fastrand::f64())).await;
        };
        closing.run_until_cancelled_owned(recovery).map(drop).boxed()
    }
}
