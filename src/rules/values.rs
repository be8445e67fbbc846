//! Reading the nested values of the config file, with errors that give the key's path and what to write.

use anyhow::{Context, Result, bail};
use serde_json::Value;

pub fn only_keys(map: &Value, known: &[&str]) -> Result<()> {
    let list = || format!("`{}`", known.join("`, `"));
    let map = map.as_object().with_context(|| format!("write a map with the keys {}", list()))?;
    match map.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => bail!("unknown key {key:?}; the keys are {}", list()),
        None => Ok(()),
    }
}

pub fn optional<T>(
    map: &Value,
    key: &str,
    parse: impl Fn(&Value) -> Result<T>,
) -> Result<Option<T>> {
    let value = Some(&map[key]).filter(|value| !value.is_null());
    value.map(parse).transpose().with_context(|| format!("`{key}`"))
}

pub fn boolean(value: &Value) -> Result<bool> {
    let parsed = value.as_bool().or_else(|| value.as_str()?.parse().ok());
    parsed.with_context(|| format!("write `true` or `false`, not {value}"))
}

pub fn rate(value: &Value) -> Result<f64> {
    number(value).with_context(|| format!("write a number, 0 or above, not {value}"))
}

/// One too large to count to is as good as the largest.
pub fn count(value: &Value) -> Result<u32> {
    let whole = number(value).filter(|number| number.fract() == 0.0).map(|number| number as u32);
    whole.with_context(|| format!("write a whole number, 0 or above, not {value}"))
}

/// Templates often put one in quotes.
fn number(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    number.filter(|number| number.is_finite() && *number >= 0.0)
}
