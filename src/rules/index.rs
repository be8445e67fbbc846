//! Finding the few rules that a request could match, without trying each.
//!
//! Most rules name some text that a request must contain, such as `agent/v2.` in `*agent/v2.*`. One
//! pass over the request's attributes finds all such texts, however many rules there are.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::AhoCorasick;

use super::matcher::{Attributes, Matcher};

#[derive(Debug)]
pub struct RuleIndex {
    /// It is `None` if no rule needs a text, or if the texts are too many for one automaton.
    texts: Option<AhoCorasick>,
    /// For each of those texts, the positions of the rules that it makes candidates.
    rules_by_text: Vec<Vec<usize>>,
    /// The positions of the rules that are candidates for every request.
    unindexed: Vec<usize>,
}

impl RuleIndex {
    pub fn new<'a>(matchers: impl ExactSizeIterator<Item = &'a Matcher>) -> Self {
        let count = matchers.len();
        let mut rules_by_text = BTreeMap::<&str, Vec<usize>>::new();
        let mut unindexed = Vec::new();
        for (position, matcher) in matchers.enumerate() {
            let Some(texts) = matcher.telltale_texts() else {
                unindexed.push(position);
                continue;
            };
            for text in texts {
                rules_by_text.entry(text).or_default().push(position);
            }
        }
        match AhoCorasick::new(rules_by_text.keys()) {
            Ok(texts) if !rules_by_text.is_empty() => Self {
                texts: Some(texts),
                rules_by_text: rules_by_text.into_values().collect(),
                unindexed,
            },
            _ => Self { texts: None, rules_by_text: Vec::new(), unindexed: (0..count).collect() },
        }
    }

    /// The positions, in order, of all the rules that match the request, and of some that do not.
    pub fn candidates(&self, request: &Attributes<'_>) -> Vec<usize> {
        let mut candidates = self.unindexed.clone();
        let Some(texts) = &self.texts else { return candidates };
        // A caller can repeat a text many times in its User-Agent, and each must count only once.
        let mut found = BTreeSet::new();
        for attribute in request.searchable_texts() {
            found.extend(texts.find_overlapping_iter(attribute).map(|text| text.pattern()));
        }
        for text in found {
            candidates.extend(&self.rules_by_text[text]);
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::request::RequestInfo, rules::Glob};

    #[test]
    fn no_rule_that_matches_is_missed() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word =
            |letters: &str| {
                let len = random.usize(..4);
                String::from_iter((0..len).map(|_| {
                    random.choice(letters.as_bytes()).map(|byte| char::from(*byte)).unwrap()
                }))
            };
        let mut globs =
            || Vec::from_iter(word("ab*,").split_terminator(',').map(|text| Glob(text.into())));
        let matchers = Vec::from_iter((0..300).map(|_| Matcher {
            users: globs(),
            groups: globs(),
            user_agents: globs(),
            namespaces: globs(),
            ..Matcher::default()
        }));
        let index = RuleIndex::new(matchers.iter());
        let mut found_by_text = 0;
        for _ in 0..300 {
            let request = Attributes {
                user: &word("ab"),
                groups: &[word("ab"), word("ab")],
                user_agent: &word("ab").into_bytes(),
                info: RequestInfo { namespace: &word("ab"), ..RequestInfo::default() },
            };
            let matches = |position: &usize| matchers[*position].matches(&request);
            let found = Vec::from_iter(index.candidates(&request).into_iter().filter(matches));
            assert_eq!(found, Vec::from_iter((0..matchers.len()).filter(matches)), "{request:?}");
            found_by_text +=
                found.iter().filter(|position| !index.unindexed.contains(position)).count();
        }
        assert!(found_by_text > 0);
    }

    #[test]
    fn a_request_is_tried_only_against_the_rules_whose_text_it_has() {
        let matchers = Vec::from_iter((0..2500).map(|version| Matcher {
            user_agents: vec![Glob(format!("*agent/v{version}.*"))],
            ..Matcher::default()
        }));
        let request =
            Attributes { user_agent: b"my-agent/v17.2 agent/v17.2", ..Attributes::default() };
        assert_eq!(RuleIndex::new(matchers.iter()).candidates(&request), [17]);
    }
}
