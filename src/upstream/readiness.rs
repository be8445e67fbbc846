//! What an apiserver's `/readyz` says about it.

use super::{Answer, Health, SendError};

/// These checks, and those of the post-start hooks, fail only while an apiserver is starting.
const START_UP_CHECKS: [&str; 3] = ["poststarthook/", "informer-sync", "autoregister-completion"];

/// The state of an apiserver that has finished starting.
#[derive(Debug, PartialEq, Eq)]
pub struct Readiness {
    /// `Up` or `Unready`.
    pub health: Health,
    pub problem: Option<String>,
}

impl Readiness {
    /// An error unless the answer shows that it has finished starting.
    pub fn of(answer: &Answer) -> Result<Self, SendError> {
        if answer.status.is_success() {
            return Ok(Self { health: Health::Up, problem: None });
        }
        // A failing `/readyz` lists its checks, as in `[-]etcd failed: reason withheld`.
        let body = String::from_utf8_lossy(&answer.body);
        let failing = body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
        let failing = Vec::from_iter(failing);
        if failing.is_empty() {
            return Err(SendError::NotSent(format!("/readyz answered {}", answer.describe())));
        }
        if failing.iter().any(|check| START_UP_CHECKS.iter().any(|name| check.starts_with(name))) {
            return Err(SendError::NotSent("it is still starting".into()));
        }
        let problem = format!("/readyz fails: {}", failing.join(", "));
        Ok(Self { health: Health::Unready, problem: Some(problem) })
    }
}
