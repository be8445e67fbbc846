//! The relay, between agents and real replicas and apiservers on loopback.

use std::{fs, io::ErrorKind, process::Command, time::Duration};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    net::{TcpListener, TcpStream},
};

use crate::harness::{
    Client, ControlPlane, Options, Proxy, Scratch,
    faulty_link::{Blackhole, FaultyLink},
    fixtures::{CONFIG_MAPS, PROXIES, everything, named},
    informer::Informers,
    node_relay::NodeRelay,
    pki::Ca,
    process::{free_address, output_of, run},
    proxy::{can_mount, command, command_with_mount},
    unique, until,
};

const NODES: &str = "/api/v1/nodes?resourceVersion=0";
const FAILURES: &str = "levee_relay_connect_failures_total";

#[tokio::test(flavor = "multi_thread")]
async fn agents_follow_the_best_route_without_a_list() {
    let (plane, ca) = (ControlPlane::shared().await, Ca::new("ours"));
    let (crd, account, admin) =
        (plane.crd(false).await, plane.account(&[everything()]).await, plane.admin());
    let mut replicas = vec![plane.replica(&ca, "").await, plane.replica(&ca, "").await];
    let addresses = Vec::from_iter(replicas.iter().map(|replica| replica.address));
    let relay = NodeRelay::start(&ca, &plane.ca, &addresses, &[plane.address]).await;
    let agent = relay.program.client(&account);
    let informers =
        Informers::start_with(&agent, vec![format!("{}?", crd.path()); 4], |_| true).await;
    agent.http1().get(NODES).await.hit();
    replicas[0].client(&account).get(NODES).await.hit();
    let until_followed = async || {
        admin.create(&crd.path(), crd.plain(&unique("w"))).await;
        informers.until_right(&admin).await;
    };
    until_followed().await;

    // The whole node is on one replica, which now hangs with its connections open.
    if replicas[0].metric("levee_watchers", &[]).await < 4.0 {
        replicas.reverse();
    }
    replicas[0].until_metric("levee_watchers", &[], 4.0).await;
    replicas[0].process.signal(Signal::STOP);
    replicas[1].until_metric("levee_watchers", &[], 4.0).await;
    assert_eq!(relay.program.metric("levee_relay_connections", &["apiserver"]).await, 0.0);
    until_followed().await;

    replicas.clear();
    relay.program.until_metric("levee_relay_connections", &["apiserver"], 4.0).await;
    assert_eq!(relay.program.metric("levee_relay_fallback", &[]).await, 1.0);
    until_followed().await;

    let back = plane.replica(&ca, "").await;
    relay.publish(&[back.address], &[plane.address]);
    back.until_metric("levee_watchers", &[], 4.0).await;
    until_followed().await;
    assert_eq!(informers.relists(), [].into());
}

#[tokio::test]
async fn a_replica_that_is_not_ready_is_not_used() {
    let (plane, ca) = (ControlPlane::shared().await, Ca::new("ours"));
    let link = FaultyLink::start(&[], Duration::ZERO).await;
    let flags = format!("--warm nodes --upstream https://{}", link.address);
    let replica = plane.replica_as(&ca, "replica.kube-levee.invalid", &flags).await;
    let relay =
        NodeRelay::start(&ca, &plane.ca, &[replica.address], &[plane.address]).await.program;
    let agent = relay.client(&plane.account(&[everything()]).await);
    assert_eq!(agent.get(NODES).await.ok().served(), "direct");
    link.set_backends(&[plane.address]);
    until("the replica serves", async || agent.fresh().get(NODES).await.ok().served() == "hit")
        .await;
}

#[tokio::test]
async fn an_apiserver_that_has_left_its_service_is_tried_last() {
    let (plane, ca) = (ControlPlane::shared().await, Ca::new("ours"));
    let [departed, present] = [
        FaultyLink::start(&[], Duration::ZERO).await,
        FaultyLink::start(&[plane.address], Duration::ZERO).await,
    ];
    let relay = NodeRelay::start(&ca, &plane.ca, &[], &[]).await;
    relay.publish_departure(departed.address, present.address);
    let agent = relay.program.client(&plane.account(&[everything()]).await);
    let has_failed = || relay.program.process.log().contains("cannot connect");
    for _ in 0..20 {
        agent.fresh().get(NODES).await.ok();
    }
    assert!(!has_failed());

    departed.set_backends(&[plane.address]);
    present.set_backends(&[]);
    agent.fresh().get(NODES).await.ok();
    until("the other was tried first", async || has_failed()).await;
}

