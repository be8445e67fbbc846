//! Kubernetes' own programs work through the proxy, and their lists and watches stop there.

use std::{ffi::OsStr, os::fd::AsFd, path::PathBuf, process::Command, sync::Arc, time::Duration};

use serde_json::json;

use crate::fewer_bytes::fellow_watchers;
use crate::harness::{
    ControlPlane, Options, Process, Proxy,
    client::Watch,
    faulty_link::FaultyLink,
    fixtures::{Account, everything, pod},
    process::run,
    programs::on_path,
    skip, unique, until,
};

struct Stage {
    plane: Arc<ControlPlane>,
    proxy: Proxy,
    streaming: bool,
    /// With them, a program that watches all nodes shares a window.
    fellows: Vec<Watch>,
}

impl Stage {
    /// With streaming lists off and on, and then with compressed watches.
    async fn all(program: &str) -> Vec<Self> {
        let plane = ControlPlane::start(Options { audit: true, ..Options::default() }).await;
        let mut stages = Vec::new();
        for (streaming, compressed) in [(false, false), (true, false), (true, true)] {
            if !plane.programs.has(program) {
                skip(program, "KUBEBUILDER_ASSETS does not have it");
            } else if !streaming || plane.streams_lists(program) {
                let (flags, mut fellows) =
                    ("--cache * --cache secrets --lone-list-qps 0", Vec::new());
                let proxy = match compressed {
                    true => {
                        plane
                            .proxy_with_rule(
                                "compress-watches: true, omit: [managed-fields]",
                                flags,
                            )
                            .await
                    }
                    false => plane.proxy(flags).await,
                };
                if compressed {
                    let agent = proxy.client(&plane.account(&[everything()]).await).protobuf();
                    fellows = fellow_watchers(&agent, "/api/v1/nodes?resourceVersion=0").await;
                }
                stages.push(Self { plane: plane.clone(), proxy, streaming, fellows });
            }
        }
        stages
    }

    fn spawn(&self, mut command: Command, kubeconfig: &str, flags: &str) -> Process {
        command.args([
            "--kubeconfig",
            kubeconfig,
            &format!("--feature-gates=WatchListClient={}", self.streaming),
        ]);
        Process::spawn(
            command.args(flags.split_whitespace()),
            self.proxy.folder.path("client.log").into(),
        )
    }

    async fn start(&self, program: &str, flags: &str) -> (Process, Account) {
        let account = self.plane.account(&[everything()]).await;
        let kubeconfig = self.proxy.client(&account).kubeconfig(&self.proxy.folder, "client");
        (
            self.spawn(
                self.plane.programs.command(program),
                &kubeconfig,
                &format!("--secure-port=0 {flags}"),
            ),
            account,
        )
    }

