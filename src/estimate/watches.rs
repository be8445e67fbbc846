//! How many events each watch in the log was sent: one for each write in its scope while it was open.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
};

use lru::LruCache;

use crate::{
    api::{
        options::{Verb, WatchStart},
        request::{Read, RequestInfo},
    },
    traffic::{Model, RowId, Size, is_narrow},
};

/// A watch beyond these is counted when it ends, as one whose start the log does not have.
const MAX_OPEN: usize = 220_000;
const MAX_SCOPES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

/// Without the cluster's own sizes.
const USUAL_OBJECT_BYTES: u32 = 2000;
const USUAL_OBJECTS: u64 = 100;

pub struct Watches {
    open: HashMap<u64, Watch>,
    /// By a hash of the resource and the namespace, which is empty for the whole cluster.
    scopes: LruCache<u64, Scope>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct Scope {
    writes: u64,
    narrow_watches: u32,
    /// We take each write to concern one of them, as a pod concerns one node.
    most_narrow_watches: u32,
}

pub struct Watch {
    row: (RowId, bool),
    scope: u64,
    writes_before: u64,
    object_bytes: u32,
    is_narrow: bool,
}

pub fn object_bytes(size: Option<Size>) -> u32 {
    size.and_then(|size| size.bytes.checked_div(size.objects)?.try_into().ok())
        .unwrap_or(USUAL_OBJECT_BYTES)
}

impl Default for Watches {
    fn default() -> Self {
        Self {
            open: HashMap::new(),
            scopes: LruCache::sparse(MAX_SCOPES),
            hasher: RandomState::new(),
        }
    }
}

impl Watches {
    pub fn note_write(&mut self, info: &RequestInfo<'_>) {
        self.scope(info, "").1.writes += 1;
        if !info.namespace.is_empty() {
            self.scope(info, info.namespace).1.writes += 1;
        }
    }

    pub fn start(
        &mut self,
        row: (RowId, bool),
        info: &RequestInfo<'_>,
        read: &Read,
        size: Option<Size>,
        model: &mut Model,
    ) -> Watch {
        let (is_narrow, object_bytes) = (is_narrow(read), object_bytes(size));
        if matches!(read.options.verb, Verb::Watch(watch) if matches!(watch.start, WatchStart::State(_)))
        {
            let objects = match size {
                _ if is_narrow => 1,
                Some(size) if read.namespace.is_none() => size.objects,
                _ => USUAL_OBJECTS,
            };
            model.note_events(row, objects as f64, object_bytes.into());
        }
        let (key, scope) = self.scope(info, info.namespace);
        scope.narrow_watches += u32::from(is_narrow);
        scope.most_narrow_watches = scope.most_narrow_watches.max(scope.narrow_watches);
        Watch { row, scope: key, writes_before: scope.writes, object_bytes, is_narrow }
    }

    pub fn keep_open(&mut self, id: u64, watch: Watch) {
        if self.open.len() < MAX_OPEN {
            self.open.insert(id, watch);
        }
    }

    /// Returns whether it was open.
    pub fn close(&mut self, id: u64, model: &mut Model) -> bool {
        self.open.remove(&id).map(|watch| self.finish(&watch, 1.0, model)).is_some()
    }

    /// For a watch that was open during `share` of the log so far.
    pub fn close_unseen(&mut self, watch: Watch, share: f64, model: &mut Model) {
        // We cannot tell how many others there were, so we do not count on a narrow one's events.
        self.finish(
            &Watch { writes_before: 0, ..watch },
            if watch.is_narrow { 0.0 } else { share },
            model,
        );
    }

    pub fn close_all(&mut self, model: &mut Model) {
        for watch in std::mem::take(&mut self.open).values() {
            self.finish(watch, 1.0, model);
        }
    }

    fn finish(&mut self, watch: &Watch, share: f64, model: &mut Model) {
        let Some(scope) = self.scopes.get_mut(&watch.scope) else { return };
        scope.narrow_watches = scope.narrow_watches.saturating_sub(watch.is_narrow.into());
        let sharing = if watch.is_narrow { scope.most_narrow_watches.max(1) } else { 1 };
        let writes = scope.writes.saturating_sub(watch.writes_before) as f64;
        model.note_events(
            watch.row,
            share * writes / f64::from(sharing),
            watch.object_bytes.into(),
        );
    }

    fn scope(&mut self, info: &RequestInfo<'_>, namespace: &str) -> (u64, &mut Scope) {
        let key = self.hasher.hash_one((info.api_group, info.resource, namespace));
        (key, self.scopes.get_or_insert_mut(key, Scope::default))
    }
}
