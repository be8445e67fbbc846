//! The one body type, for requests and responses in both directions.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::{Frame, SizeHint};
use http_body_util::{
    BodyExt, BodyStream, Empty, Full, Limited, StreamBody, combinators::UnsyncBoxBody,
};
use tower::BoxError;

/// A body that can keep guards alive. A watch is nearly all body, so a permit or a gauge that was
/// released with the headers would count nothing.
pub struct Body {
    inner: UnsyncBoxBody<Bytes, BoxError>,
    guards: Vec<Box<dyn Send>>,
}

impl Body {
    pub fn new(
        body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        Self { inner: body.map_err(Into::into).boxed_unsync(), guards: Vec::new() }
    }

    pub fn full(bytes: impl Into<Bytes>) -> Self {
        Self::new(Full::new(bytes.into()))
    }

    pub fn empty() -> Self {
        Self::new(Empty::new())
    }

    /// Drops `guard` when the body is dropped.
    pub fn holding(mut self, guard: impl Send + 'static) -> Self {
        self.guards.push(Box::new(guard));
        self
    }

    pub fn holding_any(self, guard: Option<impl Send + 'static>) -> Self {
        guard.into_iter().fold(self, Self::holding)
    }

    /// The next piece of data, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, BoxError> {
        while let Some(frame) = self.frame().await {
            if let Ok(data) = frame?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    /// Reads ahead to the end or past `limit`, so that what came in pieces can go on in one write.
    pub async fn gather(&mut self, limit: usize) -> Result<(), BoxError> {
        let (mut pieces, mut len) = (Vec::new(), 0);
        while len <= limit
            && let Some(piece) = self.chunk().await?
        {
            len += piece.len();
            pieces.push(piece);
        }
        let start = Bytes::from(pieces.concat());
        if len > limit {
            let rest = BodyStream::new(std::mem::take(&mut self.inner));
            let all = stream::iter([Ok(Frame::data(start))]).chain(rest);
            self.inner = StreamBody::new(all).boxed_unsync();
        } else if len > 0 {
            self.inner = Self::full(start).inner;
        }
        Ok(())
    }

    pub async fn read_to_end(self, limit: usize) -> Result<Bytes, BoxError> {
        Ok(Limited::new(self, limit).collect().await?.to_bytes())
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        Pin::new(&mut self.inner).poll_frame(cx).map_err(BodyError)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

/// A named type, because rustc cannot prove futures `Send` that convert a boxed error to itself.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BodyError(BoxError);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn gathering_joins_a_start_and_loses_nothing() {
        let gathered = async |pieces: [Result<&'static str, &'static str>; 3], limit| {
            let frames = pieces.map(|piece| piece.map(|text| Frame::data(Bytes::from(text))));
            let mut body = Body::new(StreamBody::new(stream::iter(frames)));
            body.gather(limit).await.ok()?;
            Some(
                [body.chunk().await.unwrap(), body.chunk().await.unwrap()]
                    .map(Option::unwrap_or_default),
            )
        };
        let whole = [Ok("ab"), Ok("cd"), Ok("ef")];
        assert_eq!(gathered(whole, 6).await.unwrap(), ["abcdef", ""]);
        assert_eq!(gathered(whole, 3).await.unwrap(), ["abcd", "ef"]);
        assert_eq!(gathered([Ok("ab"), Ok("cd"), Err("reset")], 6).await, None);
    }
}
