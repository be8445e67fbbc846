//! Which pods of `enroll.accounts` are enrolled, and how they change.

use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};

use super::{HOUR, fleet, node, now, pod, relays, typed};
use crate::enroll::{
    decision::{Facts, enrol, readmit},
    redirect::ACCOUNT_FOLDER,
    repair::plan::cut_off,
    service::ServiceAddresses,
    skip::Skip,
    state::{PodState, Way},
    workload::WorkloadName,
};

/// A Deployment's pod on the pod network, and all else that the decision reads.
fn usual() -> Value {
    let bundle = json!({ "metadata": { "name": "bundle" }, "data": { "ca.crt": "" } });
    json!({
        "pod": {
            "metadata": { "namespace": "ns", "labels": { "app": "a" } },
            "spec": {
                "serviceAccountName": "shipper",
                "containers": [{ "volumeMounts": [{ "name": "access", "mountPath": ACCOUNT_FOLDER }] }],
                "volumes": [{ "name": "access", "projected": { "sources": [{ "configMap": { "name": "kube-root-ca.crt" } }] } }],
            },
        },
        "settings": { "workloads": ["ns:shipper"] },
        "relays": { "metadata": {}, "spec": { "template": { "spec": { "tolerations": [{ "operator": "Exists" }] } } } },
        "owner": { "metadata": {} },
        "bundle": bundle,
        "policies": [],
        "second relay": "ready",
        "second taints": [],
        "has service": true,
    })
}

/// The cluster has the nodes `a` and `b`, each in a pool of its name.
fn admit(changes: &[(&str, Value)]) -> Result<Value, Skip> {
    let mut case = usual();
    for (pointer, value) in changes {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        case.pointer_mut(parent).unwrap()[key] = value.clone();
    }
    let addresses =
        ServiceAddresses { ours: [10, 0, 0, 9].into(), second: [10, 0, 0, 1].into(), port: 443 };
    let facts = Facts {
        name: "levee".into(),
        settings: typed(case["settings"].clone()),
        relays: typed(case["relays"].clone()),
        published: typed(case["bundle"].clone()),
        bundle: typed(case["bundle"].clone()),
        owner: typed::<Option<Deployment>>(case["owner"].clone()).map(Into::into),
        service: (case["has service"] == true).then_some(addresses),
        network_policies: typed(case["policies"].clone()),
        ..Facts::default()
    };
    let nodes = ["a", "b"].map(|name| {
        let mut node = node(name, HOUR);
        node.labels.insert("pool".into(), name.into());
        if name == "b" {
            node.taints = typed(case["second taints"].clone());
        }
        node
    });
    let second_relay = case["second relay"].as_str().unwrap();
    let relays = [relays("a", &["ready"]), relays("b", &[second_relay])].concat();
    let mut pod = case["pod"].clone();
    let patch =
        enrol(&typed(pod.clone()), &facts, None, &fleet(nodes.into(), relays, Vec::new()), now())?;
    json_patch::patch(&mut pod, &patch).unwrap();
    Ok(pod)
}

#[test]
fn a_pod_on_the_pod_network_gets_the_usual_name_and_two_addresses_for_it() {
    let own_alias = json!({ "ip": "10.1.1.1", "hostnames": ["other"] });
    let pod = admit(&[("/pod/spec/hostAliases", json!([own_alias]))]).unwrap();
    let alias = |ip| json!({ "ip": ip, "hostnames": ["kubernetes.default.svc"] });
    assert_eq!(
        pod["spec"]["hostAliases"],
        json!([own_alias, alias("10.0.0.9"), alias("10.0.0.1")])
    );
    let env = json!([
        { "name": "KUBERNETES_SERVICE_HOST", "value": "kubernetes.default.svc" },
        { "name": "KUBERNETES_SERVICE_PORT", "value": "443" },
    ]);
    assert_eq!(pod["spec"]["containers"][0]["env"], env);
    assert_eq!(pod["spec"]["volumes"][0]["projected"]["sources"][0]["configMap"]["name"], "bundle");
    let labels = json!({ "app": "a", "kube-levee.io/enrolled-on-service": "levee" });
    assert_eq!(pod["metadata"]["labels"], labels);
}

