//! 100,000 pods of real size, and 5,000 agents with their own tokens and three watches each, on two replicas.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, future::join_all, stream};
use kube_levee::bench::{Sample, Side, UsageMeter, object_name};
use serde_json::{Value, json};
use tokio::time::{interval, sleep};

use crate::{
    harness::{
        ControlPlane, Proxy,
        fixtures::{Account, create_all, named, pod, rule},
        informer::Informers,
        replicas::Replicas,
        within,
    },
    lab::{Lab, Targets, apiserver_cpu, requests_of_accounts, sum},
    real_objects,
};

const PODS: usize = 100_000;
const NODES: usize = 5000;
const NAMESPACES: usize = 200;
const SERVICES: usize = 200;
const PATIENCE: Duration = Duration::from_secs(300);

/// A direct list for every agent would cost as much as their start, so only so many are compared with one.
const CHECKED_AGENTS: usize = 30;

/// The cache's share of the chart's memory limit.
const REPLICA_FLAGS: &str = "--warm pods,namespaces,services --max-cache-bytes 2Gi";

struct Scale {
    lab: Lab,
    account: Account,
    tokens: Vec<String>,
}

struct Agents {
    checked: Informers,
    others: Informers,
}

pub async fn run(targets: &mut Targets) {
    let scale = Scale::load().await;
    let plane = &scale.lab.plane;
    let idle = scale.measure(&scale.direct(), sleep(Duration::from_secs(15))).await.1;
    let net_cpu = |sample: &Sample| {
        apiserver_cpu(sample) - apiserver_cpu(&idle) / idle.seconds * sample.seconds
    };
    let direct = net_cpu(&scale.measure(&scale.direct(), scale.start(plane.address)).await.1);
    targets.note("5,000 agents start directly: CPU seconds of the apiserver", direct);

    let flags =
        format!("{REPLICA_FLAGS} --local-token-checks --shared-identity {}", scale.account.user());
    let mut replicas = Replicas::start(plane, 2, &flags).await;
    let side = scale.side_of(&replicas);
    let with_mirrors = resident_mib(&replicas, "VmRSS");
    targets.note("a replica with its mirrors: MiB", with_mirrors);
    let (agents, started) = scale.measure(&side, scale.start(replicas.address)).await;
    targets.at_most(
        "they start through two replicas: apiserver CPU, to direct",
        net_cpu(&started) / direct,
        1.0 / 30.0,
    );
    targets.at_most("  reviews", sum(&replicas.running, "levee_reviews_total").await, 100.0);
    targets.note("  CPU seconds of both replicas", started.proxy.unwrap().cpu_seconds);
    targets.note("  MiB of a replica", resident_mib(&replicas, "VmRSS"));

    let churned = scale.measure(&side, scale.churn(Duration::from_secs(20))).await.1;
    targets.note("50 pods change a second: % of a core for each replica", cores_each(&churned));
    let before = requests_of_accounts(plane).await;
    let idled = scale.measure(&side, sleep(Duration::from_secs(45))).await.1;
    let rate = (requests_of_accounts(plane).await - before) / idled.seconds / 2.0;
    targets.at_most("idle: requests a second at the apiserver, for each replica", rate, 2.0);
    targets.note("  % of a core for each replica", cores_each(&idled));

    let reviews = replicas.running[1].metric("levee_reviews_total", &[]).await;
    let killed = Instant::now();
    replicas.kill_oldest();
    until_all_watch(&replicas).await;
    targets
        .note("a replica is killed: seconds until all watch again", killed.elapsed().as_secs_f64());
    targets.at_most(
        "  reviews",
        sum(&replicas.running, "levee_reviews_total").await - reviews,
        100.0,
    );
    targets.at_most("  relists", agents.relists(), 0.0);
    targets.note("  MiB of the replica that has them all", resident_mib(&replicas, "VmRSS"));

    plane.kill_apiserver(plane.address);
    plane.start_apiserver(plane.address).await;
    scale.churn(Duration::from_secs(5)).await;
    let revision = scale.change_a_pod(0).await;
    within(PATIENCE, "the mirror has caught up", async || {
        (replicas.running[0].mirror("pods").await["revision"].as_u64() >= Some(revision))
            .then_some(())
    })
    .await;
    until_all_watch(&replicas).await;
    agents.checked.until_right(&plane.admin()).await;
    targets.at_most("the apiserver restarts: relists", agents.relists(), 0.0);
    drop(agents);

    // The memory of the agents that have just left is being freed, so now is no time for a baseline.
    let unread = scale.leave_lists_unread(replicas.running[0].address).await;
    targets.at_most(
        "2,500 agents leave a list of all pods unread: MiB beyond the mirrors",
        resident_mib(&replicas, "VmRSS") - with_mirrors,
        256.0 + 2500.0 / 8.0,
    );
    drop(unread);
    targets.at_most("a replica's peak in all that: MiB", resident_mib(&replicas, "VmHWM"), 4096.0);
    drop(replicas);

    let unshared = Replicas::start(plane, 1, REPLICA_FLAGS).await;
    let started = scale.measure(&scale.direct(), scale.start(unshared.address)).await.1;
    targets.at_most(
        "they start without --shared-identity: apiserver CPU, to direct",
        net_cpu(&started) / direct,
        1.0,
    );
}

