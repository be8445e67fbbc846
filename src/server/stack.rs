//! The way of a request, from top to bottom.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::{Service, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use super::{
    Server, census,
    observe::{AUDIT_ID, Outcome, Served, audit_id, observe},
    peer::Peer,
    refusal::{Refusal, rescue},
    step::step,
};
use crate::{
    api::request::{self, Bypass, Class, Read},
    auth::{Access, Caller, Identity},
    body::Body,
    limit::{Client, ClientKey, Cost, Slot},
    reads::Miss,
    upstream::Health,
};

/// A request's target and headers together.
pub const MAX_HEAD_BYTES: usize = 32 << 10;

/// Up to here an oversized request gets a `Status`. Beyond it, hyper and h2 answer a bare 431.
pub const MAX_BUFFERED_HEAD: usize = 4 * MAX_HEAD_BYTES;

/// Watches admitted during an outage end within this time of the recovery, to be reviewed again.
const REVIEW_SPREAD: Duration = Duration::from_secs(10);

pub type Stack = BoxCloneSyncService<(Arc<Peer>, Request<Body>), Response<Body>, Infallible>;

pub fn stack(server: &Arc<Server>) -> Stack {
    let router = server.clone();
    let stack = ServiceBuilder::new()
        .map_request(classify)
        .layer(step(server, observe)) // Above the rest, so that refusals are counted too.
        .layer(step(server, rescue)) // Every error below becomes a `Status` here.
        .layer(step(server, authenticate))
        .layer(step(server, limit)) // Keyed by identity, so it follows authentication.
        .service_fn(move |admitted| route(router.clone(), admitted));
    BoxCloneSyncService::new(stack)
}

/// The rest of the stack, as a step sees it.
pub trait Next<R, E = Refusal>: Service<R, Response = Served, Error = E> {}
impl<S: Service<R, Response = Served, Error = E>, R, E> Next<R, E> for S {}

/// A request, and what we have learned about it so far.
pub struct Call {
    pub request: Request<Body>,
    pub peer: Arc<Peer>,
    pub arrived: Instant,
    pub class: Class,
    pub for_object: bool,
    pub read: Result<Box<Read>, Bypass>,
}

pub struct Admitted {
    pub call: Box<Call>,
    pub caller: Caller,
    pub client: Arc<Client>,
    pub paid: Cost,
}

fn classify((peer, request): (Arc<Peer>, Request<Body>)) -> Box<Call> {
    let request::Classified { class, for_object, read } =
        request::classify(request.method(), request.uri(), request.headers());
    Box::new(Call { request, peer, arrived: Instant::now(), class, for_object, read })
}

async fn authenticate(
    server: Arc<Server>,
    call: Box<Call>,
    next: impl Next<(Box<Call>, Caller)>,
) -> Result<Served, Refusal> {
    check_shape(&call.request)?;
    let (peer, headers) = (&call.peer, call.request.headers());
    let caller = match server
        .auth
        .authenticate(peer.certificate.as_ref(), headers, &peer.review_allowance)
        .await
    {
        // An observer refuses nothing that the apiserver can judge for itself.
        Err(_) if server.settings.observe && peer.certificate.is_none() => Caller::Unproven,
        caller => caller?,
    };
    next.oneshot((call, caller)).await
}

fn check_shape(request: &Request<Body>) -> Result<(), Refusal> {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let headers: usize =
        request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if target.len() + headers > MAX_HEAD_BYTES {
        return Err(Refusal::HeadTooLarge);
    }
    if !target.starts_with('/') || request.method() == http::Method::CONNECT {
        return Err(Refusal::NoPath);
    }
    Ok(())
}

