//! How one upstream serves one resource in one encoding.

use http::HeaderValue;

use super::{
    accept::{Encoding, Projection},
    resource::Resource,
};

/// Everything needed to read a mirror's objects and to write them as upstream would.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema {
    pub resource: Resource,
    pub encoding: Encoding,
    /// The type of the stored objects.
    pub types: Types,
    pub namespaced: bool,
    pub fields: Vec<Field>,
    pub watch_list: WatchList,
    /// The `Warning` headers of a list, such as a notice of deprecation.
    pub warnings: Vec<HeaderValue>,
}

impl Schema {
    pub fn types(&self, projection: Projection) -> TypeNames<'_> {
        match projection {
            Projection::Full => TypeNames {
                api_version: &self.types.api_version,
                kind: &self.types.kind,
                list_kind: &self.types.list_kind,
            },
            Projection::Metadata => TypeNames::METADATA,
        }
    }

    /// The same resource as metadata in protobuf, which every resource has and which costs least.
    pub fn of_metadata(&self) -> Self {
        let TypeNames { api_version, kind, list_kind } = TypeNames::METADATA;
        let types = Types {
            api_version: api_version.into(),
            kind: kind.into(),
            list_kind: list_kind.into(),
        };
        Self { encoding: Encoding::Protobuf, types, fields: Vec::new(), ..self.clone() }
    }

    /// Whether a watcher of one could go on with the other, as after an upgrade of the apiserver.
    pub fn has_same_objects(&self, other: &Self) -> bool {
        self.types == other.types && self.namespaced == other.namespaced
    }

    /// Whether JSON is written from a map, with sorted keys and a type in every item, as it is
    /// for custom resources. Built-ins are written from structs.
    pub fn is_unstructured(&self, projection: Projection) -> bool {
        projection == Projection::Full && !self.resource.is_builtin()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Types {
    pub api_version: String,
    pub kind: String,
    pub list_kind: String,
}

#[derive(Clone, Copy, Debug)]
pub struct TypeNames<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub list_kind: &'a str,
}

impl TypeNames<'_> {
    pub const METADATA: Self = Self {
        api_version: "meta.k8s.io/v1",
        kind: "PartialObjectMetadata",
        list_kind: "PartialObjectMetadataList",
    };
}

/// Upstream's support for `sendInitialEvents`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchList {
    Refused,
    Served,
    /// As in 1.32, where the end bookmark also carries an empty list.
    ServedWithBlueprint,
}

/// A field that selectors may name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub label: String,
    pub json_path: Vec<String>,
    pub protobuf_path: Vec<u64>,
    /// The value of an absent field. `false` also marks a boolean, which protobuf does not.
    pub zero: &'static str,
}

impl Field {
    pub fn new(label: &str, json_path: &str, protobuf_path: &[u64]) -> Self {
        Self {
            label: label.into(),
            json_path: json_path.split_terminator('.').map(Into::into).collect(),
            protobuf_path: protobuf_path.into(),
            zero: "",
        }
    }

    pub fn or(self, zero: &'static str) -> Self {
        Self { zero, ..self }
    }
}
