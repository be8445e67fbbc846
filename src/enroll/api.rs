//! Reading and writing objects as JSON, on whichever apiserver answers.

use std::sync::Arc;

use anyhow::{Result, ensure};
use http::{Method, StatusCode};
use serde_json::Value;

use crate::upstream::{self, Credentials, OwnClient, TlsOverTcp, Upstream};

#[derive(Clone)]
pub struct Api(OwnClient);

impl Api {
    /// The kubeconfig's server is tried as well as those that the settings name.
    pub fn connect(mut settings: upstream::Settings) -> Result<Self> {
        let credentials = Credentials::load(&settings.source)?;
        settings.urls.push(credentials.server.clone());
        let upstream = Upstream::new(settings, credentials, Arc::new(TlsOverTcp));
        tokio::spawn(upstream.clone().run());
        Ok(Self(upstream.own))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        self.send(Method::GET, path, None).await
    }

    pub async fn list(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<Value>> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let list = self.get(&format!("{path}?{query}")).await?;
        Ok(list
            .and_then(|mut list| list["items"].as_array_mut().map(std::mem::take))
            .unwrap_or_default())
    }

    /// `None` if there is no such object. A request may be sent twice, so a write must name the
    /// revision or the uid that it expects.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>> {
        let answer = self.0.ask(method.clone(), path, body).await?;
        if answer.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(answer.status.is_success(), "{method} {path}: {}", answer.describe());
        Ok(Some(answer.json()))
    }
}

/// The elements of an array that may be absent.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> + Clone {
    array.as_array().into_iter().flatten()
}

/// A string that may be absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// For a pod or a node.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"])
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// The name of the DaemonSet that controls a pod.
pub fn daemon_set_of(pod: &Value) -> Option<&str> {
    let controller =
        items(&pod["metadata"]["ownerReferences"]).find(|owner| owner["controller"] == true)?;
    (controller["apiVersion"] == "apps/v1" && controller["kind"] == "DaemonSet")
        .then(|| text(&controller["name"]))
}

/// The path of an object of the core group, or with an empty name, of their collection.
pub fn core_path(namespace: &str, plural: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{plural}/{name}").trim_end_matches('/').into()
}

pub fn daemon_set_path(namespace: &str, name: &str) -> String {
    format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")
}
