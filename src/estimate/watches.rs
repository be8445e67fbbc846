//! How many events each watch in the log was sent: one for each write in its scope while it was open.
//!
//! The log does not show labels or fields. So where watches select by a value, we take each write to
//! concern one of their selectors, as a pod concerns one node.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
};

use lru::LruCache;

use crate::{
    api::request::{Read, RequestInfo},
    traffic::{Model, RowId, Size, is_narrow},
};

/// A watch beyond these is counted when it ends, as one whose start the log does not have.
const MAX_OPEN: usize = 220_000;
const MAX_SCOPES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

/// Without the cluster's own sizes.
const USUAL_OBJECTS: u64 = 100;

pub struct Watches {
    /// `None` for one that was refused, or that we do not understand.
    open: HashMap<u64, Option<Watch>>,
    /// By a hash of the resource, the namespace and the name. Either of those is empty for all.
    scopes: LruCache<u64, Scope>,
    /// How many open watches have each narrow selector.
    selections: HashMap<u64, u32>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct Scope {
    writes: u64,
    selections: u32,
    most_selections: u32,
}

pub struct Watch {
    row: (RowId, bool),
    scope: u64,
    writes_before: u64,
    object_bytes: f32,
    /// Only if it selects by a value, other than a name.
    selection: Option<u64>,
}

impl Default for Watches {
    fn default() -> Self {
        Self {
            open: HashMap::new(),
            scopes: LruCache::sparse(MAX_SCOPES),
            selections: HashMap::new(),
            hasher: RandomState::new(),
        }
    }
}

impl Watches {
    pub fn is_full(&self) -> bool {
        self.open.len() >= MAX_OPEN
    }

    pub fn note_write(&mut self, info: &RequestInfo<'_>, name: &str) {
        for namespace in
            [""].into_iter().chain(Some(info.namespace).filter(|namespace| !namespace.is_empty()))
        {
            self.scopes
                .get_or_insert_mut(self.scope_of(info, namespace, ""), Scope::default)
                .writes += 1;
            let named = self
                .scopes
                .get_mut(&self.scope_of(info, namespace, name))
                .filter(|_| !name.is_empty());
            named.into_iter().for_each(|scope| scope.writes += 1);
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
        let object_bytes = Size::of_an_object(size);
        if read.options.starts_with_the_state() {
            let objects = match size {
                _ if is_narrow(read) => 1,
                Some(size) if read.namespace.is_none() => size.objects,
                _ => USUAL_OBJECTS,
            };
            model.note_events(row, objects as f64, object_bytes);
        }
        let key = self.scope_of(info, info.namespace, read.name().unwrap_or_default());
        let scope = self.scopes.get_or_insert_mut(key, Scope::default);
        let selection = (is_narrow(read) && read.name().is_none())
            .then(|| self.hasher.hash_one(read.selection()));
        if let Some(selection) = selection {
            let watches = self.selections.entry(selection).or_default();
            *watches += 1;
            scope.selections += u32::from(*watches == 1);
            scope.most_selections = scope.most_selections.max(scope.selections);
        }
        Watch {
            row,
            scope: key,
            writes_before: scope.writes,
            object_bytes: object_bytes as f32,
            selection,
        }
    }

    pub fn keep_open(&mut self, id: u64, watch: Option<Watch>) {
        self.open.insert(id, watch);
    }

    /// Returns whether it was open.
    pub fn close(&mut self, id: u64, model: &mut Model) -> bool {
        let Some(watch) = self.open.remove(&id) else { return false };
        watch.iter().for_each(|watch| self.finish(watch, 1.0, model));
        true
    }

    /// For a watch that was open during `share` of the log so far.
    pub fn close_unseen(&mut self, watch: Watch, share: f64, model: &mut Model) {
        // We cannot tell how many other selectors there were, so we do not count on such a one's events.
        self.finish(
            &Watch { writes_before: 0, ..watch },
            if watch.selection.is_some() { 0.0 } else { share },
            model,
        );
    }

    pub fn close_all(&mut self, model: &mut Model) {
        for watch in std::mem::take(&mut self.open).values().flatten() {
            self.finish(watch, 1.0, model);
        }
    }

    fn finish(&mut self, watch: &Watch, share: f64, model: &mut Model) {
        let was_the_last =
            watch.selection.is_some_and(|selection| match self.selections.get_mut(&selection) {
                Some(watches @ 2..) => {
                    *watches -= 1;
                    false
                }
                _ => self.selections.remove(&selection).is_some(),
            });
        let Some(scope) = self.scopes.get_mut(&watch.scope) else { return };
        scope.selections = scope.selections.saturating_sub(was_the_last.into());
        let sharing = watch.selection.map_or(1, |_| scope.most_selections.max(1));
        let writes = scope.writes.saturating_sub(watch.writes_before) as f64;
        model.note_events(
            watch.row,
            share * writes / f64::from(sharing),
            watch.object_bytes.into(),
        );
    }

    fn scope_of(&self, info: &RequestInfo<'_>, namespace: &str, name: &str) -> u64 {
        self.hasher.hash_one((info.api_group, info.resource, namespace, name))
    }
}
