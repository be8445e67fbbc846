//! The part of a snapshot that a selector matches.

use std::{ops::Bound, sync::Arc};

use super::Store;
use crate::api::{
    object::{Key, Object},
    selector::{Attribute, Selector},
};

/// Testing this many objects takes under a millisecond. More is too much for a thread that serves others.
pub(super) const LONG_SCAN: usize = 4096;

#[derive(Debug)]
pub struct View {
    store: Store,
    selector: Selector,
    /// No match is outside these keys.
    first: Key,
    end: Option<Key>,
    index: Option<(usize, u64)>,
    /// What [`Self::find_matches`] found.
    found: Option<Vec<Arc<Object>>>,
}

impl View {
    pub fn new(store: Store, selector: Selector, namespaced: bool) -> Self {
        let namespace = selector.required(&Attribute::Namespace);
        let single = |key: String| (key.as_str().into(), Some((key + "\0").into()));
        let (first, end): (Key, _) = match (namespace, selector.required(&Attribute::Name)) {
            (Some(namespace), Some(name)) => single(format!("{namespace}/{name}")),
            (None, Some(name)) if !namespaced => single(name.into()),
            // `0` is the byte after `/`.
            (Some(namespace), None) => {
                (format!("{namespace}/").into(), Some(format!("{namespace}0").into()))
            }
            (None, _) => ("".into(), None),
        };
        let index = store.narrowest_index(&selector, &first);
        Self { store, selector, first, end, index, found: None }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Whether finding the matches means testing many objects.
    pub fn is_long_scan(&self) -> bool {
        self.store.len() > LONG_SCAN
            && !self.selector.is_only_a_namespace()
            && self.candidates(&self.first).nth(LONG_SCAN).is_some()
    }

    /// Finds up to `limit` matches once and for all, so that later scans test nothing.
    /// Returns how many objects it tested.
    pub(super) fn find_matches(&mut self, from: &Key, limit: usize) -> usize {
        let mut tested = 0;
        let candidates = self.candidates(from).inspect(|_| tested += 1);
        let found = candidates.filter(|object| self.matches(object)).take(limit).cloned().collect();
        self.found = Some(found);
        tested
    }

    /// The matches whose keys are not below `from`, in key order.
    pub(super) fn scan(&self, from: &Key) -> Box<dyn Iterator<Item = &Arc<Object>> + '_> {
        match &self.found {
            Some(found) => {
                Box::new(found[found.partition_point(|object| object.key < *from)..].iter())
            }
            None => Box::new(self.candidates(from).filter(|object| self.matches(object))),
        }
    }

    /// The objects from `from` on that neither their key nor an index rules out.
    pub(super) fn candidates(&self, from: &Key) -> Box<dyn Iterator<Item = &Arc<Object>> + '_> {
        let from = from.max(&self.first).clone();
        match self.index {
            Some((at, value)) => {
                let candidates = self.store.indexes[at].scan(value, from);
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

    fn range(&self, from: Bound<Key>) -> impl Iterator<Item = &Arc<Object>> {
        let entries = self.store.objects.range::<_, Key>((from, Bound::Unbounded));
        entries.take_while(|(key, _)| self.covers(key)).map(|(_, object)| object)
    }

    fn covers(&self, key: &Key) -> bool {
        self.end.as_ref().is_none_or(|end| key < end)
    }
}
