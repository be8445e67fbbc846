//! `/status`: what the proxy is doing, as JSON.

use serde_json::{Value, json};

use super::{Admin, process};

const HEAVIEST_CLIENTS: usize = 10;

impl Admin {
    pub(super) fn status(&self) -> Value {
        let server = &self.server;
        let (mirrors, usage) = (&server.reads.mirrors, process::Usage::of("self"));
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "uptimeSeconds": self.started.elapsed().as_secs(),
            "state": self.unreadiness().unwrap_or("ready"),
            "cpuSeconds": usage.map(|usage| usage.cpu.as_secs_f64()),
            "residentBytes": usage.map(|usage| usage.resident_bytes),
            "connections": server.connections.open(),
            "requests": server.traffic.report(),
            "observed": server.census.as_ref().map(|census| census.report()),
            "forwarding": server.gate.report(),
            "upstreams": server.upstream.endpoints(),
            "mirrors": mirrors.reports(),
            "clients": server.clients.heaviest(HEAVIEST_CLIENTS),
        })
    }
}
