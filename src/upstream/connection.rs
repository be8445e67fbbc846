//! HTTP to one apiserver, over one connection.

use std::{error::Error, future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures_util::FutureExt;
use http::{HeaderValue, Request, Response, Uri, Version, header};
use hyper::{
    client::conn::{http1, http2},
    rt::Executor,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    Credentials, Target,
    dial::{Route, Transport},
};
use crate::http::{Body, ConnectionTasks};

/// What an unread response can make us buffer.
const STREAM_WINDOW: u32 = 512 << 10;

/// Far above all stream windows together, so that unread responses never stall the streams beside
/// them. It also sets h2's allowance for unread small frames.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// The most streams that we put on one connection, whatever the server allows.
const MAX_STREAMS: usize = 250;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SendError {
    /// The apiserver did not act on the request, so it is safe to send again.
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    MaybeSent(String),
    /// Nothing was sent, because we do not accept the server's certificate.
    #[error("{}", rustls::Error::from(.0.clone()))]
    Untrusted(rustls::CertificateError),
}

impl SendError {
    pub fn not_sent(error: &(dyn Error + 'static)) -> Self {
        Self::NotSent(describe(error))
    }

    pub fn maybe_sent(error: &(dyn Error + 'static)) -> Self {
        Self::MaybeSent(describe(error))
    }

    /// For a failure of TCP or TLS, before there is any HTTP.
    pub(super) fn from_dialing(error: &(dyn Error + 'static)) -> Self {
        // tokio-rustls wraps the errors of rustls in `io::Error`, whose `source` skips them.
        let wrapped = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
        match wrapped.and_then(|error| error.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(why)) => Self::Untrusted(why.clone()),
            _ => Self::not_sent(error),
        }
    }

    /// RFC 9113, section 8.7: a refused stream, or one above a graceful GOAWAY's, was not processed.
    fn from_http2(error: &hyper::Error) -> Self {
        let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
        let unprocessed = cause.is_some_and(|cause| match cause.reason() {
            Some(h2::Reason::REFUSED_STREAM) => cause.is_remote(),
            Some(h2::Reason::NO_ERROR) => cause.is_remote() && cause.is_go_away(),
            _ => false,
        });
        if unprocessed { Self::not_sent(error) } else { Self::maybe_sent(error) }
    }
}

fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub struct Connection {
    route: Route,
    /// `None` if the server speaks only HTTP/1.1. Each request then dials for itself.
    sender: Option<http2::SendRequest<Body>>,
    max_streams: usize,
    closed: CancellationToken,
}

impl Connection {
    /// A connection that stays silent for `ping_interval` is pinged, and closed after as long again.
    pub(super) async fn open(route: Route, ping_interval: Duration) -> Result<Self, SendError> {
        let transport = route.connect(true).await?;
        let closed = CancellationToken::new();
        let mut connection = Self { route, sender: None, max_streams: MAX_STREAMS, closed };
        if !transport.is_http2 {
            return Ok(connection);
        }
        let mut tasks = ConnectionTasks::default();
        let (sender, mut driver) = http2::Builder::new(tasks.executor())
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(0)
            .max_header_list_size(1 << 20)
            .keep_alive_interval(ping_interval)
            .keep_alive_timeout(ping_interval)
            .handshake(TokioIo::new(transport.io))
            .await
            .map_err(|error| SendError::not_sent(&error))?;
        // A request beyond the server's limit would wait behind watches for ever, so we must know
        // that limit. hyper has no way to await the SETTINGS frame that holds it.
        let handshake = &mut tasks;
        let settings = &mut driver;
        let limit = poll_fn(move |cx| {
            match (handshake.poll_unpin(cx), settings.current_max_send_streams()) {
                (Poll::Pending, 0) => Poll::Pending,
                (_, limit) => Poll::Ready(limit),
            }
        });
        let Ok(limit @ 1..) = timeout(ping_interval, limit).await else {
            let why = "the HTTP/2 handshake failed; is our client certificate valid?";
            return Err(SendError::NotSent(why.into()));
        };
        connection.max_streams = limit.min(MAX_STREAMS);
        connection.sender = Some(sender);
        let closed = connection.closed.clone().drop_guard();
        tasks.executor().execute(driver.map(|_| drop(closed)));
        tokio::spawn(tasks);
        Ok(connection)
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, SendError> {
        self.try_send(request).await.map_err(|(error, _)| error)
    }

    /// On failure, gives the request back if it never left.
    pub(super) async fn try_send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, (SendError, Option<Box<Request<Body>>>)> {
        let Some(mut sender) = self.sender.clone() else {
            let sent = Box::pin(send_http1(&self.route, request));
            return sent.await.map_err(|error| (error, None));
        };
        let absolute = Uri::builder().scheme("https").authority(authority(&self.route.target));
        let absolute =
            absolute.path_and_query(full_path(&self.route.target, request.uri())).build();
        let relative = std::mem::replace(
            request.uri_mut(),
            absolute.map_err(|e| (SendError::not_sent(&e), None))?,
        );
        *request.version_mut() = Version::HTTP_2;
        match sender.try_send_request(request).await {
            Ok(response) => Ok(with_copied_headers(response).map(Body::new)),
            Err(mut error) => Err(match error.take_message() {
                Some(mut unsent) => {
                    *unsent.uri_mut() = relative;
                    (SendError::not_sent(error.error()), Some(Box::new(unsent)))
                }
                None => (SendError::from_http2(error.error()), None),
            }),
        }
    }

    pub(super) fn is_http2(&self) -> bool {
        self.sender.is_some()
    }

    pub(super) fn max_streams(&self) -> usize {
        self.max_streams
    }

    /// Whether new requests may use it: it is open, and its credentials have not been replaced.
    pub(super) fn is_current(&self, credentials: &Arc<Credentials>) -> bool {
        Arc::ptr_eq(&self.route.credentials, credentials)
            && !self.sender.as_ref().is_some_and(|s| s.is_closed())
    }

    pub(super) async fn closed(&self) {
        self.closed.cancelled().await;
    }
}

/// Sends one request on an HTTP/1.1 connection of its own, which may then be upgraded.
pub(super) async fn send_http1(
    route: &Route,
    request: Request<Body>,
) -> Result<Response<Body>, SendError> {
    send_http1_on(route.connect(false).await?, &route.target, request).await
}

pub(super) async fn send_http1_on(
    transport: Transport,
    target: &Target,
    mut request: Request<Body>,
) -> Result<Response<Body>, SendError> {
    let host =
        HeaderValue::from_str(authority(target)).map_err(|error| SendError::not_sent(&error))?;
    request.headers_mut().insert(header::HOST, host);
    *request.uri_mut() =
        full_path(target, request.uri()).parse().map_err(|error| SendError::not_sent(&error))?;
    *request.version_mut() = Version::HTTP_11;
    let handshake = http1::handshake(TokioIo::new(transport.io)).await;
    let (mut sender, driver) = handshake.map_err(|error| SendError::not_sent(&error))?;
    tokio::spawn(driver.with_upgrades());
    let response =
        sender.send_request(request).await.map_err(|error| SendError::maybe_sent(&error))?;
    Ok(with_copied_headers(response).map(Body::new))
}

/// hyper's header values are slices of its read buffer. In an agent's HPACK table, each would keep
/// that whole buffer for as long as the agent is connected.
fn with_copied_headers<B>(mut response: Response<B>) -> Response<B> {
    for value in response.headers_mut().values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
    response
}

fn authority(target: &Target) -> &str {
    target.url.authority().map_or("", |authority| authority.as_str())
}

/// The server's URL may have a path of its own, as it does behind Rancher.
fn full_path(target: &Target, relative: &Uri) -> String {
    let path = relative.path_and_query().map_or("/", |path| path.as_str());
    [target.url.path().trim_end_matches('/'), path].concat()
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[test]
    fn copied_headers_do_not_keep_their_buffer() {
        let buffer = Bytes::copy_from_slice(b"one two");
        let value = |range| HeaderValue::from_maybe_shared(buffer.slice(range)).unwrap();
        let response = Response::builder().header("a", value(0..3)).header("a", value(4..7));
        assert!(!buffer.is_unique());
        let response = with_copied_headers(response.body(()).unwrap());
        assert!(buffer.is_unique());
        assert_eq!(Vec::from_iter(response.headers().values()), ["one", "two"]);
    }
}
