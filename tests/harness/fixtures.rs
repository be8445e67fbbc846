//! Things to put in a cluster.

use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{Client, ControlPlane, until};

pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// The accounts in this namespace have the rights that a proxy needs.
pub const PROXIES: &str = "levee";

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{:04}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn revision(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

pub fn named(name: &str) -> Value {
    json!({ "metadata": { "name": name } })
}

pub fn pod(name: &str, node: &str) -> Value {
    json!({ "metadata": { "name": name }, "spec": { "nodeName": node, "containers": [{ "name": "c", "image": "i" }] } })
}

pub fn rule(group: &str, plural: &str, verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": [plural], "verbs": verbs })
}

pub fn everything() -> Value {
    rule("*", "*", &["*"])
}

/// Creates objects, several at a time.
pub async fn create_all(client: &Client, path: &str, objects: impl IntoIterator<Item = Value>) {
    stream::iter(objects)
        .for_each_concurrent(16, async |object| drop(client.create(path, object).await))
        .await;
}

#[derive(Clone, Debug)]
pub struct Account {
    pub namespace: String,
    pub name: String,
    pub token: String,
}

impl Account {
    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.name)
    }
}

impl ControlPlane {
    pub async fn namespace(&self) -> String {
        let name = unique("ns");
        self.admin().create("/api/v1/namespaces", named(&name)).await;
        name
    }

    pub async fn account_in(&self, namespace: &str) -> Account {
        let mut account =
            Account { namespace: namespace.into(), name: unique("account"), token: String::new() };
        self.admin()
            .create(
                &format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
                named(&account.name),
            )
            .await;
        account.token = self.token(&account, json!({})).await;
        account
    }

    /// An account with these rights throughout the cluster.
    pub async fn account(&self, rules: &[Value]) -> Account {
        let account = self.account_in("kube-system").await;
        self.grant(&account.user(), None, rules).await;
        account
    }

    pub async fn token(&self, account: &Account, spec: Value) -> String {
        let path = format!(
            "/api/v1/namespaces/{}/serviceaccounts/{}/token",
            account.namespace, account.name
        );
        self.admin().create(&path, json!({ "spec": spec })).await["status"]["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// A token as the kubelet gives it to a new pod on `node`.
    pub async fn pod_token(&self, account: &Account, node: &str) -> String {
        let mut pod = pod(&unique("agent"), node);
        pod["spec"]["serviceAccountName"] = account.name.as_str().into();
        let pod = self
            .admin()
            .create(&format!("/api/v1/namespaces/{}/pods", account.namespace), pod)
            .await;
        self.token(account, json!({ "boundObjectRef": { "apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"] } })).await
    }

    /// Returns the path of the binding, once it is in force.
    pub async fn grant(&self, user: &str, namespace: Option<&str>, rules: &[Value]) -> String {
        let (admin, name) = (self.admin(), unique("role"));
        admin
            .create(
                &format!("{RBAC}/clusterroles"),
                json!({ "metadata": { "name": name }, "rules": rules }),
            )
            .await;
        let path = self.bind(json!({ "kind": "User", "name": user }), namespace, &name).await;
        let first = |key: &str| rules[0][key][0].clone();
        let attributes = json!({
            "namespace": namespace, "group": first("apiGroups"), "resource": first("resources"),
            "verb": first("verbs"), "name": first("resourceNames"),
        });
        self.until_allowed(json!({ "user": user, "resourceAttributes": attributes }), true).await;
        path
    }

    pub async fn bind(&self, subject: Value, namespace: Option<&str>, role: &str) -> String {
        let name = unique("binding");
        let path = namespace.map_or(format!("{RBAC}/clusterrolebindings"), |ns| {
            format!("{RBAC}/namespaces/{ns}/rolebindings")
        });
        let role =
            json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role });
        self.admin()
            .create(
                &path,
                json!({ "metadata": { "name": name }, "subjects": [subject], "roleRef": role }),
            )
            .await;
        format!("{path}/{name}")
    }

    pub async fn until_allowed(&self, spec: Value, allowed: bool) {
        let (admin, path) = (self.admin(), "/apis/authorization.k8s.io/v1/subjectaccessreviews");
        until("RBAC catches up", async || {
            admin.create(path, json!({ "spec": spec })).await["status"]["allowed"] == allowed
        })
        .await;
    }

    pub(super) async fn grant_to_proxies(&self) {
        let (admin, group) = (self.admin(), format!("system:serviceaccounts:{PROXIES}"));
        for namespace in ["default", "kube-system"] {
            until("the namespace exists", async || {
                admin.get(&format!("/api/v1/namespaces/{namespace}")).await.status == 200
            })
            .await;
        }
        admin.create("/api/v1/namespaces", named(PROXIES)).await;
        let rules = [rule("*", "*", &["get", "list", "watch"])];
        admin
            .create(
                &format!("{RBAC}/clusterroles"),
                json!({ "metadata": { "name": PROXIES }, "rules": rules }),
            )
            .await;
        let reader = json!({ "metadata": { "name": "config-reader" }, "rules": [rule("", "configmaps", &["get"])] });
        admin.create(&format!("{RBAC}/clusterroles"), reader).await;
        let subject = json!({ "kind": "Group", "name": group });
        self.bind(subject.clone(), Some("kube-system"), "config-reader").await;
        self.bind(subject.clone(), None, "system:auth-delegator").await;
        self.bind(subject, None, PROXIES).await;
        let attributes = json!({ "verb": "watch", "resource": "pods" });
        self.until_allowed(json!({ "groups": [group], "resourceAttributes": attributes }), true)
            .await;
    }

    /// A new kind, `Widget`, in a group of its own.
    pub async fn crd(&self, namespaced: bool) -> Crd {
        let crd = Crd::new(&format!("{}.levee.test", unique("g")), "widgets", "Widget", namespaced);
        crd.install(&self.admin(), crd.definition()).await;
        crd
    }

    /// Makes etcd's revision pass that of every other resource.
    pub async fn unrelated_write(&self) -> u64 {
        revision(
            &self
                .admin()
                .create("/api/v1/namespaces/default/configmaps", named(&unique("noise")))
                .await,
        )
    }
}

