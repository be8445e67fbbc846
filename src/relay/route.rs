//! A way that connections take, and the news that ends it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{io::AsyncReadExt, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::peers::Secured;
use crate::{tls::relay_link::HEARTBEAT_INTERVAL, upstream::directory::Replica};

const MAX_SILENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

/// Each connection holds its route. So a replica's check is followed for as long as anything depends
/// on that replica, even when new connections go elsewhere.
#[derive(Default)]
pub struct NodeRoute {
    /// `None` leads to the apiservers.
    pub replica: Option<Replica>,
    pub fell_silent: CancellationToken,
    pub was_bettered: CancellationToken,
    follower: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl NodeRoute {
    pub fn new(replica: Option<Replica>) -> Arc<Self> {
        Arc::new(Self { replica, ..Self::default() })
    }

    /// To the apiservers, for one connection that should leave again soon.
    pub fn detour() -> Arc<Self> {
        let route = Self::new(None);
        route.was_bettered.cancel();
        route
    }

    /// Reads the heartbeats of this check, in place of any earlier one. When they end, so does `trust`.
    pub fn follow(&self, mut check: Secured, trust: CancellationToken) {
        let fell_silent = self.fell_silent.clone();
        let follower = tokio::spawn(async move {
            loop {
                match timeout(MAX_SILENCE, check.io.read_u8()).await {
                    Ok(Ok(_)) => {}
                    Ok(Err(_)) => break,
                    Err(_) => {
                        fell_silent.cancel();
                        break;
                    }
                }
            }
            trust.cancel();
        });
        *self.follower.lock() = Some(AbortOnDropHandle::new(follower));
    }
}
