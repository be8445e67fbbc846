//! A JSON patch, built one change at a time.
//!
//! A pod may have fields that are newer than our types. So a patch names each value that it
//! changes, and never sends back a part of the pod as we have parsed it.

use std::collections::BTreeMap;

use json_patch::{AddOperation, Patch, PatchOperation, RemoveOperation, jsonptr::PointerBuf};
use serde_json::{Value, json};

#[derive(Default)]
pub struct Edits(Vec<PatchOperation>);

impl Edits {
    /// Sets a key, or inserts into a list. The steps of `path` are separated by `/`.
    pub fn add(&mut self, path: &str, value: impl Into<Value>) {
        self.add_at(PointerBuf::from_tokens(path.split('/')), value.into());
    }

    pub fn remove(&mut self, path: &str) {
        let path = PointerBuf::from_tokens(path.split('/'));
        self.0.push(PatchOperation::Remove(RemoveOperation { path }));
    }

    /// Sets one of the `labels` or `annotations`, which are now `existing`.
    pub fn set_metadata(
        &mut self,
        field: &str,
        existing: &Option<BTreeMap<String, String>>,
        key: &str,
        value: &str,
    ) {
        if existing.is_none() {
            self.add(&format!("metadata/{field}"), json!({}));
        }
        self.add_at(PointerBuf::from_tokens(["metadata", field, key]), value.into());
    }

    /// The pod must have annotations by now.
    pub fn add_annotation(&mut self, key: &str, value: &str) {
        self.add_at(PointerBuf::from_tokens(["metadata", "annotations", key]), value.into());
    }

    pub fn into_patch(self) -> Patch {
        Patch(self.0)
    }

    fn add_at(&mut self, path: PointerBuf, value: Value) {
        self.0.push(PatchOperation::Add(AddOperation { path, value }));
    }
}
