//! What the control plane and the nodes stand on: a sandbox with a network, a CA, programs and a folder.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use super::sandbox::{Sandbox, Tunnel};
use crate::harness::{
    Client, Scratch,
    pki::Ca,
    programs::{Programs, on_path, script},
    skip,
};

/// The apiserver's own address, which is behind the `kubernetes` Service. It is also the nodes' gateway.
pub const APISERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 6443);

/// A second address of the apiserver. Kubelets and kube-proxy use it, as they would a load balancer.
pub const CONTROL_PLANE_ENDPOINT: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 6443);

pub const SERVICES: &str = "203.0.113.0/24";

pub struct Site {
    /// It reaches the apiserver from outside the sandbox.
    pub admin: Client,
    /// The same credentials, for programs inside.
    pub kubeconfig: String,
    pub ca: Ca,
    pub programs: Programs,
    /// Where `scripts/install-node-runtime` put its programs.
    pub runtime: PathBuf,
    pub nft: PathBuf,
    _apiserver: Tunnel,
    pub sandbox: Sandbox,
    pub folder: Scratch,
}

impl Site {
    /// `None` if this machine cannot run nodes, which is reported.
    pub async fn prepare() -> Option<Self> {
        let programs = Programs::find(None);
        let is_root = rustix::process::geteuid().is_root();
        let is_able = is_root && programs.has("kubelet") && on_path("apt-get").is_some();
        let Some(nft) = on_path("nft").filter(|_| is_able) else {
            skip("real nodes", "they need root, Debian, nft and a kubelet");
            return None;
        };
        let folder = Scratch::new();
        let sandbox = Sandbox::start(&folder).await;
        // A bridge without an address of its own would change it as nodes join.
        let network = format!(
            "ip link set lo up
             ip link add cluster address 02:00:00:00:01:00 up type bridge
             ip address add {}/24 dev cluster
             ip address add {}/24 dev cluster
             echo 1 >/proc/sys/net/ipv4/ip_forward",
            APISERVER.ip(),
            CONTROL_PLANE_ENDPOINT.ip(),
        );
        sandbox.shell(&network).await;
        let ca = Ca::new("kubernetes");
        let apiserver = sandbox.tunnel(APISERVER);
        let admin = Client::new(apiserver.address, &ca.pem())
            .certificate(&ca.client("admin", &["system:masters"]));
        Some(Self {
            kubeconfig: admin.at(APISERVER).kubeconfig(&folder, "admin"),
            runtime: script("install-node-runtime", &[]).into(),
            _apiserver: apiserver,
            admin,
            ca,
            programs,
            nft,
            sandbox,
            folder,
        })
    }

    /// The path of one of Kubernetes' programs.
    pub fn program(&self, name: &str) -> PathBuf {
        self.programs.command(name).get_program().into()
    }

    pub fn busybox(&self) -> PathBuf {
        self.runtime.join("bin/busybox")
    }
}
