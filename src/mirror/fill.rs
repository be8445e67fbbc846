//! Reading a whole collection, and what that makes of the mirror that was there before.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Live, Mirror, Mirrors, Phase,
    discovery::discover,
    live::Break,
    source::{Failure, Source, Watch},
    verification::check_refill,
};
use crate::{
    api::{
        Revision,
        schema::{Schema, WatchList},
    },
    cache::{Cache, Difference, Encoder, Ending, Inconsistent, Rebuild, Store},
    upstream::Link,
};

/// Fills one mirror, and remembers what one fill must know of the last.
pub struct Filler<'a> {
    mirrors: &'a Mirrors,
    mirror: &'a Mirror,
    /// How many have failed in a row.
    pub failures: u32,
    /// The build of the apiserver that the objects came from.
    pub build: Bytes,
    /// The last revision of a history that had to be given up, until a new one starts.
    pub lost_history: Option<Revision>,
    /// What was wrong with it.
    pub fault: Option<Difference>,
}

impl<'a> Filler<'a> {
    pub fn new(mirrors: &'a Mirrors, mirror: &'a Mirror) -> Self {
        Self { mirrors, mirror, failures: 0, build: Bytes::new(), lost_history: None, fault: None }
    }

    /// Returns the watch too, if the collection came as the start of one.
    pub async fn fill(
        &mut self,
        link: &Link,
        build: Bytes,
    ) -> Result<(Arc<Live>, Option<Watch>), Failure> {
        let schema = discover(link, &self.mirror.key).await?;
        let earlier = self.mirror.live().filter(|live| live.schema.has_same_objects(&schema));
        // A `Live` has one schema, so under a new one its history goes on in a copy.
        let copy = earlier.as_ref().filter(|live| live.schema != schema);
        let copy = copy.map(|live| live.cache().copy_for(schema.clone())).transpose()?;
        let base = match (&copy, &earlier) {
            (Some(copy), _) => copy.snapshot(),
            (None, earlier) => {
                earlier.as_ref().map(|live| live.cache().snapshot()).unwrap_or_default()
            }
        };
        let source = Source::new(link, &schema);
        let asked_at = Instant::now();
        let (store, watch) = self.read(source, &schema, Rebuild::new(base)).await?;
        if let Some(fault) = &self.fault {
            check_refill(source, &store, fault).await?;
        }
        info!(objects = store.len(), revision = store.revision, took = ?asked_at.elapsed(), "filled");

        let encoder = if build == self.build { Encoder::Same } else { Encoder::Other };
        let bytes = store.objects_weight();
        let had_one = self.mirror.live();
        let bridged = match earlier {
            _ if !self.mirrors.settings.bridge_gaps => None,
            Some(earlier) => self
                .bridge(earlier, copy, &store, encoder, asked_at)
                .inspect_err(
                    |error| warn!(%error, "cannot bridge the gap, so agents must list again"),
                )
                .ok(),
            None => None,
        };
        let (live, result) = match (bridged, had_one) {
            (Some(live), _) => (live, "bridged"),
            (None, None) => (self.start_over(schema, store, asked_at), "new"),
            (None, Some(old)) => {
                self.lost_history = self.mirrors.settings.bridge_gaps.then(|| old.revision());
                (self.start_over(schema, store, asked_at), "replaced")
            }
        };
        self.mirrors.share_history();
        self.mirrors.make_room();
        self.mirror.started_by.lock().take();
        live.note_alive(Instant::now());
        live.verifications.start_interval();
        live.proofs.set_in_doubt(false);
        live.proofs.note_proven(asked_at);
        live.proofs.costs().note_read(bytes, asked_at.elapsed(), Instant::now());
        self.mirrors.metrics.fills.get_or_create(&[("result", result)]).inc();
        self.failures = 0;
        self.build = build;
        self.fault = None;
        Ok((live, watch))
    }

    async fn read(
        &self,
        source: Source<'_>,
        schema: &Arc<Schema>,
        rebuild: Rebuild,
    ) -> Result<(Store, Option<Watch>), Failure> {
        let mut held = self.mirrors.budget.for_fill();
        let charge = |bytes| {
            self.mirror.fill_wait.note_progress();
            held.set(bytes).or_else(|_| {
                self.mirrors.forget_bridges();
                held.set(bytes)
            })
        };
        // Under heavy writes the apiserver can cut a stream before its end. It cannot cut a page.
        if schema.watch_list == WatchList::Refused || self.failures >= 2 {
            return Ok((source.list(schema, None, rebuild, charge).await?, None));
        }
        let (store, watch) = source.stream(schema, rebuild, charge).await?;
        Ok((store, Some(watch)))
    }

    /// With a copy, the earlier watches end, and each resumes from the copy's log.
    fn bridge(
        &self,
        earlier: Arc<Live>,
        copy: Option<Cache>,
        relisted: &Store,
        encoder: Encoder,
        asked_at: Instant,
    ) -> Result<Arc<Live>, Inconsistent> {
        let Some(mut copy) = copy else {
            return earlier.update(|cache| cache.bridge(relisted, encoder)).map(|()| earlier);
        };
        copy.bridge(relisted, encoder)?;
        let live =
            Arc::new(Live::new(copy, asked_at, earlier.last_break, self.mirror, self.mirrors));
        self.mirror.enter(Phase::Live(live.clone()), Ending::Clean);
        Ok(live)
    }

    fn start_over(&mut self, schema: Arc<Schema>, store: Store, asked_at: Instant) -> Arc<Live> {
        let last_break =
            self.lost_history.take().map(|old_end| Break { old_end, new_start: store.revision });
        let cache = Cache::new(schema, store, self.mirrors.budget.max_log_bytes());
        let live = Arc::new(Live::new(cache, asked_at, last_break, self.mirror, self.mirrors));
        self.mirror.enter(Phase::Live(live.clone()), Ending::Expired);
        live
    }
}
