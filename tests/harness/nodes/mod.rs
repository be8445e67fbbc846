//! A cluster with two real nodes and kubeadm's kube-proxy, in a sandbox that reaches nothing else.

mod images;
mod node;
mod sandbox;

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    time::Duration,
};

use rcgen::KeyPair;
use serde_json::{Value, json};

pub use self::node::NAMES;
use self::sandbox::{Sandbox, Tunnel};
use super::{
    Client, Process, Scratch,
    pki::Ca,
    process::output_of,
    programs::{Programs, on_path, script, tool},
    proxy::{program, try_plain_get},
    skip, sum_metric, until,
};

const APISERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 6443);
const SERVICES: &str = "203.0.113.0/24";

/// It has busybox and kubectl, and sleeps.
pub const TOOLS_IMAGE: &str = "images.test/tools:1";
pub const PROXY_REPOSITORY: &str = "images.test/kube-levee";

pub struct Nodes {
    pub admin: Client,
    machines: Mutex<[Option<Process>; 2]>,
    control_plane: Vec<Process>,
    relay_metrics: [Tunnel; 2],
    _apiserver: Tunnel,
    sandbox: Sandbox,
    ca: Ca,
    programs: Programs,
    runtime: PathBuf,
    nft: PathBuf,
    images: Vec<String>,
    /// For programs in the sandbox.
    kubeconfig: String,
    pub folder: Scratch,
}

impl Nodes {
    /// Returns once kube-proxy runs on both. `None` if this machine cannot do it, which is reported.
    pub async fn start() -> Option<Self> {
        let (programs, is_root) = (Programs::find(None), rustix::process::geteuid().is_root());
        let Some(nft) = on_path("nft")
            .filter(|_| is_root && programs.has("kubelet") && on_path("apt-get").is_some())
        else {
            skip("real nodes", "they need root, Debian, nft and a kubelet");
            return None;
        };
        let (folder, ca) = (Scratch::new(), Ca::new("kubernetes"));
        let sandbox = Sandbox::start(&folder).await;
        let bridge = "ip link set lo up; ip link add cluster up type bridge";
        sandbox.shell(&format!("{bridge}; ip address add {}/24 dev cluster", APISERVER.ip())).await;
        let apiserver = sandbox.tunnel(APISERVER);
        let admin = Client::new(apiserver.address, &ca.pem())
            .certificate(&ca.client("admin", &["system:masters"]));
        let mut nodes = Self {
            kubeconfig: admin.at(APISERVER).kubeconfig(&folder, "admin"),
            relay_metrics: [0, 1].map(|at| {
                sandbox.tunnel(format!("{}:7441", node::address_of(at)).parse().unwrap())
            }),
            runtime: script("install-node-runtime", &[]).into(),
            machines: Mutex::default(),
            control_plane: Vec::new(),
            images: Vec::new(),
            _apiserver: apiserver,
            admin,
            sandbox,
            ca,
            programs,
            nft,
            folder,
        };
        nodes.kubectl("config set-context --current --namespace kube-system").await;
        nodes.start_control_plane().await;
        let version = nodes.admin.get("/version").await.json()["gitVersion"]
            .as_str()
            .unwrap()
            .split(['+', '-'])
            .next()
            .unwrap()
            .to_owned();
        nodes.build_images(&version).await;
        nodes.add_kube_proxy(&version).await;
        tokio::join!(nodes.power_on(0), nodes.power_on(1));
        until("kube-proxy runs", async || nodes.ready_pods("k8s-app=kube-proxy").await.len() == 2)
            .await;
        Some(nodes)
    }

    /// What kubectl printed. It must succeed.
    pub async fn kubectl(&self, arguments: &str) -> String {
        output_of(self.client(self.programs.command("kubectl"), arguments)).await
    }

    pub fn kubectl_command(&self, arguments: &str) -> Command {
        self.client(self.programs.command("kubectl"), arguments)
    }

    pub fn kube_levee(&self, arguments: &str) -> Command {
        self.client(Command::new(program()), arguments)
    }

