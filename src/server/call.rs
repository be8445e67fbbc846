//! A request as the steps of the stack hand it on, and the answer that they hand back.

use std::sync::Arc;

use http::{Request, Response};
use tokio::time::Instant;
use tower::Service;

use super::{peer::Peer, refusal::Refusal};
use crate::{
    api::{
        get::Get,
        request::{self, Bypass, Class, OwnedRequestInfo, Read},
    },
    auth::{Caller, Identity},
    http::Body,
    limit::{Client, RequestCost, Shed, Slot},
    mirror::MaxAge,
    reads::Savings,
    rules::Rule,
};

/// A request, and what its method, target and headers say about it.
pub struct Call {
    pub request: Request<Body>,
    pub peer: Arc<Peer>,
    pub arrived: Instant,
    pub class: Class,
    pub for_object: bool,
    pub read: Result<Arc<Read>, Bypass>,
    pub get: Option<Arc<Get>>,
    pub info: Arc<OwnedRequestInfo>,
}

impl Call {
    pub fn classify((peer, request): (Arc<Peer>, Request<Body>)) -> Box<Self> {
        let request::Classified { class, for_object, read, get, info } =
            request::classify(request.method(), request.uri(), request.headers());
        let info = Arc::new(info);
        Box::new(Self {
            request,
            peer,
            arrived: Instant::now(),
            class,
            for_object,
            read,
            get,
            info,
        })
    }
}

pub struct Authenticated {
    pub call: Box<Call>,
    pub caller: Caller,
}

pub struct Screened {
    pub call: Box<Call>,
    pub caller: Caller,
    /// It is an error if the request can be seen on arrival to be one to forward.
    pub cacheable: Result<Cacheable, Bypass>,
    /// The same for a GET.
    pub shareable: Result<Shareable, Bypass>,
}

/// A read that a mirror may answer, and who asks it.
pub struct Cacheable {
    pub read: Arc<Read>,
    pub identity: Arc<Identity>,
    /// It is set if a rule allows an older answer.
    pub max_age: Option<MaxAge>,
    pub savings: Savings,
}

/// A GET that need not have an answer of its own from the apiserver, and who asks it.
pub struct Shareable {
    pub get: Arc<Get>,
    pub identity: Arc<Identity>,
    pub is_in_demand: bool,
    /// It is set if a rule allows an older answer.
    pub max_age: Option<MaxAge>,
}

impl Shareable {
    /// Whether any answer but its own could serve it.
    pub fn has_a_chance(&self) -> bool {
        self.is_in_demand || self.max_age.is_some() || self.get.suits_a_mirror()
    }
}

/// A request that is within its client's limits.
pub struct Admitted {
    pub call: Box<Call>,
    pub caller: Caller,
    pub cacheable: Result<Cacheable, Bypass>,
    pub shareable: Option<Shareable>,
    pub client: Arc<Client>,
    pub paid: RequestCost,
    /// Its place among its client's watches and streams. A tunnel keeps it after the response.
    pub slot: Option<Arc<Slot>>,
}

/// A response, and how it came about.
pub struct Served {
    pub outcome: RequestOutcome,
    pub response: Response<Body>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum RequestOutcome {
    Hit,
    /// A GET that shared the answer to another caller's.
    Collapsed,
    Forwarded(Bypass),
    Shed(Shed),
    Refused(&'static str),
}

/// In a response's extensions: this rule changed the answer.
#[derive(Clone)]
pub struct RuleUsed(pub Arc<Rule>);

/// In a request's extensions: its places under rules' `concurrency`, which a tunnel keeps after the response.
#[derive(Clone)]
pub struct RuleSlots(#[expect(dead_code, reason = "they are only held")] pub Arc<[Slot]>);

/// The rest of the stack, as a step sees it.
pub trait NextStep<R, E = Refusal>: Service<R, Response = Served, Error = E> {}
impl<S: Service<R, Response = Served, Error = E>, R, E> NextStep<R, E> for S {}
