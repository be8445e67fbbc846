//! The decisions that need no cluster.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    certificates::Certificates,
    decision::{Skip, can_run_relay},
    give_back::pods_at_a_time,
    kube_proxy,
    pod::{self, ACCOUNT_FOLDER},
    publish::check_that_no_relays_are_older,
    sightings::{KEEP_DEPARTED, Sightings},
};
use crate::{tls::pki::LIFETIME, upstream::directory::Apiserver};

fn kube_proxy_spec() -> Value {
    let sources = json!([{ "serviceAccountToken": { "path": "token" } }, { "configMap": { "name": "kube-root-ca.crt" } }]);
    json!({
        "containers": [{
            "command": ["/usr/local/bin/kube-proxy", "--config=/etc/proxy/config"],
            "env": [{ "name": "A", "value": "$(KUBERNETES_SERVICE_HOST)" }, { "name": "KUBERNETES_SERVICE_HOST", "value": "old" }],
            "volumeMounts": [{ "name": "access", "mountPath": ACCOUNT_FOLDER }, { "name": "files", "mountPath": "/etc/proxy/" }],
        }, { "name": "without the account" }],
        "volumes": [{ "name": "access", "projected": { "sources": sources } }, { "name": "files", "configMap": { "name": "proxy" } }],
    })
}

/// With one value of the spec or of the kubeconfig changed.
fn enrol(pointer: &str, value: Value) -> Result<Value, Skip> {
    let kubeconfig = json!({
        "current-context": "default",
        "contexts": [{ "name": "default", "context": { "cluster": "c", "user": "u" } }],
        "clusters": [{ "name": "c", "cluster": { "server": "https://old", "certificate-authority": format!("{ACCOUNT_FOLDER}/ca.crt") } }],
        "users": [{ "name": "u", "user": { "tokenFile": format!("{ACCOUNT_FOLDER}/token") } }],
    });
    let mut both = json!({ "spec": kube_proxy_spec(), "kubeconfig": kubeconfig });
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    both.pointer_mut(parent).unwrap()[key] = value;
    let data = json!({ "config": "clientConnection:\n  kubeconfig: /etc/proxy/kubeconfig", "kubeconfig": both["kubeconfig"].to_string() });
    let mut spec = pod::redirect(&both["spec"], "bundle")?;
    kube_proxy::redirect(&mut spec, &[("proxy".into(), data)].into()).map(|()| spec)
}

#[test]
fn only_the_address_and_the_ca_change() {
    let mut expected = kube_proxy_spec();
    expected["volumes"][0]["projected"]["sources"][1]["configMap"]["name"] = "bundle".into();
    expected["containers"][0]["args"] =
        json!(["--master", "https://other", "--master=https://127.0.0.1:7442"]);
    expected["containers"][0]["env"] = json!([
        { "name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1" },
        { "name": "KUBERNETES_SERVICE_PORT", "value": "7442" },
        { "name": "A", "value": "$(KUBERNETES_SERVICE_HOST)" },
    ]);
    assert_eq!(
        enrol("/spec/containers/0/args", json!(["--master", "https://other"])).unwrap(),
        expected
    );
    enrol("/spec/containers/0/args", json!(["--k8s-api-server-urls="])).unwrap();
    let in_cluster = enrol("/spec/containers/0/command", json!(["kube-proxy"])).unwrap();
    assert!(in_cluster["containers"][0]["args"].is_null());
    enrol(
        "/spec/containers/0/command",
        json!(["kube-proxy", "--kubeconfig", "/etc/proxy/kubeconfig"]),
    )
    .unwrap();
}

#[test]
fn any_doubt_leaves_the_pod_as_it_is() {
    for (pointer, value, why) in [
        ("/spec/containers/0/command", json!(["/bin/sh", "-c", "kube-proxy"]), "Wrapped"),
        ("/spec/containers/0/command", json!(null), "Wrapped"),
        ("/spec/containers/0/command", json!(["kube-proxy", "--master=https://a"]), "OwnAddress"),
        ("/spec/containers/0/args", json!(["--k8s-api-server-urls=https://a"]), "OwnAddress"),
        ("/spec/containers/0/env/0/name", json!("KUBECONFIG"), "OwnAddress"),
        ("/spec/containers/0/args", json!(["--config", "/on/the/host"]), "KubeconfigUnreadable"),
        ("/spec/volumes/1/configMap/items", json!([]), "KubeconfigUnreadable"),
        ("/spec/containers/0/volumeMounts/0/mountPath", json!("/elsewhere"), "OtherCredentials"),
        (
            "/spec/containers/0/volumeMounts/1/mountPath",
            json!(format!("{ACCOUNT_FOLDER}/ca.crt")),
            "OtherCredentials",
        ),
        ("/spec/volumes/0/projected", json!(null), "OtherCredentials"),
        ("/spec/containers", json!(7), "OtherCredentials"),
        (
            "/kubeconfig/clusters/0/cluster/certificate-authority",
            json!("/etc/ca.crt"),
            "KubeconfigUnusual",
        ),
        ("/kubeconfig/clusters/0/cluster/tls-server-name", json!("a"), "KubeconfigUnusual"),
        ("/kubeconfig/users/0/user/client-certificate", json!("a"), "KubeconfigUnusual"),
        ("/kubeconfig/current-context", json!("other"), "KubeconfigUnusual"),
    ] {
        let outcome = format!("{:?}", enrol(pointer, value).unwrap_err());
        assert!(outcome.starts_with(why), "{pointer}: {outcome}");
    }
}