    pub fn helm(&self, arguments: &str) -> Command {
        self.client(tool("helm", "kubernetes-helm"), arguments)
    }

    /// Those with a label, in any namespace, that are ready and not on their way out.
    pub async fn ready_pods(&self, selector: &str) -> Vec<Value> {
        let is_ready = |pod: &Value| {
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            pod["metadata"]["deletionTimestamp"].is_null()
                && conditions.any(|one| one["type"] == "Ready" && one["status"] == "True")
        };
        let pods =
            self.admin.get(&format!("/api/v1/pods?labelSelector={selector}")).await.list().items;
        let mut pods = Vec::from_iter(pods.iter().map(|pod| pod.json()).filter(is_ready));
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        pods
    }

    /// Or the reason why there is none yet.
    pub async fn log_of(&self, pod: &Value) -> String {
        self.admin.get(&format!("{}/log", path_of(pod))).await.text()
    }

    /// `None` while that node's relay does not answer.
    pub async fn relay_metric(&self, node: usize, name: &str, labels: &[&str]) -> Option<f64> {
        let (_, text) =
            try_plain_get(self.relay_metrics[node].address, "localhost", "/metrics").await?;
        Some(sum_metric(str::from_utf8(&text).unwrap(), name, labels))
    }

    /// How many lists and watches a service account has made of the apiserver.
    pub fn reads_by(&self, user: &str) -> usize {
        fs::read_to_string(self.folder.path("audit.log"))
            .unwrap()
            .lines()
            .filter(|line| line.contains(&format!(r#""username":"{user}""#)))
            .count()
    }

    fn client(&self, program: Command, arguments: &str) -> Command {
        let mut command = self.sandbox.command(program.get_program());
        command.env("HOME", self.folder.root()).env("KUBECONFIG", &self.kubeconfig);
        command.args(arguments.split_whitespace());
        command
    }

    async fn start_control_plane(&mut self) {
        let (folder, signing) = (&self.folder, KeyPair::generate().unwrap());
        let names =
            ["127.0.0.1", &APISERVER.ip().to_string(), "203.0.113.1", "kubernetes.default.svc"];
        let (certificate, key) = self
            .ca
            .server_for("kube-apiserver", &names, Duration::from_secs(86_400))
            .save(folder, "apiserver");
        let public = folder.write("sa.pub", signing.public_key_pem());
        let (ca, signing) = (
            folder.write("ca.crt", self.ca.pem()),
            folder.write("sa.key", signing.serialize_pem()),
        );
        let rules = json!([{ "level": "Metadata", "verbs": ["list", "watch"], "userGroups": ["system:serviceaccounts"], "omitStages": ["ResponseStarted", "ResponseComplete"] }]);
        let policy = folder.write(
            "audit.json",
            json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules })
                .to_string(),
        );
        let (home, alone) = (
            folder.root().display(),
            format!(
                "--kubeconfig={} --leader-elect=false --secure-port=0 --kube-api-qps=200",
                self.kubeconfig
            ),
        );
        let start = |program: Command, flags: String| {
            let log = folder
                .root()
                .join(Path::new(program.get_program()).file_name().unwrap())
                .with_extension("log");
            Process::spawn(
                self.sandbox.command(program.get_program()).args(flags.split_whitespace()),
                log,
            )
        };
        let etcd = start(
            Command::new(&self.programs.etcd),
            format!("--data-dir={home}/etcd --unsafe-no-fsync"),
        );
        let mut apiserver = start(
            self.programs.command("kube-apiserver"),
            format!(
                "--etcd-servers=http://127.0.0.1:2379 --advertise-address={} --service-cluster-ip-range={SERVICES}
                 --tls-cert-file={certificate} --tls-private-key-file={key} --client-ca-file={ca}
                 --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={public}
                 --service-account-signing-key-file={signing} --authorization-mode=Node,RBAC --allow-privileged
                 --kubelet-preferred-address-types=InternalIP --enable-aggregator-routing
                 --audit-policy-file={policy} --audit-log-path={home}/audit.log",
                APISERVER.ip()
            ),
        );
        until("the apiserver is ready", async || {
            apiserver.assert_running();
            self.admin.try_send("GET", "/readyz", None).await.is_ok_and(|reply| reply.status == 200)
        })
        .await;
        let controllers = "daemonset,deployment,replicaset,job,endpointslice,garbagecollector,nodelifecycle,serviceaccount,root-ca-cert-publisher";
        let manager = start(
            self.programs.command("kube-controller-manager"),
            format!("{alone} --controllers={controllers} --root-ca-file={ca}"),
        );
        self.control_plane =
            vec![start(self.programs.command("kube-scheduler"), alone), manager, apiserver, etcd];
    }

    async fn build_images(&mut self, version: &str) {
        let [kubectl, kube_proxy] = ["kubectl", "kube-proxy"]
            .map(|name| PathBuf::from(self.programs.command(name).get_program()));
        let (busybox, ours) = (self.runtime.join("bin/busybox"), PathBuf::from(program()));
        for (name, programs, entrypoint) in [
            (TOOLS_IMAGE.into(), &[&*busybox, &kubectl][..], &["busybox", "sleep", "3600"][..]),
            (format!("images.test/kube-proxy:{version}"), &[&*kube_proxy, &self.nft], &[]),
            (
                format!("{PROXY_REPOSITORY}:{}", env!("CARGO_PKG_VERSION")),
                &[&*ours],
                &["kube-levee"],
            ),
        ] {
            self.images.push(images::build(&self.folder, &name, programs, entrypoint).await);
        }
    }

    async fn add_kube_proxy(&self, version: &str) {
        let kubeadm = "kubeadm.k8s.io/v1beta4";
        let documents = [
            json!({ "apiVersion": kubeadm, "kind": "InitConfiguration", "localAPIEndpoint": { "advertiseAddress": APISERVER.ip() }, "nodeRegistration": { "name": "none", "criSocket": "unix:///none" } }),
            json!({ "apiVersion": kubeadm, "kind": "ClusterConfiguration", "kubernetesVersion": version, "imageRepository": "images.test", "networking": { "serviceSubnet": SERVICES } }),
            // The zeros leave the machine's own settings alone. At this verbosity, it logs each list.
            json!({
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables", "logging": { "verbosity": 3 },
                // A sync can fail as a Service loses its last endpoint. It is tried again after this long.
                "nftables": { "syncPeriod": "2s" },
                "oomScoreAdj": 0, "conntrack": { "maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s" },
            }),
        ];
        let config = self
            .folder
            .write("kubeadm.yaml", documents.map(|document| document.to_string()).join("\n---\n"));
        let mut addon = self.sandbox.command(self.programs.command("kubeadm").get_program());
        addon.args([
            "init",
            "phase",
            "addon",
            "kube-proxy",
            "--config",
            &config,
            "--kubeconfig",
            &self.kubeconfig,
        ]);
        output_of(addon).await;
        // It would mount the kernel's modules, which this machine need not have.
        let patch = json!({ "spec": { "template": { "spec": { "volumes": [{ "name": "lib-modules", "hostPath": null, "emptyDir": {} }] } } } });
        self.kubectl(&format!("patch daemonset kube-proxy --patch {patch}")).await;
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut logs = Command::new("sh");
            logs.current_dir(self.folder.root())
                .args(["-c", "tail -n 4 node-*/log/pods/*/*/*.log | cut -c -300"]);
            let state =
                ["get pods --all-namespaces -o wide", "events --all-namespaces --types Warning"];
            for mut command in
                state.map(|arguments| self.kubectl_command(arguments)).into_iter().chain([logs])
            {
                eprintln!("{}", String::from_utf8_lossy(&command.output().unwrap().stdout));
            }
        }
    }
}

pub fn path_of(pod: &Value) -> String {
    let [namespace, name] = ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap());
    format!("/api/v1/namespaces/{namespace}/pods/{name}")
}
