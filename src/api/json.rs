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
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The members of an object, in their order.
#[derive(Debug, Default)]
pub struct Members<'a> {
    pub all: Vec<Member<'a>>,
}

#[derive(Debug)]
pub struct Member<'a> {
    pub name: Cow<'a, str>,
    /// The value is still encoded, and in its place in the input.
    pub value: &'a str,
}

impl<'a> Members<'a> {
    pub fn parse(json: &'a str) -> Result<Self, Malformed> {
        serde_json::from_str(json).map_err(|_| Malformed("JSON: not an object"))
    }

    /// The encoded value of a member. Null counts as absent, as in Go.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let member = self.all.iter().find(|member| member.name == key)?;
        (member.value != "null").then_some(member.value)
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
    let Text(text) = serde_json::from_str(json).map_err(|_| Malformed("JSON: not a string"))?;
    Ok(text)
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
        while let Some((Text(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.all.push(Member { name, value: value.get() });
        }
        Ok(self)
    }
}
