//! How the scripted apiserver encodes lists and events.

use serde_json::json;

use super::etcd::Write;
use crate::api::{
    Revision,
    accept::Encoding,
    protobuf::{ENVELOPE_END, Put},
    render::INITIAL_EVENTS_END,
    status::Status,
};

/// An object of this name has 600 KB, which makes its collection dear to read.
pub const BIG: &str = "big";

const PARTIAL: &str = "PartialObjectMetadata";

/// Nodes are built in. Every other resource is a custom one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// With the apiserver's build.
    Builtin(u32),
    Custom,
    /// What a witness or a verification asks for.
    ProtobufMetadata,
}

/// Each object has its own name as its label `host`.
fn metadata(write: &Write) -> String {
    let Write { name, uid, revision, .. } = write;
    let padding = "x".repeat(if name == BIG { 600_000 } else { 0 });
    format!(
        r#"{{"name":"{name}","uid":"{uid}","resourceVersion":"{revision}","labels":{{"host":"{name}"}},"annotations":{{"padding":"{padding}"}}}}"#
    )
}

impl Shape {
    pub fn list(self, objects: &[Write], revision: Revision) -> Vec<u8> {
        if self == Self::ProtobufMetadata {
            let mut list = Vec::new();
            let mut list_metadata = Vec::new();
            list_metadata.put_bytes(2, revision.to_string());
            list.put_bytes(1, list_metadata);
            objects.iter().for_each(|write| {
                list.put_bytes(2, partial(&write.name, write.uid, write.revision))
            });
            return enveloped("PartialObjectMetadataList", list);
        }
        let item = |write| match self {
            Self::Builtin(build) => {
                format!(r#"{{"metadata":{},"build":{build}}}"#, metadata(write))
            }
            _ => self.object(&metadata(write)),
        };
        let items = Vec::from_iter(objects.iter().map(item)).join(",");
        let (api_version, kind) = self.names();
        format!(
            r#"{{"apiVersion":"{api_version}","items":[{items}],"kind":"{kind}List","metadata":{{"continue":"","resourceVersion":"{revision}"}}}}"#
        ).into()
    }

    pub fn get(self, write: &Write) -> String {
        self.object(&metadata(write))
    }

    pub fn event(self, name: &str, write: &Write) -> Vec<u8> {
        match self {
            Self::ProtobufMetadata => {
                frame(name, enveloped(PARTIAL, partial(&write.name, write.uid, write.revision)))
            }
            _ => line(name, &self.object(&metadata(write))),
        }
    }

    pub fn bookmark(self, revision: Revision, ends_initial_events: bool) -> Vec<u8> {
        if self == Self::ProtobufMetadata {
            return frame("BOOKMARK", enveloped(PARTIAL, partial("", 0, revision)));
        }
        let mut metadata = json!({ "resourceVersion": revision.to_string() });
        if ends_initial_events {
            metadata["annotations"] = json!({ INITIAL_EVENTS_END: "true" });
        }
        line("BOOKMARK", &self.object(&metadata.to_string()))
    }

    pub fn error(self, status: &Status) -> Vec<u8> {
        match self {
            Self::ProtobufMetadata => frame("ERROR", status.encode(Encoding::Protobuf)),
            _ => line("ERROR", str::from_utf8(&status.encode(Encoding::Json)).unwrap()),
        }
    }

    fn names(self) -> (&'static str, &'static str) {
        if matches!(self, Self::Builtin(_)) { ("v1", "Node") } else { ("a.test/v1", "Widget") }
    }

    fn object(self, metadata: &str) -> String {
        let (api_version, kind) = self.names();
        match self {
            Self::Builtin(build) => {
                format!(
                    r#"{{"kind":"{kind}","apiVersion":"{api_version}","metadata":{metadata},"build":{build}}}"#
                )
            }
            _ => {
                format!(r#"{{"apiVersion":"{api_version}","kind":"{kind}","metadata":{metadata}}}"#)
            }
        }
    }
}

fn line(name: &str, object: &str) -> Vec<u8> {
    format!("{{\"type\":\"{name}\",\"object\":{object}}}\n").into()
}

fn partial(name: &str, uid: Revision, revision: Revision) -> Vec<u8> {
    let mut metadata = Vec::new();
    let mut object = Vec::new();
    metadata.put_bytes(1, name);
    metadata.put_bytes(5, uid.to_string());
    metadata.put_bytes(6, revision.to_string());
    object.put_bytes(1, metadata);
    object
}

fn enveloped(kind: &str, message: Vec<u8>) -> Vec<u8> {
    let mut start = Vec::new();
    start.put_envelope_start("meta.k8s.io/v1", kind, message.len());
    [&start, &message, ENVELOPE_END].concat()
}

fn frame(name: &str, body: Vec<u8>) -> Vec<u8> {
    let mut wrapper = Vec::new();
    let mut event = Vec::new();
    wrapper.put_bytes(1, body);
    event.put_bytes(1, name);
    event.put_bytes(2, wrapper);
    [&(event.len() as u32).to_be_bytes()[..], &event].concat()
}
