//! GETs that share an answer, or that a mirror answers, beside those of the real apiserver.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    ControlPlane, Options, Proxy,
    client::{Client, Reply},
    eventually,
    fixtures::{Account, everything, named, pod, revision, rule},
    process::{Process, Scratch},
    sum_metric, until,
};

const UNLIMITED: &str = "--client-qps 0";
const METADATA: &str = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// Each has a token of its own, and so is a client of its own.
async fn agents(
    plane: &ControlPlane,
    proxy: &Proxy,
    account: &Account,
    count: usize,
) -> Vec<Client> {
    let tokens = join_all((0..count).map(|_| plane.token(account, json!({})))).await;
    Vec::from_iter(tokens.iter().map(|token| proxy.anonymous().token(token)))
}

/// Keeps the object at `path` in demand while `work` runs. Returns how many polls shared an answer.
async fn polling(pollers: &[Client], path: &str, work: impl Future<Output = ()>) -> u64 {
    let shared = AtomicU64::new(0);
    let poll = async |poller: &Client| {
        loop {
            let reply = poller.get(path).await;
            shared.fetch_add((reply.served() == "collapsed").into(), SeqCst);
        }
    };
    let work_in_demand = async {
        until("GETs are shared", async || shared.load(SeqCst) > 0).await;
        work.await;
    };
    tokio::select! {
        _ = join_all(pollers.iter().map(poll)) => unreachable!(),
        () = work_in_demand => shared.load(SeqCst),
    }
}

