//! Where the agents' pods send their requests, for `status`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{ask_relays, probed_port, unenrolled};
use crate::enroll::{Installation, PodPorts, fleet::Fleet};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Census {
    pub on_a_replica: usize,
    pub fallen_back: usize,
    /// Their node's relay did not answer.
    pub unknown: usize,
    pub fallen_back_nodes: Vec<String>,
    pub not_enrolled: Vec<NotEnrolled>,
}

#[derive(Clone, Debug, Serialize)]
pub struct NotEnrolled {
    pub pod: String,
    pub why: String,
}

/// `None` without enrolment. A pod on the pod network is taken to be on a replica while one serves.
pub async fn take(
    installation: &Installation,
    ports: &PodPorts,
    a_replica_serves: bool,
) -> Result<Option<Census>> {
    let Some(settings) = installation.settings().await? else { return Ok(None) };
    let fleet = Fleet::list(installation).await?;
    let relays = installation.relays().await?.and_then(|relays| relays.spec);
    let port = relays.and_then(|relays| probed_port(&relays.template)).unwrap_or_default();
    // A relay's `/status` would have it try an apiserver, so this goes by its metrics.
    let answers = ask_relays(&fleet, |pod| async move {
        let metrics = ports.fetch(&pod, port, "/metrics").await?;
        let value = metrics.lines().find_map(|line| line.strip_prefix("levee_relay_fallback "));
        Ok(value.context("it is not a relay")? != "0")
    });
    let answers = answers.await.into_iter();
    let has_fallen_back: HashMap<String, bool> =
        answers.filter_map(|relay| Some((relay.pod.node, relay.answer.ok()?))).collect();

    let mut census = Census::default();
    let on_the_service = fleet.on_the_service().filter(|pod| !pod.is_terminating).count();
    if a_replica_serves {
        census.on_a_replica += on_the_service;
    } else {
        census.fallen_back += on_the_service;
    }
    for (node, host) in fleet.hosts() {
        let pods = host.enrolled.iter().filter(|pod| !pod.is_terminating).count();
        match has_fallen_back.get(&node.name) {
            Some(false) => census.on_a_replica += pods,
            Some(true) => {
                census.fallen_back += pods;
                census.fallen_back_nodes.push(node.name.clone());
            }
            None => census.unknown += pods,
        }
    }
    for one in unenrolled(installation, &settings, &fleet).await? {
        if one.is_an_agent() {
            census
                .not_enrolled
                .push(NotEnrolled { pod: one.pod.to_string(), why: one.explanation() });
        }
    }
    Ok(Some(census))
}
