//! The port that agents connect to, and each connection from its handshake to its end.

use std::{io, sync::Arc, time::Duration};

use rustls::server::Acceptor;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, warn};

use super::{
    RelaySettings,
    complaints::Complaints,
    metrics::RelayMetrics,
    mounts::OwnCertificate,
    peers::{HANDSHAKE_TIMEOUT, Secured},
    router::{NodeRouter, Passage},
};
use crate::{reads::MIN_WATCH_TIME, retry::Backoff};

const MAX_WAIT_FOR_QUIET: Duration = Duration::from_secs(10);

/// A watch gets a bookmark every minute, so a connection that is quiet for this long is likely leaked.
const IDLE_TIME: Duration = Duration::from_secs(90);

/// One TLS record.
const BUFFER_BYTES: usize = 16 << 10;

/// Changes whenever a connection carries something.
type Activity = watch::Sender<()>;

pub struct AgentPort {
    router: Arc<NodeRouter>,
    own: watch::Receiver<OwnCertificate>,
    return_time: Duration,
    places: Arc<Semaphore>,
    connections: TaskTracker,
    stopping: CancellationToken,
    metrics: RelayMetrics,
    complaints: Complaints,
}

impl AgentPort {
    pub fn new(
        settings: &RelaySettings,
        router: Arc<NodeRouter>,
        own: watch::Receiver<OwnCertificate>,
        metrics: RelayMetrics,
    ) -> Arc<Self> {
        Arc::new(Self {
            router,
            own,
            return_time: settings.return_time,
            places: Arc::new(Semaphore::new(settings.max_connections)),
            connections: TaskTracker::new(),
            stopping: CancellationToken::new(),
            metrics,
            complaints: Complaints::default(),
        })
    }

    /// Serves until the future is dropped. Open connections go on after that.
    pub async fn accept(self: &Arc<Self>, listener: &TcpListener) {
        let mut backoff = Backoff::for_accepting();
        loop {
            if self.places.available_permits() == 0 && self.complaints.is_due("full") {
                warn!(
                    connections = self.connections.len(),
                    "the relay is full, so new connections wait; look for an agent that leaks them"
                );
            }
            let place = self.places.clone().acquire_owned().await.ok();
            match listener.accept().await {
                Ok((tcp, _)) => {
                    backoff.reset();
                    self.spawn(tcp, place);
                }
                Err(error) => {
                    if self.complaints.is_due("accept") {
                        warn!(%error, "cannot accept connections");
                    }
                    backoff.pause().await;
                }
            }
        }
    }

    /// Done when every connection has had a quiet moment to end in.
    pub async fn close(self: &Arc<Self>, listener: TcpListener) {
        if let Err(error) = self.empty_backlog(listener) {
            debug!(%error, "cannot take the last connections");
        }
        self.stopping.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    /// The kernel resets the connections that wait on a closed listener, even if a successor listens.
    fn empty_backlog(self: &Arc<Self>, listener: TcpListener) -> io::Result<()> {
        let listener = listener.into_std()?;
        while let Ok((tcp, _)) = listener.accept() {
            tcp.set_nonblocking(true)?;
            self.spawn(TcpStream::from_std(tcp)?, None);
        }
        Ok(())
    }

    fn spawn(self: &Arc<Self>, tcp: TcpStream, place: Option<OwnedSemaphorePermit>) {
        let port = self.clone();
        self.connections.spawn(async move {
            port.serve(tcp).await;
            drop(place);
        });
    }

    async fn serve(&self, tcp: TcpStream) {
        let (agent, upstream, passage) = match timeout(HANDSHAKE_TIMEOUT, self.open(tcp)).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(error)) => return self.note_failed_handshake(&error),
            Err(_) => return self.note_timeout(),
        };
        let _open = self.metrics.open(passage.leads_to);
        let (from_agent, to_agent) = split(agent);
        let (from_upstream, to_upstream) = split(upstream.io);
        let activity = Activity::default();
        tokio::select! {
            _ = copy(from_agent, to_upstream, &activity) => {}
            _ = copy(from_upstream, to_agent, &activity) => {}
            () = passage.route.fell_silent.cancelled() => {}
            () = self.until_due_to_leave(&passage, &activity) => {}
            () = until_crowded_out(&self.places, &activity) => {}
        }
    }

    /// The agent's handshake ends only after ours, so that both agree on one protocol.
    async fn open(&self, tcp: TcpStream) -> io::Result<(TlsStream<TcpStream>, Secured, Passage)> {
        tcp.set_nodelay(true)?;
        let hello = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
        let protocols =
            Vec::from_iter(hello.client_hello().alpn().into_iter().flatten().map(Vec::from));
        let (upstream, passage) = self.router.connect(&protocols).await;
        let mut config = self.own.borrow().config.clone();
        config.alpn_protocols = Vec::from_iter(upstream.protocol.clone());
        let agent = hello.into_stream(Arc::new(config)).await?;
        Ok((agent, upstream, passage))
    }

    fn note_failed_handshake(&self, error: &io::Error) {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        let was_refused = matches!(cause, Some(rustls::Error::AlertReceived(_)));
        if was_refused && self.complaints.is_due("refused") {
            warn!(%error, "an agent refuses the relay's certificate");
        } else {
            debug!(%error, "handshake failed");
        }
    }

    fn note_timeout(&self) {
        if self.complaints.is_due("timeout") {
            warn!("an agent's connection could not be opened in {HANDSHAKE_TIMEOUT:?}");
        }
        // An attempt that was cut short has recorded nothing.
        if self.router.replica().is_none() {
            self.router.fallback.ask_for_trial();
        }
    }

    /// We cannot ask an agent to leave, only cut it. So we wait for a moment when no watch has just
    /// begun and, most likely, no request is under way.
    async fn until_due_to_leave(&self, passage: &Passage, activity: &Activity) {
        let paced = async {
            self.router.until_bettered(passage).await;
            // The first quarter lets short-lived processes finish. The rest spreads the nodes out.
            sleep(self.return_time.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
        };
        self.stopping.run_until_cancelled(paced).await;
        drop(timeout(MAX_WAIT_FOR_QUIET, until_quiet(MIN_WATCH_TIME, activity)).await);
    }
}

/// Done when a connection is idle while the relay is full, so that leaked ones cannot lock agents out.
async fn until_crowded_out(places: &Semaphore, activity: &Activity) {
    loop {
        until_quiet(IDLE_TIME, activity).await;
        if places.available_permits() == 0 {
            return;
        }
    }
}

async fn until_quiet(time: Duration, activity: &Activity) {
    let mut activity = activity.subscribe();
    while timeout(time, activity.changed()).await.is_ok() {}
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    activity: &Activity,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
        activity.send_replace(());
    }
    to.shutdown().await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{seconds, timed};

    #[tokio::test(start_paused = true)]
    async fn only_an_idle_connection_makes_way_and_only_when_the_relay_is_full() {
        let activity = Activity::default();
        let with_room = Semaphore::new(1);
        assert!(timeout(seconds(3600), until_crowded_out(&with_room, &activity)).await.is_err());

        let full = Semaphore::new(0);
        let ten_bookmarks = async {
            for _ in 0..10 {
                sleep(seconds(60)).await;
                activity.send_replace(());
            }
        };
        let ((_, lasted), ()) =
            tokio::join!(timed(until_crowded_out(&full, &activity)), ten_bookmarks);
        assert_eq!(lasted, seconds(600 + 90));
    }
}
