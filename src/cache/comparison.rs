//! Comparing a store with a list from upstream, by name, uid and revision.

use imbl::OrdMap;
use std::sync::Arc;

use super::Store;
use crate::api::{
    Revision,
    object::{Key, Object},
};

/// Each costs a request to settle, and one is enough to show that a mirror is wrong.
const MAX_DIFFERENCES: usize = 256;

/// One state of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub uid: Box<[u8]>,
    pub revision: Revision,
}

impl Version {
    pub fn of(object: &Object) -> Self {
        Self { uid: object.uid().into(), revision: object.revision }
    }
}

/// An object on which a store and a list disagree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub key: Key,
    /// What the store holds.
    pub ours: Option<Version>,
    /// The revision of the object in the list.
    pub listed: Option<Revision>,
}

/// What etcd's present version of an object says about a [`Difference`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Store,
    List,
    /// It has been written since.
    Neither,
    /// It is gone, and nothing says since when.
    StoreUnlessJustDeleted,
}

impl Difference {
    /// Whether `store` holds just what the compared store did.
    pub fn stands_in(&self, store: &Store) -> bool {
        store.get(&self.key).map(|object| Version::of(object)) == self.ours
    }

    /// What the two say by themselves. If both have the object, the earlier one has missed a write.
    pub fn blame_without_etcd(&self) -> Option<Blame> {
        let ours = self.ours.as_ref()?.revision;
        Some(if ours < self.listed? { Blame::Store } else { Blame::List })
    }

    /// `complete_to` is the store's revision.
    pub fn blame(&self, in_etcd: Option<Version>, complete_to: Revision) -> Blame {
        match in_etcd {
            _ if in_etcd == self.ours => Blame::List,
            Some(version) if version.revision > complete_to => Blame::Neither,
            Some(_) => Blame::Store,
            None => Blame::StoreUnlessJustDeleted,
        }
    }
}

/// Takes a list one object at a time. The list may be newer than the store, but not older.
#[derive(Debug)]
pub struct Comparison {
    complete_to: Revision,
    unseen: OrdMap<Key, Arc<Object>>,
    differences: Vec<Difference>,
}

impl Comparison {
    pub fn with(store: &Store) -> Self {
        Self { complete_to: store.revision, unseen: store.objects.clone(), differences: Vec::new() }
    }

    pub fn push(&mut self, listed: &Object) {
        let ours = self.unseen.remove(&listed.key);
        let is_same = ours
            .as_ref()
            .is_some_and(|ours| (ours.uid(), ours.revision) == (listed.uid(), listed.revision));
        if !is_same
            && listed.revision <= self.complete_to
            && self.differences.len() < MAX_DIFFERENCES
        {
            let ours = ours.map(|ours| Version::of(&ours));
            self.differences.push(Difference {
                key: listed.key.clone(),
                ours,
                listed: Some(listed.revision),
            });
        }
    }

    pub fn finish(mut self) -> Vec<Difference> {
        for unlisted in self.unseen.values().take(MAX_DIFFERENCES) {
            let ours = Some(Version::of(unlisted));
            self.differences.push(Difference { key: unlisted.key.clone(), ours, listed: None });
        }
        self.differences
    }
}
