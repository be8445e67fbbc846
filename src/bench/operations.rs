//! What one paced agent asks for, and how the answers are checked.

use std::sync::Arc;

use anyhow::{Result, ensure};
use http::Method;
use memchr::memmem;
use serde_json::{Value, json};

use super::{
    AgentTally, Fixture, ObjectKind, Population, Side,
    agent::{Agent, AgentRequest},
    fixture::{NAME_PREFIX, node},
    list_storm::{list, streaming_list},
};
use crate::api::render::INITIAL_EVENTS_END;

/// With its metadata, a ConfigMap that holds this much makes an answer of 21 KB.
const FORWARDED_DATA_BYTES: usize = 20_600;

const LEASE_HOLDER: &str = "the-leader";

const STREAMING: &str =
    "watch=true&allowWatchBookmarks=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";

#[derive(Clone, Debug)]
pub enum Operation {
    /// A GET of one object, which no cache may answer.
    Forwarded,
    /// A GET of the one Lease that every agent polls.
    Poll,
    /// What Calico 3.22's two CNI processes ask for when a pod starts, each on a new connection.
    PodStart(Population),
    /// The same from Calico 3.31, which makes fewer lists and selects its node's affinities.
    SelectivePodStart(Population),
    /// A consistent list, in pages.
    ConsistentList(Population),
    /// The same on a new connection: the dear part of a [`Self::PodStart`].
    IpamList(Population),
    /// A list of one node's objects, at any revision.
    SelectiveList(Population),
    /// A consistent list of one node's objects.
    SelectiveConsistentList(Population),
    /// The start of a streaming list of one node's objects, up to its end bookmark.
    StreamingList(Population),
    /// An informer's start: all objects in gzip, by a list or by a streaming list.
    ColdStart { objects: Population, streams: bool },
}

impl Operation {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded 21 KB GET",
            Self::Poll => "polls of one Lease",
            Self::PodStart(_) => "pod starts",
            Self::SelectivePodStart(_) => "pod starts, Calico 3.31",
            Self::ConsistentList(_) | Self::IpamList(_) => "consistent list",
            Self::SelectiveList(_) => "one node's list",
            Self::SelectiveConsistentList(_) => "one node's consistent list",
            Self::StreamingList(_) => "one node's streaming list",
            Self::ColdStart { streams: false, .. } => "start by a list",
            Self::ColdStart { streams: true, .. } => "start by a streaming list",
        }
    }

    /// Whether each agent stays connected. Otherwise it connects for each operation, and at first its
    /// token is new to the proxy.
    pub(super) fn keeps_a_connection(&self) -> bool {
        !matches!(self, Self::PodStart(_) | Self::SelectivePodStart(_) | Self::IpamList(_))
    }
}

/// One node's agent.
pub(super) struct SimulatedNode {
    pub number: usize,
    pub token: Arc<str>,
    pub connection: Option<Agent>,
    pub tally: AgentTally,
}

pub(super) struct OperationScript {
    pub operation: Operation,
    pub side: Side,
    config_maps: String,
    pools: String,
    lease: String,
}

impl OperationScript {
    pub async fn prepare(fixture: &Fixture, side: &Side, operation: Operation) -> Result<Self> {
        let config_maps = fixture.config_maps();
        let pools = fixture.custom_path("pools");
        for (name, len) in [("large", FORWARDED_DATA_BYTES), ("small", 100)] {
            let object =
                json!({ "metadata": { "name": name }, "data": { "data": "x".repeat(len) } });
            fixture.admin.send(Method::POST, &config_maps, Some(&object)).await?;
        }
        let leases =
            format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", fixture.namespace);
        let lease =
            json!({ "metadata": { "name": "polled" }, "spec": { "holderIdentity": LEASE_HOLDER } });
        fixture.admin.send(Method::POST, &leases, Some(&lease)).await?;
        let lease = format!("{leases}/polled");
        Ok(Self { operation, side: side.clone(), config_maps, pools, lease })
    }

