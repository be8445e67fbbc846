//! Writes to another resource, as every real cluster has. They keep etcd's revision ahead of a quiet
//! mirror's, so that a probe alone proves nothing.

use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use http::Method;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Fixture, Sample, ServerCost, Side};

/// The writes go on until this is dropped.
pub struct OtherWrites {
    _task: AbortOnDropHandle<()>,
    /// The cores that the apiserver takes when it has only these writes to do.
    baseline: f64,
}

impl OtherWrites {
    pub const USUAL_INTERVAL: Duration = Duration::from_millis(200);

    /// Starts the writes, and measures for a while what they cost.
    pub async fn start(
        fixture: &Fixture,
        side: &Side,
        every: Duration,
        measure_for: Duration,
    ) -> Result<Self> {
        let admin = fixture.admin.clone();
        let path = fixture.config_maps();
        admin.send(Method::POST, &path, Some(&json!({ "metadata": { "name": "other" } }))).await?;
        let task = tokio::spawn(async move {
            let mut ticks = interval(every);
            let path = format!("{path}/other");
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            loop {
                ticks.tick().await;
                let patch = json!({ "data": { "value": fastrand::u64(..).to_string() } });
                // One write that fails does no harm, because the next follows soon.
                let _ = admin.send(Method::PATCH, &path, Some(&patch)).await;
            }
        });
        let task = AbortOnDropHandle::new(task);
        // The baseline is the median of ten parts, so that one garbage collection does not raise it.
        let mut cores = Vec::new();
        for _ in 0..10 {
            let ((), part) = side.measure(sleep(measure_for / 10).map(Ok)).await?;
            cores.push(part.apiserver.map_or(0.0, |cost| cost.cpu_seconds / part.seconds));
        }
        cores.sort_by(f64::total_cmp);
        Ok(Self { _task: task, baseline: cores[cores.len() / 2] })
    }

    pub fn baseline_cores(&self) -> f64 {
        self.baseline
    }

    /// The sample, less what the apiserver would have spent anyway.
    pub fn subtract_from(&self, sample: Sample) -> Sample {
        let net = |cost: ServerCost| ServerCost {
            cpu_seconds: (cost.cpu_seconds - self.baseline * sample.seconds).max(0.0),
            ..cost
        };
        Sample { apiserver: sample.apiserver.map(net), ..sample }
    }
}
