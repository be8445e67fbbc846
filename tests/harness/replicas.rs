//! Replicas behind a balancer that checks their health.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustix::process::Signal;
use tokio::{task::JoinSet, time::sleep};

use super::{
    ControlPlane, Proxy,
    faulty_link::FaultyLink,
    fixtures::{Account, PROXIES},
    proxy::try_plain_get,
    until,
};

pub struct Replicas {
    /// Oldest first.
    pub running: Vec<Proxy>,
    pub address: SocketAddr,
    plane: Arc<ControlPlane>,
    account: Account,
    flags: String,
    /// Where each replica serves agents, and where its health.
    known: Arc<Mutex<Vec<[SocketAddr; 2]>>>,
    _health_checks: JoinSet<()>,
}

impl Replicas {
    pub async fn start(plane: &Arc<ControlPlane>, count: usize, flags: &str) -> Self {
        let (balancer, mut health_checks) =
            (FaultyLink::start(&[], Duration::ZERO).await, JoinSet::new());
        let (address, known) = (balancer.address, Arc::<Mutex<_>>::default());
        health_checks.spawn(check_health(balancer, known.clone()));
        let (plane, account) = (plane.clone(), plane.account_in(PROXIES).await);
        let mut replicas = Self {
            running: Vec::new(),
            address,
            plane,
            account,
            flags: flags.into(),
            known,
            _health_checks: health_checks,
        };
        replicas.scale_up_to(count).await;
        replicas
    }

    /// It need not be able to get ready.
    pub async fn add(&mut self) {
        let replica = self.plane.setup(self.account.clone()).start(&self.flags).await;
        let mut known = self.known.lock().unwrap();
        self.running.push(replica);
        *known =
            self.running.iter().map(|replica| [replica.address, replica.admin_address]).collect();
    }

    /// Returns once all are ready, and the balancer has had time to notice.
    pub async fn scale_up_to(&mut self, count: usize) {
        while self.running.len() < count {
            self.add().await;
        }
        for replica in &self.running {
            until("it is ready", async || replica.admin("/readyz").await.0 == 200).await;
        }
        sleep(2 * CHECK_INTERVAL).await;
    }

    pub fn kill_oldest(&mut self) {
        self.running.remove(0);
    }

    pub async fn drain_oldest(&mut self) {
        let mut oldest = self.running.remove(0);
        oldest.process.signal(Signal::TERM);
        until("it has drained", async || oldest.process.exit_status().is_some()).await;
    }
}

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

async fn check_health(balancer: FaultyLink, known: Arc<Mutex<Vec<[SocketAddr; 2]>>>) {
    loop {
        let (replicas, mut ready) = (known.lock().unwrap().clone(), Vec::new());
        for [address, admin] in replicas {
            let answer = try_plain_get(admin, "localhost", "/readyz").await;
            ready.extend(answer.is_some_and(|(status, _)| status == 200).then_some(address));
        }
        balancer.set_backends(&ready);
        sleep(CHECK_INTERVAL).await;
    }
}
