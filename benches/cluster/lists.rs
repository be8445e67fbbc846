//! Lists.

use std::time::Duration;

use kube_levee::bench::{
    ObjectKind,
    list_storm::ListStorm,
    requests::{Operation, Paced},
};

use crate::{
    harness::{fixtures::named, unique},
    lab::{Lab, Targets, apiserver_cpu, cpu_each, median, middle, runs},
    nginx::Nginx,
};

/// The size of the cluster in projectcalico/calico#5664.
pub const AFFINITIES: usize = 2133;

/// Calico's IPAM: consistent, paged lists on new connections, of a quiet resource in a busy cluster.
pub async fn ipam(targets: &mut Targets) {
    let mut lab = Lab::start(200).await;
    let objects = lab.fixture.populate(ObjectKind::Custom, AFFINITIES).await.unwrap();
    // Other writes keep etcd's revision ahead of the mirror's, so a probe alone proves nothing.
    let noise_every = |millis| {
        let (admin, mut ticks) =
            (lab.plane.admin(), tokio::time::interval(Duration::from_millis(millis)));
        tokio::spawn(async move {
            loop {
                ticks.tick().await;
                admin
                    .create("/api/v1/namespaces/default/configmaps", named(&unique("noise")))
                    .await;
            }
        })
    };
    let noise = noise_every(100);
    let storm = ListStorm { agents: 200, gzip: true, consistent: true, churn: 0.0 };
    let direct = median(async || storm.run(&lab.fixture, &lab.direct, &objects).await).await;
    // A new proxy for each run, so that every token still has to be reviewed.
    let proxied = median(async || {
        let (_proxy, side) = lab.proxy("").await;
        storm.run(&lab.fixture, &side, &objects).await
    })
    .await;
    targets.at_most(
        "200 consistent lists: apiserver CPU, to direct",
        apiserver_cpu(&proxied) / apiserver_cpu(&direct),
        0.1,
    );
    targets.at_most(
        "200 consistent lists: time to the last, to direct",
        proxied.seconds / direct.seconds,
        0.5,
    );

    // Still a write between any two lists, but so few that the apiserver seldom waits 100 ms for etcd.
    noise.abort();
    let noise = noise_every(500);
    let lone = Paced { agents: 1, rate: 1.5, duration: Duration::from_secs(20) };
    let (_proxy, side) = lab.proxy("").await;
    // The two take turns, because a list's time drifts by more than the difference that is sought.
    let after = async |millis, side| {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        lone.run(&lab.fixture, side, Operation::ConsistentList(objects.clone())).await.unwrap()
    };
    let mut added = Vec::new();
    for _ in 0..runs() {
        let (direct, proxied) = tokio::join!(after(0, &lab.direct), after(333, &side));
        println!(
            "a lone list: {:.1} ms direct, {:.1} ms through the proxy",
            direct.median_ms, proxied.median_ms
        );
        assert_eq!(proxied.failed + proxied.wrong, 0);
        added.push(proxied.median_ms - direct.median_ms);
    }
    targets.at_most("a lone consistent list: ms added at the median", middle(added), 5.0);
    noise.abort();
}

/// Every agent lists at once, as after a rollout.
pub async fn storms(targets: &mut Targets) {
    let mut lab = Lab::start(1000).await;
    let affinities = lab.fixture.populate(ObjectKind::Custom, AFFINITIES).await.unwrap();
    let pods = lab.fixture.populate(ObjectKind::Pods, 5000).await.unwrap();
    let gzip = ListStorm { agents: 1000, gzip: true, ..ListStorm::default() };
    for (what, storm, objects, target) in [
        ("affinities, gzip", gzip, &affinities, 100.0),
        ("affinities, plain", ListStorm { gzip: false, ..gzip }, &affinities, 20.0),
        ("affinities, gzip, 20 updates/s", ListStorm { churn: 20.0, ..gzip }, &affinities, 50.0),
        ("pods, gzip", ListStorm { agents: 200, ..gzip }, &pods, 30.0),
    ] {
        // The apiserver's cost for each list is measured on fewer agents: a thousand take it minutes.
        let direct = median(async || {
            ListStorm { agents: 100, ..storm }.run(&lab.fixture, &lab.direct, objects).await
        })
        .await;
        let (proxy, side) = lab.proxy("").await;
        let before = proxy.process.memory("VmRSS");
        let ours = median(async || storm.run(&lab.fixture, &side, objects).await).await;
        targets.at_most(
            &format!("{what}: CPU per list, to the apiserver's"),
            cpu_each(&ours) / cpu_each(&direct),
            1.0 / target,
        );
        if objects.kind == ObjectKind::Custom && storm.churn == 0.0 {
            // From before the mirror was filled and the agents connected.
            targets.at_most(
                &format!("{what}: MiB of growth"),
                ((proxy.process.memory("VmHWM") - before) >> 20) as f64,
                128.0,
            );
            let body = lab
                .plane
                .admin()
                .get(&format!("{}?resourceVersion=0", objects.path))
                .await
                .ok()
                .body;
            if let Some(nginx) = Nginx::serving(&lab, &objects.path, &body).await {
                median(async || storm.run(&lab.fixture, &nginx.side, objects).await).await;
            }
        }
    }
}
