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

/// Only a policy that logs whole lists makes longer ones.
const MAX_LINE_BYTES: usize = 8 << 20;

/// A file that has no event in so many bytes is something else.
const MAX_BYTES_BEFORE_AN_EVENT: usize = 4 * MAX_LINE_BYTES;

/// What we need of an `audit.k8s.io/v1` Event.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    #[serde(rename = "auditID")]
    pub audit_id: String,
    pub stage: Stage,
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
pub enum Stage {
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
pub struct Logs {
    logs: Vec<Log>,
    /// When each log's next event happened, and which log that is.
    order: BinaryHeap<Reverse<(Timestamp, usize)>>,
    line: Vec<u8>,
}

struct Log {
    name: String,
    text: Box<dyn BufRead + Send>,
    next: Option<Event>,
    lines: u64,
    has_had_an_event: bool,
    /// The number of the first line that was no event, and how many there were.
    skipped: (u64, u64),
    broke_off: Option<io::Error>,
}

impl Logs {
    pub fn add(&mut self, name: String, file: impl Read + Send + 'static) -> Result<()> {
        let mut file = BufReader::new(file);
        let bytes: Box<dyn Read + Send> =
            match file.fill_buf().with_context(|| format!("cannot read {name}"))? {
                [0x1f, ..] => Box::new(MultiGzDecoder::new(file)),
                _ => Box::new(file),
            };
        let text =
            Box::new(BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes)));
        self.logs.push(Log {
            name,
            text,
            next: None,
            lines: 0,
            has_had_an_event: false,
            skipped: (0, 0),
            broke_off: None,
        });
        self.advance(self.logs.len() - 1)
    }

    pub fn next_event(&mut self) -> Result<Option<Event>> {
        let Some(Reverse((_, at))) = self.order.pop() else { return Ok(None) };
        let event = self.logs[at].next.take();
        self.advance(at).map(|()| event)
    }

    /// What was left out.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for Log { name, skipped: (first, count), broke_off, lines, .. } in &self.logs {
            warnings.extend((*count > 0).then(|| {
                format!("{name}: left out {count} of {lines} lines, from line {first} on, as cut, over 8 MiB or no audit event")
            }));
            warnings.extend(
                broke_off
                    .iter()
                    .map(|error| format!("{name}: read only up to line {lines}: {error}")),
            );
        }
        warnings
    }

    fn advance(&mut self, at: usize) -> Result<()> {
        let log = &mut self.logs[at];
        log.next = log.read_event(&mut self.line).with_context(|| log.name.clone())?;
        self.order.extend(log.next.as_ref().map(|event| Reverse((event.stage_timestamp.0, at))));
        Ok(())
    }
}

impl Log {
    fn read_event(&mut self, line: &mut Vec<u8>) -> Result<Option<Event>> {
        const NO_EVENTS: &str = "it holds no audit events; give the apiserver's JSON log, plain or in gzip, with one \
                                 event on each line (`jq -c` can make that from an export)";
        let mut passed = 0;
        while self.read_line(line) {
            // A log collector may have put a time before it.
            let json = &line[memchr::memchr(b'{', line).unwrap_or(0)..];
            if let Ok(event) = serde_json::from_slice(json) {
                self.has_had_an_event = true;
                return Ok(Some(event));
            }
            if !line.trim_ascii().is_empty() {
                self.skipped = (
                    if self.skipped.1 == 0 { self.lines } else { self.skipped.0 },
                    self.skipped.1 + 1,
                );
            }
            passed += line.len();
            ensure!(self.has_had_an_event || passed < MAX_BYTES_BEFORE_AN_EVENT, NO_EVENTS);
        }
        match &self.broke_off {
            _ if self.has_had_an_event => Ok(None),
            Some(error) => bail!("cannot read it: {error}"),
            // A log that has just been rotated is empty.
            None if self.skipped.1 == 0 => Ok(None),
            None => bail!(NO_EVENTS),
        }
    }

    /// Returns whether there was one. A line that is too long comes in parts, and none of them is an event.
    fn read_line(&mut self, line: &mut Vec<u8>) -> bool {
        line.clear();
        let read = self.text.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', line);
        let has_one = read.map_err(|error| self.broke_off = Some(error)).is_ok_and(|len| len > 0);
        self.lines += u64::from(has_one);
        has_one
    }
}
