//! Reading an admin port, for the commands.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{Request, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

use crate::{http::Body, upstream::Answer};

pub async fn fetch(admin: &Uri, path: &str) -> Result<String> {
    let authority =
        admin.authority().filter(|_| admin.scheme_str().is_none_or(|scheme| scheme == "http"));
    let authority = authority.context("write the admin port's address as http://HOST:PORT")?;
    let exchange = async {
        let tcp = TcpStream::connect((
            authority.host().trim_matches(['[', ']']),
            authority.port_u16().unwrap_or(80),
        ))
        .await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(tcp)).await?;
        tokio::spawn(connection);
        let request =
            Request::get(path).header(header::HOST, authority.as_str()).body(Body::empty())?;
        let answer = Answer::read(sender.send_request(request).await?.map(Body::new)).await?;
        let text = String::from_utf8_lossy(&answer.body).into_owned();
        ensure!(answer.status.is_success(), "{}: {}", answer.status, text.trim().escape_debug());
        Ok(text)
    };
    let text = timeout(Duration::from_secs(10), exchange)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()));
    text.with_context(|| format!("cannot read http://{authority}{path}"))
}
