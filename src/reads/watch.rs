//! Answering a WATCH: where it starts, and whether the mirror can vouch for that.

use futures_util::future::BoxFuture;
use http::Response;

use super::{Miss, Reading, Resume, mark_as_gzip, respond, watch_body::Plan};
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
    limit::Reservation,
    mirror::OpenListing,
};

impl Reading<'_> {
    pub(super) async fn watch(
        &mut self,
        options: WatchOptions,
        end_requested: BoxFuture<'static, ()>,
    ) -> Result<Response<Body>, Miss> {
        let live = self.live.clone();
        let streams = live.schema.watch_list != WatchList::Refused;
        if options.needs_watch_list && !streams {
            return Err(Bypass::Parameter.into());
        }
        if live.is_stale() {
            return Err(Bypass::Stale.into());
        }
        let (after, state) = match options.start {
            WatchStart::After(revision) if live.is_from_a_lost_history(revision).await => {
                return Ok(self.too_old(revision, live.revision()));
            }
            WatchStart::After(revision) => (revision, None),
            WatchStart::Now(freshness) => (self.state(freshness).await?.revision, None),
            WatchStart::State(freshness) => {
                // Without streaming lists, the apiserver too starts from whatever it holds.
                let store = self.state(if streams { freshness } else { Freshness::Any }).await?;
                (store.revision, Some(store))
            }
        };
        let plan = Plan::new(self, options, end_requested);
        let subscription = match plan.subscribe(after) {
            Ok(subscription) => subscription,
            Err(_) if !matches!(options.start, WatchStart::After(_)) => {
                return Err(Bypass::NoProof.into());
            }
            Err(Unresumable { oldest }) => {
                return match Resume::new(plan, after) {
                    Some(resume) => Err(Miss::Resume(Box::new(resume))),
                    None => Ok(self.too_old(after, oldest)),
                };
            }
        };
        let crowding = plan.charge(&subscription)?;
        let is_gzip = plan.is_gzip;
        let initial = match state {
            Some(store) => {
                Some(self.initial_events(store, streams && options.bookmarks, is_gzip).await?)
            }
            None => None,
        };
        let body = plan.into_body(subscription, after, initial);
        let mut response = respond(&live.schema, true, body.holding_any(crowding));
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
    ) -> Result<(OpenListing, Reservation), Miss> {
        let schema = self.live.schema.clone();
        let detail = self.detail();
        let end = ends_in_bookmark.then(|| self.renderer().bookmark(store.revision, true));
        let start = move |view| {
            Listing::initial_events(view, schema, detail, end.unwrap_or_default(), is_gzip)
        };
        let (listing, room) =
            self.reads.scans.start(self.terms.client, self.view(store), start).await?;
        Ok((self.reads.mirrors.open_listing(listing), room))
    }

    fn too_old(&self, requested: Revision, oldest: Revision) -> Response<Body> {
        let error = self.renderer().error(&Status::too_old(requested, oldest));
        respond(&self.live.schema, true, Body::streamed(error))
    }

    fn renderer(&self) -> Renderer<'_> {
        Renderer { schema: &self.live.schema, detail: self.detail() }
    }
}
