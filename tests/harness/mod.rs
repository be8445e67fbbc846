//! A real control plane, the proxy, and clients for both. Shared by the tests and the benchmarks.
//!
//! Nothing here uses the proxy's own code, so that a mistake in it cannot hide itself.

// Each of its users needs only a part.
#![allow(dead_code, unused_imports, clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod agents;
pub mod backup;
pub mod client;
pub mod control_plane;
pub mod faults;
pub mod faulty_link;
pub mod fixtures;
pub mod h2_client;
pub mod https;
pub mod informer;
pub mod matrix;
pub mod neighbours;
pub mod node_relay;
pub mod nodes;
pub mod pki;
pub mod process;
pub mod programs;
pub mod proxy;
pub mod replicas;
pub mod trial;
pub mod wire;

use std::time::{Duration, Instant};

pub use self::{
    client::{Client, Reply, Watch},
    control_plane::{ControlPlane, Options},
    fixtures::{Crd, unique},
    process::{Process, Scratch},
    programs::{skip, skip_even_in_ci},
    proxy::Proxy,
    wire::{Event, Item, PROTOBUF},
};

/// How long any one thing may take before a test gives up on it.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `check` gives something.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    within(PATIENCE, what, check).await
}

/// The same, for something that takes long by design.
pub async fn within<T>(
    patience: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> T {
    let started = Instant::now();
    let mut pause = Duration::from_millis(5);
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(started.elapsed() < patience, "gave up waiting until {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

/// Waits until `check` holds.
pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    eventually(what, async || check().await.then_some(())).await;
}

/// The sum of the samples whose name and labels start with `name` and contain every one of `labels`.
pub fn sum_metric(text: &str, name: &str, labels: &[&str]) -> f64 {
    let samples = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
    samples
        .filter(|(rest, _)| {
            (rest.is_empty() || rest.starts_with('{')) && labels.iter().all(|l| rest.contains(l))
        })
        .map(|(_, value)| value.parse::<f64>().unwrap())
        .sum()
}
