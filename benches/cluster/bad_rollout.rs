//! 500 agents, each within its limits, list a resource that is not cached, in a loop. No rule is set.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;
use tokio::time::{interval, sleep, timeout};

use crate::{
    harness::{
        Client, ControlPlane, Options,
        fixtures::{create_all, named, rule},
        until,
    },
    lab::{Targets, sum},
};

const AGENTS: usize = 500;
const OBJECTS: usize = 300;
const DURATION: Duration = Duration::from_secs(40);
const SETTLED_AFTER: Duration = Duration::from_secs(20);
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

const STREAMING_LIST: &str =
    "watch=true&allowWatchBookmarks=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";

#[derive(Clone, Copy)]
enum ListKind {
    Plain,
    /// What an informer sends from client-go 1.35.
    Streaming,
}

struct Callers {
    kind: ListKind,
    admin: Client,
    agents: Vec<Client>,
    neighbour: Client,
}

#[derive(Debug)]
struct Outcome {
    admin_p99: Duration,
    lists: usize,
    bystanders_refused: usize,
}

pub async fn plain(targets: &mut Targets) {
    run(targets, ListKind::Plain).await;
}

pub async fn streaming(targets: &mut Targets) {
    run(targets, ListKind::Streaming).await;
}

/// The rollout goes to the apiserver directly. Only its small neighbour comes through a replica.
pub async fn elsewhere(targets: &mut Targets) {
    let plane = ControlPlane::start(Options::default()).await;
    let callers = Callers::new(&plane, ListKind::Plain).await;
    let replica = plane.proxy("").await;
    println!("{:?}", callers.storm(&[plane.address], replica.address).await);
    let cuts = replica.metric("levee_auto_shed_cuts_total", &[]).await;
    targets.at_most("an overload from elsewhere: cuts of a small account", cuts, 0.0);
}

async fn run(targets: &mut Targets, kind: ListKind) {
    let plane = ControlPlane::start(Options::default()).await;
    let callers = Callers::new(&plane, kind).await;
    let direct = callers.storm(&[plane.address], plane.address).await;
    println!("direct: {direct:?}");
    for count in [1, 3] {
        until("the apiserver has recovered", async || {
            let asked = Instant::now();
            callers.admin.get("/debug/pprof/heap?gc=1").await;
            asked.elapsed() < Duration::from_secs(1)
        })
        .await;
        let replicas = join_all((0..count).map(|_| plane.proxy(""))).await;
        let addresses = Vec::from_iter(replicas.iter().map(|one| one.address));
        let ours = callers.storm(&addresses, addresses[0]).await;
        let ended = Instant::now();
        until("no cut is left", async || sum(&replicas, "levee_auto_shed_accounts").await == 0.0)
            .await;
        println!(
            "{count} replicas: {ours:?}, {} cuts",
            sum(&replicas, "levee_auto_shed_cuts_total").await
        );

        let what = |what: &str| format!("a bad rollout on {count} replicas: {what}");
        let delay = ours.admin_p99.div_duration_f64(direct.admin_p99);
        targets.at_most(&what("the administrator's p99, to direct"), delay, 0.05);
        targets.at_most(
            &what("429s of Leases and another account"),
            ours.bystanders_refused as f64,
            0.0,
        );
        targets.at_least(
            &what("lists served, to direct"),
            ours.lists as f64 / direct.lists as f64,
            0.5,
        );
        targets.at_most(&what("seconds until no cut is left"), ended.elapsed().as_secs_f64(), 60.0);
    }
}

