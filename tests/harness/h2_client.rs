//! An HTTP/2 client that sets its own windows and frames.

use bytes::Bytes;
use h2::{RecvStream, client::SendRequest};
use http::{Request, Response};

use super::{Client, fixtures::Account};

pub struct H2Client {
    pub sender: SendRequest<Bytes>,
    url: String,
    token: String,
}

impl H2Client {
    pub async fn connect(client: &Client, account: &Account, stream_window: u32) -> Self {
        let tls = client.tls("h2").await.unwrap();
        let handshake = h2::client::Builder::new()
            .initial_window_size(stream_window)
            .initial_connection_window_size(1 << 30)
            .handshake(tls);
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Self { sender, url: client.url(), token: format!("Bearer {}", account.token) }
    }

    pub fn request(&self, method: &str, path: &str) -> Request<()> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.header("authorization", &self.token);
        request.header("content-type", "application/json").body(()).unwrap()
    }

    pub async fn try_get(&mut self, path: &str) -> Result<Response<RecvStream>, h2::Error> {
        let (response, _) = self.sender.send_request(self.request("GET", path), true)?;
        response.await
    }

    pub async fn get(&mut self, path: &str) -> Response<RecvStream> {
        self.try_get(path).await.unwrap()
    }
}
