//! What one client, or one large resource, can cost the others.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::join_all, stream};
use kube_levee::bench::ObjectKind;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    harness::{
        Client, ControlPlane, Options,
        faults::broken_crd,
        faulty_link::FaultyLink,
        fixtures::{CONFIG_MAPS, create_all, everything, named, revision},
        until,
    },
    lab::{Lab, Targets, middle, runs},
};

const MIB: f64 = (1 << 20) as f64;

/// Memory counts as given back once no more than this is left.
const KEPT_MIB: f64 = 16.0;

pub async fn beside_long_scans(targets: &mut Targets) {
    let mut lab = Lab::start(1).await;
    let pods = lab.fixture.populate(ObjectKind::NodePods, 50_000).await.unwrap();
    let (proxy, _) = lab.proxy("--warm pods").await;
    let client = async || proxy.client(&lab.plane.account(&[everything()]).await).protobuf();
    let (polite, rude) = (client().await, client().await);
    let median_ms = async || {
        let mut times = Vec::new();
        for _ in 0..100 {
            let started = Instant::now();
            polite.get("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName=n").await.hit();
            times.push(started.elapsed().as_secs_f64() * 1e3);
            sleep(Duration::from_millis(10)).await;
        }
        middle(times)
    };
    targets.note("one node's pods of 50,000, alone: median ms", median_ms().await);
    let scans = join_all((0..16).map(async |_| {
        let rude = rude.fresh();
        loop {
            rude.get("/api/v1/pods?resourceVersion=0&labelSelector=app+in+(none,other)").await;
        }
    }));
    let beside = tokio::select! {
        _ = scans => unreachable!(),
        beside = median_ms() => beside,
    };
    targets.at_most("the same beside a client that scans them all: median ms", beside, 50.0);

    let one_pod = "/api/v1/pods?fieldSelector=spec.nodeName=n";
    let old = polite.get(&format!("{one_pod}&resourceVersion=0")).await.hit().revision;
    let newest = change_pods(&lab.plane.admin(), &pods.path, 3500).await;
    let is_mirrored =
        async || polite.get(&format!("{one_pod}&resourceVersion=0")).await.hit().revision >= newest;
    until("the mirror has every change", is_mirrored).await;
    let old_list = format!("{one_pod}&resourceVersion={old}&resourceVersionMatch=Exact");
    let mut ratios = Vec::new();
    for _ in 0..runs() {
        // Each run has a client of its own, whose whole burst is still there to spend on rewinds.
        let rude = client().await;
        rude.get(&old_list).await.hit();
        let alone = median_ms().await;
        let rewinds = join_all((0..16).map(async |_| {
            let rude = rude.fresh();
            loop {
                rude.get(&old_list).await;
            }
        }));
        let beside = tokio::select! {
            _ = rewinds => unreachable!(),
            beside = median_ms() => beside,
        };
        ratios.push(beside / alone);
    }
    targets.at_most(
        "the same beside a client that lists 3,500 changes back: median against alone",
        middle(ratios),
        3.0,
    );
}

/// Changes each of the first `count` pods of a population, and returns the last revision.
async fn change_pods(admin: &Client, path: &str, count: usize) -> u64 {
    let patch = json!({ "metadata": { "annotations": { "changed": "yes" } } });
    let change = async |number| {
        let pod = format!("{path}/levee-object-{number:06}");
        revision(&admin.patch(&pod, patch.clone()).await)
    };
    let revisions: Vec<u64> =
        stream::iter(0..count).map(change).buffer_unordered(16).collect().await;
    revisions.into_iter().max().unwrap()
}

async fn create_config_maps(admin: &Client, count: usize, bytes: usize) {
    let data = json!({ "k": "x".repeat(bytes) });
    let object = |i| json!({ "metadata": { "name": format!("c{bytes}-{i}") }, "data": data });
    create_all(admin, CONFIG_MAPS, (0..count).map(object)).await;
}

/// 1.30 has no streaming lists, so a mirror is filled in pages.
pub async fn large_pages(targets: &mut Targets) {
    let plane =
        ControlPlane::start(Options { version: Some("1.30.3"), ..Options::default() }).await;
    create_config_maps(&plane.admin(), 300, 1_000_000).await;
    let proxy = plane.proxy("--cache configmaps --max-cache-bytes 64Mi").await;
    let client = proxy.client(&plane.account(&[everything()]).await).protobuf();
    let reply = client.get(&format!("{CONFIG_MAPS}?resourceVersion=0")).await.ok();
    assert_eq!(reply.served(), "no-mirror");
    let peak = proxy.process.memory("VmHWM") as f64 / MIB;
    targets.at_most("300 objects of 1 MB, with 64 MiB for the cache: peak MiB", peak, 64.0 + 64.0);
}

