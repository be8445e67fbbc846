//! Leaving: every enrolled pod is replaced by one that is not, and only then do the relays go.
//!
//! We delete the pods ourselves, as fast as each DaemonSet's own update strategy allows. Changing its
//! template would restart the other pods too, and an operator would undo it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    Installation,
    api::{core_path, daemon_set_of, daemon_set_path, is_ready, is_terminating, text},
    installation::{ENROLLED, GIVING_BACK, PUBLISHED, SECRETS},
    webhook::MAX_DECISION_TIME,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A namespace, and the name of a DaemonSet in it. A pod may have lost its owner.
type Owner = (String, Option<String>);

impl Installation {
    /// It can be run again after any failure, and goes on where it was.
    pub async fn give_back(&self, time_limit: Duration) -> Result<()> {
        let (namespace, name, published) = (&self.namespace, &self.name, self.named("relay"));
        let unfinished = format!(
            "not every agent has been given back in {time_limit:?}, so nothing was removed, and the relays go on working. \
             See `kubectl get pods -A -l {ENROLLED}`, and mend any agent pod that is not ready. Then run the same \
             command again. If it needs more time, first run `kube-levee enroll --give-back --installation \
             {namespace}/{name}` yourself, which waits for an hour. To stay enrolled instead, run \
             `kubectl -n {namespace} annotate configmap {published} {GIVING_BACK}-`"
        );
        timeout(time_limit, self.replace_enrolled_pods()).await.ok().context(unfinished)?;
        self.remove_relays().await
    }

    async fn replace_enrolled_pods(&self) {
        until("the webhook is stopped", async || self.note_owners([]).await.map(|_| true)).await;
        // The webhook may have been deciding on a pod just then.
        sleep(MAX_DECISION_TIME + 2 * POLL_INTERVAL).await;
        until("no pod is enrolled", async || self.replace_some().await).await;
    }

    /// Stops the webhook, and returns every DaemonSet that this or an earlier attempt has found. They
    /// are kept in the annotation, so that a later attempt waits for the pods that this one started.
    async fn note_owners(&self, found: impl IntoIterator<Item = Owner>) -> Result<BTreeSet<Owner>> {
        let (path, mut owners) = (self.published_path(&self.namespace), BTreeSet::from_iter(found));
        if let Some(mut published) = self.api.get(&path).await? {
            let noted = &mut published["metadata"]["annotations"][GIVING_BACK];
            owners.extend(serde_json::from_str::<Vec<Owner>>(text(noted)).unwrap_or_default());
            let all = Value::from(serde_json::to_string(&owners)?);
            if std::mem::replace(noted, all.clone()) != all {
                self.api.send(Method::PUT, &path, Some(&published)).await?;
            }
        }
        Ok(owners)
    }

    /// Returns whether there were none left, and all their successors were ready.
    async fn replace_some(&self) -> Result<bool> {
        let selector = format!("{ENROLLED}={}", self.name);
        let mut by_owner = BTreeMap::<Owner, Vec<_>>::new();
        for pod in self.api.list("/api/v1/pods", &[("labelSelector", &selector)]).await? {
            // On a node that is down, it stays so until the node is back, and is then not started again.
            if !is_terminating(&pod) || self.is_on_a_ready_node(&pod).await? {
                let namespace = text(&pod["metadata"]["namespace"]).to_owned();
                by_owner
                    .entry((namespace, daemon_set_of(&pod).map(String::from)))
                    .or_default()
                    .push(pod);
            }
        }
        let owners = self.note_owners(Vec::from_iter(by_owner.keys().cloned())).await?;
        let replacements = owners
            .iter()
            .map(|owner| self.replace_all(owner, by_owner.remove(owner).unwrap_or_default()));
        Ok(try_join_all(replacements).await?.into_iter().all(|was_done| was_done))
    }

    async fn replace_all(&self, (namespace, name): &Owner, mut pods: Vec<Value>) -> Result<bool> {
        let owner = match name {
            Some(name) => self.api.get(&daemon_set_path(namespace, name)).await?,
            None => None,
        };
        let (allowed, unready) = match &owner {
            Some(owner) => (pods_at_a_time(owner), self.count_unready(namespace, owner).await?),
            None => (1, 0),
        };
        if allowed > unready {
            // An earlier attempt has disturbed those already.
            pods.sort_by_key(|pod| !is_terminating(pod));
            for batch in pods.chunks(allowed - unready) {
                try_join_all(batch.iter().map(|pod| self.replace(namespace, pod, owner.is_some())))
                    .await?;
            }
        }
        Ok(pods.is_empty() && unready == 0)
    }

