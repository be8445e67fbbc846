//! Replacing enrolled pods, a step at a time.
//!
//! We delete the pods ourselves. Changing a DaemonSet's template would restart its other pods too,
//! and an operator would undo it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::ConfigMap};
use kube::{ResourceExt, api::PostParams, core::Selector};
use tracing::info;

use super::plan::{next_step, wait_for_orphan};
use crate::{
    enroll::{
        Installation,
        fleet::{Fleet, WatchedFleet},
        names::GIVING_BACK,
        state::PodState,
        watched::Watched,
    },
    upstream::client::OrCannot,
};

/// How many of the things that we wait for are named.
const MAX_NAMED: usize = 5;

/// A namespace, and the name of a DaemonSet in it. A pod may have lost its owner.
pub type Owner = (String, Option<String>);

pub struct Replacer<'a> {
    installation: &'a Installation,
    fleet: &'a WatchedFleet,
    /// All the pods of each DaemonSet, by its uid.
    pods: BTreeMap<String, Watched<PodState>>,
    last_logged: Option<String>,
}

impl<'a> Replacer<'a> {
    pub fn new(installation: &'a Installation, fleet: &'a WatchedFleet) -> Self {
        Self { installation, fleet, pods: BTreeMap::new(), last_logged: None }
    }

    /// Deletes the pods that may go now. Returns what is left to wait for, or `None` if nothing is.
    pub async fn step(&mut self, published: Option<ConfigMap>) -> Result<Option<String>> {
        let fleet = self.fleet.current()?;
        let found = fleet.enrolled().map(|pod| (pod.namespace.clone(), pod.daemon_set.clone()));
        let mut waits = Vec::new();
        for owner in self.remember_owners(published, found.collect()).await? {
            waits.extend(self.step_for(&owner, &fleet).await?);
        }
        let summary = summarise(waits);
        if self.last_logged.as_ref() != Some(&summary) {
            match &*summary {
                "" => info!("no pod is enrolled any more"),
                _ => info!("waiting for {summary}"),
            }
            self.last_logged = Some(summary.clone());
        }
        Ok(Some(summary).filter(|summary| !summary.is_empty()))
    }

    /// Adds the DaemonSets that an earlier step or attempt has found. They are kept in the annotation,
    /// so that whoever finishes the job also waits for the last successors. Until Calico's has run,
    /// the CNI plugin on its node still uses the relay.
    async fn remember_owners(
        &self,
        published: Option<ConfigMap>,
        mut owners: BTreeSet<Owner>,
    ) -> Result<BTreeSet<Owner>> {
        let Some(mut published) = published else { return Ok(owners) };
        let noted = published.annotations().get(GIVING_BACK).map_or("", String::as_str);
        let noted = owners_in(noted);
        if owners.is_subset(&noted) {
            return Ok(noted);
        }
        owners.extend(noted);
        published.annotations_mut().insert(GIVING_BACK.into(), serde_json::to_string(&owners)?);
        let api = self.installation.own::<ConfigMap>();
        let written = api.replace(&published.name_any(), &PostParams::default(), &published).await;
        written.or_cannot("note the agents' DaemonSets")?;
        Ok(owners)
    }

    async fn step_for(&mut self, (namespace, name): &Owner, fleet: &Fleet) -> Result<Vec<String>> {
        let installation = self.installation;
        let is_own = |pod: &PodState| pod.namespace == *namespace && pod.daemon_set == *name;
        let daemon_set: Option<DaemonSet> = match name {
            Some(name) => installation.get(namespace, name).await?,
            None => None,
        };
        let Some(daemon_set) = daemon_set else {
            let orphans = fleet.enrolled().filter(|pod| is_own(pod));
            let left = orphans.filter(|pod| !pod.is_terminating || fleet.is_alive(&pod.node));
            return Ok(left.map(|pod| wait_for_orphan(pod)).collect());
        };
        let selector = daemon_set.spec.clone().unwrap_or_default().selector;
        let selector = Selector::try_from(selector)?.to_string();
        let start = || Watched::start(installation.api_in(namespace), &selector, PodState::of);
        let watched = self.pods.entry(daemon_set.uid().unwrap_or_default()).or_insert_with(start);
        let Ok(mut pods) = watched.current() else {
            return Ok(vec![format!(
                "a list of the pods of {namespace}/{}",
                daemon_set.name_any()
            )]);
        };
        pods.retain(|pod| is_own(pod));

        let step = next_step(&daemon_set, &pods, fleet, SystemTime::now());
        let deletions = step.delete.iter().map(async |pod| {
            if installation.delete_pod(pod).await? {
                info!(%pod, "giving back");
            }
            anyhow::Ok(())
        });
        try_join_all(deletions).await?;
        Ok(step.waits_for)
    }
}

/// An operator may have written anything into the annotation.
pub fn owners_in(annotation: &str) -> BTreeSet<Owner> {
    serde_json::from_str(annotation).unwrap_or_default()
}

fn summarise(mut waits: Vec<String>) -> String {
    if waits.len() > MAX_NAMED {
        let more = waits.split_off(MAX_NAMED).len();
        waits.push(format!("{more} more"));
    }
    waits.join("; ")
}
