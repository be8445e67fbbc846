//! Tables for the terminal. Callers choose some of their text, so none of it may drive the terminal.

use std::io::{self, IsTerminal};

use serde_json::{Number, Value};

use crate::bench::report::align;

/// A column's heading, and the key of its values.
pub type Column<'a> = (&'a str, &'a str);

pub const KIND: [Column<'_>; 4] =
    [("USER", "user"), ("USER-AGENT", "userAgent"), ("VERB", "verb"), ("RESOURCE", "resource")];

/// The spaces that [`align`] puts between two columns.
const COLUMN_GAP: usize = 2;

/// A name that is cut any shorter says nothing.
const MIN_CUT_WIDTH: usize = 10;

/// The rows as a table, with a blank line before it. Without rows, the text is empty.
pub fn table(rows: &Value, columns: &[Column<'_>]) -> String {
    table_within(usize::MAX, rows, columns)
}

/// The same, with the longest names cut in the middle until a line has at most `width` characters.
pub fn table_within(width: usize, rows: &Value, columns: &[Column<'_>]) -> String {
    let Some(rows) = rows.as_array().filter(|rows| !rows.is_empty()) else { return String::new() };
    let mut lines = vec![Vec::from_iter(columns.iter().map(|(heading, _)| heading.to_string()))];
    for row in rows {
        lines.push(columns.iter().map(|(_, key)| cell(key, &row[key])).collect());
    }
    let width_of = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths = Vec::from_iter((0..columns.len()).filter_map(width_of));
    let gaps = COLUMN_GAP * columns.len().saturating_sub(1);
    let fits =
        |most: &usize| widths.iter().map(|width| *width.min(most)).sum::<usize>() + gaps <= width;
    let widest = widths.iter().copied().max().unwrap_or(0);
    let most = (MIN_CUT_WIDTH..=widest).rev().find(fits).unwrap_or(MIN_CUT_WIDTH);

    let mut table = String::new();
    for line in lines {
        table += &Vec::from_iter(line.into_iter().map(|text| cut_to(most, text))).join("\t");
        table += "\n";
    }
    format!("\n{}", align(&table))
}

fn cut_to(width: usize, text: String) -> String {
    let length = text.chars().count();
    if length <= width {
        return text;
    }
    let kept_at_the_end = width / 2;
    let start = text.chars().take(width - kept_at_the_end - 1);
    start.chain(['…']).chain(text.chars().skip(length - kept_at_the_end)).collect()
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
