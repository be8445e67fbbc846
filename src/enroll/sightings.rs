//! Which apiservers to publish: those behind the `kubernetes` Service, and those that have lately left it.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use tokio::time::Instant;

use crate::upstream::directory::PublishedApiserver;

/// An apiserver leaves its Service while it restarts, and kubelets take a minute or more to deliver a
/// change. Were its address dropped at once, a rolling restart could leave readers with only a dead one.
pub const KEEP_DEPARTED: Duration = Duration::from_secs(900);

/// When each apiserver was last seen.
#[derive(Default)]
pub struct Sightings(BTreeMap<PublishedApiserver, Instant>);

impl Sightings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An empty Service changes nothing, however long it stays so.
    pub fn note(&mut self, present: impl IntoIterator<Item = PublishedApiserver>, now: Instant) {
        self.0.extend(present.into_iter().map(|apiserver| (apiserver, now)));
        if let Some(newest) = self.newest() {
            self.0.retain(|_, seen| newest - *seen < KEEP_DEPARTED);
        }
    }

    pub fn all(&self) -> Vec<PublishedApiserver> {
        self.0.keys().cloned().collect()
    }

    pub fn departed(&self) -> Vec<SocketAddr> {
        let newest = self.newest();
        let departed = self.0.iter().filter(|(_, seen)| Some(**seen) != newest);
        departed.filter_map(|(apiserver, _)| apiserver.address).collect()
    }

    fn newest(&self) -> Option<Instant> {
        self.0.values().max().copied()
    }
}
