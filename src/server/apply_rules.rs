//! The step that applies the config file's rules.

use std::sync::Arc;

use tower::ServiceExt;

use super::{
    call::{Cacheable, NextStep, RequestOutcome, RuleSlots, RuleUsed, Screened, Served},
    loaded_rules::{LoadedRules, RuleState},
    own_writes::{OwnWrites, WriteInFlight},
    refusal::Refusal,
};
use crate::{
    api::{
        noise::Noise,
        options::Verb,
        request::{Class, Read, user_agent},
    },
    limit::{ClientKey, RuleLimits, Shed, Slot},
    mirror::MaxAge,
    reads::WithinMaxAge,
    rules::{Attributes, Effect, Rule},
};

pub struct ApplyRules {
    rules: LoadedRules,
    limits: RuleLimits,
    /// They are kept even if no rule has a `max-age`, since a reload may bring one.
    own_writes: OwnWrites,
}

/// What the rules have allowed a request.
#[derive(Default)]
struct Allowed<'a> {
    /// Its places under `concurrency`, which it keeps until its response has ended.
    slots: Vec<Slot>,
    /// What changes its answer, should that come from the cache.
    on_a_hit: Vec<(Effect, Arc<RuleState>)>,
    write: Option<WriteInFlight<'a>>,
}

impl ApplyRules {
    pub fn new(rules: LoadedRules) -> Self {
        Self { rules, limits: RuleLimits::default(), own_writes: OwnWrites::default() }
    }

    pub(super) async fn call(
        self: Arc<Self>,
        mut request: Screened,
        next: impl NextStep<Screened>,
    ) -> Result<Served, Refusal> {
        let Allowed { slots, on_a_hit, write } = self.apply(&mut request)?;
        let slots = (!slots.is_empty()).then(|| RuleSlots(slots.into()));
        if let Some(slots) = slots.as_ref().filter(|_| request.call.class == Class::Stream) {
            request.call.request.extensions_mut().insert(slots.clone());
        }
        let Served { outcome, mut response } = next.oneshot(request).await?;
        if let Some(write) = write {
            write.finish(response.status().is_success());
        }
        let used_max_age = response.extensions_mut().remove::<WithinMaxAge>().is_some();
        if outcome == RequestOutcome::Hit {
            for (effect, state) in on_a_hit {
                if matches!(effect, Effect::MaxAge | Effect::GetMaxAge) && !used_max_age {
                    continue;
                }
                state.note_changed(effect);
                if !self.rules.is_dry(&state.rule) {
                    response.extensions_mut().get_or_insert(RuleUsed(state.rule.clone()));
                }
            }
        }
        let response = response.map(|body| body.holding_any(slots));
        Ok(Served { outcome, response })
    }

    fn apply(
        &self,
        Screened { call, caller, cacheable, shareable }: &mut Screened,
    ) -> Result<Allowed<'_>, Refusal> {
        let request = &call.request;
        let user = caller.last_known().map(|identity| &identity.user);
        let info = call.info.get();
        let attributes = Attributes {
            user: user.map_or("", |user| &user.username),
            groups: user.map_or(&[], |user| &user.groups),
            user_agent: user_agent(request.headers()),
            info,
        };
        let client = || {
            caller.client().cloned().unwrap_or_else(|| Arc::new(ClientKey::unproven(call.peer.id)))
        };
        let set = self.rules.current();
        let resource = (info.api_group, info.resource);
        let mut allowed = Allowed::default();
        for (effect, at) in set.rules.effects_on(&attributes) {
            let state = &set.states[at];
            let rule = &state.rule;
            let is_dry = self.rules.is_dry(rule);
            state.note_matched(effect);
            let why = match effect {
                Effect::Reject => Shed::RuleReject,
                Effect::Limit => {
                    match self.limits.admit(state.id, rule.limit.unwrap_or_default(), &client()) {
                        Some(slot) => {
                            allowed.slots.push(slot);
                            continue;
                        }
                        None => Shed::RuleLimit,
                    }
                }
                Effect::GetMaxAge => {
                    if let Ok(shareable) = shareable
                        && !is_dry
                    {
                        allowed.on_a_hit.push((effect, state.clone()));
                        let own_write = self.own_writes.last(&client(), resource);
                        shareable.max_age = rule.get_max_age.map(|age| MaxAge { age, own_write });
                    }
                    continue;
                }
                Effect::MaxAge | Effect::SkipUpdates | Effect::Omit | Effect::CompressWatches => {
                    if let Ok(Cacheable { read, max_age, savings, .. }) = cacheable
                        && has_a_bearing_on(read, effect, rule)
                        && !(is_dry && effect == Effect::MaxAge)
                    {
                        allowed.on_a_hit.push((effect, state.clone()));
                        match effect {
                            _ if is_dry => {}
                            Effect::SkipUpdates => savings.skips_noise = true,
                            Effect::Omit => savings.omits_managed_fields = true,
                            Effect::CompressWatches => savings.compresses_watch = true,
                            _ => {
                                let own_write = self.own_writes.last(&client(), resource);
                                *max_age = rule.max_age.map(|age| MaxAge { age, own_write });
                            }
                        }
                    }
                    continue;
                }
            };
            state.note_changed(effect);
            if !is_dry {
                return Err(Refusal::Rule(rule.clone(), why));
            }
        }
        if info.is_write() {
            allowed.write = Some(self.own_writes.begin(caller.client().map(Arc::as_ref), resource));
        }
        Ok(allowed)
    }
}

