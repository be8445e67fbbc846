//! Taking in a request's body before the request takes its place upstream.
//!
//! A caller who sends slowly then holds only its own memory, and a request that the apiserver turns
//! away unprocessed can be sent again.

use std::time::Duration;

use bytes::BytesMut;
use http_body::Body as _;
use tokio::time::{Instant, timeout_at};
use tower::BoxError;

use crate::{
    http::Body,
    limit::{Buffers, Reservation},
};

/// The apiserver's own limits on a write. Past either, it gets the request as it is, and decides.
const MAX_BYTES: usize = 3 << 20;
const MAX_TIME: Duration = Duration::from_secs(60);

pub struct Upload {
    pub body: Body,
    /// If it is not complete, the body is the start that was read, followed by the rest as it comes.
    pub is_complete: bool,
    pub reservation: Option<Reservation>,
}

impl Upload {
    pub async fn receive(mut body: Body, buffers: &Buffers) -> Result<Self, BoxError> {
        let mut received = BytesMut::new();
        let mut reservation = None::<Reservation>;
        let deadline = Instant::now() + MAX_TIME;
        while !body.is_end_stream() {
            let chunk = match timeout_at(deadline, body.chunk()).await {
                Ok(chunk) => chunk?,
                Err(_) => return Ok(Self::partial(body, received, reservation)),
            };
            let Some(chunk) = chunk else { break };
            received.extend_from_slice(&chunk);
            let room = buffers.for_upload(chunk.len()).filter(|_| received.len() <= MAX_BYTES);
            let Some(room) = room else { return Ok(Self::partial(body, received, reservation)) };
            match &mut reservation {
                Some(held) => held.merge(room),
                None => reservation = Some(room),
            }
        }
        Ok(Self { body: Body::full(received), is_complete: true, reservation })
    }

    fn partial(rest: Body, start: BytesMut, reservation: Option<Reservation>) -> Self {
        Self { body: rest.preceded_by(start.freeze()), is_complete: false, reservation }
    }
}
