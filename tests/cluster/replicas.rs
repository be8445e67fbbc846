//! Replicas come and go, and so do credentials and upstreams.

use std::{fs, os::unix::fs::symlink, process::Command, time::Duration};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::net::unix::pipe;

use crate::harness::{
    ControlPlane, Proxy, Scratch, eventually,
    faulty_link::FaultyLink,
    fixtures::{PROXIES, everything},
    informer::{Informers, amid_churn, churn},
    pki::{Ca, Pair},
    process::output_of,
    unique, until,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_restarts_without_a_relist_and_the_load_evens_out() {
    let plane = ControlPlane::shared().await;
    let (crd, admin) = (plane.crd(false).await, plane.admin());
    churn(&admin, &crd, 20).await;
    let flags = format!("--warm {} --max-connection-age 12s --max-forwarded-resumes 0", crd.name());
    let (mut first, second) = (plane.proxy(&flags).await, plane.proxy(&flags).await);
    let balancer = FaultyLink::start(&[first.address, second.address], Duration::ZERO).await;
    let client =
        plane.anonymous().token(&plane.account(&[crd.readable()]).await.token).at(balancer.address);
    // These writes take both replicas past each other's floors.
    churn(&admin, &crd, 20).await;
    let informers = Informers::start(&client, &crd.path(), 200).await;

    amid_churn(&admin, &crd, async {
        first.process.signal(Signal::TERM);
        until("it is not ready", async || {
            first.admin("/readyz").await == (503, "draining\n".into())
        })
        .await;
        until("it has drained", async || first.process.exit_status().is_some()).await;
    })
    .await;
    assert!(
        first.process.exit_status().unwrap().success()
            && !first.process.log().contains("timed out")
    );
    second.until_metric("levee_watchers", &[], 200.0).await;

    // The resource is quiet now, so only a proven bookmark is above the new replica's floor.
    plane.unrelated_write().await;
    let first = plane.proxy(&flags).await;
    balancer.set_backends(&[first.address, second.address]);
    let before = informers.counts().watches;
    until("every connection has aged", async || informers.counts().watches >= before + 200).await;
    let share = first.metric("levee_watchers", &[]).await;
    assert!((80.0..=120.0).contains(&share), "{share} of 200");
    churn(&admin, &crd, 20).await;
    informers.until_right(&admin).await;
    assert_eq!((informers.counts().lists, informers.counts().breaks), (200, 0));
}

/// Replaces a volume's files at once, by a symlink, as the kubelet does.
fn project(folder: &Scratch, token: &str, serving: &Pair, client_ca: &str) {
    let version = unique("version");
    serving.save(folder, &format!("{version}/tls"));
    folder.write(&format!("{version}/token"), token);
    folder.write(&format!("{version}/client-ca.crt"), client_ca);
    symlink(version, folder.path("next")).unwrap();
    fs::rename(folder.path("next"), folder.path("data")).unwrap();
}

async fn serving_certificate(proxy: &Proxy) -> Vec<u8> {
    proxy.anonymous().tls("h2").await.unwrap().get_ref().1.peer_certificates().unwrap()[0].to_vec()
}

#[tokio::test]
async fn tokens_and_certificates_rotate_without_a_restart() {
    let plane = ControlPlane::shared().await;
    let (crd, volume, reader) =
        (plane.crd(false).await, Scratch::new(), plane.account(&[everything()]).await);
    let (old, new, new_ca) =
        (plane.account_in(PROXIES).await, plane.account_in(PROXIES).await, Ca::new("new"));
    project(&volume, &old.token, &plane.ca.server("old"), &plane.ca.pem());
    let kubeconfig =
        plane.anonymous().kubeconfig_with(&volume, "own", json!({ "tokenFile": "data/token" }));
    let data = volume.path("data");
    let proxy = plane
        .proxy(&format!(
            "--kubeconfig {kubeconfig} --tls-cert-file {data}/tls.crt --tls-private-key-file {data}/tls.key \
             --client-ca-file {data}/client-ca.crt --reload-interval 100ms --lone-list-qps 0"
        ))
        .await;
    let (by_old_ca, by_new_ca) = (
        plane.admin().at(proxy.address),
        proxy.anonymous().certificate(&new_ca.client("x", &["system:masters"])),
    );
    let (mut watch, first_certificate) =
        (proxy.client(&reader).watch(&crd.path()).await.hit(), serving_certificate(&proxy).await);
    by_old_ca.get(&crd.path()).await.hit();
    assert_eq!(by_new_ca.get(&crd.path()).await.status, 401);

    // Half a rotation must not take the proxy down.
    let mismatched = Pair { key: plane.ca.server("other").key, ..plane.ca.server("new") };
    project(&volume, "", &mismatched, "");
    for kept in ["serving certificate", "client CA", "upstream credentials"] {
        let warning = format!("keeping the old {kept}");
        until(kept, async || proxy.process.log().contains(&warning)).await;
    }
    by_old_ca.fresh().get(&crd.path()).await.hit();

    project(&volume, &new.token, &plane.ca.server("new"), &new_ca.pem());
    plane
        .admin()
        .delete(&format!("/api/v1/namespaces/{PROXIES}/serviceaccounts/{}", old.name))
        .await;
    until("the certificate is new", async || {
        serving_certificate(&proxy).await != first_certificate
    })
    .await;
    until("the CA is new", async || by_new_ca.get(&crd.path()).await.served() == "hit").await;
    assert_eq!(by_old_ca.get(&crd.path()).await.status, 401);
    until("the old token is dead", async || {
        plane.anonymous().token(&old.token).get("/api").await.status == 401
    })
    .await;

    plane.admin().create(&crd.path(), crd.plain("after")).await;
    assert_eq!(watch.change().await.summary(), "ADDED after");
    assert_eq!(
        proxy.client(&plane.account(&[crd.readable()]).await).get(&crd.path()).await.hit().names(),
        ["after"]
    );
}

/// A pipe that nobody writes to stands in for a hung disk. The proxy has one thread for requests.
#[tokio::test]
async fn a_file_that_hangs_delays_no_request() {
    let plane = ControlPlane::shared().await;
    let mut setup = plane.setup(plane.account_in(PROXIES).await);
    let client_ca = setup.folder.write("client-ca.crt", plane.ca.pem());
    setup.command.env("TOKIO_WORKER_THREADS", "1");
    let flags = format!("--reload-interval 50ms --client-ca-file {client_ca}");
    let proxy = setup.start(&flags).await.ready().await;
    let mut being_read = Vec::new();
    for name in ["tls.crt", "own.kubeconfig", "client-ca.crt"] {
        let (pipe, mut mkfifo) = (proxy.folder.path("pipe"), Command::new("mkfifo"));
        mkfifo.arg(&pipe);
        output_of(mkfifo).await;
        fs::rename(pipe, proxy.folder.path(name)).unwrap();
        // This succeeds only once the proxy has opened the other end.
        let open = async || pipe::OpenOptions::new().open_sender(proxy.folder.path(name)).ok();
        being_read.push(eventually(name, open).await);
    }
    proxy.client(&plane.account(&[everything()]).await).get("/api/v1/nodes").await.hit();
}

#[tokio::test]
async fn the_proxys_own_certificate_rotates() {
    let plane = ControlPlane::shared().await;
    let (folder, account) = (Scratch::new(), plane.account(&[everything()]).await);
    let kubeconfig = plane.admin().kubeconfig(&folder, "own");
    let proxy = plane
        .proxy(&format!("--kubeconfig {kubeconfig} --reload-interval 100ms --authn-cache-ttl 1ms"))
        .await;
    let renewed = unique("renewed");
    plane.ca.client(&renewed, &["system:masters"]).save(&folder, "own");
    until("reviews are asked with the new certificate", async || {
        proxy.client(&account).get("/version").await;
        plane.audit(&renewed).iter().any(|event| event["objectRef"]["resource"] == "tokenreviews")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn gauges_tell_the_truth_after_much_change() {
    let plane = ControlPlane::shared().await;
    let (crd, own, account) = (
        plane.crd(false).await,
        plane.account_in(PROXIES).await,
        plane.account(&[everything()]).await,
    );
    let proxy =
        plane.setup(own.clone()).start("--reload-interval 5ms --client-qps 0").await.ready().await;
    let links = join_all(
        (0..3).map(|_| FaultyLink::start(std::slice::from_ref(&plane.address), Duration::ZERO)),
    )
    .await;
    for link in links.iter().cycle().take(200) {
        plane.anonymous().token(&own.token).at(link.address).kubeconfig(&proxy.folder, "own");
        until("it follows", async || {
            proxy.status().await["upstreams"][0]["name"] == format!("https://{}", link.address)
        })
        .await;
    }
    proxy.until_metric("levee_upstream_endpoints", &["up"], 1.0).await;
    assert_eq!(proxy.metric("levee_upstream_endpoints", &[]).await, 1.0);

    let mut resident = Vec::new();
    for round in 0..100 {
        let client = proxy.client(&account);
        let paths = Vec::from_iter((0..100).map(|i| {
            format!("{}?resourceVersion=0&labelSelector=k={round}-{}", crd.path(), i % 50)
        }));
        let watches = join_all(paths.iter().map(async |path| client.watch(path).await.hit())).await;
        let forwarded = client.watch("/api/v1/namespaces/default/secrets").await;
        drop((watches, forwarded));
        resident.push(proxy.process.memory("VmRSS"));
    }
    for gauge in [
        "watchers",
        "mirror_feeds",
        "client_connections",
        "upstream_streams",
        "upstream_requests_in_flight",
        "upstream_requests_queued",
    ] {
        proxy.until_metric(&format!("levee_{gauge}"), &[], 0.0).await;
    }
    assert!(
        proxy.status().await["clients"]
            .as_array()
            .unwrap()
            .iter()
            .all(|client| client["watches"] == 0)
    );
    // A leak of one kilobyte a watch would show. The allocator's own slack is reached early.
    assert!(proxy.process.memory("VmRSS") < resident[20] + (8 << 20), "{resident:?}");
}
