//! What is in `deploy/`, and the certificates that go with it.

mod alerts;
mod hooks;
mod placement;
mod privilege;
mod publishing;
mod release;
pub mod scrape;
mod upgrades;

use std::{fs, process::Command};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    Client, ControlPlane, Options, Process, Proxy, Scratch,
    agents::{self, subscriptions},
    fixtures::{Account, PROXIES, everything, named},
    informer::{Informers, churn},
    process::{free_address, output_of, run},
    programs::{ROOT, on_path, tool},
    proxy::{can_mount, command, command_with_mount},
    skip, until,
};

pub fn helm(release: &str, values: &str) -> Command {
    let mut helm = tool("helm", "kubernetes-helm");
    helm.args([
        "template",
        release,
        &format!("{ROOT}/deploy/helm/kube-levee"),
        "--namespace=kube-system",
        "--kube-version=1.34.3",
        "--set",
        values,
    ]);
    helm
}

#[tokio::test(flavor = "multi_thread")]
async fn each_preset_serves_its_agent_from_the_cache() {
    if !can_mount("the chart") {
        return;
    }
    let plane = ControlPlane::start(Options::default()).await;
    let (admin, kubeconfig) = (plane.admin(), plane.admin().kubeconfig(&plane.folder, "admin"));
    agents::install(&plane).await;
    admin.create("/api/v1/namespaces", named("kube-flannel")).await;

    for (preset, namespace, agent) in [
        ("calico", "kube-system", "calico-node"),
        ("cilium", "kube-system", "cilium"),
        ("flannel", "kube-flannel", "flannel"),
        ("kube-proxy", "kube-system", "kube-proxy"),
    ] {
        let (pod, name) = (Scratch::new(), format!("{preset}-kube-levee"));
        let manifest = output_of(helm(
            preset,
            &format!("presets.{preset}=true,upstreams={{{}}}", admin.url()),
        ))
        .await;
        plane
            .kubectl(
                &kubeconfig,
                &format!("apply --validate=strict -f {}", pod.write("manifest.yaml", manifest)),
            )
            .await;

        // What the kubelet would do with the Deployment that the apiserver now holds.
        let spec = admin
            .get(&format!("/apis/apps/v1/namespaces/kube-system/deployments/{name}"))
            .await
            .json()["spec"]["template"]["spec"]
            .take();
        let (container, text) =
            (&spec["containers"][0], |value: &Value| value.as_str().unwrap().to_owned());
        for (mount, volume) in container["volumeMounts"]
            .as_array()
            .unwrap()
            .iter()
            .zip(spec["volumes"].as_array().unwrap())
        {
            let folder = text(&mount["mountPath"]).replace("/var/", "");
            match volume["configMap"]["name"].as_str() {
                Some(map) => {
                    let data = &admin
                        .get(&format!("/api/v1/namespaces/kube-system/configmaps/{map}"))
                        .await
                        .json()["data"];
                    data.as_object().unwrap().iter().for_each(|(file, contents)| {
                        drop(pod.write(&format!("{folder}/{file}"), text(contents)))
                    });
                }
                None if volume["secret"].is_null() => {}
                None => drop(plane.ca.server("kube-levee").save(&pod, &format!("{folder}/tls"))),
            }
        }
        let own = Account {
            namespace: "kube-system".into(),
            name: text(&spec["serviceAccountName"]),
            token: String::new(),
        };
        let own = Account { token: plane.token(&own, json!({})).await, ..own };
        for (file, contents) in
            [("token", &own.token), ("ca.crt", &plane.ca.pem()), ("namespace", &own.namespace)]
        {
            pod.write(&format!("run/secrets/kubernetes.io/serviceaccount/{file}"), contents);
        }
        let mut serve = command_with_mount(&pod, &pod.path("run"), "/var/run");
        serve.args(container["args"].as_array().unwrap().iter().map(text));
        serve.envs(
            container["env"]
                .as_array()
                .unwrap()
                .iter()
                .map(|variable| (text(&variable["name"]), text(&variable["value"]))),
        );
        // The `kubernetes` Service is unreachable before the network is up, and must not be needed.
        serve
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", free_address().port().to_string());
        let proxy = Proxy::spawn(serve, pod, &plane.ca.pem()).await.ready().await;

        admin
            .create(&format!("/api/v1/namespaces/{namespace}/serviceaccounts"), named(agent))
            .await;
        let agent =
            Account { namespace: namespace.into(), name: agent.into(), token: String::new() };
        plane.grant(&agent.user(), None, &[everything()]).await;
        let mut wanted = subscriptions(preset);
        wanted.retain(|subscription| {
            !subscription.path.contains("servicecidrs") || plane.is_at_least(33, "ServiceCIDRs")
        });
        let (streams, mut reviews) =
            (plane.streams_lists("streaming lists under a preset"), Vec::new());
        for node in ["a", "b"] {
            let client = proxy.anonymous().token(&plane.pod_token(&agent, node).await);
            join_all(wanted.iter().map(|subscription| subscription.open(&client, streams))).await;
            reviews.push(proxy.metric("levee_reviews_total", &["SubjectAccessReview"]).await);
        }
        assert_eq!(reviews[0], reviews[1], "the pods of {preset} share their verdicts");
        let as_proxy = plane.anonymous().token(&own.token);
        assert_eq!(as_proxy.get("/api/v1/secrets").await.status, 403);
        assert_eq!(as_proxy.header("impersonate-user", "anyone").get("/version").await.status, 403);
    }
}

