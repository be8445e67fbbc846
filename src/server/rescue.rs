//! The step that turns a refusal into a response.

use std::convert::Infallible;

use http::{Response, header};
use tower::ServiceExt;

use super::{
    call::{Call, Next, Outcome, Served},
    refusal::Refusal,
};
use crate::{api::accept::Encoding, http::Body};

pub async fn rescue(
    (): (),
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
