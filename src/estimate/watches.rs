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
    traffic::{ChargedRow, Model, Size, is_narrow},
};

/// With this many watches open, a further one is counted when it ends, as if the log lacked its start.
const MAX_OPEN: usize = 220_000;
const MAX_SCOPES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

pub struct Watches {
    /// The value is `None` for a watch that was refused, or that we do not understand.
    open: HashMap<u64, Option<LoggedWatch>>,
    /// The key is a hash of the resource, the namespace and the name. An empty namespace or name
    /// stands for all of them.
    scopes: LruCache<u64, WatchScope>,
    /// How many open watches have each narrow selector.
    selections: HashMap<u64, u32>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct WatchScope {
    writes: u64,
    selections: u32,
    most_selections: u32,
}

pub struct LoggedWatch {
    row: ChargedRow,
    scope: u64,
    writes_before: u64,
    object_bytes: f32,
    /// A hash of its selector, if that selects by a value other than a name.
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
        self.note_write_in("", info, name);
        if !info.namespace.is_empty() {
            self.note_write_in(info.namespace, info, name);
        }
    }

    fn note_write_in(&mut self, namespace: &str, info: &RequestInfo<'_>, name: &str) {
        let collection = self.scope_of(info, namespace, "");
        self.scopes.get_or_insert_mut(collection, WatchScope::default).writes += 1;
        if name.is_empty() {
            return;
        }
        // The writes to one object are counted only once somebody has watched it by name.
        let object = self.scope_of(info, namespace, name);
        if let Some(scope) = self.scopes.get_mut(&object) {
            scope.writes += 1;
        }
    }

    pub fn start(
        &mut self,
        row: ChargedRow,
        info: &RequestInfo<'_>,
        read: &Read,
        size: Option<Size>,
    ) -> LoggedWatch {
        let object_bytes = Size::of_an_object(size);
        let key = self.scope_of(info, info.namespace, read.name().unwrap_or_default());
        let scope = self.scopes.get_or_insert_mut(key, WatchScope::default);
        let selection = (is_narrow(read) && read.name().is_none())
            .then(|| self.hasher.hash_one(read.selection()));
        if let Some(selection) = selection {
            let watches = self.selections.entry(selection).or_default();
            *watches += 1;
            if *watches == 1 {
                scope.selections += 1;
            }
            scope.most_selections = scope.most_selections.max(scope.selections);
        }
        LoggedWatch {
            row,
            scope: key,
            writes_before: scope.writes,
            object_bytes: object_bytes as f32,
            selection,
        }
    }

    pub fn keep_open(&mut self, id: u64, watch: Option<LoggedWatch>) {
        self.open.insert(id, watch);
    }

    /// Counts the events of a watch that has ended. Returns whether we had seen it start.
    pub fn close(&mut self, id: u64, model: &mut Model) -> bool {
        let Some(watch) = self.open.remove(&id) else { return false };
        if let Some(watch) = watch {
            self.finish(&watch, 1.0, model);
        }
        true
    }

    /// Counts the events of a watch whose start the log lacks. It was open for `share` of the log so far.
    pub fn close_unseen(&mut self, watch: LoggedWatch, share: f64, model: &mut Model) {
        // We cannot tell how many other selectors shared the writes, so a watch by a value gets none.
        let share = if watch.selection.is_some() { 0.0 } else { share };
        self.finish(&LoggedWatch { writes_before: 0, ..watch }, share, model);
    }

    pub fn close_all(&mut self, model: &mut Model) {
        for watch in std::mem::take(&mut self.open).values().flatten() {
            self.finish(watch, 1.0, model);
        }
    }

    fn finish(&mut self, watch: &LoggedWatch, share: f64, model: &mut Model) {
        let was_the_last = watch.selection.is_some_and(|selection| self.leave(selection));
        let Some(scope) = self.scopes.get_mut(&watch.scope) else { return };
        if was_the_last {
            scope.selections = scope.selections.saturating_sub(1);
        }
        let sharing = if watch.selection.is_some() { scope.most_selections.max(1) } else { 1 };
        let writes = scope.writes.saturating_sub(watch.writes_before) as f64;
        let events = share * writes / f64::from(sharing);
        model.note_events(watch.row, events, watch.object_bytes.into());
    }

    /// Notes the end of a watch with this selector. Returns whether it was the last one.
    fn leave(&mut self, selection: u64) -> bool {
        let Some(watches) = self.selections.get_mut(&selection) else { return false };
        *watches -= 1;
        if *watches > 0 {
            return false;
        }
        self.selections.remove(&selection);
        true
    }

    fn scope_of(&self, info: &RequestInfo<'_>, namespace: &str, name: &str) -> u64 {
        self.hasher.hash_one((info.api_group, info.resource, namespace, name))
    }
}