#[tokio::test]
async fn peers_whose_certificates_are_wrong_get_nothing() {
    let (plane, ca, other) = (ControlPlane::shared().await, Ca::new("ours"), Ca::new("other"));
    let name = "replica.kube-levee.invalid";
    // From a stranger's CA, from the cluster's, and with the name that every node has a key for.
    let mut impostors = Vec::new();
    for (signer, name) in [(&other, name), (&plane.ca, name), (&ca, "127.0.0.1")] {
        impostors.push(plane.replica_as(signer, name, "").await.ready().await);
    }
    let addresses = Vec::from_iter(impostors.iter().map(|impostor| impostor.address));
    let account = plane.account(&[everything()]).await;
    let working = NodeRelay::start(&ca, &plane.ca, &addresses, &[plane.address]).await.program;
    assert_eq!(working.client(&account).get(NODES).await.ok().served(), "direct");
    assert!(working.process.log().matches("refusing a replica").count() >= 3);

    // Here the apiserver is the one that its CA does not vouch for.
    let relay = NodeRelay::start(&ca, &other, &[], &[plane.address]).await.program;
    let agent = relay.client(&account);
    tokio::select! {
        reply = agent.try_send("GET", NODES, None) => panic!("{reply:?}"),
        () = until("it has refused again and again", async || relay.metric(FAILURES, &["apiserver"]).await > 5.0) => {}
    }
    assert!((1..=2).contains(&relay.process.log().matches("invalid peer certificate").count()));
    assert_eq!(relay.admin("/readyz").await.0, 503);

    // Such a relay does not take over from one that works.
    let mut successor = command(&relay.folder);
    successor.args(
        "relay --node-name n --directory . --tls-dir . --admin-listen 127.0.0.1:0".split(' '),
    );
    successor.args(["--listen", &working.address.to_string()]);
    let (passed, output) = run(successor).await;
    assert!(!passed && output.contains("leaves the port to the one that is running"), "{output}");
}

async fn until_readyz_is(status: u16, program: &Proxy) {
    until(&format!("/readyz is {status}"), async || program.admin("/readyz").await.0 == status)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_off_switch_sends_agents_to_the_apiservers_and_back_without_a_list() {
    let plane = ControlPlane::shared().await;
    let ca = Ca::new("ours");
    let admin = plane.admin();
    let crd = plane.crd(false).await;
    let account = plane.account(&[everything()]).await;
    let switch = unique("off");
    let flag = format!("--off-switch default/{switch}");
    let replica = plane.replica(&ca, &flag).await;
    let relay = NodeRelay::start(&ca, &plane.ca, &[replica.address], &[plane.address]).await;
    let agent = relay.program.client(&account);
    let informers =
        Informers::start_with(&agent, vec![format!("{}?", crd.path()); 4], |_| true).await;
    let until_followed = async || {
        admin.create(&crd.path(), crd.plain(&unique("w"))).await;
        informers.until_right(&admin).await;
    };
    replica.until_metric("levee_watchers", &[], 4.0).await;
    assert_eq!(replica.status().await["switchedOff"], false);

    admin.create(CONFIG_MAPS, named(&switch)).await;
    relay.program.until_metric("levee_relay_connections", &["apiserver"], 4.0).await;
    replica.until_metric("levee_client_connections", &[], 0.0).await;
    until_followed().await;
    assert_eq!(replica.admin("/readyz").await.0, 200);
    assert_eq!(replica.metric("levee_switched_off", &[]).await, 1.0);
    assert_eq!(replica.status().await["switchedOff"], true);
    assert_eq!(replica.client(&account).get(NODES).await.ok().served(), "switched-off");

    // A replica that starts meanwhile fails every check.
    let late = plane.replica_as(&ca, "replica.kube-levee.invalid", &flag).await;
    let failures = relay.program.metric(FAILURES, &["replica"]).await;
    relay.publish(&[late.address], &[plane.address]);
    until_readyz_is(200, &late).await;
    until("it has been checked often", async || {
        relay.program.metric(FAILURES, &["replica"]).await > failures + 2.0
    })
    .await;
    assert_eq!(relay.program.process.log().matches("using a replica").count(), 1);

    // It is still better than nothing.
    let walled_in = NodeRelay::start(&ca, &plane.ca, &[late.address], &[free_address()]).await;
    assert_eq!(walled_in.program.client(&account).get(NODES).await.ok().served(), "switched-off");

    admin.delete(&format!("{CONFIG_MAPS}/{switch}")).await;
    late.until_metric("levee_watchers", &[], 4.0).await;
    until_followed().await;
    assert_eq!(late.metric("levee_switched_off", &[]).await, 0.0);
    assert_eq!(informers.relists(), [].into());
}

#[tokio::test]
async fn an_off_switch_that_may_not_be_read_counts_as_on_or_stays_as_it_was() {
    let plane = ControlPlane::shared().await;
    let switch = unique("off");
    plane.admin().create(CONFIG_MAPS, named(&switch)).await;
    let setup = plane.setup(plane.account_in("default").await);
    let proxy = setup.start(&format!("--off-switch default/{switch}")).await.ready().await;
    assert_eq!(proxy.status().await["switchedOff"], false);
    assert!(proxy.process.log().contains("counts as on"));

    let get = json!({ "apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"], "resourceNames": [switch] });
    let binding = plane.grant(&proxy.user, Some("default"), &[get]).await;
    proxy.until_metric("levee_switched_off", &[], 1.0).await;
    plane.admin().delete(&binding).await;
    until("it says so", async || proxy.process.log().contains("stays off")).await;
    assert_eq!(proxy.status().await["switchedOff"], true);
}

