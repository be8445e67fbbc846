//! Writing lists, objects and events around stored bytes, as the apiserver would have.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{
    Revision,
    accept::{Encoding, Projection},
    event::EventType,
    object::Object,
    protobuf::{self, ENVELOPE_END, Put},
    schema::{Schema, TypeNames, WatchList},
    status::Status,
};

pub const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";
pub const BLUEPRINT: &str = "kubernetes.io/initial-events-list-blueprint";

const JSON_METADATA_START: &[u8] =
    br#"{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":"#;

/// How the JSON of a struct begins, up to its first own member.
pub fn type_prefix(types: TypeNames<'_>) -> String {
    format!(r#"{{"kind":"{}","apiVersion":"{}","#, types.kind, types.api_version)
}

fn type_prefix_len(types: TypeNames<'_>) -> usize {
    r#"{"kind":"","apiVersion":"","#.len() + types.kind.len() + types.api_version.len()
}

#[derive(Clone, Debug, Default)]
pub struct ListMeta {
    pub revision: Option<Revision>,
    pub continue_token: String,
    pub remaining: Option<usize>,
}

/// How much of each object is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Detail {
    pub projection: Projection,
    /// Only a rule asks for this.
    pub omits_managed_fields: bool,
}

impl Detail {
    pub const FULL: Self = Self { projection: Projection::Full, omits_managed_fields: false };
}

/// Writes one resource in one form.
#[derive(Clone, Copy, Debug)]
pub struct Renderer<'a> {
    pub schema: &'a Schema,
    pub detail: Detail,
}

