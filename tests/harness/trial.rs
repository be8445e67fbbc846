//! Well-behaved agents do the same things directly and through the proxy, under the same faults and
//! beside the same neighbour. Whatever succeeds directly must succeed through the proxy.

use std::sync::Arc;

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::task::JoinSet;

use super::{
    Client, ControlPlane, Crd, Proxy, Reply,
    faults::Fault,
    fixtures::{Account, CONFIG_MAPS, PROXIES, create_all, everything, named},
    neighbours::{
        LARGE_OBJECT_BYTES, LARGE_OBJECTS, Neighbour, RUDE_BURST, RUDE_QPS, SCANNED_OBJECTS,
    },
    unique, until,
};

const AGENTS: usize = 8;
const STEPS: usize = 14;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

/// Places upstream are few and reviews lapse at once, so that a short trial can exhaust both.
pub const MAX_UPSTREAM_REQUESTS: usize = 16;
const FLAGS: &str = "--authn-cache-ttl 1s --authz-cache-ttl 1s --probe-interval 2s";

pub struct Trial {
    pub plane: Arc<ControlPlane>,
    pub proxy: Proxy,
    pub rude: Account,
    /// A few large objects.
    pub large: Crd,
    /// Many small objects.
    pub numerous: Crd,
    /// Collections that the apiserver cannot list. The neighbour asks for them.
    pub unreadable: Vec<String>,
    tokens: Vec<String>,
}

impl Trial {
    /// A cluster that can be given these faults.
    pub async fn prepare(faults: &[Fault]) -> Self {
        let plane = ControlPlane::start(Fault::options(faults)).await;
        let admin = plane.admin();
        // The accounts of kube-system have a priority level to themselves. With only the neighbour
        // there, the apiserver by itself keeps the agents going.
        let rude = plane.account(&[everything()]).await;
        let account = plane.account_in("default").await;
        plane.grant(&account.user(), None, &[everything()]).await;

        let large = plane.crd(false).await;
        let spec = json!({ "color": "x".repeat(LARGE_OBJECT_BYTES) });
        let heavy = |i| large.object(&format!("w{i}"), json!({}), spec.clone());
        create_all(&admin, &large.path(), (0..LARGE_OBJECTS).map(heavy)).await;
        let numerous = plane.crd(false).await;
        create_despite_goaway(&plane, &account, &numerous).await;

        let agent = async |node| {
            let name = format!("n{node}");
            admin.create("/api/v1/nodes", named(&name)).await;
            admin.create(LEASES, named(&name)).await;
            plane.pod_token(&account, &name).await
        };
        let tokens = join_all((0..AGENTS).map(agent)).await;

        let setup = plane.setup(plane.account_in(PROXIES).await);
        let config = json!({
            "max-upstream-requests": MAX_UPSTREAM_REQUESTS,
            "user-limits": { rude.user(): { "qps": RUDE_QPS, "burst": RUDE_BURST } },
        });
        let config = setup.folder.write("config.json", config.to_string());
        let proxy = setup.start(&format!("--config {config} {FLAGS}")).await.ready().await;
        Self { plane, proxy, rude, large, numerous, unreadable: Vec::new(), tokens }
    }

    /// Returns how many of the agents' requests the cache answered.
    pub async fn compare(&self, fault: Fault, neighbour: Neighbour, seed: u64) -> usize {
        let direct = self.run_directly(neighbour, seed).await;
        let proxied = self.run_through_the_proxy(fault, neighbour, seed).await;
        let case = format!("{fault:?} beside {neighbour:?}, seed {seed}");
        let passed = direct.iter().filter(|step| step.is_ok()).count();
        assert!(passed * 10 >= direct.len() * 9, "{case}: the cluster itself fails: {direct:?}");
        for (direct, proxied) in direct.iter().zip(&proxied) {
            assert!(direct.is_err() || proxied.is_ok(), "{case}: {proxied:?}");
        }
        proxied.iter().flatten().filter(|served| *served == "hit").count()
    }

