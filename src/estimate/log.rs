//! Reading audit logs, as they are really saved.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    io::{self, BufRead, BufReader, Read},
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    event::AuditEvent,
    export::{Line, is_of_gke, verb_of_damaged},
};

/// Only a policy that logs whole lists makes longer lines.
const MAX_LINE_BYTES: usize = 8 << 20;

/// A file that has no event in so many bytes is something else.
const MAX_BYTES_BEFORE_AN_EVENT: usize = 4 * MAX_LINE_BYTES;

const GZIP_FIRST_BYTE: u8 = 0x1f;

/// An apiserver that logs in batches holds an event back for up to 30 s.
const MAX_DISORDER: SignedDuration = SignedDuration::from_secs(60);

/// It puts each event's time before its line, where we ignore it.
pub const SORT_COMMAND: &str =
    r#"gzip -dcf FILE | sed -E 's/.*stageTimestamp\\?": ?\\?"([^"\\]+).*/\1 &/' | LC_ALL=C sort"#;

const NO_EVENTS: &str = "it holds no audit events; give the apiserver's JSON log, plain or in gzip, with one \
                         event on each line, and not as CSV or in a zip file. `jq -c .` undoes any indenting";

const OF_GKE: &str = "it is in GKE's format, which has neither a request's query nor its stages, so it cannot \
                      show what a cache would answer; install the chart with observe=true instead";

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
    /// Those of its last line that have not been taken.
    events: VecDeque<AuditEvent>,
    lines: u64,
    /// How many lists, watches and other events were read, and how many could not be.
    whole: [u64; 3],
    damaged: [u64; 3],
    /// Why the first line that looked like an event was none.
    first_error: Option<String>,
    /// Whether its events are strings in records, whose other lines are no loss.
    is_wrapped: bool,
    newest: Option<Timestamp>,
    /// How many lines were no event.
    skipped_lines: u64,
    first_skipped_line: Option<u64>,
    broke_off: Option<io::Error>,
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
            events: VecDeque::new(),
            lines: 0,
            whole: [0; 3],
            damaged: [0; 3],
            first_error: None,
            is_wrapped: false,
            newest: None,
            skipped_lines: 0,
            first_skipped_line: None,
            broke_off: None,
        });
        self.advance(self.logs.len() - 1)
    }

    /// The next event, and the number of its log.
    pub fn next_event(&mut self) -> Result<Option<(AuditEvent, usize)>> {
        let Some(Reverse((_, at))) = self.order.pop() else { return Ok(None) };
        let event = self.logs[at].events.pop_front();
        self.advance(at)?;
        Ok(event.map(|event| (event, at)))
    }

    /// The share that could not be read: of the lists, the watches or the others, whichever is most.
    /// A limit on a line's length may cut just one kind.
    pub fn damaged_share(&self) -> f64 {
        let share = |kind: usize| {
            let damaged: u64 = self.logs.iter().map(|log| log.damaged[kind]).sum();
            let whole: u64 = self.logs.iter().map(|log| log.whole[kind]).sum();
            damaged as f64 / (damaged + whole).max(1) as f64
        };
        (0..3).map(share).fold(0.0, f64::max)
    }

    /// Says what was left out of each log.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for log in &self.logs {
            let LogFile { name, lines, skipped_lines, broke_off, .. } = log;
            let has_lost_nothing = log.is_wrapped && log.damaged == [0; 3];
            if log.newest.is_none() {
                warnings.push(format!(
                    "{name} is empty; if it is an apiserver's only log, the estimate lacks that one"
                ));
            }
            if let Some(first) = log.first_skipped_line.filter(|_| !has_lost_nothing) {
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
        if let Some(time) = log.next_time(&mut self.line).with_context(|| log.name.clone())? {
            self.order.push(Reverse((time, at)));
        }
        Ok(())
    }
}

impl LogFile {
    /// Reads on to its next event, if it has one, and returns when that was logged.
    fn next_time(&mut self, line: &mut Vec<u8>) -> Result<Option<Timestamp>> {
        self.read_events(line)?;
        let Some(time) = self.events.front().map(AuditEvent::logged_at) else { return Ok(None) };
        let newest = self.newest.map_or(time, |newest| newest.max(time));
        self.newest = Some(newest);
        ensure!(
            newest.duration_since(time) <= MAX_DISORDER,
            "it is not in the order of time: line {} is from {time}, after an event from {newest}. Give each \
             apiserver's log as a file of its own, or sort it:\n  {SORT_COMMAND} | kube-levee estimate -",
            self.lines
        );
        Ok(Some(time))
    }

    fn read_events(&mut self, text: &mut Vec<u8>) -> Result<()> {
        let mut passed = 0;
        while self.events.is_empty() && self.read_line(text) {
            self.take_in(text);
            if self.whole == [0; 3] {
                ensure!(!is_of_gke(text), OF_GKE);
                passed += text.len();
                ensure!(passed < MAX_BYTES_BEFORE_AN_EVENT, self.why_no_events());
            }
        }
        if self.whole != [0; 3] {
            return Ok(());
        }
        if let Some(error) = &self.broke_off {
            bail!("cannot read it: {error}");
        }
        // A log that has just been rotated is empty, and that is no error.
        ensure!(self.skipped_lines == 0, self.why_no_events());
        Ok(())
    }

    fn take_in(&mut self, text: &[u8]) {
        let Line { events, damaged, is_wrapped } = Line::read(text);
        if damaged > 0 || (events.is_empty() && !text.trim_ascii().is_empty()) {
            self.skipped_lines += 1;
            self.first_skipped_line.get_or_insert(self.lines);
        }
        if damaged > 0 {
            self.damaged[kind_of(verb_of_damaged(text))] += damaged as u64;
            let error = || serde_json::from_slice::<AuditEvent>(text).err();
            if self.first_error.is_none() {
                self.first_error = error()
                    .filter(serde_json::Error::is_data)
                    .map(|error| format!("in line {}: {error}", self.lines));
            }
        }
        self.is_wrapped |= is_wrapped;
        for event in events {
            self.whole[kind_of(&event.verb)] += 1;
            self.events.push_back(event);
        }
    }

    fn why_no_events(&self) -> String {
        match &self.first_error {
            Some(error) => format!("{NO_EVENTS}. The first fault is {}", error.escape_debug()),
            None => NO_EVENTS.into(),
        }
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

/// Where an event is counted in [`LogFile::whole`] and [`LogFile::damaged`].
fn kind_of(verb: &str) -> usize {
    match verb {
        "list" => 0,
        "watch" => 1,
        _ => 2,
    }
}
