//! Where this node's connections go.
//!
//! Each node ranks the replicas in an order of its own, and uses the first that passes its check.
//! So a node's reviews, limits and own writes meet on one replica, and losing a replica moves only
//! its own nodes. The check is made from here, because a firewall may block only this node.
//!
//! | What happens | New connections | Open ones |
//! |---|---|---|
//! | The replica ends the check, as when it drains | go to the next | are left to the replica to end |
//! | The replica falls silent | go to the next | are cut at once |
//! | A replica of higher rank is back | go to that one | leave within the return time |

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use futures_util::{StreamExt, stream::FuturesOrdered};
use tokio::{
    io::AsyncReadExt,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{
    metrics::{Metrics, Peer},
    peers::{Peers, Upstream},
};
use crate::{
    tls::relay_link::{CHECK_PROTOCOL, HEARTBEAT_INTERVAL},
    upstream::directory::Replica,
};

const MAX_SILENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

/// The pause between looks for a better replica doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LAST_PAUSE: Duration = Duration::from_secs(16);

#[derive(Default)]
pub struct Route {
    /// `None` leads to the apiservers.
    pub replica: Option<Replica>,
    pub fell_silent: CancellationToken,
    pub was_bettered: CancellationToken,
}

impl Route {
    /// To the apiservers, for one connection that should leave again soon.
    pub fn detour() -> Arc<Self> {
        let route = Self::default();
        route.was_bettered.cancel();
        Arc::new(route)
    }
}

pub struct Router {
    node_name: String,
    peers: watch::Receiver<Arc<Peers>>,
    metrics: Metrics,
    /// `None` while one is being chosen. Waiting for it spares the apiservers a herd.
    route: watch::Sender<Option<Arc<Route>>>,
    reaches_anything: AtomicBool,
}

/// A replica that is ready, and the connection on which it goes on saying so.
type Checked = (Replica, Upstream);

impl Router {
    pub fn new(node_name: String, peers: watch::Receiver<Arc<Peers>>, metrics: Metrics) -> Self {
        Self {
            node_name,
            peers,
            metrics,
            route: watch::Sender::new(None),
            reaches_anything: AtomicBool::new(false),
        }
    }

    pub async fn route(&self) -> Arc<Route> {
        let mut route = self.route.subscribe();
        let chosen = route.wait_for(Option::is_some).await;
        chosen.ok().and_then(|route| route.clone()).unwrap_or_default()
    }

    /// Whether the last attempt to reach a replica, or else an apiserver, worked.
    pub fn reaches_anything(&self) -> bool {
        self.reaches_anything.load(Relaxed)
    }

    pub async fn connect_to_any_apiserver(&self, protocols: &[Vec<u8>]) -> Option<Upstream> {
        let peers = self.peers.borrow().clone();
        let (mut targets, mut connected) = (peers.apiservers_to_try().into_iter(), None);
        while connected.is_none()
            && let Some(target) = targets.next()
        {
            let failed = |error: &_| {
                warn!(apiserver = %target, %error, "cannot connect");
                self.metrics.note_failure(Peer::Apiserver);
            };
            connected =
                peers.connect_to_apiserver(target, protocols).await.inspect_err(failed).ok();
        }
        self.reaches_anything.store(connected.is_some(), Relaxed);
        connected
    }

    /// Keeps a route chosen, for ever.
    pub async fn run(&self) {
        let (mut checked, mut last) = (self.best_above(None).await, None::<Arc<Route>>);
        loop {
            let (replica, check) = checked.unzip();
            let route = match last
                .filter(|last| last.replica == replica && !last.fell_silent.is_cancelled())
            {
                Some(same) => same,
                None => self.new_route(replica),
            };
            self.route.send_replace(Some(route.clone()));
            checked = tokio::select! {
                better = self.until_better(&route) => {
                    route.was_bettered.cancel();
                    Some(better)
                }
                () = follow(check, &route) => None,
            };
            if checked.is_none() {
                self.route.send_replace(None);
                checked = self.best_above(None).await;
            }
            last = Some(route);
        }
    }

    fn new_route(&self, replica: Option<Replica>) -> Arc<Route> {
        match &replica {
            Some(Replica { name, address }) => info!(replica = name, %address, "using a replica"),
            None => warn!("no replica is ready; using the apiservers"),
        }
        self.metrics.fallback.set(replica.is_none().into());
        Arc::new(Route { replica, ..Route::default() })
    }

    async fn until_better(&self, route: &Route) -> Checked {
        let (mut peers, mut pause) = (self.peers.clone(), FIRST_PAUSE);
        loop {
            if route.replica.is_none() && !self.reaches_anything() {
                self.connect_to_any_apiserver(&[]).await;
            }
            peers.mark_unchanged();
            pause = tokio::select! {
                () = sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)) => LAST_PAUSE.min(2 * pause),
                Ok(()) = peers.changed() => FIRST_PAUSE,
            };
            if let Some(better) = self.best_above(route.replica.as_ref()).await {
                return better;
            }
        }
    }

    /// Checks together all that rank above `current`, so that the silent ones cost one timeout.
    async fn best_above(&self, current: Option<&Replica>) -> Option<Checked> {
        let peers = self.peers.borrow().clone();
        let above = ranked(&self.node_name, &peers.replicas)
            .into_iter()
            .take_while(|replica| Some(*replica) != current);
        let mut checks =
            FuturesOrdered::from_iter(above.map(|replica| self.check(&peers, replica)));
        let best = loop {
            if let Some(checked) = checks.next().await? {
                break checked;
            }
        };
        self.reaches_anything.store(true, Relaxed);
        Some(best)
    }

    async fn check(&self, peers: &Peers, replica: &Replica) -> Option<Checked> {
        let check = async {
            let mut check = peers.connect_to_replica(replica, &[CHECK_PROTOCOL.into()]).await?;
            timeout(HEARTBEAT_INTERVAL, check.read_u8()).await?.map(|_| check)
        };
        let failed = |error: &std::io::Error| {
            match error.kind() {
                std::io::ErrorKind::InvalidData => {
                    warn!(replica = replica.name, %error, "refusing a replica")
                }
                _ => debug!(replica = replica.name, %error, "a replica is not ready"),
            }
            self.metrics.note_failure(Peer::Replica);
        };
        Some((replica.clone(), check.await.inspect_err(failed).ok()?))
    }
}

