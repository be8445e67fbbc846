//! The load generator counts what it did, and leaves nothing behind.

use std::{fs, time::Duration};

use kube_levee::bench::{
    Fixture, Side, UsageMeter, install_provider,
    requests::{Operation, Paced},
};
use serde_json::Value;

use crate::harness::{
    ControlPlane, Options, Process, Scratch,
    fixtures::{CRDS, rule},
    process::{output_of, run},
    proxy::command,
    until,
};

#[tokio::test(flavor = "multi_thread")]
async fn bench_asks_first_checks_its_answers_and_cleans_up() {
    let plane = ControlPlane::start(Options::default()).await;
    let (proxy, home, admin) = (plane.proxy("").await, Scratch::new(), plane.admin());
    let second = plane.proxy("").await;
    let bench = |flags: &str| {
        let mut bench = command(&home);
        bench
            .args([
                "bench",
                "--kubeconfig",
                &admin.kubeconfig(&home, "admin"),
                "--server",
                &proxy.anonymous().url(),
                "--server",
                &second.anonymous().url(),
            ])
            .args(flags.split_whitespace());
        bench
    };
    let crds = async || admin.get(CRDS).await.list().items.len();
    let (ran, output) = run(bench("")).await;
    assert!(!ran && output.contains("--yes") && crds().await == 0, "{output}");

    let (ran, output) = run(bench("--yes --workload forwarded --objects 5")).await;
    assert!(!ran && output.contains("--objects does not apply"), "{output}");

    let flags = "--yes --json --report report.html --agents 2,4 --objects 20 --duration 1s --rate 4 --workload fan-out,list-storm,pod-starts,forwarded,pollers --calico 3.22,3.31";
    let samples: Vec<Value> = serde_json::from_str(&output_of(bench(flags)).await).unwrap();
    assert_eq!(samples.len(), 6 * 2 * 2);
    for sample in &samples {
        assert!(
            sample["operations"].as_u64() > Some(0)
                && sample["failed"] == 0
                && sample["wrong"] == 0,
            "{sample}"
        );
        assert!(
            sample["apiserver"]["cpuSeconds"].is_number()
                && sample["proxy"].is_object() == (sample["side"] == "kube-levee"),
            "{sample}"
        );
    }
    assert!(samples[2]["apiserverWatches"].as_u64() >= Some(4) && samples[3]["hits"] == 4);
    assert_eq!(fs::read_to_string(home.path("report.html")).unwrap().matches("<svg").count(), 6);
    for replica in [&proxy, &second] {
        assert!(replica.metric("levee_requests_total", &[]).await > 0.0);
    }
    until("its CRDs are gone", async || crds().await == 0).await;

    let mut interrupted =
        Process::spawn(&mut bench("--yes --agents 2 --duration 10m"), home.path("log").into());
    until("it has started", async || crds().await == 2).await;
    interrupted.signal(rustix::process::Signal::INT);
    until("it has cleaned up", async || interrupted.exit_status().is_some() && crds().await == 0)
        .await;
    let namespaces = admin.get("/api/v1/namespaces").await.list().items;
    assert!(
        namespaces
            .iter()
            .filter(|item| item.key.contains("bench"))
            .all(|item| item.json()["status"]["phase"] == "Terminating")
    );
}

#[tokio::test]
async fn bench_says_how_to_let_the_proxy_watch_its_objects() {
    let (plane, home) = (ControlPlane::shared().await, Scratch::new());
    let account = plane.account(&[rule("*", "*", &["create"])]).await;
    let admin = plane.admin().kubeconfig(&home, "admin");
    let proxy = plane.setup(account.clone()).start("").await.ready().await;
    let bench = async || {
        let mut bench = command(&home);
        bench.args(["bench", "--kubeconfig", &admin, "--server", &proxy.anonymous().url()]);
        bench.args("--yes --agents 1 --objects 3 --duration 200ms".split(' '));
        run(bench).await.1
    };
    let output = bench().await;
    let role = output.split('\'').find(|part| part.starts_with('{')).expect(&output);
    let rules = serde_json::from_str::<Value>(role).unwrap()["rules"].take();
    plane.grant(&account.user(), None, rules.as_array().unwrap()).await;
    let output = bench().await;
    assert!(output.contains("kube-levee  1") && !output.contains("warning"), "{output}");
}

#[tokio::test]
async fn the_turns_of_a_comparison_add_up_to_one_run_on_each_side() {
    install_provider();
    let plane = ControlPlane::shared().await;
    let proxy = plane.proxy("").await;
    let kubeconfig = plane.admin().kubeconfig(&proxy.folder, "admin");
    let mut fixture = Fixture::plan(Some(kubeconfig.into()), None).await.unwrap();
    fixture.create().await.unwrap();
    fixture.issue_tokens(3).await.unwrap();
    let direct = Side::direct(&fixture, UsageMeter::None);
    let (url, meter) = (proxy.anonymous().url(), UsageMeter::Process(proxy.process.id()));
    let ours = direct.through("ours", url.parse().unwrap(), &plane.ca.pem(), meter).unwrap();

    // Four turns of seven and one of two, which three agents cannot share evenly.
    let load = Paced { agents: 3, rate: 30.0, duration: Duration::from_secs(1) };
    let samples = load.compare(&fixture, &[&direct, &ours], Operation::Forwarded).await.unwrap();
    for (sample, side) in samples.iter().zip(["direct", "ours"]) {
        assert_eq!((&*sample.side, sample.agents, sample.operations), (side, 3, 30));
        assert_eq!((sample.failed, sample.wrong, sample.proxy.is_some()), (0, 0, side == "ours"));
        assert!(sample.seconds >= (4.0 * 6.0 + 1.0) / load.rate, "{sample:?}");
    }
    // With one request from each agent as it connected.
    assert_eq!(proxy.metric("levee_requests_total", &["forwarded", "200"]).await, 33.0);
}
