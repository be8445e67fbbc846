//! An upgrade from an earlier release, and a rollback to it, under enrolled agents.

use std::env;

use serde_json::Value;

use super::{
    cluster::{Cluster, KUBE_PROXY, chart},
    doctor,
    witness::{self, WITNESSES},
};
use crate::harness::{
    nodes::{NEXT_TAG, build_proxy_image},
    process::output_of,
};

const EARLIER_TAG: &str = "earlier";

pub async fn upgrading_and_rolling_back_disturb_no_agent(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("set {name}"));
    let program = variable("LEVEE_EARLIER_PROGRAM");
    let image = build_proxy_image(nodes.folder(), &program, &[EARLIER_TAG]).await;
    for node in nodes.running() {
        node.add_image(&image).await;
    }
    let values = format!("--set image.tag={EARLIER_TAG},presets.calico=true");
    cluster.install(&variable("LEVEE_EARLIER_CHART"), &values).await;
    cluster.enrol(KUBE_PROXY).await;
    witness::start(cluster).await;
    cluster.until_the_relays_are_available().await;
    let before = State::of(cluster).await;

    let upgrade =
        format!("upgrade kube-levee {} --reuse-values --set image.tag={NEXT_TAG}", chart());
    output_of(nodes.helm(&upgrade)).await;
    settles_undisturbed(cluster, NEXT_TAG, &before).await;
    doctor::until_it_passes(cluster).await;

    output_of(nodes.helm("rollback kube-levee")).await;
    settles_undisturbed(cluster, EARLIER_TAG, &before).await;
    assert!(cluster.restart_kube_proxy(&[0]).await[0].is_enrolled());
    cluster.follows_a_new_service().await;
}

async fn settles_undisturbed(cluster: &Cluster, tag: &str, before: &State) {
    cluster.until_all_run(tag).await;
    cluster.until_installed().await;
    cluster.until_the_relays_are_available().await;
    cluster.until_relays_use("replica").await;
    cluster.follows_a_new_service().await;
    assert_eq!(&State::of(cluster).await, before);
    witness::never_lost_the_apiserver(cluster).await;
}

/// What must stay the same.
#[derive(Debug, PartialEq)]
struct State {
    lists: Vec<(Value, usize)>,
    witnesses: Vec<Value>,
    authority: String,
}

impl State {
    async fn of(cluster: &Cluster) -> Self {
        let witnesses = cluster.ready_on_each_node(WITNESSES).await;
        let get_authority = r"get secret kube-levee-ca -o jsonpath={.data.tls\.crt}";
        let authority = cluster.nodes.kubectl(get_authority).await;
        assert!(!authority.is_empty());
        Self {
            lists: cluster.lists().await,
            witnesses: witnesses.iter().map(|pod| pod.container()["containerID"].clone()).collect(),
            authority,
        }
    }
}
