//! CPU profiles, in pprof's format or as a flame graph.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, raise};
use pprof::{ProfilerGuard, ProfilerGuardBuilder, protos::Message};
use tokio::task::spawn_blocking;

const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 90;

/// This is not a round number, so that samples do not fall in step with timers.
const SAMPLES_PER_SECOND: i32 = 99;

pub enum Format {
    Pprof,
    FlameGraph,
}

/// Samples this process for the `seconds` in `query`.
pub async fn take(query: &str, format: Format) -> Result<Vec<u8>> {
    let duration = duration_in(query)?;
    spawn_blocking(move || sample(duration, format)).await?
}

fn duration_in(query: &str) -> Result<Duration> {
    let mut parameters = form_urlencoded::parse(query.as_bytes());
    let Some((_, text)) = parameters.find(|(key, _)| key == "seconds") else {
        return Ok(Duration::from_secs(DEFAULT_SECONDS));
    };
    match text.parse() {
        Ok(seconds @ 1..=MAX_SECONDS) => Ok(Duration::from_secs(seconds)),
        _ => bail!("`seconds` must be from 1 to {MAX_SECONDS}"),
    }
}

fn sample(duration: Duration, format: Format) -> Result<Vec<u8>> {
    let profiler = start_profiler().context(
        "cannot start a profile; only one can run at a time, and it needs a writable /tmp",
    )?;
    std::thread::sleep(duration);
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
}

fn start_profiler() -> Result<ProfilerGuard<'static>> {
    prepare_unwinder()?;
    // Unwinding from a signal is not safe inside these libraries.
    let builder = ProfilerGuardBuilder::default()
        .frequency(SAMPLES_PER_SECOND)
        .blocklist(&["libc", "libgcc", "pthread", "vdso"]);
    Ok(builder.build()?)
}

/// The unwinder allocates during its first sample. We take that one here, because one that came from
/// the timer could interrupt the allocator itself.
fn prepare_unwinder() -> Result<()> {
    let _profiler = ProfilerGuard::new(1)?;
    Ok(raise(Signal::SIGPROF)?)
}
