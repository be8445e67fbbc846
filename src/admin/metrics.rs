//! Gauges, read from the state itself at each scrape so that they cannot drift from it.

use std::{fmt, sync::Arc, time::UNIX_EPOCH};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};
use strum::IntoEnumIterator;

use super::{Parts, process};
use crate::{mirror, tls::Tls, upstream::Health};

pub struct Gauges {
    pub parts: Parts,
    pub tls: Arc<Tls>,
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}

type MirrorGauge = (&'static str, &'static str, fn(&mirror::MirrorStatus) -> f64);

const MIRROR_GAUGES: [MirrorGauge; 6] = [
    ("mirror_staleness_seconds", "Time since the upstream watch was known alive", |m| {
        m.staleness_seconds.unwrap_or_default()
    }),
    ("mirror_idle_seconds", "Time since a caller last read or watched it", |m| m.idle_seconds),
    ("mirror_objects", "Objects held", |m| m.usage.objects as f64),
    ("mirror_bytes", "Memory for objects, indexes and history", |m| {
        (m.usage.store_bytes + m.usage.history_bytes) as f64
    }),
    ("mirror_watchers", "Watches served from the mirror", |m| m.usage.watchers as f64),
    ("mirror_feeds", "Distinct selections being watched", |m| m.usage.feeds as f64),
];

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let parts = &self.parts;
        let mirrors = &self.parts.mirrors;
        let reports = mirrors.reports();
        let limiter = parts.forwarding.limiter.report();
        let shedding = parts.forwarding.shedder.as_ref().map(|shedder| shedder.report());
        let usage = process::ProcessUsage::of("self");
        let total = |of: fn(&mirror::MirrorStatus) -> usize| reports.iter().map(of).sum::<usize>();
        let cache_bytes =
            total(|m| m.usage.store_bytes + m.usage.history_bytes) + mirrors.segments.weight();
        let expires_at = self.tls.expires_at().unwrap_or(UNIX_EPOCH);
        let expiry = expires_at.duration_since(UNIX_EPOCH).unwrap_or_default();

        for (name, help, value) in [
            ("client_connections", "Open connections from agents", parts.connections.open()),
            ("switched_off", "1 while the off switch is set", parts.off_switch.is_off().into()),
            (
                "auto_shed_accounts",
                "Accounts whose lists are cut",
                shedding.as_ref().map_or(0, |report| report.cuts.len()),
            ),
            (
                "unshared_accounts",
                "Accounts of many nodes that are not in --shared-identity",
                parts.unshared_accounts().len(),
            ),
            ("watchers", "Open watches served from mirrors", total(|m| m.usage.watchers)),
            ("cache_bytes", "Memory for stores, logs, snapshots and segments", cache_bytes),
            (
                "cache_limit_bytes",
                "The value of --max-cache-bytes",
                mirrors.settings().max_cache_bytes,
            ),
            ("upstream_concurrency_limit", "Forwarded requests allowed at once", limiter.limit),
            (
                "upstream_requests_in_flight",
                "Forwarded requests under that limit",
                limiter.in_flight,
            ),
            ("upstream_requests_queued", "Requests waiting to be forwarded", limiter.queued),
            (
                "upstream_streams",
                "Forwarded watches, logs and upgrades",
                parts.forwarding.streams.taken(),
            ),
            (
                "serving_certificate_expiry_timestamp_seconds",
                "When the serving certificate ends",
                expiry.as_secs() as usize,
            ),
            (
                "process_resident_memory_bytes",
                "Resident memory",
                usage.map_or(0, |usage| usage.resident_bytes as usize),
            ),
        ] {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            gauge.encode_gauge(&(value as f64))?;
        }
        let delay = shedding.as_ref().map_or(0.0, |report| report.delay.as_secs_f64());
        let help = "How long the apiserver took over our last small request";
        encoder
            .encode_descriptor("upstream_delay_seconds", help, None, MetricType::Gauge)?
            .encode_gauge(&delay)?;
        let saving = parts.saving(&reports);
        let help = "The apiservers' work, as the model weighs it";
        let mut work =
            encoder.encode_descriptor("work_seconds", help, None, MetricType::Counter)?;
        for (kind, seconds) in [
            ("absorbed", saving.absorbed_seconds),
            ("forwarded", saving.forwarded_seconds),
            ("added", saving.added_seconds),
            ("writes", saving.writes_seconds),
        ] {
            let labels = [("kind", kind)];
            work.encode_family(&labels)?.encode_counter::<NoLabelSet, _, f64>(&seconds, None)?;
        }
        for (name, help, value) in [
            ("events_sent", "Events that mirrors sent to watchers", saving.events_sent as f64),
            (
                "absorbed_bytes",
                "Bytes of the answers that we gave ourselves",
                saving.bytes_sent as f64,
            ),
            (
                "received_bytes",
                "Bytes of the answers to our own requests",
                saving.bytes_received as f64,
            ),
            (
                "auto_shed_cuts",
                "Times that an account's lists were cut",
                shedding.map_or(0.0, |report| report.cuts_begun as f64),
            ),
            (
                "process_cpu_seconds",
                "User and system time",
                usage.map_or(0.0, |usage| usage.cpu.as_secs_f64()),
            ),
            (
                "segments_built",
                "List segments encoded, as opposed to reused",
                mirrors.segments.built() as f64,
            ),
        ] {
            let mut counter = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            counter.encode_counter::<NoLabelSet, _, f64>(&value, None)?;
        }

        let endpoints = parts.endpoints.reports();
        let by_health = Health::iter()
            .map(|state| (state.into(), endpoints.iter().filter(|e| e.state == state).count()));
        encode_states(&mut encoder, "upstream_endpoints", "Apiserver addresses", by_health)?;
        let by_phase = ["filling", "live", "stale", "dropped"]
            .map(|state| (state, reports.iter().filter(|m| m.state == state).count()));
        encode_states(&mut encoder, "mirrors", "Mirrors", by_phase)?;

        for (name, help, value) in MIRROR_GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            // A mirror that has never filled gets no series, because a caller may have made up its name.
            for mirror in reports.iter().filter(|mirror| mirror.staleness_seconds.is_some()) {
                let labels = [
                    ("resource", &*mirror.resource),
                    ("version", &mirror.version),
                    ("encoding", mirror.encoding),
                ];
                family.encode_family(&labels)?.encode_gauge(&value(mirror))?;
            }
        }
        Ok(())
    }
}

fn encode_states(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    counts: impl IntoIterator<Item = (&'static str, usize)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (state, count) in counts {
        family.encode_family(&[("state", state)])?.encode_gauge(&(count as f64))?;
    }
    Ok(())
}
