//! A DaemonSet's pods start. Each lists and then watches its node's pods, all namespaces and all services.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use futures_util::{StreamExt, stream};
use http::Method;
use tokio::time::Instant;

use super::{
    AgentTally, Fixture, ObjectKind, Population, Sample, Side,
    agent::{Agent, AgentRequest},
    fixture::node,
    progress,
};
use crate::api::list::Page;

#[derive(Clone, Copy, Debug)]
pub struct Rollout {
    pub agents: usize,
    /// How many agents start at a time, as `maxUnavailable` sets it.
    pub at_once: usize,
}

/// What one informer reads.
#[derive(Clone)]
struct InformedCollection {
    path: &'static str,
    field_selector: String,
    /// How many objects its list must hold.
    count: usize,
}

impl Rollout {
    /// The agents must be allowed to list and watch throughout the cluster.
    pub async fn run(self, fixture: &Fixture, side: &Side, pods: &Population) -> Result<Sample> {
        let is_one_each = pods.kind == ObjectKind::NodePods && pods.count >= self.agents;
        ensure!(is_one_each, "a rollout needs a pod on each agent's node");
        let tokens = fixture.tokens(self.agents)?;
        let namespaces = InformedCollection::whole(fixture, "/api/v1/namespaces").await?;
        let services = InformedCollection::whole(fixture, "/api/v1/services").await?;

        let bar = progress(&side.name, "starting", self.agents);
        let start = async |number: usize| {
            let own_pods = InformedCollection {
                path: "/api/v1/pods",
                field_selector: format!("spec.nodeName%3D{}", node(number)),
                count: 1,
            };
            let collections = [own_pods, namespaces.clone(), services.clone()];
            let mut tally = AgentTally::default();
            let agent = start_agent(side, &tokens[number], &collections, &mut tally).await;
            tally.failed += u64::from(agent.is_err());
            bar.inc(1);
            // The connection stays open, so that closing it is not measured.
            (tally, agent)
        };
        let starts = stream::iter(0..self.agents).map(start).buffer_unordered(self.at_once);
        let (started, sample) =
            side.measure(async { Ok(starts.collect::<Vec<_>>().await) }).await?;

        let workload =
            format!("rollout, {} namespaces, {} services", namespaces.count, services.count);
        let tallies = started.into_iter().map(|(tally, _)| tally).collect();
        Ok(sample.tallied(workload, tallies))
    }
}

async fn start_agent(
    side: &Side,
    token: &str,
    collections: &[InformedCollection],
    tally: &mut AgentTally,
) -> Result<Agent> {
    let started = Instant::now();
    let mut agent = side.connect_one(token).await?;
    for collection in collections {
        collection.list_and_watch(&mut agent, tally).await?;
    }
    tally.retries = agent.retries;
    tally.latencies.push(started.elapsed());
    Ok(agent)
}

impl InformedCollection {
    async fn whole(fixture: &Fixture, path: &'static str) -> Result<Self> {
        let list = fixture.admin.call(Method::GET, path, None).await?;
        let items = list["items"].as_array().with_context(|| format!("{path} has no items"))?;
        Ok(Self { path, field_selector: String::new(), count: items.len() })
    }

    /// It reads as client-go does: in protobuf and at revision `0`, which costs the apiserver least.
    async fn list_and_watch(&self, agent: &mut Agent, tally: &mut AgentTally) -> Result<()> {
        let mut body = Vec::new();
        let list = self.request("resourceVersion=0&limit=500");
        let head = agent.stream(&list, |_, data| body.extend_from_slice(data)).await?;
        ensure!(head.status == 200, "a list got {}", head.status);
        tally.hits += u64::from(head.hit);
        tally.bytes += body.len() as u64;
        if head.gzip {
            let mut plain = Vec::new();
            GzDecoder::new(&body[..]).read_to_end(&mut plain)?;
            body = plain;
        }
        let page = Page::parse(ObjectKind::Pods.encoding(), &body)?;
        tally.wrong += u64::from(page.items.len() != self.count);

        let query =
            format!("watch=true&allowWatchBookmarks=true&resourceVersion={}", page.revision);
        let head = agent.open_watch(&self.request(&query)).await?;
        ensure!(head.status == 200, "a watch got {}", head.status);
        tally.hits += u64::from(head.hit);
        Ok(())
    }

    fn request(&self, query: &str) -> AgentRequest {
        let path = format!("{}?fieldSelector={}&{query}", self.path, self.field_selector);
        AgentRequest { accept: ObjectKind::Pods.accept(), gzip: true, ..AgentRequest::get(path) }
    }
}
