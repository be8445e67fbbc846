//! Reaching the ports of our pods, for `doctor` and `top`.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};

use super::state::PodState;
use crate::{admin, upstream::client::OrCannot};

/// A firewall that drops packets must not hold up a survey of thousands of nodes.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub enum PodPorts {
    /// From within the cluster, at the pod's address.
    Direct,
    /// From anywhere, through the apiserver and the kubelet. The pod sees a caller on loopback.
    Forwarded(Client),
}

pub trait PodStream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> PodStream for T {}

impl PodPorts {
    /// The body of a successful GET in plain HTTP.
    pub async fn fetch(&self, pod: &PodState, port: u16, path: &str) -> Result<String> {
        admin::fetch_over(self.connect(pod, port), "localhost", path).await
    }

    pub async fn connect(&self, pod: &PodState, port: u16) -> Result<Box<dyn PodStream>> {
        match self {
            Self::Direct => {
                let host = pod.address.context("it has no address")?;
                let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await;
                let connected = connected.map_err(std::io::Error::from).flatten();
                Ok(Box::new(connected.with_context(|| format!("cannot reach its port {port}"))?))
            }
            Self::Forwarded(client) => {
                let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
                let tunnel = pods.portforward(&pod.name, &[port]).await;
                let mut tunnel =
                    tunnel.or_cannot("forward its port (you need pods/portforward)")?;
                Ok(Box::new(tunnel.take_stream(port).context("the port was not forwarded")?))
            }
        }
    }
}
