//! The proxy against a real control plane: each target, as a ratio measured in one run.
//!
//!     cargo bench --bench cluster [-- PART...]
//!
//! `LEVEE_BENCH_RUNS` sets the number of runs behind each median.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod bad_rollout;
mod baseline;
mod consistent;
mod demo;
mod fewer_bytes;
mod filling;
mod footprint;
mod forwarding;
mod isolation;
mod lab;
mod lists;
mod nginx;
mod operating;
mod pollers;
mod real_objects;
mod real_scale;
mod rollout;
mod soak;
mod staying_right;
mod watches;

use lab::Targets;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() {
    kube_levee::bench::install_provider();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let given = |word: &str| arguments.iter().any(|argument| argument == word);
    if given("demo") {
        return demo::run(given("--keep")).await;
    }
    if given("baseline") {
        return baseline::run().await;
    }
    if given("deliveries") {
        return baseline::deliveries().await;
    }
    if given("starts") {
        return baseline::starts().await;
    }
    if given("faults") {
        return soak::faults_and_neighbours().await;
    }
    if given("matrix") {
        return staying_right::matrix().await;
    }
    if given("soak") {
        return soak::run().await;
    }
    let (mut targets, mut known) = (Targets::default(), Vec::new());
    macro_rules! parts {
        ($($name:literal => $part:path,)*) => {$(
            known.push($name);
            if given($name) || arguments.iter().all(|argument| argument.starts_with('-')) {
                println!("\n== {}", $name);
                $part(&mut targets).await;
            }
        )*};
    }
    parts! {
        "offload" => watches::offload,
        "fan-out" => watches::fan_out,
        "bytes" => fewer_bytes::deliveries,
        "cold-starts" => fewer_bytes::cold_starts,
        "scale" => watches::scale,
        "paced" => consistent::paced,
        "pod-starts" => consistent::pod_starts,
        "selective" => consistent::selective,
        "old-apiserver" => consistent::old_apiserver,
        "ipam" => lists::ipam,
        "lists" => lists::storms,
        "pollers" => pollers::run,
        "rollout" => rollout::node_agents,
        "bad-rollout" => bad_rollout::plain,
        "bad-streaming" => bad_rollout::streaming,
        "overload-elsewhere" => bad_rollout::elsewhere,
        "real-scale" => real_scale::run,
        "forwarding" => forwarding::against_nginx,
        "relay" => forwarding::through_a_relay,
        "fairness" => forwarding::beside_a_flood,
        "scans" => isolation::beside_long_scans,
        "large-pages" => isolation::large_pages,
        "unread" => isolation::unread_lists,
        "lost-etcd" => isolation::lost_etcd,
        "broken-crds" => isolation::broken_crds,
        "verification" => staying_right::verification,
        "filling" => filling::under_writes,
        "moving" => staying_right::moving_agents,
        "rules" => operating::rules_and_counting,
        "predictions" => operating::predictions,
        "profile" => watches::profile,
        "reviews" => footprint::reviews,
        "mirrors" => footprint::many_mirrors,
        "memory" => footprint::memory,
    }
    targets.print(&known);
}
