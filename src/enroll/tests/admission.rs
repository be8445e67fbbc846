//! Which pods are enrolled, and how they change.

use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, json};

use super::{HOUR, fleet, node, now, relays, seconds, typed};
use crate::enroll::{
    decision::{Candidate, Facts, enrol, readmit},
    fleet::Fleet,
    placement,
    redirect::ACCOUNT_FOLDER,
    skip::Skip,
    state::NodeState,
};

/// kube-proxy's pod, and everything else that the decision reads. Each key `newer` stands for a field
/// of a later Kubernetes.
fn usual() -> Value {
    let token = json!({ "serviceAccountToken": { "path": "token" }, "newer": 1 });
    let root_ca = json!({ "configMap": { "name": "kube-root-ca.crt", "newer": 2 } });
    let owner = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "kube-proxy", "controller": true });
    let bundle = json!({ "metadata": { "name": "bundle" }, "data": { "ca.crt": "" } });
    let cluster = json!({ "server": "https://old", "certificate-authority": format!("{ACCOUNT_FOLDER}/ca.crt") });
    json!({
        "pod": {
            "metadata": { "namespace": "ns", "labels": { "app": "a" }, "ownerReferences": [owner], "newer": 3 },
            "spec": {
                "hostNetwork": true,
                "serviceAccountName": "kube-proxy",
                "newer": 4,
                "containers": [{
                    "command": ["/usr/local/bin/kube-proxy", "--config=/etc/proxy/config"],
                    "env": [
                        { "name": "A", "value": "$(KUBERNETES_SERVICE_HOST)" },
                        { "name": "KUBERNETES_SERVICE_HOST", "value": "old" },
                        { "name": "B", "valueFrom": { "newer": 5 } },
                        { "name": "KUBERNETES_SERVICE_PORT", "valueFrom": { "newer": 6 } },
                    ],
                    "volumeMounts": [
                        { "name": "access", "mountPath": ACCOUNT_FOLDER },
                        { "name": "files", "mountPath": "/etc/proxy/" },
                    ],
                }, { "name": "without the account" }],
                "volumes": [
                    { "name": "access", "projected": { "sources": [token, root_ca] } },
                    { "name": "files", "configMap": { "name": "proxy" } },
                ],
            },
        },
        "settings": { "accounts": ["ns:kube-proxy"] },
        "relays": { "metadata": {}, "spec": { "template": { "spec": {} } } },
        "owner": { "metadata": {} },
        "published": bundle,
        "bundle": bundle,
        "kubeconfig": {
            "current-context": "default",
            "contexts": [{ "name": "default", "context": { "cluster": "c", "user": "u" } }],
            "clusters": [{ "name": "c", "cluster": cluster }],
            "users": [{ "name": "u", "user": { "tokenFile": format!("{ACCOUNT_FOLDER}/token") } }],
        },
    })
}

fn usual_but(pointer: &str, value: Value) -> Value {
    let mut case = usual();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    case.pointer_mut(parent).unwrap()[key] = value;
    case
}

/// The pod as the apiserver has it once it has applied the patch.
fn admit_on(case: &Value, node: &NodeState, fleet: &Fleet) -> Result<Value, Skip> {
    let config = "clientConnection:\n  kubeconfig: /etc/proxy/kubeconfig";
    let files = json!({ "config": config, "kubeconfig": case["kubeconfig"].to_string() });
    let facts = Facts {
        name: "levee".into(),
        settings: typed(case["settings"].clone()),
        relays: typed(case["relays"].clone()),
        published: typed(case["published"].clone()),
        bundle: typed(case["bundle"].clone()),
        owner: typed::<Option<DaemonSet>>(case["owner"].clone()).map(Into::into),
        config_maps: typed(
            json!({ "proxy": { "data": files }, "cni": { "data": { "config": case["cni"].as_str().unwrap_or_default() } } }),
        ),
        ..Facts::default()
    };
    let mut pod = case["pod"].clone();
    let candidate = Candidate { node, may_be_trusted: case["repaired"] != true };
    let patch = enrol(&typed(pod.clone()), &facts, Some(candidate), fleet, now())?;
    json_patch::patch(&mut pod, &patch).unwrap();
    Ok(pod)
}

fn admit(case: &Value) -> Result<Value, Skip> {
    let fleet = fleet(vec![node("n", HOUR)], relays("n", &["ready"]), Vec::new());
    admit_on(case, &node("n", HOUR), &fleet)
}

