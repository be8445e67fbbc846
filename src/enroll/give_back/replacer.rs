//! Replacing enrolled pods, a step at a time.
//!
//! We take the pods away ourselves. Changing a workload's template would restart its other pods too,
//! and an operator would undo it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::PostParams, core::Selector};
use tracing::info;

use super::{
    plan::{next_step, wait_for_orphan},
    removal::{Rights, take_away},
};
use crate::{
    enroll::{
        Installation,
        fleet::{Fleet, WatchedFleet},
        names::GIVING_BACK,
        state::PodState,
        watched::Watched,
        workload::WorkloadName,
    },
    upstream::client::OrCannot,
};

/// How many of the things that we wait for are named.
const MAX_NAMED: usize = 5;

/// A namespace, and the name of a workload in it. A pod may have lost its owner.
pub type Owner = (String, Option<WorkloadName>);

pub struct Replacer<'a> {
    installation: &'a Installation,
    fleet: &'a WatchedFleet,
    rights: Rights,
    /// All the pods of each workload, by its uid.
    pods: BTreeMap<String, Watched<PodState>>,
    last_logged: Option<String>,
}

impl<'a> Replacer<'a> {
    pub fn new(installation: &'a Installation, fleet: &'a WatchedFleet, rights: Rights) -> Self {
        Self { installation, fleet, rights, pods: BTreeMap::new(), last_logged: None }
    }

    /// Deletes the pods that may go now. Returns what is left to wait for, or `None` if nothing is.
    pub async fn step(&mut self, published: Option<ConfigMap>) -> Result<Option<String>> {
        let fleet = self.fleet.current()?;
        let found = fleet.enrolled().map(|pod| (pod.namespace.clone(), pod.workload.clone()));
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

    /// Adds the workloads that an earlier step or attempt has found. They are kept in the annotation,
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
        written.or_cannot("note the agents' workloads")?;
        Ok(owners)
    }

    async fn step_for(&mut self, (namespace, name): &Owner, fleet: &Fleet) -> Result<Vec<String>> {
        let installation = self.installation;
        let is_own = |pod: &PodState| pod.namespace == *namespace && pod.workload == *name;
        let workload = match name {
            Some(name) => name.get(installation, namespace).await?,
            None => None,
        };
        let Some(workload) = workload else {
            let orphans = fleet.enrolled().filter(|pod| is_own(pod));
            let left = orphans.filter(|pod| !pod.is_terminating || fleet.is_alive(&pod.node));
            return Ok(left.map(|pod| wait_for_orphan(pod)).collect());
        };
        let selector = Selector::try_from(workload.selector.clone())?.to_string();
        let start = || Watched::start(installation.api_in(namespace), &selector, PodState::of);
        let uid = workload.metadata.uid.clone().unwrap_or_default();
        let Ok(mut pods) = self.pods.entry(uid).or_insert_with(start).current() else {
            return Ok(vec![format!("a list of the pods of {workload}")]);
        };
        pods.retain(|pod| is_own(pod));

        let step = next_step(&workload, &pods, fleet, SystemTime::now());
        let removals = step.delete.iter().map(|pod| take_away(installation, pod, self.rights));
        let hindrances = try_join_all(removals).await?;
        Ok(hindrances.into_iter().flatten().chain(step.waits_for).collect())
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
