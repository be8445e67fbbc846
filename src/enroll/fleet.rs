//! The cluster's nodes, each with its relays and its enrolled pods.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, api::ListParams};

use super::{
    Installation,
    state::{Containers, NodeState, PodState, Way},
    watched::{Watched, list},
};

/// How things stood at one moment.
#[derive(Debug, Default)]
pub struct Fleet {
    /// By the node's name.
    hosts: BTreeMap<String, Host>,
    on_the_service: Vec<Arc<PodState>>,
}

#[derive(Debug, Default)]
pub struct Host {
    /// `None` if pods are left of a node that has been deleted.
    pub node: Option<Arc<NodeState>>,
    /// Two while one replaces the other.
    pub relays: Vec<Arc<PodState>>,
    /// Only those that use the relay.
    pub enrolled: Vec<Arc<PodState>>,
}

impl Fleet {
    pub fn new(
        nodes: Vec<Arc<NodeState>>,
        relays: Vec<Arc<PodState>>,
        enrolled: Vec<Arc<PodState>>,
    ) -> Self {
        let mut hosts = BTreeMap::<String, Host>::new();
        for node in nodes {
            let host = hosts.entry(node.name.clone()).or_default();
            host.node = Some(node);
        }
        for relay in relays.into_iter().filter(|relay| !relay.is_terminating) {
            hosts.entry(relay.node.clone()).or_default().relays.push(relay);
        }
        let mut on_the_service = Vec::new();
        for pod in enrolled.into_iter().filter(|pod| !pod.has_ended) {
            match pod.enrolment {
                Some(Way::Service) => on_the_service.push(pod),
                _ => hosts.entry(pod.node.clone()).or_default().enrolled.push(pod),
            }
        }
        Self { hosts, on_the_service }
    }

    pub async fn list(installation: &Installation) -> Result<Self> {
        let nodes = Api::<Node>::all(installation.client.clone());
        let nodes =
            list(&nodes, ListParams::default(), |node| Arc::new(NodeState::of(node))).await?;
        let summarise = |pod: &Pod| Arc::new(PodState::of(pod));
        let relays = ListParams::default().labels(&installation.relay_selector());
        let relays = list(&installation.own(), relays, summarise).await?;
        Ok(Self::new(nodes, relays, list_enrolled(installation).await?))
    }

    pub fn host(&self, node: &str) -> Option<&Host> {
        self.hosts.get(node)
    }

    pub fn is_alive(&self, node: &str) -> bool {
        self.host(node).and_then(Host::live_node).is_some()
    }

    pub fn hosts(&self) -> impl Iterator<Item = (&NodeState, &Host)> {
        self.hosts.values().filter_map(|host| Some((host.node.as_deref()?, host)))
    }

    /// Those whose kubelet is alive. The status of any other node's pods is stale.
    pub fn live_hosts(&self) -> impl Iterator<Item = (&NodeState, &Host)> {
        self.hosts().filter(|(node, _)| node.is_alive)
    }

    pub fn enrolled(&self) -> impl Iterator<Item = &Arc<PodState>> {
        self.hosts.values().flat_map(|host| &host.enrolled).chain(&self.on_the_service)
    }

    pub fn on_the_service(&self) -> impl Iterator<Item = &Arc<PodState>> {
        self.on_the_service.iter()
    }
}

/// Consistent lists of the pods that are enrolled in either way.
pub async fn list_enrolled(installation: &Installation) -> Result<Vec<Arc<PodState>>> {
    let pods = Api::<Pod>::all(installation.client.clone());
    let mut enrolled = Vec::new();
    for selector in [installation.enrolled_selector(), installation.on_service_selector()] {
        let params = ListParams::default().labels(&selector);
        enrolled.extend(list(&pods, params, |pod| Arc::new(PodState::of(pod))).await?);
    }
    Ok(enrolled)
}

impl Host {
    pub fn live_node(&self) -> Option<&NodeState> {
        self.node.as_deref().filter(|node| node.is_alive)
    }

    /// Such a relay has reached an apiserver, so its node can do without the replicas.
    pub fn has_ready_relay(&self) -> bool {
        self.relays.iter().any(|relay| relay.is_ready())
    }

    pub fn stuck_relay(&self) -> Option<&Arc<PodState>> {
        self.relays.iter().find(|relay| matches!(relay.containers, Containers::Stuck(_)))
    }
}

pub struct WatchedFleet {
    nodes: Watched<NodeState>,
    relays: Watched<PodState>,
    enrolled: Watched<PodState>,
    on_the_service: Watched<PodState>,
}

impl WatchedFleet {
    pub fn start(installation: &Installation) -> Self {
        let client = &installation.client;
        let relays = installation.relay_selector();
        let enrolled = installation.enrolled_selector();
        let on_the_service = installation.on_service_selector();
        Self {
            nodes: Watched::start(Api::all(client.clone()), "", NodeState::of),
            relays: Watched::start(installation.own(), &relays, PodState::of),
            enrolled: Watched::start(Api::all(client.clone()), &enrolled, PodState::of),
            on_the_service: Watched::start(Api::all(client.clone()), &on_the_service, PodState::of),
        }
    }

    pub fn current(&self) -> Result<Fleet> {
        let enrolled = [self.enrolled.current()?, self.on_the_service.current()?].concat();
        Ok(Fleet::new(self.nodes.current()?, self.relays.current()?, enrolled))
    }
}
