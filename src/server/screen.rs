//! The step that decides whether a mirror may answer a request at all.

use std::sync::Arc;

use super::{
    OffSwitch,
    call::{Authenticated, Cacheable, Call, Screened},
};
use crate::{api::request::Bypass, auth::Caller, mirror::Policy, reads::Savings};

pub struct Screen {
    pub policy: Policy,
    /// Whether `--observe` is given.
    pub observing: bool,
    pub off_switch: Arc<OffSwitch>,
}

impl Screen {
    pub(super) fn call(&self, Authenticated { call, caller }: Authenticated) -> Screened {
        Screened { cacheable: self.cacheable(&call, &caller), call, caller }
    }

    fn cacheable(&self, call: &Call, caller: &Caller) -> Result<Cacheable, Bypass> {
        let read = call.read.clone()?;
        if call.request.headers().keys().any(|name| name.as_str().starts_with("impersonate-")) {
            return Err(Bypass::Impersonation);
        }
        let identity = caller.identity().ok_or(Bypass::Unauthenticated)?.clone();
        if !self.policy.allows(&read.resource) {
            return Err(Bypass::Resource);
        }
        if self.observing {
            return Err(Bypass::Observe);
        }
        if !self.off_switch.is_on() {
            return Err(Bypass::SwitchedOff);
        }
        Ok(Cacheable { read, identity, max_age: None, savings: Savings::default() })
    }
}