#[derive(Clone, Debug)]
pub struct Crd {
    pub group: String,
    pub plural: String,
    pub kind: String,
    namespaced: bool,
}

impl Crd {
    pub fn new(group: &str, plural: &str, kind: &str, namespaced: bool) -> Self {
        Self { group: group.into(), plural: plural.into(), kind: kind.into(), namespaced }
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.plural, self.group)
    }

    pub fn path(&self) -> String {
        format!("/apis/{}/v1/{}", self.group, self.plural)
    }

    pub fn path_in(&self, namespace: &str) -> String {
        format!("/apis/{}/v1/namespaces/{namespace}/{}", self.group, self.plural)
    }

    pub fn readable(&self) -> Value {
        rule(&self.group, &self.plural, &["list", "watch"])
    }

    pub fn object(&self, name: &str, labels: Value, spec: Value) -> Value {
        let metadata = json!({ "name": name, "labels": labels });
        json!({ "apiVersion": format!("{}/v1", self.group), "kind": self.kind, "metadata": metadata, "spec": spec })
    }

    pub fn plain(&self, name: &str) -> Value {
        self.object(name, json!({}), json!({}))
    }

    pub fn definition(&self) -> Value {
        let properties = json!({ "color": { "type": "string" }, "size": { "type": "integer" }, "on": { "type": "boolean" } });
        let spec = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties });
        json!({
            "metadata": { "name": self.name() },
            "spec": {
                "group": self.group,
                "scope": if self.namespaced { "Namespaced" } else { "Cluster" },
                "names": { "plural": self.plural, "kind": self.kind },
                "versions": [{
                    "name": "v1", "served": true, "storage": true,
                    "schema": { "openAPIV3Schema": { "type": "object", "properties": { "spec": spec } } },
                    "selectableFields": [{ "jsonPath": ".spec.color" }, { "jsonPath": ".spec.size" }, { "jsonPath": ".spec.on" }],
                }],
            },
        })
    }

    pub async fn install(&self, admin: &Client, definition: Value) {
        admin.create(CRDS, definition).await;
        until("the CRD is served", async || {
            admin
                .get(&format!("/apis/{}/v1", self.group))
                .await
                .text()
                .contains(&format!(r#""{}""#, self.plural))
                && admin.get(&format!("{}?resourceVersion=0", self.path())).await.status == 200
        })
        .await;
    }
}
