//! `/status`: what the proxy is doing, as JSON.

use serde_json::{Value, json};

use super::{Admin, process};

const HEAVIEST_CLIENTS: usize = 10;

impl Admin {
    pub(super) fn status(&self) -> Value {
        let parts = &self.parts;
        let (mirrors, usage) = (&parts.mirrors, process::Usage::of("self"));
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "uptimeSeconds": self.started.elapsed().as_secs(),
            "state": self.parts.unreadiness().unwrap_or("ready"),
            "cpuSeconds": usage.map(|usage| usage.cpu.as_secs_f64()),
            "residentBytes": usage.map(|usage| usage.resident_bytes),
            "connections": parts.connections.open(),
            "requests": parts.requests.report(),
            "observed": parts.read_stats.as_ref().map(|stats| stats.report()),
            "forwarding": parts.forwarding.limiter.report(),
            "upstreams": parts.endpoints.reports(),
            "mirrors": mirrors.reports(),
            "clients": parts.clients.heaviest(HEAVIEST_CLIENTS),
        })
    }
}
