//! The part of a snapshot that a selector matches.

use std::{ops::Bound, sync::Arc};

use super::{Store, index::IndexedValue};
use crate::api::{
    object::{Key, Object},
    selector::{Attribute, Selector},
};

/// Testing this many objects takes under a millisecond. More is too much for a thread that serves others.
pub(super) const LONG_SCAN: usize = 4096;

/// Counting keys reads no object, so this many are counted in the time that one object is tested.
pub(super) const KEYS_PER_TEST: usize = 8;
pub(super) const LONG_COUNT: usize = LONG_SCAN * KEYS_PER_TEST;

#[derive(Debug)]
pub struct View {
    store: Store,
    selector: Selector,
    /// No match is below this key.
    first: Key,
    /// Every match is below this key.
    end: Option<Key>,
    index: Option<IndexedValue>,
    /// What [`Self::find_matches`] found.
    found: Option<Vec<Arc<Object>>>,
}

/// All the objects between two keys, in one version of a store.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct StoreRange {
    version: u64,
    first: Key,
    end: Option<Key>,
}

impl View {
    pub fn new(store: Store, selector: Selector, namespaced: bool) -> Self {
        let namespace = selector.required(&Attribute::Namespace);
        let name = selector.required(&Attribute::Name);
        let (first, end) = match (namespace, name) {
            (Some(namespace), Some(name)) => {
                (format!("{namespace}/{name}"), Some(format!("{namespace}/{name}\0")))
            }
            (None, Some(name)) if !namespaced => (name.to_owned(), Some(format!("{name}\0"))),
            // `0` is the byte after `/`.
            (Some(namespace), None) => (format!("{namespace}/"), Some(format!("{namespace}0"))),
            (None, _) => (String::new(), None),
        };
        let first = Key::from(first);
        let end = end.map(Key::from);
        let index = store.narrowest_index(&selector, &first);
        Self { store, selector, first, end, index, found: None }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Whether finding the matches means testing many objects.
    pub fn is_long_scan(&self) -> bool {
        self.store.len() > LONG_SCAN && self.needs_tests() && self.has_many_candidates()
    }

    /// Whether counting the objects that follow a page may mean passing very many keys.
    pub fn is_long_count(&self) -> bool {
        self.store.len() > LONG_COUNT && self.has_many_candidates()
    }

    /// Whether the order of the keys is not enough to find the matches.
    pub(super) fn needs_tests(&self) -> bool {
        !self.selector.is_only_a_namespace()
    }

    /// What it matches from `from` on, unless that [`Self::needs_tests`].
    pub(super) fn whole_range(&self, from: &Key) -> Option<StoreRange> {
        (!self.needs_tests()).then(|| StoreRange {
            version: self.store.version(),
            first: from.max(&self.first).clone(),
            end: self.end.clone(),
        })
    }

    /// Finds up to `limit` matches once and for all, so that later scans test nothing.
    /// Returns how many objects it tested.
    pub(super) fn find_matches(&mut self, from: &Key, limit: usize) -> usize {
        let mut tested = 0;
        let mut found = Vec::new();
        for object in self.candidates(from) {
            if found.len() == limit {
                break;
            }
            tested += 1;
            if self.matches(object) {
                found.push(object.clone());
            }
        }
        self.found = Some(found);
        tested
    }

    /// The matches whose keys are not below `from`, in key order.
    pub(super) fn scan(&self, from: &Key) -> Box<dyn Iterator<Item = &Arc<Object>> + '_> {
        match &self.found {
            Some(found) => {
                let earlier = found.partition_point(|object| object.key < *from);
                Box::new(found[earlier..].iter())
            }
            None => Box::new(self.candidates(from).filter(|object| self.matches(object))),
        }
    }

    /// The objects from `from` on that neither their key nor an index rules out.
    pub(super) fn candidates(&self, from: &Key) -> Box<dyn Iterator<Item = &Arc<Object>> + '_> {
        let from = from.max(&self.first).clone();
        match self.index {
            Some(value) => {
                let candidates = self.store.scan_index(value, from);
                Box::new(candidates.take_while(|object| self.covers(&object.key)))
            }
            None => Box::new(self.range(Bound::Included(from))),
        }
    }

    pub(super) fn matches(&self, object: &Object) -> bool {
        self.selector.matches(object)
    }

    /// The objects after `key` within the view's keys, whether they match or not.
    pub fn following(&self, key: &Key) -> impl Iterator<Item = &Arc<Object>> {
        self.range(Bound::Excluded(key.clone()))
    }

    /// Every object within the view's keys, unless those are all the keys.
    pub fn narrow_range(&self) -> Option<impl Iterator<Item = &Arc<Object>>> {
        self.end.is_some().then(|| self.range(Bound::Included(self.first.clone())))
    }

    fn has_many_candidates(&self) -> bool {
        self.candidates(&self.first).nth(LONG_SCAN).is_some()
    }

    fn range(&self, from: Bound<Key>) -> impl Iterator<Item = &Arc<Object>> {
        let entries = self.store.objects.range::<_, Key>((from, Bound::Unbounded));
        entries.take_while(|(key, _)| self.covers(key)).map(|(_, object)| object)
    }

    fn covers(&self, key: &Key) -> bool {
        self.end.as_ref().is_none_or(|end| key < end)
    }
}
