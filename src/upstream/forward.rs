//! Passing a caller's request on, as that caller.

use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri, header};

use super::{Answer, Lane, SendError, Upstream, connection::send_on};
use crate::{api::identity::UserInfo, body::Body};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// As whom a request runs.
#[derive(Clone, Copy, Debug)]
pub enum Sender<'a> {
    /// The bearer token in the request, which a review has accepted.
    Token,
    /// Whatever the request carries, if anything.
    Unproven,
    Certificate(&'a UserInfo),
}

#[derive(Debug, thiserror::Error)]
pub enum ForwardError {
    #[error(transparent)]
    Send(#[from] SendError),
    #[error("{0}")]
    CannotAssert(String),
}

impl Upstream {
    /// A 101 comes back with its upgrade in its extensions, for the caller to complete.
    pub async fn forward(
        &self,
        mut request: Request<Body>,
        sender: Sender<'_>,
        peer: Option<&HeaderValue>,
        for_object: bool,
    ) -> Result<Response<Body>, ForwardError> {
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.extensions_mut().clear();
        let headers = request.headers_mut();
        // Before we add any header, so that `Connection` cannot name one of ours for removal.
        let upgrade = strip_hop_by_hop(headers);
        let front_proxy = self.front_proxy.headers.load_full();
        remove_where(headers, |name| {
            name.as_str().starts_with("x-remote-")
                || front_proxy.as_ref().is_some_and(|names| names.covers(name))
                || name == header::HOST
                || name == header::EXPECT
        });
        if let Some(chain) = peer.and_then(|peer| forwarded_for(headers, peer)) {
            headers.insert(FORWARDED_FOR, chain);
        }
        let lane = match sender {
            Sender::Token | Sender::Unproven => Lane::Bare,
            Sender::Certificate(user) => {
                Box::pin(self.assert(headers, user, front_proxy.as_deref()))
                    .await
                    .map(|()| Lane::Asserted)?
            }
        };
        // The apiserver closes an HTTP/2 connection after a 401 or an anonymous request.
        let mut response = if upgrade.is_some() || matches!(sender, Sender::Unproven) {
            restore_upgrade(headers, upgrade);
            Box::pin(self.send_unshared(lane, request)).await?
        } else if for_object {
            self.send_for_object(lane, request).await?
        } else {
            Box::pin(self.send(lane, request)).await?
        };
        let upgrade = strip_hop_by_hop(response.headers_mut());
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => restore_upgrade(response.headers_mut(), upgrade),
            StatusCode::FORBIDDEN
                if lane == Lane::Asserted && !self.credentials.load().has_front_proxy =>
            {
                return explain_refused_impersonation(response).await;
            }
            StatusCode::UNAUTHORIZED if lane == Lane::Asserted => {
                self.note_own(StatusCode::UNAUTHORIZED);
                return Err(ForwardError::CannotAssert(
                    "the apiserver refuses the proxy's own credentials".into(),
                ));
            }
            _ => {}
        }
        Ok(response)
    }

    async fn send_unshared(
        &self,
        lane: Lane,
        request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        let mut attempts_left = self.endpoints.load().len();
        loop {
            let endpoint = self.choose().await?;
            match endpoint.target.dial(&self.credentials.load_full(), lane, &["http/1.1"]).await {
                Ok(tls) => {
                    let response = send_on(tls, &endpoint.target, request).await?;
                    return Ok(response.map(|body| body.holding(endpoint.load())));
                }
                Err(error) => {
                    self.doubt(&endpoint);
                    attempts_left = attempts_left.checked_sub(1).ok_or(error)?;
                }
            }
        }
    }
}

/// A 403 for the proxy's lack of rights reads as if the caller had tried to impersonate.
async fn explain_refused_impersonation(
    response: Response<Body>,
) -> Result<Response<Body>, ForwardError> {
    let answer = Answer::read(response).await?;
    if memchr::memmem::find(&answer.body, b"cannot impersonate resource").is_some() {
        return Err(ForwardError::CannotAssert(
            "the proxy's account may not impersonate it".into(),
        ));
    }
    let mut response = Response::new(Body::full(answer.body));
    (*response.status_mut(), *response.headers_mut()) = (answer.status, answer.headers);
    Ok(response)
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1). Returns `Upgrade`.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> Option<HeaderValue> {
    if !headers.keys().any(is_hop_by_hop) {
        return None;
    }
    let upgrade = headers.get(header::UPGRADE).cloned();
    let options =
        headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> =
        options.flat_map(|list| list.split(',')).map(|name| name.trim().to_lowercase()).collect();
    remove_where(headers, |name| {
        is_hop_by_hop(name) || named.iter().any(|named| named == name.as_str())
    });
    upgrade
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
        || name.starts_with("proxy-")
}

fn restore_upgrade(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| unwanted(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// The apiserver reads only the first such header, so the peer joins it.
fn forwarded_for(headers: &HeaderMap, peer: &HeaderValue) -> Option<HeaderValue> {
    match headers.get(FORWARDED_FOR).filter(|earlier| earlier.to_str().is_ok()) {
        Some(earlier) => [earlier.as_bytes(), b", ", peer.as_bytes()].concat().try_into().ok(),
        None => Some(peer.clone()),
    }
}
