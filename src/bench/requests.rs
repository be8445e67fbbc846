//! Agents make short requests at a steady rate.

use std::{ops::Range, sync::Arc, time::Duration};

use anyhow::Result;
use http::Method;
use indicatif::ProgressBar;
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Fixture, Population, Sample, Side, Tally,
    agent::{Agent, Request},
    fixture::node,
    list_storm::list,
    progress,
};

/// With its metadata, the answer has 21 KB.
const FORWARDED_DATA_BYTES: usize = 20_600;

const TURN: Duration = Duration::from_millis(250);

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
    pub async fn run(self, fixture: &Fixture, side: &Side, operation: Operation) -> Result<Sample> {
        let mut agents = Agents::connect(self, fixture, side, operation).await?;
        let bar = progress(&side.name, "requesting", self.operations_in(self.duration));
        agents.perform(0..self.operations_in(self.duration), &bar).await?;
        Ok(agents.into_sample())
    }

    /// One run on each side, in short turns on connections that stay open. From one second to the
    /// next, a shared machine's speed drifts by more than a proxy adds. No backlog outlasts its
    /// turn, so this understates the tail.
    pub async fn compare(
        self,
        fixture: &Fixture,
        sides: &[&Side],
        operation: Operation,
    ) -> Result<Vec<Sample>> {
        let mut groups = Vec::new();
        for side in sides {
            groups.push(Agents::connect(self, fixture, side, operation.clone()).await?);
        }
        let (total, turn) = (self.operations_in(self.duration), self.operations_in(TURN).max(1));
        let bar = progress("in turns", "requesting", total * sides.len());
        for first in (0..total).step_by(turn) {
            for agents in &mut groups {
                agents.perform(first..total.min(first + turn), &bar).await?;
            }
        }
        Ok(groups.into_iter().map(Agents::into_sample).collect())
    }

    fn operations_in(self, time: Duration) -> usize {
        (self.rate * time.as_secs_f64()) as usize
    }
}

/// The agents on one side, and what they have cost so far.
struct Agents {
    load: Paced,
    script: Arc<Script>,
    members: Vec<PacedAgent>,
    turns: Vec<Sample>,
}

struct PacedAgent {
    number: usize,
    token: Arc<str>,
    agent: Agent,
    tally: Tally,
}

impl Agents {
    async fn connect(
        load: Paced,
        fixture: &Fixture,
        side: &Side,
        operation: Operation,
    ) -> Result<Self> {
        let config_maps = format!("/api/v1/namespaces/{}/configmaps", fixture.namespace);
        for (name, len) in [("large", FORWARDED_DATA_BYTES), ("small", 100)] {
            let object =
                json!({ "metadata": { "name": name }, "data": { "data": "x".repeat(len) } });
            fixture.admin.send(Method::POST, &config_maps, Some(&object)).await?;
        }
        let tokens = fixture.tokens(load.agents)?;
        let agents = side.connect(tokens, "/version").await?;
        let members = agents.into_iter().zip(tokens.iter().cloned()).enumerate().map(
            |(number, (agent, token))| PacedAgent { number, token, agent, tally: Tally::default() },
        );
        let pools = fixture.custom_path("pools");
        Ok(Self {
            load,
            script: Arc::new(Script { operation, side: side.clone(), config_maps, pools }),
            members: members.collect(),
            turns: Vec::new(),
        })
    }

    /// Operations are numbered through the run, and dealt to the agents in order.
    async fn perform(&mut self, operations: Range<usize>, bar: &ProgressBar) -> Result<()> {
        let (Paced { agents, rate, .. }, first) = (self.load, operations.start);
        let work = async {
            let (started, mut tasks) = (Instant::now(), JoinSet::new());
            for mut member in self.members.drain(..) {
                let (script, bar, number) = (self.script.clone(), bar.clone(), member.number);
                let own = first + (number + agents - first % agents) % agents..operations.end;
                tasks.spawn(async move {
                    for n in own.step_by(agents) {
                        let due = started + Duration::from_secs_f64((n - first) as f64 / rate);
                        member.perform_at(due, &script).await;
                        bar.inc(1);
                    }
                    member
                });
            }
            Ok(tasks.join_all().await)
        };
        let (members, turn) = self.script.side.measure(work).await?;
        self.members = members;
        self.turns.push(turn);
        Ok(())
    }

    fn into_sample(self) -> Sample {
        let tallies = self.members.into_iter().map(|PacedAgent { agent, tally, .. }| Tally {
            retries: tally.retries + agent.retries,
            ..tally
        });
        let workload = format!("{}, {}/s", self.script.operation.name(), self.load.rate);
        let spent = self.turns.into_iter().reduce(Sample::followed_by).unwrap_or_default();
        spent.tallied(workload, tallies.collect())
    }
}

impl PacedAgent {
    async fn perform_at(&mut self, due: Instant, script: &Script) {
        // Time spent behind schedule counts. The timer's own lateness does not.
        let behind = Instant::now().saturating_duration_since(due);
        sleep_until(due).await;
        let sent_at = Instant::now();
        match script.perform(self).await {
            Ok(true) => self.tally.latencies.push(behind + sent_at.elapsed()),
            Ok(false) => self.tally.wrong += 1,
            Err(_) => self.tally.failed += 1,
        }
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
        PacedAgent { number, token, agent, tally }: &mut PacedAgent,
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
                    node(*number)
                );
                let body = agent.fetch(&Request::get(path)).await?;
                Ok(memchr::memmem::find_iter(&body, super::fixture::NAME_PREFIX).count() == 1)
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
