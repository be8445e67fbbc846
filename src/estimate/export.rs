//! Finding the audit events in a line, whatever a collector or a provider has put around them.

use memchr::memmem;
use serde_json::Deserializer;

use super::event::AuditEvent;

#[derive(Default)]
pub struct Line {
    /// In the order of time.
    pub events: Vec<AuditEvent>,
    /// How many more it seems to hold, which cannot be read.
    pub damaged: usize,
    /// Whether the events stand in it as strings, in records of a provider's.
    pub is_wrapped: bool,
}

impl Line {
    pub fn read(text: &[u8]) -> Self {
        if let Ok(event) = serde_json::from_slice(text) {
            return Self { events: vec![event], ..Self::default() };
        }
        let expected = memmem::find_iter(text, b"auditID").count();
        if expected == 0 {
            return Self::default();
        }
        let mut events = values_in::<AuditEvent>(text, b"{");
        let is_wrapped = events.is_empty();
        if is_wrapped {
            // AKS has them in `properties.log` and EKS in `message`, and their tools add further layers.
            let strings = values_in::<String>(text, br#""{\"#);
            events.extend(strings.iter().filter_map(|string| serde_json::from_str(string).ok()));
        }
        events.sort_by_key(AuditEvent::logged_at);
        Self {
            damaged: expected.saturating_sub(events.len()),
            is_wrapped: is_wrapped && !events.is_empty(),
            events,
        }
    }
}

/// Each `T` in `text` that begins with `start`. So there may be a time before it, an array or a record
/// around it, or the rest of a cut line beside it.
fn values_in<T: serde::de::DeserializeOwned>(text: &[u8], start: &[u8]) -> Vec<T> {
    // Each attempt may read far, so text that only looks like JSON gets few of them.
    const MAX_MISSES_IN_A_ROW: usize = 64;
    let mut values = Vec::new();
    let mut rest = text;
    let mut misses = 0;
    while misses < MAX_MISSES_IN_A_ROW
        && let Some(at) = memmem::find(rest, start)
    {
        let mut stream = Deserializer::from_slice(&rest[at..]).into_iter();
        if let Some(Ok(value)) = stream.next() {
            values.push(value);
            misses = 0;
            rest = &rest[at + stream.byte_offset()..];
        } else {
            misses += 1;
            rest = &rest[at + 1..];
        }
    }
    values
}

pub fn is_of_gke(text: &[u8]) -> bool {
    memmem::find(text, b"\"protoPayload\"").is_some()
}

/// The verb of an event that cannot be read, if it is `list` or `watch`.
pub fn verb_of_damaged(text: &[u8]) -> &'static str {
    let after_key = memmem::find(text, b"\"verb").map_or(&[][..], |at| &text[at..]);
    let start = &after_key[..after_key.len().min(r#""verb\": \"watch"#.len())];
    let mut verbs = ["list", "watch"].into_iter();
    verbs.find(|verb| memmem::find(start, verb.as_bytes()).is_some()).unwrap_or_default()
}
