//! Agents make short requests at a steady rate.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use http::Method;
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Arena, Population, Sample, Side, Tally,
    agent::{Agent, Request},
    arena::node,
    list_storm::list,
    progress,
};

/// With its metadata, the answer has 21 KB.
const FORWARDED_DATA_BYTES: usize = 20_600;

#[derive(Clone, Copy, Debug)]
pub struct Paced {
    pub agents: usize,
    /// Operations a second, of all agents together.
    pub rate: f64,
    pub duration: Duration,
}

#[derive(Clone, Debug)]
pub enum Operation {
    /// A GET of one object, which no cache may answer.
    Forwarded,
    /// What Calico's two CNI processes ask for when a pod starts, each on a new connection.
    PodStart(Population),
    /// A consistent list, in pages.
    ConsistentList(Population),
    /// A list of one node's objects, at any revision.
    SelectiveList(Population),
}

impl Paced {
    pub async fn run(self, arena: &Arena, side: &Side, operation: Operation) -> Result<Sample> {
        let config_maps = format!("/api/v1/namespaces/{}/configmaps", arena.namespace);
        for (name, len) in [("large", FORWARDED_DATA_BYTES), ("small", 100)] {
            let object =
                json!({ "metadata": { "name": name }, "data": { "data": "x".repeat(len) } });
            arena.admin.send(Method::POST, &config_maps, Some(&object)).await?;
        }
        let tokens = arena.tokens(self.agents)?;
        let agents = side.connect(tokens, "/version").await?;
        let total = (self.rate * self.duration.as_secs_f64()) as usize;
        let (bar, workload) = (
            progress(&side.name, "requesting", total),
            format!("{}, {}/s", operation.name(), self.rate),
        );
        let script = Arc::new(Script {
            operation,
            side: side.clone(),
            config_maps,
            pools: arena.custom_path("pools"),
        });

        let work = async {
            let (started, mut tasks) = (Instant::now(), JoinSet::new());
            for (number, (mut agent, token)) in
                agents.into_iter().zip(tokens.iter().cloned()).enumerate()
            {
                let (script, bar) = (script.clone(), bar.clone());
                tasks.spawn(async move {
                    let mut tally = Tally::default();
                    for turn in (number..total).step_by(self.agents) {
                        // Time spent behind schedule counts. The timer's own lateness does not.
                        let due = started + Duration::from_secs_f64(turn as f64 / self.rate);
                        let behind = Instant::now().saturating_duration_since(due);
                        sleep_until(due).await;
                        let sent_at = Instant::now();
                        match script.perform(&mut agent, &token, number, &mut tally).await {
                            Ok(true) => tally.latencies.push(behind + sent_at.elapsed()),
                            Ok(false) => tally.wrong += 1,
                            Err(_) => tally.failed += 1,
                        }
                        bar.inc(1);
                    }
                    tally.retries += agent.retries;
                    tally
                });
            }
            Ok(tasks.join_all().await)
        };
        let (tallies, sample) = side.measure(work).await?;
        Ok(sample.tallied(workload, tallies))
    }
}

impl Operation {
    fn name(&self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded 21 KB GET",
            Self::PodStart(_) => "pod starts",
            Self::ConsistentList(_) => "consistent list",
            Self::SelectiveList(_) => "one node's list",
        }
    }
}

struct Script {
    operation: Operation,
    side: Side,
    config_maps: String,
    pools: String,
}

impl Script {
    /// Returns whether the answers were right.
    async fn perform(
        &self,
        agent: &mut Agent,
        token: &Arc<str>,
        number: usize,
        tally: &mut Tally,
    ) -> Result<bool> {
        let paged =
            |path: &str| Request { gzip: true, ..Request::get(format!("{path}?limit=500")) };
        let config_map = |name| Request::get(format!("{}/{name}", self.config_maps));
        match &self.operation {
            Operation::Forwarded => {
                let body = agent.fetch(&config_map("large")).await?;
                tally.bytes += body.len() as u64;
                Ok(body.len() > FORWARDED_DATA_BYTES && body.ends_with(b"}\n"))
            }
            Operation::ConsistentList(objects) => {
                list(agent, &paged(&objects.path), objects.count, tally).await
            }
            Operation::SelectiveList(objects) => {
                let path = format!(
                    "{}?resourceVersion=0&labelSelector=host%3D{}",
                    objects.path,
                    node(number)
                );
                let body = agent.fetch(&Request::get(path)).await?;
                Ok(memchr::memmem::find_iter(&body, super::arena::NAME_PREFIX).count() == 1)
            }
            // A ConfigMap stands in for each object that Calico reads or writes singly.
            Operation::PodStart(objects) => {
                let (get, pools) = (config_map("small"), paged(&self.pools));
                let write = |method, path, body: serde_json::Value| Request {
                    method,
                    body: Some(body.to_string()),
                    ..Request::get(path)
                };
                let create = write(
                    "POST",
                    self.config_maps.clone(),
                    json!({ "metadata": { "generateName": "handle-" } }),
                );
                let (mut calico, mut ipam) = (
                    Agent::connect(&self.side, token).await?,
                    Agent::connect(&self.side, token).await?,
                );
                for request in [&get, &get, &get, &get, &pools, &pools] {
                    calico.fetch(request).await?;
                }
                for request in [&pools, &get, &pools] {
                    ipam.fetch(request).await?;
                }
                let right = list(&mut ipam, &paged(&objects.path), objects.count, tally).await?;
                for request in [&get, &get, &get, &get] {
                    ipam.fetch(request).await?;
                }
                let handle: serde_json::Value =
                    serde_json::from_slice(&ipam.fetch(&create).await?)?;
                let path = format!(
                    "{}/{}",
                    self.config_maps,
                    handle["metadata"]["name"].as_str().unwrap_or_default()
                );
                ipam.fetch(&write("PATCH", path.clone(), json!({ "data": { "block": "1" } })))
                    .await?;
                calico.fetch(&write("PATCH", path, json!({ "data": { "address": "1" } }))).await?;
                tally.retries += calico.retries + ipam.retries;
                Ok(right)
            }
        }
    }
}
