//! When connections end: of old age, on losing every apiserver, at the off switch, and at shutdown.

use std::{sync::Arc, time::Duration};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{Connections, OffSwitch};
use crate::{
    limit::UpstreamLimiter,
    upstream::{Endpoints, Health},
};

/// The pace of a drain, if the timeout allows it: 50 agents a second move to other replicas.
const DRAIN_TIME_PER_CONNECTION: Duration = Duration::from_millis(20);

/// Agents leave a replica that is cut off or switched off within this time. Those who come back do
/// not spin.
const LEAVING_SPREAD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LifecycleState {
    Serving,
    /// No apiserver has been reachable for `--max-staleness`.
    CutOff,
    /// Each connection ends at a random moment within this time.
    Draining(Duration),
}

pub struct Lifecycle {
    state: watch::Sender<LifecycleState>,
    max_connection_age: Duration,
    off_switch: Arc<OffSwitch>,
}

impl Lifecycle {
    pub fn new(max_connection_age: Duration, off_switch: Arc<OffSwitch>) -> Self {
        Self { state: watch::Sender::new(LifecycleState::Serving), max_connection_age, off_switch }
    }

    pub fn state(&self) -> LifecycleState {
        *self.state.borrow()
    }

    /// Done when a connection that starts now should be sent GOAWAY.
    pub(super) async fn until_due_to_close(&self) {
        let told_to_leave = async {
            let mut lifecycle = self.state.subscribe();
            loop {
                let leaving = lifecycle.wait_for(|state| *state != LifecycleState::Serving);
                let spread = match leaving.await.map(|state| *state) {
                    Ok(LifecycleState::Draining(spread)) => spread,
                    _ => LEAVING_SPREAD,
                };
                if timeout(spread.mul_f64(fastrand::f64()), lifecycle.changed()).await.is_err() {
                    return;
                }
            }
        };
        let opened = Instant::now();
        let switched_off = async {
            self.off_switch.until_turned_off(opened).await;
            sleep(LEAVING_SPREAD.mul_f64(fastrand::f64())).await;
        };
        // Behind a TCP balancer, only reconnecting evens out replicas.
        let age = match self.max_connection_age {
            Duration::ZERO => Duration::MAX,
            age => age.mul_f64(1.0 - fastrand::f64() / 4.0),
        };
        tokio::select! {
            () = told_to_leave => {}
            () = switched_off => {}
            () = sleep(age) => {}
        }
    }

    /// Follows upstream's availability, for ever.
    pub async fn follow_outages(
        &self,
        endpoints: &Endpoints,
        limiter: &UpstreamLimiter,
        max_staleness: Duration,
    ) {
        let change = |from, to| {
            self.state.send_if_modified(|state| {
                let applies = *state == from;
                if applies {
                    *state = to;
                }
                applies
            })
        };
        loop {
            endpoints.until(Health::Down).await;
            if timeout(max_staleness, endpoints.until(Health::Up)).await.is_err() {
                warn!("cut off from every apiserver; sending agents away");
                change(LifecycleState::Serving, LifecycleState::CutOff);
                endpoints.until(Health::Up).await;
                change(LifecycleState::CutOff, LifecycleState::Serving);
            }
            limiter.note_recovery();
        }
    }

    /// Ends every connection, a few at a time. The listener must be closed already.
    pub async fn drain(&self, connections: &Connections, limit: Duration) {
        let open = connections.open();
        // The rest of the time is for the last watches to end.
        let spread = (DRAIN_TIME_PER_CONNECTION * open as u32).min(limit * 3 / 4);
        info!(connections = open, over = ?spread, "draining");
        self.state.send_replace(LifecycleState::Draining(spread));
        tokio::select! {
            () = connections.until_all_closed() => {}
            () = sleep(limit) => warn!(connections = connections.open(), "the drain timed out"),
        }
    }
}

/// SIGTERM and SIGINT.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn listen() -> std::io::Result<Self> {
        let terminate = signal(SignalKind::terminate())?;
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self { terminate, interrupt })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
