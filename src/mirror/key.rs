//! What tells one mirror from another.

use std::fmt;

use crate::api::{accept::Encoding, resource::Resource};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MirrorKey {
    pub resource: Resource,
    pub encoding: Encoding,
}

impl fmt::Display for MirrorKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}:{}", self.resource, self.resource.version, self.encoding.name())
    }
}
