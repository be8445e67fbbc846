//! `enroll`'s one port: the webhook, health, metrics, and findings for `doctor`.

use std::{io, sync::Arc, time::SystemTime};

use anyhow::Result;
use arc_swap::ArcSwapOption;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::{net::TcpListener, sync::Mutex};
use tokio_rustls::TlsAcceptor;

use super::{
    Installation,
    certificates::{Stored, issue, proof_of_key},
    fleet::WatchedFleet,
    health::EnrollHealth,
    pod_ports::PodPorts,
    survey,
    webhook::Webhook,
};
use crate::{
    http::{
        Body,
        simple::{self, TEXT, metrics_page, respond},
    },
    tls::{
        pki::{LIFETIME, RENEW_BEFORE},
        plain_server,
    },
};

/// Besides its Service's name, `enroll`'s certificate has this one, which `doctor` knows anywhere.
pub const ENROLL_NAME: &str = "enroll.kube-levee.invalid";

const JSON: &str = "application/json";

pub struct EnrollPort {
    installation: Installation,
    fleet: Arc<WatchedFleet>,
    health: Arc<EnrollHealth>,
    registry: Registry,
    webhook: Webhook,
    /// Its key is in no Secret. Each start makes a new one.
    certificate: ArcSwapOption<(Stored, TlsAcceptor)>,
    /// A survey asks every relay, so they take turns.
    surveys: Mutex<()>,
}

impl EnrollPort {
    pub fn new(
        installation: Installation,
        fleet: Arc<WatchedFleet>,
        health: Arc<EnrollHealth>,
        registry: Registry,
    ) -> Arc<Self> {
        Arc::new(Self {
            webhook: Webhook::new(installation.clone(), fleet.clone(), health.clone()),
            installation,
            fleet,
            health,
            registry,
            certificate: ArcSwapOption::empty(),
            surveys: Mutex::default(),
        })
    }

    /// Serves with a certificate from `authority`, which the apiserver must trust already. Until the
    /// first call every handshake fails, so being ready means being trusted.
    pub fn use_authority(&self, authority: &Stored) -> Result<()> {
        let is_good = |own: &Stored| {
            own.authority == authority.authority && own.lasts(RENEW_BEFORE, SystemTime::now())
        };
        if self.certificate.load().as_deref().is_some_and(|(own, _)| is_good(own)) {
            return Ok(());
        }
        let installation = &self.installation;
        let service = format!("{}.{}.svc", installation.named("enroll"), installation.namespace);
        let own = issue(authority, &[&service, ENROLL_NAME], LIFETIME)?;
        let acceptor = TlsAcceptor::from(Arc::new(plain_server(own.pair.parse()?)?));
        self.certificate.store(Some(Arc::new((own, acceptor))));
        Ok(())
    }

    /// It never ends.
    pub async fn serve(self: &Arc<Self>, listener: TcpListener) {
        let handshake = |tcp| {
            let certificate = self.certificate.load_full();
            async move {
                let (_, acceptor) = &*certificate.ok_or(io::ErrorKind::NotConnected)?;
                acceptor.accept(tcp).await
            }
        };
        let port = self.clone();
        simple::serve(listener, handshake, move |request, _| port.clone().answer(request)).await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        match request.uri().path() {
            "/livez" => respond(StatusCode::OK, TEXT, "ok\n"),
            "/readyz" => match self.fleet.current() {
                Ok(_) => respond(StatusCode::OK, TEXT, "ok\n"),
                Err(why) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
            },
            "/metrics" => metrics_page(&self.registry),
            "/problems" => respond(StatusCode::OK, JSON, json!(self.health.problems()).to_string()),
            "/findings" if self.is_from_our_pod(&request) => self.findings().await,
            "/findings" => respond(StatusCode::FORBIDDEN, TEXT, "only for kube-levee's own pods\n"),
            _ => self.webhook.answer(Body::new(request.into_body())).await,
        }
    }

    fn is_from_our_pod(&self, request: &Request<Incoming>) -> bool {
        let Some(given) = request.headers().get(header::AUTHORIZATION) else { return false };
        let Some(certificates) = self.health.certificates.load_full() else { return false };
        [&certificates.relay, &certificates.replica].into_iter().any(|stored| {
            let expected = format!("Bearer {}", proof_of_key(&stored.pair.key));
            verify_slices_are_equal(given.as_bytes(), expected.as_bytes()).is_ok()
        })
    }

    async fn findings(&self) -> Response<Body> {
        let _turn = self.surveys.lock().await;
        match survey::examine(&self.installation, &PodPorts::Direct).await {
            Ok(findings) => respond(StatusCode::OK, JSON, json!(findings).to_string()),
            Err(error) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error:#}\n")),
        }
    }
}
