//! What verification costs, what moving agents leave behind, and the whole matrix of outages.

use std::{sync::Mutex, time::Duration};

use futures_util::{FutureExt, future::join_all};
use kube_levee::bench::{ObjectKind, Side, UsageMeter};
use tokio::time::sleep;

use crate::{
    harness::{
        ControlPlane, Options,
        fixtures::everything,
        informer::{Informers, amid_churn, churn},
        matrix::{Matrix, Outage},
        replicas::Replicas,
    },
    lab::{Lab, Targets, apiserver_cpu},
};

const DEFAULT_VERIFY_INTERVAL: Duration = Duration::from_secs(600);

/// Much of a case is waiting, so two clusters share them out.
pub async fn matrix() {
    let cases = Mutex::new(Outage::cases().into_iter());
    let next = || cases.lock().unwrap().next();
    join_all((0..2).map(async |_| {
        let mut matrix = Matrix::prepare().await;
        while let Some(case) = next() {
            println!("{}", matrix.run(&case).await);
        }
    }))
    .await;
}

/// Several verifications in a row, so that they pay for their own garbage. Nothing is subtracted.
pub async fn verification(targets: &mut Targets) {
    const TIMES: f64 = 10.0;
    let mut lab = Lab::start(1).await;
    lab.fixture.populate(ObjectKind::NodePods, 100_000).await.unwrap();
    let (proxy, _) = lab.proxy("--warm pods --verify-interval 1s").await;
    let [apiserver, etcd] =
        [lab.plane.apiserver_id(), lab.plane.etcd_id()].map(UsageMeter::Process);
    let passed = async |count| {
        proxy.until_metric("levee_mirror_verifications_total", &["equal"], count).await
    };
    let before = proxy.metric("levee_mirror_verifications_total", &[]).await + 1.0;
    passed(before).await;
    let each = async {
        for done in 1..=TIMES as u32 {
            passed(before + f64::from(done)).await;
        }
    };
    let ((), sample) =
        Side::direct(&lab.fixture, apiserver.and(etcd)).measure(each.map(Ok)).await.unwrap();
    let seconds = apiserver_cpu(&sample) / TIMES;
    targets.note("verifying 100,000 pods: CPU seconds of the apiserver and etcd", seconds);
    let share = 100.0 * seconds / DEFAULT_VERIFY_INTERVAL.as_secs_f64();
    targets.at_most("the same at the default interval: % of a core", share, 1.0);
}

/// The new replica starts after the agents' last events, so it has none of their revisions. A tenth
/// of them ask for no bookmarks.
pub async fn moving_agents(targets: &mut Targets) {
    let plane = ControlPlane::start(Options::default()).await;
    let (crd, admin) = (plane.crd(false).await, plane.admin());
    // They all have one token, and so are one client.
    let flags = format!(
        "--warm {} --client-qps 0 --max-client-connections 0 --max-client-watches 0",
        crd.name()
    );
    let mut replicas = Replicas::start(&plane, 1, &flags).await;
    let agent =
        plane.anonymous().token(&plane.account(&[everything()]).await.token).at(replicas.address);
    let queries = Informers::queries(&crd.path(), 1000);
    let informers = Informers::start_with(&agent, queries, |number| number % 40 < 36).await;
    churn(&admin, &crd, 200).await;
    informers.until_right(&admin).await;
    plane.unrelated_write().await;
    replicas.scale_up_to(2).await;
    replicas.kill_oldest();
    sleep(Duration::from_secs(60)).await;

    let new = &replicas.running[0];
    targets.note(
        "1,000 agents move: replays",
        new.metric("levee_requests_total", &["revision"]).await,
    );
    let forwarded = plane.watches_of(&crd.group, &crd.plural).await as f64 - 1.0;
    targets.at_most("1,000 agents move: forwarded watches a minute later", forwarded, 0.0);
    assert_eq!(new.metric("levee_watchers", &[]).await, 1000.0);
    amid_churn(&admin, &crd, sleep(Duration::from_secs(1))).await;
    informers.until_right(&admin).await;
    targets.at_most(
        "1,000 agents move: relists",
        informers.relists().values().sum::<usize>() as f64,
        0.0,
    );
}
