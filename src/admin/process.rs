//! What Linux says about a process, and about the memory that it may use.

use std::{fmt::Display, fs, path::Path, time::Duration};

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// User and system time.
    pub cpu: Duration,
    pub resident_bytes: u64,
}

impl Usage {
    /// `process` is an id, or `self`.
    pub fn of(process: impl Display) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
        // Fields are numbered as in proc(5). The second, the name, may hold anything.
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let ticks = (field(14)? + field(15)?) as f64;
        Some(Self {
            cpu: Duration::from_secs_f64(ticks / rustix::param::clock_ticks_per_second() as f64),
            resident_bytes: field(24)? * rustix::param::page_size() as u64,
        })
    }
}

/// The machine's memory, or the lowest limit of our cgroup and those above it.
pub fn memory_limit() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: usize =
        meminfo.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    let mut limit = kibibytes << 10;
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let read = |group: &Path| {
            fs::read_to_string(format!("{root}{}/{file}", group.display()))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        limit = Path::new(group).ancestors().filter_map(read).fold(limit, usize::min);
    }
    Some(limit)
}
