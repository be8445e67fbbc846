//! What is not served from a mirror reaches the apiserver whole, and within each client's rate.

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{
    ControlPlane, Proxy,
    fixtures::{everything, named, pod},
    https::serve_https,
    unique,
};

#[tokio::test]
async fn unusual_requests_get_the_apiservers_own_answer() {
    let plane = ControlPlane::shared().await;
    let (proxy, account, namespace) =
        (plane.proxy("").await, plane.account(&[everything()]).await, plane.namespace().await);
    let (client, pods) = (proxy.client(&account), format!("/api/v1/namespaces/{namespace}/pods"));
    client.create(&pods, pod("p", "")).await;
    let table = client.accept("application/json;as=Table;v=v1;g=meta.k8s.io");
    for (client, method, path, served) in [
        (&client, "GET", format!("{pods}/p"), "verb"),
        (&client, "GET", format!("{pods}/absent"), "verb"),
        (&client, "HEAD", pods.clone(), "verb"),
        (&client, "GET", "/version".into(), "verb"),
        (&client, "GET", format!("{pods}/../secrets"), "verb"),
        (&client, "GET", format!("/api/v1/namespaces/{namespace}%2Fpods"), "path"),
        (&client, "GET", format!("{pods}?limit=z"), "parameter"),
        (&client, "GET", format!("{pods}?labelSelector=a,"), "selector"),
        (&client, "GET", format!("{pods}?fieldSelector=spec.unknown=1"), "selector"),
        (&client, "GET", format!("/api/v1/namespaces/{namespace}/nodes"), "selector"),
        (&client.http1().header("connection", "authorization"), "GET", format!("{pods}/p"), "verb"),
        (&table, "GET", pods.clone(), "accept"),
        (&client.header("user-agent", "curl/8"), "GET", pods.clone(), "accept"),
    ] {
        let (ours, theirs) = (
            client.send(method, &path, None).await,
            client.at(plane.address).send(method, &path, None).await,
        );
        assert_eq!(
            (ours.status, ours.header("content-type")),
            (theirs.status, theirs.header("content-type")),
            "{path}"
        );
        assert_eq!(ours.served(), served, "{path}");
        assert!(ours.body == theirs.body || ours.json()["kind"] == theirs.json()["kind"], "{path}");
    }
    client.header("x-forwarded-for", "192.0.2.1").get(&format!("{pods}/traced")).await;
    assert_eq!(
        plane.audit(&format!("{pods}/traced"))[0]["sourceIPs"],
        json!(["192.0.2.1", "127.0.0.1"])
    );
}

#[tokio::test]
async fn forwarded_watches_beyond_the_stream_limit_open_more_connections() {
    let plane = ControlPlane::shared().await;
    let (proxy, account, namespace) =
        (plane.proxy("").await, plane.account(&[everything()]).await, plane.namespace().await);
    let (client, path) =
        (proxy.client(&account), format!("/api/v1/namespaces/{namespace}/configmaps"));
    let watches = join_all((0..230).map(|_| client.watch(&path))).await;
    client
        .create(
            &path,
            json!({ "metadata": { "name": "big" }, "data": { "k": "x".repeat(50_000) } }),
        )
        .await;
    for mut watch in watches {
        assert_eq!(watch.change().await.summary(), "ADDED big");
    }
}

