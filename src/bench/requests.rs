//! Agents make short requests at a steady rate.

use std::{ops::Range, sync::Arc, time::Duration};

use anyhow::Result;
use indicatif::ProgressBar;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub use super::operations::Operation;
use super::{
    AgentTally, Fixture, Sample, Side,
    operations::{OperationScript, SimulatedNode},
    progress,
};

const TURN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub struct Paced {
    pub agents: usize,
    /// Operations a second, of all agents together.
    pub rate: f64,
    pub duration: Duration,
}

impl Paced {
    pub async fn run(self, fixture: &Fixture, side: &Side, operation: Operation) -> Result<Sample> {
        self.run_after(Duration::ZERO, fixture, side, operation).await
    }

    /// The same load runs for `warm_up` first, unmeasured, so that the proxy has adapted to it.
    pub async fn run_after(
        self,
        warm_up: Duration,
        fixture: &Fixture,
        side: &Side,
        operation: Operation,
    ) -> Result<Sample> {
        let mut agents = Agents::connect(self, fixture, side, operation).await?;
        let first = self.operations_in(warm_up);
        let end = self.operations_in(warm_up + self.duration);
        let bar = progress(&side.name, "requesting", end);
        agents.perform(0..first, &bar).await?;
        agents.forget_results();
        agents.perform(first..end, &bar).await?;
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
        let total = self.operations_in(self.duration);
        let turn = ((self.rate * TURN.as_secs_f64()) as usize).max(1);
        let bar = progress("in turns", "requesting", total * sides.len());
        for first in (0..total).step_by(turn) {
            for agents in &mut groups {
                agents.perform(first..total.min(first + turn), &bar).await?;
            }
        }
        Ok(groups.into_iter().map(Agents::into_sample).collect())
    }

    fn operations_in(self, time: Duration) -> usize {
        (self.rate * time.as_secs_f64()).round() as usize
    }
}

/// The agents on one side, and what they have cost so far.
struct Agents {
    load: Paced,
    script: Arc<OperationScript>,
    nodes: Vec<SimulatedNode>,
    turns: Vec<Sample>,
}

impl Agents {
    async fn connect(
        load: Paced,
        fixture: &Fixture,
        side: &Side,
        operation: Operation,
    ) -> Result<Self> {
        let tokens = fixture.tokens(load.agents)?;
        let connected = if operation.keeps_a_connection() { tokens } else { &[] };
        let mut connections = side.connect(connected).await?.into_iter();
        let nodes = tokens.iter().cloned().enumerate().map(|(number, token)| SimulatedNode {
            number,
            token,
            connection: connections.next(),
            tally: AgentTally::default(),
        });
        let script = Arc::new(OperationScript::prepare(fixture, side, operation).await?);
        Ok(Self { load, script, nodes: nodes.collect(), turns: Vec::new() })
    }

    /// Operations are numbered through the run, and dealt to the agents in order.
    async fn perform(&mut self, operations: Range<usize>, bar: &ProgressBar) -> Result<()> {
        let Paced { agents, rate, .. } = self.load;
        let first = operations.start;
        let work = async {
            let started = Instant::now();
            let mut tasks = JoinSet::new();
            for mut node in self.nodes.drain(..) {
                let script = self.script.clone();
                let bar = bar.clone();
                // Operation `n` belongs to the agent whose number is `n % agents`.
                let until_its_turn = (node.number + agents - first % agents) % agents;
                let own = first + until_its_turn..operations.end;
                tasks.spawn(async move {
                    for n in own.step_by(agents) {
                        let due = started + Duration::from_secs_f64((n - first) as f64 / rate);
                        perform_at(due, &script, &mut node).await;
                        bar.inc(1);
                    }
                    node
                });
            }
            Ok(tasks.join_all().await)
        };
        let (nodes, turn) = self.script.side.measure(work).await?;
        self.nodes = nodes;
        self.turns.push(turn);
        Ok(())
    }

    /// Forgets the warm-up, except for its faults, which still count.
    fn forget_results(&mut self) {
        self.turns.clear();
        for SimulatedNode { tally, .. } in &mut self.nodes {
            *tally =
                AgentTally { failed: tally.failed, wrong: tally.wrong, ..AgentTally::default() };
        }
    }

    fn into_sample(self) -> Sample {
        let workload = format!("{}, {}/s", self.script.operation.name(), self.load.rate);
        let spent = self.turns.into_iter().reduce(Sample::followed_by).unwrap_or_default();
        spent.tallied(workload, self.nodes.into_iter().map(|node| node.tally).collect())
    }
}

async fn perform_at(due: Instant, script: &OperationScript, node: &mut SimulatedNode) {
    // Time spent behind schedule counts. The timer's own lateness does not.
    let behind = Instant::now().saturating_duration_since(due);
    sleep_until(due).await;
    let sent_at = Instant::now();
    match script.perform(node).await {
        Ok(true) => node.tally.latencies.push(behind + sent_at.elapsed()),
        Ok(false) => node.tally.wrong += 1,
        Err(_) => node.tally.failed += 1,
    }
}
