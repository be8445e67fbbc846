//! How far enrolment has got, for `doctor`.

use std::collections::BTreeMap;

use anyhow::Result;
use http::Method;
use serde_json::json;

use super::{
    Api, Installation,
    api::{core_path, is_terminating, text},
    installation::{ENROLLED, RELAY, WEBHOOK_CHECK},
};

/// Each takes a few requests.
const MAX_EXPLAINED: usize = 200;

#[derive(Debug, Default)]
pub struct Survey {
    /// If not, its relays are left over from a rollback or a removal without hooks.
    pub is_turned_on: bool,
    pub relays_ready: u64,
    pub relays_wanted: u64,
    pub enrolled: usize,
    /// The names of the other agent pods, by why they are not enrolled.
    pub others: BTreeMap<String, Vec<String>>,
    pub webhook_is_reached: bool,
}

impl Installation {
    /// Those whose relays exist. It is empty if we may not look.
    pub async fn find_all(api: &Api) -> Vec<Self> {
        let relays = api
            .list("/apis/apps/v1/daemonsets", &[("labelSelector", RELAY)])
            .await
            .unwrap_or_default();
        let metadata = relays.iter().map(|relays| &relays["metadata"]);
        metadata
            .map(|found| Self {
                api: api.clone(),
                namespace: text(&found["namespace"]).into(),
                name: text(&found["labels"][RELAY]).into(),
            })
            .collect()
    }

    pub async fn survey(&self) -> Result<Survey> {
        let (settings, relays) =
            (self.settings().await?, self.api.get(&self.relays_path()).await?.unwrap_or_default());
        let count = |key: &str| relays["status"][key].as_u64().unwrap_or(0);
        let enrolled = self
            .api
            .list("/api/v1/pods", &[("labelSelector", &format!("{ENROLLED}={}", self.name))])
            .await?;
        let mut survey = Survey {
            is_turned_on: settings.is_some(),
            relays_ready: count("numberReady"),
            relays_wanted: count("desiredNumberScheduled"),
            enrolled: enrolled.iter().filter(|pod| !is_terminating(pod)).count(),
            webhook_is_reached: self.webhook_is_reached().await?,
            others: BTreeMap::new(),
        };
        let mut explained = 0;
        for (namespace, account) in settings.unwrap_or_default().accounts() {
            let (labels, fields) =
                (format!("!{ENROLLED}"), format!("spec.serviceAccountName={account}"));
            let pods = self
                .api
                .list(
                    &core_path(namespace, "pods", ""),
                    &[("labelSelector", &labels), ("fieldSelector", &fields)],
                )
                .await?;
            for pod in pods.iter().filter(|pod| !is_terminating(pod)) {
                explained += 1;
                let why = match explained <= MAX_EXPLAINED {
                    true => self.enrolled_spec(namespace, pod).await.map_or_else(
                        |why| why.to_string(),
                        |_| "it started before the webhook could enrol it".into(),
                    ),
                    false => format!("only the first {MAX_EXPLAINED} were looked at"),
                };
                survey
                    .others
                    .entry(why)
                    .or_default()
                    .push(format!("{namespace}/{}", text(&pod["metadata"]["name"])));
            }
        }
        Ok(survey)
    }

    /// The apiserver ignores a webhook that it cannot reach, so only a change shows that it did.
    async fn webhook_is_reached(&self) -> Result<bool> {
        let check = json!({ "metadata": { "generateName": self.named("check-"), "labels": { WEBHOOK_CHECK: self.name } } });
        let path = format!("{}?dryRun=All", core_path(&self.namespace, "configmaps", ""));
        Ok(self
            .api
            .send(Method::POST, &path, Some(&check))
            .await?
            .is_some_and(|made| made["data"]["reached"] == "true"))
    }
}
