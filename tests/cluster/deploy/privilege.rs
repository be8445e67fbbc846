//! What the chart's accounts may do, in dry runs on a real apiserver. Each refused request differs in
//! one respect from one that is allowed.

use serde_json::{Value, json};

use super::release::{NAMESPACE, Release};
use crate::harness::{
    Client, Options, Reply, eventually,
    fixtures::{Account, named, pod, rule},
    process::output_of,
    until,
};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
const AGENTS: &str = "kube-flannel";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Admission {
    Allowed,
    RefusedByPolicy,
    RefusedByRbac,
}

use Admission::{Allowed, RefusedByPolicy, RefusedByRbac};

#[tokio::test(flavor = "multi_thread")]
async fn the_accounts_are_confined() {
    check_every_policy(Options::default()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_accounts_are_confined_on_the_oldest_kubernetes() {
    check_every_policy(Options { version: Some("1.30.3"), ..Options::default() }).await;
}

async fn check_every_policy(options: Options) {
    let release = Release::install(
        options,
        "enroll.enabled=true,presets.flannel=true,enroll.accounts={logging:shipper}",
    )
    .await;
    let _controller = release.start_controllers("validatingadmissionpolicy-status-controller");
    let hooks = output_of(release.helm("get hooks kube-levee")).await;
    release
        .kubectl(&format!("create -f {}", release.plane.folder.write("hooks.yaml", hooks)))
        .await;
    let admin = release.plane.admin();
    admin.create("/api/v1/namespaces", named(AGENTS)).await;
    let enroll = release.client_of("kube-levee-enroll").await;
    let give_back = release.client_of("kube-levee-give-back").await;

    only_enrolled_pods_are_deleted(&admin, [&enroll, &give_back]).await;
    only_the_give_back_evicts_and_only_beside_workloads(&admin, &enroll, &give_back).await;
    only_our_service_and_its_slice_are_written(&admin, &enroll).await;
    only_our_secrets_are_written(&enroll).await;
    only_our_config_maps_are_written(&admin, &enroll).await;
    only_the_ca_bundle_is_changed(&admin, &enroll).await;
    only_repairs_are_recorded(&enroll).await;
    replicas_read_only_the_off_switch(&release.client_of("kube-levee").await).await;
    no_policy_has_type_warnings(&admin).await;
    the_namespace_goes_only_after_an_uninstall(&release).await;
}

fn path(namespace: &str, rest: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{rest}")
}

fn admission_of(reply: &Reply) -> Admission {
    let text = reply.text();
    if reply.status < 300 {
        return Allowed;
    }
    assert!(reply.status == 403 && !text.contains("resulted in error"), "{text}");
    if text.contains("ValidatingAdmissionPolicy") { RefusedByPolicy } else { RefusedByRbac }
}

async fn dry_run(client: &Client, method: &str, path: &str, body: Option<&Value>) -> Admission {
    admission_of(&client.send(method, &format!("{path}?dryRun=All"), body).await)
}

/// The apiserver takes a moment to load a new policy.
async fn until_refused(client: &Client, method: &str, path: &str, body: Option<&Value>) {
    until(&format!("a policy refuses {method} {path}"), async || {
        dry_run(client, method, path, body).await == RefusedByPolicy
    })
    .await;
}

fn changed(object: &Value, pointer: &str, value: Value) -> Value {
    let mut object = object.clone();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    object.pointer_mut(parent).unwrap()[key] = value;
    object
}

async fn only_enrolled_pods_are_deleted(admin: &Client, accounts: [&Client; 2]) {
    let pods = path(AGENTS, "pods");
    let cases = [
        ("unlabelled", json!(null), RefusedByPolicy),
        ("labelled", json!({ "app": "a" }), RefusedByPolicy),
        ("of-another", json!({ "kube-levee.io/enrolled": "another" }), RefusedByPolicy),
        ("enrolled", json!({ "kube-levee.io/enrolled": "kube-levee" }), Allowed),
        ("on-service", json!({ "kube-levee.io/enrolled-on-service": "kube-levee" }), Allowed),
    ];
    for (name, labels, _) in &cases {
        admin.create(&pods, changed(&pod(name, "node"), "/metadata/labels", labels.clone())).await;
    }
    let enrol = json!({ "metadata": { "labels": { "kube-levee.io/enrolled": "kube-levee" } } });
    for account in accounts {
        until_refused(account, "DELETE", &format!("{pods}/unlabelled"), None).await;
        assert_eq!(dry_run(account, "DELETE", &pods, None).await, RefusedByRbac);
        for (name, _, expected) in &cases {
            let pod = format!("{pods}/{name}");
            assert_eq!(dry_run(account, "DELETE", &pod, None).await, *expected, "{name}");
            assert_eq!(dry_run(account, "PATCH", &pod, Some(&enrol)).await, RefusedByRbac);
        }
    }
}

async fn only_the_give_back_evicts_and_only_beside_workloads(
    admin: &Client,
    enroll: &Client,
    give_back: &Client,
) {
    admin.create("/api/v1/namespaces", named("logging")).await;
    admin.create(&path("logging", "pods"), pod("enrolled", "node")).await;
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": "enrolled" } });
    let beside_workloads = path("logging", "pods/enrolled/eviction");
    let elsewhere = path(AGENTS, "pods/enrolled/eviction");
    until_refused(give_back, "POST", &elsewhere, Some(&eviction)).await;
    assert_eq!(dry_run(give_back, "POST", &beside_workloads, Some(&eviction)).await, Allowed);
    for evict in [beside_workloads, elsewhere] {
        assert_eq!(dry_run(enroll, "POST", &evict, Some(&eviction)).await, RefusedByRbac);
        assert_eq!(dry_run(admin, "POST", &evict, Some(&eviction)).await, Allowed);
    }
}

async fn only_our_service_and_its_slice_are_written(admin: &Client, enroll: &Client) {
    let service =
        json!({ "metadata": { "name": "kube-levee-api" }, "spec": { "ports": [{ "port": 443 }] } });
    let labels = json!({ "kubernetes.io/service-name": "kube-levee-api" });
    let slice = json!({
        "metadata": { "name": "kube-levee-api-fallback", "labels": labels },
        "addressType": "IPv4", "endpoints": [],
    });
    let in_any = |group: &str, plural: &str, namespace: &str| {
        format!("{group}/namespaces/{namespace}/{plural}")
    };
    let another_name = ("/metadata/name", json!("another"));
    let of_services = vec![
        another_name.clone(),
        ("/spec/type", json!("NodePort")),
        ("/spec/type", json!("LoadBalancer")),
        ("/spec/externalIPs", json!(["192.0.2.9"])),
    ];
    let of_slices = vec![
        another_name,
        ("/metadata/labels", json!({ "kubernetes.io/service-name": "kube-levee-enroll" })),
        ("/metadata/labels", json!(null)),
    ];
    for (group, plural, ours, refused) in [
        ("/api/v1", "services", service, of_services),
        ("/apis/discovery.k8s.io/v1", "endpointslices", slice, of_slices),
    ] {
        let own = in_any(group, plural, NAMESPACE);
        for (pointer, value) in &refused {
            until_refused(enroll, "POST", &own, Some(&changed(&ours, pointer, value.clone())))
                .await;
        }
        let elsewhere = in_any(group, plural, "default");
        assert_eq!(dry_run(enroll, "POST", &elsewhere, Some(&ours)).await, RefusedByRbac);

        let made = enroll.create(&own, ours.clone()).await;
        let path = format!("{own}/{}", ours["metadata"]["name"].as_str().unwrap());
        assert_eq!(dry_run(enroll, "PUT", &path, Some(&made)).await, Allowed);
        for (pointer, value) in &refused[1..] {
            let update = changed(&made, pointer, value.clone());
            assert_eq!(
                dry_run(enroll, "PUT", &path, Some(&update)).await,
                RefusedByPolicy,
                "{pointer}"
            );
        }
        let another = admin.create(&own, changed(&ours, "/metadata/name", json!("another"))).await;
        for method in ["PUT", "PATCH", "DELETE"] {
            let admission =
                dry_run(enroll, method, &format!("{own}/another"), Some(&another)).await;
            assert_eq!(admission, RefusedByRbac, "{method} {plural}");
        }
    }
}

async fn only_our_secrets_are_written(enroll: &Client) {
    let secrets = path(NAMESPACE, "secrets");
    let secret = |name: &str, kind: &str| {
        let annotations = json!({ "kubernetes.io/service-account.name": "kube-levee" });
        let metadata = json!({ "name": name, "annotations": annotations });
        json!({ "metadata": metadata, "type": kind, "data": { "tls.crt": "", "tls.key": "" } })
    };
    let ours = secret("kube-levee-ca", "kubernetes.io/tls");
    for refused in [
        secret("another", "kubernetes.io/tls"),
        changed(&ours, "/metadata", json!({ "generateName": "kube-levee-ca" })),
        secret("kube-levee-ca", "Opaque"),
        secret("kube-levee-ca", "kubernetes.io/service-account-token"),
        secret("kube-levee-ca", "bootstrap.kubernetes.io/token"),
        secret("bootstrap-token-abcdef", "bootstrap.kubernetes.io/token"),
    ] {
        until_refused(enroll, "POST", &secrets, Some(&refused)).await;
    }
    assert_eq!(dry_run(enroll, "POST", &path(AGENTS, "secrets"), Some(&ours)).await, RefusedByRbac);
    for name in ["kube-levee-ca", "kube-levee-relay-tls", "kube-levee-replica-tls"] {
        let made = enroll.create(&secrets, secret(name, "kubernetes.io/tls")).await;
        let renewed = changed(&made, "/data/ca.crt", json!("Y2E="));
        let path = format!("{secrets}/{name}");
        assert_eq!(dry_run(enroll, "PUT", &path, Some(&renewed)).await, Allowed);
    }
}

async fn only_our_config_maps_are_written(admin: &Client, enroll: &Client) {
    let own = path(NAMESPACE, "configmaps");
    let labelled = |name: &str, label: &str| json!({ "metadata": { "name": name, "labels": { label: "kube-levee" } } });
    let published = labelled("kube-levee-relay", "kube-levee.io/published");
    let check = labelled("kube-levee-check", "kube-levee.io/webhook-check");
    let earlier_check = changed(&check, "/metadata/name", json!(null));
    let earlier_check =
        changed(&earlier_check, "/metadata/generateName", json!("kube-levee-check-"));
    until_refused(enroll, "POST", &own, Some(&named("another"))).await;
    for (namespace, map, expected) in [
        (NAMESPACE, &published, Allowed),
        (AGENTS, &published, Allowed),
        ("default", &published, RefusedByPolicy),
        (NAMESPACE, &labelled("kube-levee-off", "kube-levee.io/published"), RefusedByPolicy),
        (NAMESPACE, &check, Allowed),
        (NAMESPACE, &earlier_check, Allowed),
        (AGENTS, &check, RefusedByPolicy),
        (NAMESPACE, &named("kube-levee-check"), RefusedByPolicy),
        (NAMESPACE, &labelled("another", "kube-levee.io/webhook-check"), RefusedByPolicy),
    ] {
        let admission = dry_run(enroll, "POST", &path(namespace, "configmaps"), Some(map)).await;
        assert_eq!(admission, expected, "{map} in {namespace}");
    }
    let for_real = enroll.send("POST", &own, Some(&check)).await;
    assert_eq!(admission_of(&for_real), RefusedByPolicy);

    for (namespace, map, expected) in [
        (NAMESPACE, &published, Allowed),
        ("default", &published, Allowed),
        ("kube-public", &named("kube-levee-relay"), RefusedByPolicy),
    ] {
        admin.create(&path(namespace, "configmaps"), map.clone()).await;
        let update = changed(&published, "/data", json!({ "ca.crt": "new" }));
        let path = path(namespace, "configmaps/kube-levee-relay");
        assert_eq!(dry_run(enroll, "PUT", &path, Some(&update)).await, expected, "{namespace}");
    }
}

async fn only_the_ca_bundle_is_changed(admin: &Client, enroll: &Client) {
    let path = format!("{ADMISSION}/mutatingwebhookconfigurations/kube-levee-enroll");
    let stored = admin.get(&path).await.json();
    let trusting = changed(&stored, "/webhooks/0/clientConfig/caBundle", json!("Y2E="));
    let trusting = changed(&trusting, "/webhooks/1/clientConfig/caBundle", json!("Y2E="));
    let [pods, check] = [0, 1].map(|index| trusting["webhooks"][index].clone());
    let third = changed(&pods, "/name", json!("third.example.test"));
    let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1" });
    for (pointer, value) in [
        ("/webhooks/0/failurePolicy", json!("Fail")),
        ("/webhooks/0/matchConditions", json!(null)),
        ("/webhooks/0/rules/0/resources", json!(["secrets"])),
        ("/webhooks/0/clientConfig", json!({ "url": "https://example.test" })),
        ("/webhooks/1/clientConfig/service/name", json!("another")),
        ("/webhooks/1/objectSelector", json!({})),
        ("/webhooks/1/matchConditions", pods["matchConditions"].clone()),
        ("/webhooks", json!([pods, check, third])),
        ("/webhooks", json!([check, pods])),
        ("/webhooks", json!([pods])),
        ("/webhooks", json!([])),
        ("/metadata/labels/new", json!("label")),
        ("/metadata/labels", json!(null)),
        ("/metadata/annotations/new", json!("annotation")),
        ("/metadata/ownerReferences", json!([owner])),
        ("/metadata/finalizers", json!(["example.test/never"])),
    ] {
        until_refused(enroll, "PUT", &path, Some(&changed(&trusting, pointer, value))).await;
    }
    enroll.send("PUT", &path, Some(&trusting)).await.ok();

    let patching = enroll.header("content-type", "application/json-patch+json");
    for (pointer, value, expected) in [
        ("/webhooks/0/clientConfig/caBundle", json!("bmV3"), Allowed),
        ("/webhooks/0/timeoutSeconds", json!(30), RefusedByPolicy),
    ] {
        let patch = json!([{ "op": "add", "path": pointer, "value": value }]);
        assert_eq!(dry_run(&patching, "PATCH", &path, Some(&patch)).await, expected, "{pointer}");
    }
}

async fn only_repairs_are_recorded(enroll: &Client) {
    let events = path(AGENTS, "events");
    let repair = json!({
        "metadata": { "generateName": "enrolled." },
        "involvedObject": { "kind": "Pod", "namespace": AGENTS, "name": "enrolled" },
        "reason": "Repaired",
        "source": { "component": "kube-levee-enroll" },
    });
    for (pointer, value) in [
        ("/reason", json!("Killing")),
        ("/source/component", json!("kubelet")),
        ("/source", json!(null)),
        ("/reportingComponent", json!("kubelet")),
        ("/involvedObject/kind", json!("Secret")),
    ] {
        until_refused(enroll, "POST", &events, Some(&changed(&repair, pointer, value))).await;
    }
    assert_eq!(dry_run(enroll, "POST", &events, Some(&repair)).await, Allowed);
}

async fn replicas_read_only_the_off_switch(replica: &Client) {
    assert_eq!(replica.get(&path(NAMESPACE, "configmaps/kube-levee-off")).await.status, 404);
    assert_eq!(replica.get(&path(NAMESPACE, "configmaps/kube-levee-enroll")).await.status, 403);
    let switch = named("kube-levee-off");
    let admission = dry_run(replica, "POST", &path(NAMESPACE, "configmaps"), Some(&switch)).await;
    assert_eq!(admission, RefusedByRbac);
}

async fn no_policy_has_type_warnings(admin: &Client) {
    let policies = eventually("every policy is type-checked", async || {
        let list = admin.get(&format!("{ADMISSION}/validatingadmissionpolicies")).await.json();
        let policies = list["items"].as_array().unwrap().clone();
        let are_checked = policies.iter().all(|policy| policy["status"]["observedGeneration"] == 1);
        are_checked.then_some(policies)
    })
    .await;
    for policy in policies {
        let warnings = &policy["status"]["typeChecking"]["expressionWarnings"];
        assert!(warnings.is_null(), "{}: {warnings}", policy["metadata"]["name"]);
    }
}

async fn the_namespace_goes_only_after_an_uninstall(release: &Release) {
    let admin = release.plane.admin();
    let ours = format!("/api/v1/namespaces/{NAMESPACE}");
    until_refused(&admin, "DELETE", &ours, None).await;
    let refusal = admin.send("DELETE", &ours, None).await.text();
    assert!(refusal.contains("helm uninstall kube-levee --namespace levee-system"), "{refusal}");
    let another = format!("/api/v1/namespaces/{AGENTS}");
    assert_eq!(dry_run(&admin, "DELETE", &another, None).await, Allowed);

    output_of(release.helm("uninstall kube-levee --no-hooks")).await;
    until("the namespace can be deleted", async || {
        dry_run(&admin, "DELETE", &ours, None).await == Allowed
    })
    .await;
}

#[tokio::test]
async fn local_token_checks_come_with_the_rights_that_they_need() {
    let values = "upstreams={https://127.0.0.1:1},presets.flannel=true,localTokenChecks=true";
    let release = Release::install(Options::default(), values).await;
    let plane = &release.plane;
    let mut own =
        Account { namespace: NAMESPACE.into(), name: "kube-levee".into(), token: String::new() };
    own.token = plane.token(&own, json!({})).await;
    let agents = plane.account(&[rule("", "nodes", &["list"])]).await;
    let flags = format!("--local-token-checks --shared-identity {}", agents.user());
    let replica = plane.setup(own).start(&flags).await.ready().await;
    until("a pod's token is checked locally", async || {
        let agent = replica.anonymous().token(&plane.pod_token(&agents, "node").await);
        agent.get("/api/v1/nodes?resourceVersion=0").await.ok();
        replica.metric("levee_local_token_checks_total", &[]).await > 0.0
    })
    .await;
}
