//! No fault or neighbour that a cluster survives without the proxy becomes an outage with it.

use std::time::Duration;

use futures_util::future::join_all;

use crate::harness::{
    ControlPlane,
    faults::Fault,
    faulty_link::FaultyLink,
    fixtures::{CONFIG_MAPS, everything, named},
    neighbours::Neighbour,
    trial::Trial,
    unique,
};

/// The faults pile up on one cluster, each beside one neighbour. The soak tries every pair on its own.
#[tokio::test(flavor = "multi_thread")]
async fn whatever_succeeds_directly_succeeds_through_the_proxy() {
    let mut trial = Trial::prepare(&Fault::ALL).await;
    let seed = fastrand::u64(..1 << 32);
    let mut hits = 0;
    for (fault, neighbour) in Fault::ALL.into_iter().zip(Neighbour::ALL.into_iter().cycle()) {
        fault.start(&mut trial).await;
        hits += trial.compare(fault, neighbour, seed).await;
    }
    assert!(hits > 0, "the cache answered no agent");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_meets_goaway_is_sent_again_and_takes_effect_once() {
    let plane = ControlPlane::start(Fault::options(&[Fault::GoAway])).await;
    let link = FaultyLink::start(&[plane.address], Duration::ZERO).await;
    let proxy = plane.proxy(&format!("--client-qps 0 --upstream https://{}", link.address)).await;
    let client = proxy.client(&plane.account(&[everything()]).await);
    let caller = async |_| {
        for _ in 0..25 {
            // A second copy would get 409.
            client.send("POST", CONFIG_MAPS, Some(&named(&unique("once")))).await.ok();
            client.get("/api/v1/namespaces").await.ok();
        }
    };
    caller(0).await;
    let connections_before = link.accepted();
    join_all((0..24).map(caller)).await;
    // Each GOAWAY costs the proxy a connection, and 600 writes meet about 12.
    let reconnections = link.accepted() - connections_before;
    assert!(reconnections >= 2, "the proxy connected again only {reconnections} times");
}
