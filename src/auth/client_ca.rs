//! The CA that signs client certificates: from a file, or as the apiserver publishes it.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use http::{Method, StatusCode};
use rustls::{
    RootCertStore,
    pki_types::CertificateDer,
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::AuthSettings;
use crate::{
    file_follower::{FileFollower, FileNews},
    limit::Shed,
    retry::Backoff,
    tls::{files, pki::not_after},
    upstream::{Asserter, FrontProxyHeaders, OwnClient},
};

const CONFIG_MAP: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

/// The pauses between reads of the ConfigMap while upstream gives no verdict.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_millis(700);

/// How long a certificate caller waits for the first read of the ConfigMap.
const MAX_WAIT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct ClientTrust {
    roots: Vec<CertificateDer<'static>>,
    pub verifier: Arc<dyn ClientCertVerifier>,
}

#[derive(Clone, Debug)]
enum ClientCaState {
    /// Upstream has not answered yet.
    Unknown,
    Missing,
    Known(Arc<ClientTrust>),
}

pub struct ClientCa {
    file: Option<PathBuf>,
    reload_interval: Duration,
    upstream: OwnClient,
    /// The same ConfigMap names the front-proxy headers, which this needs.
    asserter: Arc<Asserter>,
    has_read: AtomicBool,
    state: watch::Sender<ClientCaState>,
}

impl ClientCa {
    pub fn new(
        settings: &AuthSettings,
        upstream: OwnClient,
        asserter: Arc<Asserter>,
    ) -> Result<Self> {
        let client_ca = Self {
            file: settings.client_ca_file.clone(),
            reload_interval: settings.reload_interval,
            upstream,
            asserter,
            has_read: AtomicBool::new(false),
            state: watch::Sender::new(ClientCaState::Unknown),
        };
        if let Some(path) = &client_ca.file {
            client_ca.install(files::read_certificates(path).context("--client-ca-file")?);
            let usable = matches!(*client_ca.state.borrow(), ClientCaState::Known(_));
            anyhow::ensure!(
                usable,
                "--client-ca-file: every certificate in {} has expired; renew it",
                path.display()
            );
        }
        Ok(client_ca)
    }

    pub async fn trust(&self) -> Result<Option<Arc<ClientTrust>>, Shed> {
        if matches!(*self.state.borrow(), ClientCaState::Unknown)
            && !self.upstream.endpoints.is_down()
        {
            let mut state = self.state.subscribe();
            let is_known = |state: &ClientCaState| !matches!(state, ClientCaState::Unknown);
            let _ = timeout(MAX_WAIT, state.wait_for(is_known)).await;
        }
        match &*self.state.borrow() {
            ClientCaState::Known(trust) => Ok(Some(trust.clone())),
            ClientCaState::Missing => Ok(None),
            ClientCaState::Unknown => Err(Shed::Unreachable),
        }
    }

    /// It never ends.
    pub async fn follow(&self) {
        tokio::join!(self.follow_file(), self.follow_config_map());
    }

    async fn follow_file(&self) {
        let Some(path) = self.file.clone() else { return };
        let mut follower = FileFollower::new(self.reload_interval, move |files_read| {
            // Installing the roots again drops those that have expired meanwhile.
            files_read.add_the_time();
            files::read_certificates(&path)
        });
        loop {
            match follower.next_look().await {
                FileNews::Loaded(roots) => self.install(roots),
                FileNews::Broken(problem) => warn!("keeping the old client CA: {problem}"),
                FileNews::Nothing => {}
            }
        }
    }

    async fn follow_config_map(&self) {
        let interval = self.reload_interval;
        let mut backoff = Backoff::new(FIRST_RETRY.min(interval), LAST_RETRY.min(interval));
        loop {
            if self.read_config_map().await {
                backoff.reset();
                sleep(interval).await;
            } else {
                backoff.pause().await;
            }
        }
    }

    /// Returns whether upstream gave a verdict.
    async fn read_config_map(&self) -> bool {
        let Ok(answer) = self.upstream.ask(Method::GET, CONFIG_MAP, None).await else {
            return false;
        };
        let data = &answer.json()["data"];
        // A new cluster publishes the ConfigMap a moment after it is ready, so 404 is no verdict.
        if !matches!(answer.status, StatusCode::OK | StatusCode::FORBIDDEN) {
            return false;
        }
        // Losing the right to read it says nothing about the CA.
        if answer.status == StatusCode::FORBIDDEN && self.has_read.load(Relaxed) {
            warn!("keeping the old client CA: we may no longer read {CONFIG_MAP}");
            return true;
        }
        self.has_read.store(answer.status == StatusCode::OK, Relaxed);
        self.asserter.set_front_proxy_headers(front_proxy_headers(data).unwrap_or_default());
        if self.file.is_none() {
            let pem = data["client-ca-file"].as_str().unwrap_or_default();
            self.install(files::parse_certificates(pem).unwrap_or_default());
        }
        true
    }

    fn install(&self, mut roots: Vec<CertificateDer<'static>>) {
        // Go checks the validity of a root too, and rustls does not.
        roots.retain(|root| not_after(root).is_some_and(|end| end > SystemTime::now()));
        self.state.send_if_modified(|state| {
            match state {
                ClientCaState::Known(trust) if trust.roots == roots => return false,
                ClientCaState::Missing if roots.is_empty() => return false,
                _ => {}
            }
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let verifier =
                WebPkiClientVerifier::builder_with_provider(store.into(), files::provider())
                    .build();
            info!(certificates = roots.len(), "loaded the client CA");
            *state = verifier.map_or(ClientCaState::Missing, |verifier| {
                ClientCaState::Known(Arc::new(ClientTrust { roots, verifier }))
            });
            true
        });
    }
}

fn front_proxy_headers(data: &Value) -> Option<FrontProxyHeaders> {
    let names = |key: &str| {
        let list = data[format!("requestheader-{key}")].as_str()?;
        serde_json::from_str::<Vec<String>>(&list.to_lowercase()).ok()
    };
    Some(FrontProxyHeaders {
        user: names("username-headers")?,
        uid: names("uid-headers").unwrap_or_default(),
        group: names("group-headers").unwrap_or_default(),
        extra_prefix: names("extra-headers-prefix").unwrap_or_default(),
    })
}
