//! Whether to enrol a pod. A wrong yes can leave a node without a network, so any doubt means no.
//! No I/O.

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime},
};

use json_patch::Patch;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Pod, PodSpec},
    networking::v1::NetworkPolicy,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::{
    certificates::fingerprints,
    cni_config,
    edits::Edits,
    fleet::{Fleet, Host},
    installation::{EnrolmentSettings, is_giving_back, value_in},
    kube_proxy::{self, ConfigMaps},
    names::{BUNDLE, OPT_IN, TRUSTS},
    placement, redirect,
    service::ServiceAddresses,
    skip::Skip,
    state::{Containers, NodeState, Way, node_of},
    workload::{Workload, WorkloadKind},
};

/// A new node's agents and its relay are created together, so for this long we enrol them on trust.
/// It is no longer than a repair takes to come, so a restart of `enroll` cannot renew that trust.
pub const NEW_NODE_AGE: Duration = Duration::from_secs(60);

/// That trust rests on how the relay has fared on the nodes that joined last.
const NODES_TO_GO_BY: usize = 10;

/// What the decision needs besides the nodes. It is the same for all pods of one workload.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The installation's name.
    pub name: String,
    pub settings: Option<EnrolmentSettings>,
    pub relays: Option<DaemonSet>,
    /// The published ConfigMaps in our namespace, and in the pod's.
    pub published: Option<ConfigMap>,
    pub bundle: Option<ConfigMap>,
    pub owner: Option<Workload>,
    /// Those that hold kube-proxy's kubeconfig or Calico's CNI config, if the pod has either.
    pub config_maps: ConfigMaps,
    /// These two are read only for a pod on the pod network. The policies are those of its namespace.
    pub service: Option<ServiceAddresses>,
    pub network_policies: Vec<NetworkPolicy>,
}

/// The node of a pod that may be enrolled.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub node: &'a NodeState,
    /// Whether it gets the benefit of the doubt if it is new.
    pub may_be_trusted: bool,
}

/// The patch that enrols a pod. The pod must have its namespace. `node` is the one that it is meant for,
/// if it names one.
pub fn enrol(
    pod: &Pod,
    facts: &Facts,
    node: Option<Candidate<'_>>,
    fleet: &Fleet,
    now: SystemTime,
) -> Result<Patch, Skip> {
    let settings = facts.settings.as_ref().ok_or(Skip::TurnedOff)?;
    let spec = pod.spec.as_ref().ok_or(Skip::NotAnAgent)?;
    let way = if spec.host_network == Some(true) { Way::Relay } else { Way::Service };
    let owner = chosen_owner(pod, way, settings, facts.owner.as_ref())?;
    let annotations = [pod.metadata.annotations.as_ref(), owner.annotations()];
    let choices = Vec::from_iter(annotations.into_iter().filter_map(|all| all?.get(OPT_IN)));
    if choices.iter().any(|choice| *choice == "false") {
        return Err(Skip::OptedOut);
    }
    let is_opted_in = choices.iter().any(|choice| *choice == "true");
    let nodes = possible_nodes(pod, spec, node, fleet)?;
    check_nodes(&nodes, settings)?;
    let bundle = current_bundle(facts)?;

    let mut edits = Edits::default();
    match way {
        Way::Relay => {
            check_relays(&nodes, facts, settings, fleet, now)?;
            cni_config::redirect(spec, &facts.config_maps, &mut edits);
            redirect::to_relay(spec, &bundle.name_any(), &mut edits)?;
            if spec.service_account_name.as_deref() == Some(kube_proxy::ACCOUNT) {
                kube_proxy::redirect(spec, &facts.config_maps, &mut edits)?;
            }
        }
        Way::Service => {
            let addresses = facts.service.ok_or(Skip::NoService)?;
            if !is_opted_in {
                check_that_its_way_is_open(pod, spec, &facts.network_policies)?;
            }
            redirect::to_service(spec, addresses, &bundle.name_any(), &mut edits)?;
        }
    }
    let trusts = fingerprints(value_in(bundle, BUNDLE)).join(",");
    edits.set_metadata("labels", &pod.metadata.labels, way.label(), &facts.name);
    edits.set_metadata("annotations", &pod.metadata.annotations, TRUSTS, &trusts);
    if is_opted_in {
        // `readmit` sees only the pod.
        edits.add_annotation(OPT_IN, "true");
    }
    Ok(edits.into_patch())
}

/// The patch for a pod that we have enrolled already, and see again because another webhook has changed
/// it. `None` for any other pod. `bundle` is the name of our ConfigMap.
pub fn readmit(pod: &Pod, bundle: &str) -> Option<Patch> {
    let spec = pod.spec.as_ref().filter(|spec| redirect::has_bundle(spec, bundle))?;
    let mut edits = Edits::default();
    let is_opted_in = pod.annotations().get(OPT_IN).is_some_and(|choice| choice == "true");
    match Way::of(pod)? {
        Way::Relay => redirect::yield_to_other_webhooks(spec, &mut edits),
        Way::Service if is_opted_in => {}
        Way::Service => redirect::yield_to_a_proxy(spec, &mut edits),
    }
    Some(edits.into_patch())
}

