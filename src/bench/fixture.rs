//! The namespace and the CRDs in which a benchmark runs, and the objects in them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::admin_client::AdminClient;
use super::progress;
use crate::{
    api::{accept::Encoding, resource::Resource},
    upstream::kubeconfig::Choice,
};

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// The plurals and kinds of the CRDs. Pools stay empty: Calico has few, but lists them often.
const CUSTOM: [(&str, &str); 2] = [("affinities", "Affinity"), ("pools", "Pool")];

/// A token must outlast the longest benchmark.
const TOKEN_LIFETIME: Duration = Duration::from_secs(4 * 3600);

/// Each object's name is this and its number, so a listing can be checked without being parsed.
pub const NAME_PREFIX: &str = "levee-object-";
pub const NAME_DIGITS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ObjectKind {
    /// 0.8 KB in JSON, shaped like Calico's block affinities
    Custom,
    /// 2.4 KB in protobuf, never scheduled
    Pods,
    /// Pods on made-up nodes; each agent selects its own node's
    NodePods,
}

impl ObjectKind {
    pub(super) fn encoding(self) -> Encoding {
        if self == Self::Custom { Encoding::Json } else { Encoding::Protobuf }
    }

    pub(super) fn accept(self) -> &'static str {
        if self == Self::Custom {
            "application/json"
        } else {
            "application/vnd.kubernetes.protobuf, */*"
        }
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Custom => "custom resources",
            Self::Pods => "pods",
            Self::NodePods => "per-node pods",
        }
    }
}

/// The objects of one kind that exist, numbered from 0.
#[derive(Clone, Debug)]
pub struct Population {
    pub kind: ObjectKind,
    pub count: usize,
    pub(super) resource: Resource,
    pub path: String,
    pub(super) updates: Updates,
}

/// How the objects are changed while they are watched.
#[derive(Clone, Copy, Debug)]
pub struct Updates {
    pub method: &'static Method,
    /// This is either empty or `/status`.
    pub subresource: &'static str,
    /// Makes the body for the object of this number. With PATCH, it is a merge patch.
    pub body: fn(usize) -> Value,
    /// Whether a rule skips these updates, so that a watcher must get none of them.
    pub are_skipped: bool,
}

impl Updates {
    pub const ANNOTATION: Self = Self {
        method: &Method::PATCH,
        subresource: "",
        body: |_| json!({ "metadata": { "annotations": { "update": format!("{:08x}", fastrand::u32(..)) } } }),
        are_skipped: false,
    };
}

impl Population {
    /// Built-in objects that the caller has made itself, under the names that [`name`] gives.
    pub fn existing(plural: &str, namespace: Option<&str>, count: usize) -> Self {
        let resource = Resource::new("", "v1", plural);
        Self {
            kind: ObjectKind::Pods,
            count,
            path: resource.path(namespace),
            resource,
            updates: Updates::ANNOTATION,
        }
    }

    pub fn updated_by(&self, updates: Updates) -> Self {
        Self { updates, ..self.clone() }
    }

    pub(super) fn object_path(&self, number: usize) -> String {
        format!("{}/{}", self.path, name(number))
    }
}

pub struct Fixture {
    pub(super) admin: Arc<AdminClient>,
    pub namespace: String,
    pub group: String,
    tokens: Vec<Arc<str>>,
    populations: Vec<Population>,
}

impl Fixture {
    /// Connects and chooses names. Nothing is created yet.
    pub async fn plan(kubeconfig: Option<PathBuf>, context: Option<String>) -> Result<Self> {
        let id: String = (0..6).map(|_| fastrand::lowercase()).collect();
        Ok(Self {
            admin: Arc::new(AdminClient::connect(&Choice { kubeconfig, context }).await?),
            namespace: format!("kube-levee-bench-{id}"),
            group: format!("{id}.bench.kube-levee.test"),
            tokens: Vec::new(),
            populations: Vec::new(),
        })
    }

    pub fn server(&self) -> String {
        self.admin.credentials.server.to_string()
    }

    pub fn crd_names(&self) -> [String; 2] {
        CUSTOM.map(|(plural, _)| format!("{plural}.{}", self.group))
    }

    pub(super) fn custom_path(&self, plural: &str) -> String {
        Resource::new(&self.group, "v1", plural).path(Some(&self.namespace))
    }

    pub(super) fn config_maps(&self) -> String {
        format!("/api/v1/namespaces/{}/configmaps", self.namespace)
    }

