//! The names of resources, and patterns over them.

use std::{fmt, str::FromStr};

use super::builtin;

/// A group, version and resource, as a request path names them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Resource {
    /// Empty for the core group.
    pub group: String,
    pub version: String,
    pub plural: String,
}

impl Resource {
    pub fn new(group: &str, version: &str, plural: &str) -> Self {
        Self { group: group.into(), version: version.into(), plural: plural.into() }
    }

    /// Whether kube-apiserver itself defines the group. Other groups are custom or aggregated.
    pub fn is_builtin(&self) -> bool {
        builtin::is_group(&self.group)
    }

    pub fn api_version(&self) -> String {
        match self.group.as_str() {
            "" => self.version.clone(),
            group => format!("{group}/{}", self.version),
        }
    }

    /// The path of the discovery document that describes this resource.
    pub fn discovery_path(&self) -> String {
        match self.group.as_str() {
            "" => ["/api/", &self.version].concat(),
            group => ["/apis/", group, "/", &self.version].concat(),
        }
    }

    /// The path of the collection, in one namespace or in all.
    pub fn path(&self, namespace: Option<&str>) -> String {
        let root = self.discovery_path();
        match namespace {
            Some(namespace) => [&root, "/namespaces/", namespace, "/", &self.plural].concat(),
            None => [&root, "/", &self.plural].concat(),
        }
    }
}

/// `plural.group`, as kubectl and the name of a CRD spell it.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(f, &self.plural, &self.group)
    }
}

/// `resource.group`, `resource` for the core group, or `*.group`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub group: String,
    /// `None` stands for every resource of the group.
    pub plural: Option<String>,
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (plural, group) = text.split_once('.').unwrap_or((text, ""));
        let named = plural != "*";
        if (named && !is_dns_label(plural)) || !(group.is_empty() || is_dns_subdomain(group)) {
            return Err("write a lower-case plural and its group, such as `pods`, \
                        `ippools.crd.projectcalico.org` or `*.cilium.io`");
        }
        Ok(Self { group: group.into(), plural: named.then(|| plural.into()) })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(f, self.plural.as_deref().unwrap_or("*"), &self.group)
    }
}

fn write_name(f: &mut fmt::Formatter<'_>, plural: &str, group: &str) -> fmt::Result {
    if group.is_empty() { f.write_str(plural) } else { write!(f, "{plural}.{group}") }
}

/// RFC 1123, as Kubernetes applies it to namespaces, versions and plurals.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_word(text)
}

pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_word)
}

fn is_dns_word(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
