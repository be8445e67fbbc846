//! Too much is asked, by one client or by all.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use futures_util::future::{join_all, select_all};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;
use tokio::net::TcpStream;

use crate::harness::{
    ControlPlane, Options, PATIENCE,
    fixtures::{PROXIES, create_all, everything, named},
    informer::{Informers, churn},
    until,
};

#[tokio::test(flavor = "multi_thread")]
async fn one_greedy_node_is_held_to_its_quota_and_fifty_others_never_notice() {
    const QPS: f64 = 1.0;
    let plane = ControlPlane::shared().await;
    let (account, exempt) =
        (plane.account(&[everything()]).await, plane.account(&[everything()]).await);
    let setup = plane.setup(plane.account_in(PROXIES).await);
    let config = json!({ "client-qps": QPS, "client-burst": 10, "user-limits": { exempt.user(): { "qps": 0 } } });
    let flags = format!("--config {}", setup.folder.write("config.json", config.to_string()));
    let proxy = setup.start(&flags).await.ready().await;
    let agents = join_all((0..51).map(async |node| {
        proxy.anonymous().token(&plane.pod_token(&account, &format!("n{node}")).await)
    }))
    .await;

    let (sent, served, started) = (AtomicUsize::new(0), AtomicUsize::new(0), Instant::now());
    let allowed = || 10.0 + QPS * started.elapsed().as_secs_f64();
    // Its burst is spent at once. What it gets after that is its rate, which its flood must not eat.
    let is_done = || sent.load(Relaxed) as f64 >= 100.0 * allowed() && served.load(Relaxed) >= 15;
    let greedy = select_all((0..16).map(|_| {
        Box::pin(async {
            while !is_done() {
                assert!(started.elapsed() < PATIENCE, "{served:?} of {sent:?} were served");
                sent.fetch_add(1, Relaxed);
                match agents[0].get("/version").await {
                    reply if reply.status == 200 => drop(served.fetch_add(1, Relaxed)),
                    reply => reply.assert_shed("client-rate"),
                }
            }
        })
    }));
    let polite = join_all(agents[1..].iter().map(async |agent| {
        for _ in 0..8 {
            agent.get("/version").await.ok();
        }
    }));
    tokio::join!(greedy, polite);
    assert!(served.load(Relaxed) as f64 <= allowed());
    assert!(proxy.status().await["clients"][0]["name"].as_str().unwrap().ends_with(" on n0"));
    for _ in 0..30 {
        proxy.client(&exempt).get("/version").await.ok();
    }
}

#[tokio::test]
async fn watches_and_connections_are_limited_per_client() {
    let plane = ControlPlane::shared().await;
    let proxy = plane
        .proxy("--max-client-watches 2 --max-client-connections 2 --max-upstream-watches 1")
        .await;
    let (client, neighbour) = (
        proxy.client(&plane.account(&[everything()]).await),
        proxy.client(&plane.account(&[everything()]).await),
    );
    let second = client.fresh();
    let held = (
        client.watch("/api/v1/nodes").await.hit(),
        second.watch("/api/v1/namespaces/default/secrets").await,
    );
    client.get("/api/v1/nodes?watch=1").await.assert_shed("client-watches");
    client.fresh().get("/version").await.assert_shed("client-connections");
    neighbour.get("/api/v1/secrets?watch=1").await.assert_shed("upstream-watches");
    neighbour.watch("/api/v1/nodes").await.hit();
    drop((held, second));
    client.fresh().watch("/api/v1/nodes").await.hit();
}

