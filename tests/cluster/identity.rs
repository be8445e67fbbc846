//! Cached bytes go only to whom the apiserver would give them, and forwarded requests run as the caller.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{
    Client, ControlPlane, Proxy,
    fixtures::{PROXIES, pod, rule},
    pki::Ca,
    unique, until,
};

const WHOAMI: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

async fn whoami(client: &Client) -> (u16, Value) {
    let reply = client.send("POST", WHOAMI, Some(&json!({}))).await;
    (reply.status, reply.json()["status"]["userInfo"].clone())
}

async fn front_proxied(plane: &ControlPlane, flags: &str) -> Proxy {
    let (certificate, key) =
        plane.front_proxy_ca.client("front-proxy", &[]).save(&plane.folder, &unique("front"));
    plane
        .proxy(&format!(
            "--proxy-client-cert-file {certificate} --proxy-client-key-file {key} {flags}"
        ))
        .await
}

#[tokio::test]
async fn every_kind_of_caller_gets_the_apiservers_verdict() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, front_proxied(&plane, "").await);
    plane.admin().create(&crd.path(), crd.plain("secret")).await;
    let (reader, stranger) =
        (plane.account(&[crd.readable()]).await, plane.account_in("default").await);
    let (alice, bob) = (unique("alice"), unique("bob"));
    plane.grant(&alice, None, &[crd.readable()]).await;
    let impersonator = plane.account(&[crd.readable(), rule("", "users", &["impersonate"])]).await;
    let other_audience = plane.token(&reader, json!({ "audiences": ["elsewhere"] })).await;
    let path = format!("{}?resourceVersion=0", crd.path());
    proxy.client(&reader).get(&path).await.hit();

    let nobody = plane.anonymous().http1();
    let (with_alice, with_bob) = (
        nobody.certificate(&plane.ca.client(&alice, &["a", "b"])),
        nobody.certificate(&plane.ca.client(&bob, &[])),
    );
    let untrusted = nobody.certificate(&Ca::new("kubernetes").client(&alice, &["system:masters"]));
    let nameless = nobody.certificate(&plane.ca.client_for(
        None,
        &["system:masters"],
        Duration::from_secs(3600),
    ));
    let front_proxy = nobody.certificate(&plane.front_proxy_ca.client("front-proxy", &[]));
    let callers = [
        ("a token", nobody.token(&reader.token), 200, "hit"),
        (
            "a lower-case scheme",
            nobody.header("authorization", &format!("bearer {}", reader.token)),
            200,
            "hit",
        ),
        (
            "a token with a word after it",
            nobody.token(&format!("{} x", reader.token)),
            200,
            "unauthenticated",
        ),
        ("a token without rights", nobody.token(&stranger.token), 403, "denied"),
        ("a junk token", nobody.token("junk"), 401, "unauthorized"),
        ("a token for another audience", nobody.token(&other_audience), 401, "unauthorized"),
        ("a certificate", with_alice.clone(), 200, "hit"),
        ("a certificate and a junk token", with_alice.token("junk"), 200, "hit"),
        (
            "a certificate without rights and a good token",
            with_bob.token(&reader.token),
            403,
            "denied",
        ),
        ("an untrusted certificate", untrusted.clone(), 401, "unauthorized"),
        ("an untrusted certificate and a token", untrusted.token(&reader.token), 200, "hit"),
        ("a nameless certificate", nameless.clone(), 401, "unauthorized"),
        ("a nameless certificate and a token", nameless.token(&stranger.token), 403, "denied"),
        (
            "a server's certificate",
            nobody.certificate(&plane.ca.server(&alice)),
            401,
            "unauthorized",
        ),
        ("a front proxy's certificate", front_proxy.clone(), 401, "unauthorized"),
        ("a front proxy's certificate and a token", front_proxy.token(&reader.token), 200, "hit"),
        ("nothing", nobody.clone(), 403, "unauthenticated"),
        ("Basic", nobody.header("authorization", "Basic YTpi"), 403, "unauthenticated"),
        ("X-Remote-User alone", nobody.header("x-remote-user", &alice), 403, "unauthenticated"),
        ("X-Remote-User on a certificate", with_bob.header("x-remote-user", &alice), 403, "denied"),
        (
            "X-Remote-Group on a certificate",
            with_bob.header("x-remote-group", "system:masters"),
            403,
            "denied",
        ),
        ("another front-proxy header", with_bob.header("x-other-user", &alice), 403, "denied"),
        (
            "impersonating upwards",
            nobody.token(&impersonator.token).header("impersonate-user", &alice),
            200,
            "impersonation",
        ),
        (
            "impersonating downwards",
            nobody.token(&impersonator.token).header("impersonate-user", &bob),
            403,
            "impersonation",
        ),
        (
            "impersonating without the right",
            nobody.token(&reader.token).header("impersonate-user", &alice),
            403,
            "impersonation",
        ),
        (
            "a certificate impersonating without the right",
            with_bob.header("impersonate-user", &alice),
            403,
            "impersonation",
        ),
    ];
    for (what, direct, status, served) in callers {
        let through = direct.at(proxy.address);
        let (expected, actual) = (direct.get(&path).await, through.get(&path).await);
        assert_eq!(
            (expected.status, actual.status, actual.served()),
            (status, status, served),
            "{what}"
        );
        match status {
            200 => assert_eq!(actual.list().items, expected.list().items, "{what}"),
            _ => assert_eq!(actual.text(), expected.text(), "{what}"),
        }
        assert_eq!(through.try_watch(&path).await.unwrap().head.status, status, "{what}");
        if plane.is_at_least(32, &format!("the identity that is forwarded for {what}")) {
            assert_eq!(whoami(&through).await, whoami(&direct).await, "{what}");
        }
    }
    // The one caller that gets less than from the apiserver: nobody may name a user to us.
    assert_eq!(front_proxy.header("x-remote-user", &alice).get(&path).await.status, 200);
    assert_eq!(
        front_proxy.header("x-remote-user", &alice).at(proxy.address).get(&path).await.status,
        401
    );
}

