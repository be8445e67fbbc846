//! Short exchanges in JSON, read whole.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use serde_json::Value;

use super::SendError;
use crate::http::Body;

/// The largest answer that we read whole, other than a page of a list. A CRD can have megabytes.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A whole answer to one of the proxy's own requests.
#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: http::HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub async fn read(response: Response<Body>) -> Result<Self, SendError> {
        let (head, body) = response.into_parts();
        let body = body.read_to_end(MAX_ANSWER_BYTES).await;
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body: body.map_err(|error| SendError::maybe_sent(&*error))?,
        })
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The status, and what the apiserver said about it.
    pub fn describe(&self) -> String {
        match self.json()["message"].as_str() {
            Some(message) => format!("{}: {message}", self.status),
            None => self.status.to_string(),
        }
    }
}

/// A request with a JSON body, or with none.
pub fn json_request(
    method: Method,
    path: &str,
    json: Option<&Value>,
) -> Result<Request<Body>, SendError> {
    let request =
        Request::builder().method(method).uri(path).header(header::ACCEPT, "application/json");
    let request = match json {
        Some(json) => request
            .header(header::CONTENT_TYPE, "application/json")
            .body(Body::full(json.to_string())),
        None => request.body(Body::empty()),
    };
    request.map_err(|error| SendError::not_sent(&error))
}
