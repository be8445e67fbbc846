//! What an apiserver's `/readyz` says about it.

use super::{Answer, SendError, endpoint::Checkup};

/// These checks, and those of the post-start hooks, fail only while an apiserver is starting.
const START_UP_CHECKS: [&str; 3] = ["poststarthook/", "informer-sync", "autoregister-completion"];

/// Gives an error unless the answer shows that the apiserver has finished starting.
pub(super) fn read_readyz(answer: &Answer) -> Result<Checkup, SendError> {
    if answer.status.is_success() {
        return Ok(Checkup::UP);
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
    Ok(Checkup::unready(problem))
}
