//! Passing a caller's request on, as that caller.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri, header};

use super::{Asserter, ConnectionKind, Endpoints, Preference, SendError};
use crate::{api::identity::UserInfo, http::Body};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The apiserver sends an object's headers, data and end apart. Up to this size we join them, so
/// that they reach the caller in one write.
const GATHERED_BYTES: usize = 32 << 10;

/// As whom a request runs.
#[derive(Clone, Copy, Debug)]
pub enum Sender<'a> {
    /// The bearer token in the request, which a review has accepted.
    Token,
    /// A bearer token that we could not have reviewed, and have never seen accepted.
    UnreviewedToken,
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

#[derive(Clone)]
pub struct Forwarder {
    endpoints: Arc<Endpoints>,
    asserter: Arc<Asserter>,
}

impl Forwarder {
    pub(super) fn new(endpoints: Arc<Endpoints>, asserter: Arc<Asserter>) -> Self {
        Self { endpoints, asserter }
    }

    /// A 101 comes back with its upgrade in its extensions, for the caller to complete.
    pub async fn forward(
        &self,
        mut request: Request<Body>,
        sender: Sender<'_>,
        peer: Option<&HeaderValue>,
        for_object: bool,
        preference: Preference<'_>,
    ) -> Result<Response<Body>, ForwardError> {
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.extensions_mut().clear();
        let headers = request.headers_mut();
        let upgrade = strip_hop_by_hop(headers);
        let front_proxy = self.asserter.front_proxy_headers();
        remove_where(headers, |name| {
            name.as_str().starts_with("x-remote-")
                || front_proxy.as_ref().is_some_and(|names| names.covers(name))
                || name == header::HOST
                || name == header::EXPECT
        });
        if let Some(chain) = peer.and_then(|peer| forwarded_for(headers, peer)) {
            headers.insert(FORWARDED_FOR, chain);
        }
        let kind = match sender {
            Sender::Token | Sender::Unproven => ConnectionKind::NoCertificate,
            Sender::UnreviewedToken => ConnectionKind::Unreviewed,
            Sender::Certificate(user) => {
                Box::pin(self.asserter.assert(headers, user, front_proxy.as_deref())).await?;
                ConnectionKind::Asserted
            }
        };
        // The apiserver closes an HTTP/2 connection after a 401 or an anonymous request.
        let mut response = if upgrade.is_some() || matches!(sender, Sender::Unproven) {
            restore_upgrade(headers, upgrade);
            Box::pin(self.endpoints.send_unshared(kind, request)).await?
        } else {
            let mut response = self.endpoints.send(kind, preference, request).await?;
            if for_object {
                let gathered = response.body_mut().gather(GATHERED_BYTES).await;
                gathered.map_err(|error| SendError::maybe_sent(&*error))?;
            }
            response
        };
        let upgrade = strip_hop_by_hop(response.headers_mut());
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            restore_upgrade(response.headers_mut(), upgrade);
        }
        match kind {
            ConnectionKind::Asserted => self.asserter.check_answer(response).await,
            _ => Ok(response),
        }
    }
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1). Returns `Upgrade`.
///
/// Those that `Connection` merely names stay, as the apiserver would have read them. Without its
/// `Authorization` or `Impersonate-User`, a request would run as somebody else.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let upgrade = headers.get(header::UPGRADE).cloned();
    remove_where(headers, is_hop_by_hop);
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
