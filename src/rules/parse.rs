//! Reading rules. serde checks their shape, and this file checks that they make sense.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;
use strum::IntoEnumIterator;

use super::{
    Effect, Glob, Rule, RuleLimit,
    matcher::Matcher,
    values::{Boolean, PerSecond, Variant, Variants, WholeNumber, Word, read_map},
};
use crate::api::{noise::Noise, units::parse_duration};

const VERBS: [&str; 8] =
    ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
#[serde(expecting = "a map with `name`, `match` and an effect")]
struct WrittenRule {
    name: Word,
    #[serde(rename = "match")]
    matcher: Option<Value>,
    /// It is `false` or a [`WrittenLimit`].
    limit: Option<Value>,
    reject: Option<Boolean>,
    max_age: Option<Word>,
    get_max_age: Option<Word>,
    compress_watches: Option<Boolean>,
    omit: Option<Variants<Omission>>,
    skip_updates: Option<Variants<Noise>>,
    dry_run: Option<Boolean>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map of `qps`, `burst`, `concurrency` and `per`")]
struct WrittenLimit {
    qps: Option<PerSecond>,
    burst: Option<WholeNumber>,
    concurrency: Option<WholeNumber>,
    per: Option<Variant<LimitedParty>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum LimitedParty {
    Client,
    Replica,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Omission {
    ManagedFields,
}

/// Takes the value of the key `rules`. Every error names its rule.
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
    let written: WrittenRule = read_map(entry)?;
    let rule = Rule {
        name: parse_name(written.name).context("`name`")?,
        matcher: parse_match(written.matcher).context("`match`")?,
        dry_run: written.dry_run.is_some_and(|Boolean(is_dry)| is_dry),
        max_age: written.max_age.map(parse_age).transpose().context("`max-age`")?,
        get_max_age: written.get_max_age.map(parse_age).transpose().context("`get-max-age`")?,
        limit: written.limit.map(parse_limit).transpose().context("`limit`")?,
        reject: written.reject.map(|Boolean(rejects)| rejects),
        compress_watches: written.compress_watches.map(|Boolean(compresses)| compresses),
        omit_managed_fields: written.omit.map(|Variants(fields)| !fields.is_empty()),
        skip_updates: written.skip_updates.map(|Variants(kinds)| kinds),
    };
    check_effects(&rule)?;
    Ok(rule)
}

/// The name goes into a header and a metric's label as it is.
fn parse_name(Word(name): Word) -> Result<String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    ensure!(
        is_plain && (1..=63).contains(&name.len()),
        "write up to 63 letters, digits, `-`, `_` and `.`"
    );
    Ok(name)
}

fn parse_age(Word(text): Word) -> Result<Duration> {
    parse_duration(&text).map_err(|why| anyhow!(why))
}

fn parse_match(value: Option<Value>) -> Result<Matcher> {
    let matcher = match value {
        Some(value) => read_map(&value)?,
        None => Matcher::default(),
    };
    ensure!(
        matcher != Matcher::default(),
        "it must have at least one of `users`, `groups`, `user-agents`, `verbs`, `resources` and \
         `namespaces`; to match everyone, write `users: [\"*\"]`"
    );
    for glob in &matcher.verbs {
        let Glob(text) = glob;
        let is_known = VERBS.iter().any(|verb| glob.matches(verb));
        ensure!(is_known, "`verbs`: {text:?} is not one of {}", VERBS.join(", "));
    }
    Ok(matcher)
}

fn parse_limit(value: Value) -> Result<RuleLimit> {
    if value == false {
        return Ok(RuleLimit::default());
    }
    let written: WrittenLimit = read_map(&value)?;
    let qps = written.qps.map(|PerSecond(qps)| qps);
    let burst = written.burst.map(|WholeNumber(burst)| burst);
    let concurrency = written.concurrency.map(|WholeNumber(concurrency)| concurrency);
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
        per_client: !matches!(written.per, Some(Variant(LimitedParty::Replica))),
    })
}

/// Refuses a rule that has no effect, or an effect that none of its verbs could have.
fn check_effects(rule: &Rule) -> Result<()> {
    let effects = Vec::from_iter(Effect::iter().filter(|effect| rule.has(*effect).is_some()));
    ensure!(
        !effects.is_empty(),
        "it has no effect; add one such as `limit`, `reject` or `max-age`"
    );
    let matches_lists = rule.matcher.matches_verb("list");
    let matches_watches = rule.matcher.matches_verb("watch");
    for effect in effects {
        let name = <&str>::from(effect);
        match effect {
            Effect::Reject | Effect::Limit => {}
            Effect::MaxAge | Effect::Omit => ensure!(
                matches_lists || matches_watches,
                "`{name}` affects only lists and watches; add `list` to its `verbs`"
            ),
            Effect::GetMaxAge => ensure!(
                rule.matcher.matches_verb("get"),
                "`{name}` affects only GETs; add `get` to its `verbs`"
            ),
            Effect::SkipUpdates | Effect::CompressWatches => ensure!(
                matches_watches,
                "`{name}` affects only watches; add `watch` to its `verbs`"
            ),
        }
    }
    Ok(())
}
