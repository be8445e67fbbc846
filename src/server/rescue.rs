//! The step that turns a refusal into a response.

use std::convert::Infallible;

use http::{HeaderValue, Response, StatusCode, header};
use tower::ServiceExt;

use super::{
    call::{Call, NextStep, RequestOutcome, RuleUsed, Served},
    refusal::Refusal,
};
use crate::{
    api::{accept::Encoding, request::Class},
    http::{Body, simple::TEXT},
};

pub async fn rescue(
    (): (),
    call: Box<Call>,
    next: impl NextStep<Box<Call>>,
) -> Result<Served, Infallible> {
    let encoding = Encoding::for_errors(call.request.headers());
    let is_discovery = call.class == Class::Get && !call.for_object;
    let refusal = match next.oneshot(call).await {
        Ok(served) => return Ok(served),
        Err(refusal) => refusal,
    };
    let status = refusal.status();
    // client-go's discovery, which kubectl starts with, shows a 403's message only if it is plain text.
    let (content_type, body) = if is_discovery && status.code == StatusCode::FORBIDDEN {
        (HeaderValue::from_static(TEXT), format!("{refusal}\n").into())
    } else {
        let mut body = status.encode(encoding);
        if encoding == Encoding::Json {
            body.push(b'\n');
        }
        (encoding.content_type(false), body)
    };
    let mut response = Response::new(Body::full(body));
    *response.status_mut() = status.code;
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    if let Some(seconds) = status.retry_after {
        response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
    }
    if let Refusal::Rule(rule, _) = &refusal {
        response.extensions_mut().insert(RuleUsed(rule.clone()));
    }
    let outcome = refusal
        .shed()
        .map_or_else(|| RequestOutcome::Refused(refusal.into()), RequestOutcome::Shed);
    Ok(Served { outcome, response })
}
