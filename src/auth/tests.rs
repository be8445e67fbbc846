//! How long reviews last, against a scripted apiserver on a paused clock.

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::testing::{Asked, Cluster, Fault, WIDGETS, millis, seconds, timed};

const ANY: &str = "/apis/a.test/v1/widgets?resourceVersion=0";

#[tokio::test(start_paused = true)]
async fn concurrent_callers_share_one_review_of_each_kind() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    let reviews = [Asked::TokenReview, Asked::AccessReview];
    reviews.iter().for_each(|asked| apiserver.fail(*asked, Fault::Slow(seconds(1))));
    let caller = proxy.as_user("new");
    for reply in join_all((0..100).map(|_| caller.get(ANY))).await {
        reply.hit();
    }
    assert_eq!(reviews.map(|asked| apiserver.count(asked)), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_grant_lasts_from_when_it_was_asked_for_and_no_longer() {
    let (_, apiserver, proxy) = Cluster::with_mirror("--authz-cache-ttl 60s").await;
    apiserver.fail(Asked::AccessReview, Fault::Slow(seconds(5)));
    let caller = proxy.as_user("revoked");
    caller.get(ANY).await.hit();
    apiserver.deny("revoked");
    sleep(millis(54_900)).await;
    caller.get(ANY).await.hit();
    sleep(millis(100)).await;
    assert_eq!(caller.get(ANY).await.served, "denied");
    proxy.get(ANY).await.hit();
}

#[tokio::test(start_paused = true)]
async fn a_rejected_token_is_asked_about_once_a_second() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    for _ in 0..30 {
        assert_eq!(proxy.with_token("junk").get(ANY).await.outcome(), (401, "unauthorized"));
        sleep(millis(100)).await;
    }
    assert_eq!(apiserver.count(Asked::TokenReview), 3);
}

#[tokio::test(start_paused = true)]
async fn a_connection_may_present_new_tokens_only_so_fast() {
    let (_, _, proxy) = Cluster::with_mirror("").await;
    let connection = proxy.as_user("any");
    let reviewed = async |round| {
        let callers = (0..100).map(|i| connection.with_token(&format!("junk-{round}-{i}")));
        let replies = join_all(callers.map(async |caller| caller.get(ANY).await)).await;
        replies.iter().filter(|reply| reply.status == 401).count()
    };
    assert_eq!(reviewed(0).await, 64);
    proxy.as_user("neighbour").get(ANY).await.hit();
    sleep(seconds(2)).await;
    assert_eq!(reviewed(1).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_review_that_fails_gives_no_cached_byte() {
    for (asked, served) in
        [(Asked::TokenReview, "unauthenticated"), (Asked::AccessReview, "denied")]
    {
        let (_, apiserver, proxy) = Cluster::with_mirror("").await;
        apiserver.fail(asked, Fault::Status(500));
        assert_eq!(proxy.as_user("new").get(ANY).await.outcome(), (200, served));
    }
}

#[tokio::test(start_paused = true)]
async fn known_agents_keep_writing_over_the_pool_however_reviews_fail() {
    for fault in [Fault::Status(429), Fault::Status(500), Fault::Slow(seconds(20)), Fault::Silent] {
        let (_, apiserver, proxy) = Cluster::with_mirror("--authn-cache-ttl 10s").await;
        let agents = Vec::from_iter((0..100).map(|node| proxy.as_user(&format!("n{node}"))));
        let renew =
            || {
                join_all(agents.iter().map(|agent| {
                    agent.create("/apis/coordination.k8s.io/v1/namespaces/n/leases", "l")
                }))
            };
        renew().await;
        apiserver.fail(Asked::TokenReview, fault);
        let connections = apiserver.connections_ever();
        for _ in 0..6 {
            sleep(seconds(11)).await;
            let (replies, took) = timed(renew()).await;
            assert!(replies.iter().all(|reply| reply.status == 200) && took.is_zero(), "{fault:?}");
        }
        assert!(apiserver.connections_ever() <= connections + 6, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_is_in_use_is_renewed_before_anybody_waits_for_it() {
    let (_, apiserver, proxy) =
        Cluster::with_mirror("--authn-cache-ttl 20s --authz-cache-ttl 20s").await;
    apiserver.fail(Asked::TokenReview, Fault::Slow(seconds(2)));
    apiserver.fail(Asked::AccessReview, Fault::Slow(seconds(2)));
    for _ in 0..60 {
        let (reply, took) = timed(proxy.get(ANY)).await;
        assert!(reply.hit() == ["a"] && took.is_zero());
        sleep(seconds(1)).await;
    }
    assert_eq!(apiserver.counts([Asked::TokenReview, Asked::AccessReview]), [3, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_expired_review_stands_in_only_during_an_outage_and_for_a_token_with_a_known_end() {
    let flags = "--authn-cache-ttl 10s --authz-cache-ttl 10s --max-staleness 60s";
    let (_, apiserver, proxy) = Cluster::with_mirror(flags).await;
    let endless = proxy.with_token("agent.opaque");
    endless.get(ANY).await.hit();
    sleep(seconds(11)).await;
    apiserver.fail(Asked::TokenReview, Fault::Silent);
    assert_ne!(proxy.get(ANY).await.served, "hit", "the apiserver is up");

    apiserver.kill();
    sleep(seconds(1)).await;
    proxy.get(ANY).await.hit();
    for caller in [endless, proxy.as_user("stranger")] {
        assert_eq!(caller.get(ANY).await.outcome(), (429, "unreachable"));
    }
    sleep(seconds(50)).await;
    assert_eq!((proxy.mirror_state(), proxy.get(ANY).await.status), ("live", 429));
}

#[tokio::test(start_paused = true)]
async fn a_watch_allowed_on_an_expired_review_ends_soon_after_the_outage() {
    let (_, apiserver, proxy) = Cluster::with_mirror("--authz-cache-ttl 1s").await;
    drop(proxy.watch(WIDGETS).await);
    proxy.get(ANY).await.hit();
    apiserver.kill();
    sleep(seconds(2)).await;
    let mut watch = proxy.watch(WIDGETS).await;
    apiserver.start();
    let (event, took) = timed(watch.next()).await;
    assert!(event == "END" && took <= seconds(15), "{event} {took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_401_from_the_apiserver_ends_a_tokens_review() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    apiserver.fail(Asked::Forwarded, Fault::Status(401));
    assert_eq!(proxy.get("/version").await.status, 401);
    proxy.get(ANY).await;
    assert_eq!(apiserver.count(Asked::TokenReview), 1);
}

#[tokio::test(start_paused = true)]
async fn an_expired_grant_stands_in_when_an_outage_begins_during_its_review() {
    let (_, apiserver, proxy) = Cluster::with_mirror("--authz-cache-ttl 1s").await;
    apiserver.fail(Asked::Readyz, Fault::Silent);
    apiserver.fail(Asked::AccessReview, Fault::Silent);
    sleep(seconds(11)).await;
    let (reply, took) = timed(proxy.get(ANY)).await;
    assert_eq!((reply.outcome(), took), ((200, "hit"), seconds(10)));
}
