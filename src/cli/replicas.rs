//! Finding the replicas' admin ports, for `status` and `top`.

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use http::Uri;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, api::ListParams};

use crate::{
    admin,
    enroll::{PodPorts, PodState, REPLICA_SELECTOR, port_of, within},
    upstream::{
        client::{self, OrCannot},
        kubeconfig::Choice,
    },
};

const LOCAL_ADMIN: &str = "http://127.0.0.1:7444";

pub const HOW_THEY_ARE_FOUND: &str = "With no flags, it reads the proxy on this machine if there is one. \
    Otherwise it finds the chart's replicas through your kubeconfig, and forwards their ports.";

#[derive(Debug, clap::Args)]
pub struct ReplicaFlags {
    /// A replica's admin port, which answers this only on its own machine
    #[arg(long, value_name = "URL", value_delimiter = ',', conflicts_with_all = ["kubeconfig", "context", "namespace"])]
    admin: Vec<Uri>,

    #[command(flatten)]
    cluster: Choice,

    /// Where the replicas run [default: any namespace]
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
}

pub enum Replicas {
    Urls(Vec<Uri>),
    Pods { client: Client, namespace: Option<String> },
}

/// One replica's answer.
pub struct Fetched {
    /// Its URL, or its pod.
    pub name: String,
    pub text: Result<String>,
}

impl Replicas {
    pub async fn find(ReplicaFlags { admin, cluster, namespace }: &ReplicaFlags) -> Result<Self> {
        let local = Uri::from_static(LOCAL_ADMIN);
        if !admin.is_empty() {
            return Ok(Self::Urls(admin.clone()));
        }
        let names_a_cluster =
            cluster.kubeconfig.is_some() || cluster.context.is_some() || namespace.is_some();
        if !names_a_cluster && admin::fetch(&local, "/livez").await.is_ok() {
            return Ok(Self::Urls(vec![local]));
        }
        cluster.load().context("give --admin, or a kubeconfig with which to find the replicas")?;
        let client = client::of_kubeconfig(cluster).await?;
        Ok(Self::Pods { client, namespace: namespace.clone() })
    }

    pub async fn fetch_all(&self, path: &str) -> Result<Vec<Fetched>> {
        match self {
            Self::Urls(urls) => {
                let fetch = async |url: &Uri| Fetched {
                    name: url.to_string(),
                    text: admin::fetch(url, path).await,
                };
                Ok(join_all(urls.iter().map(fetch)).await)
            }
            Self::Pods { client, namespace } => {
                let not_ended = ListParams::default()
                    .labels(REPLICA_SELECTOR)
                    .fields("status.phase!=Succeeded,status.phase!=Failed")
                    .match_any();
                let pods = within::<Pod>(client, namespace.as_deref()).list(&not_ended).await;
                let pods = pods.or_cannot("list the replicas")?.items;
                ensure!(
                    !pods.is_empty(),
                    "no running pod has the label {REPLICA_SELECTOR}; give --admin"
                );
                let ports = PodPorts::Forwarded(client.clone());
                Ok(join_all(pods.iter().map(|pod| fetch_from_pod(&ports, pod, path))).await)
            }
        }
    }
}

async fn fetch_from_pod(ports: &PodPorts, pod: &Pod, path: &str) -> Fetched {
    let state = PodState::of(pod);
    let fetch = async {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        ensure!(phase == Some("Running"), "it does not run: {}", state.trouble());
        let port = port_of(pod, "admin").context("it has no port named `admin`")?;
        ports.fetch(&state, port, path).await
    };
    let text = fetch.await.with_context(|| format!("pod {state}"));
    Fetched { name: state.name, text }
}
