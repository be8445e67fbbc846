//! Sending a request on, within the limits on forwarded work.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Response, StatusCode};
use http_body::Frame;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{io::copy_bidirectional, time::sleep};
use tracing::debug;

use super::{Server, refusal::Refusal, stack::Admitted};
use crate::{
    api::request::Class,
    body::Body,
    limit::{Cost, Shed, Signal},
    reads::MIN_WATCH_TIME,
    upstream::{ForwardError, SendError},
};

impl Server {
    pub(super) async fn forward(&self, admitted: Admitted) -> Result<Response<Body>, Refusal> {
        let Admitted { call, caller, client } = admitted;
        let (mut request, class) = (call.request, call.class);
        client.charge(class, Cost::surcharge(class)).await?;
        let lasting = matches!(class, Class::Watch | Class::Stream);
        let slot = lasting
            .then(|| self.upstream_streams.take().ok_or(Shed::UpstreamWatches))
            .transpose()?;
        let permit = if self.settings.observe || matches!(class, Class::Lease | Class::Health) {
            None
        } else {
            let recovered_at = self.upstream.availability().borrow().recovered_at;
            Some(self.gate.enter(&client, class == Class::List, recovered_at).await?)
        };

        // An `exec` is a GET too, but it is not safe to repeat.
        let repeatable =
            request.method().is_safe() && !request.headers().contains_key(http::header::UPGRADE);
        let downstream = request.extensions_mut().remove::<OnUpgrade>();
        let mut response =
            match self.upstream.forward(request, caller.sender(), call.peer.address.ip()).await {
                Ok(response) => response,
                Err(ForwardError::CannotAssert(why)) => return Err(Refusal::CannotAssert(why)),
                Err(ForwardError::Send(error)) => {
                    debug!(%error, "forwarding failed");
                    let interrupted = matches!(error, SendError::MaybeSent(_)) && !repeatable;
                    return Err(if interrupted {
                        Refusal::Interrupted
                    } else {
                        Shed::Unreachable.into()
                    });
                }
            };
        if let Some(permit) = &permit {
            permit.note(match (response.status(), class) {
                (StatusCode::TOO_MANY_REQUESTS, _) => Signal::Rejected,
                (_, Class::Get | Class::Write) => Signal::Timed,
                _ => Signal::Untimed,
            });
        }

        match (response.status(), downstream) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(downstream)) => {
                let upstream = hyper::upgrade::on(&mut response);
                let place = self.connections.place();
                self.tasks.spawn(tunnel(downstream, upstream, (slot, place, client.open_watch())));
                return Ok(response);
            }
            (StatusCode::UNAUTHORIZED, _) => self.auth.forget(&caller),
            _ => {}
        }
        Ok(response.map(|body| match class {
            Class::Watch => {
                let closing = call.peer.closing.clone().cancelled_owned();
                let leave =
                    futures_util::future::join(closing, sleep(MIN_WATCH_TIME)).map(drop).boxed();
                Body::new(ForwardedWatch { body, leave }).holding(slot)
            }
            Class::Stream => body.holding(slot),
            _ => body.holding(permit),
        }))
    }
}

/// Copies bytes both ways after a 101, for `exec`, `attach`, `port-forward` and WebSocket watches.
async fn tunnel(downstream: OnUpgrade, upstream: OnUpgrade, _guards: impl Send) {
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        drop(copy_bidirectional(&mut TokioIo::new(downstream), &mut TokioIo::new(upstream)).await);
    }
}

/// Ends cleanly when its connection is closing or upstream fails. A reset would make client-go list.
struct ForwardedWatch {
    body: Body,
    leave: BoxFuture<'static, ()>,
}

impl http_body::Body for ForwardedWatch {
    type Data = Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(frame) => Poll::Ready(frame.and_then(Result::ok).map(Ok)),
            Poll::Pending => self.leave.poll_unpin(cx).map(|()| None),
        }
    }
}
