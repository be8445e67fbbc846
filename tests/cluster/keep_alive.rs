//! Reads of one object take turns on kept-alive connections, and never notice.

use std::time::Duration;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::json;

use crate::{
    harness::{
        Client, ControlPlane, Proxy, Reply, fixtures::everything, process::free_address,
        relay::Relay, unique, until,
    },
    identity::front_proxied,
};

/// One piece, several that are gathered, and more than a reader's window.
const SIZES: [usize; 3] = [10, 21_000, 900_000];

/// A path for each of [`SIZES`].
async fn config_maps(plane: &ControlPlane) -> [String; 3] {
    let path = format!("/api/v1/namespaces/{}/configmaps", plane.namespace().await);
    for size in SIZES {
        let metadata = json!({ "name": format!("c{size}") });
        let object = json!({ "metadata": metadata, "data": { "k": "x".repeat(size) } });
        plane.admin().create(&path, object).await;
    }
    SIZES.map(|size| format!("{path}/c{size}"))
}

fn size_of(reply: Reply) -> usize {
    reply.ok().json()["data"]["k"].as_str().unwrap().len()
}

async fn kept_alive(proxy: &Proxy) -> u64 {
    proxy.status().await["upstreams"][0]["keptAlive"].as_u64().unwrap()
}

/// Reads `path` until a connection is kept.
async fn warm(proxy: &Proxy, client: &Client, path: &str) {
    until("a connection is kept", async || {
        client.get(path).await.ok();
        kept_alive(proxy).await > 0
    })
    .await;
}

#[tokio::test]
async fn each_caller_gets_its_own_answer_whoever_hangs_up() {
    let plane = ControlPlane::shared().await;
    let (proxy, paths) = (plane.proxy("--client-qps 0").await, config_maps(&plane).await);
    let (reader, outsider) = (
        proxy.client(&plane.account(&[everything()]).await),
        proxy.client(&plane.account_in("default").await),
    );
    let large = &paths[2];
    warm(&proxy, &reader, large).await;

    let idle = kept_alive(&proxy).await;
    let unread = reader.start("GET", large, None).await.unwrap();
    assert_eq!(kept_alive(&proxy).await, idle - 1);
    assert_eq!(outsider.get(large).await.status, 403);
    assert_eq!(size_of(Reply::read(unread).await.unwrap()), SIZES[2]);
    until("the connection comes back", async || kept_alive(&proxy).await >= idle).await;

    for round in 0..20 {
        if round % 10 == 0 {
            warm(&proxy, &reader, &paths[0]).await;
        }
        let hang_up = async {
            let mut body = reader.start("GET", large, None).await.unwrap().into_body();
            body.frame().await.unwrap().unwrap();
        };
        let read = join_all(paths.iter().map(async |path| size_of(reader.get(path).await)));
        let refused = join_all(paths.iter().map(async |path| outsider.get(path).await.status));
        let ((), sizes, statuses) = tokio::join!(hang_up, read, refused);
        assert_eq!((&sizes[..], &statuses[..]), (&SIZES[..], &[403; 3][..]));
    }
}

#[tokio::test]
async fn callers_with_certificates_stay_themselves() {
    let plane = ControlPlane::shared().await;
    let (proxy, [path, ..]) = (front_proxied(&plane, "").await, config_maps(&plane).await);
    let [alice, bob] = ["alice", "bob"].map(unique);
    plane.grant(&alice, None, &[everything()]).await;
    let client = |name| proxy.anonymous().certificate(&plane.ca.client(name, &[]));
    warm(&proxy, &proxy.client(&plane.account(&[everything()]).await), &path).await;
    let refused = client(&bob).get(&path).await;
    assert!(refused.status == 403 && refused.text().contains(&bob), "{}", refused.text());
    let pretender =
        proxy.client(&plane.account_in("default").await).header("x-remote-user", &alice);
    assert_eq!(pretender.get(&path).await.status, 403);
    assert_eq!(size_of(client(&alice).get(&path).await), SIZES[0]);
}

/// A relay whose newest connection is the proxy's only kept one.
async fn relayed(plane: &ControlPlane, path: &str) -> (Relay, Proxy, Client) {
    let relay = Relay::start(&[plane.address], Duration::ZERO).await;
    let flags = format!("--upstream https://{} --probe-interval 4s", relay.address);
    let proxy = plane.proxy(&flags).await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    // This opens every HTTP/2 connection.
    client.get("/version").await.ok();
    client.get(path).await.ok();
    until("a connection is kept", async || kept_alive(&proxy).await == 1).await;
    (relay, proxy, client)
}

#[tokio::test]
async fn a_read_survives_a_connection_that_closed_or_went_silent() {
    let plane = ControlPlane::shared().await;
    let [_, path, _] = config_maps(&plane).await;
    let faults: [fn(&Relay); 3] = [
        Relay::close_newest_connection,
        |relay| relay.swallow_newest_connection(0),
        |relay| relay.swallow_newest_connection(2),
    ];
    join_all(faults.map(async |fault| {
        let (relay, proxy, client) = relayed(&plane, &path).await;
        fault(&relay);
        assert_eq!(size_of(client.get(&path).await), SIZES[1]);
        assert_eq!(kept_alive(&proxy).await, 0);
    }))
    .await;
}

#[tokio::test]
async fn a_large_answer_that_stops_midway_is_reset() {
    let plane = ControlPlane::shared().await;
    let [small, _, large] = config_maps(&plane).await;
    let (relay, proxy, client) = relayed(&plane, &small).await;
    relay.swallow_newest_connection(40);
    let response = client.start("GET", &large, None).await.unwrap();
    assert_eq!(response.status(), 200);
    let error = Reply::read(response).await.unwrap_err();
    assert!(error.is::<hyper::Error>(), "{error}");
    proxy.until_metric("levee_upstream_requests_in_flight", &[], 0.0).await;
    assert_eq!(kept_alive(&proxy).await, 0);
}

#[tokio::test]
async fn no_connection_is_kept_to_a_backend_that_is_not_ready() {
    let plane = ControlPlane::shared().await;
    let [path, ..] = config_maps(&plane).await;
    let relay = Relay::start(&[plane.address], Duration::ZERO).await;
    let proxy =
        plane.proxy(&format!("--upstream https://{} --log-level debug", relay.address)).await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    client.get("/version").await.ok();

    // A proxy without an apiserver refuses everything, as one that is starting would.
    let refusing = plane.setup(plane.account_in("default").await);
    let refusing = refusing.start(&format!("--upstream https://{}", free_address())).await;
    relay.set_backends(&[refusing.address]);
    client.get(&path).await.ok();
    until("it is asked", async || proxy.process.log().contains("/readyz answered 429")).await;
    assert_eq!(kept_alive(&proxy).await, 0);
    client.get(&path).await.ok();
}