#[test]
fn a_node_needs_a_relay_that_works_or_is_likely_to() {
    let ours = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let waiting = |reason| json!({ "phase": "Pending", "containerStatuses": [{ "restartCount": 0, "state": { "waiting": { "reason": reason } } }] });
    let ready =
        json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
    for (os, architecture, ready_elsewhere, own, expected) in [
        ("linux", "s390x", 0, Some(ready), "Ok(())"),
        ("linux", ours, 1, None, "Ok(())"),
        ("linux", ours, 1, Some(waiting("ContainerCreating")), "Ok(())"),
        ("linux", ours, 0, Some(waiting("ContainerCreating")), "Err(RelayUnproven)"),
        ("linux", "s390x", 1, None, "Err(RelayUnproven)"),
        ("linux", ours, 1, Some(waiting("ErrImagePull")), "Err(RelayFailing)"),
        ("linux", ours, 1, Some(json!({ "phase": "Running" })), "Err(RelayFailing)"),
        ("windows", ours, 1, None, "Err(NotLinux)"),
    ] {
        let node = json!({ "metadata": { "creationTimestamp": "1970-01-01T00:00:00Z", "labels": { "kubernetes.io/os": os, "kubernetes.io/arch": architecture } } });
        let (relays, own) = (
            json!({ "status": { "numberReady": ready_elsewhere } }),
            own.map(|status| json!({ "status": status })),
        );
        let at_age = |seconds| {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            can_run_relay(&node, &relays, own.as_slice(), now)
        };
        assert_eq!(format!("{:?}", at_age(10)), expected, "{own:?}");
        assert_eq!(at_age(600).is_ok(), architecture == "s390x" && own.is_some(), "{own:?}");
    }
}

#[test]
fn a_new_ca_is_trusted_for_years_before_the_relay_needs_it() {
    let first = Certificates::renew([None, None, None], SystemTime::now()).unwrap();
    // Whether each is kept, and how many CAs agents trust.
    let after = |years: f64, lost: Option<usize>| {
        let mut stored = first.all().map(|stored| Some(stored.clone()));
        lost.into_iter().for_each(|at| stored[at] = None);
        let later =
            Certificates::renew(stored, SystemTime::now() + LIFETIME.mul_f64(years)).unwrap();
        let kept = [0, 1, 2].map(|at| later.all()[at] == first.all()[at]);
        (kept, later.trust_for(&later.relay).matches("BEGIN").count())
    };
    assert_eq!(after(0.5, None), ([true, true, true], 1));
    assert_eq!(after(0.8, None), ([true, true, false], 1));
    assert_eq!(after(7.5, None), ([false, true, false], 2));
    assert_eq!(after(9.99, None), ([false, false, false], 1));
    assert_eq!(after(0.0, Some(0)), ([false, true, true], 2));
    assert_eq!(after(0.0, Some(1)), ([true, false, true], 1));
}

#[test]
fn pods_are_given_back_as_fast_as_their_daemon_set_would_roll() {
    let at_a_time = |limit: Value| {
        pods_at_a_time(
            &json!({ "spec": { "updateStrategy": { "rollingUpdate": { "maxUnavailable": limit } } }, "status": { "desiredNumberScheduled": 55 } }),
        )
    };
    assert_eq!([json!(3), json!("10%"), json!(0), json!(null)].map(at_a_time), [3, 6, 1, 1]);
}

#[test]
fn of_two_installations_only_the_older_starts_its_relays() {
    let relays = |name, second: u32| json!({ "metadata": { "namespace": "ns", "name": name, "creationTimestamp": format!("2030-01-01T00:00:0{second}Z") } });
    for all in [[relays("old", 1), relays("new", 2)], [relays("old", 1), relays("tied", 1)]] {
        check_that_no_relays_are_older(&all[0], &all).unwrap();
        let refusal = check_that_no_relays_are_older(&all[1], &all).unwrap_err().to_string();
        assert!(refusal.starts_with("ns/old already has"), "{refusal}");
    }
}

#[test]
fn an_apiserver_that_leaves_its_service_is_published_for_a_while() {
    let (mut sightings, start) = (Sightings::default(), Instant::now());
    let apiserver =
        |&port| Apiserver { url: String::new(), address: Some(([127, 0, 0, 1], port).into()) };
    let minute = Duration::from_secs(60);
    for (after, present, published, departed) in [
        (Duration::ZERO, &[1, 2][..], &[1, 2][..], &[][..]),
        (minute, &[2], &[1, 2], &[1]),
        (2 * minute, &[1], &[1, 2], &[2]),
        (2 * KEEP_DEPARTED, &[], &[1, 2], &[2]),
        (3 * KEEP_DEPARTED, &[1], &[1], &[]),
    ] {
        sightings.note(present.iter().map(apiserver), start + after);
        assert_eq!(sightings.all(), Vec::from_iter(published.iter().map(apiserver)), "{after:?}");
        assert_eq!(
            Vec::from_iter(sightings.departed().iter().map(|at| at.port())),
            departed,
            "{after:?}"
        );
    }
}
