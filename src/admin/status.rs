//! `/status` and `/top`: what the proxy is doing, as JSON.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Admin, process};
use crate::{api::units::parse_duration, traffic::Recent};

const HEAVIEST: usize = 10;

impl Admin {
    pub(super) fn status(&self) -> Value {
        let parts = &self.parts;
        let mirrors = &parts.mirrors;
        let usage = process::Usage::of("self");
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "uptimeSeconds": self.started.elapsed().as_secs(),
            "state": self.parts.unreadiness().unwrap_or("ready"),
            "switchedOff": parts.off_switch.is_off(),
            "cpuSeconds": usage.map(|usage| usage.cpu.as_secs_f64()),
            "residentBytes": usage.map(|usage| usage.resident_bytes),
            "connections": parts.connections.open(),
            "requests": parts.requests.report(),
            "observed": parts.observer.as_ref().map(|observer| observer.report()),
            "top": parts.recent.report(Recent::MAX_WINDOW, Instant::now()).first(HEAVIEST),
            "rules": parts.rules.report(),
            "config": parts.config.report(),
            "forwarding": parts.forwarding.limiter.report(),
            "upstreams": parts.endpoints.reports(),
            "mirrors": mirrors.reports(),
            "clients": parts.clients.heaviest(HEAVIEST),
        })
    }

    pub(super) fn top(&self, query: &str) -> Result<Value, &'static str> {
        let window = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "window");
        let window = window.map_or(Ok(Recent::MAX_WINDOW), |(_, text)| parse_duration(&text))?;
        Ok(json!(self.parts.recent.report(window, Instant::now())))
    }
}
