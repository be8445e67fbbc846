//! A cluster with real nodes, a pod network and kubeadm's kube-proxy, in a sandbox that reaches nothing else.

mod control_plane;
mod images;
mod kube_proxy;
mod node;
mod pod;
mod sandbox;
mod site;

use std::{ffi::OsStr, ops::Index, path::PathBuf, process::Command, sync::Arc};

use serde_json::json;

use self::{control_plane::SandboxedControlPlane, images::Image, site::Site};
pub use self::{node::Node, pod::Pod};
use super::{
    Client, Scratch,
    process::output_of,
    programs::{script, tool},
    proxy::program,
    unique, until,
};

/// It has busybox and kubectl, and sleeps.
pub const TOOLS_IMAGE: &str = "images.test/tools:1";
pub const PROXY_REPOSITORY: &str = "images.test/kube-levee";

/// A second tag of this build's image, to upgrade to.
pub const NEXT_TAG: &str = "next";

const BACKEND_ANSWER: &str = "this is the backend";

/// Index it for a node. The first two run from the start. The others are off, and lack our image.
pub struct Nodes {
    pub admin: Client,
    /// The archive of this build's image.
    pub proxy_image: String,
    nodes: [Node; 5],
    pub control_plane: SandboxedControlPlane,
    site: Arc<Site>,
}

impl Nodes {
    /// Returns once Services work on two nodes. `None` if this machine cannot do it, which is reported.
    pub async fn start() -> Option<Self> {
        let site = Arc::new(Site::prepare().await?);
        let control_plane = SandboxedControlPlane::start(site.clone()).await;
        let version = control_plane.version().await;
        let tools = Image {
            names: vec![TOOLS_IMAGE.into()],
            base: None,
            programs: vec![site.busybox(), site.program("kubectl")],
            entrypoint: &["busybox", "sleep", "3600"],
        };
        let images = vec![
            tools.build(&site.folder).await,
            kube_proxy::image(&site, &version).build(&site.folder).await,
        ];
        let tags = [env!("CARGO_PKG_VERSION"), NEXT_TAG];
        let nodes = Self {
            admin: site.admin.clone(),
            proxy_image: build_proxy_image(&site.folder, &program(), &tags).await,
            nodes: [1, 2, 3, 4, 5].map(|number| Node::new(site.clone(), number, images.clone())),
            control_plane,
            site,
        };
        nodes.kubectl("config set-context --current --namespace kube-system").await;
        kube_proxy::install(&nodes.site, &version).await;
        for node in &nodes.nodes[..2] {
            node.add_image(&nodes.proxy_image).await;
            node.power_on().await;
        }
        until("both nodes have joined", async || {
            nodes.ready_pods("k8s-app=kube-proxy").await.len() == 2
        })
        .await;
        nodes.start_backend().await;
        nodes.follow_a_new_service(nodes.running()).await;
        Some(nodes)
    }

    pub fn folder(&self) -> &Scratch {
        &self.site.folder
    }

