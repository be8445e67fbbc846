//! The objects of a resource at one revision.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Bound,
    sync::Arc,
};

use imbl::{OrdMap, ordmap::DiffItem};

use crate::api::{
    Revision,
    object::{Key, Object},
    selector::{Attribute, Selector},
};

/// Callers choose which labels are indexed, so there is a limit. Beyond it, lists scan.
const MAX_INDEXES: usize = 16;
const INDEX_IDLE_SWEEPS: u32 = 20;
const INDEX_ENTRY_BYTES: usize = 64;

/// A persistent map: a clone is a snapshot, and shares all that neither side changes.
#[derive(Clone, Debug, Default)]
pub struct Store {
    pub revision: Revision,
    objects: OrdMap<Key, Arc<Object>>,
    indexes: Vec<Index>,
    objects_weight: usize,
}

/// The objects that have an attribute, by the hash of its value and then by key.
/// Whatever an index yields is still checked against the selector, so collisions are harmless.
#[derive(Clone, Debug)]
struct Index {
    attribute: Arc<Attribute>,
    entries: OrdMap<(u64, Key), Arc<Object>>,
    idle_sweeps: u32,
}

impl Index {
    fn entry_key(&self, object: &Object) -> Option<(u64, Key)> {
        Some((hash(object.value(&self.attribute)?), object.key.clone()))
    }

    fn insert(&mut self, object: &Arc<Object>) {
        if let Some(key) = self.entry_key(object) {
            self.entries.insert(key, object.clone());
        }
    }

    fn scan(&self, value: u64, from: Key) -> impl Iterator<Item = &Arc<Object>> {
        let entries = self.entries.range((value, from)..);
        entries.take_while(move |((hash, _), _)| *hash == value).map(|(_, object)| object)
    }
}

