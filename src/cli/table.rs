//! Tables for the terminal. Callers choose some of their text, so none of it may drive the terminal.

use std::io::{self, IsTerminal};

use serde_json::{Number, Value};

use crate::bench::report::align;

/// A column's heading, and the key of its values.
pub type Column<'a> = (&'a str, &'a str);

pub const KIND: [Column<'_>; 4] =
    [("USER", "user"), ("USER-AGENT", "userAgent"), ("VERB", "verb"), ("RESOURCE", "resource")];

/// The rows as a table, with a blank line before it. Without rows, the text is empty.
pub fn table(rows: &Value, columns: &[Column<'_>]) -> String {
    let Some(rows) = rows.as_array().filter(|rows| !rows.is_empty()) else { return String::new() };
    let headings = Vec::from_iter(columns.iter().map(|(heading, _)| *heading));
    let mut table = headings.join("\t") + "\n";
    for row in rows {
        let cells = Vec::from_iter(columns.iter().map(|(_, key)| cell(key, &row[key])));
        table += &cells.join("\t");
        table += "\n";
    }
    format!("\n{}", align(&table))
}

/// The text of one value. The ending of its key says what unit a number has.
pub fn cell(key: &str, value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if text.is_empty() => "-".into(),
        Value::String(text) => harmless(text),
        Value::Number(number) => number_cell(key, number),
        other => other.to_string(),
    }
}

fn number_cell(key: &str, number: &Number) -> String {
    let value = number.as_f64().unwrap_or_default();
    if key.to_lowercase().ends_with("bytes") {
        return size(value);
    }
    if key.ends_with("Seconds") {
        return format!("{value:.1} s");
    }
    if !number.is_f64() {
        return number.to_string();
    }
    if value == 0.0 || value >= 100.0 {
        format!("{value:.0}")
    } else if value >= 1.0 {
        format!("{value:.1}")
    } else {
        format!("{value:.2}")
    }
}

/// Escapes whatever could drive the terminal, and leaves quotes as they are.
pub fn harmless(text: &str) -> String {
    text.escape_debug().to_string().replace(r#"\""#, "\"").replace(r"\'", "'")
}

/// JSON escapes most control characters, but not those above ASCII, which some terminals obey.
pub fn harmless_json(value: &Value) -> String {
    let escape =
        |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    value.to_string().chars().map(escape).collect()
}

pub fn size(bytes: f64) -> String {
    let kibibytes = bytes / 1024.0;
    if kibibytes < 1024.0 {
        format!("{} KiB", kibibytes.ceil())
    } else {
        format!("{:.1} MiB", kibibytes / 1024.0)
    }
}

/// What to print before each picture of a view that refreshes.
pub fn clear_screen() -> &'static str {
    if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" }
}

/// The words for a saving of so many percent. A negative saving adds work.
pub fn saving(percent: f64) -> String {
    match percent.round() {
        ..0.0 => format!("add {:.0}% to", -percent),
        percent => format!("save {:.0}% of", percent.abs()),
    }
}
