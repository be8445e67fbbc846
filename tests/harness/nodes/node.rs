//! One node: containerd and a kubelet, with a network, processes and `/run` of their own.

use std::{
    ffi::OsStr,
    fs,
    process::Command,
    sync::{Arc, Mutex},
};

use serde_json::json;

use super::{
    TOOLS_IMAGE,
    sandbox::Tunnel,
    site::{APISERVER, CONTROL_PLANE_ENDPOINT, Site},
};
use crate::harness::{
    PATIENCE, Process,
    process::{output_of, run},
    proxy::try_plain_get,
    sum_metric, unique, until, within,
};

pub struct Node {
    pub name: String,
    pub address: String,
    number: usize,
    /// The archives of the images that it has. It can pull no others.
    images: Mutex<Vec<String>>,
    machine: Mutex<Option<Process>>,
    relay_admin_port: Tunnel,
    site: Arc<Site>,
}

impl Node {
    /// It is off until [`Node::power_on`]. Numbers start at 1.
    pub fn new(site: Arc<Site>, number: usize, images: Vec<String>) -> Self {
        let address = format!("192.0.2.{}", 10 + number);
        Self {
            name: format!("node-{number}"),
            relay_admin_port: site.sandbox.tunnel(format!("{address}:7441").parse().unwrap()),
            images: Mutex::new(images),
            machine: Mutex::default(),
            address,
            number,
            site,
        }
    }

    /// Its disk outlasts a power cut. Its rules, processes and mounts do not.
    pub async fn power_on(&self) {
        let Self { name, address, number, site, .. } = self;
        let home = site.folder.path(name);
        let runtime = site.runtime.display();
        let images = self.images.lock().unwrap().join(" ");
        let kubeconfig = self.write_files();
        // The machine-wide settings under /proc/sys would be writable by this root too.
        // A kubelet exits if containerd is still recovering its state, and counts on being started again.
        let boot = format!(
            "for shared in kernel vm; do mount --bind -o ro /proc/sys/$shared /proc/sys/$shared; done
             export PATH={runtime}/usr/bin:{runtime}/usr/sbin:$PATH
             mkdir -p {home}/lib {home}/log
             mount --bind {home}/lib /var/lib; mount --bind {home}/log /var/log; mount -t tmpfs tmpfs /run
             mount --make-rshared /
             hostname {name}; echo booted
             until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
             ip link set lo up; ip link set eth0 address 02:00:00:00:00:0{number} up
             ip address add {address}/24 dev eth0; ip route add default via {gateway}
             echo 1 >/proc/sys/net/ipv4/ip_forward
             containerd --config {home}/containerd.toml &
             until ctr version >/dev/null 2>&1; do sleep 0.1; done
             if ! test -e /var/lib/imported; then
                 for image in {images}; do ctr --namespace k8s.io images import $image; done
                 touch /var/lib/imported
             fi
             while true; do
                 {kubelet} --config {home}/kubelet.json --kubeconfig {kubeconfig} --node-ip {address} &
                 echo $! >/run/kubelet.pid
                 wait $! || sleep 1
             done",
            gateway = APISERVER.ip(),
            kubelet = site.program("kubelet").display(),
        );
        let mut machine = site.sandbox.command("unshare");
        machine.args(["--net", "--uts", "--pid", "--kill-child", "--mount-proc"]);
        machine.args(["sh", "-ec", &boot]);
        let mut machine = Process::spawn(&mut machine, site.folder.path(&unique(name)).into());
        until("the node boots", async || {
            machine.assert_running();
            machine.log().contains("booted")
        })
        .await;
        let plug_in = format!(
            "ip link add {cable} master cluster up type veth peer name eth0 netns {id}
             ip route replace {pods} via {address}",
            cable = unique("cable"),
            id = machine.id(),
            pods = self.pod_subnet(),
        );
        site.sandbox.shell(&plug_in).await;
        *self.machine.lock().unwrap() = Some(machine);
    }

    pub fn power_off(&self) {
        *self.machine.lock().unwrap() = None;
    }

    pub fn is_on(&self) -> bool {
        self.machine.lock().unwrap().is_some()
    }

