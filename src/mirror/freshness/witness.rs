//! The witness: a second, short watch whose bookmark shows that the mirror has missed nothing.
//!
//! A quiet resource's own watch gets a bookmark only once a minute. But the apiserver also sends one
//! 2 s before a watch's timeout, on a tick of about a second. So a watch of 3 s gets a bookmark at
//! the next tick or the one after, and a watch that is opened at a bookmark gets one at the next.
//! The bookmark carries the revision to which probes have moved the apiserver's watch cache. On
//! 1.30 they do not move it, and a witness shows nothing.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use crate::{
    api::{Revision, event::Event, schema::Schema},
    mirror::{
        Live,
        source::{Failure, Source},
    },
};

const LIFETIME: Duration = Duration::from_secs(3);

/// After a failure, witnesses are not used for a time that doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LAST_PAUSE: Duration = Duration::from_secs(64);

/// Whether a witness is worth waiting for.
#[derive(Clone, Copy, Debug, Default)]
pub struct WitnessRecord {
    /// The apiserver reads consistent lists from etcd, and so probes do not move its watch cache.
    pub lists_read_etcd: bool,
    failures: u64,
    failures_in_a_row: u32,
    paused_until: Option<Instant>,
}

impl WitnessRecord {
    pub fn works(&self, now: Instant) -> bool {
        !self.lists_read_etcd && self.paused_until <= Some(now)
    }

    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn note_success(&mut self) {
        self.failures_in_a_row = 0;
    }

    pub fn note_failure(&mut self, now: Instant) {
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures_in_a_row));
        self.paused_until = Some(now + pause.min(LAST_PAUSE));
        self.failures += 1;
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
    }
}

pub struct Witness<'a> {
    live: &'a Live,
    source: Source<'a>,
    schema: Arc<Schema>,
    /// Where the last one started.
    from: Option<Revision>,
}

impl<'a> Witness<'a> {
    pub fn new(live: &'a Live, source: Source<'a>) -> Self {
        let schema = Arc::new(live.schema.of_metadata());
        Self { live, source: source.of_metadata(), schema, from: None }
    }

    /// Watches until a bookmark at or above `target`, and until the mirror has applied every change
    /// before that bookmark. Returns its revision, or `None` if that does not happen in time.
    pub async fn run(&mut self, target: Revision) -> Result<Option<Revision>, Failure> {
        // A watch gets no bookmark at its own start, so later ones start just below the mirror.
        // The first cannot: the apiserver's history may begin exactly there.
        let revision = self.live.revision();
        let from = self.from.map_or(revision, |from| from.max(revision.saturating_sub(1)));
        self.from = Some(from);
        let watch = async {
            let mut watch = self.source.watch(&self.schema, from, LIFETIME).await?;
            let mut last_change = from;
            loop {
                match watch.next().await? {
                    Some(Event::Change(_, object)) => last_change = object.revision,
                    Some(Event::Bookmark(bookmark)) if bookmark.revision >= target => {
                        self.live.reached(last_change).await;
                        return Ok(Some(bookmark.revision));
                    }
                    Some(Event::Bookmark(_)) => {}
                    Some(Event::Error { .. }) | None => return Ok(None),
                }
            }
        };
        timeout(LIFETIME, watch).await.unwrap_or(Ok(None))
    }
}
