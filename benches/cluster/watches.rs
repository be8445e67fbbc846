//! Fan-out.

use std::time::Duration;

use kube_levee::bench::{Kind, fan_out::FanOut};

use crate::lab::{Lab, Verdicts, apiserver_cpu, median};

pub const STEADY: FanOut =
    FanOut { agents: 1000, rate: 20.0, duration: Duration::from_secs(8), idle_watches: 0 };

/// To the apiserver, a thousand watchers behind the proxy cost what one does.
pub async fn offload(verdicts: &mut Verdicts) {
    for (kind, count) in [(Kind::Custom, 200), (Kind::Pods, 200), (Kind::NodePods, 1000)] {
        let mut lab = Lab::start(STEADY.agents).await;
        let objects = lab.arena.populate(kind, count).await.unwrap();
        let one = median(async || {
            FanOut { agents: 1, ..STEADY }.run(&lab.arena, &lab.direct, &objects).await
        })
        .await;
        let (_proxy, side) = lab.proxy("").await;
        let all = median(async || STEADY.run(&lab.arena, &side, &objects).await).await;
        // The apiserver has watches of its own, which both counts include.
        let watches = 1 + all.apiserver_watches.unwrap() - one.apiserver_watches.unwrap();
        verdicts.at_most(
            &format!("{kind:?}: apiserver watches for 1,000 agents"),
            watches as f64,
            1.0,
        );
        verdicts.at_most(
            &format!("{kind:?}: apiserver CPU, to one direct watcher's"),
            apiserver_cpu(&all) / apiserver_cpu(&one),
            1.5,
        );
    }
}
