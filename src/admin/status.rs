//! `/status` and `/top`: what the proxy is doing, as JSON.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Parts, process};
use crate::{
    api::units::parse_duration,
    limit::ForwardedList,
    traffic::{Recent, reasons},
};

/// How many of the busiest kinds of request, nodes and clients the status shows.
const HEAVIEST: usize = 10;

pub fn status(parts: &Parts, uptime: Duration) -> Value {
    let mirrors = parts.mirrors.reports();
    let usage = process::ProcessUsage::of("self");
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "name": parts.name,
        "saving": parts.saving(&mirrors),
        "uptimeSeconds": uptime.as_secs(),
        "state": parts.unreadiness().unwrap_or("ready"),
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
        "cuts": cuts(parts),
        "unsharedAccounts": parts.unshared_accounts(),
        "upstreams": parts.endpoints.reports(),
        "mirrors": mirrors,
        "clients": parts.clients.heaviest(HEAVIEST),
    })
}

pub fn top(parts: &Parts, query: &str) -> Result<Value, &'static str> {
    let window = match form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "window") {
        Some((_, text)) => parse_duration(&text)?,
        None => Recent::MAX_WINDOW,
    };
    let mut top = json!(parts.recent.report(window, Instant::now()));
    top["cuts"] = cuts(parts);
    Ok(top)
}

/// The accounts whose lists are held back because the apiserver is overloaded.
fn cuts(parts: &Parts) -> Value {
    let cuts = parts.forwarding.shedder.iter().flat_map(|shedder| shedder.report().cuts);
    Value::from_iter(cuts.map(|cut| {
        let ForwardedList { resource, why } = cut.latest;
        json!({
            "user": cut.account,
            "places": cut.places,
            "queued": cut.queued,
            "dryRun": parts.observer.is_some(),
            "reason": <&str>::from(why),
            "explanation": reasons::explanation(why),
            "remedy": reasons::remedy(why, &resource),
            "resource": resource,
        })
    }))
}
