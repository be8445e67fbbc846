//! The step that counts each request and its bytes by who sent it.

use std::sync::Arc;

use http::HeaderMap;
use prometheus_client::metrics::counter::Counter;
use tower::ServiceExt;

use super::{
    call::{NextStep, RequestOutcome, Screened, Served},
    observer::Observer,
    peer::Peer,
    refusal::Refusal,
};
use crate::{
    api::{
        identity::UserInfo,
        request::{RequestInfo, user_agent},
    },
    traffic::{Answered, Ledger, Names, Recent, Tally},
};

pub struct CountTraffic {
    pub recent: Arc<Recent>,
    pub ledger: Arc<Ledger>,
    /// It is one total, because compressed sizes by resource could tell a writer about
    /// others' objects.
    pub bytes: Counter,
    /// There is one only with `--observe`.
    pub observer: Option<Arc<Observer>>,
}

impl CountTraffic {
    pub(super) async fn call(
        self: Arc<Self>,
        request: Screened,
        next: impl NextStep<Screened>,
    ) -> Result<Served, Refusal> {
        let identity = request.caller.last_known().cloned();
        let user = identity.as_ref().map(|identity| &identity.user);
        let call = &request.call;
        let info = call.info.clone();
        let tally = tally_of(&self.recent, &info.get(), call.request.headers(), &call.peer, user);
        let observed = self.observer.as_ref().map(|observer| observer.begin(&request));
        let unanswered = Unanswered { tally: &tally };
        let served = next.oneshot(request).await;
        // The caller has waited for its answer, so the guard must not count a hang-up.
        std::mem::forget(unanswered);
        let Served { outcome, mut response } =
            served.inspect_err(|_| tally.add(|counts| &counts.shed, 1))?;
        let forwarded_for = match outcome {
            RequestOutcome::Forwarded(why) => Some(why),
            _ => None,
        };
        if forwarded_for.is_none() {
            tally.add(|counts| &counts.hits, 1);
        } else {
            tally.add(|counts| &counts.forwarded, 1);
        }
        let answered = Answered {
            user: user.map_or("", |user| &user.username),
            info: info.get(),
            forwarded_for,
        };
        let mut entry = self.ledger.open(answered, &mut response);
        let mut observed = observed.map(|observed| observed.answered(&response));
        let on_data = move |data: &[u8]| {
            self.bytes.inc_by(data.len() as u64);
            tally.add(|counts| &counts.bytes, data.len());
            entry.note_data(data);
            if let Some(observed) = &mut observed {
                observed.note_data(data);
            }
        };
        let response = response.map(|body| body.measured(on_data));
        Ok(Served { outcome, response })
    }
}

/// A caller who hangs up has mostly waited for a slow apiserver, and that is when it must be seen.
struct Unanswered<'a> {
    tally: &'a Tally,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.tally.add(|counts| &counts.forwarded, 1);
    }
}

pub fn tally_of(
    recent: &Recent,
    info: &RequestInfo<'_>,
    headers: &HeaderMap,
    peer: &Peer,
    user: Option<&UserInfo>,
) -> Tally {
    let name = user.map_or("", |user| &user.username);
    let node = user.and_then(UserInfo::node).or_else(|| name.strip_prefix("system:node:"));
    let node = node.or_else(|| peer.ip.as_ref()?.to_str().ok()).unwrap_or_default();
    recent.tally(Names::of(name, user_agent(headers), info), node)
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use crate::testing::{Cluster, millis, seconds};

    #[tokio::test(start_paused = true)]
    async fn callers_who_hang_up_or_are_refused_are_counted_too() {
        let cluster = Cluster::with_apiservers(1);
        let proxy = cluster.proxy("").await;
        proxy.get("/version").await;
        assert_eq!(proxy.with_token("junk").get("/version").await.status, 401);
        cluster.apiservers[0].freeze_connections();
        timeout(millis(100), proxy.get("/version")).await.unwrap_err();
        let report = proxy.app.parts.recent.report(seconds(60), Instant::now());
        let rows =
            report.rows.iter().map(|row| (&*row.kind.user, row.rates.forwarded, row.rates.shed));
        assert_eq!(Vec::from_iter(rows), [("agent", 2.0, 0.0), ("", 0.0, 1.0)]);
    }
}