#[tokio::test]
async fn a_watch_over_websocket_is_tunnelled() {
    let plane = ControlPlane::shared().await;
    a_tunnel_counts(&plane, plane.proxy("--max-client-watches 1").await, "client-watches").await;
    let by_rule = plane.proxy_with_rule("limit: {concurrency: 1}", "").await;
    a_tunnel_counts(&plane, by_rule, r#"rule-limit; rule="r""#).await;
}

async fn a_tunnel_counts(plane: &ControlPlane, proxy: Proxy, refusal: &str) {
    let (account, namespace) = (plane.account(&[everything()]).await, plane.namespace().await);
    let client = proxy
        .client(&account)
        .http1()
        .header("connection", "Upgrade")
        .header("upgrade", "websocket");
    let client = client
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==");
    let path = format!("/api/v1/namespaces/{namespace}/pods");
    let response = client
        .header("origin", "https://localhost")
        .start("GET", &format!("{path}?watch=true"), None)
        .await
        .unwrap();
    assert_eq!(response.status(), 101);
    let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    plane.admin().create(&path, pod("tunnelled", "")).await;
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains("tunnelled") {
        assert_ne!(socket.read_buf(&mut seen).await.unwrap(), 0);
    }
    proxy.client(&account).get(&format!("{path}?watch=true")).await.assert_shed(refusal);
}

/// The apiserver passes logs and `exec` on to a kubelet. This one has a log, and echoes in capitals.
async fn fake_kubelet(plane: &ControlPlane) -> u16 {
    async fn answer(mut request: Request<Incoming>) -> Response<Full<Bytes>> {
        if !request.uri().path().starts_with("/exec/") {
            return Response::new(Full::new("a line of log\n".into()));
        }
        let upgrade = hyper::upgrade::on(&mut request);
        tokio::spawn(async move {
            let mut stream = TokioIo::new(upgrade.await.unwrap());
            while let Ok(byte) = stream.read_u8().await {
                stream.write_u8(byte.to_ascii_uppercase()).await.unwrap();
            }
        });
        let response = Response::builder()
            .status(101)
            .header("connection", "Upgrade")
            .header("upgrade", "SPDY/3.1");
        let protocol = &request.headers()["x-stream-protocol-version"];
        response.header("x-stream-protocol-version", protocol).body(Full::default()).unwrap()
    }
    serve_https(&plane.ca.server("kubelet"), answer).await
}

#[tokio::test]
async fn logs_and_spdy_reach_the_kubelet() {
    let plane = ControlPlane::shared().await;
    let (proxy, account, namespace) =
        (plane.proxy("").await, plane.account(&[everything()]).await, plane.namespace().await);
    let (client, node, pods) =
        (proxy.client(&account), unique("node"), format!("/api/v1/namespaces/{namespace}/pods"));
    let mut object = named(&node);
    object["status"] = json!({
        "addresses": [{ "type": "InternalIP", "address": "127.0.0.1" }],
        "daemonEndpoints": { "kubeletEndpoint": { "Port": fake_kubelet(&plane).await } },
    });
    client.create("/api/v1/nodes", object).await;
    client.create(&pods, pod("p", &node)).await;
    assert_eq!(client.get(&format!("{pods}/p/log")).await.text(), "a line of log\n");

    let spdy = client.http1().header("connection", "Upgrade").header("upgrade", "SPDY/3.1");
    let spdy = spdy.header("x-stream-protocol-version", "v4.channel.k8s.io");
    let response =
        spdy.start("POST", &format!("{pods}/p/exec?command=sh&stdin=true"), None).await.unwrap();
    assert_eq!(
        (response.status().as_u16(), response.headers()["x-stream-protocol-version"].as_bytes()),
        (101, &b"v4.channel.k8s.io"[..])
    );
    let (mut stream, mut echo) =
        (TokioIo::new(hyper::upgrade::on(response).await.unwrap()), [0; 5]);
    stream.write_all(b"hello").await.unwrap();
    stream.read_exact(&mut echo).await.unwrap();
    assert_eq!(&echo, b"HELLO");
    assert_eq!(
        spdy.send("POST", &format!("{pods}/absent/exec?command=sh&stdin=true"), None).await.status,
        404
    );
}

#[tokio::test]
async fn a_client_over_its_rate_gets_429_and_its_neighbour_does_not() {
    let plane = ControlPlane::shared().await;
    let (proxy, account) = (
        plane.proxy("--client-qps 0.001 --client-burst 10").await,
        plane.account(&[everything()]).await,
    );
    let agent = async |node| proxy.anonymous().token(&plane.pod_token(&account, node).await);
    let (greedy, its_restart, neighbour) = (agent("a").await, agent("a").await, agent("b").await);
    for _ in 0..10 {
        greedy.get("/version").await.ok();
    }
    greedy.get("/version").await.assert_shed("client-rate");
    its_restart.get("/version").await.assert_shed("client-rate");
    assert_eq!(
        greedy.protobuf().get("/version").await.header("content-type"),
        crate::harness::PROTOBUF
    );
    greedy.get("/readyz").await.ok();
    assert_eq!(
        greedy.get("/apis/coordination.k8s.io/v1/namespaces/default/leases/x").await.status,
        404
    );

    // Five cached reads cost as much as one plain request, and a forwarded list as five.
    neighbour.get("/api/v1/secrets").await.ok();
    for _ in 0..25 {
        neighbour.get("/api/v1/nodes?resourceVersion=0").await.hit();
    }
    neighbour.get("/api/v1/nodes?resourceVersion=0").await.assert_shed("client-rate");
}

#[tokio::test]
async fn malformed_and_oversized_requests_disturb_nobody() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--handshake-timeout 2s").await);
    let client = proxy.client(&plane.account(&[everything()]).await);
    let mut bystander = client.watch(&crd.path()).await.hit();

    for client in [client.clone(), client.http1()] {
        let reply = client.header("x-padding", &"x".repeat(40_000)).get("/version").await;
        assert_eq!((reply.status, &reply.json()["kind"]), (431, &json!("Status")));
        let long = client
            .get(&format!("{}?labelSelector={}", crd.path(), vec!["key"; 2000].join(",")))
            .await;
        assert_eq!((long.status, long.served()), (200, "selector"));
    }
    let huge = crd.object("huge", json!({}), json!({ "color": "x".repeat(3 << 20) }));
    assert_eq!(client.send("POST", &crd.path(), Some(&huge)).await.status, 413);
    for (request, answer) in [
        ("OPTIONS * HTTP/1.1\r\nconnection: close\r\n\r\n", r#""kind":"Status""#),
        ("CONNECT localhost:1 HTTP/1.1\r\nconnection: close\r\n\r\n", r#""kind":"Status""#),
        ("GET /%zz HTTP/1.1\r\nconnection: close\r\n\r\n", "400"),
        ("\u{1}\u{2} nonsense\r\n\r\n", "400"),
    ] {
        let (mut stream, mut response) = (client.tls("http/1.1").await.unwrap(), Vec::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        drop(stream.read_to_end(&mut response).await);
        assert!(
            String::from_utf8_lossy(&response).contains(answer),
            "{request:?}: {}",
            String::from_utf8_lossy(&response)
        );
    }
    let mut silent = tokio::net::TcpStream::connect(proxy.address).await.unwrap();
    assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
    let _without_preface = client.tls("h2").await.unwrap();
    let mut half_a_preface = client.tls("h2").await.unwrap();
    half_a_preface.write_all(b"PRI * HTTP/2.0").await.unwrap();
    proxy.until_metric("levee_connections_cut_total", &["handshake"], 3.0).await;

    plane.admin().create(&crd.path(), crd.plain("still")).await;
    assert_eq!(bystander.change().await.summary(), "ADDED still");
}

#[tokio::test]
async fn over_http1_a_watch_that_holds_only_its_410_is_chunked() {
    let plane = ControlPlane::shared().await;
    let (proxy, account) =
        (plane.proxy("--max-forwarded-resumes 0").await, plane.account(&[everything()]).await);
    let reply = proxy.client(&account).http1().get("/api/v1/nodes?watch=1&resourceVersion=1").await;
    assert_eq!((reply.served(), &reply.json()["object"]["code"]), ("hit", &json!(410)));
    assert_eq!(
        (reply.header("transfer-encoding"), reply.header("content-length")),
        ("chunked", "")
    );
}
