//! The body of one list, or the initial events of one watch, produced a chunk at a time.
//!
//! A listing holds a snapshot and a position, never a body, so concurrent lists cost little memory.

use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::{
    Segments, Store, View,
    gzip::{Piece, Stream},
    outline::{MAX_SEGMENT_BYTES, Outline, Run},
    segments::{Layout, SegmentKey},
    view::KEYS_PER_TEST,
};
use crate::api::{
    accept::Encoding,
    event::EventType,
    object::Key,
    render::{Detail, ListMeta, Renderer},
    schema::Schema,
    token::ContinueToken,
};

/// Smaller pieces are joined into one chunk, since each chunk costs a write.
const MIN_CHUNK_BYTES: usize = 32 << 10;

/// The apiserver compresses only bodies above this size.
const GZIP_THRESHOLD: usize = 128 << 10;

/// Which page of a list to send.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging<'a> {
    /// Tokens are relative to the request's namespace, and so cannot point outside it.
    pub namespace: Option<&'a str>,
    pub start: Option<&'a str>,
    pub limit: Option<usize>,
    /// The apiserver counts what remains only for lists without selectors.
    pub count_remaining: bool,
}

#[derive(Debug)]
pub struct Listing {
    view: View,
    schema: Arc<Schema>,
    detail: Detail,
    /// The layout of its next segment.
    layout: Layout,
    /// It is not kept alive, because under writes each slow or waiting listing would hold another.
    outline: Weak<Outline>,
    runs_sent: usize,
    from: Key,
    /// How many matches are still to be sent.
    left: usize,
    last_key: Option<Key>,
    /// The encoded size of all its items.
    items_len: usize,
    largest_item: usize,
    /// How many objects were tested against the selector.
    tested: usize,
    /// How many objects follow this page, if they were counted.
    counted: usize,
    head: Vec<u8>,
    tail: Vec<u8>,
    /// A small body is not compressed, even for a caller who takes gzip.
    is_compressed: bool,
    has_more_pages: bool,
}

impl Listing {
    pub fn list(
        view: View,
        schema: Arc<Schema>,
        detail: Detail,
        paging: Paging<'_>,
        may_gzip: bool,
    ) -> Self {
        let prefix = paging.namespace.map(|namespace| format!("{namespace}/")).unwrap_or_default();
        let from = Key::from([&prefix, paging.start.unwrap_or_default()].concat());
        let limit = paging.limit.unwrap_or(usize::MAX);
        let mut listing = Self::new(view, schema, detail, Layout::FirstItems, from, limit);

        let revision = listing.view.store().revision;
        let mut meta = ListMeta { revision: Some(revision), ..ListMeta::default() };
        // As in the apiserver, a full page has a token if any key follows, matching or not.
        if listing.left == limit
            && let Some(last) = &listing.last_key
            && listing.view.following(last).next().is_some()
        {
            let relative = last.strip_prefix(&prefix).unwrap_or(last);
            meta.continue_token = ContinueToken::after(relative, revision).encode();
            if paging.count_remaining {
                listing.counted = listing.view.following(last).count();
                meta.remaining = Some(listing.counted);
            }
            listing.has_more_pages = true;
        }
        let separated_len = listing.separated_len();
        let (head, tail) = listing.renderer().list_envelope(&meta, separated_len);
        listing.is_compressed =
            may_gzip && head.len() + separated_len + tail.len() > GZIP_THRESHOLD;
        listing.head = head;
        listing.tail = tail;
        listing
    }

    /// An ADDED event for each match, then `tail`.
    pub fn initial_events(
        view: View,
        schema: Arc<Schema>,
        detail: Detail,
        tail: Vec<u8>,
        may_gzip: bool,
    ) -> Self {
        let mut listing =
            Self::new(view, schema, detail, Layout::AddedEvents, Key::default(), usize::MAX);
        listing.is_compressed = may_gzip && listing.separated_len() > GZIP_THRESHOLD;
        listing.tail = tail;
        listing
    }

    pub fn store(&self) -> &Store {
        self.view.store()
    }

    /// What finding its items cost, as a number of objects that could be tested in that time.
    pub fn work(&self) -> usize {
        self.tested + self.counted / KEYS_PER_TEST
    }

    /// The encoded size of all its items.
    pub fn items_len(&self) -> usize {
        self.items_len
    }

    /// The most that a reader who stops can leave us holding: two chunks, and the matches found.
    pub fn max_held_bytes(&self) -> usize {
        let chunk = MIN_CHUNK_BYTES + MAX_SEGMENT_BYTES + self.largest_item;
        self.items_len.min(2 * chunk) + self.left.min(self.tested) * size_of::<usize>()
    }

    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    pub fn has_more_pages(&self) -> bool {
        self.has_more_pages
    }

