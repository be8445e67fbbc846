//! Informers on three replicas, through outages that overlap. Every store and every fresh list must
//! end equal to the apiserver's, and only a restore of etcd may make an informer list again.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Client, ControlPlane, Crd, Options,
    faulty_link::FaultyLink,
    fixtures::{everything, pod},
    informer::{Counts, Informers, Relist, store_of, write_at_random},
    process::free_address,
    programs::{Programs, UPGRADE},
    replicas::Replicas,
    until,
};

const REPLICAS: usize = 3;
const PODS: &str = "/api/v1/namespaces/default/pods";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    ReplicaKilled,
    ReplicaRestarted,
    ReplicasRolled,
    /// Another takes over.
    ApiserverKilled,
    /// There is none for a while.
    ApiserverRestarted,
    ApiserverUpgraded,
    LinkStalled,
    EtcdRestored,
    EtcdRestoredWithBump,
}

impl Outage {
    const ALL: [Self; 9] = [
        Self::ReplicaKilled,
        Self::ReplicaRestarted,
        Self::ReplicasRolled,
        Self::ApiserverKilled,
        Self::ApiserverRestarted,
        Self::ApiserverUpgraded,
        Self::LinkStalled,
        Self::EtcdRestored,
        Self::EtcdRestoredWithBump,
    ];

    /// Each alone, and each pair in both orders.
    pub fn cases() -> Vec<Vec<Self>> {
        let case = |first, second| if first == second { vec![first] } else { vec![first, second] };
        Self::ALL
            .into_iter()
            .flat_map(|first| Self::ALL.map(|second| case(first, second)))
            .collect()
    }
}

pub struct Matrix {
    plane: Arc<ControlPlane>,
    crd: Crd,
    token: String,
    replicas: Replicas,
    /// The replicas reach the apiserver through this. Our own writes do not.
    link: FaultyLink,
    is_stalled: bool,
    apiserver: Option<SocketAddr>,
    version: &'static str,
}

impl Matrix {
    pub async fn prepare() -> Self {
        let version = UPGRADE[1];
        let plane =
            ControlPlane::start(Options { version: Some(version), ..Options::default() }).await;
        let (crd, link) =
            (plane.crd(false).await, FaultyLink::start(&[plane.address], Duration::ZERO).await);
        let flags = format!(
            "--upstream https://{} --warm pods,{} --probe-interval 1s",
            link.address,
            crd.name()
        );
        let (replicas, token) = (
            Replicas::start(&plane, REPLICAS, &flags).await,
            plane.account(&[everything()]).await.token,
        );
        Self {
            apiserver: Some(plane.address),
            is_stalled: false,
            plane,
            crd,
            token,
            replicas,
            link,
            version,
        }
    }

    /// Each outage begins while those before it last. Returns what happened, in words.
    pub async fn run(&mut self, case: &[Outage]) -> String {
        if case.contains(&Outage::ApiserverUpgraded) {
            self.stop_apiserver();
            self.version = UPGRADE[0];
            self.ensure_apiserver().await;
            self.until_lists_are_right().await;
        }
        self.write(20).await;
        self.plane.back_up_etcd().await;
        // A quarter of them ask for no bookmarks.
        let queries = [PODS, &self.crd.path()].map(|path| Informers::queries(path, 16)).concat();
        let agent = self.agent(self.replicas.address);
        let informers = Informers::start_with(&agent, queries, |number| number % 16 < 12).await;

        let mut at_the_restore = None;
        for outage in case {
            self.write_for_a_while().await;
            if *outage == Outage::EtcdRestored {
                at_the_restore = Some(informers.each());
            }
            self.begin(*outage).await;
        }
        // A roll cannot finish while a new replica cannot get ready.
        let (rolls, others): (Vec<_>, Vec<_>) =
            case.iter().partition(|outage| **outage == Outage::ReplicasRolled);
        for outage in others.into_iter().chain(rolls) {
            self.write_for_a_while().await;
            self.end(outage).await;
        }
        self.write(20).await;
        self.until_lists_are_right().await;

        // Without a bump, nothing can warn an informer that was not connected throughout.
        let was_away = |number: usize, now: Counts| {
            let then = at_the_restore.as_ref().map(|counts| counts[number]);
            then.is_some_and(|then| now.lists == then.lists && now.watches > then.watches)
        };
        let beyond_help = informers.until_right_unless(&self.admin().unwrap(), was_away).await;
        let relists = informers.relists();
        let is_restore =
            |outage: &Outage| matches!(outage, Outage::EtcdRestored | Outage::EtcdRestoredWithBump);
        let outcome = format!("{case:?}: relists {relists:?}, {beyond_help} beyond help");
        assert!(
            case.iter().any(is_restore) || relists.keys().all(|cause| *cause == Relist::CutAtOnce),
            "{outcome}"
        );
        self.replicas.scale_up_to(REPLICAS).await;
        outcome
    }