/// Only headers about the request itself may differ.
#[track_caller]
fn assert_same(ours: &Reply, theirs: &Reply, what: &str) {
    let headers = |reply: &Reply| {
        let about_the_request =
            ["audit-id", "cache-status", "content-length", "date", "x-kubernetes-pf-"];
        let mut headers =
            Vec::from_iter(reply.headers.iter().map(|(name, value)| format!("{name}: {value:?}")));
        headers.retain(|header| !about_the_request.iter().any(|name| header.starts_with(name)));
        headers.sort();
        headers
    };
    assert_eq!((ours.status, headers(ours)), (theirs.status, headers(theirs)), "{what}");
    // In the metadata form, we sort the keys of a custom resource.
    let is_reordered = ours.body.starts_with(br#"{"kind":"PartialObjectMetadata""#)
        && ours.json() == theirs.json();
    assert!(
        ours.body == theirs.body || is_reordered,
        "{what}:\n{}\n{}",
        ours.text(),
        theirs.text()
    );
    assert_eq!(ours.header("audit-id").len(), 36, "{what}");
}

#[tokio::test]
async fn shared_and_mirrored_answers_are_the_apiservers_in_every_form() {
    let plane = ControlPlane::shared().await;
    let admin = plane.admin();
    let namespace = plane.namespace().await;
    let crd = plane.crd(true).await;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    admin.create(&pods, pod("a", "node")).await;
    admin
        .create(
            &crd.path_in(&namespace),
            crd.object("a", json!({ "b": "c" }), json!({ "d": "<é>" })),
        )
        .await;
    let account = plane.account(&[everything()]).await;
    let proxy = plane.proxy(UNLIMITED).await;
    let pollers = agents(&plane, &proxy, &account, 8).await;
    let direct = plane.anonymous().token(&account.token);

    let forms = [
        JSON.into(),
        format!("{PROTOBUF},{JSON}"),
        format!("{JSON}{METADATA}"),
        format!("{PROTOBUF}{METADATA}"),
    ];
    for (collection, name) in
        [(pods, "a"), (crd.path_in(&namespace), "a"), ("/api/v1/namespaces".into(), &namespace)]
    {
        for accept in &forms {
            let what = format!("{collection} as {accept}");
            let lister = pollers[0].accept(&accept.replace("Metadata;", "MetadataList;"));
            lister.get(&format!("{collection}?resourceVersion=0")).await.hit();
            let direct = direct.accept(accept);
            let pollers = Vec::from_iter(pollers.iter().map(|poller| poller.accept(accept)));
            for (target, served) in [
                (name, "collapsed"),
                ("absent", "collapsed"),
                (&format!("{name}?resourceVersion=0"), "hit"),
            ] {
                let path = format!("{collection}/{target}");
                let what = format!("{target} of {what}");
                let ours = eventually(&what, async || {
                    let polls = pollers.iter().cycle().take(32).map(|poller| poller.get(&path));
                    join_all(polls).await.into_iter().find(|reply| reply.served() == served)
                });
                assert_same(&ours.await, &direct.get(&path).await, &what);
            }
        }
        for (query, accept) in [
            ("resourceVersion=x", JSON),
            ("resourceVersion=0", "text/html"),
            ("resourceVersion=0&pretty=true", JSON),
            ("resourceVersion=0", "application/yaml"),
        ] {
            let path = format!("{collection}/{name}?{query}");
            let ours = pollers[0].accept(accept).get(&path).await;
            assert_same(&ours, &direct.accept(accept).get(&path).await, &path);
        }
    }
}

#[tokio::test]
async fn a_caller_without_the_right_gets_the_apiservers_refusal_while_others_poll() {
    let plane = ControlPlane::shared().await;
    let namespace = plane.namespace().await;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    plane.admin().create(&pods, pod("a", "node")).await;
    plane.admin().create(&pods, pod("b", "node")).await;
    let folder = Scratch::new();
    let log = folder.path("audit.log");
    let proxy = plane
        .proxy(&format!(
            "{UNLIMITED} --authn-cache-ttl 2s --authz-cache-ttl 2s --audit-log-path {log}"
        ))
        .await;
    let all = plane.account(&[everything(), rule("", "users", &["impersonate"])]).await;
    let pollers = agents(&plane, &proxy, &all, 8).await;
    pollers[0].get(&format!("{pods}?resourceVersion=0")).await.hit();

    let lister = plane.account(&[rule("", "pods", &["list", "watch"])]).await;
    let mut only_b = rule("", "pods", &["get"]);
    only_b["resourceNames"] = json!(["b"]);
    let getter_of_b = plane.account(&[only_b]).await;
    // Such a role passes a review that has no name.
    let mut no_name = rule("", "pods", &["get"]);
    no_name["resourceNames"] = json!([""]);
    let getter_of_nothing = plane.account(&[no_name]).await;
    let refused = [
        proxy.client(&getter_of_nothing),
        proxy.client(&lister),
        proxy.client(&getter_of_b),
        pollers[0].header("impersonate-user", "nobody"),
        proxy.anonymous(),
    ];
    let path = format!("{pods}/a");
    let revoked = plane.account_in("default").await;
    let right = plane.grant(&revoked.user(), None, &[rule("", "pods", &["get"])]).await;
    let revoked_user = revoked.user();
    let revoked = proxy.client(&revoked);

    let try_them = async {
        for caller in refused.iter().cycle().take(20) {
            caller.get(&format!("{pods}?resourceVersion=0")).await;
            caller.get(&format!("{pods}/b?resourceVersion=0")).await;
            for path in [path.clone(), format!("{path}?resourceVersion=0")] {
                let theirs = caller.at(plane.address).get(&path).await;
                assert_eq!(theirs.status, 403);
                assert_same(&caller.get(&path).await, &theirs, &path);
            }
        }
        until("the caller shares", async || revoked.get(&path).await.served() == "collapsed").await;
        plane.admin().delete(&right).await;
        until("the right is gone", async || {
            revoked.at(plane.address).get(&path).await.status == 403
        })
        .await;
        let gone = Instant::now();
        loop {
            let asked = Instant::now();
            if revoked.get(&path).await.status == 403 {
                break;
            }
            // The second is for a slow machine between the check of the right and the answer.
            assert!(asked - gone < Duration::from_secs(2 + 1));
        }
    };
    polling(&pollers, &path, try_them).await;

    let events = std::fs::read_to_string(&log).unwrap();
    let events = events.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut gets =
        events.filter(|event| event["verb"] == "get" && event["objectRef"]["name"] == "a");
    assert!(gets.any(|event| event["user"]["username"] == revoked_user));
    assert!(proxy.metric("levee_requests_total", &["collapsed"]).await > 0.0);
}

#[tokio::test]
async fn no_get_on_either_replica_misses_a_write_that_finished_before_it() {
    let plane = ControlPlane::shared().await;
    let maps = format!("/api/v1/namespaces/{}/configmaps", plane.namespace().await);
    let account =
        plane.account(&[rule("", "configmaps", &["get", "create", "patch", "delete"])]).await;
    // The released rule must not touch GETs.
    let replicas =
        [plane.proxy(UNLIMITED).await, plane.proxy_with_rule("max-age: 1m", UNLIMITED).await];
    let path = format!("{maps}/a");
    let written = AtomicU64::new(revision(&plane.admin().create(&maps, named("a")).await));
    let is_done = AtomicBool::new(false);

    let write = async |writer: Client| {
        while !is_done.load(SeqCst) {
            let object = writer
                .patch(&path, json!({ "data": { "n": fastrand::u64(..).to_string() } }))
                .await;
            written.fetch_max(revision(&object), SeqCst);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..40))).await;
        }
    };
    let shared = [AtomicU64::new(0), AtomicU64::new(0)];
    let read = async |(replica, reader): (usize, Client)| {
        while shared.iter().any(|count| count.load(SeqCst) < 500) {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..60))).await;
            let finished_before = written.load(SeqCst);
            let reply = reader.get(&path).await.ok();
            assert!(revision(&reply.json()) >= finished_before, "{} is stale", reply.served());
            shared[replica].fetch_add((reply.served() == "collapsed").into(), SeqCst);
        }
    };
    let mut readers = Vec::new();
    let mut writers = vec![plane.admin()];
    for (number, replica) in replicas.iter().enumerate() {
        let agents = agents(&plane, replica, &account, 12).await;
        readers.extend(agents.into_iter().map(|agent| (number, agent)));
        writers.push(replica.client(&account));
    }
    let read_all = async {
        let reads = join_all(readers.into_iter().map(read));
        tokio::time::timeout(crate::harness::PATIENCE, reads)
            .await
            .expect("too few GETs were shared");
        is_done.store(true, SeqCst);
    };
    tokio::join!(read_all, join_all(writers.into_iter().map(write)));
}