#[tokio::test]
async fn the_chart_checks_its_values_and_the_plain_manifest_is_current() {
    for (values, complaint) in [
        ("replicas=3", "upstreams"),
        ("upstreams={http://a}", "upstreams"),
        ("upstreams={https://a},presets.calco=true", "calco"),
    ] {
        let (rendered, output) = run(helm("kube-levee", values)).await;
        assert!(!rendered && output.contains(complaint), "{output}");
    }
    let options = "upstreams={https://a},alerts.enabled=true,alerts.labels.a=b,serviceMonitor.enabled=true,frontProxySecretName=front,\
                   tls.certManager.enabled=true,tls.certManager.issuerRef.name=ca,extraResources={configmaps},config.client-qps=5,\
                   observe=true,replicas=4";
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(&output_of(helm("kube-levee", options)).await).unwrap();
    let of = |kind: &str| documents.iter().find(|document| document["kind"] == kind).unwrap();
    assert_eq!(
        (
            &of("PrometheusRule")["metadata"]["labels"]["a"],
            &of("Certificate")["spec"]["issuerRef"]["name"]
        ),
        (&json!("b"), &json!("ca"))
    );
    assert!(
        of("PrometheusRule")["spec"]["groups"].is_array()
            && of("ServiceMonitor")["spec"]["endpoints"][0]["port"] == "admin"
    );
    assert!(
        ["client-qps: 5", "observe-replicas: 4", "- configmaps", "proxy-client-key-file"]
            .iter()
            .all(|line| of("ConfigMap")["data"].to_string().contains(line))
    );

    let rendered = output_of(Command::new(format!("{ROOT}/scripts/render-manifest"))).await;
    assert!(
        rendered == fs::read_to_string(format!("{ROOT}/deploy/kube-levee.yaml")).unwrap(),
        "run scripts/render-manifest > deploy/kube-levee.yaml"
    );
}

