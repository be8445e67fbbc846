//! No fault or neighbour that a cluster survives without the proxy becomes an outage with it.

use crate::harness::{faults::Fault, neighbours::Neighbour, trial::Trial};

/// The faults pile up on one cluster, each beside one neighbour. The soak tries every pair on its own.
#[tokio::test(flavor = "multi_thread")]
async fn whatever_succeeds_directly_succeeds_through_the_proxy() {
    let (mut trial, seed) = (Trial::prepare(&Fault::ALL).await, fastrand::u64(..1 << 32));
    for (fault, neighbour) in Fault::ALL.into_iter().zip(Neighbour::ALL.into_iter().cycle()) {
        fault.start(&mut trial).await;
        trial.compare(fault, neighbour, seed).await;
    }
    assert!(trial.proxy.metric("levee_requests_total", &["hit"]).await > 0.0);
}
