//! Answering a LIST.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::Response;
use http_body::Frame;
use tokio::time::Instant;

use super::{MAX_LIST_TIME, Miss, Reading, mark_as_gzip, respond, scans::StartedListing};
use crate::{
    api::{
        fields,
        options::{Freshness, ListOptions},
        request::Bypass,
    },
    cache::{Listing, Paging, Segments, Store, View, gzip},
    http::Body,
    mirror::{Live, OpenListing, TooSlow},
    traffic::FromMirror,
};

impl Reading<'_> {
    pub(super) async fn list(&mut self, options: &ListOptions) -> Result<Response<Body>, Miss> {
        if self.live.is_stale() {
            return Err(Bypass::Stale.into());
        }
        if self.has_odd_pages(options) {
            return Err(Bypass::Selector.into());
        }
        if options.start.is_some() {
            self.live.note_later_page();
        }
        self.build_index().await;
        let StartedListing { listing, room } = self.start_listing(options).await?;
        let is_compressed = listing.is_compressed();
        let from_mirror = FromMirror { listed_bytes: listing.items_len(), events: None };
        let body = ListBody {
            listing: self.reads.mirrors.open_listing(listing),
            segments: self.reads.mirrors.segments.clone(),
            gzip: is_compressed.then(gzip::Stream::default),
            deadline: Instant::now() + MAX_LIST_TIME,
        };
        let mut response = respond(&self.live.schema, false, Body::new(body).holding(room));
        response.extensions_mut().insert(from_mirror);
        if is_compressed {
            mark_as_gzip(response.headers_mut());
        }
        Ok(response)
    }

    async fn start_listing(&mut self, options: &ListOptions) -> Result<StartedListing, Miss> {
        let scans = &self.reads.scans;
        let client = self.terms.client;
        let make_page = self.page_maker(options);
        if let Freshness::Exact(revision) = options.freshness
            && self.live.cache().is_long_rewind(revision)
        {
            // The turn comes first, so that a list that waits or is refused has taken nothing.
            let turn = scans.turn(client).await?;
            let rewind = self.live.cache().snapshot_at(revision).ok_or(Bypass::Revision)?;
            let selector = self.selector.clone();
            let namespaced = self.live.schema.namespaced;
            let make = move |store| make_page(View::new(store, selector, namespaced));
            return turn.start_after_rewind(client, rewind, make).await;
        }
        let store = self.state(options.freshness).await?;
        let view = self.view(store);
        let counts = options.limit.is_some() && self.counts_remaining();
        let is_long = view.is_long_scan() || (counts && view.is_long_count());
        scans.start(client, is_long, move || make_page(view)).await
    }

    /// The work of making the page out of a view. It borrows nothing, so any thread can do it.
    fn page_maker(&self, options: &ListOptions) -> impl FnOnce(View) -> Listing + Send + use<> {
        let live = self.live.clone();
        let detail = self.detail();
        let may_gzip = self.read.gzip;
        let namespace = self.read.namespace.clone();
        let start = options.start.clone();
        let limit = options.limit;
        let count_remaining = self.counts_remaining();
        move |view| {
            let namespace = namespace.as_deref();
            let start = start.as_deref();
            let paging = Paging { namespace, start, limit, count_remaining };
            let listing = Listing::list(view, live.schema.clone(), detail, paging, may_gzip);
            if listing.has_more_pages() {
                retain_for_later_pages(&live, listing.store());
            }
            listing
        }
    }

    /// The apiserver counts what remains only for lists without selectors.
    fn counts_remaining(&self) -> bool {
        self.read.options.labels.is_empty() && self.read.options.fields.is_empty()
    }

    /// The apiserver narrows a first page to a namespace or a name in the field selector, but not
    /// the later ones, so the keys in its tokens are relative to something else than ours. And for
    /// one name, a limit does not make a revision exact.
    fn has_odd_pages(&self, options: &ListOptions) -> bool {
        let required = |label| fields::required(&self.read.options.fields, label).is_some();
        let paged = options.limit.is_some() || options.start.is_some();
        let exact = matches!(options.freshness, Freshness::Exact(_));
        let narrows_to_a_namespace =
            self.read.namespace.is_none() && required("metadata.namespace");
        let is_one_exact_name = exact && required("metadata.name");
        paged && (narrows_to_a_namespace || is_one_exact_name)
    }
}

/// Weighing a snapshot and freeing others can take long, so the cache is not held for either.
fn retain_for_later_pages(live: &Live, store: &Store) {
    let Some(baseline) = live.cache().baseline_for(store.revision) else { return };
    let snapshot = baseline.weigh(store);
    let _evicted = live.cache().retain(snapshot);
}

struct ListBody {
    listing: OpenListing,
    segments: Arc<Segments>,
    gzip: Option<gzip::Stream>,
    deadline: Instant,
}

impl http_body::Body for ListBody {
    type Data = Bytes;
    type Error = TooSlow;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { listing, segments, gzip, deadline } = self.get_mut();
        if Instant::now() > *deadline {
            listing.cut_off();
        }
        let chunk = match listing.next_chunk(segments, gzip.as_mut()) {
            Ok(Some(chunk)) => Some(chunk),
            Ok(None) => gzip.take().map(gzip::Stream::finish),
            Err(too_slow) => return Poll::Ready(Some(Err(too_slow))),
        };
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.gzip.is_none() && self.listing.is_finished()
    }
}
