//! What a fill that did not fit has shown of its collection, so that we need not read it again to find that out.

use std::time::Duration;

use tokio::time::Instant;

use super::{budget::Budget, failure::Failure, source::Source};

/// Objects can shrink too, which counting them does not show.
const TRUSTED_FOR: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Debug)]
pub struct Oversize {
    bytes_each: usize,
    found_at: Instant,
}

impl Oversize {
    /// `None` if too little had been read to go by, as when other fills took the room for a moment.
    pub fn after(objects: usize, bytes: usize, budget: &Budget) -> Option<Self> {
        if budget.has_room_for(2 * bytes) {
            return None;
        }
        Some(Self { bytes_each: bytes.checked_div(objects)?, found_at: Instant::now() })
    }

    /// Counts the objects, and fails unless they may fit now.
    pub async fn check(self, source: Source<'_>, budget: &Budget) -> Result<(), Failure> {
        if self.found_at.elapsed() > TRUSTED_FOR {
            return Ok(());
        }
        let objects = source.count().await?;
        let bytes = objects.saturating_mul(self.bytes_each);
        if budget.has_room_for(bytes) {
            return Ok(());
        }
        // The collection will grow, and the last pages of a fill need room too.
        let budget_bytes = budget.total_needed_for(bytes.saturating_add(bytes / 4));
        let mebibytes = |bytes: usize| bytes.div_ceil(1 << 20);
        Err(Failure::TooLarge {
            objects,
            objects_mib: mebibytes(bytes),
            budget_mib: mebibytes(budget_bytes),
        })
    }
}