    /// The user that agents run as.
    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:agent", self.namespace)
    }

    pub async fn create(&self) -> Result<()> {
        let namespace = &self.namespace;
        let agent = json!({ "name": "agent" });
        let rules = json!([
            { "apiGroups": [self.group, ""], "resources": ["affinities", "pools", "pods"], "verbs": ["get", "list", "watch"] },
            { "apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch"] },
            { "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get"] },
        ]);
        let binding = json!({
            "metadata": agent,
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "agent" },
            "subjects": [{ "kind": "ServiceAccount", "name": "agent", "namespace": namespace }],
        });
        let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}");
        for (path, object) in [
            ("/api/v1/namespaces".into(), json!({ "metadata": { "name": namespace } })),
            (
                format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
                json!({ "metadata": agent }),
            ),
            (format!("{rbac}/roles"), json!({ "metadata": agent, "rules": rules })),
            (format!("{rbac}/rolebindings"), binding),
        ] {
            self.admin.call(Method::POST, &path, Some(&object)).await?;
        }
        for (plural, kind) in CUSTOM {
            self.define(plural, kind).await?;
        }
        Ok(())
    }

    async fn define(&self, plural: &str, kind: &str) -> Result<()> {
        let name = format!("{plural}.{}", self.group);
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        let crd = json!({ "metadata": { "name": name }, "spec": {
            "group": self.group, "scope": "Namespaced", "names": { "plural": plural, "kind": kind },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        }});
        self.admin.call(Method::POST, CRDS, Some(&crd)).await?;
        let path = format!("{}?resourceVersion=0", self.custom_path(plural));
        for _ in 0..300 {
            if self.admin.send(Method::GET, &path, None).await?.status == StatusCode::OK {
                return Ok(());
            }
            sleep(Duration::from_millis(100)).await;
        }
        bail!("the apiserver does not serve the new CRD {name}")
    }

    /// Deletes whatever [`Self::create`] got as far as making, and with it all that is inside.
    pub async fn remove(&self) -> Result<()> {
        let namespace = format!("/api/v1/namespaces/{}", self.namespace);
        // No kubelet would ever confirm the end of a pod on a made-up node.
        let pods = format!("{namespace}/pods?gracePeriodSeconds=0");
        // If the apiserver cannot be reached, the deletion of the namespace reports it.
        let _ = self.admin.send(Method::DELETE, &pods, None).await;
        let crds = self.crd_names().map(|name| format!("{CRDS}/{name}"));
        let mut left = Vec::new();
        for path in crds.into_iter().chain([namespace]) {
            let answer = self.admin.send(Method::DELETE, &path, None).await;
            let is_gone = answer.is_ok_and(|answer| {
                answer.status.is_success() || answer.status == StatusCode::NOT_FOUND
            });
            if !is_gone {
                left.push(path);
            }
        }
        anyhow::ensure!(
            left.is_empty(),
            "could not clean up; delete {} by hand",
            left.join(" and ")
        );
        Ok(())
    }

    /// Makes sure that there is a token for each of `count` agents.
    pub async fn issue_tokens(&mut self, count: usize) -> Result<()> {
        let missing = count.saturating_sub(self.tokens.len());
        let bar = progress("setup", "issuing tokens", missing);
        let issue = async |_| {
            let token = self.admin.token(&self.namespace, "agent", TOKEN_LIFETIME).await?;
            bar.inc(1);
            anyhow::Ok(token)
        };
        let tokens: Vec<_> = stream::iter(0..missing).map(issue).buffered(16).try_collect().await?;
        self.tokens.extend(tokens.into_iter().map(Into::into));
        Ok(())
    }

    /// The name under which [`Self::issue_tokens`] was released.
    #[deprecated = "use `issue_tokens`"]
    pub async fn enlist(&mut self, count: usize) -> Result<()> {
        self.issue_tokens(count).await
    }

    pub(super) fn tokens(&self, count: usize) -> Result<&[Arc<str>]> {
        self.tokens
            .get(..count)
            .ok_or_else(|| anyhow::anyhow!("fewer than {count} agents have tokens"))
    }

    /// Makes sure that there are at least `count` objects of a kind.
    pub async fn populate(&mut self, kind: ObjectKind, count: usize) -> Result<Population> {
        let resource = self.resource(kind);
        let existing = self.populations.iter().rfind(|population| population.resource == resource);
        anyhow::ensure!(
            existing.is_none_or(|existing| existing.kind == kind),
            "one run can have only one kind of pods"
        );
        let have = existing.map_or(0, |existing| existing.count);
        let population = Population {
            kind,
            count: count.max(have),
            path: resource.path(Some(&self.namespace)),
            resource,
            updates: Updates::ANNOTATION,
        };
        let bar = progress("setup", "creating objects", population.count - have);
        let create = async |number| {
            let object = if kind == ObjectKind::Custom {
                self.affinity(&name(number), number)
            } else {
                pod(kind, number)
            };
            self.admin.call(Method::POST, &population.path, Some(&object)).await?;
            bar.inc(1);
            anyhow::Ok(())
        };
        stream::iter(have..count).map(create).buffer_unordered(16).try_collect::<()>().await?;
        self.populations.push(population.clone());
        Ok(population)
    }

    fn resource(&self, kind: ObjectKind) -> Resource {
        if kind == ObjectKind::Custom {
            Resource::new(&self.group, "v1", "affinities")
        } else {
            Resource::new("", "v1", "pods")
        }
    }

    fn affinity(&self, name: &str, number: usize) -> Value {
        let cidr =
            format!("10.{}.{}.{}/26", number >> 10 & 255, number >> 2 & 255, (number & 3) << 6);
        json!({
            "apiVersion": format!("{}/v1", self.group), "kind": "Affinity",
            "metadata": { "name": name, "labels": { "host": node(number) }, "annotations": { "update": "0" } },
            "spec": { "cidr": cidr, "node": node(number), "state": "confirmed", "deleted": "false" },
        })
    }
}

pub fn name(number: usize) -> String {
    format!("{NAME_PREFIX}{number:0NAME_DIGITS$}")
}

pub fn node(number: usize) -> String {
    format!("levee-node-{number}")
}

fn pod(kind: ObjectKind, number: usize) -> Value {
    let variable = |i| json!({ "name": format!("SETTING_{i}"), "value": format!("{:016x}", fastrand::u64(..)) });
    json!({
        "metadata": { "name": name(number), "labels": { "app": format!("app-{}", number % 50) }, "annotations": { "update": "0" } },
        "spec": {
            "nodeName": if kind == ObjectKind::NodePods { node(number) } else { String::new() },
            "schedulerName": "none",
            "serviceAccountName": "agent",
            "automountServiceAccountToken": false,
            "containers": [{ "name": "main", "image": "example.test/never-pulled:1", "env": Vec::from_iter((0..14).map(variable)) }],
        },
    })
}
