//! Counts of what the proxy asks for as itself, which is the work that it adds.

use std::sync::Arc;

use http::{Method, Response};
use prometheus_client::metrics::counter::Counter;

use crate::http::Body;

#[derive(Default)]
pub struct OwnTraffic {
    pub reads: Counter,
    pub reviews: Counter,
    pub bytes_received: Counter,
}

impl OwnTraffic {
    /// Counts a request that has been answered, and the bytes of that answer as they are read.
    pub(super) fn count(
        self: &Arc<Self>,
        method: &Method,
        response: Response<Body>,
    ) -> Response<Body> {
        // Reviews are all that the proxy posts.
        let requests = if method == Method::POST { &self.reviews } else { &self.reads };
        requests.inc();
        let traffic = self.clone();
        let on_data = move |data: &[u8]| {
            traffic.bytes_received.inc_by(data.len() as u64);
        };
        response.map(|body| body.measured(on_data))
    }
}