#[tokio::test]
async fn two_schedulers_hand_over_and_are_never_both_leaders() {
    const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler";
    let plane = ControlPlane::start(Options::default()).await;
    let proxy = plane.proxy(UNLIMITED).await;
    let account = plane.account(&[rule("*", "*", &["*"])]).await;
    let pollers = agents(&plane, &proxy, &account, 8).await;
    let identities = agents(&plane, &proxy, &account, 2).await;
    let start = |name: &str, client: &Client| {
        let mut command = plane.programs.command("kube-scheduler");
        command.args(["--kubeconfig", &client.kubeconfig(&plane.folder, name), "--secure-port=0"]);
        command.args([
            "--leader-elect-lease-duration=12s",
            "--leader-elect-renew-deadline=10s",
            "--leader-elect-retry-period=500ms",
        ]);
        Process::spawn(&mut command, plane.folder.path(&format!("{name}.log")).into())
    };
    let has_led = |scheduler: &Process| {
        scheduler.log().to_lowercase().contains("successfully acquired lease")
    };
    let shared_with_schedulers = async || {
        let (_, traffic) = proxy.admin("/top").await;
        let traffic: Value = serde_json::from_str(&traffic).unwrap();
        traffic["rows"].as_array().unwrap().iter().any(|row| {
            let is_an_elector = row["userAgent"].as_str().unwrap().ends_with("leader-election");
            is_an_elector && row["verb"] == "get" && row["hits"].as_f64().unwrap() > 0.0
        })
    };
    let election = async {
        let mut first = start("first", &identities[0]);
        until("the first leads", async || has_led(&first)).await;
        let second = start("second", &identities[1]);
        until("the second shares GETs", shared_with_schedulers).await;
        // More renewals than fit in one lease: a stale answer would have let the second take over.
        let renewals = async || {
            let metrics = plane.admin().get("/metrics").await.text();
            sum_metric(&metrics, "apiserver_request_total", &["\"leases\"", "\"PUT\""])
        };
        let before = renewals().await;
        until("the lease has been renewed", async || renewals().await > before + 30.0).await;
        first.assert_running();
        assert!(!has_led(&second));

        first.signal(Signal::KILL);
        until("the second leads", async || has_led(&second)).await;
        let lease = plane.admin().get(LEASE).await.json();
        assert_eq!(lease["spec"]["leaseTransitions"], 1);
    };
    // The pollers ask exactly as the schedulers do, so that all share the same answers.
    let pollers =
        Vec::from_iter(pollers.iter().map(|poller| poller.accept(&format!("{PROTOBUF}, */*"))));
    polling(&pollers, &format!("{LEASE}?timeout=5s"), election).await;
}
