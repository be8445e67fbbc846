//! How much of a collection one list touches.

use super::{
    Store,
    view::{LONG_SCAN, View},
};
use crate::api::selector::{Attribute, Selector};

/// Bytes are the objects' weights, which are a little more than their sizes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Of the matches on its first page.
    pub page_bytes: usize,
    pub page_is_full: bool,
    /// Of all objects with its namespace and name, matching or not. It may be an upper bound if the
    /// page is full.
    pub range_bytes: usize,
    /// How many objects the apiserver's watch cache would test. It looks up a name or a field.
    pub scanned: usize,
}

impl Extent {
    pub fn of(store: &Store, selector: &Selector, namespaced: bool, limit: Option<usize>) -> Self {
        let all = store.objects_weight();
        if *selector == Selector::default() && limit.is_none() {
            return Self { page_bytes: all, page_is_full: false, range_bytes: all, scanned: 0 };
        }
        let view = View::new(store.clone(), selector.clone(), namespaced);
        // A long scan is judged by its start.
        let mut candidates = view.candidates(&"".into());
        let matches = candidates.by_ref().take(LONG_SCAN).filter(|object| view.matches(object));
        let page = matches.take(limit.unwrap_or(usize::MAX));
        let (count, mut page_bytes) =
            page.fold((0, 0), |(count, bytes), object| (count + 1, bytes + object.weight()));
        let page_is_full = Some(count) == limit;
        if !page_is_full {
            page_bytes += page_bytes * candidates.count() / LONG_SCAN;
        }
        let (range_len, range_bytes) = match view.narrow_range().filter(|_| !page_is_full) {
            Some(range) => range.fold((0, 0), |(len, bytes), o| (len + 1, bytes + o.weight())),
            None => (store.len(), all),
        };
        let is_looked_up =
            |(attribute, _): (&Attribute, _)| matches!(attribute, Attribute::Field(_));
        let looks_up = page_is_full || selector.equalities().any(is_looked_up);
        Self {
            page_bytes,
            page_is_full,
            range_bytes,
            scanned: if looks_up { 0 } else { range_len },
        }
    }
}
