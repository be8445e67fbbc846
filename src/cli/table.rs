//! Tables for the terminal. Callers choose some of their text, so none of it may drive the terminal.

use std::io::{self, IsTerminal};

use serde_json::Value;

use crate::bench::report::align;

/// A column's heading, and the key of its values.
pub type Column<'a> = (&'a str, &'a str);

pub const KIND: [Column<'_>; 4] =
    [("USER", "user"), ("USER-AGENT", "userAgent"), ("VERB", "verb"), ("RESOURCE", "resource")];

/// With a blank line before it. Empty if there are no rows.
pub fn table(rows: &Value, columns: &[Column<'_>]) -> String {
    let Some(rows) = rows.as_array().filter(|rows| !rows.is_empty()) else { return String::new() };
    let line = |of: &dyn Fn(Column<'_>) -> String| {
        Vec::from_iter(columns.iter().copied().map(of)).join("\t") + "\n"
    };
    let mut table = line(&|(heading, _)| heading.into());
    table.extend(rows.iter().map(|row| line(&|(_, key)| cell(key, &row[key]))));
    format!("\n{}", align(&table))
}

/// The key's ending says what unit a number has.
pub fn cell(key: &str, value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::String(text), _) if text.is_empty() => "-".into(),
        (Value::String(text), _) => harmless(text),
        (_, Some(bytes)) if key.to_lowercase().ends_with("bytes") => size(bytes),
        (_, Some(seconds)) if key.ends_with("Seconds") => format!("{seconds:.1} s"),
        (Value::Number(number), Some(rate)) if number.is_f64() => {
            format!(
                "{rate:.*}",
                if rate == 0.0 || rate >= 100.0 { 0 } else { 1 + usize::from(rate < 1.0) }
            )
        }
        (Value::Null, _) => String::new(),
        (other, _) => other.to_string(),
    }
}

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
    match bytes / 1024.0 {
        kibibytes @ ..1024.0 => format!("{} KiB", kibibytes.ceil()),
        kibibytes => format!("{:.1} MiB", kibibytes / 1024.0),
    }
}

/// What to print before each picture of a view that refreshes.
pub fn clear_screen() -> &'static str {
    if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" }
}

/// `percent` is what the cache saves.
pub fn saving(percent: f64) -> String {
    match percent.round() {
        ..0.0 => format!("add {:.0}% to", -percent),
        percent => format!("save {:.0}% of", percent.abs()),
    }
}
