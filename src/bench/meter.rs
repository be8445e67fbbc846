//! CPU and memory of the processes under test.

use std::{fs, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use http::{Method, Uri};
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::{Cost, Fixture, Sample, Side};
use crate::admin::{self, process::Usage};

#[derive(Clone)]
pub enum Meter {
    None,
    /// A process on this machine.
    Process(u32),
    /// The apiserver's `/metrics`. Behind a balancer, that is only one of them.
    Apiserver(Arc<Cluster>),
    /// The `/metrics` of a proxy's admin port.
    Proxy(Uri),
    /// Several processes, counted as one.
    Sum(Vec<Meter>),
}

impl Meter {
    pub fn of_apiserver(fixture: &Fixture) -> Self {
        local(&fixture.admin.credentials.server, "kube-apiserver")
            .map_or_else(|| Self::Apiserver(fixture.admin.clone()), Self::Process)
    }

    pub fn of_proxy(server: &Uri, admin: Option<Uri>) -> Self {
        local(server, "kube-levee")
            .map(Self::Process)
            .or(admin.map(Self::Proxy))
            .unwrap_or(Self::None)
    }

    pub fn and(self, other: Self) -> Self {
        Self::Sum(vec![self, other])
    }

    async fn read(&self) -> Option<Usage> {
        let (text, prefix) = match self {
            Self::None => return None,
            Self::Sum(meters) => {
                let mut sum = Usage { cpu: Duration::ZERO, resident_bytes: 0 };
                for meter in meters {
                    let Usage { cpu, resident_bytes } = Box::pin(meter.read()).await?;
                    sum.cpu += cpu;
                    sum.resident_bytes += resident_bytes;
                }
                return Some(sum);
            }
            Self::Process(id) => {
                return Usage::of(id)
                    .map(|usage| Usage { cpu: run_time(*id).unwrap_or(usage.cpu), ..usage });
            }
            Self::Apiserver(cluster) => (metrics(cluster).await?, ""),
            Self::Proxy(url) => (admin::fetch(url, "/metrics").await.ok()?, "levee_"),
        };
        let value = |name| {
            samples(&text, &format!("{prefix}process_{name} ")).next().map(|(_, value)| value)
        };
        let cpu = Duration::try_from_secs_f64(value("cpu_seconds_total")?).ok()?;
        Some(Usage { cpu, resident_bytes: value("resident_memory_bytes")? as u64 })
    }

    /// Reading `/proc` is cheap enough to repeat during a run. A scrape is not.
    fn resident_now(&self) -> u64 {
        match self {
            Self::Process(id) => Usage::of(id).map_or(0, |usage| usage.resident_bytes),
            Self::Sum(meters) => meters.iter().map(Self::resident_now).sum(),
            _ => 0,
        }
    }
}

impl Side {
    /// What the servers spend while `work` runs.
    pub async fn measure<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, Sample)> {
        let meters = [&self.apiserver, &self.proxy];
        let before = [meters[0].read().await, meters[1].read().await];
        let started = Instant::now();
        let mut peaks = [0; 2];
        let mut work = std::pin::pin!(work);
        let output = loop {
            tokio::select! {
                output = &mut work => break output?,
                () = sleep(Duration::from_millis(50)) => peaks = [0, 1].map(|i| meters[i].resident_now().max(peaks[i])),
            }
        };
        let seconds = started.elapsed().as_secs_f64();
        let after = [meters[0].read().await, meters[1].read().await];
        let [apiserver, proxy] = [0, 1].map(|i| {
            let (before, after) = before[i].zip(after[i])?;
            let peak = peaks[i].max(after.resident_bytes);
            Some(Cost {
                cpu_seconds: after.cpu.saturating_sub(before.cpu).as_secs_f64(),
                peak_resident_bytes: peak,
                resident_growth_bytes: peak.saturating_sub(before.resident_bytes),
            })
        });
        Ok((
            output,
            Sample { side: self.name.clone(), seconds, apiserver, proxy, ..Sample::default() },
        ))
    }
}

