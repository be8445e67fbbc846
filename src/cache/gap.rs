//! The difference between two states, as changes that a watcher can follow.
//!
//! Deletions come first, stamped with the old revision, so that a watcher cut off among them
//! resumes ahead of them all. Then come new and changed objects in the order of their revisions.

use std::sync::Arc;

use bytes::Bytes;

use super::{Inconsistent, Store, batch::CHUNK_BYTES, log::Change};
use crate::api::{Revision, object::Object, render::Renderer, selector::Selector};

/// Whether an object can have other bytes than before under the same revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoder {
    /// If it does, it has changed without an event, and watchers must list again.
    Same,
    /// Another version of the apiserver wrote them.
    Other,
}

/// What lies between a mirror's store and a relisted one. It is measured without holding the cache.
#[derive(Debug)]
pub struct Gap {
    pub(super) changes: Vec<Change>,
    /// The old objects that have other bytes now, under the same revision.
    pub(super) reencoded: Vec<Arc<Object>>,
    pub(super) store: Store,
}

impl Gap {
    pub fn between(old: &Store, relisted: Store, encoder: Encoder) -> Result<Self, Inconsistent> {
        let changes = changes(old, &relisted, encoder)?;
        let is_reencoded = |old: &&Arc<Object>| {
            same_object(&relisted, old)
                .is_some_and(|new| new.revision == old.revision && new.serial != old.serial)
        };
        let reencoded = old.iter().filter(is_reencoded).cloned().collect();
        Ok(Self { changes, reencoded, store: relisted })
    }
}

/// The difference between an earlier state and one of ours, for watchers who resume from there.
#[derive(Debug)]
pub struct NetChanges {
    changes: Vec<Change>,
    pub end: Revision,
}

impl NetChanges {
    pub fn between(old: &Store, new: &Store) -> Result<Self, Inconsistent> {
        Ok(Self { changes: changes(old, new, Encoder::Other)?, end: new.revision })
    }

    /// The next events for one watcher, who has passed `passed` changes so far. No frame is kept: each
    /// watcher needs its own copy anyway, and the budget has room only for the objects.
    pub fn next_chunk(
        &self,
        passed: &mut usize,
        selector: &Selector,
        renderer: Renderer<'_>,
    ) -> Option<Bytes> {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(change) = self.changes.get(*passed)
        {
            *passed += 1;
            if let Some(event_type) = change.event_for(selector) {
                change.write_event(&mut chunk, renderer, event_type);
            }
        }
        (!chunk.is_empty()).then(|| chunk.into())
    }

    pub fn len(&self) -> usize {
        self.changes.len()
    }
}

fn changes(old: &Store, new: &Store, encoder: Encoder) -> Result<Vec<Change>, Inconsistent> {
    if new.revision < old.revision {
        return Err(Inconsistent("the revision went back"));
    }
    let mut removals = Vec::new();
    for before in old.iter() {
        let after = same_object(new, before);
        if after.is_none_or(|after| !selected_alike(before, after)) {
            removals.push(Change::gap_removal(old.revision, before.clone(), after.cloned()));
        }
    }
    let mut updates = Vec::new();
    for after in new.iter() {
        let before = same_object(old, after);
        let is_reencoded = |before: &Object| {
            encoder == Encoder::Other
                && before.revision == after.revision
                && selected_alike(before, after)
        };
        if before.is_some_and(|before| before.item() == after.item() || is_reencoded(before)) {
            continue;
        }
        // A CRD's new default does this, and so does a restore of etcd.
        if after.revision <= old.revision || after.revision > new.revision {
            return Err(Inconsistent("an object changed without a revision in the gap"));
        }
        updates.push(Change::gap_update(before.cloned(), after.clone()));
    }
    if new.revision == old.revision && !removals.is_empty() {
        return Err(Inconsistent("an object vanished without a new revision"));
    }
    updates.sort_by_key(|change| change.revision);
    if !updates.is_sorted_by(|a, b| a.revision < b.revision) {
        return Err(Inconsistent("two changes share a revision"));
    }
    removals.append(&mut updates);
    Ok(removals)
}

/// Another version of `object`, as opposed to a successor that took its name.
fn same_object<'a>(store: &'a Store, object: &Object) -> Option<&'a Arc<Object>> {
    store.get(&object.key).filter(|other| other.uid() == object.uid())
}

fn selected_alike(a: &Object, b: &Object) -> bool {
    a.serial == b.serial || (a.labels().eq(b.labels()) && a.fields().eq(b.fields()))
}
