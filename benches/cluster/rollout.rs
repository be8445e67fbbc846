//! The rollout of a log shipper or a metrics agent.

use std::time::Duration;

use kube_levee::bench::{ObjectKind, Population, rollout::Rollout};
use serde_json::json;

use crate::{
    harness::{
        Options,
        fixtures::{create_all, named},
    },
    lab::{Lab, Targets, apiserver_cpu, medians},
};

pub const ROLLOUT: Rollout = Rollout { agents: 1000, at_once: 50 };
const NAMESPACES: usize = 200;
const SERVICES: usize = 1000;

/// The apiserver remembers a token for 10 s, and a new pod's token is never among those.
const TOKENS_FORGOTTEN: Duration = Duration::from_secs(11);

/// A pod on each agent's node, and the namespaces and services.
pub async fn cluster() -> (Lab, Population) {
    let mut lab =
        Lab::start_with(Options { rsa_tokens: true, ..Options::default() }, ROLLOUT.agents).await;
    let pods = lab.fixture.populate(ObjectKind::NodePods, ROLLOUT.agents).await.unwrap();
    let admin = lab.plane.admin();
    let namespaces = (0..NAMESPACES).map(|number| named(&format!("team-{number}")));
    create_all(&admin, "/api/v1/namespaces", namespaces).await;
    let services = (0..SERVICES).map(|number| {
        let name = format!("app-{number}");
        let spec = json!({ "selector": { "app": name }, "ports": [{ "port": 80 }] });
        json!({ "metadata": { "name": name, "labels": { "app": name } }, "spec": spec })
    });
    create_all(&admin, "/api/v1/namespaces/default/services", services).await;
    (lab, pods)
}

pub async fn node_agents(targets: &mut Targets) {
    let (lab, pods) = cluster().await;
    let flags = format!("--shared-identity {}", lab.fixture.user());
    let [direct, proxied] = medians([false, true], async |is_proxied| {
        tokio::time::sleep(TOKENS_FORGOTTEN).await;
        if !is_proxied {
            return ROLLOUT.run(&lab.fixture, &lab.direct, &pods).await;
        }
        // The replica is new, so filling its mirrors and reviewing every token are measured too.
        let (_proxy, side) = lab.proxy(&flags).await;
        ROLLOUT.run(&lab.fixture, &side, &pods).await
    })
    .await;
    assert_eq!(direct.failed, 0, "failures without the proxy");
    assert_eq!(proxied.hits, 6 * ROLLOUT.agents as u64, "three lists and three watches each");
    targets.at_most(
        "a rollout of 1,000 agents: apiserver CPU, to direct",
        apiserver_cpu(&proxied) / apiserver_cpu(&direct),
        0.2,
    );
}
