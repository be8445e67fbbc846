//! The relay's health, status and metrics, for anyone who asks.

use std::sync::Arc;

use http::{Response, StatusCode};
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::{net::TcpListener, sync::watch};

use super::{metrics::RelayMetrics, mounts::OwnCertificate, router::NodeRouter};
use crate::http::{
    Body,
    simple::{TEXT, metrics_page, respond, serve_plain},
};

pub struct AdminPort {
    pub router: Arc<NodeRouter>,
    pub own: watch::Receiver<OwnCertificate>,
    pub metrics: RelayMetrics,
    pub registry: Registry,
}

impl AdminPort {
    pub async fn serve(self, listener: TcpListener) {
        let port = Arc::new(self);
        serve_plain(listener, move |request, _| {
            let port = port.clone();
            let path = request.uri().path().to_owned();
            async move { port.answer(&path).await }
        })
        .await;
    }

    async fn answer(&self, path: &str) -> Response<Body> {
        match path {
            "/livez" => respond(StatusCode::OK, TEXT, "ok\n"),
            "/readyz" => self.readiness(),
            "/status" => self.status().await,
            "/metrics" => self.metrics(),
            _ => respond(StatusCode::NOT_FOUND, TEXT, "not found\n"),
        }
    }

    fn readiness(&self) -> Response<Body> {
        let unreadiness = self.router.unreadiness().map(String::from);
        match self.certificate_problem().or(unreadiness) {
            None => respond(StatusCode::OK, TEXT, "ok\n"),
            Some(why) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
        }
    }

    async fn status(&self) -> Response<Body> {
        let problem = match self.certificate_problem() {
            Some(problem) => Some(problem),
            None => self.router.fallback.fresh_problem().await,
        };
        let status = json!({
            "replica": self.router.replica().map(|replica| replica.name),
            "canFallBack": problem.is_none(),
            "problem": problem,
        });
        respond(StatusCode::OK, "application/json", status.to_string())
    }

    fn metrics(&self) -> Response<Body> {
        let can_fall_back = self.router.fallback.works() && self.certificate_problem().is_none();
        self.metrics.can_fall_back.set(can_fall_back.into());
        metrics_page(&self.registry)
    }

    /// An agent that refuses the relay cannot fall back through it either.
    fn certificate_problem(&self) -> Option<String> {
        self.own.borrow().problem()
    }
}
