//! Answering a WATCH: where it starts, and whether the mirror can vouch for that.

use futures_util::future::BoxFuture;
use http::Response;

use super::{
    Miss, Reading, Replay, mark_as_gzip, respond,
    scans::StartedListing,
    watch_body::{InitialEvents, WatchPlan, is_streaming_list},
};
use crate::{
    api::{
        Revision,
        options::{Freshness, WatchOptions, WatchStart},
        render::Renderer,
        request::Bypass,
        schema::WatchList,
        status::Status,
    },
    cache::{Listing, Store, Unresumable},
    http::Body,
    limit::Shed,
    traffic::FromMirror,
};

impl Reading<'_> {
    pub(super) async fn watch(
        &mut self,
        options: WatchOptions,
        end_requested: BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Miss> {
        match self.start_watch(options, end_requested).await {
            Err(miss) if is_streaming_list(options) && self.should_fall_back(&miss) => {
                Err(Miss::FallBackToList)
            }
            answer => answer,
        }
    }

    /// Whether the caller of a streaming list is better off with a list from the mirror. client-go would
    /// repeat the streaming list after a 429 for as long as there is no apiserver.
    fn should_fall_back(&self, miss: &Miss) -> bool {
        match miss {
            Miss::Shed(Shed::Unreachable) => true,
            Miss::Forward(Bypass::NoProof) => {
                let fallbacks = &self.reads.fallbacks;
                !fallbacks.is_repeat(self.terms.client, &self.read.resource, &self.selector)
            }
            _ => false,
        }
    }

    async fn start_watch(
        &mut self,
        options: WatchOptions,
        end_requested: BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Miss> {
        let live = self.live.clone();
        let streams = live.schema.watch_list != WatchList::Refused && options.has_watch_parameter;
        if options.needs_watch_list && !streams {
            return Err(Bypass::Parameter.into());
        }
        if live.is_stale() {
            return Err(Bypass::Stale.into());
        }
        let mut initial_state = None;
        let after = match options.start {
            WatchStart::After(revision) => {
                if live.is_from_a_lost_history(revision).await {
                    return Ok(self.too_old(revision, live.revision()));
                }
                revision
            }
            WatchStart::Now(freshness) => {
                self.build_index().await;
                self.state(freshness).await?.revision
            }
            WatchStart::State(freshness) => {
                // Without streaming lists, the apiserver too starts from whatever it holds.
                let freshness = if streams { freshness } else { Freshness::Any };
                self.build_index().await;
                let store = self.state(freshness).await?;
                let revision = store.revision;
                initial_state = Some(store);
                revision
            }
        };
        let plan = WatchPlan::new(self, options, end_requested);
        let mut subscription = match plan.subscribe(after) {
            Ok(subscription) => subscription,
            Err(Unresumable { oldest }) if matches!(options.start, WatchStart::After(_)) => {
                return match Replay::new(plan, after) {
                    Some(replay) => Err(Miss::Replay(Box::new(replay))),
                    None => Ok(self.too_old(after, oldest)),
                };
            }
            // The log has already moved past the state that was proven.
            Err(_) => return Err(Bypass::NoProof.into()),
        };
        let crowding = plan.charge(&mut subscription)?;
        let is_gzip = plan.is_gzip;
        let mut initial = None;
        if let Some(store) = initial_state {
            let ends_in_bookmark = streams && options.bookmarks;
            initial = Some(self.initial_events(store, ends_in_bookmark, is_gzip).await?);
        }
        let gzip = plan.new_gzip_stream();
        let listed_bytes = initial.as_ref().map_or(0, |initial| initial.bytes);
        let from_mirror = FromMirror { listed_bytes, events: Some(plan.sent.clone()) };
        let body = plan.into_body(subscription, after, initial, gzip);
        let mut response = respond(&live.schema, true, body.holding_any(crowding));
        response.extensions_mut().insert(from_mirror);
        if is_gzip {
            mark_as_gzip(response.headers_mut());
        }
        Ok(response)
    }

    async fn initial_events(
        &self,
        store: Store,
        ends_in_bookmark: bool,
        is_gzip: bool,
    ) -> Result<InitialEvents, Miss> {
        let schema = self.live.schema.clone();
        let detail = self.detail();
        let tail = if ends_in_bookmark {
            self.renderer().bookmark(store.revision, true)
        } else {
            Vec::new()
        };
        let view = self.view(store);
        let is_long = view.is_long_scan();
        let make = move || Listing::initial_events(view, schema, detail, tail, is_gzip);
        let StartedListing { listing, room } =
            self.reads.scans.start(self.terms.client, is_long, make).await?;
        let bytes = listing.items_len();
        Ok(InitialEvents { listing: self.reads.mirrors.open_listing(listing), bytes, _room: room })
    }

    fn too_old(&self, requested: Revision, oldest: Revision) -> Response<Body> {
        let error = self.renderer().error(&Status::too_old(requested, oldest));
        respond(&self.live.schema, true, Body::streamed(error))
    }

    fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.live.schema, detail: self.detail() }
    }
}
