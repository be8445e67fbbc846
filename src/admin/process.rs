//! What Linux says about a process, and about the memory that it may use.

use std::{fmt::Display, fs, path::Path, time::Duration};

#[derive(Clone, Copy, Debug)]
pub struct ProcessUsage {
    /// User and system time.
    pub cpu: Duration,
    pub resident_bytes: u64,
}

impl ProcessUsage {
    /// `process` is an id, or `self`.
    pub fn of(process: impl Display) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
        // Fields are numbered as in proc(5). The second, the name, may hold anything.
        let (_, after_name) = stat.rsplit_once(") ")?;
        let fields: Vec<&str> = after_name.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let user_ticks = field(14)?;
        let system_ticks = field(15)?;
        let resident_pages = field(24)?;
        let ticks = (user_ticks + system_ticks) as f64;
        Some(Self {
            cpu: Duration::from_secs_f64(ticks / rustix::param::clock_ticks_per_second() as f64),
            resident_bytes: resident_pages * rustix::param::page_size() as u64,
        })
    }
}

/// The machine's memory, or the lowest limit of our cgroup and those above it.
pub fn memory_limit() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let total = meminfo.strip_prefix("MemTotal:")?.split_whitespace().next()?;
    let kibibytes: usize = total.parse().ok()?;
    let mut limit = kibibytes << 10;
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group).ancestors() {
            let path = format!("{root}{}/{file}", group.display());
            // A group without a limit has no such file, or has `max` in it.
            let text = fs::read_to_string(path).unwrap_or_default();
            if let Ok(bytes) = text.trim().parse() {
                limit = limit.min(bytes);
            }
        }
    }
    Some(limit)
}