#[tokio::test]
async fn narrow_rights_open_only_their_part_of_the_cache() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy, admin) = (plane.crd(true).await, plane.proxy("").await, plane.admin());
    let (mine, theirs) = (plane.namespace().await, plane.namespace().await);
    for (namespace, name) in [(&mine, "a"), (&mine, "b"), (&theirs, "a")] {
        admin.create(&crd.path_in(namespace), crd.plain(name)).await;
    }
    let (local, named) = (plane.account_in(&mine).await, plane.account_in(&mine).await);
    plane.grant(&local.user(), Some(&mine), &[rule(&crd.group, "widgets", &["list"])]).await;
    let mut only_a = crd.readable();
    only_a["resourceNames"] = json!(["a"]);
    plane.grant(&named.user(), Some(&mine), &[only_a]).await;

    let (all, own, other) = (crd.path(), crd.path_in(&mine), crd.path_in(&theirs));
    for (account, path, query, expected) in [
        (&local, &own, String::new(), Some(vec!["a", "b"])),
        (&local, &other, String::new(), None),
        (&local, &all, String::new(), None),
        (&local, &all, format!("fieldSelector=metadata.namespace={mine}"), None),
        (&local, &own, format!("fieldSelector=metadata.namespace={theirs}"), Some(vec![])),
        (&local, &own, "watch=true".into(), None),
        (&named, &own, "fieldSelector=metadata.name=a".into(), Some(vec!["a"])),
        (&named, &own, "fieldSelector=metadata.name=b".into(), None),
        (&named, &own, "fieldSelector=metadata.name!=b".into(), None),
        (&named, &own, "fieldSelector=metadata.name=b,metadata.name=a".into(), Some(vec![])),
        (&named, &own, String::new(), None),
    ] {
        let path = format!("{path}?resourceVersion=0&{query}");
        let (direct, through) = (
            plane.anonymous().token(&account.token).get(&path).await,
            proxy.client(account).get(&path).await,
        );
        assert_eq!(through.status, direct.status, "{path}");
        match expected {
            Some(names) => assert_eq!(through.hit().names(), names, "{path}"),
            None => assert_eq!((through.status, through.text()), (403, direct.text()), "{path}"),
        }
    }
}

#[tokio::test]
async fn a_node_reads_only_what_the_node_authorizer_allows() {
    let plane = ControlPlane::shared().await;
    let (proxy, namespace, node) =
        (front_proxied(&plane, "").await, plane.namespace().await, unique("node"));
    plane.admin().create(&format!("/api/v1/namespaces/{namespace}/pods"), pod("own", &node)).await;
    let kubelet = plane
        .anonymous()
        .certificate(&plane.ca.client(&format!("system:node:{node}"), &["system:nodes"]));
    let own = format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName={node}");
    assert_eq!(kubelet.at(proxy.address).get(&own).await.hit().names(), ["own"]);
    for selector in [format!("spec.host={node}"), "spec.nodeName=other".into(), String::new()] {
        let path = format!("/api/v1/pods?resourceVersion=0&fieldSelector={selector}");
        assert_eq!(
            kubelet.at(proxy.address).get(&path).await.status,
            kubelet.get(&path).await.status,
            "{selector}"
        );
    }
}

