//! The grammar of `labelSelector`.

use super::{
    resource::is_dns_subdomain,
    selector::{Attribute, Operator, Requirement},
};

const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// `None` for anything that some version of the apiserver refuses.
pub fn parse(text: &str) -> Option<Vec<Requirement>> {
    let mut input = Input { rest: text };
    let mut requirements = Vec::new();
    if input.at_end() {
        return Some(requirements);
    }
    loop {
        requirements.push(input.requirement()?);
        if input.at_end() {
            return Some(requirements);
        }
        input.expect(",")?;
    }
}

struct Input<'a> {
    /// What is left to read.
    rest: &'a str,
}

impl<'a> Input<'a> {
    fn requirement(&mut self) -> Option<Requirement> {
        let negated = self.eat("!");
        let key = Some(self.word()).filter(|key| is_key(key))?;
        let operator = if negated { Operator::DoesNotExist } else { self.operator()? };
        Some(Requirement { attribute: Attribute::Label(key.into()), operator })
    }

    fn operator(&mut self) -> Option<Operator> {
        Some(if self.eat("==") || self.eat("=") {
            Operator::In(vec![self.value()?])
        } else if self.eat("!=") {
            Operator::NotIn(vec![self.value()?])
        } else if self.eat(">") {
            Operator::GreaterThan(self.value()?.parse().ok()?)
        } else if self.eat("<") {
            Operator::LessThan(self.value()?.parse().ok()?)
        } else {
            match self.word() {
                "" => Operator::Exists,
                "in" => Operator::In(self.set()?),
                "notin" => Operator::NotIn(self.set()?),
                _ => return None,
            }
        })
    }

    fn set(&mut self) -> Option<Vec<String>> {
        self.expect("(")?;
        let mut values = vec![self.value()?];
        let mut trailing_commas = 0;
        while self.eat(",") {
            let value = self.value()?;
            trailing_commas = if value.is_empty() { trailing_commas + 1 } else { 0 };
            values.push(value);
        }
        self.expect(")")?;
        // Up to 1.34 the apiserver takes commas in pairs, and trips over a bracket after a pair.
        if trailing_commas > 0 && trailing_commas % 2 == 0 {
            return None;
        }
        values.sort();
        values.dedup();
        Some(values)
    }

    fn value(&mut self) -> Option<String> {
        let value = self.word();
        (value.is_empty() || is_name(value)).then(|| value.into())
    }

    fn word(&mut self) -> &'a str {
        let rest = self.rest.trim_start_matches(SPACE);
        let end = rest.find(|c| SPACE.contains(&c) || "=!(),<>".contains(c)).unwrap_or(rest.len());
        let (word, rest) = rest.split_at(end);
        self.rest = rest;
        word
    }

    fn eat(&mut self, symbol: &str) -> bool {
        self.expect(symbol).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Option<()> {
        self.rest = self.rest.trim_start_matches(SPACE).strip_prefix(symbol)?;
        Some(())
    }

    fn at_end(&self) -> bool {
        self.rest.trim_start_matches(SPACE).is_empty()
    }
}

fn is_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_name(name),
        None => is_name(key),
    }
}

fn is_name(name: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.len() <= 63
        && name.starts_with(alphanumeric)
        && name.ends_with(alphanumeric)
        && name.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evaluates_every_operator() {
        // Whether the selector holds when `k` is absent, empty, "5" and "a".
        for (selector, expected) in [
            (" \t", [true, true, true, true]),
            ("k", [false, true, true, true]),
            ("! k", [true, false, false, false]),
            ("k=", [false, true, false, false]),
            ("k == 5", [false, false, true, false]),
            ("k!=5", [true, true, false, true]),
            ("k in ()", [false, true, false, false]),
            ("k in(5,)", [false, true, true, false]),
            ("k in (5,,a)", [false, true, true, true]),
            ("k notin (a)", [true, true, true, false]),
            ("k>04", [false, false, true, false]),
            ("k<5", [false, false, false, false]),
            ("k,k!=in", [false, true, true, true]),
        ] {
            let requirements = parse(selector).unwrap();
            let holds = [None, Some(""), Some("5"), Some("a")]
                .map(|value| requirements.iter().all(|r| r.holds_for(value.map(str::as_bytes))));
            assert_eq!(holds, expected, "{selector}");
        }
    }

    #[test]
    fn refuses_what_the_apiserver_refuses() {
        for selector in [
            "k,",
            ",k",
            "!k=5",
            "!!k",
            "k>=5",
            "k>",
            "k>a",
            "k>-1",
            "k=-a",
            "k=a b",
            "k IN (5)",
            "k in (5 6)",
            "a/b/c",
            "k in (5,,)",
            "k in (,,)",
            "k===5",
            "k= =5",
            "k\0",
            "A.b/c",
        ] {
            assert_eq!(parse(selector), None, "{selector}");
        }
    }
}