    /// The pods of a DaemonSet that are not enrolled, and not ready although their nodes are.
    async fn count_unready(&self, namespace: &str, daemon_set: &Value) -> Result<usize> {
        if daemon_set["status"]["numberUnavailable"].is_null() {
            return Ok(0);
        }
        let labels =
            daemon_set["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let selector =
            String::from_iter(labels.map(|(key, value)| format!("{key}={},", text(value))))
                + "!"
                + ENROLLED;
        let query = [("labelSelector", &*selector), ("resourceVersion", "0")];
        let (name, mut unready) = (daemon_set["metadata"]["name"].as_str(), 0);
        for pod in self.api.list(&core_path(namespace, "pods", ""), &query).await? {
            if daemon_set_of(&pod) == name
                && !is_ready(&pod)
                && self.is_on_a_ready_node(&pod).await?
            {
                unready += 1;
            }
        }
        Ok(unready)
    }

    /// Returns once the pod's successor is ready, unless the pod itself was not.
    async fn replace(&self, namespace: &str, pod: &Value, has_successor: bool) -> Result<()> {
        let (name, node) = (text(&pod["metadata"]["name"]), text(&pod["spec"]["nodeName"]));
        info!(namespace, pod = name, node, "giving back");
        let options = json!({ "preconditions": { "uid": pod["metadata"]["uid"] } });
        self.api.send(Method::DELETE, &core_path(namespace, "pods", name), Some(&options)).await?;
        if has_successor && (is_ready(pod) || is_terminating(pod)) {
            let is_successor = |other: &Value| {
                daemon_set_of(other) == daemon_set_of(pod)
                    && is_ready(other)
                    && other["metadata"]["labels"][ENROLLED].is_null()
            };
            until("a pod's successor is ready", async || {
                let on_node = self
                    .api
                    .list(
                        &core_path(namespace, "pods", ""),
                        &[("fieldSelector", &format!("spec.nodeName={node}"))],
                    )
                    .await?;
                Ok(on_node.iter().any(is_successor) || !self.is_on_a_ready_node(pod).await?)
            })
            .await;
        }
        Ok(())
    }

    async fn is_on_a_ready_node(&self, pod: &Value) -> Result<bool> {
        let Some(name) = pod["spec"]["nodeName"].as_str() else { return Ok(false) };
        Ok(self.api.get(&format!("/api/v1/nodes/{name}")).await?.as_ref().is_some_and(is_ready))
    }

    /// Our own ConfigMap goes last, since its annotation keeps the others from being made again.
    async fn remove_relays(&self) -> Result<()> {
        let (own, name) = (
            self.published_path(&self.namespace),
            format!("metadata.name={}", self.named("relay")),
        );
        let published = self.api.list("/api/v1/configmaps", &[("fieldSelector", &name)]).await?;
        let published =
            published.iter().filter(|map| map["metadata"]["labels"][PUBLISHED] == *self.name);
        let others = published
            .map(|map| self.published_path(text(&map["metadata"]["namespace"])))
            .filter(|path| *path != own);
        let paths = [self.relays_path()]
            .into_iter()
            .chain(SECRETS.map(|part| self.secret_path(part)))
            .chain(others);
        for path in Vec::from_iter(paths.chain([own.clone()])) {
            self.api.send(Method::DELETE, &path, None).await?;
        }
        info!("every agent has been given back, and the relays are removed");
        Ok(())
    }
}

/// What the DaemonSet's rolling update would disturb at once.
pub(super) fn pods_at_a_time(daemon_set: &Value) -> usize {
    let (limit, pods) = (
        &daemon_set["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"],
        &daemon_set["status"]["desiredNumberScheduled"],
    );
    let percent =
        || text(limit).strip_suffix('%')?.parse::<u64>().ok()?.checked_mul(pods.as_u64()?);
    limit.as_u64().or_else(|| Some(percent()?.div_ceil(100))).unwrap_or(1).max(1) as usize
}

async fn until(what: &str, holds: impl AsyncFn() -> Result<bool>) {
    while !holds().await.unwrap_or_else(|error| (warn!("waiting until {what}: {error:#}"), false).1)
    {
        sleep(POLL_INTERVAL).await;
    }
}
