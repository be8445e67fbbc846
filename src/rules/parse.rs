//! Reading rules. Every error names its rule, and says what to write instead.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use strum::IntoEnumIterator;

use super::{
    Effect, Rule, RuleLimit,
    matcher::{Glob, Matcher},
    values::{boolean, count, only_keys, optional, rate},
};
use crate::api::{noise::Noise, units::parse_duration};

const MATCH_KEYS: &str = "`users`, `groups`, `user-agents`, `verbs`, `resources` and `namespaces`";
const VERBS: [&str; 8] =
    ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];

/// Takes the value of the key `rules`.
pub fn parse(rules: &Value) -> Result<Vec<Arc<Rule>>> {
    let entries =
        rules.as_array().context("write a list, in which each rule starts with `- name:`")?;
    let mut rules = Vec::new();
    let mut names = HashSet::new();
    for (number, entry) in (1..).zip(entries) {
        let rule = parse_rule(entry).with_context(|| match entry["name"].as_str() {
            Some(name) => format!("rule {name:?}"),
            None => format!("rule {number}"),
        })?;
        let name = &rule.name;
        ensure!(names.insert(name.clone()), "two rules are named {name:?}; rename one");
        rules.push(Arc::new(rule));
    }
    Ok(rules)
}

fn parse_rule(entry: &Value) -> Result<Rule> {
    only_keys(
        entry,
        &[
            "name",
            "match",
            "limit",
            "reject",
            "max-age",
            "compress-watches",
            "omit",
            "skip-updates",
            "dry-run",
        ],
    )?;
    let duration = |value: &Value| {
        parse_duration(&text(value).unwrap_or_default()).map_err(|why| anyhow!(why))
    };
    let rule = Rule {
        name: parse_name(&entry["name"]).context("`name`")?,
        matcher: parse_match(&entry["match"]).context("`match`")?,
        dry_run: optional(entry, "dry-run", boolean)?.unwrap_or(false),
        max_age: optional(entry, "max-age", duration)?,
        limit: optional(entry, "limit", parse_limit)?,
        reject: optional(entry, "reject", boolean)?,
        compress_watches: optional(entry, "compress-watches", boolean)?,
        omit_managed_fields: optional(entry, "omit", |list| choices(list, &["managed-fields"]))?
            .map(|fields| !fields.is_empty()),
        skip_updates: optional(entry, "skip-updates", |list| {
            choices(list, &Vec::from_iter(Noise::iter()))
        })?,
    };
    ensure!(
        Effect::iter().any(|effect| rule.has(effect).is_some()),
        "it has no effect; add one such as `limit`, `reject` or `max-age`"
    );
    let matches = |verb| {
        rule.matcher.verbs.is_empty() || rule.matcher.verbs.iter().any(|glob| glob.matches(verb))
    };
    for (effect, name) in Effect::iter()
        .filter(|effect| rule.has(*effect).is_some())
        .map(|effect| (effect, <&str>::from(effect)))
    {
        match effect {
            Effect::Reject | Effect::Limit => {}
            Effect::MaxAge | Effect::Omit => {
                ensure!(
                    matches("list") || matches("watch"),
                    "`{name}` affects only lists and watches; add `list` to its `verbs`"
                )
            }
            Effect::SkipUpdates | Effect::CompressWatches => {
                ensure!(
                    matches("watch"),
                    "`{name}` affects only watches; add `watch` to its `verbs`"
                )
            }
        }
    }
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

fn parse_limit(value: &Value) -> Result<RuleLimit> {
    if *value == false {
        return Ok(RuleLimit::default());
    }
    only_keys(value, &["qps", "burst", "concurrency", "per"])?;
    let per_client = |value: &Value| match value.as_str() {
        Some("client") => Ok(true),
        Some("replica") => Ok(false),
        _ => bail!("write `client` or `replica`"),
    };
    let qps = optional(value, "qps", rate)?;
    let burst = optional(value, "burst", count)?;
    let concurrency = optional(value, "concurrency", count)?;
    // Elsewhere 0 means unlimited, but whoever writes it here may well mean to stop everything.
    ensure!(
        qps != Some(0.0) && burst != Some(0) && concurrency != Some(0),
        "0 could mean none or any; write `reject: true` to allow none, or leave that key out"
    );
    ensure!(qps.is_some() || burst.is_none(), "`burst` needs `qps`");
    ensure!(qps.is_some() || concurrency.is_some(), "give `qps`, `concurrency` or both");
    let qps = qps.unwrap_or(0.0);
    Ok(RuleLimit {
        qps,
        burst: burst.unwrap_or(qps.ceil() as u32),
        concurrency: concurrency.unwrap_or(0) as usize,
        per_client: optional(value, "per", per_client)?.unwrap_or(true),
    })
}

/// A list of some of `known`, which may be empty.
fn choices<T: Copy + Into<&'static str>>(list: &Value, known: &[T]) -> Result<Vec<T>> {
    let names = || Vec::from_iter(known.iter().map(|choice| (*choice).into())).join("`, `");
    let choose = |item: &Value| {
        let choice = known.iter().copied().find(|choice| *item == (*choice).into());
        choice.with_context(|| format!("{item} is unknown; the choices are `{}`", names()))
    };
    list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice).iter().map(choose).collect()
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
