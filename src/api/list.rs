//! Reading a list.

use serde_json::value::RawValue;

use super::{
    Malformed, Revision,
    accept::Encoding,
    json::{self, Members},
    parse_revision,
    protobuf::{self, Value},
};

/// One page of a list, its items still encoded.
#[derive(Debug)]
pub struct Page<'a> {
    pub api_version: String,
    pub kind: String,
    pub revision: Revision,
    /// Empty on the last page.
    pub continue_token: String,
    pub items: Vec<&'a [u8]>,
    /// How many items follow on later pages. It is 0 if the list has a selector.
    pub remaining: usize,
}

const NO_REVISION: Malformed = Malformed("list: no resourceVersion");

impl<'a> Page<'a> {
    pub fn parse(encoding: Encoding, body: &'a [u8]) -> Result<Self, Malformed> {
        match encoding {
            Encoding::Json => Self::json(json::utf8(body)?),
            Encoding::Protobuf => Self::protobuf(protobuf::envelope(body)?),
        }
    }

    fn json(body: &'a str) -> Result<Self, Malformed> {
        let list = Members::parse(body)?;
        let metadata = list.object("metadata")?;
        let items: Vec<&RawValue> = serde_json::from_str(list.get("items").unwrap_or("[]"))
            .map_err(|_| Malformed("list: items is not an array"))?;
        Ok(Self {
            api_version: list.text("apiVersion")?.into(),
            kind: list.text("kind")?.into(),
            revision: parse_revision(metadata.text("resourceVersion")?.as_bytes())
                .ok_or(NO_REVISION)?,
            continue_token: metadata.text("continue")?.into(),
            remaining: metadata
                .get("remainingItemCount")
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            items: items.into_iter().map(|item| item.get().as_bytes()).collect(),
        })
    }

    fn protobuf(envelope: &'a [u8]) -> Result<Self, Malformed> {
        let text = |path: &[u64]| json::utf8(protobuf::bytes(envelope, path)?).map(String::from);
        let mut items = Vec::new();
        for field in protobuf::fields(protobuf::bytes(envelope, &[2])?) {
            if let protobuf::WireField { number: 2, value: Value::Bytes(item), .. } = field? {
                items.push(item);
            }
        }
        let remaining = match protobuf::find(envelope, &[2, 1, 4])? {
            Some(Value::Varint(count)) => count as usize,
            _ => 0,
        };
        Ok(Self {
            api_version: text(&[1, 1])?,
            kind: text(&[1, 2])?,
            revision: parse_revision(protobuf::bytes(envelope, &[2, 1, 2])?).ok_or(NO_REVISION)?,
            continue_token: text(&[2, 1, 3])?,
            remaining,
            items,
        })
    }
}
