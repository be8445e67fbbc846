//! The table of clients, and the limits that each is given.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc};

use arc_swap::ArcSwap;
use lru::LruCache;
use parking_lot::Mutex;

use super::{
    Client, ClientKey, Limits,
    client::{ClientReport, ClientScope},
};
use crate::rules::Glob;

/// Room for several agents on each of 50,000 nodes.
const MAX_CLIENTS: NonZeroUsize = NonZeroUsize::new(250_000).unwrap();
/// Anyone can make these, so they have a table of their own.
const MAX_UNPROVEN_CLIENTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// One user's exceptions to the default [`Limits`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    pub qps: Option<f64>,
    pub burst: Option<u32>,
    pub watches: Option<usize>,
    pub connections: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct ClientSettings {
    pub defaults: Limits,
    pub users: Vec<(Glob, Quota)>,
}

impl ClientSettings {
    fn limits(&self, user: &str) -> Limits {
        // A user's own name beats any pattern, and a longer pattern beats a shorter one.
        let matching = self.users.iter().filter(|(pattern, _)| pattern.matches(user));
        let best = matching.max_by_key(|(Glob(pattern), _)| (pattern == user, pattern.len()));
        let quota = best.map(|(_, quota)| *quota).unwrap_or_default();
        Limits {
            qps: quota.qps.unwrap_or(self.defaults.qps),
            burst: quota.burst.unwrap_or(self.defaults.burst),
            watches: quota.watches.unwrap_or(self.defaults.watches),
            connections: quota.connections.unwrap_or(self.defaults.connections),
        }
    }
}

pub struct Clients {
    settings: ArcSwap<ClientSettings>,
    proven: Mutex<LruCache<Arc<ClientKey>, Arc<Client>>>,
    unproven: Mutex<LruCache<Arc<ClientKey>, Arc<Client>>>,
}

impl Clients {
    pub fn new(settings: ClientSettings) -> Self {
        let table = |size| Mutex::new(LruCache::sparse(size));
        Self {
            settings: ArcSwap::from_pointee(settings),
            proven: table(MAX_CLIENTS),
            unproven: table(MAX_UNPROVEN_CLIENTS),
        }
    }

    pub fn get(&self, key: &Arc<ClientKey>) -> Arc<Client> {
        let table = if matches!(key.scope, ClientScope::Connection(_)) {
            &self.unproven
        } else {
            &self.proven
        };
        let new = || Arc::new(Client::new(key.clone(), self.settings.load().limits(&key.user)));
        table.lock().get_or_insert(key.clone(), new).clone()
    }

    pub fn reconfigure(&self, settings: ClientSettings) {
        self.settings.store(Arc::new(settings));
        for table in [&self.proven, &self.unproven] {
            let clients = Vec::from_iter(table.lock().iter().map(|(_, client)| client.clone()));
            for client in clients {
                client.set_limits(self.settings.load().limits(&client.key.user));
            }
        }
    }

    /// The clients that have cost the most lately.
    pub fn heaviest(&self, count: usize) -> Vec<ClientReport> {
        let mut clients = Vec::new();
        for table in [&self.proven, &self.unproven] {
            clients.extend(
                table.lock().iter().map(|(_, client)| (client.recent_cost(), client.clone())),
            );
        }
        clients.sort_unstable_by_key(|(cost, _)| std::cmp::Reverse(*cost));
        clients.iter().take(count).map(|(_, client)| client.report()).collect()
    }

    /// For each user, how many of its clients have a watch open.
    pub fn watching_by_user(&self) -> BTreeMap<String, usize> {
        let clients = Vec::from_iter(self.proven.lock().iter().map(|(_, client)| client.clone()));
        let mut counts = BTreeMap::<&str, usize>::new();
        for client in clients.iter().filter(|client| client.is_watching()) {
            *counts.entry(&client.key.user).or_default() += 1;
        }
        counts.into_iter().map(|(user, count)| (user.into(), count)).collect()
    }

    /// Halves each client's recent cost, and forgets those with none left and nothing open.
    pub fn sweep(&self) {
        for table in [&self.proven, &self.unproven] {
            table.lock().retain(|_, client| client.age());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_entry_of_user_limits_applies() {
        let users = [("a:*", 1), ("a:b*", 2), ("a:b", 3)].map(|(user, burst)| {
            (Glob(user.into()), Quota { burst: Some(burst), ..Quota::default() })
        });
        let settings = ClientSettings { defaults: Limits::default(), users: users.into() };
        assert_eq!(
            ["x", "a:x", "a:bc", "a:b"].map(|user| settings.limits(user).burst),
            [0, 1, 2, 3]
        );
    }
}
