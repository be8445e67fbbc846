//! Choosing an apiserver for a connection.
//!
//! Each address of each name is a candidate of its own. They are taken in random order, and the first
//! whose `/readyz` does not fail is tried first. One that fails is only put last: a fault that all
//! share, such as a lost store for events, must not cut the node off.
//!
//! `/readyz` is asked only when a connection needs the answer and there is a choice, and one answer
//! serves all connections for a few seconds. So idle relays cost the apiservers nothing.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{Request, StatusCode, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::{
    complaints::Complaints,
    metrics::{PeerKind, RelayMetrics},
    peers::{Destination, HANDSHAKE_TIMEOUT, Peers, Secured, race, within},
};
use crate::{http::Body, upstream::Target};

const ANSWER_LIFETIME: Duration = Duration::from_secs(5);

/// The agent's own timeout is running, so a connection waits only this long for one apiserver's
/// `/readyz`, and only twice as long for all. It also waits only this long for a name that is known.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// An apiserver that has lost etcd takes two seconds to say so.
const READYZ_TIMEOUT: Duration = Duration::from_secs(5);

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// Its `/readyz` passes, or refuses to tell a caller without a credential.
    Usable,
    #[default]
    Unknown,
    Unready,
    Unreachable,
}

#[derive(Clone, Copy, Default)]
struct Record {
    standing: Standing,
    learnt: Option<Instant>,
    /// When the question that is still unanswered was put.
    asked: Option<Instant>,
}

pub struct Apiservers {
    records: watch::Sender<HashMap<Destination, Record>>,
    /// The last addresses of each name and port. They stand while DNS fails.
    resolved: Mutex<HashMap<(String, u16), Vec<SocketAddr>>>,
    metrics: RelayMetrics,
    complaints: Complaints,
}

impl Apiservers {
    pub fn new(metrics: RelayMetrics) -> Self {
        Self {
            records: watch::Sender::default(),
            resolved: Mutex::default(),
            metrics,
            complaints: Complaints::default(),
        }
    }

    /// A connection for an agent. A slow apiserver is waited for, since a second handshake would
    /// only add to an overload.
    pub async fn connect(
        self: &Arc<Self>,
        peers: &Arc<Peers>,
        protocols: &[Vec<u8>],
    ) -> Result<Secured, String> {
        let mut candidates = self.candidates(peers).await?;
        if candidates.len() > 1 {
            self.inquire_until_one_is_usable(peers, &candidates).await;
            candidates.sort_by_cached_key(|candidate| self.record(candidate).standing);
        }
        let mut problems = Vec::new();
        for candidate in &candidates {
            match self.dial(peers, candidate, protocols).await {
                Ok(secured) => return Ok(secured),
                Err(problem) => problems.push(problem),
            }
        }
        Err(problems.join("; "))
    }

    /// Completes a handshake with any of them, and sends nothing.
    pub async fn greet_any(&self, peers: &Peers) -> Result<(), String> {
        let candidates = self.candidates(peers).await?;
        let attempts = Vec::from_iter(candidates.iter().map(|to| self.dial(peers, to, &[])));
        race(attempts).await.map(drop).map_err(|problems| problems.join("; "))
    }

    /// At least one. They are in random order, with those that have left their Service last.
    async fn candidates(&self, peers: &Peers) -> Result<Vec<Destination>, String> {
        let lookups = Vec::from_iter(peers.apiservers.iter().map(|each| self.resolve(peers, each)));
        let mut candidates = Vec::new();
        let mut problem = String::from("no apiserver is published");
        for found in join_all(lookups).await {
            match found {
                Ok(found) => candidates.extend(found),
                Err(why) => problem = why,
            }
        }
        if candidates.is_empty() {
            return Err(problem);
        }
        self.records.send_modify(|records| records.retain(|known, _| candidates.contains(known)));
        fastrand::shuffle(&mut candidates);
        candidates.sort_by_key(|candidate| peers.departed.contains(&candidate.address));
        Ok(candidates)
    }

