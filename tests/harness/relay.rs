//! A TCP relay on loopback: a balancer, a slow link, or a link that silently dies.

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
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep_until},
};

pub struct Relay {
    pub address: SocketAddr,
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    backends: Mutex<Vec<SocketAddr>>,
    delay: Duration,
    accepted: AtomicUsize,
    /// The connections with these numbers swallow their bytes.
    swallowing: Mutex<Range<usize>>,
    alteration: Mutex<fn(&mut [u8])>,
}

impl Relay {
    /// It takes turns among the backends that accept, and delays what they send.
    pub async fn start(backends: &[SocketAddr], delay: Duration) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), backends, delay)
    }

    pub fn on(listener: TcpListener, backends: &[SocketAddr], delay: Duration) -> Self {
        let state = Arc::new(State {
            backends: Mutex::new(backends.into()),
            delay,
            accepted: 0.into(),
            swallowing: Mutex::default(),
            alteration: Mutex::new(|_| ()),
        });
        let (address, shared) = (listener.local_addr().unwrap(), state.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let number = shared.accepted.fetch_add(1, Relaxed);
                connections.spawn(relay(shared.clone(), number, client));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, state, task }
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

impl State {
    fn passes(&self, number: usize) -> bool {
        !self.swallowing.lock().unwrap().contains(&number)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(state: Arc<State>, number: usize, client: TcpStream) {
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
    state: &State,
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