#[tokio::test]
async fn the_usual_values_reach_the_pods_and_what_is_cached_gets_its_rights() {
    let values = "upstreams={https://a},enroll.enabled=true,ipv6=true,fullnameOverride=dyke,\
                  tolerations[0].key=t,affinity.podAffinity.x=y,topologySpreadConstraints[0].maxSkew=7,priorityClassName=p,\
                  podAnnotations.a=b,podLabels.c=d,extraEnv[0].name=E,extraVolumes[0].name=v,\
                  config.cache={leases.coordination.k8s.io},config.warm=configmaps:json,enroll.nodeSelector.gone=null";
    let digest = format!("sha256:{:064}", 7);
    let manifest = output_of(helm("kube-levee", &format!("{values},image.digest={digest}"))).await;
    let documents: Vec<Value> = serde_saphyr::from_multiple(&manifest).unwrap();
    assert!(!manifest.contains("kind: Job"), "kubectl would run the give-back as it installs");
    let of = |kind: &str, name: &str| {
        documents.iter().find(|one| one["kind"] == kind && one["metadata"]["name"] == name).unwrap()
    };
    let pod = &of("Deployment", "dyke")["spec"]["template"];
    for (pointer, expected) in [
        ("/spec/tolerations", json!([{ "key": "t" }])),
        ("/spec/affinity/podAffinity/x", json!("y")),
        ("/spec/topologySpreadConstraints", json!([{ "maxSkew": 7 }])),
        ("/spec/priorityClassName", json!("p")),
        ("/metadata/annotations/a", json!("b")),
        ("/metadata/labels/c", json!("d")),
        ("/spec/containers/0/env/6/name", json!("E")),
        ("/spec/volumes/5/name", json!("v")),
    ] {
        assert_eq!(pod.pointer(pointer), Some(&expected), "{pointer}");
    }
    let mut images = manifest.lines().filter(|line| line.trim_start().starts_with("image: "));
    assert!(images.clone().count() >= 3 && images.all(|line| line.ends_with(&digest)));
    assert!(manifest.contains("[::]:7443") && !manifest.contains("0.0.0.0"));
    assert!(!of("ConfigMap", "dyke-enroll").to_string().contains("gone"));
    let rights = of("ClusterRole", "dyke")["rules"].to_string();
    assert!(rights.contains(r#""leases""#) && rights.contains(r#""configmaps""#), "{rights}");
}

#[tokio::test]
async fn a_change_that_the_replicas_reload_rolls_no_pod() {
    let pods = async |values: &str| {
        let manifest =
            output_of(helm("kube-levee", &format!("upstreams={{https://a}},{values}"))).await;
        let documents: Vec<Value> = serde_saphyr::from_multiple(&manifest).unwrap();
        documents.into_iter().find(|one| one["kind"] == "Deployment").unwrap()["spec"].take()
    };
    let live = "rules[0].name=r,rules[0].match.users=a,rules[0].reject=true,config.client-qps=5,config.user-limits.a.qps=1,config.log-level=debug";
    let usual = pods("observe=false").await;
    assert_eq!(pods(live).await, usual);
    assert_ne!(pods("config.max-staleness=1m").await, usual);
}

#[tokio::test]
async fn kubectl_accepts_a_certificate_from_each_mode() {
    let plane = ControlPlane::shared().await;
    if !plane.programs.has("kube-controller-manager") {
        return skip("certs", "KUBEBUILDER_ASSETS has no kube-controller-manager");
    }
    let (home, account, namespace) =
        (Scratch::new(), plane.account(&[everything()]).await, plane.namespace().await);
    let (admin, (ca, key)) =
        (plane.admin().kubeconfig(&home, "admin"), plane.ca.pair().save(&home, "cluster-ca"));
    let mut manager = plane.programs.command("kube-controller-manager");
    manager.args([
        "--kubeconfig",
        &admin,
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=csrsigning",
    ]);
    let _manager = Process::spawn(
        manager.args(["--cluster-signing-cert-file", &ca, "--cluster-signing-key-file", &key]),
        home.path("manager.log").into(),
    );
    let certs = |flags: &str| {
        let mut certs = command(&home);
        certs
            .args(["certs", "--name=127.0.0.1,levee.example", "--kubeconfig", &admin])
            .args(flags.split_whitespace());
        certs
    };
    let both =
        home.write("both.pem", [&ca, &key].map(|file| fs::read_to_string(file).unwrap()).concat());
    let signer = "--approve --signer kubernetes.io";
    for (folder, flags) in [
        ("ca", format!("--ca-cert {both} --ca-key {both}")),
        ("csr", format!("{signer}/kubelet-serving")),
        ("private", String::new()),
    ] {
        let secret = if flags.is_empty() { "private" } else { "tls" };
        output_of(certs(&format!("{flags} --output {folder} --secret {namespace}/{secret}"))).await;
        let file = |name: &str| home.path(&format!("{folder}/{name}"));
        let stored = plane
            .admin()
            .get(&format!("/api/v1/namespaces/{namespace}/secrets/{secret}"))
            .await
            .json();
        assert_eq!(
            stored["data"]["tls.crt"],
            base64::Engine::encode(
                &base64::prelude::BASE64_STANDARD,
                fs::read(file("tls.crt")).unwrap()
            )
        );

        assert!(!fs::read_to_string(file("ca.crt")).unwrap().contains("PRIVATE"));

        let serve = plane.setup(plane.account_in(PROXIES).await);
        let proxy = serve
            .start(&format!(
                "--tls-cert-file {} --tls-private-key-file {}",
                file("tls.crt"),
                file("tls.key")
            ))
            .await;
        let trusted = if flags.is_empty() {
            fs::read_to_string(file("ca.crt")).unwrap()
        } else {
            plane.ca.pem()
        };
        let kubeconfig =
            Client::new(proxy.address, &trusted).token(&account.token).kubeconfig(&home, "agent");
        assert!(plane.kubectl(&kubeconfig, "auth whoami").await.contains(&account.user()));
    }
    for (flags, complaint) in [
        (format!("{signer}/kube-apiserver-client -o refused"), "another --signer"),
        ("-o ca".into(), "another CA"),
        (format!("--secret {namespace}/tls"), "another CA"),
    ] {
        let (issued, output) = run(certs(&flags)).await;
        assert!(!issued && output.contains(complaint), "{output}");
    }
    for destination in ["--output=private".into(), format!("--secret={namespace}/private")] {
        let renew = |flags: &[&str]| {
            let mut renew = command(&home);
            renew
                .args(["certs", "--name=LEVEE.example", "--kubeconfig", &admin, &destination])
                .args(flags);
            run(renew)
        };
        let (issued, output) = renew(&[]).await;
        assert!(
            !issued && output.contains(r#"["127.0.0.1"]"#) && output.contains("--drop-names"),
            "{output}"
        );
        assert!(renew(&["--drop-names"]).await.0 && renew(&[]).await.0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn haproxy_keeps_agents_working_when_every_replica_is_stopped() {
    let Some(haproxy) = on_path("haproxy") else { return skip("HAProxy", "it is not installed") };
    let flags = vec!["--anonymous-auth=false".into()];
    let plane = ControlPlane::start(Options { flags, ..Options::default() }).await;
    let (crd, folder, address) = (plane.crd(false).await, Scratch::new(), free_address());
    let mut replicas = join_all((0..3).map(|_| plane.proxy(""))).await;
    let mut config = fs::read_to_string(format!("{ROOT}/deploy/haproxy.cfg"))
        .unwrap()
        .replace("192.0.2.10:6443", &address.to_string());
    for (number, replica) in (1..).zip(&replicas) {
        config = config.replace(
            &format!("192.0.2.1{number}:7443 port 7444"),
            &format!("{} port {}", replica.address, replica.admin_address.port()),
        );
        config = config.replace(&format!("192.0.2.{number}:6443"), &plane.address.to_string());
    }
    assert!(!config.contains("192.0.2"), "every address must be on loopback");
    let _haproxy = Process::spawn(
        Command::new(haproxy).args(["-db", "-f", &folder.write("haproxy.cfg", config)]),
        folder.path("log").into(),
    );
    let client = plane.anonymous().token(&plane.account(&[crd.readable()]).await.token).at(address);
    let served = async || {
        client
            .fresh()
            .try_send("GET", &format!("{}?resourceVersion=0", crd.path()), None)
            .await
            .ok()
            .map(|reply| reply.served().to_owned())
    };
    until("a replica serves", async || served().await.as_deref() == Some("hit")).await;
    let informers = Informers::start(&client, &crd.path(), 8).await;

    replicas.clear();
    churn(&plane.admin(), &crd, 30).await;
    informers.until_right(&plane.admin()).await;
    until("the apiserver serves", async || served().await.as_deref() == Some("direct")).await;
}
