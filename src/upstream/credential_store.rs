//! The credentials in use, and their replacement without a restart.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::StatusCode;
use tokio::{
    sync::Notify,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Credentials, credentials::Source};

/// While the apiserver refuses our credentials, they are read again at most this often.
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

pub struct CredentialStore {
    source: Source,
    current: ArcSwap<Credentials>,
    reload_interval: Duration,
    refused: Notify,
}

impl CredentialStore {
    pub fn new(source: Source, first: Credentials, reload_interval: Duration) -> Self {
        let current = ArcSwap::from_pointee(first);
        Self { source, current, reload_interval, refused: Notify::new() }
    }

    pub fn current(&self) -> Arc<Credentials> {
        self.current.load_full()
    }

    /// Takes the status of a request that carried our credentials. After a 401 they are read again
    /// at once, since they may have been replaced.
    pub fn note_status(&self, status: StatusCode) {
        if status == StatusCode::UNAUTHORIZED {
            self.refused.notify_one();
        }
    }

    /// Waits for the reload interval or a 401, then reloads the credentials if they have changed.
    pub async fn reload_when_due(&self) {
        let refused = timeout(self.reload_interval, self.refused.notified()).await.is_ok();
        let current = self.current();
        let source = self.source.clone();
        let reload = move || {
            let outdated = !current.files_read.is_current() || (refused && current.has_plugin);
            outdated.then(|| Credentials::load(&source))
        };
        match spawn_blocking(reload).await {
            Ok(Some(Ok(credentials))) => {
                info!("reloaded the upstream credentials");
                self.current.store(Arc::new(credentials));
            }
            Ok(Some(Err(error))) => warn!("keeping the old upstream credentials: {error:#}"),
            _ if refused => warn!("the apiserver answers 401 to our own credentials; renew them"),
            _ => {}
        }
        if refused {
            sleep(RELOAD_PAUSE.min(self.reload_interval)).await;
        }
    }
}
