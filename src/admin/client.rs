//! Reading an admin port, for the commands.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{Request, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};

use crate::{http::Body, upstream::Answer};

pub async fn fetch(admin: &Uri, path: &str) -> Result<String> {
    let is_plain_http = admin.scheme_str().is_none_or(|scheme| scheme == "http");
    let Some(authority) = admin.authority().filter(|_| is_plain_http) else {
        bail!("write the admin port's address as http://HOST:PORT");
    };
    let host = authority.host().trim_matches(['[', ']']);
    let port = authority.port_u16().unwrap_or(80);
    let connect = async { Ok(TcpStream::connect((host, port)).await?) };
    let text = fetch_over(connect, authority.as_str(), path).await;
    text.with_context(|| format!("cannot read http://{authority}{path}"))
}

/// Reads one path of an admin port over whatever `connect` opens.
pub async fn fetch_over<Io: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    connect: impl Future<Output = Result<Io>>,
    host: &str,
    path: &str,
) -> Result<String> {
    let exchange = async {
        let io = TokioIo::new(connect.await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await?;
        tokio::spawn(connection);
        let request = Request::get(path).header(header::HOST, host).body(Body::empty())?;
        let response = sender.send_request(request).await?;
        let answer = Answer::read(response.map(Body::new)).await?;
        let text = String::from_utf8_lossy(&answer.body).into_owned();
        ensure!(answer.status.is_success(), "{}: {}", answer.status, text.trim().escape_debug());
        Ok(text)
    };
    timeout(Duration::from_secs(10), exchange).await?
}
