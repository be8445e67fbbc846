//! The step that decides whether a request may have any answer but the apiserver's own.

use std::sync::Arc;

use http_body::Body as _;

use super::{
    OffSwitch,
    call::{Authenticated, Cacheable, Call, Screened, Shareable},
};
use crate::{
    api::request::Bypass,
    auth::{Caller, Identity},
    gets::SharedGets,
    mirror::Policy,
    reads::Savings,
};

pub struct Screen {
    pub policy: Policy,
    /// There is none with `--share-gets=false`.
    pub gets: Option<Arc<SharedGets>>,
    /// Whether `--observe` is given.
    pub observing: bool,
    pub off_switch: Arc<OffSwitch>,
}

impl Screen {
    pub(super) fn call(&self, Authenticated { call, caller }: Authenticated) -> Screened {
        let cacheable = self.cacheable(&call, &caller);
        let shareable = self.shareable(&call, &caller);
        Screened { call, caller, cacheable, shareable }
    }

    fn cacheable(&self, call: &Call, caller: &Caller) -> Result<Cacheable, Bypass> {
        let read = call.read.clone()?;
        let identity = own_identity(call, caller)?;
        if !self.policy.allows(&read.resource) {
            return Err(Bypass::Resource);
        }
        self.check_that_we_serve()?;
        Ok(Cacheable { read, identity, max_age: None, savings: Savings::default() })
    }

    fn shareable(&self, call: &Call, caller: &Caller) -> Result<Shareable, Bypass> {
        // A caller who is slow to send a body would keep others waiting.
        let get = call.get.clone().filter(|_| call.request.body().is_end_stream());
        let (get, gets) = get.zip(self.gets.as_ref()).ok_or(Bypass::Verb)?;
        if matches!(caller, Caller::Token { on_grace: true, .. }) {
            return Err(Bypass::Unauthenticated);
        }
        let identity = own_identity(call, caller)?;
        if !self.policy.allows_shared_gets(&get.resource) {
            return Err(Bypass::Resource);
        }
        self.check_that_we_serve()?;
        let is_in_demand = gets.demand.lock().is_in_demand(&get.variant, 1, call.arrived);
        Ok(Shareable { get, identity, is_in_demand, max_age: None })
    }

    fn check_that_we_serve(&self) -> Result<(), Bypass> {
        if self.observing {
            return Err(Bypass::Observe);
        }
        if !self.off_switch.is_on() {
            return Err(Bypass::SwitchedOff);
        }
        Ok(())
    }
}

/// Who the caller is, if it is proven and asks as itself.
fn own_identity(call: &Call, caller: &Caller) -> Result<Arc<Identity>, Bypass> {
    if call.request.headers().keys().any(|name| name.as_str().starts_with("impersonate-")) {
        return Err(Bypass::Impersonation);
    }
    caller.identity().cloned().ok_or(Bypass::Unauthenticated)
}