    pub fn is_finished(&self) -> bool {
        self.left == 0 && self.head.is_empty() && self.tail.is_empty()
    }

    /// If it [`Self::is_compressed`], it needs the response's `gzip` stream, which the caller finishes.
    pub fn next_chunk(
        &mut self,
        segments: &Segments,
        mut gzip: Option<&mut Stream>,
    ) -> Option<Bytes> {
        let mut parts = Vec::new();
        let mut len = 0;
        while let Some(piece) = self.next_piece(segments, gzip.is_some()) {
            let bytes = match &mut gzip {
                Some(gzip) => gzip.push(&piece),
                None => piece.bytes,
            };
            // Plain segments go out as they are: a reader that lags would hold a large joined copy.
            if self.items_len >= MIN_CHUNK_BYTES && !self.is_compressed {
                return Some(bytes);
            }
            len += bytes.len();
            parts.push(bytes);
            if len >= MIN_CHUNK_BYTES && self.left > 0 {
                break;
            }
        }
        (len > 0).then(|| parts.concat().into())
    }

    fn next_piece(&mut self, segments: &Segments, is_gzip: bool) -> Option<Piece> {
        let plain = if !self.head.is_empty() {
            Piece::plain(std::mem::take(&mut self.head))
        } else if let Some(segment) = self.next_segment(segments) {
            if self.is_compressed {
                return Some(segment);
            }
            segment
        } else if !self.tail.is_empty() {
            Piece::plain(std::mem::take(&mut self.tail))
        } else {
            return None;
        };
        Some(if is_gzip { Piece::stored(&plain.bytes) } else { plain })
    }

    /// A listing of up to `limit` matches whose keys are not below `from`, with nothing around them.
    fn new(
        mut view: View,
        schema: Arc<Schema>,
        detail: Detail,
        layout: Layout,
        from: Key,
        limit: usize,
    ) -> Self {
        let tested = if view.needs_tests() { view.find_matches(&from, limit) } else { 0 };
        let outline = Outline::of(&view, &from, limit, Renderer { schema: &schema, detail });
        Self {
            view,
            schema,
            detail,
            layout,
            outline: Arc::downgrade(&outline),
            runs_sent: 0,
            from,
            left: outline.count(),
            last_key: outline.last_key().cloned(),
            items_len: outline.items_len(),
            largest_item: outline.largest_item(),
            tested,
            counted: 0,
            head: Vec::new(),
            tail: Vec::new(),
            is_compressed: false,
            has_more_pages: false,
        }
    }

    fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.schema, detail: self.detail }
    }

    /// The size of all its items, with the commas that JSON has between them.
    fn separated_len(&self) -> usize {
        match self.schema.encoding {
            Encoding::Json => self.items_len + self.left.saturating_sub(1),
            Encoding::Protobuf => self.items_len,
        }
    }

    /// A small body is cheaper to encode again than to look up. A plain one that is larger than the
    /// pool would push out its own start before anyone came back for it.
    fn is_worth_sharing(&self, segments: &Segments) -> bool {
        self.is_compressed() || (MIN_CHUNK_BYTES..=segments.plain_limit).contains(&self.items_len)
    }

    /// Once the mirror has let go of the outline, each run is found again.
    fn next_run(&self) -> Option<Run> {
        if self.left == 0 {
            return None;
        }
        match self.outline.upgrade() {
            Some(outline) => outline.runs.get(self.runs_sent).cloned(),
            None => {
                Run::take_from(&mut self.view.scan(&self.from).take(self.left), self.renderer())
            }
        }
    }

    fn next_segment(&mut self, segments: &Segments) -> Option<Piece> {
        let run = self.next_run()?;
        let segment = if self.is_worth_sharing(segments) {
            let serials = run.serials.clone();
            let key = SegmentKey { layout: self.layout, detail: self.detail, serials };
            segments.get(&key, self.is_compressed(), || self.encode(&run))
        } else {
            self.encode(&run)
        };
        self.runs_sent += 1;
        self.left -= run.serials.len();
        self.from = [&run.last_key, "\0"].concat().into();
        if self.layout == Layout::FirstItems {
            self.layout = Layout::LaterItems;
        }
        Some(segment)
    }

    fn encode(&self, run: &Run) -> Piece {
        let count = run.serials.len();
        let mut plain = Vec::with_capacity(run.items_len + count);
        for object in self.view.scan(&self.from).take(count) {
            if self.layout == Layout::AddedEvents {
                self.renderer().event(&mut plain, EventType::Added, object, object.revision);
                continue;
            }
            let first = self.layout == Layout::FirstItems && plain.is_empty();
            if self.schema.encoding == Encoding::Json && !first {
                plain.push(b',');
            }
            self.renderer().item(&mut plain, object);
        }
        if self.is_compressed { Piece::deflated(&plain) } else { Piece::plain(plain) }
    }
}
