//! Flow control and resets, with a client that sets its own windows and frames.

use h2::{Reason, RecvStream};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::harness::{
    ControlPlane, PATIENCE,
    fixtures::{create_all, everything, named},
    h2_client::H2Client,
};

async fn read(mut body: RecvStream) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(data) = timeout(PATIENCE, body.data()).await.unwrap().transpose().unwrap() {
        body.flow_control().release_capacity(data.len()).unwrap();
        all.extend(data);
    }
    all
}

#[tokio::test]
async fn a_small_window_gets_whole_answers_beside_a_stream_that_is_not_read() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("").await);
    create_all(&plane.admin(), &crd.path(), (0..300).map(|i| crd.plain(&format!("w{i}")))).await;
    let mut agent =
        H2Client::connect(&proxy.anonymous(), &plane.account(&[everything()]).await, 1000).await;
    let list = format!("{}?resourceVersion=0", crd.path());
    let unread = agent.get(&format!("{list}&watch=true")).await;
    proxy.until_metric("levee_watchers", &[], 1.0).await;

    let (head, body) = agent.get(&list).await.into_parts();
    assert_eq!(head.headers["cache-status"], "kube-levee; hit");
    httpdate::parse_http_date(head.headers["date"].to_str().unwrap()).unwrap();
    let listed: Value = serde_json::from_slice(&read(body).await).unwrap();
    assert_eq!(listed["items"].as_array().unwrap().len(), 300);

    let (head, body) = agent.get(&format!("{}/w0", crd.path())).await.into_parts();
    assert_eq!(head.headers["content-length"], read(body).await.len().to_string());

    drop(unread);
    proxy.until_metric("levee_watchers", &[], 0.0).await;
}

#[tokio::test]
async fn an_upload_counts_only_if_it_is_ended() {
    let plane = ControlPlane::shared().await;
    let (proxy, account) = (plane.proxy("").await, plane.account(&[everything()]).await);
    let path = format!("/api/v1/namespaces/{}/configmaps", plane.namespace().await);
    let mut agent = H2Client::connect(&proxy.anonymous(), &account, 1 << 20).await;
    for (sent, reason) in [Reason::NO_ERROR, Reason::CANCEL].into_iter().enumerate() {
        let (_response, mut upload) =
            agent.sender.send_request(agent.request("POST", &path), false).unwrap();
        upload.send_data(named(&format!("reset-{sent}")).to_string().into(), false).unwrap();
        // This is answered only after the proxy has read what came before it.
        agent.get("/version").await;
        upload.send_reset(reason);
    }

    // More than the proxy's window, which it must therefore open again.
    let (response, mut upload) =
        agent.sender.send_request(agent.request("POST", &path), false).unwrap();
    upload.send_data(vec![b' '; 2 << 20].into(), false).unwrap();
    upload.send_data(json!({ "metadata": { "name": "ended" } }).to_string().into(), true).unwrap();
    assert_eq!(timeout(PATIENCE, response).await.unwrap().unwrap().status(), 201);
    assert_eq!(plane.admin().get(&path).await.list().names(), ["ended"]);
}

#[tokio::test]
async fn only_a_connection_with_an_unread_answer_is_cut_however_short_that_is() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--stall-timeout 500ms").await);
    let (account, object) = (plane.account(&[everything()]).await, format!("{}/w", crd.path()));
    plane.admin().create(&crd.path(), crd.plain("w")).await;
    let (reader, watch) = (proxy.client(&account), format!("{}?resourceVersion=0", crd.path()));
    let mut quiet = [reader.watch(&watch).await.hit(), reader.http1().watch(&watch).await.hit()];

    let cases = [(0, &object), (1, &object), (0, &format!("{watch}&watch=true"))];
    for (cut, (window, path)) in cases.into_iter().enumerate() {
        let mut agent = H2Client::connect(&proxy.anonymous(), &account, window).await;
        let _unread = agent.get(path).await;
        proxy.until_metric("levee_connections_cut_total", &["stalled"], cut as f64 + 1.0).await;
    }

    // Its window closes just as a long event ends, so all that it was sent has been written.
    let long = json!({ "spec": { "color": "x".repeat(20_000) } });
    let before = reader.get(&watch).await.hit().revision;
    plane.admin().patch(&object, long).await;
    let resume = format!("{}?resourceVersion={before}", crd.path());
    let window = reader.watch(&resume).await.hit().change().await.frame.0.len();
    let mut agent = H2Client::connect(&proxy.anonymous(), &account, window as u32).await;
    let _unread = agent.get(&format!("{resume}&watch=true")).await;
    plane.admin().delete(&object).await;
    for watch in &mut quiet {
        assert_eq!(watch.changes(3).await, ["ADDED w", "MODIFIED w", "DELETED w"]);
    }
    proxy.until_metric("levee_connections_cut_total", &["stalled"], 4.0).await;
}

#[tokio::test]
async fn a_stream_that_is_not_read_is_reset_and_its_connection_goes_on() {
    let plane = ControlPlane::shared().await;
    let (crd, proxy) = (plane.crd(false).await, plane.proxy("--stall-timeout 500ms").await);
    plane
        .admin()
        .create(&crd.path(), crd.object("long", json!({}), json!({ "color": "x".repeat(5000) })))
        .await;
    let account = plane.account(&[everything()]).await;
    let mut agent = H2Client::connect(&proxy.anonymous(), &account, 2000).await;
    let watch = format!("{}?resourceVersion=0&watch=true", crd.path());
    let mut quiet = agent.get(&format!("{watch}&fieldSelector=metadata.name=later")).await;
    let _unread = agent.get(&watch).await;
    proxy.until_metric("levee_watchers", &[], 1.0).await;
    plane.admin().create(&crd.path(), crd.plain("later")).await;
    assert!(quiet.body_mut().data().await.unwrap().unwrap().starts_with(br#"{"type":"ADDED""#));
}

#[tokio::test]
async fn unfinished_uploads_stop_no_write_on_their_connection_and_do_not_outlast_goaway() {
    let plane = ControlPlane::shared().await;
    let flags = "--max-upstream-requests 2 --max-connection-age 5s --stall-timeout 500ms";
    let (proxy, account) = (plane.proxy(flags).await, plane.account(&[everything()]).await);
    let path = format!("/api/v1/namespaces/{}/configmaps", plane.namespace().await);
    let mut agent = H2Client::connect(&proxy.anonymous(), &account, 1 << 20).await;
    let mut post = |body: Vec<u8>, ends| {
        let (response, mut upload) =
            agent.sender.send_request(agent.request("POST", &path), false).unwrap();
        upload.send_data(body.into(), ends).unwrap();
        (response, upload)
    };
    // Together they are twice the connection's window.
    let _unfinished = Vec::from_iter((0..20).map(|_| post(vec![b' '; 100 << 10], false)));
    let (response, _upload) = post(named("whole").to_string().into(), true);
    assert_eq!(timeout(PATIENCE, response).await.unwrap().unwrap().status(), 201);
    proxy.until_metric("levee_connections_cut_total", &["lingering"], 1.0).await;
}
