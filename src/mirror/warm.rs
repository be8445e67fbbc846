//! Mirrors that start before anyone asks for them.

use std::{collections::HashSet, str::FromStr};

use http::StatusCode;
use serde_json::Value;

use super::{discovery::ResourceList, key::MirrorKey};
use crate::{
    api::{
        accept::Encoding,
        resource::{Pattern, Resource},
    },
    upstream::Answer,
};

/// A pattern, and after a colon the encoding that agents will ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warm {
    pub pattern: Pattern,
    encoding: Option<Encoding>,
}

impl FromStr for Warm {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (pattern, encoding) = match text.split_once(':') {
            None => (text, None),
            Some((pattern, "json")) => (pattern, Some(Encoding::Json)),
            Some((pattern, "protobuf")) => (pattern, Some(Encoding::Protobuf)),
            Some(_) => return Err("after the colon, write `json` or `protobuf`"),
        };
        if pattern == "*" {
            return Err("name a resource or a group, such as `pods` or `*.cilium.io`");
        }
        Ok(Self { pattern: pattern.parse()?, encoding })
    }
}

impl Warm {
    /// The mirrors that the pattern names, each in its group's most preferred version that has it.
    /// `None` if upstream could not say.
    pub async fn resolve<F: Future<Output = Option<Answer>>>(
        &self,
        fetch: impl Fn(String) -> F,
    ) -> Option<Vec<MirrorKey>> {
        let get = async |path: &str| {
            let answer = fetch(path.into()).await?;
            // An aggregated API that is down gives 503, and we would never mirror it anyway.
            let settled = matches!(
                answer.status,
                StatusCode::OK | StatusCode::NOT_FOUND | StatusCode::SERVICE_UNAVAILABLE
            );
            settled.then(|| answer.json())
        };
        let group = &self.pattern.group;
        let versions = match group.as_str() {
            "" => vec![Value::from("v1")],
            group => {
                let document = get(&format!("/apis/{group}")).await?;
                document["versions"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|v| v["version"].clone())
                    .collect()
            }
        };
        let mut keys = Vec::new();
        let mut seen = HashSet::new();
        for version in versions.iter().filter_map(Value::as_str) {
            let document = get(&Resource::new(group, version, "").discovery_path()).await?;
            let list: ResourceList = serde_json::from_value(document).unwrap_or_default();
            for info in list.resources {
                let is_named =
                    self.pattern.plural.as_ref().is_none_or(|plural| *plural == info.name);
                if is_named && info.is_watchable() && seen.insert(info.name.clone()) {
                    let resource = Resource::new(group, version, &info.name);
                    let usual =
                        if resource.is_builtin() { Encoding::Protobuf } else { Encoding::Json };
                    keys.push(MirrorKey { resource, encoding: self.encoding.unwrap_or(usual) });
                }
            }
        }
        Some(keys)
    }
}
