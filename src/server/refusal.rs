//! The errors that the proxy itself gives, and how each is worded.

use std::{convert::Infallible, sync::Arc};

use http::{Response, StatusCode, header};
use tower::ServiceExt;

use super::{
    Server,
    observe::{Outcome, Served},
    stack::{Call, MAX_HEAD_BYTES, Next},
};
use crate::{
    api::{accept::Encoding, status::Status},
    auth::AuthError,
    body::Body,
    limit::Shed,
};

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Refusal {
    #[error("Too many requests, please try again later: {0}")]
    Shed(#[from] Shed),
    #[error("Unauthorized")]
    Unauthorized,
    #[error(
        "kube-levee cannot verify your client certificate: it knows no client CA. Use a bearer token, \
         or start kube-levee with --client-ca-file"
    )]
    NoClientCa,
    #[error(
        "kube-levee cannot forward a request for your client certificate: {0}. Use a bearer token, \
         or give kube-levee a front-proxy certificate (--proxy-client-cert-file)"
    )]
    CannotAssert(String),
    #[error("the request's target and headers exceed {MAX_HEAD_BYTES} bytes")]
    HeadTooLarge,
    #[error("the request's target is not a path")]
    NoPath,
    #[error(
        "the connection to the apiserver failed after the request was sent, so it may have taken effect"
    )]
    Interrupted,
}

impl From<AuthError> for Refusal {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::Unauthorized => Self::Unauthorized,
            AuthError::NoClientCa => Self::NoClientCa,
            AuthError::Shed(why) => Self::Shed(why),
        }
    }
}

impl Refusal {
    fn status(&self) -> Status {
        let (code, reason) = match self {
            Self::Shed(_) => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequests"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "Unauthorized"),
            Self::NoClientCa | Self::CannotAssert(_) => (StatusCode::FORBIDDEN, "Forbidden"),
            Self::HeadTooLarge => {
                (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "RequestEntityTooLarge")
            }
            Self::NoPath => (StatusCode::BAD_REQUEST, "BadRequest"),
            Self::Interrupted => (StatusCode::BAD_GATEWAY, "InternalError"),
        };
        // Only for requests that had no effect: given `Retry-After`, client-go repeats even a write.
        let retry_after = if let Self::Shed(why) = self { Some(why.retry_after()) } else { None };
        Status { retry_after, ..Status::new(code, reason, self.to_string()) }
    }
}

pub async fn rescue(
    _: Arc<Server>,
    call: Box<Call>,
    next: impl Next<Box<Call>>,
) -> Result<Served, Infallible> {
    let encoding = Encoding::for_errors(call.request.headers());
    next.oneshot(call).await.or_else(|refusal| {
        let status = refusal.status();
        let mut body = status.encode(encoding);
        body.extend((encoding == Encoding::Json).then_some(b'\n'));
        let mut response = Response::new(Body::full(body));
        *response.status_mut() = status.code;
        response.headers_mut().insert(header::CONTENT_TYPE, encoding.content_type(false));
        response
            .headers_mut()
            .extend(status.retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        let outcome = match refusal {
            Refusal::Shed(why) => Outcome::Shed(why),
            refusal => Outcome::Refused(refusal.into()),
        };
        Ok(Served(outcome, response))
    })
}
