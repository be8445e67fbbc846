//! A log of the reads that we answer ourselves, which the apiserver's own audit log no longer sees.

use std::{
    fs::{File, Metadata},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::mpsc,
};

use anyhow::{Context, Result};
use http::{HeaderName, HeaderValue, Response, header};
use prometheus_client::{metrics::counter::Counter, registry::Registry};
use serde_json::json;
use time::OffsetDateTime;

use super::call::Call;
use crate::{
    api::{get::Get, identity::UserInfo, request::Read, resource::Resource},
    http::Body,
};

pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

/// A slow disk must not slow agents. Events beyond this are dropped, and counted.
const MAX_QUEUED: usize = 4096;

pub struct AuditLog {
    queue: mpsc::SyncSender<String>,
    dropped: Counter,
}

/// What a caller has read.
pub(super) struct AuditedRead<'a> {
    verb: &'static str,
    resource: &'a Resource,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
}

impl<'a> From<&'a Read> for AuditedRead<'a> {
    fn from(read: &'a Read) -> Self {
        let namespace = read.namespace.as_deref();
        Self { verb: read.verb(), resource: &read.resource, namespace, name: read.name() }
    }
}

impl<'a> From<&'a Get> for AuditedRead<'a> {
    fn from(get: &'a Get) -> Self {
        let namespace = get.namespace.as_deref();
        Self { verb: "get", resource: &get.resource, namespace, name: Some(&get.name) }
    }
}

impl AuditLog {
    /// `-` is standard output.
    pub fn open(path: &Path, registry: &mut Registry) -> Result<Self> {
        let mut output = Output::open(path).with_context(|| {
            format!(
                "--audit-log-path: cannot write {}; choose a writable file, or `-`",
                path.display()
            )
        })?;
        let (queue, queued) = mpsc::sync_channel::<String>(MAX_QUEUED);
        let dropped = Counter::default();
        registry.register(
            "audit_events_dropped",
            "Audit events that could not be written",
            dropped.clone(),
        );
        let lost = dropped.clone();
        std::thread::Builder::new().name("audit".into()).spawn(move || {
            while let Ok(first) = queued.recv() {
                let lines =
                    Vec::from_iter([first].into_iter().chain(queued.try_iter().take(MAX_QUEUED)));
                if output.write(&lines.concat()).is_err() {
                    lost.inc_by(lines.len() as u64);
                }
            }
        })?;
        Ok(Self { queue, dropped })
    }

    pub(super) fn record(
        &self,
        call: &Call,
        response: &mut Response<Body>,
        read: AuditedRead<'_>,
        user: &UserInfo,
    ) {
        let id = audit_id(response, call.request.headers().get(AUDIT_ID).cloned());
        let now = OffsetDateTime::now_utc();
        let resource = read.resource;
        let event = json!({
            "kind": "Event",
            "apiVersion": "audit.k8s.io/v1",
            "level": "Metadata",
            "auditID": id.to_str().ok(),
            "stage": if read.verb == "watch" { "ResponseStarted" } else { "ResponseComplete" },
            "requestURI": call.request.uri().path_and_query().map(|target| target.as_str()),
            "verb": read.verb,
            "user": user,
            "sourceIPs": [call.peer.address.ip()],
            "userAgent": call.request.headers().get(header::USER_AGENT).and_then(|agent| agent.to_str().ok()),
            "objectRef": {
                "apiGroup": resource.group, "apiVersion": resource.version, "resource": resource.plural,
                "namespace": read.namespace, "name": read.name,
            },
            "responseStatus": { "metadata": {}, "code": response.status().as_u16() },
            "requestReceivedTimestamp": micro_time(now - call.arrived.elapsed()),
            "stageTimestamp": micro_time(now),
            "annotations": { "authorization.k8s.io/decision": "allow" },
        });
        if self.queue.try_send(format!("{event}\n")).is_err() {
            self.dropped.inc();
        }
    }
}

/// Where the log goes. A file can be rotated by renaming it, by deleting it or by truncating it.
struct Output {
    path: PathBuf,
    /// `None` for standard output.
    file: Option<File>,
}

impl Output {
    fn open(path: &Path) -> io::Result<Self> {
        let open = || File::options().append(true).create(true).mode(0o600).open(path);
        Ok(Self { path: path.into(), file: (path.as_os_str() != "-").then(open).transpose()? })
    }

    fn write(&mut self, lines: &str) -> io::Result<()> {
        let inode = |found: io::Result<Metadata>| found.ok().map(|file| (file.dev(), file.ino()));
        if let Some(file) = &self.file
            && inode(file.metadata()) != inode(self.path.metadata())
        {
            *self = Self::open(&self.path)?;
        }
        match &mut self.file {
            Some(file) => file.write_all(lines.as_bytes()),
            None => io::stdout().write_all(lines.as_bytes()),
        }
    }
}

/// Kubernetes' `MicroTime`, which needs exactly six digits.
fn micro_time(at: OffsetDateTime) -> String {
    let (hour, minute, second, micro) = at.to_hms_micro();
    format!("{}T{hour:02}:{minute:02}:{second:02}.{micro:06}Z", at.date())
}

/// The response's audit ID. If it has none yet, it gets the caller's or a new one.
pub fn audit_id(response: &mut Response<Body>, callers: Option<HeaderValue>) -> &mut HeaderValue {
    let new = || {
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        HeaderValue::from_str(id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer())).ok()
    };
    let first = || callers.or_else(new).unwrap_or(HeaderValue::from_static(""));
    response.headers_mut().entry(AUDIT_ID).or_insert_with(first)
}
