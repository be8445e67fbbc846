//! `kube-levee status`: what the replicas save and how they are, as one view.

mod render;

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    replicas::{Fetched, HOW_THEY_ARE_FOUND, ReplicaFlags, Replicas},
    table::{clear_screen, harmless_json},
};
use crate::{
    enroll::{
        Installation, PodPorts,
        survey::census::{self, Census},
    },
    traffic::Saving,
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

/// A census asks every relay through the apiserver.
const CENSUS_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Debug, clap::Args)]
#[command(after_help = HOW_THEY_ARE_FOUND)]
pub struct Args {
    #[command(flatten)]
    replicas: ReplicaFlags,

    /// Print JSON rather than tables
    #[arg(long)]
    json: bool,

    /// Print it again every two seconds
    #[arg(long, short)]
    watch: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Overview {
    saving: Saving,
    /// The `/status` of each replica that answered.
    replicas: Vec<Value>,
    /// What could not be found out, and why.
    problems: Vec<String>,
    /// One for each installation that enrols pods.
    agents: Vec<Census>,
    agents_age_seconds: u64,
}

/// It is kept for a while, or until the replicas have all gone or come back.
struct AgentCount {
    agents: Result<Vec<Census>>,
    a_replica_served: bool,
    at: Instant,
}

pub async fn run(args: Args) -> Result<()> {
    let source = Replicas::find(&args.replicas).await?;
    let is_one_url = matches!(&source, Replicas::Urls(urls) if urls.len() == 1);
    let mut count: Option<AgentCount> = None;
    loop {
        let mut overview = Overview::of(&source).await;
        let a_replica_serves = overview.replicas.iter().any(serves);
        count.take_if(|count| {
            count.a_replica_served != a_replica_serves || count.at.elapsed() > CENSUS_INTERVAL
        });
        let count = match &count {
            Some(count) => count,
            None => count.insert(AgentCount {
                agents: count_agents(&source, a_replica_serves).await,
                a_replica_served: a_replica_serves,
                at: Instant::now(),
            }),
        };
        match &count.agents {
            Ok(agents) => overview.agents = agents.clone(),
            Err(error) => overview.problems.push(format!("cannot count the agents: {error:#}")),
        }
        overview.agents_age_seconds = count.at.elapsed().as_secs();
        ensure!(
            !overview.replicas.is_empty() || !overview.agents.is_empty(),
            "no replica answered; is the proxy running, and is --admin right? {}",
            overview.problems.join("; ")
        );
        let text = match &overview.replicas[..] {
            // Scripts read one replica's status from the top level.
            [replica] if args.json && is_one_url => harmless_json(replica),
            _ if args.json => harmless_json(&json!(overview)),
            _ if args.watch => format!("{}{}", clear_screen(), render::overview(&overview)?),
            _ => render::overview(&overview)?,
        };
        writeln!(io::stdout(), "{text}")?;
        if !args.watch {
            return Ok(());
        }
        sleep(REFRESH_INTERVAL).await;
    }
}

impl Overview {
    async fn of(source: &Replicas) -> Self {
        let mut overview = Self::default();
        let answers = source.fetch_all("/status").await.unwrap_or_else(|error| {
            overview.problems.push(format!("{error:#}"));
            Vec::new()
        });
        for Fetched { name, text } in answers {
            match text.and_then(|text| parse_status(&text)) {
                Ok(mut status) => {
                    status.insert("source".into(), name.into());
                    overview.replicas.push(status.into());
                }
                Err(error) => overview.problems.push(format!("{error:#}")),
            }
        }
        // An observer saves nothing, and a replica of an earlier release does not say.
        let caches = overview.replicas.iter().filter(|status| status["observed"].is_null());
        let savings = caches.map(|status| Saving::deserialize(&status["saving"]));
        overview.saving = Saving::sum(savings.flatten().collect());
        overview
    }
}

fn parse_status(text: &str) -> Result<serde_json::Map<String, Value>> {
    serde_json::from_str(text).context("that is not kube-levee's admin port; fix --admin")
}

fn serves(status: &Value) -> bool {
    status["state"] == "ready" && status["switchedOff"] != true
}

async fn count_agents(source: &Replicas, a_replica_serves: bool) -> Result<Vec<Census>> {
    let Replicas::Pods { client, namespace } = source else { return Ok(Vec::new()) };
    let installations = Installation::find_all(client, namespace.as_deref()).await?;
    let ports = PodPorts::Forwarded(client.clone());
    let mut all = Vec::new();
    for installation in installations.context("you may not list Deployments")? {
        all.extend(census::take(&installation, &ports, a_replica_serves).await?);
    }
    Ok(all)
}
