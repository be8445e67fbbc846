//! Kubernetes' own programs work through the proxy, and their lists and watches stop there.

use std::{os::fd::AsFd, process::Command, sync::Arc, time::Duration};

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

#[tokio::test]
async fn kube_proxy_writes_rules_for_a_new_service() {
    let (true, Some(nft), Some(ip)) =
        (rustix::process::geteuid().is_root(), on_path("nft"), on_path("ip"))
    else {
        return skip("kube-proxy", "it needs root, nft and ip");
    };
    for stage in Stage::all("kube-proxy").await {
        // Its rules go into a network namespace of its own, whose only way out is a link.
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "sh", "-c", r#""$0" link set lo up && echo up && exec sleep 600"#])
            .arg(&ip);
        let mut holder =
            Process::spawn(&mut holder, stage.proxy.folder.path("namespace.log").into());
        until("the namespace is up", async || {
            holder.assert_running();
            holder.log().contains("up")
        })
        .await;
        let namespace = format!("/proc/{}/ns/net", holder.id());
        let inside = |program: &std::ffi::OsStr| {
            let mut command = Command::new("nsenter");
            command.arg(format!("--net={namespace}")).arg(program);
            command
        };
        let file = std::fs::File::open(&namespace).unwrap();
        let listen = std::thread::spawn(move || {
            rustix::thread::move_into_link_name_space(file.as_fd(), None).unwrap();
            std::net::TcpListener::bind("127.0.0.1:0").unwrap()
        });
        let listener = listen.join().unwrap();
        listener.set_nonblocking(true).unwrap();
        let link =
            FaultyLink::on(listener.try_into().unwrap(), &[stage.proxy.address], Duration::ZERO);

        let account = stage.plane.account_in("kube-system").await;
        stage
            .plane
            .bind(json!({ "kind": "User", "name": account.user() }), None, "system:node-proxier")
            .await;
        let kubeconfig =
            stage.proxy.client(&account).at(link.address).kubeconfig(&stage.proxy.folder, "client");
        // The zeros leave the machine's own settings alone.
        let flags = format!(
            "--hostname-override={} --proxy-mode=nftables --cluster-cidr=10.244.0.0/16 --conntrack-max-per-core=0 \
             --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 --conntrack-udp-timeout=0 \
             --conntrack-udp-timeout-stream=0 --oom-score-adj=0",
            stage.node().await
        );
        let mut kube_proxy = stage.spawn(
            inside(stage.plane.programs.command("kube-proxy").get_program()),
            &kubeconfig,
            &flags,
        );
        let mut until_rules_have = async |text: &str| {
            until(&format!("the rules have {text}"), async || {
                kube_proxy.assert_running();
                let mut list = inside(nft.as_os_str());
                list.args(["list", "ruleset"]);
                run(list).await.1.contains(text)
            })
            .await;
        };
        until_rules_have("10.96.0.1").await;
        let service = json!({ "metadata": { "name": unique("service") }, "spec": { "ports": [{ "port": 80 }] } });
        let service =
            stage.plane.admin().create("/api/v1/namespaces/default/services", service).await;
        until_rules_have(service["spec"]["clusterIP"].as_str().unwrap()).await;
        stage.assert_absorbed(&account, true).await;
    }
}