fn hash(value: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Store {
    pub fn len(&self) -> usize {
        self.objects.len()
    }

    /// The memory that the objects and their indexes take.
    pub fn weight(&self) -> usize {
        let entries: usize = self.indexes.iter().map(|index| index.entries.len()).sum();
        self.objects_weight + entries * INDEX_ENTRY_BYTES
    }

    pub fn objects_weight(&self) -> usize {
        self.objects_weight
    }

    pub fn get(&self, key: &str) -> Option<&Arc<Object>> {
        self.objects.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.objects.values()
    }

    /// Puts `new` where `old` was. Either may be absent; if both are present, their keys are equal.
    pub(super) fn replace(&mut self, old: Option<&Arc<Object>>, new: Option<&Arc<Object>>) {
        let removed = match (old, new) {
            (_, Some(new)) => self.objects.insert(new.key.clone(), new.clone()),
            (Some(old), None) => self.objects.remove(&old.key),
            (None, None) => None,
        };
        self.objects_weight += new.map_or(0, |new| new.weight());
        self.objects_weight -= removed.as_ref().map_or(0, |old| old.weight());
        for index in &mut self.indexes {
            if let Some(key) = removed.as_ref().and_then(|old| index.entry_key(old)) {
                index.entries.remove(&key);
            }
            new.inspect(|new| index.insert(new));
        }
    }

    /// The weight of the objects that this store holds and `other` does not share.
    pub(super) fn weight_beyond(&self, other: &Self) -> usize {
        let own = other.objects.diff(&self.objects).filter_map(|difference| match difference {
            DiffItem::Add(_, object) | DiffItem::Update { new: (_, object), .. } => Some(object),
            DiffItem::Remove(..) => None,
        });
        own.map(|object| object.weight()).sum()
    }

    /// Builds the indexes that `selector` can use, the first time that one is asked for.
    pub(super) fn index_for(&mut self, selector: &Selector) {
        let namespace = selector.required(&Attribute::Namespace);
        // Building one holds up the writer, so each request pays for at most one.
        let mut may_build = true;
        for (attribute, _) in selector.equalities() {
            let cluster_scoped =
                || self.iter().next().is_some_and(|any| any.namespace().is_empty());
            // The order of keys is the index for these.
            if *attribute == Attribute::Namespace
                || (*attribute == Attribute::Name && (namespace.is_some() || cluster_scoped()))
            {
                continue;
            }
            if let Some(index) =
                self.indexes.iter_mut().find(|index| *index.attribute == *attribute)
            {
                index.idle_sweeps = 0;
            } else if (self.indexes.len() < MAX_INDEXES
                || !matches!(attribute, Attribute::Label(_)))
                && std::mem::take(&mut may_build)
            {
                let attribute = Arc::new(attribute.clone());
                let mut index = Index { attribute, entries: OrdMap::new(), idle_sweeps: 0 };
                self.iter().for_each(|object| index.insert(object));
                self.indexes.push(index);
            }
        }
    }

    pub(super) fn sweep_indexes(&mut self) {
        self.indexes.retain_mut(|index| {
            index.idle_sweeps += 1;
            index.idle_sweeps <= INDEX_IDLE_SWEEPS
        });
    }

    /// The index and value that yield the fewest objects. Advancing all candidates in step until
    /// one runs out costs no more than reading the best of them.
    fn narrowest_index(&self, selector: &Selector, from: &Key) -> Option<(usize, u64)> {
        let mut candidates = Vec::new();
        for (attribute, value) in selector.equalities() {
            if let Some(at) = self.indexes.iter().position(|index| *index.attribute == *attribute) {
                let value = hash(value.as_bytes());
                candidates.push(((at, value), self.indexes[at].scan(value, from.clone())));
            }
        }
        while candidates.len() > 1 {
            if let Some(at) =
                candidates.iter_mut().position(|(_, objects)| objects.next().is_none())
            {
                return Some(candidates[at].0);
            }
        }
        candidates.first().map(|(choice, _)| *choice)
    }
}

/// The part of a snapshot that a selector matches.
#[derive(Debug)]
pub(super) struct View {
    store: Store,
    selector: Selector,
    /// No match is outside these keys.
    first: Key,
    end: Option<Key>,
    index: Option<(usize, u64)>,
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
        Self { store, selector, first, end, index }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The matches whose keys are not below `from`, in key order.
    pub fn scan(&self, from: &Key) -> Box<dyn Iterator<Item = &Arc<Object>> + '_> {
        let from = from.max(&self.first).clone();
        let matches = |object: &&Arc<Object>| self.selector.matches(object);
        match self.index {
            Some((at, value)) => {
                let candidates = self.store.indexes[at].scan(value, from);
                Box::new(candidates.take_while(|object| self.covers(&object.key)).filter(matches))
            }
            None => Box::new(self.range(Bound::Included(from)).filter(matches)),
        }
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

/// Turns a fresh listing into a store that shares every unchanged object with an earlier one.
/// That keeps a relist from doubling memory, and list segments valid across it.
#[derive(Debug)]
pub struct Rebuild {
    store: Store,
    /// The objects of the earlier store that have not been listed yet.
    unseen: OrdMap<Key, Arc<Object>>,
    new_weight: usize,
}

impl Rebuild {
    pub fn new(earlier: Store) -> Self {
        Self { unseen: earlier.objects.clone(), store: earlier, new_weight: 0 }
    }

    pub fn push(&mut self, object: Object) {
        let earlier = self.unseen.remove(&object.key);
        if earlier.is_none_or(|earlier| earlier.item() != object.item()) {
            self.new_weight += object.weight();
            self.store.replace(None, Some(&Arc::new(object)));
        }
    }

    /// The memory taken so far beyond that of the earlier store.
    pub fn new_weight(&self) -> usize {
        self.new_weight
    }

    pub fn finish(mut self, revision: Revision) -> Store {
        self.unseen.values().for_each(|gone| self.store.replace(Some(gone), None));
        Store { revision, ..self.store }
    }
}