#[tokio::test(flavor = "multi_thread")]
async fn under_tenfold_overload_leases_and_writes_complete_and_everyone_progresses() {
    for fairness in [true, false] {
        let flags = format!(
            "--max-requests-inflight=4 --max-mutating-requests-inflight=2 --enable-priority-and-fairness={fairness}"
        );
        let plane = ControlPlane::start(Options {
            flags: flags.split(' ').map(String::from).collect(),
            ..Options::default()
        })
        .await;
        let (proxy, account) =
            (plane.proxy("--client-qps 0").await, plane.account(&[everything()]).await);
        let (maps, leases) = (
            "/api/v1/namespaces/default/configmaps",
            "/apis/coordination.k8s.io/v1/namespaces/default/leases",
        );
        create_all(&plane.admin(), maps, (0..100).map(|i| json!({ "metadata": { "name": format!("c{i}") }, "data": { "k": "x".repeat(2000) } }))).await;
        let mut agents = Vec::new();
        for node in 0..21 {
            agents.push(
                proxy.anonymous().token(&plane.pod_token(&account, &format!("n{node}")).await),
            );
        }
        let leader = agents.pop().unwrap();
        leader.create(leases, named("lease")).await;

        // Sixty lists at once, where the apiserver takes six requests.
        let (done, rejected) =
            (Vec::from_iter(agents.iter().map(|_| AtomicUsize::new(0))), AtomicUsize::new(0));
        let load =
            join_all(agents.iter().zip(&done).cycle().take(60).map(async |(agent, done)| {
                for _ in 0..10_000 {
                    if agent.get(maps).await.status == 200 { done } else { &rejected }
                        .fetch_add(1, Relaxed);
                }
            }));
        let important = async {
            until("the load is on", async || done.iter().all(|done| done.load(Relaxed) >= 1)).await;
            for i in 0..10 {
                let renewal = json!({ "spec": { "leaseTransitions": i } });
                leader.send("PATCH", &format!("{leases}/lease"), Some(&renewal)).await.ok();
                leader.create(maps, named(&format!("written-{i}"))).await;
            }
            until("everyone has progressed", async || {
                done.iter().all(|done| done.load(Relaxed) >= 10)
            })
            .await;
        };
        tokio::select! {
            _ = load => panic!("the load ran out"),
            () = important => {}
        }
        if !fairness {
            // Without queues the apiserver rejects at once, and the proxy must learn to offer less.
            assert!(proxy.metric("levee_upstream_concurrency_limit", &[]).await < 30.0);
            assert!(
                rejected.into_inner()
                    < 2 * done.iter().map(|done| done.load(Relaxed)).sum::<usize>()
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn abuse_of_every_kind_stays_within_the_memory_bound() {
    const CONNECTIONS: usize = 300;
    let plane = ControlPlane::shared().await;
    let (small, medium, giant, admin) =
        (plane.crd(false).await, plane.crd(false).await, plane.crd(false).await, plane.admin());
    for (crd, count) in [(&medium, 60), (&giant, 200)] {
        let heavy =
            |i| crd.object(&format!("w{i}"), json!({}), json!({ "color": "x".repeat(100_000) }));
        create_all(&admin, &crd.path(), (0..count).map(heavy)).await;
    }
    let flags = format!(
        "--max-cache-bytes 24Mi --max-connections {CONNECTIONS} --stall-timeout 2s --max-client-watches 0 --client-qps 0"
    );
    let mut proxy = plane.proxy(&flags).await;
    let (good, bad) = (
        proxy.client(&plane.account(&[everything()]).await),
        proxy.client(&plane.account(&[everything()]).await),
    );
    let informers = Informers::start(&good, &small.path(), 4).await;
    let still_served = async || {
        churn(&admin, &small, 5).await;
        informers.until_right(&admin).await;
        good.fresh().get(&format!("{}?resourceVersion=0", small.path())).await.hit();
    };

    let too_big =
        bad.get(&format!("{}?resourceVersion=0&labelSelector=none", giant.path())).await.ok();
    assert_eq!(too_big.served(), "no-mirror");
    assert!(
        proxy.mirror(&giant.name()).await["problem"]
            .as_str()
            .unwrap()
            .contains("--max-cache-bytes")
    );

    // The review comes first. Behind the herd it could take so long that the herd is forwarded.
    drop(bad.watch(&format!("{}?resourceVersion=0", small.path())).await.hit());
    let selective = join_all((0..50).map(async |connection| {
        let client = bad.fresh();
        let paths = Vec::from_iter((0..200).map(|i| {
            format!("{}?resourceVersion=0&labelSelector=unused%3D{connection}-{i}", small.path())
        }));
        join_all(paths.iter().map(async |path| client.watch(path).await.hit())).await
    }))
    .await;
    assert!(proxy.metric("levee_mirror_feeds", &[]).await > 10_000.0);

    // Every change is tested against these. The first 16, counting the informers' own, are no crowd yet.
    let mut crowding = Vec::new();
    for i in 0..100 {
        let path = format!("{}?resourceVersion=0&labelSelector=!k{i},unused", small.path());
        crowding.push(bad.watch(&path).await);
    }
    let hits = crowding.iter().take_while(|watch| watch.head.served() == "hit").count();
    assert!((12 + 64..=16 + 64).contains(&hits), "{hits}");
    assert!(crowding[hits..].iter().all(|watch| watch.head.served() == "selector"));

    let unread = format!("{}?resourceVersion=0", medium.path());
    let deaf = join_all((0..40).map(async |i| {
        bad.fresh()
            .start(
                "GET",
                &if i % 2 == 0 { unread.clone() } else { format!("{unread}&watch=1") },
                None,
            )
            .await
            .unwrap()
    }))
    .await;
    let half_open = join_all((0..2 * CONNECTIONS).map(|_| TcpStream::connect(proxy.address))).await;
    until("strangers make way", async || {
        proxy.metric("levee_connections_cut_total", &["evicted"]).await >= CONNECTIONS as f64
    })
    .await;
    let junk = join_all((0..5).map(async |connection| {
        let client = proxy.anonymous();
        for i in 0..400 {
            let status =
                client.token(&format!("junk-{connection}-{i}")).get("/api/v1/nodes").await.status;
            assert!(status == 401 || status == 429);
        }
    }));
    tokio::join!(junk, still_served());
    assert!(proxy.metric("levee_reviews_total", &["refused"]).await < 1500.0);
    proxy.until_metric("levee_connections_cut_total", &["stalled"], 40.0).await;

    // The bound of docs/failure-modes.md.
    let bound =
        (64 << 20) + (24 << 20) + CONNECTIONS * (128 << 10) + 10_050 * (4 << 10) + 40 * (1 << 20);
    assert!(proxy.process.memory("VmHWM") < bound, "{} of {bound}", proxy.process.memory("VmHWM"));
    assert!(proxy.metric("levee_cache_bytes", &[]).await < f64::from(24 << 20));
    drop((selective, crowding, deaf, half_open));

    // Fewer descriptors than it counted on at start-up.
    let limit = Rlimit { current: Some(100), maximum: Some(100) };
    prlimit(Pid::from_raw(proxy.process.id() as i32), Resource::Nofile, limit).unwrap();
    let _half_open = join_all((0..200).map(|_| TcpStream::connect(proxy.address))).await;
    until("it runs out", async || proxy.process.log().contains("cannot accept")).await;
    still_served().await;
    proxy.process.assert_running();
    assert_eq!((informers.counts().lists, informers.counts().breaks), (4, 0));
}
