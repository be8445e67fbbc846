//! A watch that the apiserver serves, on its way to the caller.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, join},
};
use http_body::Frame;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    http::{Body, BodyError},
    reads::MIN_WATCH_TIME,
};

/// We do not decode a forwarded watch, so we allow this long for its initial events.
pub const INITIAL_EVENTS_TIME: Duration = Duration::from_secs(60);

/// Whether a watch has no initial events, so that each of its events is a place to resume from.
pub fn resumes_from_revision(uri: &http::Uri) -> bool {
    let query = uri.query().unwrap_or_default();
    let revision =
        form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "resourceVersion");
    let names_a_revision = revision.is_some_and(|(_, value)| !matches!(&*value, "" | "0"));
    names_a_revision && !query.contains("sendInitialEvents")
}

/// Ends cleanly when its connection is closing or upstream fails. A reset would make client-go list.
pub struct ForwardedWatch {
    body: Body,
    end_requested: BoxFuture<'static, ()>,
    /// Whether it has no initial events. If it has some, a failure may have cut them short, and must
    /// not look like an end.
    resumes: bool,
}

impl ForwardedWatch {
    pub fn new(body: Body, resumes: bool, closing: CancellationToken) -> Self {
        let old_enough = sleep(if resumes { MIN_WATCH_TIME } else { INITIAL_EVENTS_TIME });
        Self {
            body,
            end_requested: join(closing.cancelled_owned(), old_enough).map(drop).boxed(),
            resumes,
        }
    }
}

impl http_body::Body for ForwardedWatch {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(frame) => Poll::Ready(frame.filter(|frame| frame.is_ok() || !self.resumes)),
            Poll::Pending => self.end_requested.poll_unpin(cx).map(|()| None),
        }
    }
}
