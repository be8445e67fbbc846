//! The real kubectl, with kubeconfigs that `kube-levee kubeconfig` wrote.

use crate::harness::{
    ControlPlane, Process, Proxy, Scratch,
    fixtures::{PROXIES, everything},
    process::{free_address, run},
    proxy::command,
    until,
};

#[tokio::test]
async fn kubectl_works_with_a_token_and_with_a_certificate() {
    let plane = ControlPlane::shared().await;
    let (crd, account, home) =
        (plane.crd(true).await, plane.account(&[everything()]).await, Scratch::new());
    // As a new user runs it: their own kubeconfig, and a generated certificate.
    home.write(".kube/config", std::fs::read(plane.admin().kubeconfig(&home, "admin")).unwrap());
    let mut serve = command(&home);
    serve.arg("serve");
    let proxy = Proxy::spawn(serve, home, "").await.ready().await;
    let home = &proxy.folder;
    let token_file = home.write("token", format!("{}\n", account.token));

    for (flags, user) in [
        (format!("--service-account {}/{}", account.namespace, account.name), account.user()),
        (format!("--token-file {token_file}"), account.user()),
        (String::new(), "admin".into()),
    ] {
        let (kubeconfig, namespace) =
            (home.path(&crate::harness::unique("through")), plane.namespace().await);
        let mut write = command(home);
        write
            .args(["kubeconfig", "--server", &proxy.anonymous().url(), "--output", &kubeconfig])
            .args(flags.split_whitespace());
        let (written, output) = run(write).await;
        assert!(written && !output.contains("warning"), "{output}");

        let in_namespace = |arguments: &str| format!("--namespace {namespace} {arguments}");
        let kubectl =
            async |arguments: &str| plane.kubectl(&kubeconfig, &in_namespace(arguments)).await;
        assert_eq!(kubectl("auth whoami -o jsonpath={.status.userInfo.username}").await, user);
        assert_eq!(kubectl("auth can-i delete pods").await.trim(), "yes");
        let apply = async |name: &str| {
            kubectl(&format!("apply -f {}", home.write("object.json", crd.plain(name).to_string())))
                .await
        };
        assert!(apply("first").await.contains("created"));
        assert!(kubectl(&format!("get {}", crd.name())).await.contains("AGE\nfirst"));

        let watchers = [("table", ""), ("json", "-o json")].map(|(log, form)| {
            let mut watch = plane.kubectl_command(
                &kubeconfig,
                &in_namespace(&format!("get {} -w --output-watch-events {form}", crd.name())),
            );
            Process::spawn(&mut watch, home.path(log).into())
        });
        until("both have listed", async || {
            watchers.iter().all(|watcher| watcher.log().contains("first"))
        })
        .await;
        apply("second").await;
        assert!(kubectl(&format!("delete {} first", crd.name())).await.contains("deleted"));
        until("both see the changes", async || {
            watchers.iter().all(|w| w.log().contains("second") && w.log().contains("DELETED"))
        })
        .await;
    }
    assert!(
        proxy.metric("levee_requests_total", &[r#"outcome="hit""#, r#"class="watch""#]).await
            >= 3.0
    );
}

#[tokio::test]
async fn a_kubeconfig_that_cannot_work_says_why() {
    let (plane, home) = (ControlPlane::shared().await, Scratch::new());
    let own = plane.account_in(PROXIES).await;
    let mut serve = command(&home);
    serve.args([
        "serve",
        "--kubeconfig",
        &plane.anonymous().token(&own.token).kubeconfig(&home, "own"),
    ]);
    let proxy = Proxy::spawn(serve, home, "").await.ready().await;
    let (home, admin) = (&proxy.folder, plane.admin().kubeconfig(&proxy.folder, "admin"));
    let write = async |server: &str, flags: &str| {
        let mut write = command(home);
        write
            .args(["kubeconfig", "--kubeconfig", &admin, "--server", server])
            .args(flags.split(' '));
        run(write).await.1
    };
    let (server, nowhere) = (proxy.anonymous().url(), format!("https://{}", free_address()));
    assert_eq!(write(&server, "-o through").await, "");

    // The proxy's account may not impersonate this certificate's user.
    let (passed, output) = run(plane.kubectl_command(&home.path("through"), "get nodes")).await;
    assert!(
        !passed && output.lines().last().unwrap().contains("--proxy-client-cert-file"),
        "{output}"
    );

    assert!(write(&nowhere, "-o a --state-dir other").await.contains("other had no CA"));
    assert!(write(&server, "-o b --state-dir other").await.contains("does not trust the proxy"));
}
