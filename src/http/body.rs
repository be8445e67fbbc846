//! The one body type, for requests and responses in both directions.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::{BodyExt, BodyStream, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use tower::BoxError;

/// A body that can keep guards alive. A watch is nearly all body, so a permit or a gauge that was
/// released with the headers would count nothing.
pub struct Body {
    inner: UnsyncBoxBody<Bytes, BoxError>,
    /// All of it, if that is in hand and none has been read.
    whole: Option<Bytes>,
    guards: Guards,
    on_data: Option<OnData>,
}

pub(super) type Guards = Vec<Box<dyn Send>>;
type OnData = Box<dyn FnMut(&[u8]) + Send>;

impl Body {
    pub fn new(
        body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        Self {
            inner: body.map_err(Into::into).boxed_unsync(),
            whole: None,
            guards: Vec::new(),
            on_data: None,
        }
    }

    pub fn full(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { whole: Some(bytes.clone()), ..Self::new(Full::new(bytes)) }
    }

    pub fn empty() -> Self {
        Self::full(Bytes::new())
    }

    /// Like [`Self::full`], but of no stated length, so that HTTP/1.1 sends it chunked.
    pub fn streamed(bytes: impl Into<Bytes>) -> Self {
        Self::empty().preceded_by(bytes.into())
    }

    /// A second body with the same bytes, if they are all in hand.
    pub fn copy(&self) -> Option<Self> {
        let whole = self.whole.clone().or_else(|| self.inner.is_end_stream().then(Bytes::new));
        whole.map(Self::full)
    }

    /// Puts back what was read from its start.
    pub fn preceded_by(self, start: Bytes) -> Self {
        let all = stream::iter([Ok(Frame::data(start))]).chain(BodyStream::new(self.inner));
        Self { inner: StreamBody::new(all).boxed_unsync(), whole: None, ..self }
    }

    pub(super) fn take_guards(&mut self) -> Guards {
        std::mem::take(&mut self.guards)
    }

    /// Drops `guard` when the body is dropped.
    pub fn holding(mut self, guard: impl Send + 'static) -> Self {
        self.guards.push(Box::new(guard));
        self
    }

    pub fn holding_any(self, guard: Option<impl Send + 'static>) -> Self {
        match guard {
            Some(guard) => self.holding(guard),
            None => self,
        }
    }

    /// Calls `on_data` with each piece that is read, instead of any earlier such function.
    pub fn measured(self, on_data: impl FnMut(&[u8]) + Send + 'static) -> Self {
        Self { on_data: Some(Box::new(on_data)), ..self }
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
        let mut pieces = Vec::new();
        let mut len = 0;
        while len <= limit
            && let Some(piece) = self.chunk().await?
        {
            len += piece.len();
            pieces.push(piece);
        }
        let start = Bytes::from(pieces.concat());
        if len > limit {
            *self = std::mem::replace(self, Self::empty()).preceded_by(start);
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
        self.whole = None;
        let polled = Pin::new(&mut self.inner).poll_frame(cx).map_err(BodyError);
        if let (Poll::Ready(Some(Ok(frame))), Some(on_data)) = (&polled, &mut self.on_data) {
            on_data(frame.data_ref().map_or(&[], |data| data));
        }
        polled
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
