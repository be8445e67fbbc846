//! Scripted replicas and apiservers, and a router in front of them.

use std::{collections::HashMap, future::pending, io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, empty},
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    relay::{
        metrics::RelayMetrics,
        peers::{Destination, Dialer, HANDSHAKE_TIMEOUT, Peers, Secured},
        router::{NodeRouter, Passage, ranked},
    },
    testing::seconds,
    tls::relay_link::{CHECK_PROTOCOL, HEARTBEAT_INTERVAL},
    upstream::{Io, Target, directory::Replica},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Conduct {
    #[default]
    Works,
    Refuses,
    /// Open connections go on, as behind a stateful firewall.
    DropsNewConnections,
    DropsEverything,
    SlowHandshake(Duration),
    /// A replica that accepts connections, but sends no heartbeats.
    EndsChecks,
    /// A replica that sends one heartbeat on each check, and closes it.
    EvictsChecks,
    /// A replica that accepts only checks.
    Full,
    /// An apiserver whose `/readyz` gives this status after this time.
    Readyz(u16, Duration),
}

#[derive(Default)]
pub struct Script {
    conduct: Mutex<HashMap<SocketAddr, Conduct>>,
    handshakes: Mutex<Vec<SocketAddr>>,
    /// The addresses of every name. Without any, a lookup hangs.
    pub dns: Mutex<Vec<SocketAddr>>,
}

impl Script {
    fn conduct(&self, of: SocketAddr) -> Conduct {
        self.conduct.lock().get(&of).copied().unwrap_or_default()
    }

    async fn send_heartbeats(
        self: Arc<Self>,
        at: SocketAddr,
        mut io: DuplexStream,
    ) -> io::Result<()> {
        loop {
            match self.conduct(at) {
                Conduct::Refuses | Conduct::EndsChecks => return Ok(()),
                Conduct::EvictsChecks => return io.write_all(b".").await,
                Conduct::DropsEverything => {}
                _ => io.write_all(b".").await?,
            }
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    /// Answers `/readyz`, or else tells the agent which peer it has reached.
    async fn answer(self: Arc<Self>, at: SocketAddr, mut io: DuplexStream) -> io::Result<()> {
        let mut request = [0; 1024];
        let len = io.read(&mut request).await?;
        if !request[..len].starts_with(b"GET /readyz HTTP/1.1\r\n") {
            return io.write_all(at.to_string().as_bytes()).await;
        }
        let (status, delay) = match self.conduct(at) {
            Conduct::Readyz(status, delay) => (status, delay),
            _ => (200, Duration::ZERO),
        };
        sleep(delay).await;
        io.write_all(format!("HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").as_bytes()).await
    }
}

impl Dialer for Arc<Script> {
    fn resolve<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        let addresses = self.dns.lock().clone();
        Box::pin(async move { if addresses.is_empty() { pending().await } else { Ok(addresses) } })
    }

    fn open(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Io>>> {
        Box::pin(async move {
            match self.conduct(address) {
                Conduct::Refuses => Err(io::ErrorKind::ConnectionRefused.into()),
                Conduct::DropsNewConnections | Conduct::DropsEverything => pending().await,
                _ => Ok(Box::new(empty()) as Box<dyn Io>),
            }
        })
    }

    fn handshake<'a>(
        &'a self,
        _: Box<dyn Io>,
        to: &'a Destination,
        protocols: &'a [Vec<u8>],
    ) -> BoxFuture<'a, io::Result<Secured>> {
        Box::pin(async move {
            self.handshakes.lock().push(to.address);
            let is_check = protocols == [CHECK_PROTOCOL];
            match self.conduct(to.address) {
                Conduct::Full if !is_check => return Err(io::ErrorKind::ConnectionReset.into()),
                Conduct::SlowHandshake(delay) => sleep(delay).await,
                _ => {}
            }
            let (ours, theirs) = duplex(1024);
            if is_check {
                tokio::spawn(self.clone().send_heartbeats(to.address, theirs));
            } else {
                tokio::spawn(self.clone().answer(to.address, theirs));
            }
            Ok(Secured { io: Box::new(ours), protocol: protocols.first().cloned() })
        })
    }
}

/// One node's router, and its peers.
pub struct Node {
    pub router: Arc<NodeRouter>,
    pub script: Arc<Script>,
    /// In this node's order of preference.
    pub replicas: Vec<SocketAddr>,
    pub apiservers: Vec<SocketAddr>,
    published: watch::Sender<Arc<Peers>>,
}

impl Node {
    /// The router has yet to run, so the peers can first be given their faults.
    pub fn new(replicas: u8, apiservers: u8) -> Self {
        let script = Arc::<Script>::default();
        let replicas =
            Vec::from_iter((0..replicas).map(|n| Replica {
                name: format!("r{n}"),
                address: ([192, 0, 2, n], 7443).into(),
            }));
        let apiservers = Vec::from_iter((0..apiservers).map(|n| ([192, 0, 2, n], 6443).into()));
        let target = |at: &SocketAddr| Target { address: Some(*at), ..by_name() };
        let published = watch::Sender::new(Arc::new(Peers {
            replicas: replicas.clone(),
            apiservers: apiservers.iter().map(target).collect(),
            departed: Vec::new(),
            dialer: Arc::new(script.clone()),
        }));
        Self {
            router: Arc::new(NodeRouter::new(
                "node".into(),
                published.subscribe(),
                RelayMetrics::default(),
            )),
            script,
            replicas: ranked("node", &replicas).iter().map(|replica| replica.address).collect(),
            apiservers,
            published,
        }
    }

    /// Returns a second after the router has started.
    pub async fn start(self) -> Self {
        let router = self.router.clone();
        tokio::spawn(async move { router.run().await });
        sleep(seconds(1)).await;
        self
    }

    pub fn publish(&self, change: impl FnOnce(&mut Peers)) {
        self.published.send_modify(|peers| change(Arc::make_mut(peers)));
    }

    pub fn set(&self, peers: &[SocketAddr], conduct: Conduct) {
        self.script.conduct.lock().extend(peers.iter().map(|peer| (*peer, conduct)));
    }

    pub fn handshakes(&self, with: &[SocketAddr]) -> usize {
        self.script.handshakes.lock().iter().filter(|peer| with.contains(peer)).count()
    }

    pub fn chosen(&self) -> Option<SocketAddr> {
        self.router.replica().map(|replica| replica.address)
    }

    /// Where an agent's connection ends up, unless client-go would have given up on it.
    pub async fn try_connect(&self) -> Option<(SocketAddr, Passage)> {
        let protocols = [b"h2".into()];
        let connected = timeout(HANDSHAKE_TIMEOUT, self.router.connect(&protocols)).await;
        let (mut secured, passage) = connected.ok()?;
        secured.io.write_all(b"who?").await.unwrap();
        let mut address = String::new();
        secured.io.read_to_string(&mut address).await.unwrap();
        Some((address.parse().unwrap(), passage))
    }

    pub async fn connect(&self) -> (SocketAddr, Passage) {
        self.try_connect().await.expect("the agent gave up")
    }

    pub async fn reached(&self) -> SocketAddr {
        self.connect().await.0
    }
}

/// An apiserver whose address is left to DNS.
pub fn by_name() -> Target {
    Target::new("https://apiserver.test:6443".parse().unwrap())
}