#[tokio::test]
async fn a_token_never_rides_on_the_proxys_certificate() {
    let plane = ControlPlane::shared().await;
    let kubeconfig = plane.admin().kubeconfig(&plane.folder, &unique("admin"));
    let (proxy, account) = (
        plane.proxy(&format!("--kubeconfig {kubeconfig}")).await,
        plane.account_in("default").await,
    );
    for client in [proxy.client(&account), proxy.client(&account).http1()] {
        assert_eq!(whoami(&client).await.1["username"], account.user());
        assert_eq!(client.get("/api/v1/secrets").await.status, 403);
    }
    assert_eq!(proxy.anonymous().get("/api/v1/secrets").await.status, 403);

    // With the right to impersonate, certificate callers run as themselves, and only so.
    let carol =
        plane.anonymous().certificate(&plane.ca.client("carol", &["x", "y"])).at(proxy.address);
    let (_, user) = whoami(&carol.token(&account.token)).await;
    assert_eq!(
        (&user["username"], &user["groups"]),
        (&json!("carol"), &json!(["x", "y", "system:authenticated"]))
    );
    assert_eq!(carol.get("/api/v1/secrets").await.served(), "resource");
    assert_eq!(
        carol.http1().header("connection", "impersonate-user").get("/api/v1/secrets").await.status,
        403
    );
    let nested = carol.header("impersonate-group", "system:masters").get("/api/v1/secrets").await;
    assert_eq!((nested.status, nested.served()), (403, "cannot-assert"));
    let padded = plane
        .anonymous()
        .certificate(&plane.ca.client("x", &[" system:masters"]))
        .at(proxy.address);
    assert_eq!(padded.get("/api/v1/secrets").await.served(), "cannot-assert");
}

#[tokio::test]
async fn a_certificate_that_cannot_be_asserted_is_told_the_remedy() {
    let plane = ControlPlane::shared().await;
    // The admin's certificate is no front proxy's. Trusting it to be one would run callers as the admin.
    let (certificate, key) = plane.admin_pair.save(&plane.folder, &unique("not-front"));
    for flags in [
        String::new(),
        format!("--proxy-client-cert-file {certificate} --proxy-client-key-file {key}"),
    ] {
        let proxy = plane.proxy(&flags).await;
        let reply = proxy
            .anonymous()
            .certificate(&plane.ca.client("dave", &[]))
            .get("/api/v1/secrets")
            .await;
        assert_eq!(reply.status, 403);
        assert!(reply.text().contains("--proxy-client-cert-file"), "{}", reply.text());
    }
}

#[tokio::test]
async fn a_revoked_right_or_token_ends_with_its_cache_time() {
    let plane = ControlPlane::shared().await;
    let (crd, account) = (plane.crd(false).await, plane.account_in("default").await);
    let binding = plane.grant(&account.user(), None, &[crd.readable()]).await;
    let (brief, lasting) =
        (plane.proxy("--authz-cache-ttl 1s --authn-cache-ttl 1s").await, plane.proxy("").await);
    let path = format!("{}?resourceVersion=0", crd.path());
    for proxy in [&brief, &lasting, &lasting] {
        proxy.client(&account).get(&path).await.hit();
    }
    assert_eq!(lasting.metric("levee_reviews_total", &[]).await, 2.0);

    plane.admin().delete(&binding).await;
    let attributes = json!({ "verb": "list", "group": crd.group, "resource": "widgets" });
    plane
        .until_allowed(json!({ "user": account.user(), "resourceAttributes": attributes }), false)
        .await;
    let revoked = std::time::Instant::now();
    until("the right ends", async || {
        let overdue = revoked.elapsed() > Duration::from_secs(1);
        let status = brief.client(&account).get(&path).await.status;
        assert!(status == 403 || !overdue, "served past the cache time");
        status == 403
    })
    .await;
    lasting.client(&account).get(&path).await.hit();

    plane
        .admin()
        .delete(&format!("/api/v1/namespaces/default/serviceaccounts/{}", account.name))
        .await;
    until("the token ends", async || {
        brief.client(&account).get(&path).await.served() == "unauthorized"
    })
    .await;
}

