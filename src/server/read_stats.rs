//! `--observe`: who repeats which reads, and how many of them a mirror could have answered.

use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;
use serde::Serialize;

use crate::api::request::Read;

const MAX_ROWS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
const REPORTED_ROWS: usize = 25;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ReadKind {
    user: String,
    verb: &'static str,
    resource: String,
}

#[derive(Clone, Debug, Serialize)]
struct Row {
    #[serde(flatten)]
    kind: ReadKind,
    requests: u64,
    absorbable: u64,
}

#[derive(Debug, Serialize)]
pub struct Report {
    absorbable: u64,
    reads: Vec<Row>,
}

/// The rows, and the absorbable reads of all time.
pub struct ReadStats(Mutex<(LruCache<ReadKind, Row>, u64)>);

impl Default for ReadStats {
    fn default() -> Self {
        Self(Mutex::new((LruCache::sparse(MAX_ROWS), 0)))
    }
}

impl ReadKind {
    pub fn of(user: &str, read: &Read) -> Self {
        Self { user: user.into(), verb: read.verb(), resource: read.resource.to_string() }
    }
}

impl ReadStats {
    /// Counts a read that the apiserver allowed and answered.
    pub fn count(&self, kind: ReadKind, absorbable: bool) {
        let (rows, total) = &mut *self.0.lock();
        let row = rows.get_or_insert_mut(kind.clone(), || Row { kind, requests: 0, absorbable: 0 });
        row.requests += 1;
        row.absorbable += u64::from(absorbable);
        *total += u64::from(absorbable);
    }

    pub fn report(&self) -> Report {
        let (rows, total) = &*self.0.lock();
        let mut rows = Vec::from_iter(rows.iter().map(|(_, row)| row));
        rows.sort_by_key(|row| std::cmp::Reverse(row.requests));
        Report {
            absorbable: *total,
            reads: rows.into_iter().take(REPORTED_ROWS).cloned().collect(),
        }
    }
}
