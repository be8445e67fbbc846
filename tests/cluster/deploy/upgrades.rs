//! What an upgrade renders, and how long it may take.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::{helm, release::Rendered};
use crate::harness::{
    Scratch,
    process::output_of,
    programs::{ROOT, tool},
};

/// Helm's default `--timeout`, which it applies to each hook and to the rollout.
const HELM_TIMEOUT: u64 = 300;

/// What we allow a pod for being scheduled, starting and getting ready.
const START_SECONDS: u64 = 10;

async fn upgrade_with(values: &str) -> Rendered {
    let mut helm = helm("kube-levee", values);
    helm.arg("--is-upgrade");
    Rendered::by(helm).await
}

/// `helm upgrade --reuse-values` puts the earlier chart's defaults in the place of the new one's.
#[tokio::test]
async fn an_earlier_charts_defaults_give_the_same_objects() {
    for release in ["a4ccd8a", "85d3825"] {
        let scratch = Scratch::new();
        let chart = scratch.path("chart");
        let mut copy = Command::new("cp");
        copy.args(["-R", &format!("{ROOT}/deploy/helm/kube-levee"), &chart]);
        output_of(copy).await;
        let defaults = format!("{ROOT}/tests/cluster/released/defaults-{release}.yaml");
        fs::copy(defaults, format!("{chart}/values.yaml")).unwrap();

        let monitored = "presets.calico=true,alerts.enabled=true,serviceMonitor.enabled=true";
        for values in
            ["upstreams={https://a}", "enroll.enabled=true", "enroll.giveBack=true,replicas=0"]
        {
            let values = format!("{values},{monitored}");
            let mut reusing = tool("helm", "kubernetes-helm");
            reusing.args(["template", "kube-levee", &chart, "--namespace=kube-system"]);
            reusing.args(["--kube-version=1.34.3", "--is-upgrade", "--set", &values]);
            let reused = Rendered::by(reusing).await.0;
            let fresh =
                upgrade_with(&format!("{values},drainSeconds=120,resources.limits.memory=2Gi"))
                    .await
                    .0;
            assert_eq!(reused.len(), fresh.len(), "{release}: {values}");
            for (reused, fresh) in reused.iter().zip(&fresh) {
                assert_eq!(reused, fresh, "{release}: {values}");
            }
        }
    }
}

#[tokio::test]
async fn a_default_upgrade_fits_helms_timeout_with_no_spare_node() {
    let rendered = upgrade_with("enroll.enabled=true").await;
    let number = |value: &Value| value.as_u64().unwrap();

    // Each replica waits for its predecessor's host ports, until the kubelet ends that at the latest.
    let replicas = rendered.spec("Deployment", "kube-levee");
    assert_eq!(replicas["strategy"]["rollingUpdate"]["maxUnavailable"], 1);
    let stop = number(&replicas["template"]["spec"]["terminationGracePeriodSeconds"]);
    let each = stop + START_SECONDS + number(&replicas["minReadySeconds"]);
    assert!(number(&replicas["replicas"]) * each <= HELM_TIMEOUT, "{each} s for each replica");

    let relays = rendered.spec("DaemonSet", "kube-levee-relay");
    let surge = relays["updateStrategy"]["rollingUpdate"]["maxSurge"].as_str().unwrap();
    let waves = 100u64.div_ceil(surge.trim_end_matches('%').parse().unwrap());
    assert!(waves * (START_SECONDS + number(&relays["minReadySeconds"])) <= HELM_TIMEOUT);

    let preflight = rendered.spec("Job", "kube-levee-preflight");
    assert!(number(&preflight["activeDeadlineSeconds"]) < HELM_TIMEOUT);
}

#[tokio::test]
async fn the_preflight_has_the_replicas_settings_but_not_their_labels() {
    let values = "enroll.enabled=true,serviceMonitor.enabled=true,config.client-qps=5,podLabels.a=b,\
                  extraEnv[0].name=E,extraVolumes[0].name=v,extraVolumeMounts[0].name=v";
    let rendered = upgrade_with(values).await;
    let pod = &rendered.spec("Job", "kube-levee-preflight")["template"];
    let config = &rendered.find("ConfigMap", "kube-levee").unwrap()["data"]["config.yaml"];
    assert_eq!(&pod["metadata"]["annotations"]["kube-levee.io/config"], config);
    for (pointer, expected) in [
        ("/spec/hostNetwork", json!(true)),
        ("/spec/containers/0/env/1/name", json!("E")),
        ("/spec/containers/0/volumeMounts/1/name", json!("v")),
        ("/spec/volumes/1/name", json!("v")),
    ] {
        assert_eq!(pod.pointer(pointer), Some(&expected), "{pointer}");
    }

    let selectors = rendered.0.iter().filter_map(|object| {
        let selector = &object["spec"]["selector"];
        selector.get("matchLabels").unwrap_or(selector).as_object()
    });
    assert!(selectors.clone().count() >= 7);
    for selector in selectors {
        let selects = selector.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value);
        assert!(!selects, "{selector:?}");
    }

    // A Job's name becomes the value of a label.
    let long = upgrade_with(&format!("upstreams={{https://a}},fullnameOverride={:a<63}", "")).await;
    assert!(long.find("Job", &format!("{:a<53}-preflight", "")).is_some());
}
