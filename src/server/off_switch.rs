//! The off switch: a ConfigMap whose existence takes every replica out of the agents' way.
//!
//! A replica that is switched off stays ready, so that an upgrade neither waits on it nor undoes the
//! switch. It fails the relays' checks, sends its connections away, passes enrolled pods' new ones on to an
//! apiserver, and forwards what else arrives.

use std::{future::pending, time::Duration};

use http::{Method, StatusCode};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use crate::{tls::relay_link::HEARTBEAT_INTERVAL, upstream::OwnClient};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// For this long after the switch, a relay that has yet to hear of it may bring new connections.
const TIME_TO_REACH_RELAYS: Duration = HEARTBEAT_INTERVAL;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    Unread,
    On,
    Off { since: Instant },
}

pub struct OffSwitch {
    /// The ConfigMap's namespace and name. Without one, the replica is always on.
    config_map: Option<(String, String)>,
    position: watch::Sender<Position>,
}

impl OffSwitch {
    pub fn new(config_map: Option<(String, String)>) -> Self {
        let position = if config_map.is_some() { Position::Unread } else { Position::On };
        Self { config_map, position: watch::Sender::new(position) }
    }

    pub fn is_unread(&self) -> bool {
        *self.position.borrow() == Position::Unread
    }

    pub fn is_on(&self) -> bool {
        *self.position.borrow() == Position::On
    }

    pub fn is_off(&self) -> bool {
        matches!(*self.position.borrow(), Position::Off { .. })
    }

    /// Done when the switch is turned off under a connection that was opened at this time.
    ///
    /// A caller that connects well after the switch has nowhere else to go, so it may stay.
    pub(super) async fn until_turned_off(&self, opened: Instant) {
        let applies = |position: &Position| match position {
            Position::Off { since } => opened < *since + TIME_TO_REACH_RELAYS,
            Position::On | Position::Unread => false,
        };
        let _ = self.position.subscribe().wait_for(applies).await;
    }

    pub(super) async fn until_on(&self) {
        let _ = self.position.subscribe().wait_for(|position| *position == Position::On).await;
    }

    /// Reads the switch again and again, for ever.
    pub async fn follow(&self, own: &OwnClient) {
        let Some((namespace, name)) = &self.config_map else { return pending().await };
        let path = format!("/api/v1/namespaces/{namespace}/configmaps/{name}");
        let mut was_readable = true;
        loop {
            match self.read(own, &path).await {
                Ok(()) if was_readable => {}
                Ok(()) => {
                    info!("the off switch can be read again");
                    was_readable = true;
                }
                Err(problem) if was_readable => {
                    warn!(
                        ?problem,
                        "cannot read the off switch, the ConfigMap {namespace}/{name}, so this replica {}",
                        self.describe()
                    );
                    was_readable = false;
                }
                Err(_) => {}
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn read(&self, own: &OwnClient, path: &str) -> Result<(), String> {
        let answer = own.ask(Method::GET, path, None).await.map_err(|error| error.to_string())?;
        match answer.status {
            StatusCode::OK => self.turn_off(),
            StatusCode::NOT_FOUND => self.turn_on(),
            // Waiting would not bring the missing right, and would keep this replica unready.
            StatusCode::FORBIDDEN if self.is_unread() => {
                self.turn_on();
                warn!("this replica may not `get` the off switch, so it counts as on");
                return Err(answer.describe());
            }
            _ => return Err(answer.describe()),
        }
        Ok(())
    }

    fn turn_off(&self) {
        if !self.is_off() {
            warn!("switched off; sending agents away");
            self.position.send_replace(Position::Off { since: Instant::now() });
        }
    }

    fn turn_on(&self) {
        if self.is_off() {
            info!("switched on");
        }
        // Every connection waits on this channel, so an unchanged position must not wake them.
        if !self.is_on() {
            self.position.send_replace(Position::On);
        }
    }

    fn describe(&self) -> &'static str {
        match *self.position.borrow() {
            Position::Unread => "is not ready yet",
            Position::On => "stays on",
            Position::Off { .. } => "stays off",
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::testing::{Asked, Cluster, Fault, seconds, until};

    #[tokio::test(start_paused = true)]
    async fn only_an_answer_moves_the_switch() {
        let cluster = Cluster::with_apiservers(1);
        let apiserver = &cluster.apiservers[0];
        let answer_with = |status| apiserver.fail(Asked::Discovery, Fault::Status(status));
        answer_with(500);
        let parts = cluster.proxy("--off-switch a/b").await.app.parts;
        let switch = &parts.off_switch;
        sleep(seconds(30)).await;
        assert!(!switch.is_on());
        assert_eq!(parts.unreadiness(), Some("reading the off switch"));

        let opened_before = Instant::now();
        answer_with(200);
        assert!(until("it is off", || switch.is_off()).await <= POLL_INTERVAL + seconds(1));
        assert_eq!(parts.unreadiness(), None);

        apiserver.kill();
        sleep(seconds(30)).await;
        assert!(switch.is_off());
        assert!(switch.until_turned_off(opened_before).now_or_never().is_some());
        assert!(switch.until_turned_off(Instant::now()).now_or_never().is_none());

        apiserver.start();
        answer_with(404);
        until("it is on", || switch.is_on()).await;
    }
}
