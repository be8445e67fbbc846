//! The step that applies the config file's rules.

use std::sync::Arc;

use http::{Method, header};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tower::ServiceExt;

use super::{
    call::{Cacheable, Next, RuleUsed, Screened, Served},
    own_writes::OwnWrites,
    refusal::Refusal,
};
use crate::{
    api::{options::Verb, request::group_resource},
    mirror::MaxAge,
    reads::WithinMaxAge,
    rules::{Attributes, Rule, Rules},
};

pub struct ApplyRules {
    rules: Rules,
    /// `None` if no rule has a `max-age`.
    own_writes: Option<OwnWrites>,
    used: Family<[(&'static str, String); 2], Counter>,
}

impl ApplyRules {
    pub fn new(rules: Rules, registry: &mut Registry) -> Self {
        let own_writes = rules.iter().filter_map(|rule| rule.max_age).max().map(OwnWrites::new);
        let step = Self { rules, own_writes, used: Family::default() };
        registry.register("rule_requests", "Requests that a rule changed", step.used.clone());
        step.rules.iter().for_each(|rule| drop(step.counter(rule)));
        step
    }

    pub(super) async fn call(
        self: Arc<Self>,
        mut request: Screened,
        next: impl Next<Screened>,
    ) -> Result<Served, Refusal> {
        let Some(own_writes) = &self.own_writes else { return next.oneshot(request).await };
        let rule = self.allow_max_age(&mut request, own_writes);
        let write = WriteInFlight::of(&request, own_writes);

        let mut served = next.oneshot(request).await;
        write.finish(&served);
        if let (Some(rule), Ok(Served(_, response))) = (rule, &mut served)
            && response.extensions_mut().remove::<WithinMaxAge>().is_some()
        {
            self.counter(&rule).inc();
            response.extensions_mut().insert(RuleUsed(rule));
        }
        served
    }

    /// Returns the rule, if one allows this read an older answer.
    fn allow_max_age(&self, request: &mut Screened, own_writes: &OwnWrites) -> Option<Arc<Rule>> {
        let Cacheable { read, identity, max_age } = request.cacheable.as_mut().ok()?;
        if matches!(&read.options.verb, Verb::List(list) if list.start.is_some()) {
            return None;
        }
        let user_agent = request.call.request.headers().get(header::USER_AGENT);
        let (api_group, resource) = (&*read.resource.group, &*read.resource.plural);
        let attributes = Attributes {
            user: &identity.user.username,
            groups: &identity.user.groups,
            user_agent: user_agent.map(|agent| agent.as_bytes()).unwrap_or_default(),
            verb: read.verb(),
            api_group,
            resource,
            subresource: None,
            namespace: read.namespace.as_deref().unwrap_or_default(),
        };
        let (rule, age) =
            self.rules.effects_on(&attributes).max_age.filter(|(_, age)| !age.is_zero())?;
        *max_age = Some(MaxAge {
            age,
            own_write: own_writes.last(&identity.client, (api_group, resource)),
        });
        Some(rule)
    }

    fn counter(&self, rule: &Rule) -> Counter {
        self.used.get_or_create_owned(&[("rule", rule.name.clone()), ("effect", "max-age".into())])
    }
}

/// Records a write when it is dropped, because one whose caller hangs up may still take effect.
struct WriteInFlight<'a> {
    own_writes: &'a OwnWrites,
    /// `None` if the request is not a write.
    key: Option<u64>,
    /// A write by an unidentified caller makes everybody's reads strict, so it must be seen to succeed.
    counts: bool,
}

impl<'a> WriteInFlight<'a> {
    fn of(Screened { call, caller, .. }: &Screened, own_writes: &'a OwnWrites) -> Self {
        let writes = !matches!(*call.request.method(), Method::GET | Method::HEAD);
        let resource = writes.then(|| group_resource(call.request.uri())).flatten();
        let client = caller.client().map(|client| &**client);
        let key = resource.map(|(group, plural)| own_writes.key(client, (&group, &plural)));
        Self { own_writes, key, counts: client.is_some() }
    }

    fn finish(mut self, served: &Result<Served, Refusal>) {
        self.counts |=
            served.as_ref().is_ok_and(|Served(_, response)| response.status().is_success());
    }
}

impl Drop for WriteInFlight<'_> {
    fn drop(&mut self) {
        self.key.filter(|_| self.counts).inspect(|key| self.own_writes.record(*key));
    }
}