/// Done when a route's replica must be checked anew. The apiservers are the last resort, so never for them.
async fn follow(check: Option<Upstream>, route: &Route) {
    let Some(mut check) = check else { return std::future::pending().await };
    // So that a replica that ends every check at once cannot make us spin.
    sleep(Duration::from_millis(100)).await;
    loop {
        match timeout(MAX_SILENCE, check.read_u8()).await {
            Ok(Ok(_)) => {}
            Ok(Err(_)) => return,
            Err(_) => return route.fell_silent.cancel(),
        }
    }
}

/// Rendezvous hashing.
fn ranked<'a>(node_name: &str, replicas: &'a [Replica]) -> Vec<&'a Replica> {
    let mut ranked = Vec::from_iter(replicas);
    ranked.sort_by_cached_key(|replica| {
        digest(&SHA256, format!("{node_name}/{}", replica.name).as_bytes()).as_ref().to_vec()
    });
    ranked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_spread_evenly_and_only_those_of_a_lost_replica_move() {
        let replicas = ["a", "b", "c"]
            .map(|name| Replica { name: name.into(), address: ([192, 0, 2, 1], 7443).into() });
        let first =
            |node: usize, replicas| ranked(&format!("node-{node}"), replicas)[0].name.clone();
        let on_c = Vec::from_iter((0..3000).filter(|node| first(*node, &replicas) == "c"));
        let moved = Vec::from_iter(
            (0..3000).filter(|node| first(*node, &replicas) != first(*node, &replicas[..2])),
        );
        assert!((900..1100).contains(&on_c.len()) && moved == on_c);
    }
}