    /// Gives it an image: now if it is on, and otherwise at its first boot.
    pub async fn add_image(&self, archive: &str) {
        self.images.lock().unwrap().push(archive.into());
        if self.is_on() {
            let mut import = self.command(self.site.runtime.join("usr/bin/ctr"));
            import.args(["--namespace", "k8s.io", "images", "import", archive]);
            output_of(import).await;
        }
    }

    /// `id` is as a pod's status has it.
    pub async fn kill_container(&self, id: &str) {
        let mut kill = self.command(self.site.runtime.join("usr/bin/ctr"));
        kill.args(["--namespace", "k8s.io", "tasks", "kill", "--signal", "SIGKILL"]);
        kill.arg(id.trim_start_matches("containerd://"));
        output_of(kill).await;
    }

    /// Returns once Kubernetes has marked the node NotReady. Its containers go on running.
    pub async fn freeze_kubelet(&self) {
        self.signal_kubelet("STOP").await;
        within(2 * PATIENCE, "the node is NotReady", async || {
            let node = self.site.admin.get(&format!("/api/v1/nodes/{}", self.name)).await.json();
            let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
            conditions.any(|one| one["type"] == "Ready" && one["status"] != "True").then_some(())
        })
        .await;
    }

    pub async fn thaw_kubelet(&self) {
        self.signal_kubelet("CONT").await;
    }

    pub async fn nft(&self, script: &str) {
        let mut nft = self.command(&self.site.nft);
        nft.arg(script);
        output_of(nft).await;
    }

    /// What a process on this node gets from a plain HTTP server, if it gets anything.
    pub async fn fetch(&self, url: &str) -> Option<String> {
        let mut wget = self.command("timeout");
        wget.arg("3").arg(self.site.busybox()).args(["wget", "-q", "-O", "-", url]);
        let (succeeded, body) = run(wget).await;
        succeeded.then_some(body)
    }

    /// A file in its `/var/log`, which is empty until something is written.
    pub fn log_file(&self, name: &str) -> String {
        let path = self.site.folder.path(&format!("{}/log/{name}", self.name));
        fs::read_to_string(path).unwrap_or_default()
    }

    /// `None` while its relay does not answer, or has no such metric.
    pub async fn relay_metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let (_, page) =
            try_plain_get(self.relay_admin_port.address, "localhost", "/metrics").await?;
        let page = String::from_utf8(page).unwrap();
        page.contains(name).then(|| sum_metric(&page, name, labels))
    }

    /// A program that runs as the node's own processes do.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let id = self.machine.lock().unwrap().as_ref().expect("the node is off").id();
        let mut command = Command::new("nsenter");
        command.args(["--target", &id.to_string(), "--user", "--mount", "--net"]);
        command.arg(format!("--pid=/proc/{id}/ns/pid_for_children")).arg(program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("HOME", self.site.folder.root());
        command
    }

    async fn signal_kubelet(&self, signal: &str) {
        let mut kill = self.command("sh");
        kill.args(["-ec", &format!("kill -{signal} $(cat /run/kubelet.pid)")]);
        output_of(kill).await;
    }

    fn pod_subnet(&self) -> String {
        format!("198.51.100.{}/27", 32 * self.number)
    }

    /// Returns the path of the kubelet's kubeconfig.
    fn write_files(&self) -> String {
        let Self { name, site, .. } = self;
        let home = site.folder.path(name);
        let runtime = site.runtime.display();
        let write =
            |file: &str, contents: String| site.folder.write(&format!("{name}/{file}"), contents);
        let bridge = json!({
            "type": "bridge", "isDefaultGateway": true,
            "ipam": { "type": "host-local", "subnet": self.pod_subnet() },
        });
        let network = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [bridge] });
        write("cni/pods.conflist", network.to_string());
        write(
            "containerd.toml",
            format!(
                r#"version = 2
                disabled_plugins = ["io.containerd.internal.v1.opt"]
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{TOOLS_IMAGE}"
                cni.conf_dir = "{home}/cni"
                cni.bin_dir = "{runtime}/usr/lib/cni"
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
        let own = site.ca.client(&format!("system:node:{name}"), &["system:nodes"]);
        site.admin.at(CONTROL_PLANE_ENDPOINT).certificate(&own).kubeconfig(&site.folder, name)
    }
}
