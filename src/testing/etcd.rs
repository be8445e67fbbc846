//! The store behind the scripted apiservers: a list of writes.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::watch;

use crate::api::{Revision, event::EventType};

/// A new etcd is at this revision.
const FIRST: Revision = 100;

#[derive(Clone, Debug)]
pub struct Write {
    pub revision: Revision,
    pub plural: String,
    pub name: String,
    pub event_type: EventType,
    /// The revision that created the object.
    pub uid: Revision,
}

#[derive(Default)]
pub struct Etcd {
    writes: watch::Sender<Vec<Write>>,
    compacted: AtomicU64,
}

impl Etcd {
    pub fn revision(&self) -> Revision {
        FIRST + self.writes.borrow().len() as Revision
    }

    /// Creates or updates an object.
    pub fn put(&self, plural: &str, name: &str) -> Revision {
        match self.uid_of(plural, name) {
            Some(uid) => self.append(plural, name, EventType::Modified, uid),
            None => self.append(plural, name, EventType::Added, self.revision() + 1),
        }
    }

    /// `w0`, `w1` and so on.
    pub fn create_many(&self, plural: &str, count: usize) {
        for number in 0..count {
            self.append(plural, &format!("w{number}"), EventType::Added, self.revision() + 1);
        }
    }

    pub fn delete(&self, plural: &str, name: &str) -> Revision {
        self.append(plural, name, EventType::Deleted, self.uid_of(plural, name).unwrap())
    }

    /// Moves the revision past that of every mirror.
    pub fn unrelated_write(&self) -> Revision {
        self.put("leases", "other")
    }

    /// Goes back to a backup.
    pub fn restore(&self, revision: Revision) {
        self.writes.send_modify(|writes| writes.truncate((revision - FIRST) as usize));
    }

    /// It forgets every state but the present one.
    pub fn compact(&self) {
        self.compacted.store(self.revision(), Relaxed);
    }

    pub fn has_state_at(&self, revision: Revision) -> bool {
        revision >= self.compacted.load(Relaxed)
    }

    /// The last write of each object that exists, by name.
    pub fn objects(&self, plural: &str) -> Vec<Write> {
        self.objects_by(plural, |_| true)
    }

    /// The same, if there had been only the writes that `counts` accepts.
    pub fn objects_by(&self, plural: &str, counts: impl Fn(&Write) -> bool) -> Vec<Write> {
        let writes = self.writes_after(plural, 0).into_iter().filter(counts);
        let last = BTreeMap::from_iter(writes.map(|write| (write.name.clone(), write)));
        last.into_values().filter(|write| write.event_type != EventType::Deleted).collect()
    }

    pub fn writes_after(&self, plural: &str, revision: Revision) -> Vec<Write> {
        let writes = self.writes.borrow();
        let later = writes.iter().skip(revision.saturating_sub(FIRST) as usize);
        later.filter(|write| write.plural == plural).cloned().collect()
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<Write>> {
        self.writes.subscribe()
    }

    fn uid_of(&self, plural: &str, name: &str) -> Option<Revision> {
        let writes = self.writes.borrow();
        let last = writes.iter().rfind(|write| write.name == name && write.plural == plural)?;
        (last.event_type != EventType::Deleted).then_some(last.uid)
    }

    fn append(&self, plural: &str, name: &str, event_type: EventType, uid: Revision) -> Revision {
        let revision = self.revision() + 1;
        let write = Write { revision, plural: plural.into(), name: name.into(), event_type, uid };
        self.writes.send_modify(|writes| writes.push(write));
        revision
    }
}
