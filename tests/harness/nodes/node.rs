//! One node: containerd and a kubelet, with a network, processes and `/run` of their own.

use std::process::Command;

use serde_json::json;

use super::{APISERVER, Nodes, TOOLS_IMAGE};
use crate::harness::{Process, process::output_of, unique, until};

pub const NAMES: [&str; 2] = ["node-1", "node-2"];

pub fn address_of(node: usize) -> String {
    format!("192.0.2.1{}", node + 1)
}

impl Nodes {
    /// Its disk outlasts a power cut. Its rules, processes and mounts do not.
    pub async fn power_on(&self, node: usize) {
        let (name, address, runtime) = (NAMES[node], address_of(node), self.runtime.display());
        let (home, images) = (self.folder.path(name), self.images.join(" "));
        let kubeconfig = self.write_node_files(node);
        // The machine-wide settings under /proc/sys would be writable by this root too.
        let boot = format!(
            "for shared in kernel vm; do mount --bind -o ro /proc/sys/$shared /proc/sys/$shared; done
             export PATH={runtime}/usr/bin:{runtime}/usr/sbin:$PATH
             mkdir -p {home}/lib {home}/log
             mount --bind {home}/lib /var/lib; mount --bind {home}/log /var/log; mount -t tmpfs tmpfs /run
             mount --make-rshared /
             hostname {name}; echo booted
             until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
             ip link set lo up; ip link set eth0 address 02:00:00:00:00:0{node} up
             ip address add {address}/24 dev eth0; ip route add default via {}
             containerd --config {home}/containerd.toml &
             until ctr version >/dev/null 2>&1; do sleep 0.1; done
             if ! test -e /var/lib/imported; then
                 for image in {images}; do ctr --namespace k8s.io images import $image; done
                 touch /var/lib/imported
             fi
             {} --config {home}/kubelet.json --kubeconfig {kubeconfig} --node-ip {address} &
             wait",
            APISERVER.ip(),
            self.programs.command("kubelet").get_program().display(),
        );
        let mut machine = self.sandbox.command("unshare");
        machine.args([
            "--net",
            "--uts",
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            &boot,
        ]);
        let mut machine = Process::spawn(&mut machine, self.folder.path(&unique(name)).into());
        until("the node boots", async || {
            machine.assert_running();
            machine.log().contains("booted")
        })
        .await;
        let (cable, id) = (unique("cable"), machine.id());
        self.sandbox
            .shell(&format!(
                "ip link add {cable} master cluster up type veth peer name eth0 netns {id}"
            ))
            .await;
        self.machines.lock().unwrap()[node] = Some(machine);
    }

    pub fn power_off(&self, node: usize) {
        self.machines.lock().unwrap()[node] = None;
    }

    /// Runs `nft` in a node's network.
    pub async fn nft(&self, node: usize, script: &str) -> String {
        let id = self.machines.lock().unwrap()[node].as_ref().unwrap().id();
        let mut nft = Command::new("nsenter");
        nft.arg(format!("--net=/proc/{id}/ns/net")).arg(&self.nft).arg(script);
        output_of(nft).await
    }

    /// Returns the path of the kubelet's kubeconfig.
    fn write_node_files(&self, node: usize) -> String {
        let (name, home) = (NAMES[node], self.folder.path(NAMES[node]));
        let write =
            |file: &str, contents: String| self.folder.write(&format!("{name}/{file}"), contents);
        // Every pod is on the host network. A config is needed only for the node to be ready.
        write(
            "cni/none.conflist",
            json!({ "cniVersion": "0.4.0", "name": "none", "plugins": [{ "type": "loopback" }] })
                .to_string(),
        );
        write(
            "containerd.toml",
            format!(
                r#"version = 2
                disabled_plugins = ["io.containerd.internal.v1.opt"]
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{TOOLS_IMAGE}"
                cni.conf_dir = "{home}/cni"
                # What a user namespace with read-only cgroups cannot do.
                disable_apparmor = true
                disable_cgroup = true
                disable_hugetlb_controller = true
                restrict_oom_score_adj = true"#
            ),
        );
        let kubelet = json!({
            "kind": "KubeletConfiguration", "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
            "authorization": { "mode": "AlwaysAllow" },
            // So that a changed ConfigMap or Secret reaches its pods in seconds, and not in a minute.
            "syncFrequency": "3s",
            // It must leave the machine's cgroups, settings, disk and folders alone.
            "featureGates": { "KubeletInUserNamespace": true },
            "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failCgroupV1": false, "failSwapOn": false,
            "oomScoreAdj": 0, "makeIPTablesUtilChains": false, "resolvConf": "",
            "localStorageCapacityIsolation": false, "imageGCHighThresholdPercent": 100,
            "evictionHard": { "memory.available": "1Mi" }, "volumePluginDir": format!("{home}/plugins"),
        });
        write("kubelet.json", kubelet.to_string());
        let own = self.ca.client(&format!("system:node:{name}"), &["system:nodes"]);
        self.admin.at(APISERVER).certificate(&own).kubeconfig(&self.folder, name)
    }
}
