//! `Status`: how Kubernetes words an error.

use http::StatusCode;
use serde::Serialize;

use super::{
    Revision,
    accept::Encoding,
    protobuf::{ENVELOPE_END, Put},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub code: StatusCode,
    pub reason: &'static str,
    pub message: String,
    /// Seconds. With it, client-go sends the request again, whatever its verb.
    pub retry_after: Option<u32>,
}

impl Status {
    pub fn new(code: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason, message: message.into(), retry_after: None }
    }

    /// Tells a watcher to list again.
    pub fn too_old(requested: Revision, oldest: Revision) -> Self {
        let message = format!("too old resource version: {requested} ({oldest})");
        Self::new(StatusCode::GONE, "Expired", message)
    }

    /// A whole body, without the newline that ends a JSON response.
    pub fn encode(&self, encoding: Encoding) -> Vec<u8> {
        match encoding {
            Encoding::Json => self.json(),
            Encoding::Protobuf => self.protobuf(),
        }
    }

    fn json(&self) -> Vec<u8> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct WireStatus<'a> {
            kind: &'a str,
            api_version: &'a str,
            metadata: serde_json::Value,
            status: &'a str,
            message: &'a str,
            reason: &'a str,
            #[serde(skip_serializing_if = "Option::is_none")]
            details: Option<serde_json::Value>,
            code: u16,
        }
        let wire = WireStatus {
            kind: "Status",
            api_version: "v1",
            metadata: serde_json::json!({}),
            status: "Failure",
            message: &self.message,
            reason: self.reason,
            details: self.retry_after.map(|s| serde_json::json!({ "retryAfterSeconds": s })),
            code: self.code.as_u16(),
        };
        serde_json::to_vec(&wire).unwrap_or_default()
    }

    fn protobuf(&self) -> Vec<u8> {
        let mut status = Vec::new();
        status.put_bytes(1, b"\x0a\x00\x12\x00\x1a\x00");
        status.put_bytes(2, "Failure");
        status.put_bytes(3, &self.message);
        status.put_bytes(4, self.reason);
        if let Some(seconds) = self.retry_after {
            let mut details = Vec::new();
            details.put_varint(5, seconds.into());
            status.put_bytes(5, details);
        }
        status.put_varint(6, self.code.as_u16().into());
        let mut body = Vec::new();
        body.put_envelope_start("v1", "Status", status.len());
        [&body, &status, ENVELOPE_END].concat()
    }
}
