//! Reading one object on a kept-alive HTTP/1.1 connection.
//!
//! Such a connection has no task, streams, windows or header tables, so both ends spend less than
//! on HTTP/2. It is only ever a short cut: no request waits for one, and a read that fails or drags
//! on one is sent again by HTTP/2.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tower::BoxError;
use tracing::debug;

use super::{
    Credentials, Lane, SendError, Upstream,
    endpoint::{Endpoint, Load},
    unbuffered::Unbuffered,
};
use crate::{
    api::http1::{self, Decoder},
    body::Body,
};

/// With [`MAX_AGE`], this also bounds how many there are.
const OPEN_EVERY: Duration = Duration::from_secs(1);

/// Below the apiserver's 90 s for an idle connection. It also lets a balancer move the load.
const MAX_AGE: Duration = Duration::from_secs(60);

/// The apiserver sends an object's headers, data and end apart. Up to this size, we join them.
const GATHERED_BYTES: usize = 32 << 10;

/// The idle connections to one endpoint. They have no certificate, so only tokens name their callers.
#[derive(Default)]
pub(super) struct KeptAlive(Mutex<State>);

#[derive(Default)]
struct State {
    idle: Vec<Line>,
    next_dial: Option<Instant>,
    /// No connection from before this is taken back.
    cleared_at: Option<Instant>,
}

struct Line {
    tls: Box<Unbuffered>,
    credentials: Arc<Credentials>,
    dialled_at: Instant,
}

/// A request's hold on a connection. Unless its answer is read to the end, the connection closes,
/// so nothing is ever left on it for the next caller.
struct Exchange {
    line: Line,
    answer: Decoder,
    endpoint: Arc<Endpoint>,
    _load: Load,
}

impl Upstream {
    /// Sends a request whose answer is one object, and gathers that answer.
    pub(super) async fn send_for_object(
        &self,
        lane: Lane,
        request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        // Boxed, so that a request's future has room only for the short cut.
        let by_http2 = |request| {
            Box::pin(async move {
                let mut response = self.send(lane, request).await?;
                let gathered = response.body_mut().gather(GATHERED_BYTES).await;
                gathered.map(|()| response).map_err(|error| SendError::maybe_sent(&*error))
            })
        };
        let eligible = lane == Lane::Bare && http1::is_plain_get(&request);
        let Some(exchange) = eligible.then(|| self.exchange()).flatten() else {
            return by_http2(request).await;
        };
        let wire = http1::encode_get(&request, &exchange.endpoint.target.url);
        let mut short_cut = pin!(exchange.run(wire, 2 * self.ping_interval()));
        match timeout(self.ping_interval(), &mut short_cut).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) => {
                debug!(%error, "a kept-alive connection failed");
                by_http2(request).await
            }
            // HTTP/1.1 has no ping to tell a slow apiserver from a dead link.
            Err(_) => tokio::select! {
                Ok(response) = short_cut => Ok(response),
                answer = by_http2(request) => answer,
            },
        }
    }

    /// Takes an idle connection. If there is none, one may be opened for later requests.
    fn exchange(&self) -> Option<Exchange> {
        let (endpoint, credentials) = (self.least_loaded()?, self.credentials.load());
        let (mut state, now) = (endpoint.kept_alive.0.lock(), Instant::now());
        while let Some(line) = state.idle.pop() {
            if Arc::ptr_eq(&line.credentials, &credentials) && now - line.dialled_at < MAX_AGE {
                drop(state);
                return Some(Exchange::new(line, endpoint));
            }
        }
        if state.next_dial.is_none_or(|at| at <= now) {
            state.next_dial = Some(now + OPEN_EVERY);
            let opened = timeout(self.ping_interval(), open(endpoint.clone(), credentials.clone()));
            let endpoint = endpoint.clone();
            tokio::spawn(async move {
                if let Err(error) = opened.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    debug!(%error, "cannot open a connection to keep alive");
                    endpoint.kept_alive.0.lock().next_dial = Some(now + MAX_AGE);
                }
            });
        }
        None
    }
}

/// A balancer may send a new connection to an apiserver that is starting, and answers 403 or 404.
async fn open(endpoint: Arc<Endpoint>, credentials: Arc<Credentials>) -> Result<(), BoxError> {
    let readyz = http1::encode_get(&Request::get("/readyz").body(())?, &endpoint.target.url);
    let dialled_at = Instant::now();
    let dial =
        endpoint.target.dial_with(&credentials, Lane::Bare, &["http/1.1"], Unbuffered::handshake);
    let tls = Box::new(dial.await?);
    let mut exchange = Exchange::new(Line { tls, credentials, dialled_at }, endpoint);
    let status = exchange.start(&readyz).await?.status();
    if !status.is_success() {
        return Err(format!("/readyz answered {status}").into());
    }
    drop(exchange.take_piece());
    Ok(())
}

impl KeptAlive {
    pub fn len(&self) -> usize {
        self.0.lock().idle.len()
    }

    pub fn clear(&self) {
        let mut state = self.0.lock();
        state.idle.clear();
        (state.cleared_at, state.next_dial) = (Some(Instant::now()), None);
    }

    pub fn close_old(&self) {
        self.0.lock().idle.retain(|line| line.dialled_at.elapsed() < MAX_AGE);
    }

    fn keep(&self, line: Line) {
        let mut state = self.0.lock();
        if state.cleared_at.is_none_or(|at| at < line.dialled_at) {
            state.idle.push(line);
        }
    }
}

impl Exchange {
    fn new(line: Line, endpoint: Arc<Endpoint>) -> Self {
        Self { line, answer: Decoder::default(), _load: endpoint.load(), endpoint }
    }

    /// What follows the gathered start fails if a piece of it takes longer than `patience`.
    async fn run(
        mut self,
        request: Vec<u8>,
        patience: Duration,
    ) -> Result<Response<Body>, BoxError> {
        let head = self.start(&request).await?;
        let (start, rest) = self.take_piece();
        if rest.is_none() {
            return Ok(head.map(|()| Body::full(start)));
        }
        let rest = stream::try_unfold(rest, move |rest| async move {
            let Some(mut exchange) = rest else { return Ok(None) };
            timeout(patience, exchange.gather()).await??;
            let (piece, rest) = exchange.take_piece();
            Ok::<_, BoxError>(Some((Frame::data(piece), rest)))
        });
        let all = stream::iter([Ok(Frame::data(start))]).chain(rest);
        Ok(head.map(|()| Body::new(StreamBody::new(all))))
    }

    async fn start(&mut self, request: &[u8]) -> Result<Response<()>, BoxError> {
        self.line.tls.send(request).await?;
        self.gather().await?;
        Ok(self.answer.take_head().ok_or("an answer without a head")?)
    }

    async fn gather(&mut self) -> Result<(), BoxError> {
        while !self.answer.is_finished() && self.answer.buffered() <= GATHERED_BYTES {
            self.line.tls.receive(|input| Ok(self.answer.push(input)?)).await?;
        }
        Ok(())
    }

    /// With the last piece, the connection goes back.
    fn take_piece(mut self) -> (Bytes, Option<Self>) {
        let piece = self.answer.take_data();
        if !self.answer.is_finished() {
            return (piece, Some(self));
        }
        if self.answer.is_reusable() {
            self.endpoint.kept_alive.keep(self.line);
        }
        (piece, None)
    }
}