/// The pod's workload, if the operator has chosen it.
fn chosen_owner<'a>(
    pod: &Pod,
    way: Way,
    settings: &EnrolmentSettings,
    owner: Option<&'a Workload>,
) -> Result<&'a Workload, Skip> {
    let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
    let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref());
    let account = account.unwrap_or_default();
    let application = pod.labels().get("app.kubernetes.io/name");
    if application.is_some_and(|name| name.starts_with("kube-levee")) {
        return Err(Skip::OurOwn);
    }
    if settings.is_a_workload(namespace, account) {
        return owner.ok_or(Skip::NotReplaced);
    }
    if !settings.is_of_a_preset(namespace, account) {
        return Err(Skip::OtherAccount);
    }
    let is_an_agent =
        |owner: &&Workload| way == Way::Relay && owner.kind == WorkloadKind::DaemonSet;
    owner.filter(is_an_agent).ok_or(Skip::NotAnAgent)
}

/// The scheduler has yet to place a Deployment's pod, so what we ask of a node we ask of all that fit it.
fn possible_nodes<'a>(
    pod: &Pod,
    spec: &PodSpec,
    node: Option<Candidate<'a>>,
    fleet: &'a Fleet,
) -> Result<Vec<Candidate<'a>>, Skip> {
    if let Some(node) = node {
        return Ok(vec![node]);
    }
    let mut controllers = pod.owner_references().iter();
    if node_of(pod).is_some() || controllers.any(|owner| owner.kind == "DaemonSet") {
        return Err(Skip::NoNode);
    }
    // A node that is away comes back with its relay, if it has one.
    let known = fleet.hosts().filter(|(node, host)| node.is_alive || host.relays.is_empty());
    let fitting = known.filter(|(node, _)| placement::may_come_to_fit(spec, node));
    // A node without a working relay gets no benefit of the doubt from a pod that could go elsewhere.
    let nodes = Vec::from_iter(fitting.map(|(node, _)| Candidate { node, may_be_trusted: false }));
    if nodes.is_empty() { Err(Skip::NoNode) } else { Ok(nodes) }
}

fn check_nodes(nodes: &[Candidate<'_>], settings: &EnrolmentSettings) -> Result<(), Skip> {
    for Candidate { node, .. } in nodes {
        if !settings.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value)) {
            return Err(Skip::NodeNotChosen);
        }
        if node.labels.get("kubernetes.io/os").is_none_or(|system| system != "linux") {
            return Err(Skip::NotLinux);
        }
    }
    Ok(())
}

/// Either of these may let a pod reach the apiservers, and not the replicas.
fn check_that_its_way_is_open(
    pod: &Pod,
    spec: &PodSpec,
    policies: &[NetworkPolicy],
) -> Result<(), Skip> {
    for policy in policies.iter().filter_map(|policy| policy.spec.as_ref()) {
        let limits_egress = policy.policy_types.iter().flatten().any(|kind| kind == "Egress");
        let selector = Selector::try_from(policy.pod_selector.clone().unwrap_or_default());
        if limits_egress && selector.ok().is_none_or(|selector| selector.matches(pod.labels())) {
            return Err(Skip::EgressPolicy);
        }
    }
    if redirect::containers_with_paths(spec).any(|(_, container)| redirect::has_a_proxy(container))
    {
        return Err(Skip::HttpsProxy);
    }
    Ok(())
}

fn current_bundle(facts: &Facts) -> Result<&ConfigMap, Skip> {
    let published = facts.published.as_ref().ok_or(Skip::NoBundle)?;
    if is_giving_back(published) {
        return Err(Skip::GivingBack);
    }
    let is_current = |bundle: &&ConfigMap| value_in(bundle, BUNDLE) == value_in(published, BUNDLE);
    facts.bundle.as_ref().filter(is_current).ok_or(Skip::NoBundle)
}

fn check_relays(
    nodes: &[Candidate<'_>],
    facts: &Facts,
    settings: &EnrolmentSettings,
    fleet: &Fleet,
    now: SystemTime,
) -> Result<(), Skip> {
    if settings.without_relays {
        return Err(Skip::NoRelays);
    }
    let relays = facts.relays.as_ref().filter(|found| found.metadata.deletion_timestamp.is_none());
    let relays = relays.ok_or(Skip::TurnedOff)?;
    nodes.iter().try_for_each(|node| check_relay(*node, relays, fleet, now))
}

fn check_relay(
    Candidate { node, may_be_trusted }: Candidate<'_>,
    relays: &DaemonSet,
    fleet: &Fleet,
    now: SystemTime,
) -> Result<(), Skip> {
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
    if !may_be_trusted || !is_new(node, now) || node.labels.get("kubernetes.io/arch") != Some(&ours)
    {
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
