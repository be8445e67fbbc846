//! The request sequences of Calico, Cilium and Flannel, replayed.

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{
    ControlPlane, Options,
    agents::{self, CALICO, CILIUM, calico_pod_add, subscriptions},
    fixtures::{everything, revision},
    until,
};

#[tokio::test(flavor = "multi_thread")]
async fn agents_read_from_the_cache_and_write_through_it() {
    let plane = ControlPlane::start(Options { audit: true, ..Options::default() }).await;
    agents::install(&plane).await;
    let (proxy, account) =
        (plane.proxy("--lone-list-qps 0").await, plane.account(&[everything()]).await);
    let (client, streams) =
        (proxy.client(&account), plane.streams_lists("Cilium's streaming lists"));

    for (selects, expected_blocks) in [(false, 1), (true, 1), (false, 2)] {
        if expected_blocks == 2 {
            // IPAM must read its own writes, from another process.
            let affinities = agents::crd(CALICO, "blockaffinities");
            client.create(&affinities.path(), affinities.plain("claimed")).await;
        }
        let (lists, others) = calico_pod_add(&client, selects).await;
        assert_eq!(
            Vec::from_iter(lists.iter().map(|list| list.hit().items.len())),
            [1, 1, 0, 1, expected_blocks]
        );
        assert_eq!(
            Vec::from_iter(others.iter().map(|reply| reply.status)),
            [200, 200, 200, 200, 200, 404, 200, 404, 200, 201, 200, 200]
        );
        assert!(others.iter().all(|reply| reply.served() == "verb"));
    }

    let endpoints = agents::crd(CILIUM, "ciliumendpoints");
    for agent in ["calico", "cilium", "flannel"] {
        let all = subscriptions(agent);
        let watches =
            join_all(all.iter().map(|subscription| subscription.open(&client, streams))).await;
        // Each hears its own write: to its node's status, and for Cilium a new endpoint.
        let mut written = vec![(
            "/nodes?",
            client
                .patch(
                    "/api/v1/nodes/n/status",
                    json!({ "metadata": { "annotations": { "by": agent } } }),
                )
                .await,
        )];
        if agent == "cilium" {
            assert_eq!(
                client
                    .get(&format!("{}/p?resourceVersion=0", endpoints.path_in("default")))
                    .await
                    .status,
                404
            );
            written.push((
                "/ciliumendpoints?",
                client.create(&endpoints.path_in("default"), endpoints.plain("p")).await,
            ));
            client.get("/readyz").await.ok();
        }
        let mut heard = 0;
        for (subscription, mut watch) in all.iter().zip(watches) {
            for (_, object) in written.iter().filter(|(path, _)| subscription.path.contains(path)) {
                until("it hears", async || watch.change().await.item.revision == revision(object))
                    .await;
                heard += 1;
            }
        }
        assert!(heard >= written.len());
    }
    assert!(
        plane
            .audit(&account.user())
            .iter()
            .all(|event| event["verb"] != "list" && event["verb"] != "watch")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_starting_110_calico_pods_at_once_sees_no_429() {
    let plane = ControlPlane::start(Options::default()).await;
    agents::install(&plane).await;
    let proxy = plane.proxy("").await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    for (lists, others) in join_all((0..110).map(|_| calico_pod_add(&client, false))).await {
        assert!(lists.iter().chain(&others).all(|reply| reply.status != 429));
    }
    assert_eq!(proxy.metric("levee_requests_total", &[]).await, 110.0 * 17.0);
}