fn resident_mib(replicas: &Replicas, field: &str) -> f64 {
    replicas.running[0].process.memory(field) as f64 / f64::from(1 << 20)
}

fn cores_each(sample: &Sample) -> f64 {
    100.0 * sample.proxy.unwrap().cpu_seconds / sample.seconds / 2.0
}

async fn until_all_watch(replicas: &Replicas) {
    // At any moment a few are between two watches.
    within(PATIENCE, "all watch", async || {
        (sum(&replicas.running, "levee_watchers").await >= 3.0 * NODES as f64 - 10.0).then_some(())
    })
    .await;
}

impl Agents {
    fn relists(&self) -> f64 {
        let causes = [self.checked.relists(), self.others.relists()];
        println!("Relists: {causes:?}");
        causes.iter().flat_map(|causes| causes.values()).sum::<usize>() as f64
    }
}

impl Scale {
    async fn load() -> Self {
        let lab = Lab::start(0).await;
        let plane = &lab.plane;
        let admin = plane.admin();
        create_all(
            &admin,
            "/api/v1/namespaces",
            (0..NAMESPACES).map(|number| named(&format!("team-{number}"))),
        )
        .await;
        let services = (0..SERVICES).map(|number| {
            json!({ "metadata": { "name": format!("app-{number}") }, "spec": { "ports": [{ "port": 80 }] } })
        });
        create_all(&admin, "/api/v1/namespaces/default/services", services).await;
        let account = plane.account_in("default").await;
        plane.grant(&account.user(), None, &[rule("", "*", &["list", "watch"])]).await;
        let mut agent = pod(&object_name(0), &node(0));
        agent["spec"]["serviceAccountName"] = account.name.as_str().into();
        let agent = admin.create("/api/v1/namespaces/default/pods", agent).await;
        let workloads = real_objects::pods(&lab, 60).await;
        let workloads = admin.get(&workloads.path).await.json()["items"].take();

        // Creating them all through the apiserver would take ten minutes.
        plane.kill_apiserver(plane.address);
        copy_in_etcd(plane, &[agent], NODES).await;
        copy_in_etcd(plane, workloads.as_array().unwrap(), PODS - NODES).await;
        plane.start_apiserver(plane.address).await;
        let token = async |number| {
            let reference =
                json!({ "apiVersion": "v1", "kind": "Pod", "name": object_name(number) });
            plane.token(&account, json!({ "boundObjectRef": reference })).await
        };
        let tokens = stream::iter(0..NODES).map(token).buffered(16).collect().await;
        Self { lab, account, tokens }
    }

    /// The apiserver's process changes as it restarts.
    fn direct(&self) -> Side {
        Side::direct(&self.lab.fixture, UsageMeter::Process(self.lab.plane.apiserver_id()))
    }

    fn side_of(&self, replicas: &Replicas) -> Side {
        let [first, second] = &replicas.running[..] else { panic!("there are two") };
        let url = |replica: &Proxy| replica.anonymous().url().parse().unwrap();
        let meter = |replica: &Proxy| UsageMeter::Process(replica.process.id());
        let side =
            self.direct().through("kube-levee", url(first), &self.lab.plane.ca.pem(), meter(first));
        side.unwrap().and(url(second), meter(second))
    }

