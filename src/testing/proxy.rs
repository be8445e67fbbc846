//! The proxy without its sockets, and a caller of it.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{Method, Request, Response, header};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::Cluster;
use crate::{
    api::{accept::Encoding, event::Framer},
    app::App,
    cli::serve_settings,
    file_follower::FileDigests,
    http::Body,
    mirror::MirrorStatus,
    rules,
    server::Peer,
    tls::files::install_provider,
    upstream::{Credentials, Upstream},
};

/// A token that the scripted apiserver takes for `user`, and that never expires.
fn token(user: &str) -> String {
    format!("{user}.{}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":32000000000}"#))
}

/// The proxy, as one caller on one connection sees it.
#[derive(Clone)]
pub struct Proxy {
    pub app: App,
    registry: Arc<Registry>,
    peer: Arc<Peer>,
    token: String,
}

impl Cluster {
    /// A proxy in front of every apiserver, with the settings that `serve` makes of `flags`.
    pub async fn proxy(&self, flags: &str) -> Proxy {
        self.proxy_with_rules(flags, "[]").await
    }

    pub async fn proxy_with_rules(&self, flags: &str, yaml: &str) -> Proxy {
        install_provider();
        let mut settings = serve_settings(&format!("--state-dir /nonexistent {flags}")).unwrap();
        let urls =
            self.apiservers.iter().map(|a| format!("https://{}", a.address).parse().unwrap());
        settings.upstream.urls = urls.collect();
        settings.rules = rules::parse(&serde_saphyr::from_str(yaml).unwrap()).unwrap();
        let mut config = kube::Config::new(settings.upstream.urls[0].clone());
        config.root_cert = Some(Vec::new());
        let credentials = Credentials::new(config, FileDigests::default()).unwrap();
        let upstream =
            Upstream::new(settings.upstream.clone(), credentials, Arc::new(self.clone()));
        let mut registry = Registry::default();
        let app = App::new(&settings, &upstream, &mut registry).unwrap();
        tokio::spawn(upstream.clone().run());
        upstream.endpoints.until_checked().await;
        tokio::spawn(app.clone().maintain());
        Proxy { app, registry: Arc::new(registry), peer: new_peer(), token: token("agent") }
    }
}

fn new_peer() -> Arc<Peer> {
    Arc::new(Peer::new(fastrand::u64(..), ([127, 0, 0, 1], 1).into(), None))
}

impl Proxy {
    /// Another caller, on a connection of its own.
    pub fn as_user(&self, user: &str) -> Self {
        Self { peer: new_peer(), ..self.with_token(&token(user)) }
    }

    /// On the same connection.
    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::read(self.start(Method::GET, path, Body::empty()).await).await
    }

    pub async fn create(&self, path: &str, name: &str) -> Reply {
        let object = Body::full(json!({ "metadata": { "name": name } }).to_string());
        Reply::read(self.start(Method::POST, path, object).await).await
    }

    /// A watch from the cache, from its present state on.
    pub async fn watch(&self, path: &str) -> Watch {
        let revision = self.get(&format!("{path}?resourceVersion=0")).await.revision();
        let watch = self.resume(&format!("{path}?allowWatchBookmarks=true"), revision).await;
        assert_eq!(watch.served, "hit");
        watch
    }

    /// `path` must have a query.
    pub async fn resume(&self, path: &str, revision: u64) -> Watch {
        let path = format!("{path}&watch=1&resourceVersion={revision}");
        let response = self.start(Method::GET, &path, Body::empty()).await;
        let served = served(&response);
        let framer = Framer::new(Encoding::Json);
        Watch { served, revision, body: response.into_body(), framer }
    }

    pub async fn start(&self, method: Method, path: &str, body: Body) -> Response<Body> {
        let request = Request::builder().method(method).uri(path);
        let request = request.header(header::AUTHORIZATION, format!("Bearer {}", self.token));
        let call = (self.peer.clone(), request.body(body).unwrap());
        let Ok(response) = self.app.stack.clone().oneshot(call).await;
        response
    }

    /// The sum of a counter's series that contain `label`. The name has no prefix and no `_total`.
    pub fn counter(&self, name: &str, label: &str) -> u64 {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).unwrap();
        let name = format!("{name}_total");
        let series = text.lines().filter(|line| line.starts_with(&name) && line.contains(label));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// The first mirror, in the order of `/status`.
    pub fn mirror(&self) -> Option<MirrorStatus> {
        self.app.parts.mirrors.reports().into_iter().next()
    }

    pub fn mirror_state(&self) -> &'static str {
        self.mirror().map_or("none", |mirror| mirror.state)
    }
}

/// `hit`, `collapsed`, or why it was neither.
fn served(response: &Response<Body>) -> String {
    let status = response.headers()["cache-status"].to_str().unwrap();
    let status = status.trim_start_matches("kube-levee; ").trim_start_matches("fwd=miss; ");
    status.trim_start_matches("fwd=bypass; detail=").into()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub served: String,
    pub json: Value,
}

impl Reply {
    async fn read(response: Response<Body>) -> Self {
        let status = response.status().as_u16();
        let served = served(&response);
        let body = response.into_body().read_to_end(usize::MAX).await.unwrap();
        Self { status, served, json: serde_json::from_slice(&body).unwrap_or_default() }
    }

    pub fn outcome(&self) -> (u16, &str) {
        (self.status, &self.served)
    }

    pub fn revision(&self) -> u64 {
        self.json["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn names(&self) -> Vec<String> {
        let items = self.json["items"].as_array().unwrap_or_else(|| panic!("{self:?}"));
        items.iter().map(|item| item["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    /// The names in a list that must have come from the cache.
    #[track_caller]
    pub fn hit(&self) -> Vec<String> {
        assert_eq!(self.outcome(), (200, "hit"));
        self.names()
    }
}

pub struct Watch {
    pub served: String,
    /// Where its caller would resume.
    pub revision: u64,
    body: Body,
    framer: Framer,
}

impl Watch {
    /// The next thing that is not a bookmark: `ADDED a`, `ERROR 410`, or `END`.
    pub async fn next(&mut self) -> String {
        loop {
            match self.next_or_bookmark().await {
                bookmark if bookmark == "BOOKMARK" => {}
                other => return other,
            }
        }
    }

    pub async fn next_or_bookmark(&mut self) -> String {
        let frame = loop {
            if let Some(frame) = self.framer.next_frame().unwrap() {
                break frame;
            }
            let Some(chunk) = self.body.chunk().await.unwrap() else { return "END".into() };
            self.framer.push(&chunk);
        };
        let event: Value = serde_json::from_slice(&frame).unwrap();
        let name = event["type"].as_str().unwrap();
        let metadata = &event["object"]["metadata"];
        if name == "ERROR" {
            return format!("ERROR {}", event["object"]["code"]);
        }
        self.revision = metadata["resourceVersion"].as_str().unwrap().parse().unwrap();
        format!("{name} {}", metadata["name"].as_str().unwrap_or_default()).trim().into()
    }
}
