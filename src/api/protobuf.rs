//! Just enough protobuf to find fields in place and to wrap bytes that are already encoded.

use super::Malformed;

/// Every body starts with this, ahead of its `runtime.Unknown` envelope.
const MAGIC: &[u8] = b"k8s\0";

/// The envelope's `contentEncoding` and `contentType`, which the apiserver writes empty.
pub const ENVELOPE_END: &[u8] = b"\x1a\x00\x22\x00";

const TRUNCATED: Malformed = Malformed("protobuf: truncated field");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
    Fixed,
}

#[derive(Clone, Copy, Debug)]
pub struct WireField<'a> {
    pub number: u64,
    pub value: Value<'a>,
    /// The whole field, from its tag on.
    pub encoded: &'a [u8],
}

/// The fields of a message, in order. It ends after the first error.
pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = Result<WireField<'_>, Malformed>> {
    std::iter::from_fn(move || {
        let message = std::mem::take(&mut rest);
        (!message.is_empty()).then(|| {
            let field = read_field(message)?;
            rest = &message[field.encoded.len()..];
            Ok(field)
        })
    })
}

/// The value at a path of field numbers.
pub fn find<'a>(message: &'a [u8], path: &[u64]) -> Result<Option<Value<'a>>, Malformed> {
    let mut value = Value::Bytes(message);
    for number in path {
        let Value::Bytes(message) = value else { return Err(Malformed("protobuf: not a message")) };
        match fields(message).find(|field| field.map_or(true, |field| field.number == *number)) {
            Some(field) => value = field?.value,
            None => return Ok(None),
        }
    }
    Ok(Some(value))
}

/// The string or message at a path. Absent is empty, as in Go.
pub fn bytes<'a>(message: &'a [u8], path: &[u64]) -> Result<&'a [u8], Malformed> {
    match find(message, path)? {
        Some(Value::Bytes(bytes)) => Ok(bytes),
        None => Ok(&[]),
        Some(_) => Err(Malformed("protobuf: not a string")),
    }
}

/// The envelope of a body: its type is at `[1]`, and its message at `[2]`.
pub fn envelope(body: &[u8]) -> Result<&[u8], Malformed> {
    body.strip_prefix(MAGIC).ok_or(Malformed("protobuf: no magic number"))
}

fn read_field(message: &[u8]) -> Result<WireField<'_>, Malformed> {
    let mut rest = message;
    let tag = read_varint(&mut rest)?;
    let value = match tag & 7 {
        0 => Value::Varint(read_varint(&mut rest)?),
        1 => {
            take(&mut rest, 8)?;
            Value::Fixed
        }
        2 => {
            let len = read_varint(&mut rest)?;
            Value::Bytes(take(&mut rest, len)?)
        }
        5 => {
            take(&mut rest, 4)?;
            Value::Fixed
        }
        _ => return Err(Malformed("protobuf: unknown wire type")),
    };
    Ok(WireField { number: tag >> 3, value, encoded: &message[..message.len() - rest.len()] })
}

fn take<'a>(rest: &mut &'a [u8], len: u64) -> Result<&'a [u8], Malformed> {
    usize::try_from(len).ok().and_then(|len| rest.split_off(..len)).ok_or(TRUNCATED)
}

fn read_varint(rest: &mut &[u8]) -> Result<u64, Malformed> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first().ok_or(TRUNCATED)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed("protobuf: overlong varint"))
}

/// Appends fields to a message.
pub trait Put {
    fn put_varint(&mut self, number: u64, value: u64);
    /// Starts a field whose `len` bytes the caller appends next.
    fn put_header(&mut self, number: u64, len: usize);
    fn put_bytes(&mut self, number: u64, bytes: impl AsRef<[u8]>);
    /// Starts a body. The caller appends `len` bytes of message, then [`ENVELOPE_END`].
    fn put_envelope_start(&mut self, api_version: &str, kind: &str, len: usize);
}

impl Put for Vec<u8> {
    fn put_varint(&mut self, number: u64, value: u64) {
        write_varint(self, number << 3);
        write_varint(self, value);
    }

    fn put_header(&mut self, number: u64, len: usize) {
        write_varint(self, number << 3 | 2);
        write_varint(self, len as u64);
    }

    fn put_bytes(&mut self, number: u64, bytes: impl AsRef<[u8]>) {
        self.put_header(number, bytes.as_ref().len());
        self.extend_from_slice(bytes.as_ref());
    }

    fn put_envelope_start(&mut self, api_version: &str, kind: &str, len: usize) {
        self.extend_from_slice(MAGIC);
        self.put_header(1, field_len(api_version.len()) + field_len(kind.len()));
        self.put_bytes(1, api_version);
        self.put_bytes(2, kind);
        self.put_header(2, len);
    }
}

/// The encoded size of a field numbered below 16 that holds `len` bytes.
pub fn field_len(len: usize) -> usize {
    let tag_len = 1;
    // A varint holds seven bits in each byte.
    let prefix_len = (len | 1).ilog2() as usize / 7 + 1;
    tag_len + prefix_len + len
}

/// The encoded size of a body whose message has `len` bytes.
pub fn body_len(api_version: &str, kind: &str, len: usize) -> usize {
    let type_meta = field_len(api_version.len()) + field_len(kind.len());
    MAGIC.len() + field_len(type_meta) + field_len(len) + ENVELOPE_END.len()
}

fn write_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
