//! Reading lists and events in either encoding.

use std::collections::BTreeMap;

use serde_json::{Value, value::RawValue};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Clone, PartialEq, Eq)]
pub struct Item {
    /// `namespace/name`, or `name`.
    pub key: String,
    pub uid: String,
    pub revision: u64,
    pub annotations: BTreeMap<String, String>,
    /// As it was sent, but without protobuf's envelope.
    pub bytes: Vec<u8>,
}

impl std::fmt::Debug for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.key, self.revision)
    }
}

impl Item {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap()
    }

    pub fn name(&self) -> &str {
        self.key.rsplit('/').next().unwrap()
    }

    fn new(
        namespace: &str,
        name: &str,
        uid: &str,
        revision: &str,
        annotations: BTreeMap<String, String>,
        bytes: &[u8],
    ) -> Self {
        let key = if namespace.is_empty() { name.into() } else { format!("{namespace}/{name}") };
        Self {
            key,
            uid: uid.into(),
            revision: revision.parse().unwrap_or(0),
            annotations,
            bytes: bytes.into(),
        }
    }

    fn from_json(json: &str) -> Self {
        #[derive(serde::Deserialize)]
        struct Object {
            metadata: Value,
        }
        let Object { metadata } = serde_json::from_str(json).unwrap();
        let text = |key: &str| metadata[key].as_str().unwrap_or_default();
        let annotations =
            serde_json::from_value(metadata["annotations"].clone()).unwrap_or_default();
        Self::new(
            text("namespace"),
            text("name"),
            text("uid"),
            text("resourceVersion"),
            annotations,
            json.as_bytes(),
        )
    }

    fn from_protobuf(message: &[u8]) -> Self {
        let metadata = field(message, 1);
        let annotations = fields(metadata, 12)
            .into_iter()
            .map(|entry| (text(entry, 1), text(entry, 2)))
            .collect();
        Self::new(
            &text(metadata, 3),
            &text(metadata, 1),
            &text(metadata, 5),
            &text(metadata, 6),
            annotations,
            message,
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List {
    pub kind: String,
    pub revision: u64,
    pub token: String,
    pub remaining: Option<u64>,
    pub items: Vec<Item>,
}

impl List {
    pub fn parse(body: &[u8]) -> Self {
        if let Some(envelope) = body.strip_prefix(b"k8s\0") {
            let list = field(envelope, 2);
            let metadata = field(list, 1);
            return Self {
                kind: text(field(envelope, 1), 2),
                revision: text(metadata, 2).parse().unwrap(),
                token: text(metadata, 3),
                remaining: fields(metadata, 4).pop().map(|mut bytes| varint(&mut bytes)),
                items: fields(list, 2).into_iter().map(Item::from_protobuf).collect(),
            };
        }
        #[derive(serde::Deserialize)]
        struct Wire<'a> {
            kind: String,
            metadata: Value,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let Wire { kind, metadata, items } = serde_json::from_slice(body).unwrap();
        Self {
            kind,
            revision: metadata["resourceVersion"].as_str().unwrap().parse().unwrap(),
            token: metadata["continue"].as_str().unwrap_or_default().into(),
            remaining: metadata["remainingItemCount"].as_u64(),
            items: items
                .unwrap_or_default()
                .iter()
                .map(|item| Item::from_json(item.get()))
                .collect(),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        self.items.iter().map(Item::name).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub kind: String,
    pub item: Item,
    /// Of an ERROR.
    pub code: u64,
    /// The whole frame.
    pub frame: Frame,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Frame(pub Vec<u8>);

impl std::fmt::Debug for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl Event {
    /// Takes one event off the front of a stream, if a whole one is there.
    pub fn take(buffer: &mut bytes::BytesMut, protobuf: bool) -> Option<Self> {
        if protobuf {
            let len = 4 + u32::from_be_bytes(*buffer.first_chunk()?) as usize;
            let frame = (buffer.len() >= len).then(|| buffer.split_to(len))?;
            let (kind, body) = (text(&frame[4..], 1), field(field(&frame[4..], 2), 1));
            let message = field(body.strip_prefix(b"k8s\0").unwrap(), 2);
            let code = if kind == "ERROR" { varint(&mut field(message, 6)) } else { 0 };
            return Some(Self {
                kind,
                item: Item::from_protobuf(message),
                code,
                frame: Frame(frame.to_vec()),
            });
        }
        let frame = buffer.split_to(memchr::memchr(b'\n', buffer)? + 1);
        let members: BTreeMap<&str, &RawValue> = serde_json::from_slice(&frame).unwrap();
        let kind: String = serde_json::from_str(members["type"].get()).unwrap();
        let item = Item::from_json(members["object"].get());
        let code = if kind == "ERROR" { item.json()["code"].as_u64().unwrap() } else { 0 };
        Some(Self { kind, item, code, frame: Frame(frame.to_vec()) })
    }

    pub fn ends_initial_events(&self) -> bool {
        self.kind == "BOOKMARK"
            && self.item.annotations.get("k8s.io/initial-events-end").is_some_and(|v| v == "true")
    }

    /// Such as `ADDED a`, or `ERROR 410`.
    pub fn summary(&self) -> String {
        match self.code {
            0 => format!("{} {}", self.kind, self.item.name()).trim().into(),
            code => format!("ERROR {code}"),
        }
    }
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let len = bytes.iter().position(|byte| *byte < 0x80).unwrap() + 1;
    bytes
        .split_off(..len)
        .unwrap()
        .iter()
        .rev()
        .fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}

/// The values of a field. A number comes still encoded.
pub fn fields(mut message: &[u8], number: u64) -> Vec<&[u8]> {
    let mut values = Vec::new();
    while !message.is_empty() {
        let tag = varint(&mut message);
        let len = match tag & 7 {
            0 => message.iter().position(|byte| *byte < 0x80).unwrap() + 1,
            2 => varint(&mut message) as usize,
            other => panic!("wire type {other}"),
        };
        values.extend(message.split_off(..len).filter(|_| tag >> 3 == number));
    }
    values
}

fn field(message: &[u8], number: u64) -> &[u8] {
    fields(message, number).pop().unwrap_or_default()
}

fn text(message: &[u8], number: u64) -> String {
    String::from_utf8(field(message, number).into()).unwrap()
}
