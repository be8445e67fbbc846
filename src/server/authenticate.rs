//! The step that refuses malformed requests, and finds out who sent the others.

use std::sync::Arc;

use http::{Method, Request};
use tower::ServiceExt;

use super::{
    call::{Authenticated, Call, NextStep, Served},
    count::tally_of,
    refusal::{MAX_HEAD_BYTES, Refusal},
};
use crate::{
    auth::{Authenticator, Caller},
    http::Body,
    traffic::Recent,
};

pub struct Authenticate {
    pub authenticator: Arc<Authenticator>,
    /// Those whom we refuse here would not be counted otherwise.
    pub recent: Arc<Recent>,
    /// Whether `--observe` is given.
    pub observing: bool,
}

impl Authenticate {
    pub(super) async fn call(
        self: Arc<Self>,
        call: Box<Call>,
        next: impl NextStep<Authenticated>,
    ) -> Result<Served, Refusal> {
        check_shape(&call.request)?;
        let peer = &call.peer;
        let headers = call.request.headers();
        let certificate = peer.certificate.as_ref();
        let caller = self
            .authenticator
            .authenticate(certificate, headers, &peer.review_allowance, call.read.as_deref().ok())
            .await;
        let caller = match caller {
            Ok(caller) => caller,
            // An observer refuses nothing that the apiserver can judge for itself.
            Err(_) if self.observing && certificate.is_none() => Caller::Unproven,
            Err(error) => {
                let tally = tally_of(&self.recent, &call.info.get(), headers, peer, None);
                tally.add(|counts| &counts.shed, 1);
                return Err(error.into());
            }
        };
        next.oneshot(Authenticated { call, caller }).await
    }
}

fn check_shape(request: &Request<Body>) -> Result<(), Refusal> {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let headers: usize =
        request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if target.len() + headers > MAX_HEAD_BYTES {
        return Err(Refusal::HeadTooLarge);
    }
    if !target.starts_with('/') || request.method() == Method::CONNECT {
        return Err(Refusal::NoPath);
    }
    Ok(())
}