impl Sample {
    /// The time and the cost of two turns of one run. A cost that either lacks is unknown.
    pub(super) fn followed_by(self, later: Self) -> Self {
        let add = |first: Option<Cost>, later: Option<Cost>| {
            let (first, later) = first.zip(later)?;
            let rise = later.peak_resident_bytes.saturating_sub(first.peak_resident_bytes);
            Some(Cost {
                cpu_seconds: first.cpu_seconds + later.cpu_seconds,
                peak_resident_bytes: first.peak_resident_bytes + rise,
                resident_growth_bytes: first.resident_growth_bytes + rise,
            })
        };
        Self {
            seconds: self.seconds + later.seconds,
            apiserver: add(self.apiserver, later.apiserver),
            proxy: add(self.proxy, later.proxy),
            ..self
        }
    }
}

impl Fixture {
    pub(super) async fn apiserver_watches(&self, group: &str, plural: &str) -> Option<u64> {
        let text = metrics(&self.admin).await?;
        let wanted = [
            format!(r#"group="{group}""#),
            format!(r#"resource="{plural}""#),
            r#"verb="WATCH""#.into(),
        ];
        let watches = samples(&text, "apiserver_longrunning_requests{")
            .filter(|(line, _)| wanted.iter().all(|l| line.contains(l)));
        Some(watches.map(|(_, value)| value as u64).sum())
    }
}

async fn metrics(cluster: &Cluster) -> Option<String> {
    let answer = cluster
        .send(Method::GET, "/metrics", None)
        .await
        .ok()
        .filter(|answer| answer.status.is_success())?;
    String::from_utf8(answer.body.into()).ok()
}

fn samples<'a>(text: &'a str, start: &str) -> impl Iterator<Item = (&'a str, f64)> {
    text.lines()
        .filter(move |line| line.starts_with(start))
        .filter_map(|line| Some((line, line.rsplit(' ').next()?.parse().ok()?)))
}

/// The scheduler's count for each thread, which is exact where `stat` has ticks of 10 ms.
fn run_time(process: u32) -> Option<Duration> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).ok()?.flatten();
    let of = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<u64>()
            .ok()
    };
    Some(Duration::from_nanos(threads.filter_map(of).sum())).filter(|total| !total.is_zero())
}

/// The process of that name that listens at a loopback URL. A port-forward does not count.
fn local(url: &Uri, name: &str) -> Option<u32> {
    let host = url.host()?.trim_matches(['[', ']']);
    (host == "localhost" || host.parse::<IpAddr>().ok()?.is_loopback()).then_some(())?;
    let port = format!(":{:04X}", url.port_u16()?);
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default())
        .concat();
    let socket =
        tables.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, address, _, "0A", _, _, _, _, _, inode, ..] if address.ends_with(&port) => {
                Some(format!("socket:[{inode}]"))
            }
            _ => None,
        })?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        (fs::read_to_string(process.path().join("comm")).ok()?.trim() == name).then_some(())?;
        let mut files = fs::read_dir(process.path().join("fd"))
            .ok()?
            .flatten()
            .flat_map(|file| fs::read_link(file.path()));
        files
            .any(|file| file.as_os_str() == &*socket)
            .then(|| process.file_name().to_str()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_add_up_and_a_missed_reading_spoils_the_sum() {
        let turns = [(11, true), (14, false), (12, true)].map(|(peak, read)| {
            let cost =
                Cost { cpu_seconds: 2.0, peak_resident_bytes: peak, resident_growth_bytes: 1 };
            let apiserver = read.then_some(cost);
            Sample { seconds: 1.0, proxy: Some(cost), apiserver, ..Sample::default() }
        });
        let run = turns.into_iter().reduce(Sample::followed_by).unwrap();
        let cost = run.proxy.unwrap();
        assert_eq!((run.seconds, cost.cpu_seconds), (3.0, 6.0));
        assert_eq!((cost.peak_resident_bytes, cost.resident_growth_bytes), (14, 4));
        assert!(run.apiserver.is_none());
    }
}