/// One client asks for 600 lists and reads none. The second collection has ten times the objects of
/// the other benchmarks, at ten times the size.
pub async fn unread_lists(targets: &mut Targets) {
    for (count, bytes, cache_mib) in [(40, 1_000_000, 128), (21_330, 8000, 384)] {
        let plane = ControlPlane::start(Options::default()).await;
        create_config_maps(&plane.admin(), count, bytes).await;
        let proxy = plane
            .proxy(&format!("--cache configmaps --warm configmaps --max-cache-bytes {cache_mib}Mi"))
            .await;
        let rude = proxy.client(&plane.account(&[everything()]).await).protobuf();
        let (path, before) =
            (format!("{CONFIG_MAPS}?resourceVersion=0"), proxy.process.memory("VmRSS"));
        let connections = [(); 6].map(|()| rude.fresh());
        let lists =
            connections.iter().cycle().take(600).map(|client| client.start("GET", &path, None));
        let unread = join_all(lists).await;
        assert!(
            unread
                .iter()
                .flatten()
                .any(|response| response.headers()["cache-status"] == "kube-levee; hit")
        );
        let (what, peak) = (
            format!("{count} objects of {bytes} bytes, 600 unread lists"),
            proxy.process.memory("VmHWM"),
        );
        // The bound of docs/failure-modes.md, when nothing is written.
        targets.at_most(
            &format!("{what}: peak MiB"),
            peak as f64 / MIB,
            f64::from(64 + cache_mib + 136),
        );
        drop((unread, connections));
        let kept = || proxy.process.memory("VmRSS").saturating_sub(before) as f64 / MIB;
        let left = Instant::now();
        while kept() > KEPT_MIB && left.elapsed() < Duration::from_secs(70) {
            sleep(Duration::from_secs(1)).await;
        }
        println!("{:.0?} after the client left", left.elapsed());
        targets.at_most(&format!("{what}: MiB more than before, afterwards"), kept(), KEPT_MIB);
    }
}

/// Two apiservers. The one that feeds the mirror loses etcd, but keeps its connections.
pub async fn lost_etcd(targets: &mut Targets) {
    let plane = ControlPlane::start(Options::default()).await;
    let link = FaultyLink::start(&[plane.etcd_address()], Duration::ZERO).await;
    let (sick, sound) =
        (plane.add_apiserver_on(&link).await, FaultyLink::start(&[], Duration::ZERO).await);
    let upstreams = format!("--upstream https://{sick} --upstream https://{}", sound.address);
    let proxy = plane.proxy(&format!("{upstreams} --warm nodes")).await;
    let client = proxy.client(&plane.account(&[everything()]).await).protobuf();
    let mut watch = client.watch("/api/v1/nodes?resourceVersion=0").await.hit();
    sound.set_backends(&[plane.address]);
    proxy.until_metric("levee_upstream_endpoints", &["\"up\""], 2.0).await;

    link.cut();
    plane.admin().create("/api/v1/nodes", named("new")).await;
    let created = Instant::now();
    assert_eq!(watch.change().await.summary(), "ADDED new");
    // The apiserver is marked down later than this, so the measure is on the safe side.
    targets.at_most(
        "a new node, after etcd is lost: seconds",
        created.elapsed().as_secs_f64(),
        20.0,
    );
}

/// 24 CRDs that have lost their conversion webhook are being listed when nodes first are.
pub async fn broken_crds(targets: &mut Targets) {
    let plane = ControlPlane::start(Options::default()).await;
    let broken = join_all((0..24).map(|_| broken_crd(&plane))).await;
    let proxy = plane.proxy("").await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let seconds_for = async |path: &str, status| {
        let started = Instant::now();
        assert_eq!(client.get(&format!("{path}?limit=500")).await.status, status, "{path}");
        started.elapsed().as_secs_f64()
    };
    let nodes = async {
        proxy.until_metric("levee_mirrors", &[], 24.0).await;
        seconds_for("/api/v1/nodes", 200).await
    };
    let (others, nodes) =
        tokio::join!(join_all(broken.iter().map(|path| seconds_for(path, 500))), nodes);
    targets.at_most("nodes, beside 24 broken CRDs: seconds", nodes, 10.0);
    targets.at_most(
        "the slowest of their 500s: seconds",
        others.into_iter().fold(0.0, f64::max),
        10.0,
    );
}
