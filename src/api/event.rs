//! Reading a watch stream.

use std::borrow::Cow;

use bytes::{Buf, Bytes, BytesMut};

use super::{
    Malformed, Revision,
    accept::{Encoding, Projection},
    json::{self, Members},
    object::{MAX_OBJECT_BYTES, Object},
    parse_revision,
    protobuf::{self, Value},
    render::{BLUEPRINT, INITIAL_EVENTS_END, type_prefix},
    schema::Schema,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EventType {
    Added,
    Modified,
    Deleted,
}

impl EventType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
        }
    }
}

#[derive(Debug)]
pub enum Event {
    Change(EventType, Object),
    Bookmark(Bookmark),
    Error { code: u64, message: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bookmark {
    pub revision: Revision,
    pub ends_initial_events: bool,
    pub has_blueprint: bool,
}

impl Event {
    /// Reads one frame, as [`Framer`] cuts them.
    pub fn parse(schema: &Schema, frame: &[u8]) -> Result<Self, Malformed> {
        let (name, object) = split(schema.encoding, frame)?;
        let event_type = match &*name {
            "ADDED" => EventType::Added,
            "MODIFIED" => EventType::Modified,
            "DELETED" => EventType::Deleted,
            "BOOKMARK" => return parse_bookmark(schema.encoding, object).map(Self::Bookmark),
            "ERROR" => {
                let (code, message) = parse_error(schema.encoding, object)?;
                return Ok(Self::Error { code, message });
            }
            _ => return Err(Malformed("event: unknown type")),
        };
        Ok(Self::Change(event_type, Object::parse(schema, &as_item(schema, object)?)?))
    }
}

/// Where an event takes a watch, whatever the form of its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Change(Revision),
    Bookmark(Revision),
    Error { code: u64 },
}

impl Step {
    pub fn parse(encoding: Encoding, frame: &[u8]) -> Result<Self, Malformed> {
        let (name, object) = split(encoding, frame)?;
        Ok(match &*name {
            "ERROR" => {
                let (code, _) = parse_error(encoding, object)?;
                Self::Error { code }
            }
            "BOOKMARK" => Self::Bookmark(parse_bookmark(encoding, object)?.revision),
            // Only the revision is wanted, and any object can be read as a bookmark for that.
            _ => Self::Change(parse_bookmark(encoding, object)?.revision),
        })
    }
}

/// An event's type and its object.
fn split(encoding: Encoding, frame: &[u8]) -> Result<(Cow<'_, str>, &[u8]), Malformed> {
    Ok(match encoding {
        Encoding::Json => {
            let event = Members::parse(json::utf8(frame)?)?;
            (event.text("type")?, event.get("object").unwrap_or_default().as_bytes())
        }
        Encoding::Protobuf => {
            let envelope = protobuf::envelope(protobuf::bytes(frame, &[2, 1])?)?;
            (json::utf8(protobuf::bytes(frame, &[1])?)?.into(), protobuf::bytes(envelope, &[2])?)
        }
    })
}

/// In JSON, a built-in object names its type in an event but not in a list.
fn as_item<'a>(schema: &Schema, object: &'a [u8]) -> Result<Cow<'a, [u8]>, Malformed> {
    if schema.encoding == Encoding::Protobuf || schema.is_unstructured(Projection::Full) {
        return Ok(object.into());
    }
    let rest = object.strip_prefix(type_prefix(schema.types(Projection::Full)).as_bytes());
    Ok([b"{", rest.ok_or(Malformed("event: unexpected kind"))?].concat().into())
}

fn parse_bookmark(encoding: Encoding, object: &[u8]) -> Result<Bookmark, Malformed> {
    let (revision, annotations): (_, Vec<String>) = match encoding {
        Encoding::Json => {
            let metadata = Members::parse(json::utf8(object)?)?.object("metadata")?;
            let annotations = metadata.object("annotations")?;
            let keys = annotations.all.into_iter().map(|member| member.name.into());
            (parse_revision(metadata.text("resourceVersion")?.as_bytes()), keys.collect())
        }
        Encoding::Protobuf => {
            let metadata = protobuf::bytes(object, &[1])?;
            let mut keys = Vec::new();
            for field in protobuf::fields(metadata) {
                if let protobuf::WireField { number: 12, value: Value::Bytes(entry), .. } = field? {
                    keys.push(json::utf8(protobuf::bytes(entry, &[1])?)?.into());
                }
            }
            (parse_revision(protobuf::bytes(metadata, &[6])?), keys)
        }
    };
    Ok(Bookmark {
        revision: revision.ok_or(Malformed("bookmark: no resourceVersion"))?,
        ends_initial_events: annotations.iter().any(|key| key == INITIAL_EVENTS_END),
        has_blueprint: annotations.iter().any(|key| key == BLUEPRINT),
    })
}

fn parse_error(encoding: Encoding, status: &[u8]) -> Result<(u64, String), Malformed> {
    let (code, message) = match encoding {
        Encoding::Json => {
            let status = Members::parse(json::utf8(status)?)?;
            (status.get("code").and_then(|code| code.parse().ok()), status.text("message")?)
        }
        Encoding::Protobuf => {
            let code = match protobuf::find(status, &[6])? {
                Some(Value::Varint(code)) => Some(code),
                _ => None,
            };
            (code, String::from_utf8_lossy(protobuf::bytes(status, &[3])?))
        }
    };
    Ok((code.unwrap_or_default(), message.into()))
}

/// Cuts a stream into frames: lines of JSON, or length-prefixed protobuf.
#[derive(Debug)]
pub struct Framer {
    encoding: Encoding,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no newline.
    searched: usize,
}

impl Framer {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, buffer: BytesMut::new(), searched: 0 }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// A frame as it was in the stream.
    pub fn restore(&self, frame: BytesMut) -> Bytes {
        match self.encoding {
            Encoding::Json => frame.freeze(),
            Encoding::Protobuf => [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat().into(),
        }
    }

    pub fn next_frame(&mut self) -> Result<Option<BytesMut>, Malformed> {
        const TOO_LARGE: Malformed = Malformed("event: too large");
        match self.encoding {
            Encoding::Json => {
                let Some(at) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
                    self.searched = self.buffer.len();
                    return if self.searched > MAX_OBJECT_BYTES {
                        Err(TOO_LARGE)
                    } else {
                        Ok(None)
                    };
                };
                let len = self.searched + at + 1;
                self.searched = 0;
                Ok(Some(self.buffer.split_to(len)))
            }
            Encoding::Protobuf => {
                let Some((prefix, rest)) = self.buffer.split_first_chunk() else { return Ok(None) };
                let len = u32::from_be_bytes(*prefix) as usize;
                if len > MAX_OBJECT_BYTES {
                    return Err(TOO_LARGE);
                }
                if rest.len() < len {
                    return Ok(None);
                }
                self.buffer.advance(size_of::<u32>());
                Ok(Some(self.buffer.split_to(len)))
            }
        }
    }
}