#[test]
fn only_the_address_and_the_ca_change_and_unknown_fields_survive() {
    let case = usual_but("/pod/spec/containers/0/args", json!(["--master", "https://other"]));
    let mut expected = case["pod"].clone();
    expected["metadata"]["labels"]["kube-levee.io/enrolled"] = "levee".into();
    expected["metadata"]["annotations"] = json!({ "kube-levee.io/trusts": "" });
    let spec = &mut expected["spec"];
    spec["volumes"][0]["projected"]["sources"][1]["configMap"]["name"] = "bundle".into();
    spec["containers"][0]["args"] =
        json!(["--master", "https://other", "--master=https://127.0.0.1:7442"]);
    spec["containers"][0]["env"] = json!([
        { "name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1" },
        { "name": "KUBERNETES_SERVICE_PORT", "value": "7442" },
        { "name": "A", "value": "$(KUBERNETES_SERVICE_HOST)" },
        { "name": "B", "valueFrom": { "newer": 5 } },
    ]);
    assert_eq!(admit(&case), Ok(expected));
}

#[test]
fn kube_proxy_gets_a_flag_only_if_it_has_a_kubeconfig() {
    let master = json!(["--master=https://127.0.0.1:7442"]);
    for (key, value, args) in [
        ("command", json!(["kube-proxy"]), &Value::Null),
        ("command", json!(["kube-proxy", "--kubeconfig", "/etc/proxy/kubeconfig"]), &master),
        ("command", json!(["kube-proxy", "--k8s-api-server-urls="]), &Value::Null),
        ("env", json!(null), &master),
    ] {
        let pod = admit(&usual_but(&format!("/pod/spec/containers/0/{key}"), value)).unwrap();
        let container = &pod["spec"]["containers"][0];
        assert_eq!(&container["args"], args);
        assert_eq!(container["env"][1]["value"], "7442");
    }
}

#[test]
fn any_doubt_leaves_the_pod_as_it_is() {
    use Skip::*;

    let opted_out = json!({ "kube-levee.io/enroll": "false" });
    let in_account = json!(format!("{ACCOUNT_FOLDER}/ca.crt"));
    let container = |key: &str| format!("/pod/spec/containers/0/{key}");
    let cluster = |key: &str| format!("/kubeconfig/clusters/0/cluster/{key}");
    for (pointer, value, why) in [
        ("/settings", json!(null), TurnedOff),
        ("/relays", json!(null), TurnedOff),
        ("/relays/metadata/deletionTimestamp", json!("2030-01-01T00:00:00Z"), TurnedOff),
        ("/published/metadata/annotations", json!({ "kube-levee.io/giving-back": "" }), GivingBack),
        ("/published", json!(null), NoBundle),
        ("/bundle", json!(null), NoBundle),
        ("/bundle/data/ca.crt", json!("an earlier CA"), NoBundle),
        ("/pod/metadata/namespace", json!("other"), OtherAccount),
        ("/pod/spec/serviceAccountName", json!("default"), OtherAccount),
        ("/pod/spec/hostNetwork", json!(false), NotAnAgent),
        ("/owner", json!(null), NotAnAgent),
        ("/pod/metadata/annotations", opted_out.clone(), OptedOut),
        ("/owner/metadata/annotations", opted_out, OptedOut),
        ("/settings/nodeSelector", json!({ "canary": "yes" }), NodeNotChosen),
        (&container("command"), json!(["/bin/sh", "-c", "kube-proxy"]), Wrapped),
        (&container("command"), json!(null), Wrapped),
        (&container("command"), json!(["kube-proxy", "--master=https://a"]), OwnAddress("master")),
        (&container("args"), json!(["--k8s-api-server-urls=a"]), OwnAddress("k8s-api-server")),
        (&container("env/0/name"), json!("KUBECONFIG"), OwnAddress("KUBECONFIG")),
        (&container("args"), json!(["--config", "/on/the/host"]), KubeconfigUnreadable),
        ("/pod/spec/volumes/1/configMap/items", json!([]), KubeconfigUnreadable),
        (&container("volumeMounts/0/mountPath"), json!("/elsewhere"), OtherCredentials),
        (&container("volumeMounts/1/mountPath"), in_account, OtherCredentials),
        ("/pod/spec/volumes/0/projected", json!(null), OtherCredentials),
        ("/pod/spec/containers", json!([]), OtherCredentials),
        (&cluster("certificate-authority"), json!("/etc/ca.crt"), KubeconfigUnusual),
        (&cluster("tls-server-name"), json!("a"), KubeconfigUnusual),
        ("/kubeconfig/users/0/user/client-certificate", json!("a"), KubeconfigUnusual),
        ("/kubeconfig/current-context", json!("other"), KubeconfigUnusual),
    ] {
        assert_eq!(admit(&usual_but(pointer, value)).err(), Some(why), "{pointer}");
    }
}

