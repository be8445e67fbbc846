//! The table of clients, and the limits that each is given.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    Client, ClientKey, Limits,
    client::{Report, Scope},
};

/// Room for several agents on each of 50,000 nodes.
const MAX_CLIENTS: NonZeroUsize = NonZeroUsize::new(250_000).unwrap();
/// Anyone can make these, so they have a table of their own.
const MAX_UNPROVEN_CLIENTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// One user's exceptions to the default [`Limits`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    pub qps: Option<f64>,
    pub burst: Option<u32>,
    pub watches: Option<usize>,
    pub connections: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub defaults: Limits,
    pub users: HashMap<String, Quota>,
}

impl Settings {
    fn limits(&self, user: &str) -> Limits {
        let quota = self.users.get(user).copied().unwrap_or_default();
        Limits {
            qps: quota.qps.unwrap_or(self.defaults.qps),
            burst: quota.burst.unwrap_or(self.defaults.burst),
            watches: quota.watches.unwrap_or(self.defaults.watches),
            connections: quota.connections.unwrap_or(self.defaults.connections),
        }
    }
}

pub struct Clients {
    settings: Settings,
    proven: Mutex<LruCache<Arc<ClientKey>, Arc<Client>>>,
    unproven: Mutex<LruCache<Arc<ClientKey>, Arc<Client>>>,
}

impl Clients {
    pub fn new(settings: Settings) -> Self {
        let table = |size| Mutex::new(LruCache::sparse(size));
        Self { settings, proven: table(MAX_CLIENTS), unproven: table(MAX_UNPROVEN_CLIENTS) }
    }

    pub fn get(&self, key: &Arc<ClientKey>) -> Arc<Client> {
        let table =
            if matches!(key.scope, Scope::Connection(_)) { &self.unproven } else { &self.proven };
        let new = || Arc::new(Client::new(key.clone(), self.settings.limits(&key.user)));
        table.lock().get_or_insert(key.clone(), new).clone()
    }

    /// The clients that have cost the most lately.
    pub fn heaviest(&self, count: usize) -> Vec<Report> {
        let mut clients = Vec::new();
        for table in [&self.proven, &self.unproven] {
            clients.extend(
                table.lock().iter().map(|(_, client)| (client.recent_cost(), client.clone())),
            );
        }
        clients.sort_unstable_by_key(|(cost, _)| std::cmp::Reverse(*cost));
        clients.iter().take(count).map(|(_, client)| client.report()).collect()
    }

    /// Halves each client's recent cost, and forgets those with none left and nothing open.
    pub fn sweep(&self) {
        for table in [&self.proven, &self.unproven] {
            table.lock().retain(|_, client| client.age());
        }
    }
}
