//! Finding the audit events in a line, whatever a collector or a provider has put around them.

use std::collections::VecDeque;

use memchr::{memchr, memmem};
use serde_json::Deserializer;

use super::event::AuditEvent;

/// What a line turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line {
    /// One or more events, as the apiserver writes them.
    Plain,
    /// One or more events, each as a string in a record of a provider's.
    Wrapped,
    /// Part of an event.
    Damaged,
    /// Google Cloud's own format.
    OfGke,
    Blank,
    Other,
}

pub fn find_events(line: &[u8], events: &mut VecDeque<AuditEvent>) -> Line {
    let before = events.len();
    // A collector may have put a time before the event. Files that were joined may lack a line's end.
    let json = &line[memchr(b'{', line).unwrap_or(0)..];
    events.extend(Deserializer::from_slice(json).into_iter().map_while(Result::ok));
    if events.len() > before {
        return Line::Plain;
    }
    events.extend(wrapped_events(line));
    let has = |text: &[u8]| memmem::find(line, text).is_some();
    if events.len() > before {
        Line::Wrapped
    } else if has(b"auditID") {
        Line::Damaged
    } else if has(b"\"protoPayload\"") {
        Line::OfGke
    } else if line.trim_ascii().is_empty() {
        Line::Blank
    } else {
        Line::Other
    }
}

/// The events that stand in the line as JSON strings. AKS has them in `properties.log`, EKS in
/// `message`, and their tools add further layers, so this goes by the string and not by its key.
fn wrapped_events(line: &[u8]) -> Vec<AuditEvent> {
    let mut events = Vec::new();
    let mut rest = line;
    while let Some(start) = memmem::find(rest, br#""{\"#) {
        let mut strings = Deserializer::from_slice(&rest[start..]).into_iter::<String>();
        let Some(Ok(text)) = strings.next() else { break };
        events.extend(serde_json::from_str(&text).ok());
        rest = &rest[start + strings.byte_offset()..];
    }
    events
}
