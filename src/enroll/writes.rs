//! Writing the objects that `enroll` publishes.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use serde::Serialize;
use tracing::info;

use super::{
    Installation,
    installation::Namespaced,
    names::{BUNDLE, PUBLISHED},
};
use crate::upstream::client::OrCannot;

pub struct Writes<'a> {
    pub installation: &'a Installation,
    /// Not during a give-back, which is about to delete all that we make.
    pub may_create: bool,
}

impl Writes<'_> {
    /// Puts the CAs that enrolled pods trust into a namespace, if that exists.
    pub async fn publish_bundle(&self, namespace: &str, bundle: &str) -> Result<()> {
        // Ours holds more, and only the round that knows all of it may write it.
        if namespace == self.installation.namespace {
            return Ok(());
        }
        let namespaces = Api::<Namespace>::all(self.installation.client.clone());
        let found = namespaces.get_opt(namespace).await.or_cannot("read a namespace")?;
        if found.is_none_or(|found| found.metadata.deletion_timestamp.is_some()) {
            return Ok(());
        }
        let old = self.installation.published_in(namespace).await?;
        self.write_config_map(namespace, old, [(BUNDLE, bundle.to_owned())]).await
    }

    pub async fn write_config_map(
        &self,
        namespace: &str,
        old: Option<ConfigMap>,
        data: impl IntoIterator<Item = (&str, String)>,
    ) -> Result<()> {
        let mut new = old.clone().unwrap_or_else(|| ConfigMap {
            metadata: self.metadata(&self.installation.named("relay")),
            ..ConfigMap::default()
        });
        new.data = Some(data.into_iter().map(|(key, value)| (key.into(), value)).collect());
        self.write(namespace, old, new).await
    }

    pub fn metadata(&self, name: &str) -> ObjectMeta {
        let labels = BTreeMap::from([(PUBLISHED.into(), self.installation.name.clone())]);
        ObjectMeta { name: Some(name.into()), labels: Some(labels), ..ObjectMeta::default() }
    }

    /// `new` is made from `old`, so the write fails if somebody has changed the object since.
    pub async fn write<K>(&self, namespace: &str, old: Option<K>, new: K) -> Result<()>
    where
        K: Namespaced + PartialEq + Serialize,
    {
        let api = self.installation.api_in::<K>(namespace);
        let name = new.name_any();
        let written = match old {
            Some(old) if old != new => api.replace(&name, &PostParams::default(), &new).await,
            None if self.may_create => api.create(&PostParams::default(), &new).await,
            _ => return Ok(()),
        };
        let kind = K::kind(&());
        written.or_cannot(format!("write the {kind} {namespace}/{name}"))?;
        info!(%kind, namespace, name, "published");
        Ok(())
    }
}
