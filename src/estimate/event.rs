//! One event of an audit log.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde::{Deserialize, de::IgnoredAny};

use crate::api::identity::UserInfo;

/// What we need of an `audit.k8s.io/v1` Event.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditEvent {
    #[serde(rename = "auditID")]
    pub audit_id: String,
    pub stage: AuditStage,
    #[serde(rename = "requestURI")]
    pub request_uri: String,
    pub verb: String,
    #[serde(default)]
    pub user: UserInfo,
    pub impersonated_user: Option<IgnoredAny>,
    #[serde(default, rename = "sourceIPs")]
    pub source_ips: Vec<String>,
    #[serde(default)]
    pub user_agent: String,
    #[serde(default)]
    pub object_ref: ObjectRef,
    #[serde(default)]
    pub response_status: ResponseStatus,
    pub request_received_timestamp: MicroTime,
    pub stage_timestamp: MicroTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum AuditStage {
    RequestReceived,
    ResponseStarted,
    ResponseComplete,
    Panic,
}

#[derive(Debug, Default, Deserialize)]
pub struct ObjectRef {
    #[serde(default)]
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
pub struct ResponseStatus {
    pub code: Option<u16>,
}

impl AuditEvent {
    pub fn received_at(&self) -> Timestamp {
        self.request_received_timestamp.0
    }

    /// When the request reached this event's stage.
    pub fn logged_at(&self) -> Timestamp {
        self.stage_timestamp.0
    }

    pub fn is_watch(&self) -> bool {
        self.verb == "watch"
    }

    pub fn succeeded(&self) -> bool {
        self.response_status.code.is_none_or(|code| code < 400) && self.stage != AuditStage::Panic
    }
}
