//! How much of a collection one list touches.

use std::sync::Arc;

use super::{
    Store,
    view::{LONG_COUNT, LONG_SCAN, View},
};
use crate::api::{
    object::Object,
    selector::{Attribute, Selector},
};

/// Bytes are the objects' weights, which are a little more than their sizes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The bytes of the matches on its first page.
    pub page_bytes: usize,
    pub page_is_full: bool,
    /// The bytes of all objects with its namespace and name, matching or not. This may be an upper bound
    /// if the page is full.
    pub range_bytes: usize,
    /// How many objects the apiserver's watch cache would test. It looks up a name or a field.
    pub scanned: usize,
}

impl Extent {
    /// It looks at a bounded number of objects. A larger extent is judged by its start.
    pub fn of(store: &Store, selector: &Selector, namespaced: bool, limit: Option<usize>) -> Self {
        let all = store.objects_weight();
        if *selector == Selector::default() && limit.is_none() {
            return Self { page_bytes: all, page_is_full: false, range_bytes: all, scanned: 0 };
        }
        let view = View::new(store.clone(), selector.clone(), namespaced);
        let mut candidates = view.candidates(&"".into());
        let mut matches = 0;
        let mut page_bytes = 0;
        for object in candidates.by_ref().take(LONG_SCAN) {
            if view.matches(object) {
                matches += 1;
                page_bytes += object.weight();
            }
            if Some(matches) == limit {
                return Self { page_bytes, page_is_full: true, range_bytes: all, scanned: 0 };
            }
        }
        page_bytes += page_bytes * count_rest(candidates, store) / LONG_SCAN;

        let mut range_len = store.len();
        let mut range_bytes = all;
        if let Some(mut range) = view.narrow_range() {
            range_len = 0;
            range_bytes = 0;
            for object in range.by_ref().take(LONG_SCAN) {
                range_len += 1;
                range_bytes += object.weight();
            }
            let rest = count_rest(range, store);
            range_len += rest;
            range_bytes += range_bytes * rest / LONG_SCAN;
        }
        let looks_up_a_field =
            selector.equalities().any(|(attribute, _)| matches!(attribute, Attribute::Field(_)));
        let scanned = if looks_up_a_field { 0 } else { range_len };
        Self { page_bytes, page_is_full: false, range_bytes, scanned }
    }
}

/// Counts what follows the start of a long scan. If that is a lot, it is taken for the rest of the store.
fn count_rest<'a>(rest: impl Iterator<Item = &'a Arc<Object>>, store: &Store) -> usize {
    let count = rest.take(LONG_COUNT).count();
    if count < LONG_COUNT { count } else { store.len() - LONG_SCAN }
}
