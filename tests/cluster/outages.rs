//! The apiserver goes away, and comes back.

use std::time::Duration;

use serde_json::json;

use crate::harness::{
    ControlPlane, Options, Proxy, Scratch,
    faulty_link::FaultyLink,
    fixtures::{PROXIES, everything, named, revision},
    informer::{Counts, Informers, amid_churn, churn},
    proxy::{can_mount, command_with_mount},
    until,
};

const UNDISTURBED: Counts = Counts { lists: 200, watches: 200, breaks: 0 };

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_makes_no_informer_list_again() {
    let plane = ControlPlane::start(Options::default()).await;
    // The proxy does not know this second apiserver. It is how objects change during the outage.
    let (crd, writer) = (plane.crd(false).await, plane.admin().at(plane.add_apiserver().await));
    let (proxy, strict) = (plane.proxy("").await, plane.proxy("--bridge-gaps=false").await);
    let account = plane.account(&[crd.readable()]).await;
    churn(&writer, &crd, 30).await;
    let informers = Informers::start(&proxy.client(&account), &crd.path(), 200).await;
    let unbridged = Informers::start(&strict.client(&account), &crd.path(), 4).await;

    amid_churn(&writer, &crd, async {
        plane.kill_apiserver(plane.address);
        proxy.until_metric("levee_upstream_endpoints", &["down"], 1.0).await;
        churn(&writer, &crd, 40).await;
        assert_eq!(proxy.admin("/readyz").await.0, 200);
        plane.start_apiserver(plane.address).await;
        proxy.until_metric("levee_mirror_fills_total", &["bridged"], 1.0).await;
    })
    .await;
    informers.until_right(&writer).await;
    assert_eq!(informers.counts(), UNDISTURBED);
    until("without bridging, all list again", async || unbridged.counts().lists == 8).await;
    unbridged.until_right(&writer).await;
    assert!(
        proxy.metric("levee_upstream_concurrency_limit", &[]).await < 400.0,
        "it ramps up after an outage"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn either_of_two_apiservers_can_die() {
    let plane = ControlPlane::start(Options::default()).await;
    let (crd, servers) = (plane.crd(false).await, [plane.address, plane.add_apiserver().await]);
    let proxy = plane
        .proxy(&format!("--upstream https://{} --upstream https://{}", servers[0], servers[1]))
        .await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let informers = Informers::start(&client, &crd.path(), 200).await;

    for (victim, survivor) in [(servers[0], servers[1]), (servers[1], servers[0])] {
        proxy.until_metric("levee_upstream_endpoints", &["up"], 2.0).await;
        let writer = plane.admin().at(survivor);
        amid_churn(&writer, &crd, async {
            plane.kill_apiserver(victim);
            proxy.until_metric("levee_upstream_endpoints", &["down"], 1.0).await;
            for _ in 0..10 {
                client
                    .send("POST", &crd.path(), Some(&crd.plain(&crate::harness::unique("w"))))
                    .await
                    .ok();
            }
        })
        .await;
        informers.until_right(&writer).await;
        assert_eq!(informers.counts(), UNDISTURBED);
        if victim == servers[0] {
            plane.start_apiserver(victim).await;
        }
    }
}

#[tokio::test]
async fn an_empty_or_frozen_cache_is_never_served_as_truth() {
    let plane = ControlPlane::shared().await;
    let (crd, other, account) =
        (plane.crd(false).await, plane.crd(false).await, plane.account(&[everything()]).await);
    let (stranger, own) = (plane.account(&[everything()]).await, plane.account_in(PROXIES).await);
    plane.admin().create(&crd.path(), crd.plain("w")).await;
    // Dropping the link refuses connections and resets those that are open, as a dead apiserver does.
    let link = FaultyLink::start(&[plane.address], Duration::ZERO).await;
    let (address, flags) = (
        link.address,
        format!(
            "--upstream https://{} --max-staleness 9s --authn-cache-ttl 1ms --authz-cache-ttl 1ms",
            link.address
        ),
    );
    let warm = plane.proxy(&flags).await;
    let (client, any) = (warm.client(&account), format!("{}?resourceVersion=0", crd.path()));
    let watch = client.watch(&any).await.hit();
    client.get(&any).await.hit();
    client.get(&format!("{}?resourceVersion=0", other.path())).await.hit();
    drop(link);
    warm.until_metric("levee_upstream_endpoints", &["down"], 1.0).await;

    // Its reviews have expired, but its token has not.
    assert_eq!(client.get(&any).await.hit().names(), ["w"]);
    let cold = plane.setup(own).start(&flags).await;
    for (client, path) in [
        (cold.client(&account), any.clone()),
        (cold.client(&account), crd.path()),
        (client.clone(), crd.path()),
        (client.clone(), format!("{}/w", crd.path())),
        (client.clone(), "/api/v1/nodes?resourceVersion=0".into()),
        (warm.client(&stranger), any.clone()),
        (warm.anonymous(), "/readyz".into()),
    ] {
        client.get(&path).await.assert_shed("unreachable");
    }
    client.send("POST", &crd.path(), Some(&crd.plain("unsent"))).await.assert_shed("unreachable");
    assert_eq!((cold.admin("/readyz").await.0, cold.admin("/livez").await.0), (503, 200));

    assert_eq!(watch.rest().await.len(), 1, "past --max-staleness, a watch ends cleanly");
    assert_eq!(client.get(&any).await.status, 429);
    until("it is not ready", async || {
        warm.admin("/readyz").await == (503, "cut off from every apiserver\n".into())
    })
    .await;
    warm.until_metric("levee_client_connections", &[], 0.0).await;
    assert!(warm.metric("levee_mirror_staleness_seconds", &[&crd.name()]).await > 9.0);

    let _link = FaultyLink::on(
        tokio::net::TcpListener::bind(address).await.unwrap(),
        &[plane.address],
        Duration::ZERO,
    );
    let warm = warm.ready().await;
    until("it serves again", async || client.get(&any).await.served() == "hit").await;
    assert_eq!(warm.metric("levee_mirror_fills_total", &[]).await, 2.0, "it kept its state");
}

#[tokio::test]
async fn a_watch_admitted_in_an_outage_is_reviewed_after_it() {
    let plane = ControlPlane::shared().await;
    let (crd, account) = (plane.crd(false).await, plane.account_in("default").await);
    let binding = plane.grant(&account.user(), None, &[crd.readable()]).await;
    let link = FaultyLink::start(&[plane.address], Duration::ZERO).await;
    let (address, path) = (link.address, format!("{}?resourceVersion=0", crd.path()));
    let proxy = plane.proxy(&format!("--upstream https://{address} --authz-cache-ttl 1ms")).await;
    proxy.client(&account).watch(&path).await.hit();
    drop(link);
    proxy.until_metric("levee_upstream_endpoints", &["down"], 1.0).await;
    plane.admin().delete(&binding).await;
    let direct = plane.anonymous().token(&account.token);
    until("RBAC catches up", async || direct.get(&path).await.status == 403).await;
    let on_grace = proxy.client(&account).watch(&path).await.hit();

    let _link = FaultyLink::on(
        tokio::net::TcpListener::bind(address).await.unwrap(),
        &[plane.address],
        Duration::ZERO,
    );
    assert_eq!(on_grace.rest().await, []);
    assert_eq!(proxy.client(&account).try_watch(&path).await.unwrap().head.status, 403);
}

#[tokio::test]
async fn a_silently_dead_link_is_noticed_and_no_write_is_replayed() {
    let plane = ControlPlane::shared().await;
    let (namespace, account) = (plane.namespace().await, plane.account(&[everything()]).await);
    let link = FaultyLink::start(&[plane.address], Duration::ZERO).await;
    let proxy = plane
        .proxy(&format!(
            "--upstream https://{} --probe-interval 1s --bookmark-interval 50ms",
            link.address
        ))
        .await;
    let (client, services) =
        (proxy.client(&account), format!("/api/v1/namespaces/{namespace}/services"));
    let mut watch =
        client.watch(&format!("{services}?resourceVersion=0&allowWatchBookmarks=true")).await.hit();
    client.get("/version").await.ok();

    link.swallow_open_connections();
    let service = |name| json!({ "metadata": { "name": name }, "spec": { "clusterIP": "None" } });
    let lost = client.send("POST", &services, Some(&service("lost"))).await;
    assert_eq!((lost.status, lost.header("retry-after")), (502, ""));
    link.swallow_open_connections();
    let created = revision(&plane.admin().create(&services, service("new")).await);
    until("the service is delivered", async || {
        let event = watch.next().await.unwrap();
        assert!(
            event.summary() == "ADDED new" || event.item.revision < created,
            "a bookmark ran ahead"
        );
        event.kind == "ADDED"
    })
    .await;
    assert_eq!(plane.admin().get(&services).await.list().names(), ["new"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_of_etcd_makes_every_informer_list_again() {
    let plane = ControlPlane::start(Options::default()).await;
    let (crd, proxy, admin) = (plane.crd(false).await, plane.proxy("").await, plane.admin());
    let client = proxy.client(&plane.account(&[crd.readable()]).await);
    admin.create(&crd.path(), crd.plain("w1")).await;
    plane.back_up_etcd().await;
    let informers = Informers::start(&client, &crd.path(), 8).await;
    churn(&admin, &crd, 100).await;
    admin.create("/api/v1/nodes", named("later")).await;
    informers.until_right(&admin).await;

    plane.kill_apiserver(plane.address);
    plane.restore_etcd(false).await;
    plane.start_apiserver(plane.address).await;
    informers.until_right(&admin.fresh()).await;
    until("all have listed again", async || informers.counts().lists == 16).await;
    assert_eq!(
        client.get(&format!("{}?resourceVersion=0", crd.path())).await.hit().names(),
        ["w1"]
    );
}

#[tokio::test]
async fn each_address_of_a_name_is_an_endpoint() {
    if !can_mount("names with several addresses") {
        return;
    }
    let (plane, home) = (ControlPlane::shared().await, Scratch::new());
    let first = FaultyLink::start(&[plane.address], Duration::ZERO).await;
    let port = first.address.port();
    let _second = FaultyLink::on(
        tokio::net::TcpListener::bind(("127.0.0.2", port)).await.unwrap(),
        &[plane.address],
        Duration::ZERO,
    );
    let hosts = home.write("hosts", "127.0.0.1 localhost\n127.0.0.2 localhost\n");
    let kubeconfig =
        plane.anonymous().token(&plane.account_in(PROXIES).await.token).kubeconfig(&home, "own");
    let (certificate, key) = plane.ca.server("kube-levee").save(&home, "tls");
    let mut serve = command_with_mount(&home, &hosts, "/etc/hosts");
    serve.env("RESOLV_MULTI", "on").args([
        "serve",
        "--kubeconfig",
        &kubeconfig,
        "--upstream",
        &format!("https://localhost:{port}"),
    ]);
    serve.args(["--tls-cert-file", &certificate, "--tls-private-key-file", &key]);
    let proxy = Proxy::spawn(serve, home, &plane.ca.pem()).await;
    proxy.until_metric("levee_upstream_endpoints", &["up"], 2.0).await;

    drop(first);
    proxy.until_metric("levee_upstream_endpoints", &["down"], 1.0).await;
    proxy.client(&plane.account(&[everything()]).await).get("/api/v1/nodes").await.hit();
}
