//! The `match` of a rule.

use std::str::FromStr;

use crate::api::{request::RequestInfo, resource::Pattern};

/// What a rule can see of a request.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Attributes<'a> {
    pub user: &'a str,
    pub groups: &'a [String],
    pub user_agent: &'a [u8],
    pub info: RequestInfo<'a>,
}

/// Every list that is not empty must have an entry that matches.
#[derive(Debug, Default, PartialEq)]
pub struct Matcher {
    pub users: Vec<Glob>,
    pub groups: Vec<Glob>,
    pub user_agents: Vec<Glob>,
    pub verbs: Vec<Glob>,
    pub resources: Vec<ResourcePattern>,
    pub namespaces: Vec<Glob>,
}

impl Matcher {
    pub fn matches(&self, request: &Attributes<'_>) -> bool {
        fn any<T>(entries: &[T], matches: impl Fn(&T) -> bool) -> bool {
            entries.is_empty() || entries.iter().any(matches)
        }
        any(&self.verbs, |verb| verb.matches(request.info.verb))
            && any(&self.resources, |resource| resource.matches(&request.info))
            && any(&self.namespaces, |namespace| namespace.matches(request.info.namespace))
            && any(&self.users, |user| user.matches(request.user))
            && any(&self.groups, |glob| request.groups.iter().any(|group| glob.matches(group)))
            && any(&self.user_agents, |agent| agent.matches(request.user_agent))
    }
}

/// Text in which each `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob(pub String);

impl Glob {
    pub fn matches(&self, text: impl AsRef<[u8]>) -> bool {
        let mut parts = self.0.as_bytes().split(|byte| *byte == b'*');
        let text = text.as_ref();
        let Some(rest) = text.strip_prefix(parts.next().unwrap_or_default()) else { return false };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        let rest = parts.try_fold(rest, |rest, part| {
            rest.get(memchr::memmem::find(rest, part)? + part.len()..)
        });
        rest.is_some_and(|rest| rest.ends_with(last))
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
        resource
            && match (&self.subresource, request.subresource) {
                (Some(glob), name) => !name.is_empty() && glob.matches(name),
                (None, name) => name.is_empty() || plural.is_none(),
            }
    }
}
