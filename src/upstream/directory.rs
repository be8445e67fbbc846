//! The addresses of the replicas and the apiservers, as `kube-levee enroll` publishes them.
//!
//! They reach each pod as a file of a ConfigMap, so nobody needs DNS or a Service to start. During an
//! upgrade, an older program reads what a newer one wrote: keys may be added, and never changed.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Target;
use crate::tls::files;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    pub replicas: Vec<Replica>,
    pub apiservers: Vec<PublishedApiserver>,
    /// Those of the apiservers that have left their Service, perhaps only to restart.
    #[serde(default)]
    pub departed: Vec<SocketAddr>,
    /// Where `doctor` can ask `kube-levee enroll` for its findings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enroll: Option<SocketAddr>,
    /// The ClusterIP that enrolled pods on the pod network have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Replica {
    /// Its node's name, which outlasts its pod.
    pub name: String,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PublishedApiserver {
    /// Its certificate must have this host.
    pub url: String,
    /// Without it, the host is resolved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
}

impl Directory {
    /// The ConfigMap's keys.
    pub const ENDPOINTS: &str = "endpoints.json";
    pub const REPLICA_CA: &str = "replica-ca.crt";
    pub const CLUSTER_CA: &str = "cluster-ca.crt";

    pub fn read(path: &Path) -> Result<Self> {
        let parse = |text: String| {
            let directory: Self = serde_json::from_str(&text)?;
            directory.targets()?;
            anyhow::Ok(directory)
        };
        parse(files::read_text(path)?).with_context(|| path.display().to_string())
    }

    pub fn targets(&self) -> Result<Vec<Target>> {
        self.apiservers.iter().map(PublishedApiserver::target).collect()
    }
}

impl PublishedApiserver {
    pub fn target(&self) -> Result<Target> {
        let url = self.url.parse().with_context(|| format!("`url` {:?}", self.url))?;
        Ok(Target { url, address: self.address })
    }
}
