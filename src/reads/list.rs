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

use super::{MAX_LIST_TIME, Miss, Reading, mark_as_gzip, respond};
use crate::{
    api::{
        fields,
        options::{Freshness, ListOptions},
        request::Bypass,
    },
    cache::{Listing, Paging, Segments, gzip},
    http::Body,
    mirror::{OpenListing, TooSlow},
};

impl Reading<'_> {
    pub(super) async fn list(&mut self, options: &ListOptions) -> Result<Response<Body>, Miss> {
        let read = self.read;
        if self.live.is_stale() {
            return Err(Bypass::Stale.into());
        }
        if self.has_odd_pages(options) {
            return Err(Bypass::Selector.into());
        }
        if options.start.is_some() {
            self.live.note_later_page();
        }
        let store = self.state(options.freshness).await?;
        let schema = self.live.schema.clone();
        let detail = self.detail();
        let gzip = read.gzip;
        let namespace = read.namespace.clone();
        let start = options.start.clone();
        let limit = options.limit;
        let count_remaining = read.options.labels.is_empty() && read.options.fields.is_empty();
        let list = move |view| {
            let namespace = namespace.as_deref();
            let start = start.as_deref();
            Listing::list(
                view,
                schema,
                detail,
                Paging { namespace, start, limit, count_remaining },
                gzip,
            )
        };
        let (listing, room) =
            self.reads.scans.start(self.terms.client, self.view(store), list).await?;
        if listing.has_more_pages() {
            self.live.cache().retain(listing.store());
        }
        let compressed = listing.is_compressed();
        let segments = self.reads.mirrors.segments.clone();
        let listing = self.reads.mirrors.open_listing(listing);
        let body = ListBody {
            listing,
            segments,
            gzip: compressed.then(gzip::Stream::default),
            deadline: Instant::now() + MAX_LIST_TIME,
        };
        let mut response = respond(&self.live.schema, false, Body::new(body).holding(room));
        if compressed {
            mark_as_gzip(response.headers_mut());
        }
        Ok(response)
    }

    /// The apiserver narrows a first page to a namespace or a name in the field selector, but not
    /// the later ones, so the keys in its tokens are relative to something else than ours. And for
    /// one name, a limit does not make a revision exact.
    fn has_odd_pages(&self, options: &ListOptions) -> bool {
        let required = |label| fields::required(&self.read.options.fields, label).is_some();
        let paged = options.limit.is_some() || options.start.is_some();
        let exact = matches!(options.freshness, Freshness::Exact(_));
        paged
            && ((self.read.namespace.is_none() && required("metadata.namespace"))
                || (exact && required("metadata.name")))
    }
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
        let chunk = listing.next_chunk(segments, gzip.as_mut());
        let chunk = chunk.map(|chunk| chunk.or_else(|| Some(gzip.take()?.finish(&[]))));
        Poll::Ready(chunk.map(|chunk| chunk.map(Frame::data)).transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.gzip.is_none() && self.listing.is_finished()
    }
}