#[tokio::test]
async fn a_relay_that_cannot_fall_back_says_so_and_still_relays() {
    let plane = ControlPlane::shared().await;
    let ca = Ca::new("ours");
    let replica = plane.replica(&ca, "").await;
    let firewall = FaultyLink::start(&[], Duration::ZERO).await;
    let relay = NodeRelay::start(&ca, &plane.ca, &[replica.address], &[firewall.address]).await;
    let relay = relay.program;
    relay.client(&plane.account(&[everything()]).await).get(NODES).await.hit();
    assert_eq!(relay.admin("/readyz").await.0, 503);
    let status = relay.status().await;
    assert_eq!(status["replica"], replica.address.to_string());
    assert_eq!(status["canFallBack"], false);
    assert!(status["problem"].as_str().unwrap().contains(&firewall.address.to_string()));
    assert!(relay.admin("/metrics").await.1.contains("\nlevee_relay_can_fall_back 0\n"));

    firewall.set_backends(&[plane.address]);
    until_readyz_is(200, &relay).await;
    assert_eq!(relay.metric("levee_relay_can_fall_back", &[]).await, 1.0);
    let well = json!({ "replica": replica.address, "canFallBack": true, "problem": null });
    assert_eq!(relay.status().await, well);

    firewall.cut();
    until("the loss shows", async || relay.status().await["canFallBack"] == false).await;
    assert_eq!(relay.metric("levee_relay_can_fall_back", &[]).await, 0.0);
    assert_eq!(relay.admin("/readyz").await.0, 200);
}

#[tokio::test]
async fn a_late_failure_does_not_leave_a_working_relay_unready() {
    let plane = ControlPlane::shared().await;
    let ca = Ca::new("ours");
    let replica = plane.replica(&ca, "").await;
    let relay = NodeRelay::start(&ca, &plane.ca, &[], &[plane.address]).await;
    let agent = relay.program.client(&plane.account(&[everything()]).await);
    until_readyz_is(200, &relay.program).await;
    let hanging = FaultyLink::start(&[plane.address], Duration::from_secs(3600)).await;
    relay.publish(&[], &[hanging.address]);
    until("it has reloaded", async || relay.program.process.log().contains("reloaded")).await;

    let recovery = async {
        until("a handshake hangs", async || hanging.accepted() > 0).await;
        relay.publish(&[replica.address], &[plane.address]);
    };
    drop(tokio::join!(agent.tls("h2"), recovery));
    until("that handshake has failed", async || {
        relay.program.metric(FAILURES, &["apiserver"]).await > 0.0
    })
    .await;
    agent.get(NODES).await.hit();
    assert_eq!(relay.program.admin("/readyz").await.0, 200);
}

#[tokio::test]
async fn a_replica_whose_new_connections_are_dropped_is_left_for_the_next() {
    let plane = ControlPlane::shared().await;
    let ca = Ca::new("ours");
    let replica = plane.replica(&ca, "").await;
    let mut links = [
        FaultyLink::start(&[replica.address], Duration::ZERO).await,
        FaultyLink::start(&[replica.address], Duration::ZERO).await,
    ];
    let addresses = links.each_ref().map(|link| link.address);
    let relay = NodeRelay::start(&ca, &plane.ca, &addresses, &[plane.address]).await.program;
    let agent = relay.client(&plane.account(&[everything()]).await);
    agent.get(NODES).await.hit();
    if !relay.process.log().contains(&links[0].address.to_string()) {
        links.reverse();
    }

    let _firewall = links[0].drop_new_connections().await;
    agent.fresh().get(NODES).await.hit();
    assert!(relay.process.log().contains("a connection to the replica failed"));
    assert_eq!(relay.status().await["replica"], links[1].address.to_string());
    agent.get(NODES).await.hit();
}

