//! What the operator chooses about mirrors.

use std::time::Duration;

use super::{policy::Policy, warm::Warm};

#[derive(Clone, Debug)]
pub struct MirrorSettings {
    pub policy: Policy,
    pub warm: Vec<Warm>,
    pub max_staleness: Duration,
    pub probe_interval: Duration,
    /// With zero, a mirror is verified only after it has lost its link.
    pub verify_interval: Duration,
    pub idle_timeout: Duration,
    pub max_cache_bytes: usize,
    pub max_history_bytes: usize,
    pub bridge_gaps: bool,
    /// A cap on the consistent lists that are forwarded. Without it, cost alone decides.
    pub lone_list_qps: Option<u32>,
    pub max_forwarded_resumes: usize,
}

impl MirrorSettings {
    /// How often to look for mirrors that have gone stale or idle.
    pub(super) fn upkeep_interval(&self) -> Duration {
        let shortest_limit = self.max_staleness.min(self.idle_timeout);
        (shortest_limit / 8).clamp(Duration::from_millis(20), Duration::from_secs(1))
    }
}
