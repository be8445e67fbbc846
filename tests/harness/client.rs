//! A plain HTTP client for the Kubernetes API.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    sync::Arc,
};

use anyhow::{Context, Result};
use bytes::{Bytes, BytesMut};
use flate2::write::GzDecoder;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::{net::TcpStream, sync::Mutex, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    PATIENCE, PROTOBUF, Scratch,
    pki::Pair,
    wire::{Event, Item, List},
};

/// Some clients stop silently after the first member, and others fail, so this one forgives none.
const NOT_ONE_MEMBER: &str = "the body is not exactly one gzip member";

/// Clones share one HTTP/2 connection, until [`Client::fresh`].
#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    ca: String,
    server_name: String,
    certificate: Option<Pair>,
    headers: Vec<(String, String)>,
    http1: bool,
    connection: Arc<Mutex<Option<http2::SendRequest<Full<Bytes>>>>>,
}

impl Client {
    pub fn new(address: SocketAddr, ca: &str) -> Self {
        Self {
            address,
            ca: ca.into(),
            server_name: "127.0.0.1".into(),
            certificate: None,
            headers: Vec::new(),
            http1: false,
            connection: Arc::default(),
        }
    }

    pub fn fresh(&self) -> Self {
        Self { connection: Arc::default(), ..self.clone() }
    }

    /// The same caller, at another server.
    pub fn at(&self, address: SocketAddr) -> Self {
        Self { address, ..self.fresh() }
    }

    pub fn certificate(&self, pair: &Pair) -> Self {
        Self { certificate: Some(pair.clone()), ..self.fresh() }
    }

    /// The name that the server's certificate must have. It is never looked up.
    pub fn server_name(&self, name: &str) -> Self {
        Self { server_name: name.into(), ..self.fresh() }
    }

    pub fn http1(&self) -> Self {
        Self { http1: true, ..self.clone() }
    }

