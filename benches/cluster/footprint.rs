//! What grows with the cluster, and what must not.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt, stream};
use kube_levee::bench::{
    ObjectKind,
    fan_out::FanOut,
    requests::{Operation, Paced},
};
use serde_json::json;

use crate::{
    harness::{
        Crd,
        fixtures::{create_all, everything},
    },
    lab::{Lab, Targets, apiserver_cpu, cpu_each, medians, middle, runs, show},
    watches::STEADY,
};

pub async fn reviews(targets: &mut Targets) {
    let mut lab = Lab::start(1000).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, 20).await.unwrap();
    let (proxy, side) = lab.proxy(&format!("--shared-identity {}", lab.fixture.user())).await;
    let sample = FanOut { idle_watches: 9, duration: Duration::from_secs(1), ..STEADY }
        .run(&lab.fixture, &side, &objects)
        .await
        .unwrap();
    assert_eq!((sample.hits, sample.wrong + sample.failed), (10_000, 0));
    for (kind, target) in [("TokenReview", 1000.0), ("SubjectAccessReview", 40.0)] {
        targets.at_most(
            &format!("1,000 agents with 10 watches: {kind}s"),
            proxy.metric("levee_reviews_total", &[kind]).await,
            target,
        );
    }
}

/// The cost of a request and of an event, with one mirror and with 500.
pub async fn many_mirrors(targets: &mut Targets) {
    let mut lab = Lab::start(100).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, 200).await.unwrap();
    let (crds, admin) = (
        Vec::from_iter(
            (0..499).map(|i| Crd::new(&format!("g{i}.levee.test"), "widgets", "Widget", false)),
        ),
        lab.plane.admin(),
    );
    stream::iter(&crds).for_each_concurrent(16, |crd| crd.install(&admin, crd.definition())).await;
    let flags = "--client-qps 0 --max-client-watches 0";
    let ((_lean, one), (proxy, many)) = (lab.proxy(flags).await, lab.proxy(flags).await);
    let client = proxy.client(&lab.plane.account(&[everything()]).await);
    stream::iter(&crds)
        .for_each_concurrent(8, async |crd| drop(client.get(&crd.path()).await.hit()))
        .await;

    let [lean, crowded] = medians([(&one, 0), (&many, 25)], async |(side, idle_watches)| {
        let load = FanOut { agents: 100, rate: 100.0, idle_watches, ..STEADY };
        load.run(&lab.fixture, side, &objects).await
    })
    .await;
    assert_eq!(proxy.metric("levee_mirrors", &["live"]).await, 500.0);
    // "Level" is taken to mean within a quarter, which is about what repeated runs differ by.
    let per_event = cpu_each(&crowded) / cpu_each(&lean);
    targets.at_most("500 mirrors, 2,500 selectors: CPU per event, to 1", per_event, 1.25);

    let mut watches = Vec::new();
    for connection in 0..10 {
        let client = client.fresh();
        for i in 0..250 {
            let selected = format!("{}?labelSelector=k={connection}-{i}", objects.path);
            watches.push(client.watch(&format!("{selected}&resourceVersion=0")).await.hit());
        }
    }
    let lists = Paced { agents: 100, rate: 2000.0, duration: Duration::from_secs(3) };
    let mut per_request = Vec::new();
    for _ in 0..runs() {
        let list = Operation::SelectiveList(objects.clone());
        let samples = lists.compare(&lab.fixture, &[&one, &many], list).await.unwrap();
        show(&samples);
        per_request.push(cpu_each(&samples[1]) / cpu_each(&samples[0]));
    }
    assert!(proxy.metric("levee_mirror_feeds", &[]).await >= 2500.0);
    targets.at_most(
        "500 mirrors, 2,500 selectors: CPU per request, to 1",
        middle(per_request),
        1.25,
    );
}

pub async fn memory(targets: &mut Targets) {
    let mut lab = Lab::start(1).await;
    let account = lab.plane.account(&[everything()]).await;
    // The median of: seconds to fill, the peak, and the growth to it, with a list served whole.
    let fill = async |lab: &Lab, path: &str| {
        let (mut samples, mut wire) = (Vec::new(), 0);
        for _ in 0..runs() {
            let (proxy, _) = lab.proxy("").await;
            let (client, before, started) =
                (proxy.client(&account), proxy.process.memory("VmRSS"), Instant::now());
            client
                .insist("GET", &format!("{path}?resourceVersion=0&labelSelector=none"), None)
                .await
                .hit();
            let seconds = started.elapsed().as_secs_f64();
            wire = client.get(&format!("{path}?resourceVersion=0")).await.ok().body.len();
            let peak = proxy.process.memory("VmHWM");
            samples.push([seconds, peak as f64, (peak - before) as f64]);
        }
        let medians = [0, 1, 2].map(|i| middle(samples.iter().map(|sample| sample[i])));
        println!(
            "{} MiB on the wire: filled in {:.2} s, peak RSS {} MiB",
            wire >> 20,
            medians[0],
            medians[1] as usize >> 20
        );
        (medians, wire as f64)
    };
    let objects = lab.fixture.populate(ObjectKind::Custom, 10_000).await.unwrap();
    let (small, _) = fill(&lab, &objects.path).await;

    let large = lab.plane.crd(false).await;
    let object = |i| {
        large.object(&format!("w{i}"), json!({}), json!({ "color": Vec::from_iter((0..6250).map(|_| format!("{:016x}", fastrand::u64(..)))).concat() }))
    };
    create_all(&lab.plane.admin(), &large.path(), (0..170 + 1301).map(object)).await;
    let ([_, peak, _], wire) = fill(&lab, &large.path()).await;
    targets.at_most("1,471 objects of 100 KB: RSS, to their wire size", peak / wire, 2.0);
    let (proxy, proxied) = lab.proxy("").await;
    for (side, client) in [
        (&proxied, proxy.client(&account)),
        (&lab.direct, proxy.client(&account).at(lab.plane.address)),
    ] {
        let list = async |_| {
            drop(
                client
                    .fresh()
                    .insist("GET", &format!("{}?resourceVersion=0", large.path()), None)
                    .await
                    .ok(),
            )
        };
        let ((), sample) =
            side.measure(stream::iter(0..10).for_each_concurrent(5, list).map(Ok)).await.unwrap();
        let growth = sample.apiserver.unwrap().resident_growth_bytes >> 20;
        println!(
            "10 lists of them, {}: the apiserver used {:.2} s of CPU and grew by {growth} MiB",
            side.name,
            apiserver_cpu(&sample)
        );
    }
    drop(proxy);

    let objects = lab.fixture.populate(ObjectKind::Custom, 100_000).await.unwrap();
    let (big, wire) = fill(&lab, &objects.path).await;
    targets.at_most("100,000 objects: RSS, to their wire size", big[1] / wire, 2.0);
    targets.at_most("100,000 objects: fill time each, to 10,000", big[0] / small[0] / 10.0, 1.25);
    targets.at_most("100,000 objects: memory each, to 10,000", big[2] / small[2] / 10.0, 1.25);
}