    async fn resolve(&self, peers: &Peers, target: &Target) -> Result<Vec<Destination>, String> {
        let (host, port) = target.host_and_port();
        let at = |address| Destination { kind: PeerKind::Apiserver, name: host.into(), address };
        if let Some(address) = target.address {
            return Ok(vec![at(address)]);
        }
        let key = (host.to_owned(), port);
        let known = self.resolved.lock().get(&key).cloned();
        let patience = if known.is_some() { BRIEF_WAIT } else { HANDSHAKE_TIMEOUT };
        let addresses = match within(patience, "the lookup", peers.dialer.resolve(host, port)).await
        {
            Ok(addresses) => {
                self.resolved.lock().insert(key, addresses.clone());
                addresses
            }
            Err(error) => {
                if self.complaints.is_due(host) {
                    warn!(apiserver = host, %error, "cannot resolve");
                }
                known.ok_or_else(|| format!("{host}: {error}"))?
            }
        };
        Ok(addresses.into_iter().map(at).collect())
    }

    async fn inquire_until_one_is_usable(
        self: &Arc<Self>,
        peers: &Arc<Peers>,
        candidates: &[Destination],
    ) {
        let deadline = Instant::now() + 2 * BRIEF_WAIT;
        let mut records = self.records.subscribe();
        for candidate in candidates {
            if let Some(asked) = self.inquire(peers, candidate) {
                let answered = records.wait_for(|records| {
                    records.get(candidate).is_none_or(|record| record.asked.is_none())
                });
                drop(timeout_at(deadline.min(asked + BRIEF_WAIT), answered).await);
            }
            if self.record(candidate).standing == Standing::Usable {
                return;
            }
        }
    }

    /// Asks for `/readyz`, unless the answer is known or on its way. While it is on its way, this
    /// returns when it was asked for.
    fn inquire(self: &Arc<Self>, peers: &Arc<Peers>, to: &Destination) -> Option<Instant> {
        let record = self.record(to);
        let is_fresh = record.learnt.is_some_and(|at| at.elapsed() < ANSWER_LIFETIME);
        if is_fresh || record.asked.is_some() {
            return record.asked;
        }
        let asked = Some(Instant::now());
        // A good answer lapses, and a bad one stands until it is replaced.
        let standing = record.standing.max(Standing::Unknown);
        self.store(to, Record { standing, learnt: None, asked });

        // In a task of its own, so that an answer that is late for this connection serves the next.
        let apiservers = self.clone();
        let peers = peers.clone();
        let to = to.clone();
        tokio::spawn(async move {
            let standing = apiservers.find_standing(&peers, &to).await;
            apiservers.note(&to, standing);
        });
        asked
    }

    async fn find_standing(&self, peers: &Peers, to: &Destination) -> Standing {
        let Ok(secured) = self.dial(peers, to, &[b"http/1.1".into()]).await else {
            return Standing::Unreachable;
        };
        let problem = match within(READYZ_TIMEOUT, "the request", ask_readyz(secured, to)).await {
            Ok(status) if !status.is_server_error() => return Standing::Usable,
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        if self.complaints.is_due(format!("{}/readyz", to.address)) {
            warn!(apiserver = %to.address, problem, "avoiding an apiserver whose /readyz fails");
        }
        Standing::Unready
    }

    async fn dial(
        &self,
        peers: &Peers,
        to: &Destination,
        protocols: &[Vec<u8>],
    ) -> Result<Secured, String> {
        peers.connect(to, protocols).await.map_err(|error| {
            if self.complaints.is_due(to.address) {
                warn!(apiserver = %to.address, name = to.name, %error, "cannot connect");
            }
            self.metrics.note_failure(PeerKind::Apiserver);
            self.note(to, Standing::Unreachable);
            format!("{}: {error}", to.address)
        })
    }

    fn record(&self, of: &Destination) -> Record {
        self.records.borrow().get(of).copied().unwrap_or_default()
    }

    fn note(&self, of: &Destination, standing: Standing) {
        self.store(of, Record { standing, learnt: Some(Instant::now()), asked: None });
    }

    fn store(&self, of: &Destination, record: Record) {
        self.records.send_modify(|records| {
            records.insert(of.clone(), record);
        });
    }
}

async fn ask_readyz(secured: Secured, to: &Destination) -> io::Result<StatusCode> {
    let handshake = http1::handshake(TokioIo::new(secured.io));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::get("/readyz")
        .header(header::HOST, to.address.to_string())
        .header(header::USER_AGENT, "kube-levee-relay")
        .body(Body::empty())
        .map_err(io::Error::other)?;
    let response = sender.send_request(request).await.map_err(io::Error::other)?;
    Ok(response.status())
}
