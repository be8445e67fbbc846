//! Consistent reads under a rule's `max-age`.

use std::sync::Arc;

use tokio::time::{Instant, sleep, timeout};

use crate::testing::{
    Apiserver, Asked, Cluster, Etcd, Fault, Proxy, WIDGETS, millis, seconds, timed,
};

const RULE: &str =
    "[{name: aged, match: {users: [agent, peer], resources: [widgets.a.test]}, max-age: 3s}]";
const BY_RULE: (u16, &str) = (200, r#"hit; rule="aged""#);

/// Lists have been coming for long enough that proofs run ahead of them.
async fn running_ahead() -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
    let (etcd, apiserver, proxy) = Cluster::with_apiservers(1).into_mirrored("", RULE).await;
    for _ in 0..50 {
        etcd.unrelated_write();
        proxy.get(WIDGETS).await;
        sleep(millis(100)).await;
    }
    apiserver.forget_requests();
    (etcd, apiserver, proxy)
}

#[tokio::test(start_paused = true)]
async fn proofs_run_ahead_while_callers_keep_coming_and_then_stop() {
    let (etcd, apiserver, proxy) = running_ahead().await;
    let before = proxy.counter("rule_requests", "aged");
    for _ in 0..100 {
        etcd.unrelated_write();
        let (reply, took) = timed(proxy.get(WIDGETS)).await;
        assert_eq!((reply.outcome(), took), (BY_RULE, seconds(0)));
        sleep(millis(120)).await;
    }
    assert_eq!(proxy.counter("rule_requests", "aged") - before, 100);
    let [probes, witnesses, lists] = apiserver.counts([Asked::Probe, Asked::Witness, Asked::List]);
    assert!(probes <= 11 && witnesses <= 13 && lists == 0, "{probes}, {witnesses}, {lists}");

    sleep(seconds(15)).await;
    apiserver.forget_requests();
    sleep(seconds(60)).await;
    assert_eq!(apiserver.count(Asked::Witness), 0);
    assert_eq!(proxy.get(WIDGETS).await.served, "lone", "without a recent proof it is strict");
}

#[tokio::test(start_paused = true)]
async fn proofs_do_not_run_ahead_of_lists_that_cost_less_than_they_would() {
    let (etcd, apiserver, proxy) = Cluster::with_apiservers(1).into_mirrored("", RULE).await;
    for _ in 0..30 {
        etcd.unrelated_write();
        proxy.get(WIDGETS).await;
        sleep(seconds(2)).await;
    }
    assert_eq!(apiserver.count(Asked::Witness), 0);
}

#[tokio::test(start_paused = true)]
async fn nothing_older_is_served_when_the_link_stalls_or_the_watch_lags() {
    let faults: [fn(&Apiserver); 3] = [
        Apiserver::freeze_connections,
        |apiserver| apiserver.hold_events(true),
        // The age counts from when the probe was sent, not from when its answer came.
        |apiserver| {
            apiserver.hold_events(true);
            apiserver.fail(Asked::Probe, Fault::Slow(seconds(2)));
        },
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        let (etcd, apiserver, proxy) = running_ahead().await;
        fault(&apiserver);
        // In the last case, a probe is on its way back when the write happens.
        sleep(millis([0, 0, 1300][number])).await;
        etcd.put("widgets", "new");
        let written = Instant::now();
        let mut missed = 0;
        for _ in 0..60 {
            let age = written.elapsed();
            let next = Instant::now() + millis(100);
            if let Ok(reply) = timeout(millis(50), proxy.get(WIDGETS)).await
                && reply.status == 200
                && reply.names() == ["a"]
            {
                assert!(age <= seconds(3), "fault {number}: it misses a write from {age:?} ago");
                assert_eq!(reply.outcome(), BY_RULE);
                missed += 1;
            }
            tokio::time::sleep_until(next).await;
        }
        assert!(missed > 0, "fault {number} never made the mirror lag");
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_sees_its_own_write_and_its_neighbour_need_not() {
    let (_, apiserver, proxy) = running_ahead().await;
    apiserver.hold_events(true);
    assert_eq!(proxy.create(WIDGETS, "own").await.status, 201);
    let neighbour = proxy.as_user("peer").get(WIDGETS).await;
    assert_eq!((neighbour.outcome(), neighbour.names().len()), (BY_RULE, 1));
    assert_eq!(proxy.get(WIDGETS).await.names(), ["a", "own"]);

    apiserver.hold_events(false);
    sleep(millis(2500)).await;
    proxy.create("/apis/a.test/v1/gadgets", "other").await;
    assert_eq!(proxy.get(WIDGETS).await.outcome(), BY_RULE, "a later proof has come");
}

#[tokio::test(start_paused = true)]
async fn a_write_counts_even_if_its_caller_hung_up_or_could_not_be_identified() {
    for hangs_up in [true, false] {
        let (_, apiserver, proxy) = running_ahead().await;
        let writer = proxy.as_user("peer");
        let asked = if hangs_up { Asked::Forwarded } else { Asked::TokenReview };
        apiserver.hold_events(true);
        apiserver.fail(asked, if hangs_up { Fault::Slow(seconds(1)) } else { Fault::Status(500) });
        assert_eq!(timeout(millis(100), writer.create(WIDGETS, "own")).await.is_err(), hangs_up);
        apiserver.mend(asked);
        assert_eq!(writer.get(WIDGETS).await.names(), ["a", "own"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_whom_the_rule_does_not_name_is_still_strict() {
    let (etcd, apiserver, proxy) = running_ahead().await;
    apiserver.hold_events(true);
    let revision = etcd.put("widgets", "new");
    assert_eq!(proxy.get(WIDGETS).await.names(), ["a"]);
    assert_eq!(proxy.as_user("other").get(WIDGETS).await.names(), ["a", "new"]);
    // Nor does the rule weaken a read that names a revision.
    let named = proxy.get(&format!("{WIDGETS}?resourceVersion={revision}")).await;
    assert_eq!(named.names(), ["a", "new"]);
}

#[tokio::test(start_paused = true)]
async fn a_stranger_who_starts_a_write_makes_nobody_strict() {
    let (_, apiserver, proxy) = running_ahead().await;
    apiserver.fail(Asked::Forwarded, Fault::Silent);
    assert!(timeout(millis(10), proxy.with_token("").create(WIDGETS, "never")).await.is_err());
    assert_eq!(proxy.get(WIDGETS).await.outcome(), BY_RULE);
}
