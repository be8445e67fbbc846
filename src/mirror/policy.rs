//! Which resources may be mirrored.

use std::collections::HashMap;

use crate::api::resource::{Pattern, Resource};

/// What node agents read.
const DEFAULT_BUILTINS: [(&str, &str); 16] = [
    ("", "endpoints"),
    ("", "namespaces"),
    ("", "nodes"),
    ("", "pods"),
    ("", "serviceaccounts"),
    ("", "services"),
    ("apiextensions.k8s.io", "customresourcedefinitions"),
    ("apps", "daemonsets"),
    ("apps", "deployments"),
    ("apps", "replicasets"),
    ("apps", "statefulsets"),
    ("batch", "jobs"),
    ("discovery.k8s.io", "endpointslices"),
    ("networking.k8s.io", "ingresses"),
    ("networking.k8s.io", "networkpolicies"),
    ("networking.k8s.io", "servicecidrs"),
];

/// The most specific pattern decides. Between equals, `--no-cache` wins.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    groups: HashMap<String, Group>,
    everything: Option<bool>,
}

#[derive(Clone, Debug, Default)]
struct Group {
    named: HashMap<String, bool>,
    wildcard: Option<bool>,
}

impl Policy {
    pub fn new<'a>(cache: impl IntoIterator<Item = &'a Pattern>, no_cache: &'a [Pattern]) -> Self {
        let mut policy = Self::default();
        for (pattern, cached) in
            cache.into_iter().map(|p| (p, true)).chain(no_cache.iter().map(|p| (p, false)))
        {
            let group = policy.groups.entry(pattern.group.clone()).or_default();
            match &pattern.plural {
                Some(plural) => drop(group.named.insert(plural.clone(), cached)),
                None if pattern.group.is_empty() => policy.everything = Some(cached),
                None => group.wildcard = Some(cached),
            }
        }
        policy
    }

    pub fn allows(&self, resource: &Resource) -> bool {
        match (resource.group.as_str(), resource.plural.as_str()) {
            // They have no watch cache upstream, and several can expire at one revision.
            ("" | "events.k8s.io", "events") => false,
            ("", "secrets") => self.choice_by_name(resource) == Some(true),
            name => self
                .choice(resource)
                .unwrap_or_else(|| !resource.is_builtin() || DEFAULT_BUILTINS.contains(&name)),
        }
    }

    /// Sharing a GET takes no mirror, so it is allowed unless `--no-cache` forbids it.
    pub fn allows_shared_gets(&self, resource: &Resource) -> bool {
        let is_secret = resource.group.is_empty() && resource.plural == "secrets";
        !is_secret && self.choice(resource) != Some(false)
    }

    /// What the most specific pattern says, if one matches.
    fn choice(&self, resource: &Resource) -> Option<bool> {
        let by_group = self.groups.get(&resource.group).and_then(|group| group.wildcard);
        self.choice_by_name(resource).or(by_group).or(self.everything)
    }

    fn choice_by_name(&self, resource: &Resource) -> Option<bool> {
        self.groups.get(&resource.group)?.named.get(&resource.plural).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(cache: &[&str], no_cache: &[&str], name: &str) -> bool {
        let parse = |texts: &[&str]| {
            texts.iter().map(|text| text.parse().unwrap()).collect::<Vec<Pattern>>()
        };
        let (plural, group) = name.split_once('.').unwrap_or((name, ""));
        Policy::new(&parse(cache), &parse(no_cache)).allows(&Resource::new(group, "v1", plural))
    }

    #[test]
    fn defaults_cover_what_agents_read() {
        assert!(allows(&[], &[], "pods"));
        assert!(allows(&[], &[], "gateways.gateway.networking.k8s.io"));
        assert!(allows(&[], &[], "replicasets.apps"));
        assert!(!allows(&[], &[], "controllerrevisions.apps"));
        assert!(!allows(&[], &[], "configmaps"));
    }

    #[test]
    fn the_chart_grants_what_is_cached_by_default() {
        let file = include_str!("../../deploy/helm/kube-levee/files/cached-by-default.yaml");
        let granted = file.lines().filter_map(|line| line.strip_prefix("  - "));
        let mut granted = Vec::from_iter(granted.map(|name| {
            let (plural, group) = name.split_once('.').unwrap_or((name, ""));
            (group, plural)
        }));
        granted.sort();
        let mut cached = DEFAULT_BUILTINS;
        cached.sort();
        assert_eq!(granted, cached);
    }

    #[test]
    fn secrets_need_naming_and_events_are_never_cached() {
        assert!(!allows(&["*"], &[], "secrets"));
        assert!(allows(&["secrets"], &[], "secrets"));
        assert!(!allows(&["events.events.k8s.io"], &[], "events.events.k8s.io"));
    }

    #[test]
    fn the_most_specific_pattern_decides() {
        assert!(allows(&["a.b.io"], &["*.b.io"], "a.b.io"));
        assert!(!allows(&["a.b.io"], &["a.b.io"], "a.b.io"));
        assert!(allows(&["*.b.io"], &["*"], "a.b.io"));
        assert!(!allows(&["*.b.io"], &["*"], "pods"));
    }
}
