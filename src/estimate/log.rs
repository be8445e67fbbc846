//! Reading audit logs, as they are really saved.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{self, BufRead, BufReader, Read},
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde::{Deserialize, de::IgnoredAny};

use crate::api::identity::UserInfo;

/// Only a policy that logs whole lists makes longer lines.
const MAX_LINE_BYTES: usize = 8 << 20;

/// A file that has no event in so many bytes is something else.
const MAX_BYTES_BEFORE_AN_EVENT: usize = 4 * MAX_LINE_BYTES;

const GZIP_FIRST_BYTE: u8 = 0x1f;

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

/// Several logs, read together in the order of time. A write that one apiserver logged reaches the
/// watches of all, and rotated files may be named in any order.
#[derive(Default)]
pub struct AuditLogs {
    logs: Vec<LogFile>,
    /// When each log's next event happened, and which log that is.
    order: BinaryHeap<Reverse<(Timestamp, usize)>>,
    line: Vec<u8>,
}

struct LogFile {
    name: String,
    text: Box<dyn BufRead + Send>,
    next: Option<AuditEvent>,
    lines: u64,
    has_had_an_event: bool,
    /// How many lines were no event.
    skipped_lines: u64,
    first_skipped_line: Option<u64>,
    broke_off: Option<io::Error>,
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

impl AuditLogs {
    pub fn add(&mut self, name: String, file: impl Read + Send + 'static) -> Result<()> {
        let mut file = BufReader::new(file);
        let start = file.fill_buf().with_context(|| format!("cannot read {name}"))?;
        let is_gzip = start.first() == Some(&GZIP_FIRST_BYTE);
        let bytes: Box<dyn Read + Send> =
            if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let utf8 = DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes);
        let text = Box::new(BufReader::new(utf8));
        self.logs.push(LogFile {
            name,
            text,
            next: None,
            lines: 0,
            has_had_an_event: false,
            skipped_lines: 0,
            first_skipped_line: None,
            broke_off: None,
        });
        self.advance(self.logs.len() - 1)
    }

    pub fn next_event(&mut self) -> Result<Option<AuditEvent>> {
        let Some(Reverse((_, at))) = self.order.pop() else { return Ok(None) };
        let event = self.logs[at].next.take();
        self.advance(at)?;
        Ok(event)
    }

    /// Says what was left out of each log.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for LogFile { name, lines, skipped_lines, first_skipped_line, broke_off, .. } in &self.logs
        {
            if let Some(first) = first_skipped_line {
                warnings.push(format!(
                    "{name}: left out {skipped_lines} of {lines} lines, from line {first} on, as cut, \
                     over 8 MiB or no audit event"
                ));
            }
            if let Some(error) = broke_off {
                warnings.push(format!("{name}: read only up to line {lines}: {error}"));
            }
        }
        warnings
    }

    fn advance(&mut self, at: usize) -> Result<()> {
        let log = &mut self.logs[at];
        log.next = log.read_event(&mut self.line).with_context(|| log.name.clone())?;
        if let Some(event) = &log.next {
            self.order.push(Reverse((event.logged_at(), at)));
        }
        Ok(())
    }
}

impl LogFile {
    fn read_event(&mut self, line: &mut Vec<u8>) -> Result<Option<AuditEvent>> {
        const NO_EVENTS: &str = "it holds no audit events; give the apiserver's JSON log, plain or in gzip, with one \
                                 event on each line (`jq -c` can make that from an export)";
        let mut passed = 0;
        while self.read_line(line) {
            // A log collector may have put a time before the event.
            let json = &line[memchr::memchr(b'{', line).unwrap_or(0)..];
            if let Ok(event) = serde_json::from_slice(json) {
                self.has_had_an_event = true;
                return Ok(Some(event));
            }
            if !line.trim_ascii().is_empty() {
                self.skipped_lines += 1;
                self.first_skipped_line.get_or_insert(self.lines);
            }
            passed += line.len();
            ensure!(self.has_had_an_event || passed < MAX_BYTES_BEFORE_AN_EVENT, NO_EVENTS);
        }
        if self.has_had_an_event {
            return Ok(None);
        }
        if let Some(error) = &self.broke_off {
            bail!("cannot read it: {error}");
        }
        // A log that has just been rotated is empty, and that is no error.
        ensure!(self.skipped_lines == 0, NO_EVENTS);
        Ok(None)
    }

    /// Returns whether there was another line. A line that is too long comes in parts, and none of
    /// them is an event.
    fn read_line(&mut self, line: &mut Vec<u8>) -> bool {
        line.clear();
        match self.text.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', line) {
            Ok(0) => false,
            Ok(_) => {
                self.lines += 1;
                true
            }
            Err(error) => {
                self.broke_off = Some(error);
                false
            }
        }
    }
}
