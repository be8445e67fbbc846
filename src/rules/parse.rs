//! Reading rules. Every error names its rule, and says what to write instead.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::{
    Rule,
    matcher::{Glob, Matcher},
};
use crate::api::units::parse_duration;

const MATCH_KEYS: &str = "`users`, `groups`, `user-agents`, `verbs`, `resources` and `namespaces`";
const VERBS: [&str; 8] =
    ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];

/// Takes the value of the key `rules`.
pub fn parse(rules: &Value) -> Result<Vec<Arc<Rule>>> {
    let entries =
        rules.as_array().context("write a list, in which each rule starts with `- name:`")?;
    let mut rules = Vec::<Arc<Rule>>::new();
    for (number, entry) in (1..).zip(entries) {
        let rule = parse_rule(entry).with_context(|| match entry["name"].as_str() {
            Some(name) => format!("rule {name:?}"),
            None => format!("rule {number}"),
        })?;
        let name = &rule.name;
        ensure!(
            rules.iter().all(|other| other.name != *name),
            "two rules are named {name:?}; rename one"
        );
        rules.push(Arc::new(rule));
    }
    Ok(rules)
}

fn parse_rule(entry: &Value) -> Result<Rule> {
    let keys = entry.as_object().context("write a map with `name`, `match` and `max-age`")?;
    if let Some(key) = keys.keys().find(|key| !["name", "match", "max-age"].contains(&key.as_str()))
    {
        bail!("unknown key {key:?}; a rule has `name`, `match` and `max-age`");
    }
    let rule = Rule {
        name: parse_name(&entry["name"]).context("`name`")?,
        matcher: parse_match(&entry["match"]).context("`match`")?,
        max_age: parse_max_age(&entry["max-age"]).context("`max-age`")?,
    };
    ensure!(rule.max_age.is_some(), "it has no effect; add `max-age`");
    let verbs = &rule.matcher.verbs;
    ensure!(
        verbs.is_empty() || verbs.iter().any(|verb| verb.matches("list") || verb.matches("watch")),
        "`max-age` affects only lists and watches; add `list` to its `verbs`"
    );
    Ok(rule)
}

/// The name goes into a header and a metric's label as it is.
fn parse_name(value: &Value) -> Result<String> {
    let is_plain = |name: &String| {
        (1..=63).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    text(value).filter(is_plain).context("write up to 63 letters, digits, `-`, `_` and `.`")
}

fn parse_max_age(value: &Value) -> Result<Option<Duration>> {
    let parse = || parse_duration(&text(value).unwrap_or_default()).map_err(|why| anyhow!(why));
    (!value.is_null()).then(parse).transpose()
}

fn parse_match(value: &Value) -> Result<Matcher> {
    let keys = value.as_object().filter(|keys| !keys.is_empty());
    let keys = keys.with_context(|| {
        format!(
            "it must have at least one of {MATCH_KEYS}; to match everyone, write `users: [\"*\"]`"
        )
    })?;
    let mut matcher = Matcher::default();
    for (key, value) in keys {
        let words = || words(value).with_context(|| format!("`{key}`"));
        let globs = || anyhow::Ok(words()?.into_iter().map(Glob).collect());
        match key.as_str() {
            "users" => matcher.users = globs()?,
            "groups" => matcher.groups = globs()?,
            "user-agents" => matcher.user_agents = globs()?,
            "verbs" => matcher.verbs = globs()?,
            "namespaces" => matcher.namespaces = globs()?,
            "resources" => {
                let parse = |word: String| {
                    word.parse().map_err(|why| anyhow!("`resources`: {word:?}: {why}"))
                };
                matcher.resources = words()?.into_iter().map(parse).collect::<Result<_>>()?;
            }
            _ => bail!("unknown key {key:?}; the keys are {MATCH_KEYS}"),
        }
    }
    if let Some(Glob(verb)) =
        matcher.verbs.iter().find(|glob| !VERBS.iter().any(|verb| glob.matches(verb)))
    {
        bail!("`verbs`: {verb:?} is not one of {}", VERBS.join(", "));
    }
    Ok(matcher)
}

/// A list of values, or one without the brackets.
fn words(value: &Value) -> Result<Vec<String>> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    ensure!(!value.is_null() && !items.is_empty(), "it is empty; give a value, or remove the key");
    let words = items.iter().map(text).collect::<Option<_>>();
    words.context("write a list of plain values, and quote one that ends in `:`")
}

/// YAML reads a namespace such as `2024` as a number.
fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
