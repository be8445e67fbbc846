//! What one replica, or all of them, have saved the apiservers since they started.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::prices;

/// How many accounts, and how many kinds of forwarded request, a summary names.
const MAX_ROWS: usize = 20;

/// Each pair of counts is what callers had from us, and what we had from the apiservers for that.
/// Work is in seconds of the apiserver's CPU.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Saving {
    pub watches_served: u64,
    pub watches_upstream: u64,
    pub events_sent: u64,
    pub events_received: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub absorbed_seconds: f64,
    pub forwarded_seconds: f64,
    /// Our own reviews, probes, lists and watches.
    pub added_seconds: f64,
    /// The writes that mirrors saw. No cache saves any of that work.
    pub writes_seconds: f64,
    /// The absorbed work less the added, as a share of what there would be without us.
    pub saved_percent: f64,
    /// In both lists, the most work comes first.
    pub accounts: Vec<AccountWork>,
    pub forwarded: Vec<ForwardedWork>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountWork {
    pub user: String,
    pub absorbed_seconds: f64,
    pub forwarded_seconds: f64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ForwardedWork {
    pub user: String,
    pub verb: String,
    pub resource: String,
    pub reason: String,
    pub explanation: String,
    /// What would have the cache answer these.
    pub remedy: Option<String>,
    pub work_seconds: f64,
}

impl Saving {
    pub fn sum(replicas: Vec<Self>) -> Self {
        let count = replicas.len() as f64;
        let mut sum = Self::default();
        let mut accounts = BTreeMap::<String, AccountWork>::new();
        let mut forwarded = BTreeMap::<_, ForwardedWork>::new();
        for replica in replicas {
            sum.watches_served += replica.watches_served;
            sum.watches_upstream += replica.watches_upstream;
            sum.events_sent += replica.events_sent;
            sum.events_received += replica.events_received;
            sum.bytes_sent += replica.bytes_sent;
            sum.bytes_received += replica.bytes_received;
            sum.absorbed_seconds += replica.absorbed_seconds;
            sum.forwarded_seconds += replica.forwarded_seconds;
            sum.added_seconds += replica.added_seconds;
            // Every replica sees the same writes.
            sum.writes_seconds += replica.writes_seconds / count;
            for row in replica.accounts {
                let add = |sum: &mut AccountWork| {
                    sum.absorbed_seconds += row.absorbed_seconds;
                    sum.forwarded_seconds += row.forwarded_seconds;
                };
                accounts.entry(row.user.clone()).and_modify(add).or_insert(row);
            }
            for row in replica.forwarded {
                let key = [&row.user, &row.verb, &row.resource, &row.reason].map(String::clone);
                let add = |sum: &mut ForwardedWork| sum.work_seconds += row.work_seconds;
                forwarded.entry(key).and_modify(add).or_insert(row);
            }
        }
        sum.accounts = accounts.into_values().collect();
        sum.forwarded = forwarded.into_values().collect();
        sum.summarised()
    }

    /// Works out the percentage, and keeps only the rows with the most work.
    pub fn summarised(mut self) -> Self {
        let without_us = self.absorbed_seconds + self.forwarded_seconds + self.writes_seconds;
        let saved = self.absorbed_seconds - self.added_seconds;
        self.saved_percent = 100.0 * saved / without_us.max(prices::GET);

        let work = |row: &AccountWork| row.absorbed_seconds + row.forwarded_seconds;
        self.accounts.sort_by(|a, b| work(b).total_cmp(&work(a)));
        self.accounts.truncate(MAX_ROWS);

        self.forwarded.sort_by(|a, b| b.work_seconds.total_cmp(&a.work_seconds));
        // Writes must not hide the biggest thing that a setting would absorb.
        let lesser = self.forwarded.split_off(MAX_ROWS.min(self.forwarded.len()));
        self.forwarded.extend(lesser.into_iter().find(|row| row.remedy.is_some()));
        self
    }
}