    /// Returns whether the answers were right.
    pub async fn perform(&self, node: &mut SimulatedNode) -> Result<bool> {
        let SimulatedNode { number, token, connection, tally } = node;
        let mut short_lived;
        let agent = match connection {
            Some(agent) => agent,
            None => {
                short_lived = self.side.connect_one(token).await?;
                &mut short_lived
            }
        };
        let right = match &self.operation {
            Operation::Forwarded => {
                let body = agent.fetch(&self.own_get("large", *number)).await?;
                tally.bytes += body.len() as u64;
                body.len() > FORWARDED_DATA_BYTES && body.ends_with(b"}\n")
            }
            Operation::Poll => {
                let mut body = Vec::new();
                let request = AgentRequest::get(self.lease.clone());
                let head = agent.stream(&request, |_, data| body.extend_from_slice(data)).await?;
                ensure!(head.status == 200, "a poll got {}", head.status);
                tally.hits += u64::from(head.hit);
                memmem::find(&body, LEASE_HOLDER.as_bytes()).is_some()
            }
            Operation::ConsistentList(objects) | Operation::IpamList(objects) => {
                list(agent, &paged(&objects.path), objects.count, tally).await?
            }
            Operation::SelectiveList(objects) => {
                own_list(agent, objects, *number, "resourceVersion=0", tally).await?
            }
            Operation::SelectiveConsistentList(objects) => {
                own_list(agent, objects, *number, "limit=500", tally).await?
            }
            Operation::StreamingList(objects) => {
                let request = own_request(objects, *number, STREAMING);
                let mut body = Vec::new();
                let head = agent.watch_until(&request, |_, data| {
                    body.extend_from_slice(data);
                    Ok(memmem::rfind(&body, INITIAL_EVENTS_END.as_bytes()).is_some())
                });
                tally.hits += u64::from(head.await?.hit);
                holds_one_object(&body)
            }
            Operation::ColdStart { objects, streams } => {
                let query = if *streams { STREAMING } else { "" };
                let path = format!("{}?resourceVersion=0&{query}", objects.path);
                let request = AgentRequest {
                    accept: objects.kind.accept(),
                    gzip: true,
                    ..AgentRequest::get(path)
                };
                if *streams {
                    streaming_list(agent, &request, objects.count, tally).await?
                } else {
                    list(agent, &request, objects.count, tally).await?
                }
            }
            Operation::PodStart(objects) | Operation::SelectivePodStart(objects) => {
                let mut ipam = self.side.connect_one(token).await?;
                let right = self.start_pod(agent, &mut ipam, objects, *number, tally).await?;
                tally.retries += ipam.retries;
                right
            }
        };
        tally.retries += std::mem::take(&mut agent.retries);
        Ok(right)
    }

    /// A ConfigMap stands in for each object that Calico reads or writes singly. Every read is
    /// consistent. 3.22 makes 17 requests and 4 more pages, and 3.31 makes 16 requests.
    async fn start_pod(
        &self,
        calico: &mut Agent,
        ipam: &mut Agent,
        affinities: &Population,
        number: usize,
        tally: &mut AgentTally,
    ) -> Result<bool> {
        let selective = matches!(self.operation, Operation::SelectivePodStart(_));
        let get = self.own_get("small", number);
        let pools = paged(&self.pools);
        // It gets the cluster's information, the pod, its namespace and the pod again.
        for request in [&get; 4] {
            calico.fetch(request).await?;
        }
        if selective {
            // 3.31 gets the namespace, where 3.22 lists the pools twice.
            ipam.fetch(&get).await?;
        } else {
            ipam.fetch(&pools).await?;
            ipam.fetch(&pools).await?;
        }
        // Both list the reservations, get the node, and list the pools.
        for request in [&pools, &get, &pools] {
            ipam.fetch(request).await?;
        }
        let right = if selective {
            own_list(ipam, affinities, number, "limit=500", tally).await?
        } else {
            list(ipam, &paged(&affinities.path), affinities.count, tally).await?
        };
        // It gets the configuration, the affinity, its block and the handle.
        for request in [&get; 4] {
            ipam.fetch(request).await?;
        }
        let write = |method, path: &str, body: Value| AgentRequest {
            method,
            body: Some(body.to_string()),
            ..AgentRequest::get(path)
        };
        let create =
            write("POST", &self.config_maps, json!({ "metadata": { "generateName": "handle-" } }));
        let handle: Value = serde_json::from_slice(&ipam.fetch(&create).await?)?;
        let name = handle["metadata"]["name"].as_str().unwrap_or_default();
        let path = format!("{}/{name}", self.config_maps);
        ipam.fetch(&write("PATCH", &path, json!({ "data": { "block": "1" } }))).await?;
        calico.fetch(&write("PATCH", &path, json!({ "data": { "address": "1" } }))).await?;
        Ok(right)
    }

    /// One ConfigMap stands in for an object of each node's own. Each agent has its own query, so that
    /// no two share an answer.
    fn own_get(&self, name: &str, number: usize) -> AgentRequest {
        AgentRequest::get(format!("{}/{name}?timeout={}s", self.config_maps, 60 + number))
    }
}

fn paged(path: &str) -> AgentRequest {
    AgentRequest { gzip: true, ..AgentRequest::get(format!("{path}?limit=500")) }
}

/// Each object is on a node of its own. Where there are more agents than objects, they share nodes.
fn own_request(objects: &Population, number: usize, query: &str) -> AgentRequest {
    let selector = match objects.kind {
        ObjectKind::Custom => "labelSelector=host",
        ObjectKind::Pods | ObjectKind::NodePods => "fieldSelector=spec.nodeName",
    };
    let path =
        format!("{}?{query}&{selector}%3D{}", objects.path, node(number % objects.count.max(1)));
    AgentRequest { accept: objects.kind.accept(), ..AgentRequest::get(path) }
}

async fn own_list(
    agent: &mut Agent,
    objects: &Population,
    number: usize,
    query: &str,
    tally: &mut AgentTally,
) -> Result<bool> {
    let request = own_request(objects, number, query);
    let mut body = Vec::new();
    let head = agent.stream(&request, |_, data| body.extend_from_slice(data)).await?;
    ensure!(head.status == 200, "a list got {}", head.status);
    tally.hits += u64::from(head.hit);
    Ok(holds_one_object(&body))
}

fn holds_one_object(body: &[u8]) -> bool {
    memmem::find_iter(body, NAME_PREFIX).count() == 1
}
