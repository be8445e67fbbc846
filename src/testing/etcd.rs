//! The store behind the scripted apiservers: a list of writes.

use std::collections::BTreeMap;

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
pub struct Etcd(watch::Sender<Vec<Write>>);

impl Etcd {
    pub fn revision(&self) -> Revision {
        FIRST + self.0.borrow().len() as Revision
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
        self.0.send_modify(|writes| writes.truncate((revision - FIRST) as usize));
    }

    /// The last write of each object that exists, by name.
    pub fn objects(&self, plural: &str) -> Vec<Write> {
        let writes = self.writes_after(plural, 0).into_iter();
        let last = BTreeMap::from_iter(writes.map(|write| (write.name.clone(), write)));
        last.into_values().filter(|write| write.event_type != EventType::Deleted).collect()
    }

    pub fn writes_after(&self, plural: &str, revision: Revision) -> Vec<Write> {
        let writes = self.0.borrow();
        let later = writes.iter().skip(revision.saturating_sub(FIRST) as usize);
        later.filter(|write| write.plural == plural).cloned().collect()
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<Write>> {
        self.0.subscribe()
    }

    fn uid_of(&self, plural: &str, name: &str) -> Option<Revision> {
        let writes = self.0.borrow();
        let last = writes.iter().rfind(|write| write.name == name && write.plural == plural)?;
        (last.event_type != EventType::Deleted).then_some(last.uid)
    }

    fn append(&self, plural: &str, name: &str, event_type: EventType, uid: Revision) -> Revision {
        let revision = self.revision() + 1;
        let write = Write { revision, plural: plural.into(), name: name.into(), event_type, uid };
        self.0.send_modify(|writes| writes.push(write));
        revision
    }
}
