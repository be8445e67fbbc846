//! A row for each kind of request, in bounded memory.
//!
//! Callers choose most of a row's names. Past a limit, new kinds therefore go into coarser rows. Each
//! user has a limit of its own, so that one who invents names blurs only its own rows.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use serde::{Deserialize, Serialize};

use crate::api::{identity::account_of, request::RequestInfo};

const OTHER: &str = "(other)";
const MAX_NAME_BYTES: usize = 128;

/// A new row is made only while there are fewer rows than this.
struct RowLimit {
    of_one_user: usize,
    of_all: usize,
}

const EXACT_ROWS: RowLimit = RowLimit { of_one_user: 400, of_all: 4000 };
const ROWS_FOR_ANY_AGENT: RowLimit = RowLimit { of_one_user: 500, of_all: 4500 };
const ROWS_FOR_ANY_RESOURCE: RowLimit = RowLimit { of_one_user: usize::MAX, of_all: 5000 };

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestKind {
    /// This is empty if the caller is not authenticated.
    pub user: String,
    pub user_agent: String,
    pub verb: String,
    /// The resource as a rule would name it. It is empty for a path such as `/version`.
    pub resource: String,
}

/// A [`RequestKind`], as it is found in a request.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Names<'a> {
    user: &'a [u8],
    user_agent: &'a [u8],
    verb: &'static str,
    /// The plural, the group and the subresource.
    resource: [&'a [u8]; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId(u64);

#[derive(Debug, Default)]
pub struct KindTable<T> {
    rows: HashMap<RowId, (RequestKind, T)>,
    rows_of_user: HashMap<String, usize>,
    hasher: RandomState,
}

impl<'a> Names<'a> {
    pub fn of(user: &'a str, user_agent: &'a [u8], info: &RequestInfo<'a>) -> Self {
        Self {
            user_agent: shortened(user_agent),
            verb: info.verb,
            resource: [info.resource, info.api_group, info.subresource]
                .map(|name| shortened(name.as_bytes())),
            ..Self::only(account_of(user))
        }
    }

    /// The key of a row in a table whose rows have only one name, such as a node's.
    pub(super) fn only(user: &'a str) -> Self {
        Self { user: shortened(user.as_bytes()), ..Self::default() }
    }

    fn kind(&self) -> RequestKind {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let [mut resource, group, subresource] = self.resource.map(text);
        for (separator, part) in [(".", group), ("/", subresource)] {
            if !part.is_empty() {
                resource += separator;
                resource += &part;
            }
        }
        RequestKind {
            user: text(self.user),
            user_agent: text(self.user_agent),
            verb: self.verb.into(),
            resource,
        }
    }
}

fn shortened(name: &[u8]) -> &[u8] {
    &name[..name.len().min(MAX_NAME_BYTES)]
}

impl<T: Default> KindTable<T> {
    /// The row in which a request with these names is counted. It is made if need be.
    pub fn row(&mut self, names: Names<'_>) -> (RowId, &mut T) {
        let (id, names) = self.choose(names);
        let (_, row) = self.rows.entry(id).or_insert_with(|| {
            let kind = names.kind();
            *self.rows_of_user.entry(kind.user.clone()).or_default() += 1;
            (kind, T::default())
        });
        (id, row)
    }

    /// The finest row that exists, or that there is room for.
    fn choose<'a>(&self, exact: Names<'a>) -> (RowId, Names<'a>) {
        let other = OTHER.as_bytes();
        let id = |names| RowId(self.hasher.hash_one(names));
        let any_agent = Names { user_agent: other, ..exact };
        let any_resource = Names { resource: [other, b"", b""], ..any_agent };
        let choices = [
            (exact, EXACT_ROWS),
            (any_agent, ROWS_FOR_ANY_AGENT),
            (any_resource, ROWS_FOR_ANY_RESOURCE),
        ];
        for (names, limit) in choices {
            let id = id(names);
            if self.rows.contains_key(&id) || self.has_room(exact.user, &limit) {
                return (id, names);
            }
        }
        let anyone = Names { user: other, ..any_resource };
        (id(anyone), anyone)
    }

    fn has_room(&self, user: &[u8], limit: &RowLimit) -> bool {
        let user = String::from_utf8_lossy(user);
        let own_rows = self.rows_of_user.get(&*user).copied().unwrap_or(0);
        self.rows.len() < limit.of_all && own_rows < limit.of_one_user
    }

    pub fn get_mut(&mut self, id: RowId) -> Option<&mut T> {
        self.rows.get_mut(&id).map(|(_, row)| row)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(RequestKind, T)> {
        self.rows.values()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        for (_, (kind, _)) in self.rows.extract_if(|_, (_, row)| !keep(row)) {
            self.rows_of_user.entry(kind.user).and_modify(|rows| *rows -= 1);
        }
        self.rows_of_user.retain(|_, rows| *rows > 0);
    }
}
