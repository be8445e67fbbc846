//! Whether to enrol a pod. A wrong yes can leave a node without a network, so any doubt means no.

use std::time::{Duration, SystemTime};

use anyhow::anyhow;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Installation,
    api::{core_path, daemon_set_of, daemon_set_path, is_ready, is_terminating, items, text},
    installation::{OPT_IN, RELAY, Settings, is_giving_back},
    kube_proxy::{self, Files},
    pod,
};
use crate::api::resource::is_dns_subdomain;

/// On an older node, a relay that is still not ready is stuck.
const NEW_NODE_AGE: Duration = Duration::from_secs(300);

/// Why a pod is left as it is.
#[derive(Debug, thiserror::Error)]
pub enum Skip {
    #[error("enrolment is turned off")]
    TurnedOff,
    #[error("agents are being given back")]
    GivingBack,
    #[error("its service account is in no chosen preset")]
    OtherAccount,
    #[error("it is not a DaemonSet's pod on the host network")]
    NotAnAgent,
    #[error("it or its DaemonSet has the annotation {OPT_IN}: \"false\"")]
    OptedOut,
    #[error("its node does not match enroll.nodeSelector")]
    NodeNotChosen,
    #[error("its node does not run Linux")]
    NotLinux,
    #[error("the relay on its node is failing")]
    RelayFailing,
    #[error("the relay on its node is not ready yet")]
    RelayUnproven,
    #[error("our CA is not yet published in its namespace")]
    NoBundle,
    #[error("it does not mount its service account in the usual way")]
    OtherCredentials,
    #[error("it finds the apiserver through {0}")]
    OwnAddress(String),
    #[error("kube-proxy is started by a shell or another program")]
    Wrapped,
    #[error("kube-proxy's kubeconfig is not a plain file of a ConfigMap")]
    KubeconfigUnreadable,
    #[error("kube-proxy's kubeconfig does not simply use the pod's token and CA")]
    KubeconfigUnusual,
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

impl Installation {
    /// The spec that a pod has once it is enrolled.
    pub(super) async fn enrolled_spec(&self, namespace: &str, pod: &Value) -> Result<Value, Skip> {
        let (settings, spec) = (self.settings().await?.ok_or(Skip::TurnedOff)?, &pod["spec"]);
        if !settings
            .accounts()
            .any(|account| account == (namespace, text(&spec["serviceAccountName"])))
        {
            return Err(Skip::OtherAccount);
        }
        // These names go into paths.
        let names = daemon_set_of(pod)
            .zip(pod::node_of(spec))
            .filter(|(owner, node)| is_dns_subdomain(owner) && is_dns_subdomain(node));
        let (owner, node) =
            names.filter(|_| spec["hostNetwork"] == true).ok_or(Skip::NotAnAgent)?;
        let owner =
            self.api.get(&daemon_set_path(namespace, owner)).await?.ok_or(Skip::NotAnAgent)?;
        if [pod, &owner].iter().any(|object| object["metadata"]["annotations"][OPT_IN] == "false") {
            return Err(Skip::OptedOut);
        }
        self.check_published(namespace).await?;
        self.check_node(node, &settings).await?;

        let mut enrolled = pod::redirect(spec, &self.named("relay"))?;
        if spec["serviceAccountName"] == "kube-proxy" {
            kube_proxy::redirect(&mut enrolled, &self.config_maps_of(namespace, spec).await?)?;
        }
        Ok(enrolled)
    }

    async fn check_published(&self, namespace: &str) -> Result<(), Skip> {
        for namespace in [&self.namespace, namespace] {
            if is_giving_back(
                &self.api.get(&self.published_path(namespace)).await?.ok_or(Skip::NoBundle)?,
            ) {
                return Err(Skip::GivingBack);
            }
        }
        Ok(())
    }

    async fn check_node(&self, name: &str, settings: &Settings) -> Result<(), Skip> {
        let node = self
            .api
            .get(&format!("/api/v1/nodes/{name}"))
            .await?
            .ok_or(anyhow!("its node is gone"))?;
        if !settings
            .node_selector
            .iter()
            .all(|(key, value)| node["metadata"]["labels"][key] == *value)
        {
            return Err(Skip::NodeNotChosen);
        }
        let relays =
            self.api.get(&self.relays_path()).await?.filter(|relays| !is_terminating(relays));
        let (labels, fields) = (format!("{RELAY}={}", self.name), format!("spec.nodeName={name}"));
        let query =
            [("labelSelector", &*labels), ("fieldSelector", &fields), ("resourceVersion", "0")];
        let own = self.api.list(&core_path(&self.namespace, "pods", ""), &query).await?;
        can_run_relay(&node, &relays.ok_or(Skip::TurnedOff)?, &own, SystemTime::now())
    }

    async fn config_maps_of(&self, namespace: &str, spec: &Value) -> anyhow::Result<Files> {
        let mut files = Files::new();
        let names = items(&spec["volumes"]).map(|volume| text(&volume["configMap"]["name"]));
        for name in names.filter(|name| is_dns_subdomain(name)).take(8) {
            let found = self.api.get(&core_path(namespace, "configmaps", name)).await?;
            files.insert(name.into(), found.unwrap_or_default()["data"].take());
        }
        Ok(files)
    }
}

/// `relays` is their DaemonSet, and `own` its pods on this node. On a new node, an agent's pod and the
/// relay's are made together, so we go by whether the relay has worked elsewhere.
pub(super) fn can_run_relay(
    node: &Value,
    relays: &Value,
    own: &[Value],
    now: SystemTime,
) -> Result<(), Skip> {
    let is_new = Time::deserialize(&node["metadata"]["creationTimestamp"])
        .is_ok_and(|created| now < SystemTime::from(created.0) + NEW_NODE_AGE);
    let label = |key: &str| text(&node["metadata"]["labels"][key]);
    let own = own.iter().filter(|pod| !is_terminating(pod));
    // The image may have been built for one architecture only. It does run on ours.
    let our_architecture =
        std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    match () {
        () if label("kubernetes.io/os") != "linux" => Err(Skip::NotLinux),
        () if own.clone().any(is_ready) => Ok(()),
        () if !own.clone().all(is_starting) => Err(Skip::RelayFailing),
        () if is_new
            && relays["status"]["numberReady"].as_u64() > Some(0)
            && label("kubernetes.io/arch") == our_architecture =>
        {
            Ok(())
        }
        () => Err(Skip::RelayUnproven),
    }
}

/// Nothing has gone wrong so far, and it has not run yet: one that runs and is not ready may be cut off.
fn is_starting(pod: &Value) -> bool {
    let is_unschedulable =
        items(&pod["status"]["conditions"]).any(|condition| condition["reason"] == "Unschedulable");
    let is_being_created = |status: &Value| {
        status["state"]["waiting"]["reason"] == "ContainerCreating" && status["restartCount"] == 0
    };
    pod["status"]["phase"] == "Pending"
        && !is_unschedulable
        && items(&pod["status"]["containerStatuses"]).all(is_being_created)
}
