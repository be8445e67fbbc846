//! Keeping a copy of a request, in case the apiserver turns it away unprocessed.

use http::{Request, Response};

use super::{Connection, SendError};
use crate::http::Body;

pub struct Resendable {
    /// It is `None` once a request has been sent whose body was still arriving, and so had no copy.
    request: Option<Request<Body>>,
}

impl Resendable {
    pub fn new(request: Request<Body>) -> Self {
        Self { request: Some(request) }
    }

    pub fn can_be_sent(&self) -> bool {
        self.request.is_some()
    }

    pub async fn send_on(&mut self, connection: &Connection) -> Result<Response<Body>, SendError> {
        let request = self
            .request
            .take()
            .ok_or_else(|| SendError::MaybeSent("it was sent already".into()))?;
        let (head, body) = request.into_parts();
        self.request = body.copy().map(|copy| Request::from_parts(head.clone(), copy));
        let (error, unsent) = match connection.try_send(Request::from_parts(head, body)).await {
            Ok(response) => return Ok(response),
            Err(failure) => failure,
        };
        if self.request.is_none() {
            self.request = unsent.map(|unsent| *unsent);
        }
        Err(error)
    }
}