    pub fn header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.retain(|(other, _)| other != name);
        client.headers.push((name.into(), value.into()));
        client
    }

    pub fn token(&self, token: &str) -> Self {
        self.header("authorization", &format!("Bearer {token}"))
    }

    pub fn accept(&self, accept: &str) -> Self {
        self.header("accept", accept)
    }

    pub fn protobuf(&self) -> Self {
        self.accept(&format!("{PROTOBUF}, */*"))
    }

    pub fn gzip(&self) -> Self {
        self.header("accept-encoding", "gzip")
    }

    /// Writes a kubeconfig for this caller and server, and returns its path.
    pub fn kubeconfig(&self, folder: &Scratch, name: &str) -> String {
        let mut user = json!({});
        if let Some(pair) = &self.certificate {
            let (certificate, key) = pair.save(folder, name);
            user = json!({ "client-certificate": certificate, "client-key": key });
        }
        if let Some((_, value)) = self.headers.iter().find(|(name, _)| name == "authorization") {
            user["token"] = value.trim_start_matches("Bearer ").into();
        }
        self.kubeconfig_with(folder, name, user)
    }

    pub fn kubeconfig_with(&self, folder: &Scratch, name: &str, user: Value) -> String {
        let ca = folder.write(&format!("{name}-ca.crt"), &self.ca);
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": self.url(), "certificate-authority": ca } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
            "users": [{ "name": "test", "user": user }],
        });
        folder.write(&format!("{name}.kubeconfig"), config.to_string())
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub async fn tls(&self, alpn: &str) -> Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(self.ca.as_bytes()).flatten(),
        );
        let builder = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let mut config = match &self.certificate {
            Some(pair) => builder.with_client_auth_cert(
                vec![CertificateDer::from_pem_slice(pair.certificate.as_bytes())?],
                PrivateKeyDer::from_pem_slice(pair.key.as_bytes())?,
            )?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![alpn.into()];
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        let name = self.server_name.clone().try_into()?;
        Ok(TlsConnector::from(Arc::new(config)).connect(name, tcp).await?)
    }

    /// Returns once the headers are in.
    pub async fn start(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response<Incoming>> {
        let mut request = Request::builder().method(method);
        for (name, value) in &self.headers {
            request = request.header(name, value.as_bytes());
        }
        if body.is_some() && !self.headers.iter().any(|(name, _)| name == "content-type") {
            let media =
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
            request = request.header("content-type", media);
        }
        let body = Full::new(body.map(Value::to_string).unwrap_or_default().into());
        let response = async {
            if self.http1 {
                let (mut sender, connection) =
                    http1::handshake(TokioIo::new(self.tls("http/1.1").await?)).await?;
                tokio::spawn(connection.with_upgrades());
                let request =
                    request.uri(path).header("host", self.address.to_string()).body(body)?;
                return anyhow::Ok(sender.send_request(request).await?);
            }
            let request = request.uri(format!("{}{path}", self.url())).body(body)?;
            Ok(self.sender().await?.send_request(request).await?)
        };
        timeout(PATIENCE, response).await.context("no answer")?
    }

    async fn sender(&self) -> Result<http2::SendRequest<Full<Bytes>>> {
        let mut slot = self.connection.lock().await;
        if let Some(sender) = slot.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(256 << 10).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(TokioIo::new(self.tls("h2").await?)).await?;
        tokio::spawn(connection);
        Ok(slot.insert(sender).clone())
    }

    pub async fn try_send(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Reply> {
        Reply::read(self.start(method, path, body).await?).await
    }

    pub async fn send(&self, method: &str, path: &str, body: Option<&Value>) -> Reply {
        self.try_send(method, path, body)
            .await
            .unwrap_or_else(|error| panic!("{method} {path}: {error:#}"))
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, None).await
    }

    /// Repeats a request while it gets 429, as client-go does.
    pub async fn insist(&self, method: &str, path: &str, body: Option<&Value>) -> Reply {
        for _ in 0..PATIENCE.as_millis() / 100 {
            let reply = self.send(method, path, body).await;
            if reply.status != 429 {
                return reply;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        panic!("{method} {path} got only 429")
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.insist("POST", path, Some(&object)).await.ok().json()
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.insist("PATCH", path, Some(&patch)).await.ok().json()
    }

    pub async fn delete(&self, path: &str) {
        self.insist("DELETE", &format!("{path}?gracePeriodSeconds=0"), None).await.ok();
    }

    /// Every page of a list. `path` must have a query.
    pub async fn pages(&self, path: &str) -> Vec<Reply> {
        let mut pages = vec![self.insist("GET", path, None).await.ok()];
        while let token = pages.last().unwrap().list().token
            && !token.is_empty()
        {
            pages.push(self.insist("GET", &format!("{path}&continue={token}"), None).await.ok());
        }
        pages
    }

    pub async fn try_watch(&self, path: &str) -> Result<Watch> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let (head, body) =
            self.start("GET", &format!("{path}{separator}watch=true"), None).await?.into_parts();
        let head =
            Reply { status: head.status.as_u16(), headers: head.headers, body: Bytes::new() };
        Ok(Watch {
            protobuf: head.header("content-type").starts_with(PROTOBUF),
            inflater: (head.header("content-encoding") == "gzip")
                .then(|| GzDecoder::new(Vec::new())),
            wire_bytes: 0,
            head,
            body,
            buffer: BytesMut::new(),
        })
    }

    /// An accepted watch.
    pub async fn watch(&self, path: &str) -> Watch {
        let accepted = async || {
            Some(self.try_watch(path).await.unwrap()).filter(|watch| watch.head.status != 429)
        };
        let watch = super::eventually(path, accepted).await;
        assert_eq!(watch.head.status, 200, "{path}");
        watch
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    /// Decompressed.
    pub body: Bytes,
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> Result<Self> {
        let (head, body) = response.into_parts();
        let mut body = timeout(PATIENCE, body.collect()).await??.to_bytes();
        if head.headers.get("content-encoding").is_some_and(|coding| coding == "gzip") {
            let mut plain = Vec::new();
            let mut inflater = flate2::bufread::GzDecoder::new(&body[..]);
            inflater.read_to_end(&mut plain)?;
            anyhow::ensure!(inflater.into_inner().is_empty(), NOT_ONE_MEMBER);
            body = plain.into();
        }
        Ok(Self { status: head.status.as_u16(), headers: head.headers, body })
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    #[track_caller]
    pub fn list(&self) -> List {
        assert_eq!(self.status, 200, "{}", self.text());
        List::parse(&self.body)
    }

    /// `hit`, or why it was not one.
    pub fn served(&self) -> &str {
        let status = self.header("cache-status");
        status
            .strip_prefix("kube-levee; fwd=bypass; detail=")
            .or(status.strip_prefix("kube-levee; fwd=miss; "))
            .or(status.strip_prefix("kube-levee; "))
            .unwrap_or("direct")
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!((200..300).contains(&self.status), "{}: {}", self.status, self.text());
        self
    }

    /// A list that must have come from the cache.
    #[track_caller]
    pub fn hit(&self) -> List {
        assert_eq!(self.served(), "hit", "{}: {:.300}", self.status, self.text());
        self.list()
    }

    #[track_caller]
    pub fn assert_shed(&self, why: &str) {
        assert_eq!((self.status, self.served()), (429, why), "{:.300}", self.text());
        let seconds: u64 = self.header("retry-after").parse().unwrap();
        let status = self.json();
        assert_eq!((&status["reason"], &status["code"]), (&json!("TooManyRequests"), &json!(429)));
        assert!(seconds >= 1 && status["details"]["retryAfterSeconds"] == seconds);
    }
}

pub struct Watch {
    pub head: Reply,
    protobuf: bool,
    body: Incoming,
    inflater: Option<GzDecoder<Vec<u8>>>,
    pub wire_bytes: usize,
    buffer: BytesMut,
}

impl Watch {
    #[track_caller]
    pub fn hit(self) -> Self {
        assert_eq!(self.head.served(), "hit");
        self
    }

    /// `None` at a clean end. It waits for as long as it takes.
    pub async fn try_next(&mut self) -> Result<Option<Event>> {
        loop {
            if let Some(event) = Event::take(&mut self.buffer, self.protobuf) {
                return Ok(Some(event));
            }
            match self.body.frame().await.transpose()? {
                Some(frame) => {
                    let mut data = frame.into_data().unwrap_or_default();
                    self.wire_bytes += data.len();
                    if let Some(inflater) = &mut self.inflater {
                        // It takes no byte past the end of its member.
                        inflater.write_all(&data).context(NOT_ONE_MEMBER)?;
                        inflater.flush()?;
                        data = std::mem::take(inflater.get_mut()).into();
                    }
                    self.buffer.extend_from_slice(&data)
                }
                None if self.buffer.is_empty() => {
                    if let Some(inflater) = &mut self.inflater {
                        // This checks the CRC and the length, and fails if there was no member.
                        inflater.try_finish().context(NOT_ONE_MEMBER)?;
                    }
                    return Ok(None);
                }
                None => anyhow::bail!("the stream ended inside an event"),
            }
        }
    }

    pub async fn next(&mut self) -> Option<Event> {
        timeout(PATIENCE, self.try_next()).await.expect("no event came").expect("the watch broke")
    }

    /// The next event that is not a bookmark.
    pub async fn change(&mut self) -> Event {
        let change = async {
            loop {
                let event = self.next().await.expect("the watch ended");
                if event.kind != "BOOKMARK" {
                    return event;
                }
            }
        };
        timeout(PATIENCE, change).await.expect("only bookmarks came")
    }

    pub async fn changes(&mut self, count: usize) -> Vec<String> {
        let mut summaries = Vec::new();
        for _ in 0..count {
            summaries.push(self.change().await.summary());
        }
        summaries
    }

    /// The objects before the end bookmark, and that bookmark.
    pub async fn initial_events(&mut self) -> (Vec<Item>, Event) {
        let mut items = Vec::new();
        loop {
            let event = self.next().await.expect("the watch ended before its end bookmark");
            if event.ends_initial_events() {
                return (items, event);
            }
            assert_eq!(event.kind, "ADDED", "{}", String::from_utf8_lossy(&event.frame.0));
            items.push(event.item);
        }
    }

    /// Everything up to a clean end.
    pub async fn rest(mut self) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