    /// One collection of the apiserver's garbage costs more than a start through the replicas.
    async fn measure<T>(&self, side: &Side, work: impl Future<Output = T>) -> (T, Sample) {
        self.lab.plane.admin().get("/debug/pprof/heap?gc=1").await.ok();
        side.measure(async { Ok(work.await) }).await.unwrap()
    }

    /// 500 start each second. Each watch ends after half a minute to ten minutes.
    async fn start(&self, server: SocketAddr) -> Agents {
        let mut agents = Agents { checked: Informers::default(), others: Informers::default() };
        let base = self.lab.plane.anonymous().protobuf().gzip();
        let mut ticks = interval(Duration::from_millis(2));
        for (number, token) in self.tokens.iter().enumerate() {
            ticks.tick().await;
            let agent = base.at(server).token(token);
            let own_pods = format!("pods?fieldSelector=spec.nodeName%3D{}&", node(number));
            let group =
                if number < CHECKED_AGENTS { &mut agents.checked } else { &mut agents.others };
            for query in [&*own_pods, "namespaces?", "services?"] {
                let seconds = fastrand::u32(30..600);
                group.add(agent.clone(), format!("/api/v1/{query}timeoutSeconds={seconds}"), true);
            }
        }
        within(PATIENCE, "all watch", async || {
            (agents.checked.are_all_watching() && agents.others.are_all_watching()).then_some(())
        })
        .await;
        agents
    }

    async fn churn(&self, time: Duration) {
        let mut ticks = interval(Duration::from_millis(20));
        let ticks = stream::poll_fn(|cx| ticks.poll_tick(cx).map(Some)).take_until(sleep(time));
        let change = async |_| {
            self.change_a_pod(fastrand::usize(..PODS - NODES)).await;
        };
        ticks.for_each_concurrent(50, change).await;
    }

    /// Returns the revision.
    async fn change_a_pod(&self, number: usize) -> u64 {
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}",
            self.lab.fixture.namespace,
            object_name(number)
        );
        let patch =
            json!({ "metadata": { "annotations": { "changed": fastrand::u32(..).to_string() } } });
        crate::harness::fixtures::revision(&self.lab.plane.admin().patch(&path, patch).await)
    }

    async fn leave_lists_unread(&self, server: SocketAddr) -> impl Sized {
        let base = self.lab.plane.anonymous().protobuf();
        let start = async |token: &String| {
            let agent = base.at(server).token(token);
            (agent.start("GET", "/api/v1/pods?resourceVersion=0", None).await.unwrap(), agent)
        };
        join_all(self.tokens[..NODES / 2].iter().map(start)).await
    }
}

/// Every name has the same length, so that one can take another's place in protobuf.
fn node(number: usize) -> String {
    format!("node-{:05}", number % NODES)
}

/// Stores `count` copies of `models`, in turn, each with its own name, uid and node.
async fn copy_in_etcd(plane: &Arc<ControlPlane>, models: &[Value], count: usize) {
    let text =
        |model: &Value, pointer: &str| model.pointer(pointer).unwrap().as_str().unwrap().to_owned();
    let folder = format!("/registry/pods/{}/", text(&models[0], "/metadata/namespace"));
    let key = |name: &str| BASE64_STANDARD.encode(format!("{folder}{name}"));
    let mut stored = Vec::new();
    for model in models {
        let found =
            plane.call_etcd("range", json!({ "key": key(&text(model, "/metadata/name")) })).await;
        stored.push(BASE64_STANDARD.decode(text(&found, "/kvs/0/value")).unwrap());
    }
    let put = |number: usize| {
        let model = &models[number % models.len()];
        let mut bytes = stored[number % models.len()].clone();
        let uid = format!("{}{number:08}", &text(model, "/metadata/uid")[..28]);
        for (pointer, new) in [
            ("/metadata/name", object_name(number)),
            ("/metadata/uid", uid),
            ("/spec/nodeName", node(number)),
        ] {
            let old = text(model, pointer);
            let at = memchr::memmem::find(&bytes, old.as_bytes()).unwrap();
            bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
        }
        json!({ "requestPut": { "key": key(&object_name(number)), "value": BASE64_STANDARD.encode(bytes) } })
    };
    for numbers in Vec::from_iter(0..count).chunks(100) {
        let puts = Vec::from_iter(numbers.iter().copied().map(put));
        plane.call_etcd("txn", json!({ "success": puts })).await;
    }
}