impl Callers {
    async fn new(plane: &ControlPlane, kind: ListKind) -> Self {
        let admin = plane.admin();
        let config_maps = (0..OBJECTS).map(|number| {
            let text = String::from_iter((0..10_000).map(|_| fastrand::char('a'..='h')));
            json!({ "metadata": { "name": format!("c{number}") }, "data": { "text": text } })
        });
        create_all(&admin, CONFIG_MAPS, config_maps).await;
        admin.create(LEASES, named("node")).await;
        let rights = [
            rule("", "configmaps", &["list", "watch"]),
            rule("coordination.k8s.io", "leases", &["patch", "list"]),
        ];
        let rollout = plane.account_in("default").await;
        let neighbour = plane.account_in("default").await;
        for account in [&rollout, &neighbour] {
            plane.grant(&account.user(), None, &rights).await;
        }
        let mut agents = Vec::new();
        for node in 0..AGENTS {
            let token = plane.pod_token(&rollout, &format!("node-{node}")).await;
            let agent = plane.anonymous().token(&token);
            agents.push(match kind {
                ListKind::Plain => agent.gzip(),
                ListKind::Streaming => agent,
            });
        }
        Self { kind, admin, agents, neighbour: plane.anonymous().token(&neighbour.token) }
    }

    async fn storm(&self, servers: &[SocketAddr], neighbours_server: SocketAddr) -> Outcome {
        let at = |number: usize, client: &Client| client.at(servers[number % servers.len()]);
        let agents =
            Vec::from_iter(self.agents.iter().enumerate().map(|(number, agent)| at(number, agent)));
        let neighbour = self.neighbour.at(neighbours_server);
        let lists = Cell::new(0);
        let refused = Cell::new(0);
        let delays = RefCell::new(Vec::new());
        let started = Instant::now();

        let looping = join_all(agents.iter().map(|agent| list_in_a_loop(agent, self.kind, &lists)));
        let bystanders = five_times_a_second(async || {
            let renewal = json!({ "spec": { "leaseTransitions": fastrand::u16(..) } });
            let node = &agents[fastrand::usize(..AGENTS)];
            let lease = format!("{LEASES}/node");
            let (renewed, listed) =
                tokio::join!(node.send("PATCH", &lease, Some(&renewal)), neighbour.get(LEASES));
            refused.set(
                refused.get()
                    + [renewed, listed].iter().filter(|reply| reply.status == 429).count(),
            );
        });
        let administrator = five_times_a_second(async || {
            let asked = Instant::now();
            self.admin.get("/api/v1/namespaces/default").await.ok();
            if asked - started >= SETTLED_AFTER {
                delays.borrow_mut().push(asked.elapsed());
            }
        });
        let _ = timeout(DURATION, async { tokio::join!(looping, bystanders, administrator) }).await;

        let mut delays = delays.take();
        delays.sort();
        Outcome {
            admin_p99: delays[delays.len() * 99 / 100],
            lists: lists.get(),
            bystanders_refused: refused.get(),
        }
    }
}

async fn five_times_a_second(request: impl AsyncFn()) {
    let mut ticks = interval(Duration::from_millis(200));
    stream::poll_fn(|cx| ticks.poll_tick(cx).map(Some))
        .for_each_concurrent(None, |_| request())
        .await;
}

async fn list_in_a_loop(agent: &Client, kind: ListKind, served: &Cell<usize>) {
    let path = match kind {
        ListKind::Plain => CONFIG_MAPS.to_owned(),
        ListKind::Streaming => format!("{CONFIG_MAPS}?{STREAMING_LIST}"),
    };
    // A watch stays open until the next has its objects, and must not keep its place meanwhile.
    let mut _last_body = None;
    loop {
        let Ok(response) = agent.start("GET", &path, None).await else { continue };
        let retry_after = response.headers().get("retry-after");
        if let Some(seconds) = retry_after.map(|value| value.to_str().unwrap().parse().unwrap()) {
            sleep(Duration::from_secs(seconds)).await;
        } else if response.status() == 200 {
            let mut body = response.into_body();
            let is_whole = match kind {
                ListKind::Plain => (&mut body).collect().await.is_ok(),
                ListKind::Streaming => read_initial_events(&mut body).await,
            };
            served.set(served.get() + usize::from(is_whole));
            _last_body = Some(body);
        }
    }
}

/// Each event is a line of JSON, and a bookmark follows the objects.
async fn read_initial_events(body: &mut Incoming) -> bool {
    let mut events = 0;
    while let Some(Ok(frame)) = body.frame().await {
        events += frame.data_ref().map_or(0, |data| memchr::memchr_iter(b'\n', data).count());
        if events > OBJECTS {
            return true;
        }
    }
    false
}
