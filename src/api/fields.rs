//! The grammar of `fieldSelector`.

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FieldTerm {
    pub label: String,
    pub equal: bool,
    pub value: String,
}

/// The terms in the apiserver's order, which decides the name that it authorises.
pub fn parse(text: &str) -> Option<Vec<FieldTerm>> {
    let mut escaped = false;
    let mut parts: Vec<&str> = text
        .split(|c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        })
        .filter(|part| !part.is_empty())
        .collect();
    parts.sort_unstable();
    let mut terms = parts.into_iter().map(parse_term).collect::<Option<Vec<_>>>()?;
    // The apiserver drops a term that has neither label nor value.
    terms.retain(|term| !(term.label.is_empty() && term.value.is_empty()));
    Some(terms)
}

/// The value that the first `label=value` term demands.
pub fn required<'a>(terms: &'a [FieldTerm], label: &str) -> Option<&'a str> {
    terms.iter().find(|term| term.equal && term.label == label).map(|term| term.value.as_str())
}

fn parse_term(text: &str) -> Option<FieldTerm> {
    let (left, right) = text.split_once('=')?;
    let (label, equal, value) = match left.strip_suffix('!') {
        Some(label) => (label, false, right),
        None => (left, true, right.strip_prefix('=').unwrap_or(right)),
    };
    Some(FieldTerm { label: label.into(), equal, value: unescape(value)? })
}

fn unescape(text: &str) -> Option<String> {
    let mut value = String::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        value.push(match c {
            '\\' => chars.next().filter(|c| matches!(c, '\\' | ',' | '='))?,
            ',' | '=' => return None,
            c => c,
        });
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_sorts_and_unescapes() {
        let terms = parse(r"n=y,,n==x,a!=b\,\=\\,=").unwrap();
        let terms: Vec<_> = terms.iter().map(|t| (&*t.label, t.equal, &*t.value)).collect();
        assert_eq!(terms, [("a", false, r"b,=\"), ("n", true, "x"), ("n", true, "y")]);
    }

    #[test]
    fn refuses_what_the_apiserver_refuses() {
        for selector in ["a", "a=b=c", "a===b", "a!==b", r"a=\n", r"a=b\", " "] {
            assert_eq!(parse(selector), None, "{selector}");
        }
    }
}
