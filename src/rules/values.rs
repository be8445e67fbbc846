//! The nested values of the config file, as serde reads them. Errors give the key and what to write.

use std::{fmt::Display, str::FromStr};

use anyhow::{Result, anyhow, ensure};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error, IntoDeserializer},
};
use serde_json::Value;

/// Reads a map into a struct.
pub fn read_map<T: DeserializeOwned>(value: &Value) -> Result<T> {
    // serde would take the items of a list for the struct's fields, in order.
    ensure!(!value.is_array(), "write a map of `key: value`, not a list");
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().iter().next() {
        Some(key) => anyhow!("`{key}`: {}", error.inner()),
        None => anyhow!("{}", error.inner()),
    })
}

/// Templates often put a boolean or a number in quotes, so this and the next two accept that.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Boolean(pub bool);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct PerSecond(pub f64);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct WholeNumber(pub u32);

/// YAML reads a namespace such as `2024` as a number, so this accepts numbers too.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Word(pub String);

impl TryFrom<Value> for Boolean {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let parsed = value.as_bool().or_else(|| value.as_str()?.parse().ok());
        parsed.map(Self).ok_or_else(|| format!("write `true` or `false`, not {value}"))
    }
}

impl TryFrom<Value> for PerSecond {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        number(&value).map(Self).ok_or_else(|| format!("write a number, 0 or above, not {value}"))
    }
}

impl TryFrom<Value> for WholeNumber {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match number(&value) {
            // The cast saturates: a number too large to count to is as good as the largest.
            Some(number) if number.fract() == 0.0 => Ok(Self(number as u32)),
            _ => Err(format!("write a whole number, 0 or above, not {value}")),
        }
    }
}

impl TryFrom<Value> for Word {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::String(text) => Ok(Self(text)),
            Value::Number(number) => Ok(Self(number.to_string())),
            _ => Err(format!("write a plain value, in quotes if it ends in `:`, not {value}")),
        }
    }
}

fn number(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    number.filter(|number| number.is_finite() && *number >= 0.0)
}

/// The name of one of an enum's variants.
#[derive(Deserialize)]
#[serde(try_from = "Value", bound = "T: DeserializeOwned")]
pub struct Variant<T>(pub T);

impl<T: DeserializeOwned> TryFrom<Value> for Variant<T> {
    type Error = serde_json::Error;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        // Only when it is given text does serde's error list the names that it knows.
        let name = value.as_str().map_or_else(|| value.to_string(), String::from);
        T::deserialize(name.into_deserializer()).map(Self)
    }
}

/// A list of the names of an enum's variants, which may be empty.
#[derive(Deserialize)]
#[serde(try_from = "Value", bound = "T: DeserializeOwned")]
pub struct Variants<T>(pub Vec<T>);

impl<T: DeserializeOwned> TryFrom<Value> for Variants<T> {
    type Error = serde_json::Error;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let mut variants = Vec::new();
        for item in items(value) {
            let Variant(variant) = Variant::try_from(item)?;
            variants.push(variant);
        }
        Ok(Self(variants))
    }
}

/// Reads a list of at least one pattern.
pub fn patterns<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    let items = Option::<Value>::deserialize(deserializer)?.map(items).unwrap_or_default();
    if items.is_empty() {
        return Err(Error::custom("it is empty; give a value, or remove the key"));
    }
    let parse = |item| {
        let Word(word) = Word::try_from(item).map_err(D::Error::custom)?;
        word.parse().map_err(|why| Error::custom(format!("{word:?}: {why}")))
    };
    items.into_iter().map(parse).collect()
}

/// A list of one item may be written without the brackets.
fn items(value: Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items,
        item => vec![item],
    }
}
