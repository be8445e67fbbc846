//! When connections end: of old age, on losing every apiserver, and at shutdown.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Server;
use crate::upstream::Health;

/// The pace of a drain, if the timeout allows it: 50 agents a second move to other replicas.
const DRAIN_TIME_PER_CONNECTION: Duration = Duration::from_millis(20);

/// Agents leave a replica that is cut off within this time. Those who come back do not spin.
const CUT_OFF_SPREAD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    Serving,
    /// No apiserver has been reachable for `--max-staleness`.
    CutOff,
    /// Each connection ends at a random moment within this time.
    Draining(Duration),
}

impl Server {
    /// Done when a connection that starts now should be asked to leave.
    pub(super) async fn retirement(&self) {
        let told_to_leave = async {
            let mut lifecycle = self.lifecycle.subscribe();
            loop {
                let spread = match lifecycle
                    .wait_for(|state| *state != Lifecycle::Serving)
                    .await
                    .map(|state| *state)
                {
                    Ok(Lifecycle::Draining(spread)) => spread,
                    _ => CUT_OFF_SPREAD,
                };
                if timeout(spread.mul_f64(fastrand::f64()), lifecycle.changed()).await.is_err() {
                    return;
                }
            }
        };
        // Behind a TCP balancer, only reconnecting evens out replicas.
        let age = match self.settings.max_connection_age {
            Duration::ZERO => Duration::MAX,
            age => age.mul_f64(1.0 - fastrand::f64() / 4.0),
        };
        drop(timeout(age, told_to_leave).await);
    }

    /// Follows upstream's availability, for ever.
    pub async fn follow_outages(&self) {
        let change = |from, to| {
            self.lifecycle
                .send_if_modified(|state| *state == from && std::mem::replace(state, to) == from)
        };
        loop {
            self.upstream.until(Health::Down).await;
            if timeout(self.settings.max_staleness, self.upstream.until(Health::Up)).await.is_err()
            {
                warn!("cut off from every apiserver; sending agents away");
                change(Lifecycle::Serving, Lifecycle::CutOff);
                self.upstream.until(Health::Up).await;
                change(Lifecycle::CutOff, Lifecycle::Serving);
            }
            self.gate.note_recovery();
        }
    }

    /// Ends every connection, a few at a time. The listener must be closed already.
    pub async fn drain(&self) {
        let (limit, connections) = (self.settings.drain_timeout, self.connections.open());
        // The rest of the time is for the last watches to wind up.
        let spread = (DRAIN_TIME_PER_CONNECTION * connections as u32).min(limit * 3 / 4);
        info!(connections, over = ?spread, "draining");
        self.lifecycle.send_replace(Lifecycle::Draining(spread));
        self.tasks.close();
        tokio::select! {
            () = self.tasks.wait() => {}
            () = sleep(limit) => warn!(connections = self.connections.open(), "the drain timed out"),
        }
    }
}
