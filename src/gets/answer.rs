//! The apiserver's answer to one caller's GET, as others may have it.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use http_body::Body as _;
use tokio::time::Instant;
use tower::BoxError;

use crate::{http::Body, mirror::MaxAge};

/// A larger answer goes only to the caller who fetched it.
pub const MAX_BYTES: usize = 1 << 20;

/// Whoever gets a 404 is often waiting for that object to be created.
const MAX_AGE_OF_A_404: Duration = Duration::from_secs(1);

/// The other headers are about one request, such as its audit ID and its priority level.
const SHARED_HEADERS: [HeaderName; 5] = [
    header::CACHE_CONTROL,
    header::CONTENT_ENCODING,
    header::CONTENT_TYPE,
    header::VARY,
    header::X_CONTENT_TYPE_OPTIONS,
];

#[derive(Debug)]
pub struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
    /// It includes every write that had finished by then.
    pub(super) sent_at: Instant,
}

impl Answer {
    /// Copies a response that [`is_about_the_object`], if others may have it, and leaves it whole for its own caller.
    pub(super) async fn copy_of(
        response: &mut Response<Body>,
        sent_at: Instant,
    ) -> Result<Option<Self>, BoxError> {
        // A warning may be about its caller's credential.
        let has_a_warning = response.headers().contains_key(header::WARNING);
        if has_a_warning {
            return Ok(None);
        }
        let original = response.body_mut();
        original.gather(MAX_BYTES).await?;
        if original.size_hint().exact().is_none() {
            return Ok(None);
        }
        let body = original.chunk().await?.unwrap_or_default();
        let emptied = std::mem::replace(original, Body::empty());
        *original = Body::full(body.clone()).holding(emptied);

        let mut headers = HeaderMap::new();
        for name in SHARED_HEADERS {
            for value in response.headers().get_all(&name) {
                // A clone would keep the connection's whole read buffer alive.
                headers.append(&name, HeaderValue::from_bytes(value.as_bytes())?);
            }
        }
        Ok(Some(Self { status: response.status(), headers, body, sent_at }))
    }

    pub fn bytes(&self) -> usize {
        self.body.len()
    }

    pub fn to_response(&self) -> Response<Body> {
        let mut response = Response::new(Body::full(self.body.clone()));
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers.clone();
        response
    }

    /// Whether a rule lets it serve a caller who arrived after it was sent.
    pub(super) fn is_within(&self, max_age: MaxAge, arrived: Instant) -> bool {
        let age = match self.status {
            StatusCode::NOT_FOUND => max_age.age.min(MAX_AGE_OF_A_404),
            _ => max_age.age,
        };
        is_within(MaxAge { age, ..max_age }, self.sent_at, arrived)
    }
}

/// Whether it is about the object, and not about the caller or the apiserver. The apiserver gives these
/// only to a caller who may get that object. A 404 without an audit ID is from something in between.
pub fn is_about_the_object<B>(response: &Response<B>) -> bool {
    match response.status() {
        StatusCode::OK => true,
        StatusCode::NOT_FOUND => response.headers().contains_key("audit-id"),
        _ => false,
    }
}

pub(super) fn is_within(max_age: MaxAge, sent_at: Instant, arrived: Instant) -> bool {
    let is_young = arrived.saturating_duration_since(sent_at) < max_age.age;
    is_young && max_age.own_write.is_none_or(|written| written < sent_at)
}
