//! An object as upstream encoded it, with the few values that selectors need.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{
    Malformed, Revision,
    accept::Encoding,
    json::{self, Members},
    parse_revision,
    protobuf::{self, Put, Value},
    schema::{Field, Schema},
    selector::Attribute,
};

/// `namespace/name`, or `name`. Lists are ordered by these bytes.
pub type Key = Arc<str>;

/// client-go's limit for one event.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;

/// What an object costs beyond its bytes and spans: four allocations, a slot in the store, and one in its
/// last outline.
const OVERHEAD: usize = 208;

#[derive(Debug)]
pub struct Object {
    pub key: Key,
    pub revision: Revision,
    /// Unique in this process. A revision is not: a CRD's new default changes an object's bytes
    /// and leaves its revision alone.
    pub serial: u64,
    /// A fixed, well-mixed function of the key.
    pub key_hash: u32,
    item_len: u32,
    field_count: u32,
    /// The list item, then any values that it does not hold literally.
    bytes: Box<[u8]>,
    metadata: Span,
    /// The part of the metadata that goes if `managedFields` does.
    managed_fields: Span,
    /// The uid, each field of the schema, then each label's key and value.
    spans: Box<[Span]>,
}

impl Object {
    /// Reads an object in the form that it has as an item of a list.
    pub fn parse(schema: &Schema, item: &[u8]) -> Result<Self, Malformed> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);

        if item.len() > MAX_OBJECT_BYTES {
            return Err(Malformed("object: too large"));
        }
        let scan = match schema.encoding {
            Encoding::Json => Scan::json(&schema.fields, json::utf8(item)?)?,
            Encoding::Protobuf => Scan::protobuf(&schema.fields, item)?,
        };
        let key = scan.key(schema.namespaced)?;
        let mut tail = Vec::new();
        let mut locate = |value: &[u8]| {
            Span::new(range_in(item, value).unwrap_or_else(|| {
                let start = item.len() + tail.len();
                tail.extend_from_slice(value);
                start..start + value.len()
            }))
        };
        Ok(Self {
            revision: parse_revision(&scan.revision)
                .ok_or(Malformed("object: no resourceVersion"))?,
            serial: SERIALS.fetch_add(1, Ordering::Relaxed),
            key_hash: crc32fast::hash(key.as_bytes()).wrapping_mul(0x9e37_79b1),
            key,
            item_len: item.len() as u32,
            field_count: schema.fields.len() as u32,
            metadata: locate(scan.metadata),
            managed_fields: Span::new(scan.managed_fields),
            spans: scan.values.iter().map(|value| locate(value)).collect(),
            bytes: [item, &tail].concat().into(),
        })
    }

    pub fn item(&self) -> &[u8] {
        &self.bytes[..self.item_len as usize]
    }

    /// The encoded `ObjectMeta`.
    pub fn metadata(&self) -> &[u8] {
        self.at(self.metadata)
    }

    pub fn uid(&self) -> &[u8] {
        self.at(self.spans[0])
    }

    pub fn name(&self) -> &str {
        self.key.split_once('/').map_or(&self.key, |(_, name)| name)
    }

    pub fn namespace(&self) -> &str {
        self.key.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.spans[1..=self.field_count as usize].iter().map(|span| self.at(*span))
    }

    pub fn labels(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let (pairs, _) = self.spans[1 + self.field_count as usize..].as_chunks();
        pairs.iter().map(|[key, value]| (self.at(*key), self.at(*value)))
    }

    pub fn value(&self, attribute: &Attribute) -> Option<&[u8]> {
        match attribute {
            Attribute::Name => Some(self.name().as_bytes()),
            Attribute::Namespace => Some(self.namespace().as_bytes()),
            Attribute::Field(position) => self.fields().nth(*position),
            Attribute::Label(wanted) => {
                self.labels().find(|(key, _)| *key == wanted.as_bytes()).map(|(_, value)| value)
            }
        }
    }

    /// The memory that the object takes.
    pub fn weight(&self) -> usize {
        self.bytes.len() + self.key.len() + size_of_val(&*self.spans) + OVERHEAD
    }

    /// The item and its metadata under `revision`, which differs in a DELETED event, and perhaps less
    /// `managedFields`.
    pub fn edited(
        &self,
        encoding: Encoding,
        revision: Revision,
        omits_managed_fields: bool,
    ) -> [Cow<'_, [u8]>; 2] {
        let item = self.item();
        let old = self.metadata();
        let mut new = Cow::Borrowed(old);
        if omits_managed_fields && self.managed_fields_len() > 0 {
            new.to_mut()
                .drain(self.managed_fields.start as usize..self.managed_fields.end as usize);
        }
        if revision != self.revision {
            new = restamped(encoding, &new, revision).map_or(new, Cow::Owned);
        }
        let edited = match (&new, encoding) {
            (Cow::Borrowed(_), _) => None,
            (_, Encoding::Json) => splice(item, old, &new),
            (_, Encoding::Protobuf) => replace_field(item, 1, &new),
        };
        [edited.map_or(item.into(), Cow::Owned), new]
    }

    pub fn managed_fields_len(&self) -> usize {
        (self.managed_fields.end - self.managed_fields.start) as usize
    }

    fn at(&self, span: Span) -> &[u8] {
        &self.bytes[span.start as usize..span.end as usize]
    }
}

