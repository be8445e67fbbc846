//! Well-behaved agents do the same things directly and through the proxy, under the same faults and
//! beside the same neighbour. Whatever succeeds directly must succeed through the proxy.

use std::sync::Arc;

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::json;

use super::{
    Client, ControlPlane, Crd, Proxy,
    faults::Fault,
    fixtures::{Account, CONFIG_MAPS, create_all, everything, named},
    neighbours::Neighbour,
    unique,
};

const AGENTS: usize = 8;
const STEPS: usize = 14;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

/// Reviews lapse at once and places are few, so that a short trial can exhaust both.
const FLAGS: &str =
    "--authn-cache-ttl 1s --authz-cache-ttl 1s --probe-interval 2s --max-upstream-requests 16";

pub struct Trial {
    pub plane: Arc<ControlPlane>,
    pub proxy: Proxy,
    pub rude: Account,
    pub large: Crd,
    /// Collections that the apiserver cannot list. The neighbour asks for them.
    pub unreadable: Vec<String>,
    tokens: Vec<String>,
}

impl Trial {
    /// A cluster that can be given these faults.
    pub async fn prepare(faults: &[Fault]) -> Self {
        let plane = ControlPlane::start(Fault::options(faults)).await;
        let (admin, account, large) =
            (plane.admin(), plane.account(&[everything()]).await, plane.crd(false).await);
        let heavy =
            |i| large.object(&format!("w{i}"), json!({}), json!({ "color": "x".repeat(20_000) }));
        create_all(&admin, &large.path(), (0..5).map(heavy)).await;
        let agent = async |node| {
            let name = format!("n{node}");
            admin.create("/api/v1/nodes", named(&name)).await;
            admin.create(LEASES, named(&name)).await;
            plane.pod_token(&account, &name).await
        };
        let tokens = join_all((0..AGENTS).map(agent)).await;
        let (proxy, rude) = (plane.proxy(FLAGS).await, plane.account(&[everything()]).await);
        Self { plane, proxy, rude, large, unreadable: Vec::new(), tokens }
    }

    pub async fn compare(&self, fault: Fault, neighbour: Neighbour, seed: u64) {
        let direct = self.run(self.plane.anonymous(), neighbour, seed).await;
        let proxied = self.run(self.proxy.anonymous(), neighbour, seed).await;
        let case = format!("{fault:?} beside {neighbour:?}, seed {seed}");
        let passed = direct.iter().filter(|step| step.is_ok()).count();
        assert!(passed * 10 >= direct.len() * 9, "{case}: the cluster itself fails: {direct:?}");
        for (direct, proxied) in direct.iter().zip(proxied) {
            assert!(direct.is_err() || proxied.is_ok(), "{case}: {proxied:?}");
        }
    }

    async fn run(&self, server: Client, neighbour: Neighbour, seed: u64) -> Vec<Result<()>> {
        let mut rude = neighbour.start(self, &server).await;
        for path in self.unreadable.clone() {
            let client = server.fresh().token(&self.rude.token);
            rude.spawn(async move { drop(client.try_send("GET", &path, None).await) });
        }
        let agent = async |(node, token): (usize, &String)| {
            let (client, mut rng) =
                (server.fresh().token(token), Rng::with_seed(seed + node as u64));
            let mut steps = Vec::new();
            for _ in 0..STEPS {
                steps.push(self.step(&client, &format!("n{node}"), &mut rng).await);
            }
            steps
        };
        join_all(self.tokens.iter().enumerate().map(agent)).await.into_iter().flatten().collect()
    }

    /// One request, which is not tried again.
    async fn step(&self, client: &Client, node: &str, rng: &mut Rng) -> Result<()> {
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
                return Ok(());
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
        Ok(())
    }
}
