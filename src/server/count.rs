//! The step that counts each request and its bytes by who sent it.

use std::sync::Arc;

use http::Request;
use tower::ServiceExt;

use super::{
    call::{Next, Outcome, Screened, Served},
    observer::Observer,
    peer::Peer,
    refusal::Refusal,
};
use crate::{
    api::{
        identity::UserInfo,
        request::{RequestInfo, decoded_path, user_agent},
    },
    traffic::{Names, Recent, Tally},
};

pub struct Count {
    pub recent: Arc<Recent>,
    /// Only with `--observe`.
    pub observer: Option<Arc<Observer>>,
}

impl Count {
    pub(super) async fn call(
        self: Arc<Self>,
        request: Screened,
        next: impl Next<Screened>,
    ) -> Result<Served, Refusal> {
        let user = request.caller.last_known().map(|identity| &identity.user);
        let tally = tally_of(&self.recent, &request.call.request, &request.call.peer, user);
        let observed = self.observer.as_ref().map(|observer| observer.begin(&request));
        let served = next.oneshot(request).await;
        let Served(outcome, response) =
            served.inspect_err(|_| tally.add(|counts| &counts.shed, 1))?;
        tally.add(
            |counts| if outcome == Outcome::Hit { &counts.hits } else { &counts.forwarded },
            1,
        );
        let observed = observed.map(|observed| observed.answered(response.status()));
        let on_data = move |bytes| {
            tally.add(|counts| &counts.bytes, bytes);
            observed.iter().for_each(|observed| observed.note_bytes(bytes));
        };
        Ok(Served(outcome, response.map(|body| body.measured(on_data))))
    }
}

pub fn tally_of<B>(
    recent: &Recent,
    request: &Request<B>,
    peer: &Peer,
    user: Option<&UserInfo>,
) -> Tally {
    let path = decoded_path(request.uri());
    let info = RequestInfo::of(request.method(), request.uri(), &path);
    let name = user.map_or("", |user| &user.username);
    let node = user.and_then(UserInfo::node).or_else(|| name.strip_prefix("system:node:"));
    let node = node.or_else(|| peer.ip.as_ref()?.to_str().ok()).unwrap_or_default();
    recent.tally(Names::of(name, user_agent(request.headers()), &info), node)
}
