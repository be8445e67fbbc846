//! Kubernetes on the wire. Nothing here does I/O.
//!
//! The parsers accept only what every supported apiserver reads the same way. They need not word a
//! refusal: a request that they do not understand is forwarded, and the apiserver words it.

pub mod accept;
pub mod builtin;
#[cfg(any(test, fuzzing))]
pub mod checks;
pub mod event;
pub mod fields;
pub mod get;
pub mod identity;
pub mod json;
pub mod labels;
pub mod list;
pub mod noise;
pub mod object;
pub mod options;
pub mod protobuf;
pub mod render;
pub mod request;
pub mod resource;
pub mod schema;
pub mod selector;
pub mod status;
#[cfg(test)]
pub mod tests;
pub mod token;
pub mod units;

/// A `resourceVersion`: etcd's revision, shared by all resources and all apiservers of a cluster.
pub type Revision = u64;

/// Bytes from upstream that are not what an apiserver writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed {0}")]
pub struct Malformed(pub &'static str);

/// Reads a `resourceVersion` in its one canonical spelling: to the apiserver, `00` is not `0`.
pub fn parse_revision(text: &[u8]) -> Option<Revision> {
    if !matches!(text, [b'0'] | [b'1'..=b'9', ..]) {
        return None;
    }
    // etcd's revisions are signed.
    let revision: i64 = str::from_utf8(text).ok()?.parse().ok()?;
    revision.try_into().ok()
}