/// An object equals only itself: the same bytes parsed twice are two objects.
impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

#[derive(Clone, Copy, Debug)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    fn new(range: Range<usize>) -> Self {
        Self { start: range.start as u32, end: range.end as u32 }
    }
}

/// Where `part` lies in `whole`, if it was borrowed from it.
fn range_in(whole: &[u8], part: &[u8]) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    (start + part.len() <= whole.len()).then(|| start..start + part.len())
}

fn restamped(encoding: Encoding, metadata: &[u8], revision: Revision) -> Option<Vec<u8>> {
    match encoding {
        Encoding::Json => {
            let stamp = Members::parse(json::utf8(metadata).ok()?).ok()?.get("resourceVersion")?;
            splice(metadata, stamp.as_bytes(), format!("\"{revision}\"").as_bytes())
        }
        Encoding::Protobuf => replace_field(metadata, 6, revision.to_string().as_bytes()),
    }
}

/// Where the member `key` of a JSON object is, from the end of the member before it.
fn member_with_its_comma(object: &[u8], members: &Members<'_>, key: &str) -> Option<Range<usize>> {
    let at = members.all.iter().position(|member| member.name == key)?;
    let end_of = |at: usize| Some(range_in(object, members.all[at].value.as_bytes())?.end);
    match at.checked_sub(1) {
        Some(before) => Some(end_of(before)?..end_of(at)?),
        // The first member goes with the comma that follows it.
        None => {
            let end = end_of(at)?;
            let comma = end + memchr::memchr(b',', &object[end..])?;
            Some(1..comma + 1)
        }
    }
}

fn splice(whole: &[u8], old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let range = range_in(whole, old)?;
    Some([&whole[..range.start], new, &whole[range.end..]].concat())
}

fn replace_field(message: &[u8], number: u64, value: &[u8]) -> Option<Vec<u8>> {
    let old = protobuf::fields(message).flatten().find(|field| field.number == number)?;
    let mut new = Vec::new();
    new.put_bytes(number, value);
    splice(message, old.encoded, &new)
}

/// The values found in one item.
struct Scan<'a> {
    metadata: &'a [u8],
    /// Within the metadata.
    managed_fields: Range<usize>,
    name: Cow<'a, [u8]>,
    namespace: Cow<'a, [u8]>,
    revision: Cow<'a, [u8]>,
    /// In the order of [`Object::spans`].
    values: Vec<Cow<'a, [u8]>>,
}