impl Renderer<'_> {
    /// Appends an item of a list. In JSON, the caller writes the commas.
    pub fn item(self, out: &mut Vec<u8>, object: &Object) {
        let [item, metadata] =
            object.edited(self.schema.encoding, object.revision, self.detail.omits_managed_fields);
        if self.schema.encoding == Encoding::Protobuf {
            out.put_header(2, self.message_len(item.len(), metadata.len()));
        }
        self.message(out, &item, &metadata);
    }

    /// The number of bytes that [`Self::item`] appends.
    pub fn item_len(self, object: &Object) -> usize {
        let mut item = object.item().len();
        let mut metadata = object.metadata().len();
        if self.detail.omits_managed_fields {
            let kept = metadata - object.managed_fields_len();
            item -= self.nested_len(metadata) - self.nested_len(kept);
            metadata = kept;
        }
        self.nested_len(self.message_len(item, metadata))
    }

    /// What goes before and after `items_len` bytes of items.
    pub fn list_envelope(self, meta: &ListMeta, items_len: usize) -> (Vec<u8>, Vec<u8>) {
        let TypeNames { api_version, list_kind, .. } = self.types();
        let revision = meta.revision.map(|revision| revision.to_string()).unwrap_or_default();
        let token = &meta.continue_token;
        if self.schema.encoding == Encoding::Protobuf {
            let mut list_meta = Vec::new();
            let mut head = Vec::new();
            list_meta.put_bytes(1, "");
            list_meta.put_bytes(2, revision);
            list_meta.put_bytes(3, token);
            if let Some(remaining) = meta.remaining {
                list_meta.put_varint(4, remaining as u64);
            }
            let len = protobuf::field_len(list_meta.len()) + items_len;
            head.put_envelope_start(api_version, list_kind, len);
            head.put_bytes(1, list_meta);
            return (head, ENVELOPE_END.into());
        }
        let unstructured = self.schema.is_unstructured(self.detail.projection);
        let revision = meta.revision.map(|revision| format!(r#""resourceVersion":"{revision}""#));
        let token = (unstructured || !token.is_empty()).then(|| format!(r#""continue":"{token}""#));
        let remaining = meta.remaining.map(|count| format!(r#""remainingItemCount":{count}"#));
        let join =
            |members: [Option<String>; 3]| Vec::from_iter(members.into_iter().flatten()).join(",");
        let (head, tail) = if unstructured {
            let meta = join([token, remaining, revision]);
            (
                format!(r#"{{"apiVersion":"{api_version}","items":["#),
                format!(r#"],"kind":"{list_kind}","metadata":{{{meta}}}}}"#),
            )
        } else {
            let meta = join([revision, token, remaining]);
            let null = items_len == 0 && self.detail.projection == Projection::Metadata;
            let (open, close) = if null { ("null", "") } else { ("[", "]") };
            (
                format!(
                    r#"{{"kind":"{list_kind}","apiVersion":"{api_version}","metadata":{{{meta}}},"items":{open}"#
                ),
                format!("{close}}}"),
            )
        };
        (head.into(), (tail + "\n").into())
    }

    /// The answer to a GET.
    pub fn object(self, object: &Object) -> Vec<u8> {
        let mut out = Vec::new();
        self.typed(&mut out, object.item(), object.metadata());
        if self.schema.encoding == Encoding::Json {
            out.push(b'\n');
        }
        out
    }

    /// Appends an event that carries `object` under `revision`.
    pub fn event(
        self,
        out: &mut Vec<u8>,
        event_type: EventType,
        object: &Object,
        revision: Revision,
    ) {
        let [item, metadata] =
            object.edited(self.schema.encoding, revision, self.detail.omits_managed_fields);
        self.framed(out, event_type.name(), &item, &metadata);
    }

    pub fn bookmark(self, revision: Revision, ends_initial_events: bool) -> Vec<u8> {
        let mut annotations = Vec::new();
        if ends_initial_events {
            annotations.push((INITIAL_EVENTS_END, "true".to_owned()));
            if self.schema.watch_list == WatchList::ServedWithBlueprint {
                let (head, tail) = self.list_envelope(&ListMeta::default(), 0);
                annotations.push((BLUEPRINT, BASE64_STANDARD.encode([head, tail].concat())));
            }
        }
        let mut item = Vec::new();
        let mut metadata = Vec::new();
        let mut out = Vec::new();
        match self.schema.encoding {
            Encoding::Json => {
                let mut members = json!({ "resourceVersion": revision.to_string() });
                for (key, value) in annotations {
                    members["annotations"][key] = value.into();
                }
                metadata = members.to_string().into();
                let TypeNames { api_version, kind, .. } = self.types();
                let object = if self.schema.is_unstructured(self.detail.projection) {
                    json!({ "apiVersion": api_version, "kind": kind, "metadata": members })
                } else {
                    json!({ "metadata": members })
                };
                item = object.to_string().into();
            }
            Encoding::Protobuf => {
                metadata.put_bytes(6, revision.to_string());
                for (key, value) in annotations {
                    let mut entry = Vec::new();
                    entry.put_bytes(1, key);
                    entry.put_bytes(2, value);
                    metadata.put_bytes(12, entry);
                }
                item.put_bytes(1, &metadata);
            }
        }
        self.framed(&mut out, "BOOKMARK", &item, &metadata);
        out
    }

    pub fn error(self, status: &Status) -> Vec<u8> {
        let body = status.encode(self.schema.encoding);
        let mut out = Vec::new();
        self.frame(&mut out, "ERROR", body.len(), |out| out.extend_from_slice(&body));
        out
    }

    fn types(&self) -> TypeNames<'_> {
        self.schema.types(self.detail.projection)
    }

    fn message(self, out: &mut Vec<u8>, item: &[u8], metadata: &[u8]) {
        match (self.detail.projection, self.schema.encoding) {
            (Projection::Full, _) => out.extend_from_slice(item),
            (Projection::Metadata, Encoding::Protobuf) => out.put_bytes(1, metadata),
            (Projection::Metadata, Encoding::Json) => {
                out.extend_from_slice(JSON_METADATA_START);
                out.extend_from_slice(metadata);
                out.push(b'}');
            }
        }
    }

    fn message_len(self, item_len: usize, metadata_len: usize) -> usize {
        match (self.detail.projection, self.schema.encoding) {
            (Projection::Full, _) => item_len,
            (Projection::Metadata, Encoding::Protobuf) => protobuf::field_len(metadata_len),
            (Projection::Metadata, Encoding::Json) => JSON_METADATA_START.len() + metadata_len + 1,
        }
    }

    /// What a message of `len` bytes takes inside another. In JSON, names and commas are not counted.
    fn nested_len(self, len: usize) -> usize {
        match self.schema.encoding {
            Encoding::Json => len,
            Encoding::Protobuf => protobuf::field_len(len),
        }
    }

    /// Appends an event whose object is `item` with its type put back.
    fn framed(self, out: &mut Vec<u8>, event_type: &str, item: &[u8], metadata: &[u8]) {
        let len = self.typed_len(item.len(), metadata.len());
        self.frame(out, event_type, len, |out| self.typed(out, item, metadata));
    }

    /// Appends `item` with its type put back, as it stands outside a list.
    fn typed(self, out: &mut Vec<u8>, item: &[u8], metadata: &[u8]) {
        let types = self.types();
        if self.schema.encoding == Encoding::Protobuf {
            let len = self.message_len(item.len(), metadata.len());
            out.put_envelope_start(types.api_version, types.kind, len);
            self.message(out, item, metadata);
            out.extend_from_slice(ENVELOPE_END);
        } else if self.items_lack_their_type() {
            out.extend_from_slice(type_prefix(types).as_bytes());
            out.extend_from_slice(&item[1..]);
        } else {
            self.message(out, item, metadata);
        }
    }

    fn typed_len(self, item_len: usize, metadata_len: usize) -> usize {
        let types = self.types();
        let len = self.message_len(item_len, metadata_len);
        match self.schema.encoding {
            Encoding::Protobuf => protobuf::body_len(types.api_version, types.kind, len),
            Encoding::Json if self.items_lack_their_type() => type_prefix_len(types) + len - 1,
            Encoding::Json => len,
        }
    }

    fn items_lack_their_type(self) -> bool {
        self.detail.projection == Projection::Full && self.schema.resource.is_builtin()
    }

    /// Appends an event around the `len` bytes that `body` writes.
    fn frame(
        self,
        out: &mut Vec<u8>,
        event_type: &str,
        len: usize,
        body: impl FnOnce(&mut Vec<u8>),
    ) {
        out.reserve(len + r#"{"type":"MODIFIED","object":}\n"#.len());
        match self.schema.encoding {
            Encoding::Json => {
                out.extend_from_slice(br#"{"type":""#);
                out.extend_from_slice(event_type.as_bytes());
                out.extend_from_slice(br#"","object":"#);
                body(out);
                out.extend_from_slice(b"}\n");
            }
            Encoding::Protobuf => {
                let wrapper = protobuf::field_len(len);
                let frame = protobuf::field_len(event_type.len()) + protobuf::field_len(wrapper);
                out.extend_from_slice(&(frame as u32).to_be_bytes());
                out.put_bytes(1, event_type);
                out.put_header(2, wrapper);
                out.put_header(1, len);
                body(out);
            }
        }
    }
}