#[test]
fn a_node_needs_a_relay_that_works_or_is_likely_to() {
    use Skip::*;

    let elsewhere = || Some(RelayFailingElsewhere("recent".into()));
    // This node's age and relays, and those of the node that joined before it.
    type Case<'a> = (u64, &'a [&'a str], u64, &'a [&'a str], Option<Skip>);
    let cases: &[Case<'_>] = &[
        (3600, &["ready"], 600, &["ErrImagePull"], None),
        (3600, &["ErrImagePull", "ready"], 600, &["ready"], None),
        (3600, &["terminating"], 600, &["ready"], Some(RelayUnproven)),
        (5, &[], 600, &["ready"], None),
        (5, &["starting"], 600, &["ready"], None),
        (5, &["starting"], 10, &["starting"], None),
        (5, &["starting"], 10, &["never ready"], None),
        // It is old enough to have been repaired.
        (60, &["starting"], 600, &["ready"], Some(RelayUnproven)),
        (60, &[], 600, &["ready"], Some(RelayUnproven)),
        (5, &["ErrImagePull"], 600, &["ready"], Some(RelayFailing)),
        (5, &["never ready"], 600, &["ready"], Some(RelayReachesNoApiserver)),
        (5, &[], 10, &["ErrImagePull"], elsewhere()),
        (5, &[], 86_400, &["ImagePullBackOff"], elsewhere()),
        (5, &[], 90, &["starting"], elsewhere()),
        (5, &[], 90, &["never ready"], elsewhere()),
        (5, &[], 600, &["ready", "ErrImagePull"], elsewhere()),
    ];
    for (age, own, other_age, others, expected) in cases {
        let this = node("n", seconds(*age));
        let nodes = vec![this.clone(), node("recent", seconds(*other_age)), node("old", 99 * HOUR)];
        let relays = [relays("n", own), relays("recent", others), relays("old", &["ready"])];
        let fleet = fleet(nodes, relays.concat(), Vec::new());
        let why = admit_on(&usual(), &this, &fleet).err();
        assert_eq!(why, *expected, "{age} {own:?} {other_age} {others:?}");
    }
}

#[test]
fn a_new_node_is_not_trusted_if_it_differs_or_nothing_has_worked() {
    let working = fleet(vec![node("old", HOUR)], relays("old", &["ready"]), Vec::new());
    let labelled = |key: &str, value: &str| {
        let mut new = node("n", seconds(5));
        new.labels.insert(key.into(), value.into());
        new
    };
    let new = node("n", seconds(5));
    let from_the_future = NodeState { created: now() + HOUR, ..new.clone() };
    let pinned = usual_but("/relays/spec/template/spec/nodeSelector", json!({ "pool": "a" }));
    for (case, node, fleet, expected) in [
        (usual(), labelled("kubernetes.io/os", "windows"), &working, Some(Skip::NotLinux)),
        (usual(), labelled("kubernetes.io/arch", "s390x"), &working, Some(Skip::RelayUnproven)),
        (usual(), from_the_future, &working, Some(Skip::RelayUnproven)),
        (usual_but("/repaired", json!(true)), new.clone(), &working, Some(Skip::RelayUnproven)),
        (usual(), new.clone(), &Fleet::default(), Some(Skip::RelayUnproven)),
        (pinned.clone(), new, &working, Some(Skip::NoRelayWanted)),
        (pinned, labelled("pool", "a"), &working, None),
    ] {
        assert_eq!(admit_on(&case, &node, fleet).err(), expected, "{node:?}");
    }
}

#[test]
fn one_old_node_with_a_broken_relay_does_not_count_against_new_ones() {
    let new = node("n", seconds(5));
    for (newer_nodes, is_enrolled) in [(9, false), (10, true)] {
        let mut nodes = vec![node("broken", 9 * HOUR)];
        let mut all_relays = relays("broken", &["CrashLoopBackOff"]);
        for name in (0..newer_nodes).map(|number| format!("node-{number}")) {
            nodes.push(node(&name, HOUR));
            all_relays.extend(relays(&name, &["ready"]));
        }
        let fleet = fleet(nodes, all_relays, Vec::new());
        assert_eq!(admit_on(&usual(), &new, &fleet).is_ok(), is_enrolled);
    }
}

#[test]
fn placement_follows_affinity_and_taints() {
    let mut node = node("n", HOUR);
    node.taints = typed(json!([
        { "key": "gpu", "value": "big", "effect": "NoSchedule" },
        { "key": "spot", "effect": "PreferNoSchedule" },
    ]));
    let tolerating = |toleration: Value| json!({ "tolerations": [toleration] });
    let requiring = |term: Value| {
        let required = json!({ "nodeSelectorTerms": [{}, term] });
        let mut spec = tolerating(json!({ "operator": "Exists" }));
        spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            required;
        spec
    };
    let label = |key: &str, operator: &str| {
        let expression = json!({ "key": key, "operator": operator, "values": ["linux"] });
        requiring(json!({ "matchExpressions": [expression] }))
    };
    let not_here = json!({ "key": "metadata.name", "operator": "NotIn", "values": ["n"] });
    for (spec, fits) in [
        (json!({}), false),
        (tolerating(json!({ "operator": "Exists" })), true),
        (tolerating(json!({ "key": "gpu", "value": "big" })), true),
        (tolerating(json!({ "key": "gpu", "value": "small" })), false),
        (tolerating(json!({ "operator": "Exists", "effect": "NoExecute" })), false),
        (label("kubernetes.io/os", "In"), true),
        (label("kubernetes.io/os", "NotIn"), false),
        (label("type", "NotIn"), true),
        (label("type", "Exists"), false),
        (label("type", "DoesNotExist"), true),
        (label("kubernetes.io/os", "Gt"), false),
        (requiring(json!({ "matchFields": [not_here] })), false),
    ] {
        assert_eq!(placement::fits(&typed(spec.clone()), &node), fits, "{spec}");
    }
}

#[test]
fn a_kubeconfig_may_have_one_context_without_a_name() {
    let mut case = usual();
    case["kubeconfig"].as_object_mut().unwrap().remove("current-context");
    case["kubeconfig"]["contexts"][0].as_object_mut().unwrap().remove("name");
    assert!(admit(&case).is_ok());
}

#[test]
fn an_address_in_calicos_cni_config_is_moved_too() {
    let config = |address: &str, kubeconfig: &str| {
        format!(
            r#"{{"mtu": __CNI_MTU__, "a": "$(B)", "kubernetes": {{"k8s_api_root":"{address}","kubeconfig":"{kubeconfig}"}}}}"#
        )
    };
    let from_the_map = json!({
        "name": "CNI_NETWORK_CONFIG", "valueFrom": { "configMapKeyRef": { "name": "cni", "key": "config" } },
    });
    let moved = json!({
        "name": "CNI_NETWORK_CONFIG",
        "value": r#"{"mtu": __CNI_MTU__, "a": "$$(B)", "kubernetes": {"k8s_api_root": "https://127.0.0.1:7442","kubeconfig":"__KUBECONFIG_FILEPATH__"}}"#,
    });
    for (config, expected) in [
        (config("https://10.96.0.1:443", "__KUBECONFIG_FILEPATH__"), &moved),
        (
            config("https://__KUBERNETES_SERVICE_HOST__:443", "__KUBECONFIG_FILEPATH__"),
            &from_the_map,
        ),
        (config("https://10.96.0.1:443", "/etc/own-kubeconfig"), &from_the_map),
        ("{}".into(), &from_the_map),
    ] {
        let mut case = usual_but("/cni", config.into());
        case["pod"]["spec"]["containers"][0]["env"][2] = from_the_map.clone();
        assert_eq!(&admit(&case).unwrap()["spec"]["containers"][0]["env"][3], expected);
    }
}

#[test]
fn a_pod_that_is_admitted_again_has_a_host_and_a_port_that_belong_together() {
    let host = |value: &str| json!({ "name": "KUBERNETES_SERVICE_HOST", "value": value });
    let port = |value: &str| json!({ "name": "KUBERNETES_SERVICE_PORT", "value": value });
    let ours = [host("127.0.0.1"), port("7442")];
    // What another webhook has made of our variables, and what is left after us.
    for (changed, expected) in [
        (json!(ours), json!(ours)),
        (json!([host("aks"), ours[1]]), json!([host("aks")])),
        (json!([ours[0], ours[1], host("aks")]), json!([ours[0], host("aks")])),
        (json!([host("lb"), port("6443")]), json!([host("lb"), port("6443")])),
        (
            json!([ours[0], ours[1], host("lb"), port("1")]),
            json!([ours[0], ours[1], host("lb"), port("1")]),
        ),
    ] {
        let mut pod = admit(&usual()).unwrap();
        pod["spec"]["containers"][0]["env"] = changed;
        let mut right = pod.clone();
        right["spec"]["containers"][0]["env"] = expected;
        let patch = readmit(&typed(pod.clone()), "bundle").unwrap();
        json_patch::patch(&mut pod, &patch).unwrap();
        assert_eq!(pod, right);
    }
    let only_labelled =
        usual_but("/pod/metadata/labels", json!({ "kube-levee.io/enrolled": "levee" }));
    assert_eq!(readmit(&typed(only_labelled["pod"].clone()), "bundle"), None);
}
