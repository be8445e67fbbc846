//! Mirrors that start before anyone asks for them.

use std::{
    collections::HashSet,
    str::FromStr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::sleep;
use tracing::warn;

use super::{MirrorKey, Mirrors, discovery::ResourceList};
use crate::{
    api::{
        accept::Encoding,
        resource::{Pattern, Resource},
    },
    upstream::{Answer, Health},
};

/// CRDs can appear after we start.
const REDISCOVERY_INTERVAL: Duration = Duration::from_secs(60);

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
            // 503 is an aggregated API that is down, and never to be mirrored anyway.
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
            for info in
                serde_json::from_value::<ResourceList>(document).unwrap_or_default().resources
            {
                let named = self.pattern.plural.as_ref().is_none_or(|plural| *plural == info.name);
                if named && info.is_watchable() && seen.insert(info.name.clone()) {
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

impl Mirrors {
    pub(super) async fn keep_warm(self: &Arc<Self>) {
        loop {
            self.upstream.endpoints.until(Health::Up).await;
            let pause = match self.warm_once().await {
                Some(()) => REDISCOVERY_INTERVAL,
                None => Duration::from_secs(1),
            };
            sleep(pause).await;
        }
    }

    async fn warm_once(self: &Arc<Self>) -> Option<()> {
        let mut pinned = Vec::new();
        for warm in &self.settings.warm {
            let keys = warm
                .resolve(
                    |path| async move { self.upstream.ask(Method::GET, &path, None).await.ok() },
                )
                .await?;
            if keys.is_empty() && !self.is_warm() {
                warn!(pattern = %warm.pattern, "upstream has no such resource to warm yet");
            }
            let allowed = keys.iter().filter(|key| self.settings.policy.allows(&key.resource));
            pinned.extend(allowed.filter_map(|key| self.start(key, None)));
        }
        for mirror in self.all() {
            mirror.pinned.store(pinned.iter().any(|other| Arc::ptr_eq(other, &mirror)), Relaxed);
        }
        for mirror in pinned {
            mirror.filled().await;
        }
        self.warmed.store(true, Relaxed);
        Some(())
    }
}
