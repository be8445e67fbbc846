//! The step that holds each client to its own limits.

use std::sync::Arc;

use tower::ServiceExt;

use super::{
    Connections,
    call::{Admitted, NextStep, Screened, Served, Shareable},
    refusal::Refusal,
};
use crate::{
    api::request::Class,
    limit::{ClientKey, Clients, RequestCost},
};

pub struct Limit {
    pub clients: Arc<Clients>,
    pub connections: Arc<Connections>,
}

impl Limit {
    pub(super) async fn call(
        self: Arc<Self>,
        Screened { call, caller, cacheable, shareable }: Screened,
        next: impl NextStep<Admitted>,
    ) -> Result<Served, Refusal> {
        let client = match caller.client() {
            Some(key) => {
                let client = self.clients.get(key);
                call.peer.claim(&client, &self.connections)?;
                client
            }
            None => self.clients.get(&Arc::new(ClientKey::unproven(call.peer.id))),
        };
        let shareable = shareable.ok();
        let may_be_absorbed =
            cacheable.is_ok() || shareable.as_ref().is_some_and(Shareable::has_a_chance);
        let paid = if may_be_absorbed { client.cost_of_a_read() } else { RequestCost::Forwarded };
        client.charge(call.class, paid).await?;
        let stays_open = matches!(call.class, Class::Watch | Class::Stream);
        let slot = if stays_open { Some(Arc::new(client.open_watch()?)) } else { None };
        let admitted =
            Admitted { call, caller, cacheable, shareable, client, paid, slot: slot.clone() };
        let Served { outcome, response } = next.oneshot(admitted).await?;
        let response = response.map(|body| body.holding_any(slot));
        Ok(Served { outcome, response })
    }
}