    async fn assert_absorbed(&self, account: &Account, accepts_gzip: bool) {
        let upstream = self
            .plane
            .audit(&account.user())
            .into_iter()
            .filter(|event| event["verb"] == "list" || event["verb"] == "watch");
        assert_eq!(Vec::from_iter(upstream.map(|event| event["requestURI"].to_string())), [""; 0]);
        let hits = async |class| self.proxy.metric("levee_requests_total", &[class, "hit"]).await;
        if !self.fellows.is_empty() {
            let own = async |effect| {
                self.proxy.metric("levee_rule_requests_total", &[effect]).await
                    - self.fellows.len() as f64
            };
            assert!(own("omit").await >= 3.0);
            assert_eq!(own("compress-watches").await >= 3.0, accepts_gzip);
        }
        assert!(hits(r#"class="watch""#).await >= 3.0);
        assert!(
            (hits(r#"class="list""#).await < hits(r#"class="watch""#).await / 2.0)
                == self.streaming
        );
    }

    async fn node(&self) -> String {
        let (name, room) = (unique("node"), json!({ "pods": "110", "cpu": "4", "memory": "8Gi" }));
        let status = json!({ "allocatable": room, "capacity": room, "addresses": [{ "type": "InternalIP", "address": "127.0.0.2" }] });
        self.plane
            .admin()
            .create("/api/v1/nodes", json!({ "metadata": { "name": name }, "status": status }))
            .await;
        self.plane
            .admin()
            .patch(&format!("/api/v1/nodes/{name}"), json!({ "spec": { "taints": null } }))
            .await;
        name
    }
}

#[tokio::test]
async fn kube_scheduler_binds_a_pod() {
    for stage in Stage::all("kube-scheduler").await {
        let (admin, name) = (stage.plane.admin(), unique("pod"));
        let (mut scheduler, account) =
            stage.start("kube-scheduler", &format!("--leader-elect-resource-name={name}")).await;
        until("it watches", async || {
            stage.proxy.metric("levee_watchers", &[]).await >= 10.0 + stage.fellows.len() as f64
        })
        .await;
        stage.node().await;
        admin.create("/api/v1/namespaces/default/pods", pod(&name, "")).await;
        until("the pod is bound", async || {
            scheduler.assert_running();
            admin.get(&format!("/api/v1/namespaces/default/pods/{name}")).await.json()["spec"]["nodeName"].is_string()
        })
        .await;
        // It turns compression off in its own code.
        stage.assert_absorbed(&account, false).await;
    }
}

#[tokio::test]
async fn kube_controller_manager_scales_a_deployment_and_collects_its_garbage() {
    for stage in Stage::all("kube-controller-manager").await {
        let (admin, namespace, crd) =
            (stage.plane.admin(), stage.plane.namespace().await, stage.plane.crd(true).await);
        let flags = "--leader-elect=false --controllers=deployment,replicaset,garbagecollector --kube-api-qps=200";
        let (mut manager, account) = stage.start("kube-controller-manager", flags).await;
        let mut until_count = async |path: &str, count| {
            until(&format!("{path} has {count}"), async || {
                manager.assert_running();
                admin.get(path).await.list().items.len() == count
            })
            .await;
        };
        let (deployments, pods) = (
            format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
            format!("/api/v1/namespaces/{namespace}/pods"),
        );
        let template =
            json!({ "metadata": { "labels": { "a": "b" } }, "spec": pod("", "")["spec"] });
        let spec = json!({ "replicas": 2, "selector": { "matchLabels": { "a": "b" } }, "template": template });
        let deployment =
            admin.create(&deployments, json!({ "metadata": { "name": "d" }, "spec": spec })).await;
        let mut owned = crd.plain("owned");
        owned["metadata"]["ownerReferences"] = json!([{ "apiVersion": "apps/v1", "kind": "Deployment", "name": "d", "uid": deployment["metadata"]["uid"] }]);
        admin.create(&crd.path_in(&namespace), owned).await;
        until_count(&pods, 2).await;
        admin.patch(&format!("{deployments}/d"), json!({ "spec": { "replicas": 5 } })).await;
        until_count(&pods, 5).await;
        admin.delete(&format!("{deployments}/d")).await;
        until_count(&pods, 0).await;
        until_count(&crd.path_in(&namespace), 0).await;
        // It turns compression off in its own code.
        stage.assert_absorbed(&account, false).await;
    }
}

/// A network namespace for kube-proxy's rules, whose only way out is a link to the proxy.
struct Sandbox {
    holder: Process,
    link: FaultyLink,
    nft: PathBuf,
}

impl Sandbox {
    fn is_possible() -> bool {
        let has_programs = on_path("nft").is_some() && on_path("ip").is_some();
        let is_possible = rustix::process::geteuid().is_root() && has_programs;
        if !is_possible {
            skip("kube-proxy", "it needs root, nft and ip");
        }
        is_possible
    }

    async fn new(stage: &Stage) -> Self {
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "sh", "-c", r#""$0" link set lo up && echo up && exec sleep 600"#])
            .arg(on_path("ip").unwrap());
        let log = stage.proxy.folder.path(&unique("namespace"));
        let mut holder = Process::spawn(&mut holder, log.into());
        until("the namespace is up", async || {
            holder.assert_running();
            holder.log().contains("up")
        })
        .await;
        let namespace = std::fs::File::open(format!("/proc/{}/ns/net", holder.id())).unwrap();
        let listen = std::thread::spawn(move || {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
            std::net::TcpListener::bind("127.0.0.1:0").unwrap()
        });
        let listener = listen.join().unwrap();
        listener.set_nonblocking(true).unwrap();
        let link =
            FaultyLink::on(listener.try_into().unwrap(), &[stage.proxy.address], Duration::ZERO);
        Self { holder, link, nft: on_path("nft").unwrap() }
    }

    fn command(&self, program: &OsStr) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.holder.id())).arg(program);
        command
    }

    fn start_kube_proxy(&self, stage: &Stage, account: &Account, node: &str) -> Process {
        let client = stage.proxy.client(account).at(self.link.address);
        let kubeconfig = client.kubeconfig(&stage.proxy.folder, "client");
        // The zeros leave the machine's own settings alone.
        let flags = format!(
            "--hostname-override={node} --proxy-mode=nftables --cluster-cidr=10.244.0.0/16 --conntrack-max-per-core=0 \
             --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 --conntrack-udp-timeout=0 \
             --conntrack-udp-timeout-stream=0 --oom-score-adj=0"
        );
        let command = self.command(stage.plane.programs.command("kube-proxy").get_program());
        stage.spawn(command, &kubeconfig, &flags)
    }

    async fn until_rules_have(&self, kube_proxy: &mut Process, text: &str) {
        until(&format!("the rules have {text}"), async || {
            kube_proxy.assert_running();
            let mut list = self.command(self.nft.as_os_str());
            list.args(["list", "ruleset"]);
            run(list).await.1.contains(text)
        })
        .await;
    }
}

async fn kube_proxy_account(plane: &ControlPlane) -> Account {
    let account = plane.account_in("kube-system").await;
    let subject = json!({ "kind": "User", "name": account.user() });
    plane.bind(subject, None, "system:node-proxier").await;
    account
}

#[tokio::test]
async fn kube_proxy_writes_rules_for_a_new_service() {
    if !Sandbox::is_possible() {
        return;
    }
    for stage in Stage::all("kube-proxy").await {
        let sandbox = Sandbox::new(&stage).await;
        let account = kube_proxy_account(&stage.plane).await;
        let mut kube_proxy = sandbox.start_kube_proxy(&stage, &account, &stage.node().await);
        sandbox.until_rules_have(&mut kube_proxy, "10.96.0.1").await;
        let service = json!({ "metadata": { "name": unique("service") }, "spec": { "ports": [{ "port": 80 }] } });
        let service =
            stage.plane.admin().create("/api/v1/namespaces/default/services", service).await;
        let address = service["spec"]["clusterIP"].as_str().unwrap();
        sandbox.until_rules_have(&mut kube_proxy, address).await;
        stage.assert_absorbed(&account, true).await;
    }
}

#[tokio::test]
async fn kube_proxy_with_streaming_lists_starts_from_the_cache_while_there_is_no_apiserver() {
    let plane = ControlPlane::start(Options::default()).await;
    if !plane.programs.has("kube-proxy") {
        return skip("kube-proxy", "KUBEBUILDER_ASSETS does not have it");
    }
    if !Sandbox::is_possible() || !plane.streams_lists("kube-proxy") {
        return;
    }
    let proxy = plane.proxy("").await;
    let stage = Stage { plane: plane.clone(), proxy, streaming: true, fellows: Vec::new() };
    let account = kube_proxy_account(&plane).await;
    let node = stage.node().await;

    // A first run fills the mirrors. It sends only streaming lists, so only `watch` is reviewed.
    {
        let sandbox = Sandbox::new(&stage).await;
        let mut kube_proxy = sandbox.start_kube_proxy(&stage, &account, &node);
        sandbox.until_rules_have(&mut kube_proxy, "10.96.0.1").await;
        stage.proxy.until_metric("levee_watchers", &[], 4.0).await;
        assert_eq!(stage.proxy.metric("levee_requests_total", &[r#"class="list""#]).await, 0.0);
    }
    plane.kill_apiserver(plane.address);
    stage.proxy.until_metric("levee_upstream_endpoints", &["down"], 1.0).await;

    let sandbox = Sandbox::new(&stage).await;
    let mut kube_proxy = sandbox.start_kube_proxy(&stage, &account, &node);
    sandbox.until_rules_have(&mut kube_proxy, "10.96.0.1").await;
    assert!(stage.proxy.metric("levee_requests_total", &["no-proof", "503"]).await >= 3.0);
}
