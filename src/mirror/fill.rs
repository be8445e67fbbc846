//! Reading a whole collection, and working out how it follows from what the mirror held before.

use std::sync::Arc;

use tokio::{task::spawn_blocking, time::Instant};
use tracing::{info, warn};

use super::{
    budget::{Charge, Purpose},
    context::MirrorContext,
    discovery::discover,
    entry::Mirror,
    failure::Failure,
    live::Live,
    oversize::Oversize,
    pages::read_pages,
    source::Source,
    verification::check_refill,
};
use crate::{
    api::schema::Schema,
    cache::{Cache, Difference, Encoder, Gap, Rebuild, Store},
    upstream::Link,
};

/// What a fill must know of the mirror's past.
pub struct FillPlan {
    pub earlier: Option<Arc<Live>>,
    pub encoder: Encoder,
    /// What was wrong with the last history. The new one must not have it too.
    pub fault: Option<Difference>,
}

pub struct Filled {
    pub sequel: Sequel,
    /// When the first page was asked for.
    pub asked_at: Instant,
    /// It keeps the room for the new objects until the mirror holds them.
    pub charge: Charge,
}

/// How the new state follows from the old.
pub enum Sequel {
    /// The same history goes on across this gap.
    Bridged(Gap),
    /// The history goes on in this copy, because a [`Live`] has only one schema. The gap is already bridged.
    UnderNewSchema(Cache),
    NewHistory(Cache),
}

pub async fn fill(
    context: &MirrorContext,
    mirror: &Mirror,
    link: &Link,
    plan: FillPlan,
) -> Result<Filled, Failure> {
    let schema = discover(link, &mirror.key).await?;
    let earlier = plan.earlier.filter(|live| live.schema.has_same_objects(&schema));
    let mut copy = None;
    let mut base = Store::default();
    if let Some(live) = &earlier {
        if live.schema == schema {
            base = live.cache().snapshot();
        } else {
            let converted = copy_under(live, schema.clone()).await?;
            base = converted.snapshot();
            copy = Some(converted);
        }
    }

    let source = Source::new(link, &schema);
    let asked_at = Instant::now();
    let mut charge = context.budget.charge_for(Purpose::List);
    let store =
        read_if_it_fits(context, mirror, source, &schema, base.clone(), &mut charge).await?;
    if let Some(fault) = &plan.fault {
        check_refill(source, &store, fault).await?;
    }
    info!(objects = store.len(), revision = store.revision, took = ?asked_at.elapsed(), "filled");

    let mut gap = None;
    if earlier.is_some() && context.settings.bridge_gaps {
        gap = measure_gap(base, store.clone(), plan.encoder).await?;
    }
    let sequel = match (gap, copy) {
        (Some(gap), None) => Sequel::Bridged(gap),
        (Some(mut gap), Some(mut copy)) => {
            copy.bridge(&mut gap);
            Sequel::UnderNewSchema(copy)
        }
        (None, _) => Sequel::NewHistory(Cache::new(schema, store, context.budget.max_log_bytes())),
    };
    Ok(Filled { sequel, asked_at, charge })
}

async fn read_if_it_fits(
    context: &MirrorContext,
    mirror: &Mirror,
    source: Source<'_>,
    schema: &Schema,
    base: Store,
    charge: &mut Charge,
) -> Result<Store, Failure> {
    let known = *mirror.oversize.lock();
    if let Some(oversize) = known {
        oversize.check(source, &context.budget).await?;
    }
    // What a refill shares with the old objects is not weighed, so it says nothing of their size.
    let is_from_empty = base.len() == 0;
    let mut rebuild = Rebuild::new(base);
    let mut objects = 0;
    let take = |object| {
        objects += 1;
        rebuild.push(object);
        rebuild.new_weight()
    };
    let note_held = |bytes| {
        mirror.note_fill_progress();
        charge.set(bytes)
    };
    let read = read_pages(source, schema, None, take, note_held).await;
    let has_overflowed = is_from_empty && matches!(read, Err(Failure::OverBudget(_)));
    let mut oversize = None;
    if has_overflowed {
        charge.set(0)?;
        oversize = Oversize::after(objects, rebuild.new_weight(), &context.budget);
    }
    *mirror.oversize.lock() = oversize;
    if let Some(oversize) = oversize {
        oversize.check(source, &context.budget).await?;
    }
    Ok(rebuild.finish(read?))
}

async fn copy_under(live: &Live, schema: Arc<Schema>) -> Result<Cache, Failure> {
    let copy = live.cache().copy()?;
    Ok(off_the_event_loop(move || copy.copy_for(schema)).await??)
}

/// `None` if the gap cannot be bridged.
async fn measure_gap(old: Store, new: Store, encoder: Encoder) -> Result<Option<Gap>, Failure> {
    let gap = off_the_event_loop(move || Gap::between(&old, new, encoder)).await?;
    if let Err(error) = &gap {
        warn!(%error, "cannot bridge the gap, so agents must list again");
    }
    Ok(gap.ok())
}

async fn off_the_event_loop<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    spawn_blocking(work).await.map_err(|error| Failure::Transient(error.to_string()))
}
