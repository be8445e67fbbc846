//! The `match` of a rule.

use std::{convert::Infallible, str::FromStr};

use serde::Deserialize;

use super::values::patterns;
use crate::api::{request::RequestInfo, resource::Pattern};

/// What a rule can see of a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a> {
    pub user: &'a str,
    pub groups: &'a [String],
    pub user_agent: &'a [u8],
    pub info: RequestInfo<'a>,
}

impl Attributes<'_> {
    /// The attributes in which [`Matcher::telltale_texts`] can be found.
    pub fn searchable_texts(&self) -> impl Iterator<Item = &[u8]> {
        let groups = self.groups.iter().map(String::as_bytes);
        [self.user_agent, self.user.as_bytes(), self.info.namespace.as_bytes()]
            .into_iter()
            .chain(groups)
    }
}

/// Every list that is not empty must have an entry that matches.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[serde(expecting = "a map such as `{users: [a], verbs: [list]}`")]
pub struct Matcher {
    #[serde(deserialize_with = "patterns")]
    pub users: Vec<Glob>,
    #[serde(deserialize_with = "patterns")]
    pub groups: Vec<Glob>,
    #[serde(deserialize_with = "patterns")]
    pub user_agents: Vec<Glob>,
    #[serde(deserialize_with = "patterns")]
    pub verbs: Vec<Glob>,
    #[serde(deserialize_with = "patterns")]
    pub resources: Vec<ResourcePattern>,
    #[serde(deserialize_with = "patterns")]
    pub namespaces: Vec<Glob>,
}

impl Matcher {
    /// Texts of which every request that matches has at least one, if there are such texts.
    pub fn telltale_texts(&self) -> Option<Vec<&str>> {
        let keys = [&self.user_agents, &self.users, &self.namespaces, &self.groups];
        let mut given = keys.into_iter().filter(|globs| !globs.is_empty());
        given.find_map(|globs| globs.iter().map(Glob::longest_literal).collect())
    }

    pub fn matches_verb(&self, verb: &str) -> bool {
        any(&self.verbs, |glob| glob.matches(verb))
    }

    pub fn matches(&self, request: &Attributes<'_>) -> bool {
        self.matches_verb(request.info.verb)
            && any(&self.resources, |resource| resource.matches(&request.info))
            && any(&self.namespaces, |namespace| namespace.matches(request.info.namespace))
            && any(&self.users, |user| user.matches(request.user))
            && any(&self.groups, |glob| request.groups.iter().any(|group| glob.matches(group)))
            && any(&self.user_agents, |agent| agent.matches(request.user_agent))
    }
}

/// A key that the rule does not give matches every request.
fn any<T>(entries: &[T], matches: impl Fn(&T) -> bool) -> bool {
    entries.is_empty() || entries.iter().any(matches)
}

/// Text in which each `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob(pub String);

impl FromStr for Glob {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl Glob {
    fn longest_literal(&self) -> Option<&str> {
        self.0.split('*').filter(|part| !part.is_empty()).max_by_key(|part| part.len())
    }

    pub fn matches(&self, text: impl AsRef<[u8]>) -> bool {
        let mut parts = self.0.as_bytes().split(|byte| *byte == b'*');
        let text = text.as_ref();
        let first = parts.next().unwrap_or_default();
        let Some(mut rest) = text.strip_prefix(first) else { return false };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        for part in parts {
            let Some(start) = memchr::memmem::find(rest, part) else { return false };
            rest = &rest[start + part.len()..];
        }
        rest.ends_with(last)
    }
}

/// A pattern as for `--cache`, and after a slash a subresource.
#[derive(Debug, PartialEq)]
pub struct ResourcePattern {
    resource: Pattern,
    subresource: Option<Glob>,
}

impl FromStr for ResourcePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (resource, subresource) = match text.split_once('/') {
            Some((_, "")) => return Err("after the slash, write a subresource such as `status`"),
            Some((resource, subresource)) => (resource, Some(Glob(subresource.into()))),
            None => (text, None),
        };
        Ok(Self { resource: resource.parse()?, subresource })
    }
}

impl ResourcePattern {
    /// As in RBAC, a wildcard covers subresources, and a resource's name does not.
    fn matches(&self, request: &RequestInfo<'_>) -> bool {
        let Pattern { group, plural } = &self.resource;
        let resource = match plural {
            Some(plural) => plural == request.resource && group == request.api_group,
            None => {
                !request.resource.is_empty() && (group.is_empty() || group == request.api_group)
            }
        };
        let subresource = match &self.subresource {
            Some(glob) => !request.subresource.is_empty() && glob.matches(request.subresource),
            None => request.subresource.is_empty() || plural.is_none(),
        };
        resource && subresource
    }
}