#[tokio::test]
async fn agents_get_through_a_slow_handshake_at_one_each() {
    let plane = ControlPlane::shared().await;
    let slow = FaultyLink::start(&[plane.address], Duration::from_secs(5)).await;
    let relay = NodeRelay::start(&Ca::new("ours"), &plane.ca, &[], &[slow.address]).await.program;
    until("its own trial has begun", async || slow.accepted() == 1).await;
    let agents = join_all((0..20).map(async |_| relay.anonymous().tls("h2").await)).await;
    assert_eq!(agents.iter().flatten().count(), 20);
    assert_eq!(slow.accepted(), 1 + 20);
}

#[tokio::test]
async fn the_second_address_of_a_name_is_tried_when_the_first_drops_packets() {
    if !can_mount("a name with two addresses") {
        return;
    }
    let plane = ControlPlane::shared().await;
    let dead = Blackhole::try_at(free_address()).await.unwrap();
    let port = dead.address.port();
    let listener = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
    let _working = FaultyLink::on(listener, &[plane.address], Duration::ZERO);
    let url = format!("https://localhost:{port}");
    let folder = Scratch::new();
    let hosts = folder.write("hosts", "127.0.0.1 localhost\n127.0.0.2 localhost\n");
    let program = || {
        let mut program = command_with_mount(&folder, &hosts, "/etc/hosts");
        program.env("RESOLV_MULTI", "on");
        program
    };

    let account = plane.account_in(PROXIES).await;
    let kubeconfig = plane.admin().kubeconfig(&folder, "admin");
    let text = fs::read_to_string(&kubeconfig).unwrap();
    assert!(text.contains(&plane.admin().url()));
    fs::write(&kubeconfig, text.replace(&plane.admin().url(), &url)).unwrap();
    let mut issue = program();
    issue.args(["kubeconfig", "--kubeconfig", &kubeconfig, "--server", &plane.admin().url()]);
    issue.args(["--certificate-authority", &folder.write("ca.crt", plane.ca.pem())]);
    issue.args(["--service-account", &format!("{}/{}", account.namespace, account.name)]);
    let command = async { assert!(output_of(issue).await.contains("token")) };

    folder.write(
        "endpoints.json",
        json!({ "replicas": [], "apiservers": [{ "url": url }] }).to_string(),
    );
    let relay = NodeRelay::start_as(program(), folder, &Ca::new("ours"), &plane.ca).await.program;
    let agents = join_all((0..10).map(async |_| relay.client(&account).get(NODES).await.ok()));
    tokio::join!(command, agents);
}

#[tokio::test]
async fn an_apiserver_that_has_lost_etcd_gets_no_new_connections() {
    let plane = ControlPlane::start(Options::default()).await;
    let etcd_link = FaultyLink::start(&[plane.etcd_address()], Duration::ZERO).await;
    let doomed = plane.add_apiserver_on(&etcd_link).await;
    let apiservers = [plane.address, doomed];
    let relay = NodeRelay::start(&Ca::new("ours"), &plane.ca, &[], &apiservers).await.program;
    let agent = relay.client(&plane.account(&[everything()]).await);

    etcd_link.cut();
    let direct = plane.anonymous().at(doomed);
    until("its /readyz fails", async || direct.get("/readyz").await.status == 500).await;
    for _ in 0..20 {
        agent.fresh().get("/readyz").await.ok();
    }
}

/// Anybody may ask for a check.
async fn open_check(replica: &Client) -> Option<impl AsyncRead + Unpin + use<>> {
    let mut check = replica.tls("kube-levee-check").await.ok()?;
    check.read_u8().await.ok()?;
    Some(check)
}

