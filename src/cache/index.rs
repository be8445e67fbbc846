//! Indexes of a store, each built the first time that a selector could use it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use imbl::{OrdMap, ordmap::DiffItem};

use super::{Store, view::LONG_SCAN};
use crate::api::{
    object::{Key, Object},
    selector::{Attribute, Selector},
};

/// Callers choose which labels are indexed, so there is a limit. Beyond it, lists scan.
const MAX_INDEXES: usize = 16;
const MAX_FOR_ONE_CLIENT: usize = 4;

/// An index that no list has used for this many sweeps is dropped.
const IDLE_SWEEPS: u32 = 20;

/// About what one object takes in an index.
const ENTRY_BYTES: usize = 64;

/// The objects that have an attribute, by the hash of its value and then by key.
/// Whatever an index yields is still checked against the selector, so collisions are harmless.
#[derive(Clone, Debug)]
pub(super) struct Index {
    attribute: Arc<Attribute>,
    entries: OrdMap<(u64, Key), Arc<Object>>,
    idle_sweeps: u32,
    /// The client whose selector had it built.
    built_for: u64,
}

/// One value of an attribute, in one of a store's indexes.
#[derive(Clone, Copy, Debug)]
pub(super) struct IndexedValue {
    index: usize,
    hash: u64,
}

impl Index {
    pub fn weight(&self) -> usize {
        self.entries.len() * ENTRY_BYTES
    }

    pub fn replace(&mut self, old: Option<&Arc<Object>>, new: Option<&Arc<Object>>) {
        if let Some(old) = old
            && let Some(key) = self.entry_key(old)
        {
            self.entries.remove(&key);
        }
        if let Some(new) = new
            && let Some(key) = self.entry_key(new)
        {
            self.entries.insert(key, new.clone());
        }
    }

    fn entry_key(&self, object: &Object) -> Option<(u64, Key)> {
        let value = object.value(&self.attribute)?;
        Some((hash(value), object.key.clone()))
    }
}

fn hash(value: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The work of building an index, which its caller does without holding the cache.
#[derive(Debug)]
pub struct MissingIndex {
    snapshot: Store,
    attribute: Attribute,
    client: u64,
}

#[derive(Debug)]
pub struct BuiltIndex {
    snapshot: Store,
    index: Index,
}

impl MissingIndex {
    /// The most memory that it can take.
    pub fn max_weight(&self) -> usize {
        self.snapshot.len() * ENTRY_BYTES
    }

    pub fn build(self) -> BuiltIndex {
        let attribute = Arc::new(self.attribute);
        let mut index =
            Index { attribute, entries: OrdMap::new(), idle_sweeps: 0, built_for: self.client };
        for object in self.snapshot.iter() {
            index.replace(None, Some(object));
        }
        BuiltIndex { snapshot: self.snapshot, index }
    }
}

impl Store {
    /// Notes that `selector` uses its indexes, and returns one that it could use but we lack.
    pub(super) fn missing_index(
        &mut self,
        selector: &Selector,
        client: u64,
    ) -> Option<MissingIndex> {
        let one_namespace = selector.required(&Attribute::Namespace).is_some()
            || self.iter().next().is_some_and(|any| any.namespace().is_empty());
        let own = self.indexes.iter().filter(|index| index.built_for == client).count();
        let has_room_for_a_label = self.indexes.len() < MAX_INDEXES && own < MAX_FOR_ONE_CLIENT;
        let mut missing = None;
        for (attribute, _) in selector.equalities() {
            // The order of keys is the index for these.
            if *attribute == Attribute::Namespace
                || (*attribute == Attribute::Name && one_namespace)
            {
                continue;
            }
            let has_room = has_room_for_a_label || !matches!(attribute, Attribute::Label(_));
            match self.indexes.iter_mut().find(|index| *index.attribute == *attribute) {
                Some(index) => index.idle_sweeps = 0,
                None if has_room => missing = missing.or(Some(attribute)),
                None => {}
            }
        }
        missing.map(|attribute| MissingIndex {
            snapshot: self.clone(),
            attribute: attribute.clone(),
            client,
        })
    }

    /// Catches the index up with what has changed since its snapshot, and starts to maintain it.
    pub(super) fn add_index(&mut self, built: BuiltIndex) {
        let BuiltIndex { snapshot, mut index } = built;
        for difference in snapshot.objects.diff(&self.objects) {
            match difference {
                DiffItem::Add(_, new) => index.replace(None, Some(new)),
                DiffItem::Update { old: (_, old), new: (_, new) } => {
                    index.replace(Some(old), Some(new))
                }
                DiffItem::Remove(_, old) => index.replace(Some(old), None),
            }
        }
        self.indexes.retain(|other| other.attribute != index.attribute);
        self.indexes.push(index);
    }

    pub(super) fn sweep_indexes(&mut self) {
        self.indexes.retain_mut(|index| {
            index.idle_sweeps += 1;
            index.idle_sweeps <= IDLE_SWEEPS
        });
    }

    /// The objects from `from` on that may have `value`.
    pub(super) fn scan_index(
        &self,
        value: IndexedValue,
        from: Key,
    ) -> impl Iterator<Item = &Arc<Object>> {
        let entries = self.indexes[value.index].entries.range((value.hash, from)..);
        entries.take_while(move |((hash, _), _)| *hash == value.hash).map(|(_, object)| object)
    }

    /// The indexed value of `selector` that the fewest objects have. Advancing all their scans in step
    /// until one runs out costs no more than reading the best of them.
    pub(super) fn narrowest_index(&self, selector: &Selector, from: &Key) -> Option<IndexedValue> {
        let mut values = Vec::new();
        for (attribute, value) in selector.equalities() {
            let index = self.indexes.iter().position(|index| *index.attribute == *attribute);
            if let Some(index) = index {
                values.push(IndexedValue { index, hash: hash(value.as_bytes()) });
            }
        }
        if values.len() > 1 {
            let mut scans: Vec<_> =
                values.iter().map(|value| self.scan_index(*value, from.clone())).collect();
            for _ in 0..LONG_SCAN {
                for (value, scan) in values.iter().zip(&mut scans) {
                    if scan.next().is_none() {
                        return Some(*value);
                    }
                }
            }
        }
        values.first().copied()
    }
}
