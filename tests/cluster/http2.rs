//! Flow control and resets, with a client that sets its own windows and frames.

use bytes::Bytes;
use h2::{Reason, RecvStream, client::SendRequest};
use http::{Request, Response};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::harness::{
    ControlPlane, PATIENCE, Proxy,
    fixtures::{Account, create_all, everything, named},
    until,
};

struct Agent {
    sender: SendRequest<Bytes>,
    url: String,
    token: String,
}

impl Agent {
    async fn connect(proxy: &Proxy, account: &Account, stream_window: u32) -> Self {
        let client = proxy.anonymous();
        let tls = client.tls("h2").await.unwrap();
        let handshake =
            h2::client::Builder::new().initial_window_size(stream_window).handshake(tls);
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Self { sender, url: client.url(), token: format!("Bearer {}", account.token) }
    }

    fn request(&self, method: &str, path: &str) -> Request<()> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.header("authorization", &self.token);
        request.header("content-type", "application/json").body(()).unwrap()
    }

    async fn get(&mut self, path: &str) -> Response<RecvStream> {
        let (response, _) = self.sender.send_request(self.request("GET", path), true).unwrap();
        response.await.unwrap()
    }
}

async fn read(mut body: RecvStream) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(data) = timeout(PATIENCE, body.data()).await.unwrap().transpose().unwrap() {
        body.flow_control().release_capacity(data.len()).unwrap();
        all.extend(data);
    }
    all
}

#[tokio::test]
async fn a_small_window_gets_whole_answers_beside_a_stream_that_is_not_read() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("").await);
    create_all(&plane.admin(), &crd.path(), (0..300).map(|i| crd.plain(&format!("w{i}")))).await;
    let mut agent = Agent::connect(&proxy, &plane.account(&[everything()]).await, 1000).await;
    let list = format!("{}?resourceVersion=0", crd.path());
    let unread = agent.get(&format!("{list}&watch=true")).await;
    proxy.until_metric("levee_watchers", &[], 1.0).await;

    let (head, body) = agent.get(&list).await.into_parts();
    assert_eq!(head.headers["cache-status"], "kube-levee; hit");
    httpdate::parse_http_date(head.headers["date"].to_str().unwrap()).unwrap();
    let listed: Value = serde_json::from_slice(&read(body).await).unwrap();
    assert_eq!(listed["items"].as_array().unwrap().len(), 300);

    let (head, body) = agent.get(&format!("{}/w0", crd.path())).await.into_parts();
    assert_eq!(head.headers["content-length"], read(body).await.len().to_string());

    drop(unread);
    proxy.until_metric("levee_watchers", &[], 0.0).await;
}

#[tokio::test]
async fn an_upload_counts_only_if_it_is_ended() {
    let plane = ControlPlane::shared().await;
    let (proxy, account) = (plane.proxy("").await, plane.account(&[everything()]).await);
    let path = format!("/api/v1/namespaces/{}/configmaps", plane.namespace().await);
    let mut agent = Agent::connect(&proxy, &account, 1 << 20).await;
    let in_flight = "levee_upstream_requests_in_flight";
    for (sent, reason) in [Reason::NO_ERROR, Reason::CANCEL].into_iter().enumerate() {
        let (_response, mut upload) =
            agent.sender.send_request(agent.request("POST", &path), false).unwrap();
        upload.send_data(named("reset").to_string().into(), false).unwrap();
        until("upstream has it", async || plane.audit(&path).len() > sent).await;
        upload.send_reset(reason);
        proxy.until_metric(in_flight, &[], 0.0).await;
    }

    // More than the proxy's window, which it must therefore open again.
    let (response, mut upload) =
        agent.sender.send_request(agent.request("POST", &path), false).unwrap();
    upload.send_data(vec![b' '; 2 << 20].into(), false).unwrap();
    upload.send_data(json!({ "metadata": { "name": "ended" } }).to_string().into(), true).unwrap();
    assert_eq!(timeout(PATIENCE, response).await.unwrap().unwrap().status(), 201);
    assert_eq!(plane.admin().get(&path).await.list().names(), ["ended"]);
}

#[tokio::test]
async fn only_a_connection_with_an_unread_answer_is_cut_however_short_that_is() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--stall-timeout 500ms").await);
    let (account, object) = (plane.account(&[everything()]).await, format!("{}/w", crd.path()));
    plane.admin().create(&crd.path(), crd.plain("w")).await;
    let (reader, watch) = (proxy.client(&account), format!("{}?resourceVersion=0", crd.path()));
    let mut quiet = [reader.watch(&watch).await.hit(), reader.http1().watch(&watch).await.hit()];

    let cases = [(0, &object), (1, &object), (0, &format!("{watch}&watch=true"))];
    for (cut, (window, path)) in cases.into_iter().enumerate() {
        let mut agent = Agent::connect(&proxy, &account, window).await;
        let _unread = agent.get(path).await;
        proxy.until_metric("levee_connections_cut_total", &["stalled"], cut as f64 + 1.0).await;
    }

    // Its window closes just as a long event ends, so all that it was sent has been written.
    let long = json!({ "spec": { "color": "x".repeat(20_000) } });
    let before = reader.get(&watch).await.hit().revision;
    plane.admin().patch(&object, long).await;
    let resume = format!("{}?resourceVersion={before}", crd.path());
    let window = reader.watch(&resume).await.hit().change().await.frame.0.len();
    let mut agent = Agent::connect(&proxy, &account, window as u32).await;
    let _unread = agent.get(&format!("{resume}&watch=true")).await;
    plane.admin().delete(&object).await;
    for watch in &mut quiet {
        assert_eq!(watch.changes(3).await, ["ADDED w", "MODIFIED w", "DELETED w"]);
    }
    proxy.until_metric("levee_connections_cut_total", &["stalled"], 4.0).await;
}