impl<'a> Scan<'a> {
    fn json(fields: &[Field], item: &'a str) -> Result<Self, Malformed> {
        let bytes = |text: Cow<'a, str>| match text {
            Cow::Borrowed(text) => Cow::Borrowed(text.as_bytes()),
            Cow::Owned(text) => Cow::Owned(text.into_bytes()),
        };
        // Rendering splices after the first byte.
        if !item.starts_with('{') {
            return Err(Malformed("JSON: not an object"));
        }
        let root = Members::parse(item)?;
        let encoded = root.get("metadata").ok_or(Malformed("object: no metadata"))?;
        let metadata = Members::parse(encoded)?;
        let mut values = vec![bytes(metadata.text("uid")?)];
        // Neighbouring fields share a parent, such as `spec`, which is scanned once.
        let mut parent_path: &[String] = &[];
        let mut parent = Members::default();
        for field in fields {
            let value = match field.json_path.as_slice() {
                [] => None,
                [key] => root.get(key),
                [path @ .., key] => {
                    if parent_path != path {
                        parent_path = path;
                        parent = descend(&root, path);
                    }
                    parent.get(key)
                }
            };
            values.push(bytes(match value {
                Some(value) if value.starts_with('"') => json::text(value)?,
                value => Cow::Borrowed(value.unwrap_or(field.zero)),
            }));
        }
        for label in metadata.object("labels")?.all {
            values.extend([bytes(label.name), bytes(json::text(label.value)?)]);
        }
        Ok(Self {
            metadata: encoded.as_bytes(),
            managed_fields: member_with_its_comma(encoded.as_bytes(), &metadata, "managedFields")
                .unwrap_or_default(),
            name: bytes(metadata.text("name")?),
            namespace: bytes(metadata.text("namespace")?),
            revision: bytes(metadata.text("resourceVersion")?),
            values,
        })
    }

    fn protobuf(fields: &[Field], item: &'a [u8]) -> Result<Self, Malformed> {
        let metadata = protobuf::bytes(item, &[1])?;
        let string = |message, number| protobuf::bytes(message, &[number]).map(Cow::Borrowed);
        let mut values = vec![string(metadata, 5)?];
        for field in fields {
            let path = &field.protobuf_path;
            let found = if path.is_empty() { None } else { protobuf::find(item, path)? };
            values.push(match found {
                Some(Value::Bytes(value)) => value.into(),
                Some(Value::Varint(1..)) if field.zero == "false" => b"true".into(),
                Some(Value::Varint(n @ 1..)) => n.cast_signed().to_string().into_bytes().into(),
                _ => field.zero.as_bytes().into(),
            });
        }
        let mut managed_fields = 0..0;
        let mut at = 0;
        for field in protobuf::fields(metadata) {
            let field = field?;
            let range = at..at + field.encoded.len();
            at = range.end;
            match (field.number, field.value) {
                (11, Value::Bytes(label)) => values.extend([string(label, 1)?, string(label, 2)?]),
                // Go writes the entries of a list one after another.
                (17, _) if managed_fields.end == range.start => managed_fields.end = range.end,
                (17, _) => managed_fields = range,
                _ => {}
            }
        }
        Ok(Self {
            metadata,
            managed_fields,
            name: string(metadata, 1)?,
            namespace: string(metadata, 3)?,
            revision: string(metadata, 6)?,
            values,
        })
    }

    fn key(&self, namespaced: bool) -> Result<Key, Malformed> {
        let namespace = json::utf8(&self.namespace)?;
        let name = json::utf8(&self.name)?;
        let legal = |part: &str| !part.is_empty() && !part.contains('/');
        if !legal(name) || (namespaced && !legal(namespace)) {
            return Err(Malformed("object: bad name or namespace"));
        }
        Ok(if namespaced { format!("{namespace}/{name}").into() } else { name.into() })
    }
}

/// The object at `path`, or an empty one: stored data may predate a CRD's schema.
fn descend<'a>(root: &Members<'a>, path: &[String]) -> Members<'a> {
    let mut members = None;
    for key in path {
        members = Some(members.as_ref().unwrap_or(root).object(key).unwrap_or_default());
    }
    members.unwrap_or_default()
}