async fn limit(
    server: Arc<Server>,
    (call, caller): (Box<Call>, Caller),
    next: impl Next<Admitted>,
) -> Result<Served, Refusal> {
    let client = match caller.identity() {
        Some(identity) => {
            let client = server.clients.get(&identity.client);
            call.peer.claim(&client, &server.connections)?;
            client
        }
        None => server.clients.get(&Arc::new(ClientKey::unproven(call.peer.id))),
    };
    let paid =
        if cacheable(&server, &call, &caller).is_ok() { Cost::Read } else { Cost::Forwarded };
    client.charge(call.class, paid).await?;
    let open = matches!(call.class, Class::Watch | Class::Stream)
        .then(|| client.open_watch())
        .transpose()?;
    let Served(outcome, response) = next.oneshot(Admitted { call, caller, client, paid }).await?;
    Ok(Served(outcome, holding(response, open)))
}

async fn route(server: Arc<Server>, mut admitted: Admitted) -> Result<Served, Refusal> {
    let Admitted { call, caller, client, .. } = &mut admitted;
    let answer = match cacheable(&server, call, caller) {
        Ok((read, identity)) => {
            read_from_mirror(&server, read, identity, caller, client, &call.peer, call.arrived)
                .await
        }
        Err(why) => Err(why.into()),
    };
    let known = call.read.as_deref().ok().zip(caller.identity().map(|identity| &identity.user));
    match answer {
        Ok(mut response) => {
            if let Some((audit, (read, user))) = server.audit.as_ref().zip(known) {
                let id = audit_id(&mut response, call.request.headers().get(AUDIT_ID).cloned());
                audit.record(call, id, read, user);
            }
            Ok(Served(Outcome::Hit, response))
        }
        Err(Miss::Shed(why)) => Err(why.into()),
        Err(Miss::Forward(why, slot)) => {
            let counted = server
                .census
                .as_ref()
                .zip(known)
                .map(|(census, (read, user))| (census, census::Kind::of(&user.username, read)));
            let response = server.forward(admitted).await?;
            if let Some((census, kind)) = counted.filter(|_| response.status().is_success()) {
                census.count(kind, why == Bypass::Observe);
            }
            Ok(Served(Outcome::Forwarded(why), holding(response, slot)))
        }
    }
}

fn holding(response: Response<Body>, slot: Option<Slot>) -> Response<Body> {
    response.map(|body| slot.into_iter().fold(body, Body::holding))
}

/// The read and who asks it, unless the request can be seen on arrival to be one to forward.
fn cacheable<'a>(
    server: &Server,
    call: &'a Call,
    caller: &'a Caller,
) -> Result<(&'a Read, &'a Identity), Bypass> {
    let read = call.read.as_deref().map_err(|why| *why)?;
    if call.request.headers().keys().any(|name| name.as_str().starts_with("impersonate-")) {
        return Err(Bypass::Impersonation);
    }
    let identity = caller.identity().ok_or(Bypass::Unauthenticated)?;
    if !server.reads.mirrors.settings.policy.allows(&read.resource) {
        return Err(Bypass::Resource);
    }
    if server.settings.observe {
        return Err(Bypass::Observe);
    }
    Ok((read, identity))
}

/// The only way to a mirror: no cached byte leaves before the caller is authorised.
async fn read_from_mirror(
    server: &Server,
    read: &Read,
    identity: &Identity,
    caller: &Caller,
    client: &Client,
    peer: &Peer,
    arrived: Instant,
) -> Result<Response<Body>, Miss> {
    let on_grace = match server.auth.authorize(identity, client, read).await? {
        Access::Denied => return Err(Bypass::Denied.into()),
        Access::AllowedOnGrace => true,
        Access::Allowed => matches!(caller, Caller::Token { on_grace: true, .. }),
    };
    let leave = || {
        let (closing, upstream) = (peer.closing.clone(), server.upstream.clone());
        if !on_grace {
            return closing.cancelled_owned().boxed();
        }
        let recovery = async move {
            upstream.until(Health::Up).await;
            sleep(REVIEW_SPREAD.mul_f64(fastrand::f64())).await;
        };
        closing.run_until_cancelled_owned(recovery).map(drop).boxed()
    };
    server.reads.serve(read, arrived, leave).await
}
