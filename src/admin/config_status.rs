//! How the last reload of the config file went.

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use serde::Serialize;

#[derive(Default)]
pub struct ConfigStatus {
    report: Mutex<LastReload>,
    reloads: Counter,
    broken: Gauge,
    needing_restart: Gauge,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastReload {
    reloads: u64,
    /// Why the file, as it is now, is not in force.
    problem: Option<String>,
    /// Keys that have changed since the start, and that only a restart applies.
    needs_restart: Vec<String>,
}

impl ConfigStatus {
    pub fn new(registry: &mut Registry) -> Self {
        let status = Self::default();
        registry.register(
            "config_reloads",
            "Times that the config file was applied anew",
            status.reloads.clone(),
        );
        registry.register(
            "config_broken",
            "1 while the config file cannot be applied",
            status.broken.clone(),
        );
        registry.register(
            "config_keys_needing_restart",
            "Changed keys that are not in force",
            status.needing_restart.clone(),
        );
        status
    }

    pub fn note_applied(&self, needs_restart: Vec<String>) {
        // The lock is held throughout, so that whoever has seen a metric change gets the new report.
        let mut report = self.report.lock();
        self.broken.set(0);
        self.needing_restart.set(needs_restart.len() as i64);
        self.reloads.inc();
        *report = LastReload { reloads: self.reloads.get(), problem: None, needs_restart };
    }

    pub fn note_broken(&self, problem: String) {
        self.report.lock().problem = Some(problem);
        self.broken.set(1);
    }

    pub fn report(&self) -> LastReload {
        self.report.lock().clone()
    }
}
