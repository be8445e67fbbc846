//! One release of the chart: the names of its objects, and its settings.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::api::{Api, core_path, daemon_set_path, text};

/// Enrolled pods have this in their spec for as long as they live, so it cannot be a setting.
pub const RELAY_HOST: &str = "127.0.0.1";
pub const RELAY_PORT: &str = "7442";

/// A label of enrolled pods, of relays, and of what we publish. Each has the installation's name.
pub const ENROLLED: &str = "kube-levee.io/enrolled";
pub const RELAY: &str = "kube-levee.io/relay";
pub const PUBLISHED: &str = "kube-levee.io/published";

/// An annotation. With `false`, a pod or a DaemonSet opts out.
pub const OPT_IN: &str = "kube-levee.io/enroll";

/// An annotation of the published ConfigMap. While it is there, no pod is enrolled.
pub const GIVING_BACK: &str = "kube-levee.io/giving-back";

/// A label of a ConfigMap, whose dry run shows whether the apiserver reaches the webhook.
pub const WEBHOOK_CHECK: &str = "kube-levee.io/webhook-check";

/// Each follows the installation's name in that of a Secret.
pub const SECRETS: [&str; 3] = ["ca", "relay-tls", "replica-tls"];

#[derive(Clone)]
pub struct Installation {
    pub api: Api,
    pub namespace: String,
    pub name: String,
}

/// The chart writes them into a ConfigMap, where `doctor` can read them too.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    /// `NAMESPACE:NAME`
    pub accounts: Vec<String>,
    pub node_selector: BTreeMap<String, String>,
    /// Empty for the addresses behind the `kubernetes` Service.
    pub upstreams: Vec<String>,
    /// The label selector of the replicas' pods.
    pub replica_selector: String,
}

impl Settings {
    pub fn accounts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.accounts.iter().filter_map(|account| account.split_once(':'))
    }
}

impl Installation {
    pub(super) fn named(&self, part: &str) -> String {
        format!("{}-{part}", self.name)
    }

    pub(super) fn secret_path(&self, part: &str) -> String {
        core_path(&self.namespace, "secrets", &self.named(part))
    }

    /// The ConfigMap that we publish in each agent's namespace, and with the addresses too in our own.
    pub(super) fn published_path(&self, namespace: &str) -> String {
        core_path(namespace, "configmaps", &self.named("relay"))
    }

    pub(super) fn relays_path(&self) -> String {
        daemon_set_path(&self.namespace, &self.named("relay"))
    }

    /// `None` if enrolment is turned off.
    pub(super) async fn settings(&self) -> Result<Option<Settings>> {
        let path = core_path(&self.namespace, "configmaps", &self.named("enroll"));
        let parse = |map: Value| serde_json::from_str(text(&map["data"]["settings.json"]));
        self.api.get(&path).await?.map(parse).transpose().with_context(|| path.clone())
    }
}

pub fn is_giving_back(published: &Value) -> bool {
    !published["metadata"]["annotations"][GIVING_BACK].is_null()
}