fn has_a_bearing_on(read: &Read, effect: Effect, rule: &Rule) -> bool {
    match (effect, &read.options.verb) {
        (Effect::MaxAge, Verb::List(list)) => list.start.is_none(),
        (Effect::SkipUpdates | Effect::CompressWatches, Verb::List(_)) => false,
        (Effect::SkipUpdates, _) => rule
            .skip_updates
            .iter()
            .flatten()
            .any(|noise| Some(*noise) == Noise::of(&read.resource)),
        (Effect::CompressWatches, _) => read.gzip,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use crate::{
        rules,
        testing::{Cluster, Proxy, WIDGETS, seconds},
    };

    async fn proxy(flags: &str, effect: &str) -> Proxy {
        let rule = format!("- {{name: r, match: {{users: 'agent*'}}, {effect}}}");
        Cluster::with_apiservers(1).proxy_with_rules(flags, &rule).await
    }

    async fn passing(caller: &Proxy) -> usize {
        let mut passed = 0;
        for _ in 0..10 {
            passed += usize::from(caller.get("/version").await.status == 200);
        }
        passed
    }

    fn reload(proxy: &Proxy, yaml: &str) {
        proxy
            .app
            .parts
            .rules
            .replace(rules::parse(&serde_saphyr::from_str(yaml).unwrap()).unwrap());
    }

    #[tokio::test(start_paused = true)]
    async fn a_rate_is_for_each_client_or_shared_and_spares_those_who_do_not_match() {
        for (per, second_gets) in [("client", 3), ("replica", 0)] {
            let proxy = proxy("", &format!("limit: {{qps: 1, burst: 3, per: {per}}}")).await;
            assert_eq!(passing(&proxy).await, 3);
            assert_eq!(passing(&proxy.as_user("agent-2")).await, second_gets);
            assert_eq!(passing(&proxy.as_user("other")).await, 10);
            sleep(seconds(2)).await;
            assert_eq!(passing(&proxy).await, 2);
            assert_eq!(proxy.get("/version").await.outcome(), (429, r#"rule-limit; rule="r""#));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_place_is_held_until_the_response_ends_also_across_a_reload() {
        let proxy = proxy("", "limit: {concurrency: 1}").await;
        let watch = proxy.watch(WIDGETS).await;
        reload(
            &proxy,
            "[{name: new, match: {users: x}, reject: true}, {name: r, match: {users: 'agent*'}, limit: {concurrency: 1}}]",
        );
        assert_eq!(passing(&proxy).await, 0);
        drop(watch);
        assert_eq!(passing(&proxy).await, 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_dry_run_counts_what_it_would_refuse_and_so_does_an_observer() {
        for (flags, effect) in
            [("", "limit: {qps: 4}, dry-run: true"), ("--observe", "limit: {qps: 4}")]
        {
            let proxy = proxy(flags, effect).await;
            assert_eq!(passing(&proxy).await, 10);
            assert_eq!(
                ["rule_matches", "rule_dry_run_requests", "rule_requests"]
                    .map(|name| proxy.counter(name, "limit")),
                [10, 6, 0]
            );
        }
    }
}
