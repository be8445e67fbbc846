//! The objects of a resource at one revision.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use imbl::{OrdMap, ordmap::DiffItem};

use super::{index::Index, outline::LastOutline};
use crate::api::{
    Revision,
    object::{Key, Object},
};

/// A persistent map: a clone is a snapshot, and shares all that neither side changes.
#[derive(Clone, Debug, Default)]
pub struct Store {
    pub revision: Revision,
    pub(super) objects: OrdMap<Key, Arc<Object>>,
    pub(super) indexes: Vec<Index>,
    objects_weight: usize,
    version: u64,
    /// A store and all its snapshots share it.
    pub(super) last_outline: Arc<LastOutline>,
    /// It is the last field, so that it is dropped after the maps.
    guard: Option<Arc<dyn Any + Send + Sync>>,
}

impl Store {
    /// Drops `guard` after this store and all its clones.
    pub fn holding(mut self, guard: impl Any + Send + Sync) -> Self {
        self.guard = Some(Arc::new(guard));
        self
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    /// Stores of one version hold the very same objects. Stores of one revision may not, since a
    /// CRD's new default changes objects and leaves their revisions alone.
    pub(super) fn version(&self) -> u64 {
        self.version
    }

    /// The memory that the objects and their indexes take.
    pub fn weight(&self) -> usize {
        self.objects_weight + self.indexes.iter().map(Index::weight).sum::<usize>()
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
        static VERSIONS: AtomicU64 = AtomicU64::new(1);

        self.version = VERSIONS.fetch_add(1, Relaxed);
        let removed = match (old, new) {
            (_, Some(new)) => self.objects.insert(new.key.clone(), new.clone()),
            (Some(old), None) => self.objects.remove(&old.key),
            (None, None) => None,
        };
        self.objects_weight += new.map_or(0, |new| new.weight());
        self.objects_weight -= removed.as_ref().map_or(0, |old| old.weight());
        for index in &mut self.indexes {
            index.replace(removed.as_ref(), new);
        }
    }

    /// The weight of the objects that this store holds and `other` does not share.
    pub(super) fn weight_beyond(&self, other: &Self) -> usize {
        let mut weight = 0;
        for difference in other.objects.diff(&self.objects) {
            if let DiffItem::Add(_, own) | DiffItem::Update { new: (_, own), .. } = difference {
                weight += own.weight();
            }
        }
        weight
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
        for gone in self.unseen.values() {
            self.store.replace(Some(gone), None);
        }
        self.store.revision = revision;
        self.store
    }
}