#[tokio::test]
async fn a_certificate_expires_on_an_open_connection() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("").await);
    let path = format!("{}?resourceVersion=0", crd.path());
    plane.admin().at(proxy.address).get(&path).await.hit();
    let client = proxy.anonymous().certificate(&plane.ca.client_for(
        Some("brief"),
        &["system:masters"],
        Duration::from_secs(5),
    ));
    client.get(&path).await.hit();
    until("it expires", async || client.get(&path).await.status == 401).await;
}

#[tokio::test]
async fn without_the_right_to_review_token_callers_are_forwarded() {
    let plane = ControlPlane::shared().await;
    let (crd, powerless) = (plane.crd(false).await, plane.account_in("default").await);
    let (proxy, reader) =
        (plane.setup(powerless).start("").await, plane.account(&[crd.readable()]).await);
    let reply = proxy.client(&reader).get(&format!("{}?resourceVersion=0", crd.path())).await;
    assert_eq!((reply.status, reply.served()), (200, "unauthenticated"));
    let reply = plane.admin().at(proxy.address).get("/version").await;
    assert!(reply.status == 403 && reply.text().contains("--client-ca-file"), "{}", reply.text());
}

#[tokio::test]
async fn pods_of_a_shared_identity_share_their_verdicts() {
    let plane = ControlPlane::shared().await;
    let crd = plane.crd(false).await;
    let (shared, separate) =
        (plane.account(&[crd.readable()]).await, plane.account(&[crd.readable()]).await);
    let proxy = plane.proxy(&format!("--shared-identity {}", shared.user())).await;
    for (account, verdicts) in [(&shared, 1.0), (&separate, 1.0 + 4.0)] {
        for node in ["a", "b", "c", "d"] {
            let agent = proxy.anonymous().token(&plane.pod_token(account, node).await);
            // At once, so that they share the reviews in flight.
            let paths = ["", "a=b", "!c"].map(|selector| {
                format!("{}?resourceVersion=0&labelSelector={selector}", crd.path())
            });
            futures_util::future::join_all(
                paths.iter().map(async |path| agent.get(path).await.hit()),
            )
            .await;
        }
        assert_eq!(proxy.metric("levee_reviews_total", &["SubjectAccessReview"]).await, verdicts);
    }
    assert_eq!(proxy.metric("levee_reviews_total", &["TokenReview"]).await, 8.0);
}

#[tokio::test]
async fn logs_hold_no_credential() {
    let plane = ControlPlane::shared().await;
    let (own, caller) =
        (plane.account_in(PROXIES).await, plane.account(&[rule("", "nodes", &["list"])]).await);
    let proxy = plane.setup(own.clone()).start("--log-level trace").await;
    proxy.client(&caller).get("/api/v1/nodes?resourceVersion=0").await.hit();
    proxy.client(&caller).get("/version?password=in-the-query").await.ok();
    assert_eq!(proxy.anonymous().token("mistyped-token").get("/version").await.status, 401);
    let everything =
        [proxy.process.log(), proxy.admin("/status").await.1, proxy.admin("/metrics").await.1]
            .concat();
    assert!(everything.contains("/api/v1/nodes"));
    for secret in [&own.token, &caller.token, "in-the-query", "mistyped-token"] {
        assert!(!everything.contains(secret.rsplit('.').next().unwrap()));
    }
}

#[tokio::test]
async fn the_client_ca_outlasts_the_right_to_read_it() {
    let plane = ControlPlane::shared().await;
    let account = plane.account(&[rule("*", "*", &["list", "watch"])]).await;
    plane
        .bind(json!({ "kind": "User", "name": account.user() }), None, "system:auth-delegator")
        .await;
    let right = plane
        .grant(&account.user(), Some("kube-system"), &[rule("", "configmaps", &["get"])])
        .await;
    let proxy = plane.setup(account).start("--reload-interval 100ms").await.ready().await;
    let admin = proxy.anonymous().certificate(&plane.admin_pair);
    let served =
        async || admin.fresh().get("/api/v1/nodes?resourceVersion=0").await.served() == "hit";
    until("the certificate is known", served).await;
    plane.admin().delete(&right).await;
    until("it is refused", async || proxy.process.log().contains("keeping the old client CA"))
        .await;
    assert!(served().await);
}
