//! What a service account's token says, and who the apiserver would take it for. No I/O.

use std::time::{Duration, SystemTime};

use serde::Deserialize;

use crate::api::identity::{
    AUTHENTICATED, CREDENTIAL_ID, NODE_NAME, NODE_UID, POD_NAME, POD_UID, SERVICE_ACCOUNT_PREFIX,
    UserInfo,
};

/// A claim that is not named here may be one more thing that the apiserver checks, such as a binding to a
/// Secret. Such a token does not parse, and so is reviewed.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    iss: String,
    sub: String,
    aud: Vec<String>,
    exp: u32,
    nbf: u32,
    iat: u32,
    jti: Option<String>,
    #[serde(rename = "kubernetes.io")]
    kubernetes: Bindings,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Bindings {
    namespace: String,
    serviceaccount: Reference,
    pod: Option<Reference>,
    node: Option<Reference>,
    /// The apiserver only counts the tokens that are used after this.
    #[serde(rename = "warnafter")]
    _warn_after: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reference {
    pub name: String,
    /// A node has none if it did not exist when the token was made.
    #[serde(default)]
    pub uid: String,
}

/// Tokens of one kind pass or fail the apiserver's checks together, but for their times and their pods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TokenKind {
    key_id: String,
    issuer: String,
    audiences: Vec<String>,
    namespace: String,
    account: Reference,
    /// Which of the optional claims they have. Each adds to the identity in some versions and not in others.
    extra_keys: Vec<String>,
}

impl Claims {
    /// `None` for a token that only the apiserver can judge.
    pub fn user(&self, now: SystemTime) -> Option<UserInfo> {
        let Bindings { namespace, serviceaccount, pod, node, .. } = &self.kubernetes;
        let username = format!("{SERVICE_ACCOUNT_PREFIX}{namespace}:{}", serviceaccount.name);
        let has_begun = time(self.nbf.max(self.iat)) <= now;
        // Beside a pod, the node is only for information. Alone, it is what the token is bound to.
        let is_bound_to_a_node = node.is_some() && pod.is_none();
        if username != self.sub || !has_begun || self.expires() <= now || is_bound_to_a_node {
            return None;
        }
        let extra = [
            (CREDENTIAL_ID, self.jti.as_ref().map(|id| format!("JTI={id}"))),
            (POD_NAME, pod.as_ref().map(|pod| pod.name.clone())),
            (POD_UID, pod.as_ref().map(|pod| pod.uid.clone())),
            (NODE_NAME, node.as_ref().map(|node| node.name.clone())),
            (NODE_UID, node.as_ref().map(|node| node.uid.clone())),
        ];
        let extra = extra.into_iter().filter_map(|(key, value)| {
            Some((key.to_owned(), vec![value.filter(|value| !value.is_empty())?]))
        });
        let groups = vec![
            "system:serviceaccounts".into(),
            format!("system:serviceaccounts:{namespace}"),
            AUTHENTICATED.into(),
        ];
        Some(UserInfo { username, uid: serviceaccount.uid.clone(), groups, extra: extra.collect() })
    }

    pub fn kind(&self, key_id: &str, user: &UserInfo) -> TokenKind {
        TokenKind {
            key_id: key_id.into(),
            issuer: self.iss.clone(),
            audiences: self.aud.clone(),
            namespace: self.kubernetes.namespace.clone(),
            account: self.kubernetes.serviceaccount.clone(),
            extra_keys: user.extra.keys().cloned().collect(),
        }
    }

    pub fn expires(&self) -> SystemTime {
        time(self.exp)
    }

    pub fn into_pod(self) -> Option<Reference> {
        self.kubernetes.pod
    }
}

fn time(seconds: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
}
