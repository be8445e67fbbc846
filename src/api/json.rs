//! Finding values in JSON without decoding what lies around them.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::Malformed;

/// A string that borrows from the input unless it holds an escape.
#[derive(Debug, Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The members of an object, their values still encoded and in place.
#[derive(Debug, Default)]
pub struct Members<'a>(pub Vec<(Text<'a>, &'a RawValue)>);

impl<'a> Members<'a> {
    pub fn parse(json: &'a str) -> Result<Self, Malformed> {
        serde_json::from_str(json).map_err(|_| Malformed("JSON: not an object"))
    }

    /// The encoded value of a member. Null counts as absent, as in Go.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let (_, value) = self.0.iter().find(|(candidate, _)| candidate.0 == key)?;
        Some(value.get()).filter(|value| *value != "null")
    }

    /// A member that is an object. Absent is empty.
    pub fn object(&self, key: &str) -> Result<Self, Malformed> {
        self.get(key).map_or_else(|| Ok(Self::default()), Self::parse)
    }

    /// A member that is a string. Absent is empty.
    pub fn text(&self, key: &str) -> Result<Cow<'a, str>, Malformed> {
        self.get(key).map_or(Ok(Cow::Borrowed("")), text)
    }
}

pub fn text(json: &str) -> Result<Cow<'_, str>, Malformed> {
    let text: Text<'_> = serde_json::from_str(json).map_err(|_| Malformed("JSON: not a string"))?;
    Ok(text.0)
}

pub fn utf8(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed("text: not UTF-8"))
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
