//! The credentials in use, and their replacement without a restart.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::StatusCode;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::{Credentials, credentials::CredentialSource};
use crate::{
    file_follower::{FileFollower, FileNews},
    retry::Backoff,
};

/// While the apiserver refuses our credentials, these are the pauses between readings of them.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_millis(1500);

pub struct CredentialStore {
    current: ArcSwap<Credentials>,
    refused: Notify,
}

impl CredentialStore {
    pub fn new(first: Credentials) -> Self {
        Self { current: ArcSwap::from_pointee(first), refused: Notify::new() }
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

    /// Looks at the credentials' files at each interval and after each 401, for ever.
    pub async fn follow(&self, source: CredentialSource, interval: Duration) {
        let follower = FileFollower::new(interval, move |files_read| {
            let credentials = Credentials::load(&source)?;
            *files_read = credentials.files_read.clone();
            Ok(credentials)
        });
        let mut follower = follower.starting_from(self.current().files_read.clone());
        let mut backoff = Backoff::new(FIRST_RETRY.min(interval), LAST_RETRY.min(interval));
        loop {
            let was_refused = follower.until_due(self.refused.notified()).await;
            // A plugin can give new credentials although no file has changed.
            if was_refused && self.current().has_plugin {
                follower.forget();
            }
            match follower.look().await {
                FileNews::Loaded(credentials) => {
                    info!("reloaded the upstream credentials");
                    self.current.store(Arc::new(credentials));
                }
                FileNews::Broken(problem) => {
                    warn!("keeping the old upstream credentials: {problem}")
                }
                FileNews::Nothing if was_refused => {
                    warn!("the apiserver answers 401 to our own credentials; renew them");
                }
                FileNews::Nothing => {}
            }
            if was_refused {
                backoff.pause().await;
            } else {
                backoff.reset();
            }
        }
    }
}
