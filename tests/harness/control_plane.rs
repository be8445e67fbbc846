//! etcd and kube-apiserver on loopback.

use std::{
    fs,
    net::SocketAddr,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use rcgen::KeyPair;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    Client, Process, Scratch,
    faulty_link::FaultyLink,
    pki::{Ca, Pair},
    process::{self, free_address},
    programs::Programs,
    sum_metric, unique, until,
};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub version: Option<&'static str>,
    pub audit: bool,
    pub flags: Vec<String>,
    /// Events reach etcd over a link of their own, which [`ControlPlane::cut_off_events`] cuts.
    pub events_apart: bool,
    /// Tokens are signed as on most clusters. Such a key takes longer to make.
    pub rsa_tokens: bool,
}

pub struct ControlPlane {
    pub programs: Programs,
    pub ca: Ca,
    pub front_proxy_ca: Ca,
    pub admin_pair: Pair,
    /// Of the first apiserver.
    pub address: SocketAddr,
    pub minor_version: u32,
    options: Options,
    etcd_addresses: [SocketAddr; 2],
    apiservers: Mutex<Vec<(SocketAddr, Process)>>,
    etcd: Mutex<Option<Process>>,
    events_link: Option<FaultyLink>,
    pub folder: Scratch,
}

impl ControlPlane {
    /// One for all the tests that do not disturb it. They keep apart by unique names.
    pub async fn shared() -> Arc<Self> {
        static SHARED: OnceCell<Arc<ControlPlane>> = OnceCell::const_new();
        SHARED
            .get_or_init(|| Self::start(Options { audit: true, ..Options::default() }))
            .await
            .clone()
    }

