//! CPU and memory of the processes under test.

use std::{fs, net::IpAddr, path::Path, sync::Arc, time::Duration};

use http::{Method, Uri};

use super::{Fixture, ServerCost, admin_client::AdminClient};
use crate::{
    admin::{self, process::ProcessUsage},
    api::resource::Resource,
};

#[derive(Clone)]
pub enum UsageMeter {
    None,
    /// A process on this machine.
    Process(u32),
    /// The apiserver's `/metrics`. Behind a balancer, that is only one of them.
    Apiserver(Arc<AdminClient>),
    /// The `/metrics` of a proxy's admin port.
    Proxy(Uri),
    /// Several processes, counted as one.
    Sum(Vec<UsageMeter>),
}

impl UsageMeter {
    pub fn of_apiserver(fixture: &Fixture) -> Self {
        match local_listener(&fixture.admin.credentials.server, "kube-apiserver") {
            Some(id) => Self::Process(id),
            None => Self::Apiserver(fixture.admin.clone()),
        }
    }

    pub fn of_proxy(server: &Uri, admin: Option<Uri>) -> Self {
        match local_listener(server, "kube-levee") {
            Some(id) => Self::Process(id),
            None => admin.map_or(Self::None, Self::Proxy),
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self::Sum(vec![self, other])
    }

    pub(super) async fn start(&self) -> Measurement<'_> {
        Measurement { meter: self, before: self.read().await, peak_resident_bytes: 0 }
    }

    async fn read(&self) -> Option<ProcessUsage> {
        match self {
            Self::None => None,
            Self::Process(id) => {
                let usage = ProcessUsage::of(id)?;
                Some(ProcessUsage { cpu: run_time(*id).unwrap_or(usage.cpu), ..usage })
            }
            Self::Apiserver(cluster) => usage_in(&metrics(cluster).await?, ""),
            Self::Proxy(url) => usage_in(&admin::fetch(url, "/metrics").await.ok()?, "levee_"),
            Self::Sum(meters) => {
                let mut sum = ProcessUsage { cpu: Duration::ZERO, resident_bytes: 0 };
                for meter in meters {
                    let usage = Box::pin(meter.read()).await?;
                    sum.cpu += usage.cpu;
                    sum.resident_bytes += usage.resident_bytes;
                }
                Some(sum)
            }
        }
    }

    /// Reading `/proc` is cheap enough to repeat during a run. A scrape is not.
    fn resident_now(&self) -> u64 {
        match self {
            Self::Process(id) => ProcessUsage::of(id).map_or(0, |usage| usage.resident_bytes),
            Self::Sum(meters) => meters.iter().map(Self::resident_now).sum(),
            _ => 0,
        }
    }
}

/// A measurement that is under way.
pub(super) struct Measurement<'a> {
    meter: &'a UsageMeter,
    before: Option<ProcessUsage>,
    peak_resident_bytes: u64,
}

impl Measurement<'_> {
    pub fn note_memory(&mut self) {
        self.peak_resident_bytes = self.peak_resident_bytes.max(self.meter.resident_now());
    }

    /// The cost is unknown if either reading failed.
    pub async fn finish(self) -> Option<ServerCost> {
        let before = self.before?;
        let after = self.meter.read().await?;
        let peak = self.peak_resident_bytes.max(after.resident_bytes);
        Some(ServerCost {
            cpu_seconds: after.cpu.saturating_sub(before.cpu).as_secs_f64(),
            peak_resident_bytes: peak,
            resident_growth_bytes: peak.saturating_sub(before.resident_bytes),
        })
    }
}

/// How many watches of this resource the apiserver has open.
pub(super) async fn apiserver_watches(cluster: &AdminClient, resource: &Resource) -> Option<u64> {
    let text = metrics(cluster).await?;
    let labels = [
        format!(r#"group="{}""#, resource.group),
        format!(r#"resource="{}""#, resource.plural),
        r#"verb="WATCH""#.into(),
    ];
    let watches = text
        .lines()
        .filter(|line| line.starts_with("apiserver_longrunning_requests{"))
        .filter(|line| labels.iter().all(|label| line.contains(label)));
    Some(watches.filter_map(value_of).sum::<f64>() as u64)
}

async fn metrics(cluster: &AdminClient) -> Option<String> {
    let answer = cluster.send(Method::GET, "/metrics", None).await.ok()?;
    if !answer.status.is_success() {
        return None;
    }
    String::from_utf8(answer.body.into()).ok()
}

/// Reads the usual metrics of a process, whose names start with `prefix`.
fn usage_in(metrics: &str, prefix: &str) -> Option<ProcessUsage> {
    let value = |name| {
        let start = format!("{prefix}process_{name} ");
        metrics.lines().find(|line| line.starts_with(&start)).and_then(value_of)
    };
    let cpu = Duration::try_from_secs_f64(value("cpu_seconds_total")?).ok()?;
    Some(ProcessUsage { cpu, resident_bytes: value("resident_memory_bytes")? as u64 })
}

fn value_of(line: &str) -> Option<f64> {
    let (_, value) = line.rsplit_once(' ')?;
    value.parse().ok()
}

/// The sum of the scheduler's counts for each thread. They are exact, where `stat` has ticks of 10 ms.
fn run_time(process: u32) -> Option<Duration> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).ok()?.flatten();
    let nanoseconds_of = |thread: fs::DirEntry| {
        let schedstat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        schedstat.split(' ').next()?.parse::<u64>().ok()
    };
    let nanoseconds: u64 = threads.filter_map(nanoseconds_of).sum();
    // A kernel that keeps no such counts shows zeros.
    (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds))
}

/// The process of that name that listens at a loopback URL. A port-forward does not count.
fn local_listener(url: &Uri, name: &str) -> Option<u32> {
    let host = url.host()?.trim_matches(['[', ']']);
    let is_loopback =
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    if !is_loopback {
        return None;
    }
    let socket = listening_socket(url.port_u16()?)?;
    let mut processes = fs::read_dir("/proc").ok()?.flatten();
    let listener = processes.find(|process| {
        let folder = process.path();
        is_named(&folder, name) && has_open(&folder, &socket)
    })?;
    listener.file_name().to_str()?.parse().ok()
}

/// The socket that listens on a port, under the name that its descriptor has in `/proc`.
fn listening_socket(port: u16) -> Option<String> {
    const LISTENING: &str = "0A";
    let port = format!(":{port:04X}");
    for table in ["tcp", "tcp6"] {
        for line in fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default().lines() {
            let fields = Vec::from_iter(line.split_whitespace());
            if let [_, address, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..]
                && address.ends_with(&port)
            {
                return Some(format!("socket:[{inode}]"));
            }
        }
    }
    None
}

fn is_named(process: &Path, name: &str) -> bool {
    fs::read_to_string(process.join("comm")).is_ok_and(|comm| comm.trim() == name)
}

fn has_open(process: &Path, file: &str) -> bool {
    let Ok(descriptors) = fs::read_dir(process.join("fd")) else { return false };
    let mut files = descriptors.flatten().flat_map(|descriptor| fs::read_link(descriptor.path()));
    files.any(|open| open.as_os_str() == file)
}
