//! Whether to enrol a pod. A wrong yes can leave a node without a network, so any doubt means no.
//! No I/O.

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime},
};

use json_patch::Patch;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Pod},
};
use kube::ResourceExt;

use super::{
    certificates::fingerprints,
    edits::Edits,
    fleet::{Fleet, Host},
    installation::{EnrolmentSettings, is_giving_back, value_in},
    kube_proxy::{self, ConfigMaps},
    names::{BUNDLE, ENROLLED, OPT_IN, TRUSTS},
    placement, redirect,
    skip::Skip,
    state::{Containers, NodeState, daemon_set_of},
};

/// A new node's agents and its relay are created together, so for this long we enrol them on trust.
/// It is no longer than a repair takes to come, so a restart of `enroll` cannot renew that trust.
pub const NEW_NODE_AGE: Duration = Duration::from_secs(60);

/// That trust rests on how the relay has fared on the nodes that joined last.
const NODES_TO_GO_BY: usize = 10;

/// What the decision needs besides the nodes. It is the same for all pods of one DaemonSet.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The installation's name.
    pub name: String,
    pub settings: Option<EnrolmentSettings>,
    pub relays: Option<DaemonSet>,
    /// The published ConfigMaps in our namespace, and in the pod's.
    pub published: Option<ConfigMap>,
    pub bundle: Option<ConfigMap>,
    pub owner: Option<DaemonSet>,
    /// Those that the pod mounts, if it is kube-proxy.
    pub config_maps: ConfigMaps,
}

/// The node of a pod that may be enrolled.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub node: &'a NodeState,
    pub was_repaired: bool,
}

/// The patch that enrols a pod. The pod must have its namespace.
pub fn enrol(
    pod: &Pod,
    facts: &Facts,
    node: Option<Candidate<'_>>,
    fleet: &Fleet,
    now: SystemTime,
) -> Result<Patch, Skip> {
    let settings = facts.settings.as_ref().ok_or(Skip::TurnedOff)?;
    let spec = pod.spec.as_ref().ok_or(Skip::NotAnAgent)?;
    let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
    let account = spec.service_account_name.as_deref().unwrap_or_default();
    if !settings.accounts().any(|chosen| chosen == (namespace, account)) {
        return Err(Skip::OtherAccount);
    }
    let is_an_agent = spec.host_network == Some(true) && daemon_set_of(pod).is_some();
    let owner = facts.owner.as_ref().filter(|_| is_an_agent).ok_or(Skip::NotAnAgent)?;
    let choices = [pod.annotations().get(OPT_IN), owner.annotations().get(OPT_IN)];
    if choices.into_iter().flatten().any(|choice| choice == "false") {
        return Err(Skip::OptedOut);
    }
    let candidate = node.ok_or(Skip::NoNode)?;
    let node = candidate.node;
    if !settings.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value)) {
        return Err(Skip::NodeNotChosen);
    }
    let bundle = current_bundle(facts)?;
    let relays = facts.relays.as_ref().filter(|found| found.metadata.deletion_timestamp.is_none());
    check_relay(candidate, relays.ok_or(Skip::TurnedOff)?, fleet, now)?;

    let mut edits = Edits::default();
    redirect::to_relay(spec, &bundle.name_any(), &mut edits)?;
    if account == kube_proxy::ACCOUNT {
        kube_proxy::redirect(spec, &facts.config_maps, &mut edits)?;
    }
    let trusts = fingerprints(value_in(bundle, BUNDLE)).join(",");
    edits.set_metadata("labels", &pod.metadata.labels, ENROLLED, &facts.name);
    edits.set_metadata("annotations", &pod.metadata.annotations, TRUSTS, &trusts);
    Ok(edits.into_patch())
}

fn current_bundle(facts: &Facts) -> Result<&ConfigMap, Skip> {
    let published = facts.published.as_ref().ok_or(Skip::NoBundle)?;
    if is_giving_back(published) {
        return Err(Skip::GivingBack);
    }
    let is_current = |bundle: &&ConfigMap| value_in(bundle, BUNDLE) == value_in(published, BUNDLE);
    facts.bundle.as_ref().filter(is_current).ok_or(Skip::NoBundle)
}

fn check_relay(
    Candidate { node, was_repaired }: Candidate<'_>,
    relays: &DaemonSet,
    fleet: &Fleet,
    now: SystemTime,
) -> Result<(), Skip> {
    let label = |key: &str| node.labels.get(key).map_or("", String::as_str);
    if label("kubernetes.io/os") != "linux" {
        return Err(Skip::NotLinux);
    }
    let no_pods = Host::default();
    let host = fleet.host(&node.name).unwrap_or(&no_pods);
    if host.has_ready_relay() {
        return Ok(());
    }
    let template = relays.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    if !template.is_some_and(|template| placement::fits(template, node)) {
        return Err(Skip::NoRelayWanted);
    }
    for relay in &host.relays {
        match relay.containers {
            Containers::Starting => {}
            Containers::Running => return Err(Skip::RelayReachesNoApiserver),
            Containers::Stuck(_) => return Err(Skip::RelayFailing),
        }
    }
    // The image may have been built for one architecture only. It does run on ours.
    let ours = std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    if was_repaired || !is_new(node, now) || label("kubernetes.io/arch") != ours {
        return Err(Skip::RelayUnproven);
    }
    check_newest_nodes(fleet, now)
}

/// A node that seems to be from the future is new only if our clock is a little behind.
fn is_new(node: &NodeState, now: SystemTime) -> bool {
    now < node.created + NEW_NODE_AGE && node.created < now + NEW_NODE_AGE
}

/// Older nodes say little: they have the image already, and may be behind another firewall.
fn check_newest_nodes(fleet: &Fleet, now: SystemTime) -> Result<(), Skip> {
    let has_had_its_chance = |node: &NodeState, host: &Host| {
        let is_overdue = !host.relays.is_empty() && !is_new(node, now);
        host.has_ready_relay() || host.stuck_relay().is_some() || is_overdue
    };
    let mut tried =
        Vec::from_iter(fleet.live_hosts().filter(|(node, host)| has_had_its_chance(node, host)));
    tried.sort_by_key(|(node, _)| Reverse(node.created));
    tried.truncate(NODES_TO_GO_BY);
    if tried.is_empty() {
        return Err(Skip::RelayUnproven);
    }
    // A successor that is stuck beside a working relay is what a new node would get.
    let works = |host: &Host| host.has_ready_relay() && host.stuck_relay().is_none();
    match tried.iter().find(|(_, host)| !works(host)) {
        Some((node, _)) => Err(Skip::RelayFailingElsewhere(node.name.clone())),
        None => Ok(()),
    }
}
