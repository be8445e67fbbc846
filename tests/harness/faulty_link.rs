//! A TCP fault injector on loopback: a balancer, a slow link, or a link that silently dies.

use std::{
    net::SocketAddr,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpSocket, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

/// An address that drops the packets of new connections: a listener whose backlog is full.
pub struct Blackhole {
    pub address: SocketAddr,
    _listener: TcpListener,
    _backlog: TcpStream,
}

impl Blackhole {
    /// `None` if the port is taken.
    pub async fn try_at(address: SocketAddr) -> Option<Self> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).ok()?;
        // Linux queues one connection more than the backlog.
        let listener = socket.listen(0).ok()?;
        let address = listener.local_addr().unwrap();
        let backlog = TcpStream::connect(address).await.unwrap();
        Some(Self { address, _listener: listener, _backlog: backlog })
    }
}

pub struct FaultyLink {
    pub address: SocketAddr,
    state: Arc<LinkState>,
    task: JoinHandle<()>,
}

struct LinkState {
    backends: Mutex<Vec<SocketAddr>>,
    delay: Duration,
    accepted: AtomicUsize,
    stop_accepting: CancellationToken,
    /// The connections with these numbers swallow their bytes.
    swallowing: Mutex<Range<usize>>,
    alteration: Mutex<fn(&mut [u8])>,
}

impl FaultyLink {
    /// It takes turns among the backends that accept, and delays what they send.
    pub async fn start(backends: &[SocketAddr], delay: Duration) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), backends, delay)
    }

    pub fn on(listener: TcpListener, backends: &[SocketAddr], delay: Duration) -> Self {
        let state = Arc::new(LinkState {
            backends: Mutex::new(backends.into()),
            delay,
            accepted: 0.into(),
            stop_accepting: CancellationToken::new(),
            swallowing: Mutex::default(),
            alteration: Mutex::new(|_| ()),
        });
        let (address, shared) = (listener.local_addr().unwrap(), state.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Some(Ok((client, _))) =
                shared.stop_accepting.run_until_cancelled(listener.accept()).await
            {
                let number = shared.accepted.fetch_add(1, Relaxed);
                connections.spawn(carry(shared.clone(), number, client));
                while connections.try_join_next().is_some() {}
            }
            drop(listener);
            connections.join_all().await;
        });
        Self { address, state, task }
    }

    /// How many connections it has taken so far.
    pub fn accepted(&self) -> usize {
        self.state.accepted.load(Relaxed)
    }

    /// From now on, the kernel drops new connections, and open ones go on.
    pub async fn drop_new_connections(&self) -> Blackhole {
        self.state.stop_accepting.cancel();
        let listen = async || Blackhole::try_at(self.address).await;
        super::eventually("the port is free", listen).await
    }

    pub fn set_backends(&self, backends: &[SocketAddr]) {
        *self.state.backends.lock().unwrap() = backends.into();
    }

    /// From now on, whatever it carries goes through `alteration`, a piece at a time.
    pub fn alter(&self, alteration: fn(&mut [u8])) {
        *self.state.alteration.lock().unwrap() = alteration;
    }

    /// It carries nothing more, on old connections or new ones.
    pub fn cut(&self) {
        self.set_backends(&[]);
        self.swallow_open_connections();
    }

    /// The connections that are open now stay open, and carry nothing more.
    pub fn swallow_open_connections(&self) {
        *self.state.swallowing.lock().unwrap() = 0..self.state.accepted.load(Relaxed);
    }
}

impl LinkState {
    fn passes(&self, number: usize) -> bool {
        !self.swallowing.lock().unwrap().contains(&number)
    }
}

impl Drop for FaultyLink {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn carry(state: Arc<LinkState>, number: usize, client: TcpStream) {
    let backends = state.backends.lock().unwrap().clone();
    for turn in 0..backends.len() {
        let Ok(server) = TcpStream::connect(backends[(number + turn) % backends.len()]).await
        else {
            continue;
        };
        drop((client.set_nodelay(true), server.set_nodelay(true)));
        let ((from_client, to_client), (from_server, to_server)) =
            (client.into_split(), server.into_split());
        tokio::join!(
            pump(&state, number, from_client, to_server, Duration::ZERO),
            pump(&state, number, from_server, to_client, state.delay)
        );
        return;
    }
}

async fn pump(
    state: &LinkState,
    number: usize,
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
) {
    let (queue, mut queued) = mpsc::channel(256);
    let read = async move {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer).await {
            state.alteration.lock().unwrap()(&mut buffer[..len]);
            if state.passes(number)
                && queue.send((Instant::now() + delay, buffer[..len].to_vec())).await.is_err()
            {
                break;
            }
        }
    };
    let write = async move {
        while let Some((due, bytes)) = queued.recv().await {
            if !delay.is_zero() {
                sleep_until(due).await;
            }
            if to.write_all(&bytes).await.is_err() {
                break;
            }
        }
    };
    tokio::join!(read, write);
}
