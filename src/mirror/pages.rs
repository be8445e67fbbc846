//! Reading a whole collection in pages that fit the memory budget.
//!
//! A streaming list would save the requests, but the apiserver cuts one off when writes come faster than
//! it is read. It cannot cut off a page.

use tokio::time::timeout;

use super::{
    budget::OverBudget,
    failure::Failure,
    source::{MAX_ANSWER_BYTES, REQUEST_TIMEOUT, Source, get},
};
use crate::{
    api::{Revision, list::Page, object::Object, schema::Schema},
    cache::{Rebuild, Store},
    http::Body,
    upstream::SendError,
};

/// We ask for pages of about this size.
const PAGE_BYTES: usize = MAX_ANSWER_BYTES / 4;

/// The first page has as many items as client-go asks for. Later ones may have more, because the
/// apiserver's cache walks all the remaining keys for each page.
const FIRST_PAGE_ITEMS: usize = 500;
const MAX_PAGE_ITEMS: usize = 8000;

/// The collection at exactly `at`, or else at the latest revision. It shares with `earlier` every object
/// that has not changed. `charge` is told all that it holds beyond those.
pub async fn read_store(
    source: Source<'_>,
    schema: &Schema,
    at: Option<Revision>,
    earlier: Store,
    charge: impl FnMut(usize) -> Result<(), OverBudget>,
) -> Result<Store, Failure> {
    let mut rebuild = Rebuild::new(earlier);
    let take = |object| {
        rebuild.push(object);
        rebuild.new_weight()
    };
    let revision = read_pages(source, schema, at, take, charge).await?;
    Ok(rebuild.finish(revision))
}

/// Hands each object to `take`, which returns how many bytes it holds. Returns the list's revision.
pub async fn read_pages(
    source: Source<'_>,
    schema: &Schema,
    at: Option<Revision>,
    mut take: impl FnMut(Object) -> usize,
    mut charge: impl FnMut(usize) -> Result<(), OverBudget>,
) -> Result<Revision, Failure> {
    let mut position = match at {
        Some(revision) => format!("&resourceVersion={revision}&resourceVersionMatch=Exact"),
        None => String::new(),
    };
    let mut revision = at;
    let mut limit = FIRST_PAGE_ITEMS;
    let mut held = 0;
    loop {
        let path = format!("{}?limit={limit}{position}", source.resource.path(None));
        let response = get(source.link, &path, &source.form.accept(false)).await?;
        let reading = read_page(response.into_body(), |bytes| charge(held + bytes));
        let body = match timeout(REQUEST_TIMEOUT, reading).await.map_err(Failure::timed_out)? {
            Err(Failure::OverBudget(_)) if limit > 1 => {
                limit = limit.div_ceil(8);
                continue;
            }
            body => body?,
        };
        limit = next_limit(limit, body.len());
        let page = Page::parse(source.form.encoding, &body)?;
        if *revision.get_or_insert(page.revision) != page.revision {
            return Err(Failure::Transient("the pages of a list differ in revision".into()));
        }
        for item in page.items {
            held = take(Object::parse(schema, item)?);
        }
        charge(held)?;
        if page.continue_token.is_empty() {
            return Ok(page.revision);
        }
        let token = form_urlencoded::byte_serialize(page.continue_token.as_bytes());
        position = format!("&continue={}", String::from_iter(token));
    }
}

/// After a page of `limit` items and `bytes` bytes. It at most doubles, as the next items may be larger.
fn next_limit(limit: usize, bytes: usize) -> usize {
    (limit * PAGE_BYTES / bytes.max(1)).clamp(1, MAX_PAGE_ITEMS.min(2 * limit))
}

/// Stops as soon as the page is too large, on its own or for the budget.
async fn read_page(
    mut body: Body,
    mut charge: impl FnMut(usize) -> Result<(), OverBudget>,
) -> Result<Vec<u8>, Failure> {
    let mut page = Vec::new();
    while let Some(chunk) = body.chunk().await.map_err(|error| SendError::maybe_sent(&*error))? {
        if page.len() + chunk.len() > MAX_ANSWER_BYTES {
            return Err(OverBudget.into());
        }
        page.extend_from_slice(&chunk);
        charge(page.len())?;
    }
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_shrink_for_large_objects_and_grow_again_for_small_ones() {
        assert_eq!([next_limit(12, 12 << 20), next_limit(1, 9 << 20)], [4, 1]);
        let limits = std::iter::successors(Some(1), |limit| Some(next_limit(*limit, limit * 2048)));
        assert_eq!(Vec::from_iter(limits.skip(9).take(4)), [512, 1024, 2048, 2048]);
    }
}
