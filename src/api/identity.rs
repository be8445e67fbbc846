//! Who a caller is, as the apiserver sees it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::resource::{is_dns_label, is_dns_subdomain};

pub const AUTHENTICATED: &str = "system:authenticated";
pub const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";
pub const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
pub const NODE_UID: &str = "authentication.kubernetes.io/node-uid";
pub const POD_NAME: &str = "authentication.kubernetes.io/pod-name";
pub const POD_UID: &str = "authentication.kubernetes.io/pod-uid";
pub const SERVICE_ACCOUNT_PREFIX: &str = "system:serviceaccount:";

/// The `extra` values in which the pods of one DaemonSet differ.
const PER_POD: [&str; 5] = [CREDENTIAL_ID, NODE_NAME, NODE_UID, POD_NAME, POD_UID];

/// Each kubelet is a user of its own, but together they act as one account does.
pub fn account_of(user: &str) -> &str {
    if user.starts_with("system:node:") { "system:node:*" } else { user }
}

/// The namespace and the name of a service account's user, if Kubernetes would allow both.
pub fn service_account(user: &str) -> Option<(&str, &str)> {
    let (namespace, name) = user.strip_prefix(SERVICE_ACCOUNT_PREFIX)?.split_once(':')?;
    (is_dns_label(namespace) && is_dns_subdomain(name)).then_some((namespace, name))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UserInfo {
    pub username: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    pub groups: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub extra: BTreeMap<String, Vec<String>>,
}

impl UserInfo {
    /// The node that a pod-bound token was issued for.
    pub fn node(&self) -> Option<&str> {
        self.extra.get(NODE_NAME)?.first().map(String::as_str)
    }

    /// The identity that every pod of this account has in common.
    pub fn without_pod(&self) -> Self {
        let extra = self.extra.iter().filter(|(key, _)| !PER_POD.contains(&key.as_str()));
        Self {
            username: self.username.clone(),
            uid: self.uid.clone(),
            groups: self.groups.clone(),
            extra: extra.map(|(key, values)| (key.clone(), values.clone())).collect(),
        }
    }
}
