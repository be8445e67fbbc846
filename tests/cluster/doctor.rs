//! `doctor` names the cause of each fault, and a remedy.

use std::time::Duration;

use serde_json::json;

use crate::harness::{
    ControlPlane, Proxy, Scratch,
    faulty_link::FaultyLink,
    fixtures::{CRDS, PROXIES},
    pki::Ca,
    process::{free_address, run},
    proxy::command,
    until,
};

#[tokio::test]
async fn each_fault_is_named() {
    let plane = ControlPlane::shared().await;
    let (home, crd, own) =
        (Scratch::new(), plane.crd(false).await, plane.account_in(PROXIES).await);
    plane.anonymous().token(&own.token).kubeconfig(&home, "own");
    plane
        .anonymous()
        .token(&plane.account_in("default").await.token)
        .kubeconfig(&home, "powerless");
    plane.anonymous().token("expired").kubeconfig(&home, "expired");
    let doctor = async |proxy: &Proxy, flags: &str| {
        let mut doctor = command(&home);
        doctor
            .env("KUBECONFIG", "own.kubeconfig")
            .env("KUBE_LEVEE_SERVER", proxy.anonymous().url());
        doctor.args(["doctor", "--warm", &crd.name()]).args(flags.split_whitespace());
        run(doctor).await
    };
    let fails = async |proxy: &Proxy, flags: &str, cause: &str, remedy: &str| {
        let (passed, output) = doctor(proxy, flags).await;
        let mut finding =
            output.lines().skip_while(|line| !(line.starts_with("FAIL") && line.contains(cause)));
        assert!(
            !passed && finding.nth(1).is_some_and(|line| line.contains(remedy)),
            "{cause}: {output}"
        );
    };

    let link = FaultyLink::start(&[plane.address], Duration::ZERO).await;
    let healthy =
        plane.proxy(&format!("--upstream https://{} --probe-interval 40s", link.address)).await;
    let (_, output) = doctor(&healthy, "").await;
    assert!(output.contains("warn  could not compare") && !output.contains("0 cached"), "{output}");
    let created = plane.admin().create(&crd.path(), crd.plain("w")).await;
    healthy
        .until_mirrored(
            &crd.name(),
            created["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap(),
        )
        .await;
    let (passed, output) = doctor(&healthy, "").await;
    assert!(
        passed && output.contains("1 cached") && output.lines().all(|line| line.starts_with("ok")),
        "{output}"
    );

    let (nowhere, apiserver) = (format!("https://{}", free_address()), plane.admin().url());
    for (flags, cause, remedy) in [
        (format!("--upstream {apiserver} --upstream {nowhere}"), "refused", "--upstream"),
        (format!("--upstream {}", healthy.anonymous().url()), "loops back", "own addresses"),
        ("--kubeconfig expired.kubeconfig".into(), "refuses our credentials", "renew"),
        ("--kubeconfig powerless.kubeconfig".into(), "tokenreviews", "system:auth-delegator"),
        ("--kubeconfig powerless.kubeconfig".into(), &*crd.name(), "ClusterRole"),
        (format!("--server {nowhere}"), "cannot reach the proxy", "--server"),
        (format!("--server {apiserver}"), "not kube-levee", "balancer"),
    ] {
        fails(&healthy, &flags, cause, remedy).await;
    }
    // The apiserver's certificate does not have this address, as it does not have a new balancer's.
    let (_, output) = doctor(&healthy, "--server https://127.0.0.9:1").await;
    assert!(output.contains("warn  agents cannot fall back"), "{output}");

    let year = Duration::from_secs(365 * 86_400);
    for (pair, cause, remedy) in [
        (
            plane.ca.server_for("x", &["elsewhere.example"], year),
            "does not name 127.0.0.1",
            "--name 127.0.0.1",
        ),
        (
            plane.ca.server_for("x", &["127.0.0.1"], Duration::ZERO),
            "has expired",
            "kube-levee certs",
        ),
        (Ca::new("private").server("x"), "chain does not lead", "--signer"),
    ] {
        let (certificate, key) = pair.save(&home, "faulty");
        fails(
            &plane
                .proxy(&format!("--tls-cert-file {certificate} --tls-private-key-file {key}"))
                .await,
            "",
            cause,
            remedy,
        )
        .await;
    }
    fails(
        &plane.proxy(&format!("--no-cache {}", crd.name())).await,
        "",
        "not served from the cache",
        "status",
    )
    .await;

    // A default changes the objects while the proxy's link is dead and it has not noticed yet.
    link.swallow_open_connections();
    let mut versions = crd.definition()["spec"]["versions"].take();
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["color"]["default"] =
        "blue".into();
    plane
        .admin()
        .patch(&format!("{CRDS}/{}", crd.name()), json!({ "spec": { "versions": versions } }))
        .await;
    until("the default applies", async || {
        plane
            .admin()
            .get(&format!("{}?resourceVersion=0", crd.path()))
            .await
            .text()
            .contains("blue")
    })
    .await;
    fails(&healthy, "", "differ from the apiserver's", "restart").await;
}