    async fn run_directly(&self, neighbour: Neighbour, seed: u64) -> Vec<Result<String>> {
        let server = self.plane.anonymous();
        let _misbehaviour = neighbour.start(self, &server).await;
        let _lists = self.list_the_unreadable(&server);
        self.run_agents(&server, seed).await
    }

    /// The agents start only once the neighbour has met its limit, and it goes on meanwhile.
    async fn run_through_the_proxy(
        &self,
        fault: Fault,
        neighbour: Neighbour,
        seed: u64,
    ) -> Vec<Result<String>> {
        let server = self.proxy.anonymous();
        let misbehaviour = neighbour.start(self, &server).await;
        misbehaviour.until_at_its_limit(&self.proxy).await;
        let _lists = self.list_the_unreadable(&server);
        if fault == Fault::BrokenConversion {
            until("the proxy has tried to mirror the unreadable collections", async || {
                let filling = self.proxy.metric("levee_mirrors", &["filling"]).await;
                let dropped = self.proxy.metric("levee_mirrors", &["dropped"]).await;
                filling + dropped >= self.unreadable.len() as f64
            })
            .await;
        }
        self.run_agents(&server, seed).await
    }

    fn list_the_unreadable(&self, server: &Client) -> JoinSet<Result<Reply>> {
        let mut lists = JoinSet::new();
        for path in self.unreadable.clone() {
            let client = server.fresh().token(&self.rude.token);
            lists.spawn(async move { client.try_send("GET", &path, None).await });
        }
        lists
    }

    async fn run_agents(&self, server: &Client, seed: u64) -> Vec<Result<String>> {
        let agent = async |(node, token): (usize, &String)| {
            let client = server.fresh().token(token);
            let mut rng = Rng::with_seed(seed + node as u64);
            let mut steps = Vec::new();
            for _ in 0..STEPS {
                steps.push(self.step(&client, &format!("n{node}"), &mut rng).await);
            }
            steps
        };
        join_all(self.tokens.iter().enumerate().map(agent)).await.into_iter().flatten().collect()
    }

    /// Makes one request, which is not tried again. Returns how it was served.
    async fn step(&self, client: &Client, node: &str, rng: &mut Rng) -> Result<String> {
        let (method, path, body) = match rng.u8(..8) {
            0 => ("GET", format!("/api/v1/nodes/{node}"), None),
            1 => ("GET", "/api/v1/nodes?resourceVersion=0".into(), None),
            2 => ("GET", "/api/v1/namespaces".into(), None),
            3 => ("GET", format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"), None),
            4 | 5 => ("POST", CONFIG_MAPS.into(), Some(named(&unique("written")))),
            6 => (
                "PATCH",
                format!("{LEASES}/{node}"),
                Some(json!({ "spec": { "leaseTransitions": rng.u16(..) } })),
            ),
            _ => {
                let mut watch = client.try_watch("/api/v1/nodes?resourceVersion=0").await?;
                ensure!(
                    watch.head.status == 200,
                    "watch: {} ({})",
                    watch.head.status,
                    watch.head.served()
                );
                ensure!(
                    watch.next().await.is_some_and(|event| event.kind == "ADDED"),
                    "watch: no node"
                );
                return Ok(watch.head.served().into());
            }
        };
        let reply = client.try_send(method, &path, body.as_ref()).await?;
        ensure!(
            reply.status < 300,
            "{method} {path}: {} ({}) {:.200}",
            reply.status,
            reply.served(),
            reply.text()
        );
        Ok(reply.served().into())
    }
}

/// Against an apiserver that sends GOAWAY, the usual client opens a connection for each request, which
/// is too slow for thousands. This one stays with HTTP/2, and sends again what was turned away.
async fn create_despite_goaway(plane: &ControlPlane, account: &Account, crd: &Crd) {
    let client = Client::new(plane.address, &plane.ca.pem()).token(&account.token);
    let create = async |number| {
        let object = crd.plain(&format!("w{number}"));
        until("the object exists", async || {
            let reply = client.try_send("POST", &crd.path(), Some(&object)).await;
            reply.is_ok_and(|reply| matches!(reply.status, 201 | 409))
        })
        .await;
    };
    stream::iter(0..SCANNED_OBJECTS).for_each_concurrent(16, create).await;
}
