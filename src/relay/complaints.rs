//! Keeping a fault that lasts from flooding the log.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

const REPEAT_INTERVAL: Duration = Duration::from_secs(60);

/// When each subject was last complained of.
#[derive(Default)]
pub struct Complaints(Mutex<HashMap<String, Instant>>);

impl Complaints {
    /// True at most once a minute for each subject. Peers must not be able to choose the subject.
    pub fn is_due(&self, subject: impl ToString) -> bool {
        let subject = subject.to_string();
        let mut made = self.0.lock();
        made.retain(|_, at| at.elapsed() < REPEAT_INTERVAL);
        if made.contains_key(&subject) {
            return false;
        }
        made.insert(subject, Instant::now());
        true
    }
}
