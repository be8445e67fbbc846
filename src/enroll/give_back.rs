//! Leaving: every enrolled pod is replaced by one that is not, and only then do the relays go.
//!
//! We delete the pods ourselves, as fast as each DaemonSet's own update strategy allows. Changing its
//! template would restart the other pods too, and an operator would undo it.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    Installation,
    api::{core_path, daemon_set_of, daemon_set_path, is_ready, is_terminating, text},
    installation::{ENROLLED, GIVING_BACK, PUBLISHED, SECRETS, is_giving_back},
    webhook::MAX_DECISION_TIME,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Installation {
    /// It can be run again after any failure, and goes on where it was.
    pub async fn give_back(&self, time_limit: Duration) -> Result<()> {
        let (namespace, published) = (&self.namespace, self.named("relay"));
        let unfinished = format!(
            "not every agent has been given back in {time_limit:?}, so nothing was removed, and the relays go on working. \
             See `kubectl get pods -A -l {ENROLLED}`, and mend any agent pod that is not ready. Then run the same \
             command again; on a large cluster, raise enroll.giveBackSeconds and Helm's --timeout. To stay enrolled \
             instead, run `kubectl -n {namespace} annotate configmap {published} {GIVING_BACK}-`"
        );
        timeout(time_limit, self.replace_enrolled_pods()).await.ok().context(unfinished)?;
        self.remove_relays().await
    }

    async fn replace_enrolled_pods(&self) {
        until("the webhook is stopped", async || self.stop_enrolling().await.map(|()| true)).await;
        // The webhook may have been deciding on a pod just then.
        sleep(MAX_DECISION_TIME + 2 * POLL_INTERVAL).await;
        until("no pod is enrolled", async || self.replace_some().await).await;
    }

    async fn stop_enrolling(&self) -> Result<()> {
        let path = self.published_path(&self.namespace);
        if let Some(mut published) = self.api.get(&path).await?.filter(|map| !is_giving_back(map)) {
            published["metadata"]["annotations"][GIVING_BACK] = "true".into();
            self.api.send(Method::PUT, &path, Some(&published)).await?;
        }
        Ok(())
    }

    /// Returns whether there were none left.
    async fn replace_some(&self) -> Result<bool> {
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for pod in self
            .api
            .list("/api/v1/pods", &[("labelSelector", &format!("{ENROLLED}={}", self.name))])
            .await?
        {
            // On a node that is down, it stays so until the node is back, and is then not started again.
            if !is_terminating(&pod) || self.is_on_a_ready_node(&pod).await? {
                let owner = (
                    text(&pod["metadata"]["namespace"]).to_owned(),
                    daemon_set_of(&pod).map(String::from),
                );
                by_owner.entry(owner).or_default().push(pod);
            }
        }
        let owners = by_owner
            .iter()
            .map(|((namespace, name), pods)| self.replace_all(namespace, name.as_deref(), pods));
        Ok(try_join_all(owners).await?.is_empty())
    }

    async fn replace_all(
        &self,
        namespace: &str,
        owner: Option<&str>,
        pods: &[Value],
    ) -> Result<()> {
        let owner = match owner {
            Some(name) => self.api.get(&daemon_set_path(namespace, name)).await?,
            None => None,
        };
        for batch in pods.chunks(owner.as_ref().map_or(1, pods_at_a_time)) {
            try_join_all(batch.iter().map(|pod| self.replace(namespace, pod, owner.is_some())))
                .await?;
        }
        Ok(())
    }

    /// Returns once the pod's successor is ready, unless the pod itself was not.
    async fn replace(&self, namespace: &str, pod: &Value, has_successor: bool) -> Result<()> {
        let (name, node) = (text(&pod["metadata"]["name"]), text(&pod["spec"]["nodeName"]));
        info!(namespace, pod = name, node, "giving back");
        let options = json!({ "preconditions": { "uid": pod["metadata"]["uid"] } });
        self.api.send(Method::DELETE, &core_path(namespace, "pods", name), Some(&options)).await?;
        if has_successor && is_ready(pod) {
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