    pub async fn start(options: Options) -> Arc<Self> {
        raise_open_file_limit();
        let (ca, front_proxy_ca, folder) =
            (Ca::new("kubernetes"), Ca::new("front-proxy-ca"), Scratch::new());
        ca.pair().save(&folder, "ca");
        ca.server("kube-apiserver").save(&folder, "apiserver");
        folder.write("front-proxy-ca.crt", front_proxy_ca.pem());
        let algorithm = if options.rsa_tokens {
            &rcgen::PKCS_RSA_SHA256
        } else {
            &rcgen::PKCS_ECDSA_P384_SHA384
        };
        let signing = KeyPair::generate_for(algorithm).unwrap();
        folder.write("sa.key", signing.serialize_pem());
        folder.write("sa.pub", signing.public_key_pem());
        let rules = json!([{ "level": "None", "users": ["system:apiserver", "admin"] }, { "level": "Metadata" }]);
        folder.write(
            "audit.json",
            json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules })
                .to_string(),
        );

        let mut plane = Self {
            programs: Programs::find(options.version),
            admin_pair: ca.client("admin", &["system:masters"]),
            address: free_address(),
            minor_version: 0,
            etcd_addresses: [free_address(), free_address()],
            apiservers: Mutex::default(),
            etcd: Mutex::default(),
            events_link: None,
            options,
            ca,
            front_proxy_ca,
            folder,
        };
        plane.start_etcd();
        if plane.options.events_apart {
            plane.events_link =
                Some(FaultyLink::start(&plane.etcd_addresses[..1], Duration::ZERO).await);
        }
        plane.start_apiserver(plane.address).await;
        plane.minor_version =
            plane.admin().get("/version").await.json()["minor"].as_str().unwrap().parse().unwrap();
        plane.grant_to_proxies().await;
        Arc::new(plane)
    }

    pub fn anonymous(&self) -> Client {
        let client = Client::new(self.address, &self.ca.pem());
        // Unlike Go's, our client does not send a request again after GOAWAY.
        let goes_away = self.options.flags.iter().any(|flag| flag.starts_with("--goaway-chance"));
        if goes_away { client.http1() } else { client }
    }

    pub fn admin(&self) -> Client {
        self.anonymous().certificate(&self.admin_pair)
    }

    /// Whether it serves `sendInitialEvents`. If not, `what` is reported as skipped.
    pub fn streams_lists(&self, what: &str) -> bool {
        let minor = self.minor_version;
        if minor < 32 || minor == 33 {
            super::skip_even_in_ci(what, &format!("Kubernetes 1.{minor} has streaming lists off"));
            return false;
        }
        if !self.programs.etcd_is_recent() {
            super::skip(what, "streaming lists need etcd 3.5.13 or later");
            return false;
        }
        true
    }

    /// Whether it is Kubernetes 1.`minor` or later. If not, `what` is reported as skipped.
    pub fn is_at_least(&self, minor: u32, what: &str) -> bool {
        if self.minor_version < minor {
            super::skip_even_in_ci(what, &format!("it needs Kubernetes 1.{minor} or later"));
        }
        self.minor_version >= minor
    }

    pub fn start_etcd(&self) {
        let [client, peer] = self.etcd_addresses.map(|address| format!("http://{address}"));
        let mut etcd = Command::new(&self.programs.etcd);
        etcd.args([
            "--data-dir",
            &self.folder.path("etcd"),
            "--unsafe-no-fsync",
            "--quota-backend-bytes=8000000000",
        ]);
        etcd.args([
            "--listen-client-urls",
            &client,
            "--advertise-client-urls",
            &client,
            "--listen-peer-urls",
            &peer,
        ]);
        etcd.args(["--heartbeat-interval=20", "--election-timeout=100"]);
        *self.etcd.lock().unwrap() =
            Some(Process::spawn(&mut etcd, self.folder.path("etcd.log").into()));
    }

    pub async fn stop_etcd(&self) {
        let mut etcd = self.etcd.lock().unwrap().take().unwrap();
        etcd.signal(rustix::process::Signal::TERM);
        until("etcd stops", async || etcd.exit_status().is_some()).await;
    }

    pub fn cut_off_events(&self) {
        self.events_link.as_ref().unwrap().cut();
    }

    pub fn etcd_address(&self) -> SocketAddr {
        self.etcd_addresses[0]
    }

    pub async fn start_apiserver(&self, address: SocketAddr) {
        self.start_apiserver_with(&self.programs, address, self.etcd_address()).await;
    }

    /// Another version than the one that the control plane started with.
    pub async fn start_apiserver_of(&self, programs: &Programs, address: SocketAddr) {
        self.start_apiserver_with(programs, address, self.etcd_address()).await;
    }

    async fn start_apiserver_with(
        &self,
        programs: &Programs,
        address: SocketAddr,
        etcd: SocketAddr,
    ) {
        let mut command = programs.command("kube-apiserver");
        command.current_dir(self.folder.root());
        command.arg(format!("--etcd-servers=http://{etcd}"));
        command.arg(format!("--secure-port={}", address.port()));
        command.args(APISERVER_FLAGS.split_whitespace());
        if self.options.audit {
            command.args([
                "--audit-policy-file=audit.json",
                "--audit-log-path=audit.log",
                "--audit-log-maxsize=10000",
            ]);
        }
        if let Some(link) = &self.events_link {
            command.arg(format!("--etcd-servers-overrides=/events#http://{}", link.address));
        }
        command.args(&self.options.flags);
        let mut process =
            Process::spawn(&mut command, self.folder.path(&unique("apiserver.log")).into());
        let admin = self.admin().at(address);
        until("the apiserver is ready", async || {
            process.assert_running();
            admin.try_send("GET", "/readyz", None).await.is_ok_and(|reply| reply.status == 200)
        })
        .await;
        self.apiservers.lock().unwrap().push((address, process));
    }

    /// A second apiserver on the same etcd.
    pub async fn add_apiserver(&self) -> SocketAddr {
        let address = free_address();
        self.start_apiserver(address).await;
        address
    }

    /// One that reaches etcd through `link`.
    pub async fn add_apiserver_on(&self, link: &FaultyLink) -> SocketAddr {
        let address = free_address();
        self.start_apiserver_with(&self.programs, address, link.address).await;
        address
    }

    pub fn kill_apiserver(&self, address: SocketAddr) {
        self.apiservers.lock().unwrap().retain(|(other, _)| *other != address);
    }

    pub fn apiserver_id(&self) -> u32 {
        self.apiservers.lock().unwrap()[0].1.id()
    }

    pub fn etcd_id(&self) -> u32 {
        self.etcd.lock().unwrap().as_ref().unwrap().id()
    }

    /// What the apiserver has received so far, but for its own requests and the admin's.
    pub fn audit(&self, needle: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.path("audit.log")).unwrap();
        let lines = log
            .lines()
            .filter(|line| line.contains(needle) && line.contains(r#""stage":"RequestReceived""#));
        lines.filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// How many watches of a resource the apiserver is serving.
    pub async fn watches_of(&self, group: &str, plural: &str) -> usize {
        let labels = [
            &*format!(r#"group="{group}""#),
            &format!(r#"resource="{plural}""#),
            r#"verb="WATCH""#,
        ];
        sum_metric(
            &self.admin().get("/metrics").await.text(),
            "apiserver_longrunning_requests",
            &labels,
        ) as usize
    }

    pub fn kubectl_command(&self, kubeconfig: &str, arguments: &str) -> Command {
        let mut kubectl = self.programs.command("kubectl");
        kubectl.args(["--kubeconfig", kubeconfig, "--cache-dir", &self.folder.path("kubectl")]);
        kubectl.args(arguments.split_whitespace());
        kubectl
    }

    /// What a successful kubectl printed.
    pub async fn kubectl(&self, kubeconfig: &str, arguments: &str) -> String {
        let (succeeded, output) = process::run(self.kubectl_command(kubeconfig, arguments)).await;
        assert!(succeeded, "kubectl {arguments}: {output}");
        output
    }
}

const APISERVER_FLAGS: &str = "
    --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=ca.crt
    --authorization-mode=Node,RBAC --disable-admission-plugins=ServiceAccount --allow-privileged
    --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=10.96.0.0/16
    --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key
    --requestheader-client-ca-file=front-proxy-ca.crt --requestheader-allowed-names=front-proxy
    --requestheader-username-headers=X-Remote-User,X-Other-User --requestheader-group-headers=X-Remote-Group
    --requestheader-extra-headers-prefix=X-Remote-Extra-";

fn raise_open_file_limit() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Nofile).maximum;
    let _ = setrlimit(Nofile, Rlimit { current: maximum, maximum });
}
