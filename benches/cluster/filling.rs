//! What it costs the apiserver to fill a large mirror while that resource is written.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use kube_levee::bench::{ObjectKind, Population, Sample, object_name};
use serde_json::json;
use tokio::time::{interval, sleep};

use crate::lab::{Lab, Targets, apiserver_cpu, middle, runs};

const PODS: usize = 50_000;
const BETWEEN_WRITES: Duration = Duration::from_millis(10);

pub async fn under_writes(targets: &mut Targets) {
    let mut lab = Lab::start(1).await;
    let pods = lab.fixture.populate(ObjectKind::NodePods, PODS).await.unwrap();
    let mut quiet = Vec::new();
    let mut busy = Vec::new();
    for _ in 0..runs() {
        let alone = fill(&lab).await;
        let (writes, together) = tokio::select! {
            () = write(&lab, &pods) => unreachable!(),
            samples = async { (measure(&lab, sleep(Duration::from_secs(10))).await, fill(&lab).await) } => samples,
        };
        let of_writes = apiserver_cpu(&writes) / writes.seconds * together.seconds;
        println!(
            "quiet: {:.1} s of CPU in {:.1} s. Under writes: {:.1} s in {:.1} s, of which the writes took {of_writes:.1} s",
            apiserver_cpu(&alone),
            alone.seconds,
            apiserver_cpu(&together),
            together.seconds,
        );
        quiet.push(apiserver_cpu(&alone));
        busy.push(apiserver_cpu(&together) - of_writes);
    }
    let quiet = middle(quiet);
    targets.note("filling 50,000 pods: CPU seconds of the apiserver", quiet);
    targets.at_most(
        "the same under 100 writes/s, net of them, to quiet",
        middle(busy) / quiet,
        1.5,
    );
}

/// Starts a replica, and checks that it reads the collection once.
async fn fill(lab: &Lab) -> Sample {
    measure(lab, async {
        let proxy = lab.plane.proxy("--warm pods").await;
        assert_eq!(proxy.metric("levee_mirror_fills_total", &[]).await, 1.0);
        assert!(!proxy.process.log().contains("lost the upstream watch"));
    })
    .await
}

/// It starts just after a collection of Go's garbage, so that it pays for no earlier run's.
async fn measure(lab: &Lab, work: impl Future<Output = ()>) -> Sample {
    lab.plane.admin().get("/debug/pprof/heap?gc=1").await.ok();
    let ((), sample) = lab.direct.measure(work.map(Ok)).await.unwrap();
    sample
}

async fn write(lab: &Lab, pods: &Population) {
    let admin = lab.plane.admin();
    let mut ticks = interval(BETWEEN_WRITES);
    stream::poll_fn(|cx| ticks.poll_tick(cx).map(Some))
        .for_each_concurrent(100, async |_| {
            let path = format!("{}/{}", pods.path, object_name(fastrand::usize(..PODS)));
            let annotations = json!({ "written": fastrand::u64(..).to_string() });
            admin.patch(&path, json!({ "metadata": { "annotations": annotations } })).await;
        })
        .await;
}