#[test]
fn each_choice_and_each_doubt_has_its_effect() {
    use Skip::*;

    let on_the_host = || ("/pod/spec/hostNetwork", json!(true));
    let in_pool_a = || ("/pod/spec/nodeSelector", json!({ "pool": "a" }));
    let canary = || ("/settings/nodeSelector", json!({ "pool": "a" }));
    let broken_relay = || ("/second relay", json!("ErrImagePull"));
    let no_relays = || ("/settings/withoutRelays", json!(true));
    let wildcard = || ("/settings/workloads", json!(["ns:*"]));
    let opt =
        |choice: &str| ("/owner/metadata/annotations", json!({ "kube-levee.io/enroll": choice }));
    let proxy = || ("/pod/spec/containers/0/env", json!([{ "name": "https_proxy", "value": "a" }]));
    let policy = |kind: &str, labels: Value| {
        let spec = json!({ "policyTypes": [kind], "podSelector": { "matchLabels": labels } });
        ("/policies", json!([{ "metadata": {}, "spec": spec }]))
    };
    let own_alias = json!([{ "ip": "10.1.1.1", "hostnames": ["kubernetes.default.svc"] }]);
    let tainted = |key: &str| ("/second taints", json!([{ "key": key, "effect": "NoSchedule" }]));
    let access = usual()["pod"]["spec"]["volumes"][0].clone();
    let own_ca = json!({ "name": "own", "configMap": { "name": "kube-root-ca.crt" } });
    let ours = json!({ "app.kubernetes.io/name": "kube-levee-enroll" });
    for (changes, expected) in [
        (vec![], Ok(Way::Service)),
        (vec![wildcard()], Ok(Way::Service)),
        (vec![("/settings/workloads", json!(["ns:other", "other:*"]))], Err(OtherAccount)),
        (vec![wildcard(), ("/pod/metadata/labels", ours)], Err(OurOwn)),
        (vec![("/owner", json!(null))], Err(NotReplaced)),
        // Typha is such a pod.
        (
            vec![on_the_host(), ("/settings", json!({ "accounts": ["ns:shipper"] }))],
            Err(NotAnAgent),
        ),
        (vec![opt("false")], Err(OptedOut)),
        (vec![("/has service", json!(false))], Err(NoService)),
        (vec![canary()], Err(NodeNotChosen)),
        (vec![canary(), in_pool_a()], Ok(Way::Service)),
        (vec![("/pod/spec/nodeSelector", json!({ "pool": "c" }))], Err(NoNode)),
        (vec![broken_relay(), no_relays()], Ok(Way::Service)),
        (vec![on_the_host()], Ok(Way::Relay)),
        (vec![on_the_host(), no_relays()], Err(NoRelays)),
        (vec![on_the_host(), broken_relay()], Err(RelayFailing)),
        (vec![on_the_host(), broken_relay(), in_pool_a()], Ok(Way::Relay)),
        (vec![on_the_host(), broken_relay(), tainted("dedicated")], Ok(Way::Relay)),
        (
            vec![on_the_host(), broken_relay(), tainted("node.kubernetes.io/unschedulable")],
            Err(RelayFailing),
        ),
        (vec![("/pod/spec/volumes", json!([access, own_ca]))], Err(OtherCredentials)),
        (vec![proxy()], Err(HttpsProxy)),
        (vec![proxy(), opt("true")], Ok(Way::Service)),
        (vec![policy("Egress", json!({}))], Err(EgressPolicy)),
        (vec![policy("Egress", json!({ "app": "a" }))], Err(EgressPolicy)),
        (vec![policy("Egress", json!({ "app": "a" })), opt("true")], Ok(Way::Service)),
        (vec![policy("Egress", json!({ "app": "b" }))], Ok(Way::Service)),
        (vec![policy("Ingress", json!({}))], Ok(Way::Service)),
        (vec![("/pod/spec/hostAliases", own_alias)], Err(OwnAddress("hostAliases"))),
        (
            vec![("/pod/spec/containers/0/args", json!(["--kubeconfig=/a"]))],
            Err(OwnAddress("kubeconfig")),
        ),
    ] {
        let way = admit(&changes).map(|pod| Way::of(&typed(pod)).unwrap());
        assert_eq!(way, expected, "{changes:?}");
    }
}

#[test]
fn a_proxy_from_a_later_webhook_takes_our_host_away_unless_the_workload_has_opted_in() {
    for (annotations, first) in [
        (json!({}), "KUBERNETES_SERVICE_PORT"),
        (json!({ "kube-levee.io/enroll": "true" }), "KUBERNETES_SERVICE_HOST"),
    ] {
        let mut pod = admit(&[("/owner/metadata/annotations", annotations)]).unwrap();
        let env = pod["spec"]["containers"][0]["env"].as_array_mut().unwrap();
        env.push(json!({ "name": "HTTPS_PROXY", "value": "a" }));
        let patch = readmit(&typed(pod.clone()), "bundle").unwrap();
        json_patch::patch(&mut pod, &patch).unwrap();
        assert_eq!(pod["spec"]["containers"][0]["env"][0]["name"], first);
    }
}

#[test]
fn only_a_pod_that_would_be_replaced_has_a_workload() {
    for (api_version, kind, name, expected) in [
        ("apps/v1", "DaemonSet", "a", Some("a")),
        ("apps/v1", "StatefulSet", "a", Some("StatefulSet/a")),
        ("apps/v1", "ReplicaSet", "a-b-5f7", Some("Deployment/a-b")),
        ("apps/v1", "ReplicaSet", "made-by-hand", None),
        ("batch/v1", "Job", "a", None),
        ("apps.kruise.io/v1", "DaemonSet", "a", None),
    ] {
        let owner =
            json!({ "apiVersion": api_version, "kind": kind, "name": name, "controller": true });
        let metadata =
            json!({ "labels": { "pod-template-hash": "5f7" }, "ownerReferences": [owner] });
        let workload = WorkloadName::of(&typed(json!({ "metadata": metadata })));
        assert_eq!(workload.clone().map(String::from).as_deref(), expected);
        assert_eq!(workload, expected.map(|text| text.to_owned().into()));
    }
}

#[test]
fn a_pod_on_the_pod_network_is_never_repaired() {
    for (way, is_repaired) in [(Way::Relay, true), (Way::Service, false)] {
        let enrolled = PodState { enrolment: Some(way), ..pod("agent", "n") };
        let fleet = fleet(vec![node("n", HOUR)], Vec::new(), vec![enrolled]);
        let (node, host) = fleet.live_hosts().next().unwrap();
        assert_eq!(!cut_off(node, host, None).is_empty(), is_repaired);
    }
}
