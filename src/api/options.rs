//! The query of a LIST, WATCH or GET, reduced to what it means.

use std::{borrow::Cow, time::Duration};

use super::{
    Revision,
    fields::{self, FieldTerm},
    labels, parse_revision,
    request::Bypass,
    selector::Requirement,
    token::ContinueToken,
    units::parse_duration,
};

/// Longer selectors are forwarded: a feed keeps its selector, and evaluates it for each event.
pub const MAX_SELECTOR_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub labels: Vec<Requirement>,
    pub fields: Vec<FieldTerm>,
    /// The selectors as the apiserver gives them to its authorizer: as the caller wrote them, but
    /// empty on a legacy watch path.
    pub label_selector: String,
    pub field_selector: String,
    pub pretty: Option<bool>,
    pub verb: Verb,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verb {
    List(ListOptions),
    Watch(WatchOptions),
}

/// How recent a state the caller needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Any,
    /// Includes every write that finished before the request arrived.
    MostRecent,
    NotOlderThan(Revision),
    Exact(Revision),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListOptions {
    pub freshness: Freshness,
    pub limit: Option<usize>,
    /// Where a later page starts, relative to the request's namespace.
    pub start: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WatchOptions {
    pub start: WatchStart,
    /// The caller sent `sendInitialEvents`, which not every upstream accepts.
    pub needs_watch_list: bool,
    /// Whether the query says `watch`. If only the path does, the apiserver never turns the watch into
    /// a streaming list, so its initial events may be of any age and end in no bookmark.
    pub has_watch_parameter: bool,
    pub bookmarks: bool,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchStart {
    /// The changes after a revision.
    After(Revision),
    /// The changes from now on.
    Now(Freshness),
    /// An ADDED event for each object, then the changes.
    State(Freshness),
}

impl Options {
    pub fn parse(query: &str) -> Result<Self, Bypass> {
        Self::parse_with(query, false)
    }

    /// The query of a legacy `watch/` path, which may end in the name of one object.
    pub fn parse_legacy_watch(query: &str, name: Option<&str>) -> Result<Self, Bypass> {
        let mut options = Self::parse_with(query, true)?;
        options.label_selector.clear();
        options.field_selector.clear();
        let Some(name) = name else { return Ok(options) };
        if options.fields.is_empty() {
            let label = "metadata.name".into();
            options.fields.push(FieldTerm { label, equal: true, value: name.into() });
        }
        // The apiserver refuses a field selector that does not repeat the name.
        if fields::required(&options.fields, "metadata.name") != Some(name) {
            return Err(Bypass::Selector);
        }
        Ok(options)
    }

    fn parse_with(query: &str, path_watches: bool) -> Result<Self, Bypass> {
        let query = Query::parse(query, &Query::OF_A_COLLECTION).ok_or(Bypass::Parameter)?;
        let label_selector = query.get("labelSelector").unwrap_or_default();
        let field_selector = query.get("fieldSelector").unwrap_or_default();
        if label_selector.len() + field_selector.len() > MAX_SELECTOR_BYTES {
            return Err(Bypass::Selector);
        }
        Ok(Self {
            labels: labels::parse(label_selector).ok_or(Bypass::Selector)?,
            fields: fields::parse(field_selector).ok_or(Bypass::Selector)?,
            label_selector: label_selector.into(),
            field_selector: field_selector.into(),
            pretty: query.optional("pretty", parse_pretty).ok_or(Bypass::Parameter)?,
            verb: query.verb(path_watches).ok_or(Bypass::Parameter)?,
        })
    }

    /// Whether it is a watch whose first events are the existing objects.
    pub fn starts_with_the_state(&self) -> bool {
        matches!(self.verb, Verb::Watch(watch) if matches!(watch.start, WatchStart::State(_)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct GetOptions {
    pub freshness: Freshness,
    pub pretty: Option<bool>,
}

impl GetOptions {
    const KNOWN: [&'static str; 3] = ["pretty", "resourceVersion", "timeout"];

    pub fn parse(query: &str) -> Option<Self> {
        let query = Query::parse(query, &Self::KNOWN)?;
        query.optional("timeout", |value| parse_duration(value).ok())?;
        let freshness = match query.text("resourceVersion") {
            None => Freshness::MostRecent,
            Some("0") => Freshness::Any,
            Some(text) => Freshness::NotOlderThan(parse_revision(text.as_bytes())?),
        };
        Some(Self { freshness, pretty: query.optional("pretty", parse_pretty)? })
    }
}

/// Known parameters, each given once.
struct Query<'a> {
    pairs: Vec<(Cow<'a, str>, Cow<'a, str>)>,
}

impl<'a> Query<'a> {
    const OF_A_COLLECTION: [&'static str; 12] = [
        "allowWatchBookmarks",
        "continue",
        "fieldSelector",
        "labelSelector",
        "limit",
        "pretty",
        "resourceVersion",
        "resourceVersionMatch",
        "sendInitialEvents",
        "timeout",
        "timeoutSeconds",
        "watch",
    ];

    fn parse(text: &'a str, known: &[&str]) -> Option<Self> {
        // Go drops a pair that holds a semicolon or a bad escape, where our decoder would keep it.
        let is_escape =
            |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        if text.contains(';') || !text.split('%').skip(1).all(is_escape) {
            return None;
        }
        let mut query = Self { pairs: Vec::new() };
        for (key, value) in form_urlencoded::parse(text.as_bytes()) {
            let is_known = known.contains(&&*key) && query.get(&key).is_none();
            if !is_known || value.contains(char::REPLACEMENT_CHARACTER) {
                return None;
            }
            query.pairs.push((key, value));
        }
        Some(query)
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.pairs.iter().find(|(candidate, _)| candidate == key).map(|(_, value)| &**value)
    }

    /// A string parameter, for which empty means unset.
    fn text(&self, key: &str) -> Option<&str> {
        self.get(key).filter(|value| !value.is_empty())
    }

    /// `Some(None)` if the parameter is absent, and `None` if it is unreadable.
    fn optional<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
        self.get(key).map_or(Some(None), |value| parse(value).map(Some))
    }

    fn verb(&self, path_watches: bool) -> Option<Verb> {
        self.optional("timeout", |value| parse_duration(value).ok())?;
        let limit = self.optional("limit", |value| value.parse::<i64>().ok())?;
        let timeout = self.optional("timeoutSeconds", |value| value.parse::<u32>().ok())?;
        let bookmarks = self.optional("allowWatchBookmarks", parse_bool)?.unwrap_or(false);
        let initial_events = self.optional("sendInitialEvents", parse_bool)?;
        let revision = match self.text("resourceVersion") {
            Some(text) => Some(parse_revision(text.as_bytes())?),
            None => None,
        };
        let has_watch_parameter = self.optional("watch", parse_bool)? == Some(true);
        // Without `watch`, the apiserver validates the query as that of a list, whatever the path.
        if initial_events.is_some() && !has_watch_parameter {
            return None;
        }
        if has_watch_parameter || path_watches {
            let start = match self.watch_start(revision, initial_events)? {
                WatchStart::State(_) if !has_watch_parameter => WatchStart::State(Freshness::Any),
                start => start,
            };
            return Some(Verb::Watch(WatchOptions {
                start,
                needs_watch_list: initial_events.is_some(),
                has_watch_parameter,
                bookmarks,
                timeout: timeout.filter(|s| *s > 0).map(|s| Duration::from_secs(s.into())),
            }));
        }
        let limit = limit.and_then(|limit| usize::try_from(limit).ok()).filter(|limit| *limit > 0);
        self.list(revision, limit).map(Verb::List)
    }

    fn list(&self, revision: Option<Revision>, limit: Option<usize>) -> Option<ListOptions> {
        let matching = self.text("resourceVersionMatch");
        if let Some(token) = self.text("continue") {
            // With revision 0, apiservers disagree on whether the limit counts.
            if revision.is_some() || matching.is_some() {
                return None;
            }
            let token = ContinueToken::decode(token)?;
            let freshness = Freshness::Exact(token.revision);
            return Some(ListOptions { freshness, limit, start: Some(token.start) });
        }
        let (freshness, limit) = match (revision, matching) {
            (None, None) => (Freshness::MostRecent, limit),
            (Some(0), None | Some("NotOlderThan")) => (Freshness::Any, None),
            (Some(n @ 1..), None) if limit.is_some() => (Freshness::Exact(n), limit),
            (Some(n @ 1..), None | Some("NotOlderThan")) => (Freshness::NotOlderThan(n), limit),
            (Some(n @ 1..), Some("Exact")) => (Freshness::Exact(n), limit),
            _ => return None,
        };
        Some(ListOptions { freshness, limit, start: None })
    }

    fn watch_start(&self, revision: Option<Revision>, initial: Option<bool>) -> Option<WatchStart> {
        let required_match = initial.map(|_| "NotOlderThan");
        if self.text("resourceVersionMatch") != required_match || self.text("continue").is_some() {
            return None;
        }
        let freshness = match revision {
            None => Freshness::MostRecent,
            Some(0) => Freshness::Any,
            Some(n) if initial == Some(true) => Freshness::NotOlderThan(n),
            Some(n) => return Some(WatchStart::After(n)),
        };
        Some(if initial == Some(false) {
            WatchStart::Now(freshness)
        } else {
            WatchStart::State(freshness)
        })
    }
}

fn parse_bool(text: &str) -> Option<bool> {
    Some(!is_false(text))
}

/// The apiserver takes every other spelling, even an empty one, as true.
pub fn is_false(text: &str) -> bool {
    text == "0" || text.eq_ignore_ascii_case("false")
}

fn parse_pretty(text: &str) -> Option<bool> {
    text.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::{Freshness::*, *};

    #[test]
    fn list_semantics() {
        for (query, expected) in [
            ("limit=5", (MostRecent, Some(5))),
            ("resourceVersion=&limit=-1&timeout=5s", (MostRecent, None)),
            ("resourceVersion=0&limit=5", (Any, None)),
            ("resourceVersion=7", (NotOlderThan(7), None)),
            ("resourceVersion=7&limit=5", (Exact(7), Some(5))),
            (
                "resourceVersion=7&limit=5&resourceVersionMatch=NotOlderThan",
                (NotOlderThan(7), Some(5)),
            ),
            ("resourceVersion=7&resourceVersionMatch=Exact&watch=FALSE", (Exact(7), None)),
        ] {
            let Verb::List(list) = Options::parse(query).unwrap().verb else { panic!("{query}") };
            assert_eq!((list.freshness, list.limit), expected, "{query}");
        }
    }

    #[test]
    fn anything_doubtful_is_forwarded() {
        for query in [
            "shardSelector=x",
            "limit=1&limit=2",
            "limit=",
            "timeout=zz",
            "resourceVersion=00",
            "resourceVersionMatch=NotOlderThan",
            "resourceVersion=0&resourceVersionMatch=Exact",
            "sendInitialEvents=true",
            "watch=1&sendInitialEvents=true",
            "watch=1&timeoutSeconds=-1",
            "fieldSelector=metadata.name=a;b",
            "fieldSelector=metadata.name=%zz",
            "fieldSelector=metadata.name=%ff",
        ] {
            assert_eq!(Options::parse(query), Err(Bypass::Parameter), "{query}");
        }
    }
}
