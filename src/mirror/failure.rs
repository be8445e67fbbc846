//! The ways in which keeping a mirror can fail.

use super::budget::OverBudget;
use crate::{
    api::{Malformed, object::Key, protobuf},
    cache::Inconsistent,
    upstream::{Answer, SendError},
};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The link failed. What we hold is still good.
    #[error("{0}")]
    Transient(String),
    /// The apiserver is there, but overloaded or failing.
    #[error("{0}")]
    Busy(String),
    /// Upstream cannot give us the changes since our revision.
    #[error("{0}")]
    Gap(&'static str),
    /// What we hold cannot be continued.
    #[error(transparent)]
    Inconsistent(#[from] Inconsistent),
    /// What we hold, or have just read, is not what etcd holds.
    #[error("etcd disagrees about {0:?}")]
    Wrong(Key),
    /// The resource cannot be mirrored.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    OverBudget(#[from] OverBudget),
    #[error(
        "it does not fit in the memory budget: its {objects} objects need about {objects_mib} MiB. Set \
         --max-cache-bytes to {budget_mib}Mi or more (or the memory limit to twice that), or leave it out \
         with --no-cache"
    )]
    TooLarge { objects: usize, objects_mib: usize, budget_mib: usize },
    /// Upstream does not accept some parameter.
    #[error("{0}")]
    Invalid(String),
}

impl From<SendError> for Failure {
    fn from(error: SendError) -> Self {
        Self::Transient(error.to_string())
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Self::Refused(format!("upstream sent {error}"))
    }
}

impl Failure {
    pub fn timed_out<E>(_: E) -> Self {
        Self::Transient("upstream did not answer in time".into())
    }

    pub fn from_code(code: u64, message: &str) -> Self {
        match code {
            400 | 422 => Self::Invalid(format!("upstream answered {code}: {message}")),
            403 => Self::Refused(format!("our account may not list and watch it: {message}")),
            404 => Self::Refused("upstream does not serve it".into()),
            405 | 406 => Self::Refused(format!("upstream answered {code}: {message}")),
            410 => Self::Gap("upstream no longer has our revision"),
            429 | 500.. => Self::Busy(format!("upstream answered {code}: {message}")),
            _ => Self::Transient(format!("upstream answered {code}: {message}")),
        }
    }

    pub fn from_answer(answer: &Answer) -> Self {
        let json = answer.json();
        let message = json["message"].as_str().or_else(|| protobuf_message(&answer.body));
        Self::from_code(answer.status.as_u16().into(), message.unwrap_or_default())
    }
}

/// The `message` of a `Status` in protobuf.
fn protobuf_message(body: &[u8]) -> Option<&str> {
    let envelope = protobuf::envelope(body).ok()?;
    let message = protobuf::bytes(envelope, &[2, 3]).ok()?;
    str::from_utf8(message).ok()
}
