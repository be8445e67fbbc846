//! What one paced agent asks for, and how the answers are checked.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use http::Method;
use memchr::memmem;
use serde_json::{Value, json};

use super::{
    Fixture, Kind, Population, Side, Tally,
    agent::{Agent, Request},
    fixture::{NAME_PREFIX, node},
    list_storm::{list, streaming_list},
};
use crate::api::render::INITIAL_EVENTS_END;

/// With its metadata, the answer has 21 KB.
const FORWARDED_DATA_BYTES: usize = 20_600;

const STREAMING: &str =
    "watch=true&allowWatchBookmarks=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";

#[derive(Clone, Debug)]
pub enum Operation {
    /// A GET of one object, which no cache may answer.
    Forwarded,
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

    /// If not, its agents have no connection until they need one, and their tokens are new to the proxy.
    pub(super) fn keeps_a_connection(&self) -> bool {
        !matches!(self, Self::PodStart(_) | Self::SelectivePodStart(_) | Self::IpamList(_))
    }
}

/// One node's agent.
pub(super) struct Node {
    pub number: usize,
    pub token: Arc<str>,
    pub connection: Option<Agent>,
    pub tally: Tally,
}

pub(super) struct Script {
    pub operation: Operation,
    pub side: Side,
    config_maps: String,
    pools: String,
}

impl Script {
    pub async fn prepare(fixture: &Fixture, side: &Side, operation: Operation) -> Result<Self> {
        let config_maps = fixture.config_maps();
        let pools = fixture.custom_path("pools");
        for (name, len) in [("large", FORWARDED_DATA_BYTES), ("small", 100)] {
            let object =
                json!({ "metadata": { "name": name }, "data": { "data": "x".repeat(len) } });
            fixture.admin.send(Method::POST, &config_maps, Some(&object)).await?;
        }
        Ok(Self { operation, side: side.clone(), config_maps, pools })
    }

    /// Returns whether the answers were right.
    pub async fn perform(&self, node: &mut Node) -> Result<bool> {
        let Node { number, token, connection, tally } = node;
        let mut new = match connection {
            Some(_) => None,
            None => Some(Agent::connect(&self.side, token).await?),
        };
        let agent = connection.as_mut().or(new.as_mut()).context("no connection")?;
        let right = match &self.operation {
            Operation::Forwarded => {
                let body = agent.fetch(&self.config_map("large")).await?;
                tally.bytes += body.len() as u64;
                body.len() > FORWARDED_DATA_BYTES && body.ends_with(b"}\n")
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
                let path = format!(
                    "{}?resourceVersion=0&{}",
                    objects.path,
                    if *streams { STREAMING } else { "" }
                );
                let request =
                    Request { accept: objects.kind.accept(), gzip: true, ..Request::get(path) };
                if *streams {
                    streaming_list(agent, &request, objects.count, tally).await?
                } else {
                    list(agent, &request, objects.count, tally).await?
                }
            }
            Operation::PodStart(objects) | Operation::SelectivePodStart(objects) => {
                let mut ipam = Agent::connect(&self.side, token).await?;
                let right = self.start_pod([agent, &mut ipam], objects, *number, tally).await?;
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
        [calico, ipam]: [&mut Agent; 2],
        affinities: &Population,
        number: usize,
        tally: &mut Tally,
    ) -> Result<bool> {
        let selective = matches!(self.operation, Operation::SelectivePodStart(_));
        let get = self.config_map("small");
        let pools = paged(&self.pools);
        // The cluster's information, the pod, its namespace and the pod again.
        for request in [&get; 4] {
            calico.fetch(request).await?;
        }
        // 3.22 lists the pools twice where 3.31 gets the namespace. Then reservations, node, pools.
        let first = if selective { &[&get][..] } else { &[&pools, &pools] };
        for request in first.iter().chain(&[&pools, &get, &pools]) {
            ipam.fetch(request).await?;
        }
        let right = match selective {
            true => own_list(ipam, affinities, number, "limit=500", tally).await?,
            false => list(ipam, &paged(&affinities.path), affinities.count, tally).await?,
        };
        // The configuration, the affinity, its block and the handle.
        for request in [&get; 4] {
            ipam.fetch(request).await?;
        }
        let write = |method, path: &str, body: Value| Request {
            method,
            body: Some(body.to_string()),
            ..Request::get(path)
        };
        let create =
            write("POST", &self.config_maps, json!({ "metadata": { "generateName": "handle-" } }));
        let handle: Value = serde_json::from_slice(&ipam.fetch(&create).await?)?;
        let path = self.config_map(handle["metadata"]["name"].as_str().unwrap_or_default()).path;
        ipam.fetch(&write("PATCH", &path, json!({ "data": { "block": "1" } }))).await?;
        calico.fetch(&write("PATCH", &path, json!({ "data": { "address": "1" } }))).await?;
        Ok(right)
    }

    fn config_map(&self, name: &str) -> Request {
        Request::get(format!("{}/{name}", self.config_maps))
    }
}

fn paged(path: &str) -> Request {
    Request { gzip: true, ..Request::get(format!("{path}?limit=500")) }
}

/// Each object is on a node of its own. Where there are more agents than objects, they share nodes.
fn own_request(objects: &Population, number: usize, query: &str) -> Request {
    let selector = match objects.kind {
        Kind::Custom => "labelSelector=host",
        Kind::Pods | Kind::NodePods => "fieldSelector=spec.nodeName",
    };
    let path =
        format!("{}?{query}&{selector}%3D{}", objects.path, node(number % objects.count.max(1)));
    Request { accept: objects.kind.accept(), ..Request::get(path) }
}

async fn own_list(
    agent: &mut Agent,
    objects: &Population,
    number: usize,
    query: &str,
    tally: &mut Tally,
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
