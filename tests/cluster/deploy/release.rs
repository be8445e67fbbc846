//! A release of the chart on a control plane without nodes, and the chart's rendered objects.

use std::{net::SocketAddr, process::Command, sync::Arc};

use serde_json::{Value, json};

use crate::harness::{
    Client, ControlPlane, Options, Process,
    fixtures::Account,
    process::{free_address, output_of},
    programs::{ROOT, tool},
    proxy::command,
};

pub const NAMESPACE: &str = "levee-system";

pub struct Release {
    pub plane: Arc<ControlPlane>,
    kubeconfig: String,
}

impl Release {
    pub async fn install(mut options: Options, values: &str) -> Self {
        // The apiserver then looks for the webhook among the Service's endpoints, of which there are none.
        // Otherwise it would ask the machine's DNS, and connect to whatever that names.
        options.flags.push("--enable-aggregator-routing=true".into());
        let plane = ControlPlane::start(options).await;
        let kubeconfig = plane.admin().kubeconfig(&plane.folder, "admin");
        let release = Self { plane, kubeconfig };
        let install = format!(
            "install kube-levee {ROOT}/deploy/helm/kube-levee --create-namespace --set {values}"
        );
        output_of(release.helm(&install)).await;
        release
    }

    pub fn helm(&self, arguments: &str) -> Command {
        let mut helm = tool("helm", "kubernetes-helm");
        helm.env("KUBECACHEDIR", self.plane.folder.path("helm"));
        helm.args(["--kubeconfig", &self.kubeconfig, "--namespace", NAMESPACE]);
        helm.args(arguments.split_whitespace());
        helm
    }

    pub async fn kubectl(&self, arguments: &str) -> String {
        self.plane.kubectl(&self.kubeconfig, arguments).await
    }

    /// A client of the apiserver, with the token of one of the chart's accounts.
    pub async fn client_of(&self, name: &str) -> Client {
        let account =
            Account { namespace: NAMESPACE.into(), name: name.into(), token: String::new() };
        self.plane.anonymous().token(&self.plane.token(&account, json!({})).await)
    }

    pub async fn set_upstream(&self, url: &str) {
        let chart = format!("{ROOT}/deploy/helm/kube-levee");
        let flags = format!("--reuse-values --no-hooks --set upstreams={{{url}}}");
        output_of(self.helm(&format!("upgrade kube-levee {chart} {flags}"))).await;
    }

    /// Runs `enroll` as the chart's account, and so under its policies. Returns where it listens.
    pub async fn start_enroll(&self, cluster_ca: &str) -> (Process, SocketAddr) {
        let metadata = json!({ "name": "kube-root-ca.crt" });
        let root = json!({ "metadata": metadata, "data": { "ca.crt": cluster_ca } });
        self.plane
            .admin()
            .create(&format!("/api/v1/namespaces/{NAMESPACE}/configmaps"), root)
            .await;

        let home = &self.plane.folder;
        let address = free_address();
        let kubeconfig = self.client_of("kube-levee-enroll").await.kubeconfig(home, "enroll");
        let mut enroll = command(home);
        enroll.args(["enroll", "--kubeconfig", &kubeconfig, "--reload-interval=200ms"]);
        enroll.arg(format!("--listen={address}"));
        enroll.arg(format!("--installation={NAMESPACE}/kube-levee"));
        (Process::spawn(&mut enroll, home.path("enroll.log").into()), address)
    }

    pub fn start_controllers(&self, controllers: &str) -> Process {
        let mut manager = self.plane.programs.command("kube-controller-manager");
        manager.args(["--kubeconfig", &self.kubeconfig, "--secure-port=0", "--leader-elect=false"]);
        manager.arg(format!("--controllers={controllers}"));
        Process::spawn(&mut manager, self.plane.folder.path("manager.log").into())
    }
}

/// What a `helm template` printed.
#[derive(Debug, PartialEq)]
pub struct Rendered(pub Vec<Value>);

impl Rendered {
    pub async fn by(helm: Command) -> Self {
        Self(serde_saphyr::from_multiple(&output_of(helm).await).unwrap())
    }

    pub fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    pub fn spec(&self, kind: &str, name: &str) -> &Value {
        &self.find(kind, name).unwrap_or_else(|| panic!("no {kind} {name}"))["spec"]
    }
}
