//! A small HTTP/1.1 server, for health checks, metrics and the webhook.

use std::{collections::VecDeque, io, net::SocketAddr, time::Duration};

use futures_util::FutureExt;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::timeout,
};

use super::Body;
use crate::retry::Backoff;

const MAX_CONNECTIONS: usize = 128;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTION_TIME: Duration = Duration::from_secs(120);

pub const TEXT: &str = "text/plain; charset=utf-8";

pub async fn serve_plain<F: Future<Output = Response<Body>> + Send + 'static>(
    listener: TcpListener,
    answer: impl Fn(Request<Incoming>, SocketAddr) -> F + Clone + Send + 'static,
) {
    serve(listener, |tcp| std::future::ready(Ok(tcp)), answer).await;
}

/// Answers one request on each connection, over whatever `handshake` makes of it. It never ends.
pub async fn serve<H, Io, F>(
    listener: TcpListener,
    handshake: impl Fn(TcpStream) -> H,
    answer: impl Fn(Request<Incoming>, SocketAddr) -> F + Clone + Send + 'static,
) where
    H: Future<Output = io::Result<Io>> + Send + 'static,
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let mut open = VecDeque::<JoinHandle<_>>::new();
    let mut backoff = Backoff::for_accepting();
    loop {
        let Ok((tcp, peer)) = listener.accept().await else {
            backoff.pause().await;
            continue;
        };
        backoff.reset();
        // The oldest is closed, so that idle connections cannot fail the kubelet's health checks.
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let handshake = handshake(tcp);
        let answer = answer.clone();
        let serve_one = async move {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).keep_alive(false);
            let io = TokioIo::new(handshake.await.ok()?);
            let service = service_fn(move |request| answer(request, peer).never_error());
            http.serve_connection(io, service).await.ok()
        };
        open.push_back(tokio::spawn(timeout(MAX_CONNECTION_TIME, serve_one)));
    }
}

pub fn metrics_page(registry: &Registry) -> Response<Body> {
    let mut text = String::new();
    match prometheus_text::encode(&mut text, registry) {
        Ok(()) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
        Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
    }
}

pub fn respond(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<bytes::Bytes>,
) -> Response<Body> {
    let mut response = Response::new(Body::full(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
