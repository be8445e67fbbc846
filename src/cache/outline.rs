//! Which objects a listing sends, and where its segments end.
//!
//! Finding that out reads every object, which for small ones costs as much as sending them compressed.
//! The agents of a herd ask for the same list one after the other, so a mirror keeps its last outline.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{View, view::StoreRange};
use crate::api::{
    object::{Key, Object},
    render::{Detail, Renderer},
};

/// Segments average this size.
const SEGMENT_BYTES: usize = 64 << 10;

/// A segment ends with the item that takes it to this size.
pub(super) const MAX_SEGMENT_BYTES: usize = 4 * SEGMENT_BYTES;

/// It holds no object, so it keeps none alive.
#[derive(Debug)]
pub(super) struct Outline {
    pub runs: Vec<Run>,
}

/// The consecutive matches that make one segment.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub serials: Arc<[u64]>,
    pub last_key: Key,
    /// The encoded size of all its items.
    pub items_len: usize,
    largest_item: usize,
}

#[derive(Debug, Default)]
pub(super) struct LastOutline {
    last: Mutex<Option<(OutlineKey, Arc<Outline>)>>,
}

/// What an outline depends on. The encoding is not here, because a store has only one.
#[derive(Debug, PartialEq, Eq)]
struct OutlineKey {
    range: StoreRange,
    limit: usize,
    detail: Detail,
}

impl Outline {
    /// The outline of up to `limit` matches whose keys are not below `from`.
    pub fn of(view: &View, from: &Key, limit: usize, renderer: Renderer<'_>) -> Arc<Self> {
        let measure = || {
            let mut matches = view.scan(from).take(limit);
            let runs = std::iter::from_fn(|| Run::take_from(&mut matches, renderer));
            Arc::new(Self { runs: runs.collect() })
        };
        let Some(range) = view.whole_range(from) else { return measure() };
        let key = OutlineKey { range, limit, detail: renderer.detail };
        view.store().last_outline.get(key, measure)
    }

    pub fn count(&self) -> usize {
        self.runs.iter().map(|run| run.serials.len()).sum()
    }

    pub fn items_len(&self) -> usize {
        self.runs.iter().map(|run| run.items_len).sum()
    }

    pub fn largest_item(&self) -> usize {
        self.runs.iter().map(|run| run.largest_item).max().unwrap_or(0)
    }

    pub fn last_key(&self) -> Option<&Key> {
        self.runs.last().map(|run| &run.last_key)
    }
}

impl Run {
    /// The run that `matches` start with.
    pub fn take_from<'a>(
        matches: &mut impl Iterator<Item = &'a Arc<Object>>,
        renderer: Renderer<'_>,
    ) -> Option<Self> {
        let mut serials = Vec::new();
        let mut last = None;
        let mut items_len = 0;
        let mut largest_item = 0;
        for object in matches {
            let item_len = renderer.item_len(object);
            serials.push(object.serial);
            last = Some(object);
            items_len += item_len;
            largest_item = largest_item.max(item_len);
            // The key decides where a run ends, so a write elsewhere does not shift this run.
            let is_boundary = (object.key_hash >> 16) as usize % SEGMENT_BYTES < item_len;
            if is_boundary || items_len >= MAX_SEGMENT_BYTES {
                break;
            }
        }
        let last_key = last?.key.clone();
        Some(Self { serials: serials.into(), last_key, items_len, largest_item })
    }
}

impl LastOutline {
    pub fn forget(&self) {
        self.last.lock().take();
    }

    fn get(&self, key: OutlineKey, measure: impl FnOnce() -> Arc<Outline>) -> Arc<Outline> {
        if let Some((last_key, outline)) = &*self.last.lock()
            && *last_key == key
        {
            return outline.clone();
        }
        // No other list waits for the measuring, or for the freeing of the outline before.
        let outline = measure();
        let _earlier = self.last.lock().replace((key, outline.clone()));
        outline
    }
}