    async fn begin(&mut self, outage: Outage) {
        match outage {
            Outage::ReplicaKilled => self.replicas.kill_oldest(),
            Outage::ReplicaRestarted => self.replicas.drain_oldest().await,
            Outage::ReplicasRolled => {
                self.replicas.add().await;
                self.replicas.drain_oldest().await;
            }
            Outage::ApiserverKilled => {
                self.ensure_apiserver().await;
                let successor = self.start_apiserver().await;
                self.write(fastrand::usize(..10)).await;
                self.stop_apiserver();
                self.apiserver = Some(successor);
                self.connect_link();
            }
            Outage::ApiserverRestarted => self.stop_apiserver(),
            Outage::ApiserverUpgraded => {
                self.stop_apiserver();
                self.version = UPGRADE[1];
            }
            Outage::LinkStalled => {
                self.is_stalled = true;
                self.link.cut();
            }
            Outage::EtcdRestored | Outage::EtcdRestoredWithBump => {
                self.stop_apiserver();
                self.plane.restore_etcd(outage == Outage::EtcdRestoredWithBump).await;
            }
        }
    }

    async fn end(&mut self, outage: Outage) {
        match outage {
            Outage::ReplicaKilled | Outage::ApiserverKilled => {}
            Outage::ReplicaRestarted => self.replicas.add().await,
            Outage::ReplicasRolled => {
                for _ in 1..REPLICAS {
                    self.replicas.scale_up_to(REPLICAS + 1).await;
                    self.write(5).await;
                    self.replicas.drain_oldest().await;
                }
            }
            Outage::LinkStalled => {
                self.is_stalled = false;
                self.connect_link();
            }
            Outage::ApiserverRestarted
            | Outage::ApiserverUpgraded
            | Outage::EtcdRestored
            | Outage::EtcdRestoredWithBump => self.ensure_apiserver().await,
        }
    }

    async fn start_apiserver(&self) -> SocketAddr {
        let address = free_address();
        self.plane.start_apiserver_of(&Programs::find(Some(self.version)), address).await;
        address
    }

    fn stop_apiserver(&mut self) {
        self.apiserver.take().into_iter().for_each(|address| self.plane.kill_apiserver(address));
        self.connect_link();
    }

    /// Objects change before the replicas can reach a new one.
    async fn ensure_apiserver(&mut self) {
        if self.apiserver.is_none() {
            self.apiserver = Some(self.start_apiserver().await);
            self.write(fastrand::usize(..40)).await;
            self.connect_link();
        }
    }

    fn connect_link(&self) {
        self.link.set_backends(self.apiserver.filter(|_| !self.is_stalled).as_slice());
    }

    fn admin(&self) -> Option<Client> {
        self.apiserver.map(|address| self.plane.admin().at(address))
    }

    fn agent(&self, address: SocketAddr) -> Client {
        self.plane.anonymous().token(&self.token).protobuf().at(address)
    }

    async fn write(&self, count: usize) {
        let Some(admin) = self.admin() else { return };
        for _ in 0..count {
            write_at_random(&admin, PODS, pod("", "n")).await;
            write_at_random(&admin, &self.crd.path(), self.crd.plain("")).await;
        }
    }

    async fn write_for_a_while(&self) {
        for _ in 0..4 {
            self.write(3).await;
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// A consistent list must be right at once, and one from the cache in the end.
    async fn until_lists_are_right(&self) {
        for path in [PODS, &self.crd.path()] {
            let expected =
                store_of(self.admin().unwrap().insist("GET", path, None).await.list().items);
            for agent in self.replicas.running.iter().map(|replica| self.agent(replica.address)) {
                assert_eq!(store_of(agent.insist("GET", path, None).await.list().items), expected);
                until("the cache is right", async || {
                    let reply = agent.get(&format!("{path}?resourceVersion=0")).await;
                    reply.served() == "hit" && store_of(reply.list().items) == expected
                })
                .await;
            }
        }
    }
}
