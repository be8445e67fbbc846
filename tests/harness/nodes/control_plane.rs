//! etcd, an apiserver, the controller manager and the scheduler, in the sandbox.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use rcgen::KeyPair;
use serde_json::json;

use super::site::{APISERVER, CONTROL_PLANE_ENDPOINT, SERVICES, Site};
use crate::harness::{Process, unique, until};

const CONTROLLERS: &str = "daemonset,deployment,replicaset,job,endpoint,endpointslice,\
                           garbagecollector,nodelifecycle,statefulset,disruption,serviceaccount,root-ca-cert-publisher";

pub struct SandboxedControlPlane {
    apiserver: Mutex<Option<Process>>,
    others: Vec<Process>,
    site: Arc<Site>,
}

impl SandboxedControlPlane {
    pub async fn start(site: Arc<Site>) -> Self {
        write_files(&site);
        let home = site.folder.root().display().to_string();
        let etcd =
            spawn(&site, &site.programs.etcd, &format!("--data-dir={home}/etcd --unsafe-no-fsync"));
        let mut plane = Self { apiserver: Mutex::default(), others: vec![etcd], site };
        plane.start_apiserver().await;

        let site = &plane.site;
        let common = format!(
            "--kubeconfig={} --leader-elect=false --secure-port=0 --kube-api-qps=200",
            site.kubeconfig
        );
        let manager = format!("{common} --controllers={CONTROLLERS} --root-ca-file={home}/ca.crt");
        plane.others.push(spawn(site, &site.program("kube-controller-manager"), &manager));
        plane.others.push(spawn(site, &site.program("kube-scheduler"), &common));
        plane
    }

    pub async fn start_apiserver(&self) {
        let home = self.site.folder.root().display();
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --advertise-address={} --service-cluster-ip-range={SERVICES}
             --tls-cert-file={home}/apiserver.crt --tls-private-key-file={home}/apiserver.key --client-ca-file={home}/ca.crt
             --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={home}/sa.pub
             --service-account-signing-key-file={home}/sa.key --authorization-mode=Node,RBAC --allow-privileged
             --kubelet-preferred-address-types=InternalIP --enable-aggregator-routing
             --audit-policy-file={home}/audit.json --audit-log-path={home}/audit.log",
            APISERVER.ip()
        );
        let mut apiserver = spawn(&self.site, &self.site.program("kube-apiserver"), &flags);
        until("the apiserver is ready", async || {
            apiserver.assert_running();
            let reply = self.site.admin.try_send("GET", "/readyz", None).await;
            reply.is_ok_and(|reply| reply.status == 200)
        })
        .await;
        *self.apiserver.lock().unwrap() = Some(apiserver);
    }

    pub fn kill_apiserver(&self) {
        *self.apiserver.lock().unwrap() = None;
    }

    /// Such as `v1.34.3`.
    pub async fn version(&self) -> String {
        let version = self.site.admin.get("/version").await.json();
        version["gitVersion"].as_str().unwrap().split(['+', '-']).next().unwrap().to_owned()
    }

    /// How many lists and watches a service account has made of the apiserver.
    pub fn reads_by(&self, user: &str) -> usize {
        let log = fs::read_to_string(self.site.folder.path("audit.log")).unwrap();
        let needle = format!(r#""username":"{user}""#);
        log.lines().filter(|line| line.contains(&needle)).count()
    }

    /// Drops what `source` sends to the apiserver's own address. The control plane's endpoint stays open.
    pub async fn raise_firewall_against(&self, source: &str) {
        self.nft(&format!(
            "add table ip firewall; add chain ip firewall input {{ type filter hook input priority 0; }}; \
             add rule ip firewall input ip saddr {source} ip daddr {} tcp dport {} drop",
            APISERVER.ip(),
            APISERVER.port(),
        ))
        .await;
    }

    pub async fn remove_firewall(&self) {
        self.nft("delete table ip firewall").await;
    }

    async fn nft(&self, script: &str) {
        self.site.sandbox.shell(&format!("{} '{script}'", self.site.nft.display())).await;
    }
}

fn write_files(site: &Site) {
    let Site { folder, ca, .. } = site;
    let own = APISERVER.ip().to_string();
    let endpoint = CONTROL_PLANE_ENDPOINT.ip().to_string();
    let names = ["127.0.0.1", &own, &endpoint, "203.0.113.1", "kubernetes.default.svc"];
    ca.server_for("kube-apiserver", &names, Duration::from_secs(86_400)).save(folder, "apiserver");
    folder.write("ca.crt", ca.pem());

    let signing = KeyPair::generate().unwrap();
    folder.write("sa.pub", signing.public_key_pem());
    folder.write("sa.key", signing.serialize_pem());

    let rule = json!({
        "level": "Metadata", "verbs": ["list", "watch"], "userGroups": ["system:serviceaccounts"],
        "omitStages": ["ResponseStarted", "ResponseComplete"],
    });
    let policy = json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule] });
    folder.write("audit.json", policy.to_string());
}

fn spawn(site: &Site, program: &Path, flags: &str) -> Process {
    let log = unique(program.file_name().unwrap().to_str().unwrap());
    let mut command = site.sandbox.command(program);
    command.args(flags.split_whitespace());
    Process::spawn(&mut command, site.folder.path(&log).into())
}
