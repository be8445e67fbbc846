//! The errors that the proxy itself gives, and how each is worded.

use std::sync::Arc;

use http::StatusCode;

use crate::{api::status::Status, auth::AuthError, limit::Shed, rules::Rule};

/// A request's target and headers together.
pub const MAX_HEAD_BYTES: usize = 32 << 10;

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Refusal {
    #[error("Too many requests, please try again later: {0}")]
    Shed(#[from] Shed),
    #[error("Too many requests, please try again later: this request matches kube-levee's rule {:?}, and {}", .0.name, .1)]
    Rule(Arc<Rule>, Shed),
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
    #[error("the request's body broke off")]
    BrokenUpload,
    #[error("the request's target is not a path")]
    NoPath,
    #[error(
        "the connection to the apiserver failed after the request was sent, so it may have taken effect"
    )]
    Interrupted,
    /// It has no `Retry-After`, so that client-go falls back to a list at once.
    #[error(
        "kube-levee cannot confirm with the apiserver that its cache is current, which a streaming list \
         needs. List with resourceVersion=0 and then watch, or try again"
    )]
    NoProof,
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
    pub fn shed(&self) -> Option<Shed> {
        match self {
            Self::Shed(why) | Self::Rule(_, why) => Some(*why),
            _ => None,
        }
    }

    pub fn status(&self) -> Status {
        let (code, reason) = match self {
            Self::Shed(_) | Self::Rule(..) => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequests"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "Unauthorized"),
            Self::NoClientCa | Self::CannotAssert(_) => (StatusCode::FORBIDDEN, "Forbidden"),
            Self::HeadTooLarge => {
                (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "RequestEntityTooLarge")
            }
            Self::NoPath | Self::BrokenUpload => (StatusCode::BAD_REQUEST, "BadRequest"),
            Self::Interrupted => (StatusCode::BAD_GATEWAY, "InternalError"),
            Self::NoProof => (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"),
        };
        // Only a request that had no effect gets `Retry-After`: given that, client-go repeats even a write.
        let retry_after = self.shed().map(Shed::retry_after);
        Status { retry_after, ..Status::new(code, reason, self.to_string()) }
    }
}