    pub fn running(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.is_on())
    }

    pub fn node_of(&self, pod: &Pod) -> &Node {
        self.nodes.iter().find(|node| node.name == pod.node()).unwrap()
    }

    /// Gives each running node `images.test/NAME:1`, which holds that program from conda-forge, and busybox.
    pub async fn add_image_of(&self, name: &str, package: &str) {
        let program = PathBuf::from(script("conda-install", &[name, package])).join(name);
        let image = Image {
            names: vec![format!("images.test/{name}:1")],
            base: None,
            programs: vec![program, self.site.busybox()],
            entrypoint: &["busybox", "sleep", "3600"],
        };
        let archive = image.build(&self.site.folder).await;
        for node in self.running() {
            node.add_image(&archive).await;
        }
    }

    /// A busybox that runs as the node's own processes do.
    pub fn busybox_on(&self, node: &Node, arguments: &str) -> Command {
        let mut busybox = node.command(self.site.busybox());
        busybox.args(arguments.split_whitespace());
        busybox
    }

    /// Takes a node out of the cluster for good.
    pub async fn remove(&self, node: &Node) {
        node.power_off();
        let name = &node.name;
        self.kubectl(&format!("delete node {name}")).await;
        self.kubectl(&format!("delete pod -A --field-selector spec.nodeName={name} --force")).await;
    }

    /// Makes a Service, and waits until each of `nodes` gets the backend's answer from its ClusterIP.
    pub async fn follow_a_new_service(&self, nodes: impl IntoIterator<Item = &Node>) {
        // No Service is ever deleted, so no node has a rule for this address yet.
        let spec = json!({ "selector": { "app": "backend" }, "ports": [{ "port": 80 }] });
        let service = json!({ "metadata": { "name": unique("service") }, "spec": spec });
        let service = self.admin.create("/api/v1/namespaces/default/services", service).await;
        let url = format!("http://{}/", service["spec"]["clusterIP"].as_str().unwrap());
        for node in nodes {
            until(&format!("{} connects to a new Service", node.name), async || {
                node.fetch(&url).await.is_some_and(|answer| answer.trim() == BACKEND_ANSWER)
            })
            .await;
        }
    }

    /// What kubectl printed. It must succeed.
    pub async fn kubectl(&self, arguments: &str) -> String {
        output_of(self.kubectl_command(arguments)).await
    }

    pub fn kubectl_command(&self, arguments: &str) -> Command {
        self.on_workstation(self.site.program("kubectl"), arguments)
    }

    /// A kubectl that has no kubeconfig.
    pub fn kubectl_on(&self, node: &Node) -> Command {
        node.command(self.site.program("kubectl"))
    }

    pub fn kube_levee(&self, arguments: &str) -> Command {
        self.on_workstation(program(), arguments)
    }

    pub fn helm(&self, arguments: &str) -> Command {
        self.on_workstation(tool("helm", "kubernetes-helm").get_program(), arguments)
    }

    /// Those with a label, in any namespace, that are not on their way out, in the order of their nodes.
    pub async fn pods(&self, selector: &str) -> Vec<Pod> {
        let list = self.admin.get(&format!("/api/v1/pods?labelSelector={selector}")).await.list();
        let mut pods = Vec::from_iter(list.items.iter().map(|pod| Pod(pod.json())));
        pods.retain(|pod| !pod.is_terminating());
        pods.sort_by(|one, other| one.node().cmp(other.node()));
        pods
    }

    pub async fn ready_pods(&self, selector: &str) -> Vec<Pod> {
        let mut pods = self.pods(selector).await;
        pods.retain(Pod::is_ready);
        pods
    }

    /// Or the reason why there is none yet.
    pub async fn log_of(&self, pod: &Pod) -> String {
        self.admin.get(&format!("{}/log", pod.path())).await.text()
    }

    /// One pod on the first node's pod network, which every Service leads to.
    async fn start_backend(&self) {
        let serve = format!("echo {BACKEND_ANSWER} >/index.html && exec busybox httpd -f -h /");
        let container = json!({
            "name": "backend", "image": TOOLS_IMAGE, "command": ["busybox", "sh", "-c", serve],
        });
        let pod = json!({
            "metadata": { "name": "backend", "labels": { "app": "backend" } },
            "spec": { "nodeName": self[0].name, "containers": [container] },
        });
        self.admin.create("/api/v1/namespaces/default/pods", pod).await;
    }

    fn on_workstation(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = self.site.sandbox.command(program);
        command.env("HOME", self.folder().root()).env("KUBECONFIG", &self.site.kubeconfig);
        command.args(arguments.split_whitespace());
        command
    }
}

impl Index<usize> for Nodes {
    type Output = Node;

    fn index(&self, index: usize) -> &Node {
        &self.nodes[index]
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let mut logs = Command::new("sh");
        logs.current_dir(self.folder().root());
        logs.args(["-c", "tail -n 8 node-*/log/pods/*/*/*.log | cut -c -400"]);
        let pods = self.kubectl_command("get pods --all-namespaces -o wide --show-labels");
        let warnings = self.kubectl_command("events --all-namespaces --types Warning");
        for mut command in [pods, warnings, logs] {
            eprintln!("{}", String::from_utf8_lossy(&command.output().unwrap().stdout));
        }
    }
}

/// Returns the path of an archive, for [`Node::add_image`]. The program's file must be named `kube-levee`.
pub async fn build_proxy_image(folder: &Scratch, program: &str, tags: &[&str]) -> String {
    let image = Image {
        names: tags.iter().map(|tag| format!("{PROXY_REPOSITORY}:{tag}")).collect(),
        base: None,
        programs: vec![program.into()],
        entrypoint: &["kube-levee"],
    };
    image.build(folder).await
}
