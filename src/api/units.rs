//! Durations and sizes, written as in Kubernetes.

use std::time::Duration;

const DURATION_UNITS: [(&str, f64); 7] = [
    ("ns", 1e-9),
    ("us", 1e-6),
    ("µs", 1e-6),
    ("ms", 1e-3),
    ("s", 1.0),
    ("m", 60.0),
    ("h", 3600.0),
];

/// Ten years: far enough to mean "never", near enough that adding it to a clock cannot overflow.
const MAX_SECONDS: f64 = 10.0 * 365.0 * 86_400.0;

/// Reads a duration in Go's syntax, such as `90s`, `1.5h` or `6m48s`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    const HINT: &str = "write a duration with its unit, such as `500ms`, `90s` or `1h30m`";
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let mut rest = text;
    let mut seconds = 0.0;
    loop {
        let (number, tail) = split_number(rest).ok_or(HINT)?;
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (_, unit_seconds) =
            DURATION_UNITS.iter().find(|(name, _)| *name == unit).ok_or(HINT)?;
        seconds += number * unit_seconds;
        rest = tail;
        if seconds > MAX_SECONDS {
            return Err("write a duration of at most ten years");
        }
        if rest.is_empty() {
            return Ok(Duration::from_secs_f64(seconds));
        }
    }
}

/// Reads a quantity of bytes, such as `2Gi`, `500M` or `1048576`.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    const HINT: &str = "write a size as in Kubernetes, such as `512Mi`, `2Gi` or `500M`";
    let (number, suffix) = split_number(text).ok_or(HINT)?;
    let scale = |units: [&str; 5], base: f64| {
        (0..).zip(units).find(|(_, unit)| *unit == suffix).map(|(power, _)| base.powi(power))
    };
    let scale = scale(["", "k", "M", "G", "T"], 1000.0)
        .or_else(|| scale(["", "Ki", "Mi", "Gi", "Ti"], 1024.0))
        .ok_or(HINT)?;
    Ok((number * scale) as usize)
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    Some((number.parse().ok()?, rest))
}

fn is_numeric(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        assert_eq!(parse_duration("6m48s"), Ok(Duration::from_secs(408)));
        assert_eq!(parse_duration("1.5h"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        for text in ["", "90", "s", "1d", "-1s", "1 s", "1..2s", "99999999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes() {
        assert_eq!(parse_size("1.5Gi"), Ok(3 << 29));
        assert_eq!(parse_size("500M"), Ok(500_000_000));
        assert_eq!(parse_size("4096"), Ok(4096));
        for text in ["", "2GB", "500m", "-1", "Gi"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
