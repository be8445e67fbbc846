//! Keeping a copy of a request, in case the apiserver turns it away unprocessed.

use http::{Request, Response};

use super::{Connection, SendError};
use crate::http::Body;

/// Empty once a request whose body is still arriving has been sent: that one cannot be copied.
pub struct Resendable(Option<Request<Body>>);

impl Resendable {
    pub fn new(request: Request<Body>) -> Self {
        Self(Some(request))
    }

    pub fn can_be_sent(&self) -> bool {
        self.0.is_some()
    }

    pub async fn send_on(&mut self, connection: &Connection) -> Result<Response<Body>, SendError> {
        let request =
            self.0.take().ok_or_else(|| SendError::MaybeSent("it was sent already".into()))?;
        let (head, body) = request.into_parts();
        self.0 = body.copy().map(|copy| Request::from_parts(head.clone(), copy));
        connection.try_send(Request::from_parts(head, body)).await.map_err(|(error, unsent)| {
            self.0 = self.0.take().or(unsent.map(|unsent| *unsent));
            error
        })
    }
}
