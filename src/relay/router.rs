//! Where this node's connections go.
//!
//! Each node ranks the replicas in an order of its own, and uses the first that passes its check.
//! So a node's reviews, limits and own writes meet on one replica, and losing a replica moves only
//! its own nodes. The check is made from here, because a firewall may block only this node.
//!
//! | What happens | New connections | Open ones |
//! |---|---|---|
//! | The replica ends the check, as when it drains | go to the next | are left to the replica to end |
//! | A connection to it fails, and so does a second try | go to the next | stay |
//! | The replica falls silent | go to the next | are cut at once |
//! | A replica of higher rank is back | go to that one | leave within the return time |
//! | No replica passes its check | go to an apiserver | |
//! | No apiserver can be reached either | go to any replica that accepts them | |

use std::{
    collections::BTreeSet,
    future::pending,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use futures_util::{StreamExt, stream::FuturesOrdered};
use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{
    complaints::Complaints,
    fallback::Fallback,
    metrics::{PeerKind, RelayMetrics},
    peers::{Destination, Peers, Secured, jittered, race, within},
    route::NodeRoute,
};
use crate::{
    retry::Backoff,
    tls::relay_link::{CHECK_PROTOCOL, HEARTBEAT_INTERVAL},
    upstream::directory::Replica,
};

/// The pause between looks for a better replica doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LAST_PAUSE: Duration = Duration::from_secs(16);

/// The pause between an agent's rounds of attempts doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_millis(700);

/// A choice is not made again sooner than this, so that no peer can make us spin.
const MIN_CHOICE_TIME: Duration = Duration::from_millis(500);

/// If a connection fails this often on replicas that pass their checks, it alone goes to an apiserver.
const TRIES_ON_REPLICAS: usize = 2;

/// After a fallback, agents' connections have this long to show that it works before we try it ourselves.
const TIME_FOR_AGENTS: Duration = Duration::from_secs(5);

pub struct NodeRouter {
    node_name: String,
    peers: watch::Receiver<Arc<Peers>>,
    pub fallback: Fallback,
    /// `None` until the first is made.
    choice: watch::Sender<Option<RouteChoice>>,
    /// The replicas to which an agent's connection has failed.
    suspects: Mutex<BTreeSet<Replica>>,
    has_met_a_replica: AtomicBool,
    metrics: RelayMetrics,
    complaints: Complaints,
}

#[derive(Clone)]
struct RouteChoice {
    route: Arc<NodeRoute>,
    /// Once this is cancelled, new connections wait for the next choice. That spares the apiservers a herd.
    trust: CancellationToken,
}

/// A replica that is ready, and the connection on which it goes on saying so.
struct Checked {
    replica: Replica,
    check: Secured,
}

/// Where one connection has gone. It must be kept for as long as that connection lasts.
pub struct Passage {
    pub route: Arc<NodeRoute>,
    pub leads_to: PeerKind,
}

impl NodeRouter {
    pub fn new(
        node_name: String,
        peers: watch::Receiver<Arc<Peers>>,
        metrics: RelayMetrics,
    ) -> Self {
        Self {
            node_name,
            fallback: Fallback::new(peers.clone(), metrics.clone()),
            peers,
            choice: watch::Sender::new(None),
            suspects: Mutex::default(),
            has_met_a_replica: AtomicBool::new(false),
            metrics,
            complaints: Complaints::default(),
        }
    }

    /// The one that was chosen last, if any was.
    pub fn replica(&self) -> Option<Replica> {
        self.choice.borrow().as_ref()?.route.replica.clone()
    }

    /// Whether any peer has completed a handshake. A replica that fails its check counts, since it is
    /// the last resort.
    pub fn has_reached_anything(&self) -> bool {
        self.has_met_a_replica.load(Relaxed) || self.fallback.has_ever_worked()
    }

    /// Agents are enrolled only beside a ready relay, so one that has never fallen back is not ready.
    pub fn unreadiness(&self) -> Option<&'static str> {
        if !self.fallback.has_ever_worked() {
            return Some("it has never reached an apiserver");
        }
        if self.replica().is_none() && !self.fallback.works() {
            return Some("it reaches no replica and no apiserver");
        }
        None
    }

    /// It goes on trying, because an agent takes a connection that closes at once as a reason to list again.
    pub async fn connect(&self, protocols: &[Vec<u8>]) -> (Secured, Passage) {
        let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
        loop {
            let mut route_around = NodeRoute::detour();
            for _ in 0..TRIES_ON_REPLICAS {
                let choice = self.trusted_choice().await;
                let Some(replica) = &choice.route.replica else {
                    route_around = choice.route;
                    break;
                };
                if let Some(secured) = self.connect_to_chosen(&choice, replica, protocols).await {
                    return (secured, Passage { route: choice.route, leads_to: PeerKind::Replica });
                }
            }
            if let Some((secured, leads_to)) = self.connect_to_anything(protocols).await {
                return (secured, Passage { route: route_around, leads_to });
            }
            backoff.pause().await;
        }
    }

    /// Done when a connection would now find a better way than the one that it took.
    pub async fn until_bettered(&self, passage: &Passage) {
        let is_last_resort =
            passage.route.replica.is_none() && passage.leads_to == PeerKind::Replica;
        tokio::select! {
            () = passage.route.was_bettered.cancelled() => {}
            () = self.fallback.until_it_works(), if is_last_resort => {}
        }
    }

    /// Keeps a route chosen and the fallback tried, for ever.
    pub async fn run(&self) {
        tokio::join!(self.keep_choosing(), self.fallback.run());
    }

    async fn trusted_choice(&self) -> RouteChoice {
        let mut choices = self.choice.subscribe();
        loop {
            let choice = choices.borrow_and_update().clone();
            if let Some(choice) = choice.filter(|choice| !choice.trust.is_cancelled()) {
                return choice;
            }
            drop(choices.changed().await);
        }
    }

    /// A failure makes the router choose again.
    async fn connect_to_chosen(
        &self,
        choice: &RouteChoice,
        replica: &Replica,
        protocols: &[Vec<u8>],
    ) -> Option<Secured> {
        let peers = self.peers.borrow().clone();
        let to = Destination::of_replica(replica);
        let connecting = peers.connect(&to, protocols);
        let error = match choice.route.fell_silent.run_until_cancelled(connecting).await? {
            Ok(secured) => return Some(secured),
            Err(error) => error,
        };
        if self.complaints.is_due(replica.address) {
            warn!(replica = replica.name, %error, "a connection to the replica failed; choosing again");
        }
        self.metrics.note_failure(PeerKind::Replica);
        self.suspects.lock().insert(replica.clone());
        choice.trust.cancel();
        None
    }

    async fn connect_to_anything(&self, protocols: &[Vec<u8>]) -> Option<(Secured, PeerKind)> {
        // Waiting for each apiserver to fail once more could use up the agent's patience.
        let is_known_to_fail = self.fallback.failure().is_some();
        if is_known_to_fail && let Some(secured) = self.connect_to_any_replica(protocols).await {
            return Some((secured, PeerKind::Replica));
        }
        let secured = self.fallback.connect(protocols).await?;
        Some((secured, PeerKind::Apiserver))
    }

    /// A replica that is switched off, or still warming, forwards what it gets.
    async fn connect_to_any_replica(&self, protocols: &[Vec<u8>]) -> Option<Secured> {
        let peers = self.peers.borrow().clone();
        let replicas = ranked(&self.node_name, &peers.replicas);
        let destinations = Vec::from_iter(replicas.into_iter().map(Destination::of_replica));
        let attempts = Vec::from_iter(destinations.iter().map(|to| peers.connect(to, protocols)));
        let secured = race(attempts).await.ok()?;
        if self.complaints.is_due("last resort") {
            warn!("no apiserver can be reached; using a replica that fails its check");
        }
        Some(secured)
    }

    async fn keep_choosing(&self) {
        let mut best = self.best_above(None).await;
        loop {
            let chosen = Instant::now();
            let RouteChoice { route, trust } = self.choose(best);
            best = tokio::select! {
                better = self.until_better(&route) => {
                    route.was_bettered.cancel();
                    Some(better)
                }
                () = trust.cancelled() => None,
                () = self.have_fallback_tried(), if route.replica.is_none() => None,
            };
            if best.is_none() {
                sleep_until(chosen + MIN_CHOICE_TIME).await;
                best = self.best_above(None).await;
            }
        }
    }

    fn choose(&self, best: Option<Checked>) -> RouteChoice {
        let replica = best.as_ref().map(|best| best.replica.clone());
        let last = self.choice.borrow().as_ref().map(|choice| choice.route.clone());
        let route = match last {
            Some(last) if last.replica == replica && !last.fell_silent.is_cancelled() => last,
            _ => self.new_route(replica),
        };
        let trust = CancellationToken::new();
        if let Some(best) = best {
            route.follow(best.check, trust.clone());
        }
        let choice = RouteChoice { route, trust };
        self.choice.send_replace(Some(choice.clone()));
        choice
    }

    fn new_route(&self, replica: Option<Replica>) -> Arc<NodeRoute> {
        match &replica {
            Some(Replica { name, address }) => info!(replica = name, %address, "using a replica"),
            None => warn!("no replica is ready; using the apiservers"),
        }
        self.metrics.fallback.set(replica.is_none().into());
        NodeRoute::new(replica)
    }

    /// Readiness now rests on the fallback alone, whose last trial may be minutes old. It never ends.
    async fn have_fallback_tried(&self) {
        sleep(jittered(TIME_FOR_AGENTS)).await;
        self.fallback.ask_for_trial();
        pending().await
    }

    async fn until_better(&self, route: &NodeRoute) -> Checked {
        let mut peers = self.peers.clone();
        peers.mark_unchanged();
        let mut backoff = Backoff::new(FIRST_PAUSE, LAST_PAUSE);
        loop {
            tokio::select! {
                () = backoff.pause() => {}
                Ok(()) = peers.changed() => backoff.reset(),
            }
            if let Some(better) = self.best_above(route.replica.as_ref()).await {
                return better;
            }
        }
    }

    /// Checks together all that rank above `current`, so that the silent ones cost one timeout.
    async fn best_above(&self, current: Option<&Replica>) -> Option<Checked> {
        let peers = self.peers.borrow().clone();
        self.suspects.lock().retain(|suspect| peers.replicas.contains(suspect));
        let mut checks = FuturesOrdered::new();
        for replica in ranked(&self.node_name, &peers.replicas) {
            if Some(replica) == current {
                break;
            }
            checks.push_back(self.check(&peers, replica));
        }
        loop {
            if let Some(checked) = checks.next().await? {
                return Some(checked);
            }
        }
    }

    async fn check(&self, peers: &Peers, replica: &Replica) -> Option<Checked> {
        let error = match self.open_check(peers, replica).await {
            Ok(check) => return Some(Checked { replica: replica.clone(), check }),
            Err(error) => error,
        };
        // This is how rustls reports a certificate that it does not trust.
        if error.kind() == io::ErrorKind::InvalidData && self.complaints.is_due(&replica.name) {
            warn!(replica = replica.name, %error, "refusing a replica");
        } else {
            debug!(replica = replica.name, %error, "a replica is not ready");
        }
        self.metrics.note_failure(PeerKind::Replica);
        None
    }

    async fn open_check(&self, peers: &Peers, replica: &Replica) -> io::Result<Secured> {
        let to = Destination::of_replica(replica);
        // A full replica passes its checks, so a suspect must also accept an ordinary connection.
        let is_suspect = self.suspects.lock().contains(replica);
        if is_suspect {
            peers.connect(&to, &[]).await?;
            self.suspects.lock().remove(replica);
        }
        let mut check = peers.connect(&to, &[CHECK_PROTOCOL.into()]).await?;
        self.has_met_a_replica.store(true, Relaxed);
        within(HEARTBEAT_INTERVAL, "the first heartbeat", check.io.read_u8()).await?;
        Ok(check)
    }
}

/// Rendezvous hashing.
pub fn ranked<'a>(node_name: &str, replicas: &'a [Replica]) -> Vec<&'a Replica> {
    let mut ranked = Vec::from_iter(replicas);
    ranked.sort_by_cached_key(|replica| {
        digest(&SHA256, format!("{node_name}/{}", replica.name).as_bytes()).as_ref().to_vec()
    });
    ranked
}
