//! The admission webhook. It never refuses a pod: it changes it, or leaves it as it is.

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use arc_swap::ArcSwapOption;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{Instant, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::{
    Installation,
    api::text,
    certificates::{Stored, issue},
    decision::Skip,
    installation::ENROLLED,
};
use crate::{
    http::{
        Body,
        simple::{self, TEXT, respond},
    },
    tls::{
        pki::{LIFETIME, RENEW_BEFORE},
        plain_server,
    },
};

/// The chart gives the apiserver's call a little longer.
pub const MAX_DECISION_TIME: Duration = Duration::from_secs(4);

/// Anyone who reaches the port can ask, and each decision takes a few requests to the apiserver.
const MAX_DECISIONS: usize = 16;

/// An agent's pod is a tenth of this. One that is larger starts unchanged.
const MAX_REVIEW_BYTES: usize = 256 << 10;

pub struct Webhook {
    installation: Installation,
    /// Its key is in no Secret. Each start makes a new one.
    certificate: ArcSwapOption<(Stored, TlsAcceptor)>,
    decisions: Semaphore,
}

impl Webhook {
    pub fn new(installation: Installation) -> Self {
        Self {
            installation,
            certificate: ArcSwapOption::empty(),
            decisions: Semaphore::new(MAX_DECISIONS),
        }
    }

    /// Has the apiserver trust `authority`, and then serves with a certificate from it. Being ready
    /// therefore means being trusted.
    pub async fn use_authority(&self, authority: &Stored) -> Result<()> {
        let Installation { api, namespace, .. } = &self.installation;
        let name = self.installation.named("enroll");
        let path =
            format!("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{name}");
        let Some(old) = api.get(&path).await? else { return Ok(()) };
        let mut new = old.clone();
        for webhook in new["webhooks"].as_array_mut().into_iter().flatten() {
            webhook["clientConfig"]["caBundle"] =
                BASE64_STANDARD.encode(&authority.authority).into();
        }
        if new != old {
            api.send(Method::PUT, &path, Some(&new)).await?;
        }
        let is_good = |own: &Stored| {
            own.authority == authority.authority && own.lasts(RENEW_BEFORE, SystemTime::now())
        };
        if !self.certificate.load().as_deref().is_some_and(|(own, _)| is_good(own)) {
            let own = issue(authority, &format!("{name}.{namespace}.svc"), LIFETIME)?;
            let acceptor = Arc::new(plain_server(own.pair.parse()?)?).into();
            self.certificate.store(Some(Arc::new((own, acceptor))));
        }
        Ok(())
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let webhook = self.clone();
        let handshake = |tcp| {
            let certificate = self.certificate.load_full();
            async move { certificate.ok_or(io::ErrorKind::NotConnected)?.1.accept(tcp).await }
        };
        simple::serve(listener, handshake, move |request, _| webhook.clone().answer(request)).await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        if request.uri().path() == "/readyz" {
            return respond(StatusCode::OK, TEXT, "ok\n");
        }
        let body =
            Body::new(request.into_body()).read_to_end(MAX_REVIEW_BYTES).await.unwrap_or_default();
        // Before parsing, which takes many times the memory.
        let deadline = Instant::now() + MAX_DECISION_TIME;
        let Ok(_turn) = timeout_at(deadline, self.decisions.acquire()).await else {
            return respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, "too many reviews at once\n");
        };
        let review = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let Some(uid) = review["request"]["uid"].as_str() else {
            return respond(
                StatusCode::BAD_REQUEST,
                TEXT,
                "send an AdmissionReview of at most 256 KiB\n",
            );
        };
        let mut response = json!({ "uid": uid, "allowed": true });
        if let Some(patch) = self.patch_for(&review["request"], deadline).await {
            response["patchType"] = "JSONPatch".into();
            response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
        }
        let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response });
        respond(StatusCode::OK, "application/json", review.to_string())
    }

    async fn patch_for(&self, request: &Value, deadline: Instant) -> Option<Value> {
        let (object, namespace) = (&request["object"], text(&request["namespace"]));
        let add = |path: &str, value: Value| json!({ "op": "add", "path": path, "value": value });
        if request["kind"]["kind"] == "ConfigMap" {
            return Some(json!([add("/data", json!({ "reached": "true" }))]));
        }
        let pod = text(&object["metadata"]["generateName"]);
        match timeout_at(deadline, self.installation.enrolled_spec(namespace, object))
            .await
            .unwrap_or_else(|elapsed| Err(Skip::Failed(elapsed.into())))
        {
            Ok(spec) => {
                info!(namespace = ?namespace, pod = ?pod, "enrolled a pod");
                let mut labels =
                    object["metadata"]["labels"].as_object().cloned().unwrap_or_default();
                labels.insert(ENROLLED.into(), self.installation.name.clone().into());
                return Some(json!([add("/spec", spec), add("/metadata/labels", labels.into())]));
            }
            Err(Skip::Failed(error)) => {
                warn!(namespace = ?namespace, pod = ?pod, error = ?format!("{error:#}"), "left a pod as it is")
            }
            Err(why) => {
                info!(namespace = ?namespace, pod = ?pod, why = ?why.to_string(), "left a pod as it is")
            }
        }
        None
    }
}
