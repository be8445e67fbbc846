//! CPU profiles, in pprof's format or as a flame graph.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, raise};
use pprof::{ProfilerGuard, ProfilerGuardBuilder, protos::Message};
use tokio::task::spawn_blocking;

const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 90;

/// Not a round number, so that it does not beat with timers.
const SAMPLES_PER_SECOND: i32 = 99;

pub enum Format {
    Pprof,
    FlameGraph,
}

/// Samples for the `seconds` in `query`.
pub async fn take(query: &str, format: Format) -> Result<Vec<u8>> {
    let seconds = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "seconds");
    let seconds = seconds
        .map_or(Some(DEFAULT_SECONDS), |(_, text)| text.parse().ok())
        .filter(|s| (1..=MAX_SECONDS).contains(s));
    let seconds = seconds.with_context(|| format!("`seconds` must be from 1 to {MAX_SECONDS}"))?;
    let profile = move || {
        // Unwinding from a signal is not safe while inside these.
        let builder = ProfilerGuardBuilder::default()
            .frequency(SAMPLES_PER_SECOND)
            .blocklist(&["libc", "libgcc", "pthread", "vdso"]);
        let profiler = prepare_unwinder().and_then(|()| Ok(builder.build()?)).context(
            "cannot start a profile; only one can run at a time, and it needs a writable /tmp",
        )?;
        std::thread::sleep(Duration::from_secs(seconds));
        let report = profiler.report().build()?;
        let mut bytes = Vec::new();
        match format {
            Format::Pprof => report.pprof()?.write_to_vec(&mut bytes)?,
            Format::FlameGraph => {
                ensure!(!report.data.is_empty(), "no samples: the proxy was idle");
                report.flamegraph(&mut bytes)?;
            }
        }
        Ok(bytes)
    };
    spawn_blocking(profile).await?
}

/// The unwinder allocates during its first sample. We take that one here, because one that came from
/// the timer could interrupt the allocator itself.
fn prepare_unwinder() -> Result<()> {
    let _profiler = ProfilerGuard::new(1)?;
    Ok(raise(Signal::SIGPROF)?)
}