#[tokio::test]
async fn checks_neither_evict_each_other_nor_starve_on_a_full_replica() {
    let plane = ControlPlane::shared().await;
    let ca = Ca::new("ours");
    let account = plane.account(&[everything()]).await;
    let replica = plane.replica(&ca, "--max-connections 3").await;
    let agents = [(); 3].map(|()| replica.client(&account));
    for agent in &agents {
        agent.get(NODES).await.hit();
    }

    let start =
        async |_| NodeRelay::start(&ca, &plane.ca, &[replica.address], &[plane.address]).await;
    let relays = join_all((0..20).map(start)).await;
    replica.until_metric("levee_client_connections", &[], 3.0 + 20.0).await;
    assert_eq!(replica.metric("levee_connections_cut_total", &[]).await, 0.0);

    // The connection that is one too many goes to an apiserver.
    assert_eq!(relays[0].program.client(&account).get(NODES).await.ok().served(), "direct");
    assert!(replica.metric("levee_connections_cut_total", &["full"]).await > 0.0);
    assert_eq!(replica.metric("levee_connections_cut_total", &["evicted"]).await, 0.0);
    for relay in &relays[1..] {
        assert_eq!(relay.program.metric("levee_relay_fallback", &[]).await, 0.0);
    }
}

/// The program, with a hard limit on its open files.
fn command_with_descriptors(limit: u32, folder: &Scratch) -> Command {
    let mut shell = Command::new("sh");
    shell.current_dir(folder.root());
    shell.args(["-c", &format!(r#"ulimit -n {limit} && exec "$0" "$@""#)]);
    shell.arg(crate::harness::proxy::program());
    shell
}

#[tokio::test]
async fn a_flood_of_checks_does_not_lock_agents_out() {
    let plane = ControlPlane::shared().await;
    let mut setup = plane.setup(plane.account_in(PROXIES).await);
    // That leaves 340 places for checks, and 24 descriptors for the replica itself.
    let mut limited = command_with_descriptors(384, &setup.folder);
    limited.envs(setup.command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited.arg("serve");
    setup.command = limited;
    let replica = setup.start("--max-connections 20").await.ready().await;
    let mut checks = Vec::new();
    for _ in 0..420 {
        checks.push(open_check(&replica.anonymous()).await.unwrap());
    }
    replica.until_metric("levee_client_connections", &[], 340.0 + 20.0).await;
    replica.client(&plane.account(&[everything()]).await).get(NODES).await.hit();
}

#[tokio::test]
async fn a_full_relay_says_so_answers_probes_and_resets_nobody_at_a_stop() {
    let plane = ControlPlane::shared().await;
    let folder = Scratch::new();
    let apiserver = json!({ "url": "https://localhost", "address": plane.address });
    folder
        .write("endpoints.json", json!({ "replicas": [], "apiservers": [apiserver] }).to_string());
    let program = command_with_descriptors(160, &folder);
    let relay = NodeRelay::start_as(program, folder, &Ca::new("ours"), &plane.ca).await.program;
    let mut open = Vec::new();
    for _ in 0..70 {
        open.push(relay.anonymous().tls("http/1.1").await.unwrap());
    }
    until("it says so", async || relay.process.log().contains("the relay is full")).await;
    assert_eq!(relay.admin("/readyz").await.0, 200);
    open.pop();
    open.push(relay.anonymous().tls("http/1.1").await.unwrap());

    // These wait in the backlog, where closing the listener would reset them.
    let queued = join_all((0..3).map(|_| TcpStream::connect(relay.address))).await;
    relay.process.signal(Signal::TERM);
    until("it has stopped listening", async || TcpStream::connect(relay.address).await.is_err())
        .await;
    for tcp in queued {
        let still_open = tcp.unwrap().into_std().unwrap().peek(&mut [0]).unwrap_err();
        assert_eq!(still_open.kind(), ErrorKind::WouldBlock);
    }
}

#[tokio::test]
async fn files_that_are_broken_empty_or_out_of_date_are_reported() {
    let plane = ControlPlane::shared().await;
    let ca = Ca::new("ours");
    let relay = NodeRelay::start(&ca, &plane.ca, &[], &[plane.address]).await;
    let program = &relay.program;
    let until_logged =
        async |text: &str| until(text, async || program.process.log().contains(text)).await;

    program.folder.write("endpoints.json", "");
    until_logged("keeping the old addresses").await;
    program.anonymous().get("/readyz").await.ok();
    relay.publish(&[], &[]);
    until_logged("the old addresses stay in use").await;
    program.anonymous().get("/readyz").await.ok();
    assert_eq!(program.process.log().matches("keeping the old addresses").count(), 1);

    assert!(Client::new(program.address, &plane.ca.pem()).tls("h2").await.is_err());
    until_logged("an agent refuses the relay's certificate").await;

    ca.server_for("relay", &["127.0.0.1"], Duration::ZERO).save(&program.folder, "tls");
    until_readyz_is(503, program).await;
    assert!(program.status().await["problem"].as_str().unwrap().contains("this node's clock"));
    ca.server("relay").save(&program.folder, "tls");
    until_readyz_is(200, program).await;
}
