//! kube-proxy, as kubeadm installs it.

use serde_json::json;

use super::{
    images::Image,
    site::{APISERVER, CONTROL_PLANE_ENDPOINT, SERVICES, Site},
};
use crate::harness::process::output_of;

pub fn image(site: &Site, version: &str) -> Image {
    Image {
        names: vec![format!("images.test/kube-proxy:{version}")],
        base: Some(site.runtime.join("iptables-image")),
        programs: vec![site.program("kube-proxy")],
        entrypoint: &[],
    }
}

pub async fn install(site: &Site, version: &str) {
    let kubeadm = "kubeadm.k8s.io/v1beta4";
    let documents = [
        json!({
            "apiVersion": kubeadm, "kind": "InitConfiguration",
            "localAPIEndpoint": { "advertiseAddress": APISERVER.ip() },
            "nodeRegistration": { "name": "none", "criSocket": "unix:///none" },
        }),
        json!({
            "apiVersion": kubeadm, "kind": "ClusterConfiguration", "kubernetesVersion": version,
            "controlPlaneEndpoint": CONTROL_PLANE_ENDPOINT, "imageRepository": "images.test",
            "networking": { "serviceSubnet": SERVICES },
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            // In nftables mode, on some kernels, every second start leaves all ClusterIPs refused.
            "mode": "iptables",
            // At this verbosity, it logs each list.
            "logging": { "verbosity": 3 },
            // These leave the machine's own settings alone.
            "iptables": { "localhostNodePorts": false }, "oomScoreAdj": 0,
            "conntrack": { "maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s" },
        }),
    ];
    let config = documents.map(|document| document.to_string()).join("\n---\n");
    let config = site.folder.write("kubeadm.yaml", config);
    let mut addon = site.sandbox.command(site.program("kubeadm"));
    addon.args(["init", "phase", "addon", "kube-proxy"]);
    addon.args(["--config", &config, "--kubeconfig", &site.kubeconfig]);
    output_of(addon).await;

    // It would mount the kernel's modules, which this machine need not have.
    let volume = json!({ "name": "lib-modules", "hostPath": null, "emptyDir": {} });
    let patch = json!({ "spec": { "template": { "spec": { "volumes": [volume] } } } });
    let strategic = site.admin.header("content-type", "application/strategic-merge-patch+json");
    strategic.patch("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy", patch).await;
}
