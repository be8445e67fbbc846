//! Every way in which a shared fetch can end. Against a scripted apiserver, on a paused clock.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderMap, Method, Response};
use tokio::time::{Instant, sleep, timeout};

use super::{Answer, GATHERING, PATIENCE, kept};
use crate::{
    api::request::classify,
    http::Body,
    testing::{
        Apiserver, Asked, Cluster, Etcd, Fault, NODES, Proxy, Reply, WIDGETS, millis, seconds,
        timed,
    },
};

const NODE: &str = "/api/v1/nodes/a";
const RULE: &str = "[{name: r, match: {users: agent}, get-max-age: 3s}]";

/// Ten callers whom the apiserver has given the object at `path`, which is now in demand.
struct Pollers {
    etcd: Arc<Etcd>,
    apiserver: Arc<Apiserver>,
    callers: Vec<Proxy>,
    path: String,
}

impl Pollers {
    async fn of(path: &str, flags: &str) -> Self {
        let (etcd, apiserver, proxy) = Cluster::with_mirror(flags).await;
        for name in ["a", "huge", "deprecated"] {
            etcd.put("nodes", name);
        }
        let callers = Vec::from_iter((0..10).map(|number| proxy.as_user(&format!("p{number}"))));
        let pollers = Self { etcd, apiserver, callers, path: path.into() };
        for _ in 0..30 {
            pollers.poll().await;
        }
        pollers.apiserver.forget_requests();
        pollers
    }

    /// All ask at once, in the order of their numbers.
    async fn poll(&self) -> Vec<Reply> {
        self.poll_from(0).await
    }

    async fn poll_from(&self, first: usize) -> Vec<Reply> {
        join_all(self.callers[first..].iter().map(|caller| caller.get(&self.path))).await
    }

    fn forwarded(&self) -> usize {
        self.apiserver.count(Asked::Forwarded)
    }
}

fn count(replies: &[Reply], outcome: (u16, &str)) -> usize {
    replies.iter().filter(|reply| reply.outcome() == outcome).count()
}

#[tokio::test(start_paused = true)]
async fn callers_in_one_round_share_a_200_or_a_404() {
    let widget = format!("{WIDGETS}/a");
    for (path, status) in [(NODE, 200), ("/api/v1/nodes/absent", 404), (&widget, 200)] {
        let pollers = Pollers::of(path, "").await;
        let (replies, took) = timed(pollers.poll()).await;
        assert_eq!((count(&replies, (status, "collapsed")), pollers.forwarded()), (9, 1), "{path}");
        assert_eq!(took, GATHERING);
        assert!(replies.iter().all(|reply| reply.json == replies[0].json));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_get_and_one_clients_loop_wait_for_nothing_and_cause_no_review() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    etcd.put("nodes", "a");
    let (reply, took) = timed(proxy.get(&format!("{WIDGETS}/a?resourceVersion=0"))).await;
    assert_eq!((reply.outcome(), took), ((200, "verb"), Duration::ZERO));
    for _ in 0..100 {
        let (reply, took) = timed(proxy.get(NODE)).await;
        assert_eq!((reply.outcome(), took), ((200, "verb"), Duration::ZERO));
        sleep(millis(10)).await;
    }
    assert_eq!(apiserver.count(Asked::AccessReview), 0);
}

#[tokio::test(start_paused = true)]
async fn a_get_that_is_under_way_is_never_joined() {
    let pollers = Pollers::of(NODE, "").await;
    pollers.apiserver.fail(Asked::Forwarded, Fault::Slow(millis(300)));
    let late = async {
        sleep(GATHERING + millis(1)).await;
        let written = pollers.etcd.put("nodes", "a");
        (written, pollers.poll_from(1).await)
    };
    let (early, (written, late)) = tokio::join!(pollers.callers[0].get(NODE), late);
    assert!(early.revision() < written);
    assert!(late.iter().all(|reply| reply.revision() == written));
    assert_eq!((count(&late, (200, "collapsed")), pollers.forwarded()), (8, 2));
}

#[tokio::test(start_paused = true)]
async fn when_its_caller_hangs_up_another_fetches() {
    for (patience, fetches) in [(millis(10), 1), (GATHERING + millis(10), 2)] {
        let pollers = Pollers::of(NODE, "").await;
        pollers.apiserver.fail(Asked::Forwarded, Fault::Slow(millis(100)));
        let first = timeout(patience, pollers.callers[0].get(NODE));
        let (first, (others, took)) = tokio::join!(biased; first, timed(pollers.poll_from(1)));
        assert!(first.is_err());
        assert_eq!((count(&others, (200, "collapsed")), pollers.forwarded()), (8, fetches));
        assert_eq!(took, patience + GATHERING + millis(100));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_goes_only_to_the_caller_who_earned_it() {
    for status in [403, 429] {
        let pollers = Pollers::of(NODE, "").await;
        match status {
            403 => pollers.apiserver.deny("p0"),
            _ => pollers.apiserver.throttle("p0"),
        }
        let replies = pollers.poll().await;
        assert_eq!(replies[0].outcome(), (status, "verb"));
        assert_eq!([(200, "verb"), (200, "collapsed")].map(|it| count(&replies, it)), [1, 8]);
    }
}

#[tokio::test(start_paused = true)]
async fn when_all_are_refused_nobody_gathers_for_ever() {
    let pollers = Pollers::of(NODE, "").await;
    pollers.apiserver.fail(Asked::Forwarded, Fault::Status(429));
    let (replies, took) = timed(pollers.poll()).await;
    assert_eq!((count(&replies, (429, "verb")), took), (10, 5 * GATHERING));
}

#[tokio::test(start_paused = true)]
async fn an_error_a_warning_and_a_huge_answer_are_fetched_by_each() {
    for (name, status) in [("a", 500), ("deprecated", 200), ("huge", 200)] {
        let pollers = Pollers::of(&format!("{NODES}/{name}"), "").await;
        if status == 500 {
            pollers.apiserver.fail(Asked::Forwarded, Fault::Status(500));
        }
        let (replies, took) = timed(pollers.poll()).await;
        // The answers so far have shown which objects are not worth gathering for.
        let wait = if status == 500 { GATHERING } else { Duration::ZERO };
        assert_eq!((count(&replies, (status, "verb")), took), (10, wait), "{name}");
        assert!(
            status == 500 || replies.iter().all(|reply| reply.json["metadata"]["name"] == name)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_never_ends_holds_the_others_up_for_a_second() {
    let pollers = Pollers::of(NODE, "").await;
    pollers.apiserver.fail(Asked::Forwarded, Fault::Silent);
    let first = timeout(seconds(3), pollers.callers[0].get(NODE));
    let mend = async {
        sleep(millis(100)).await;
        pollers.apiserver.mend(Asked::Forwarded);
    };
    let (_, (others, took), ()) = tokio::join!(biased; first, timed(pollers.poll_from(1)), mend);
    assert_eq!((count(&others, (200, "collapsed")), took), (8, PATIENCE + GATHERING));
}

#[tokio::test(start_paused = true)]
async fn a_slow_apiserver_is_not_sent_every_callers_get() {
    let pollers = Pollers::of(NODE, "").await;
    pollers.apiserver.fail(Asked::Forwarded, Fault::Slow(millis(2500)));
    let replies = pollers.poll().await;
    assert_eq!((count(&replies, (200, "collapsed")), pollers.forwarded()), (7, 3));
}

#[tokio::test(start_paused = true)]
async fn while_callers_keep_coming_a_slow_apiserver_makes_none_wait_twice() {
    let pollers = Pollers::of(NODE, "").await;
    pollers.apiserver.fail(Asked::Forwarded, Fault::Slow(seconds(6)));
    let get_at = async |number: usize| {
        sleep(millis(10) * number as u32).await;
        timed(pollers.callers[number % 10].get(NODE)).await.1
    };
    let waits = join_all((0..150).map(get_at)).await;
    assert!(waits[..40].iter().all(|wait| *wait <= seconds(6) + GATHERING), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn callers_who_are_refused_make_nobody_wait() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    etcd.put("nodes", "a");
    let refused = ["x", "y"].map(|user| proxy.as_user(user));
    ["x", "y"].into_iter().for_each(|user| apiserver.deny(user));
    for _ in 0..50 {
        join_all(refused.iter().map(|caller| caller.get(NODE))).await;
        assert_eq!(timed(proxy.get(NODE)).await.1, Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_its_responses_unread_leads_no_round() {
    let pollers = Pollers::of(NODE, "").await;
    let mut unread = Vec::new();
    for _ in 0..204 {
        unread.push(pollers.callers[0].start(Method::GET, "/version", Body::empty()).await);
    }
    let first = timeout(seconds(3), pollers.callers[0].get(NODE));
    let (first, (_, took)) = tokio::join!(biased; first, timed(pollers.poll_from(1)));
    assert_eq!((first.is_err(), took), (true, GATHERING));
}

#[tokio::test(start_paused = true)]
async fn a_404_from_something_in_between_shows_no_right() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    let path = format!("{WIDGETS}/a?resourceVersion=0");
    apiserver.deny("agent");
    apiserver.fail(Asked::Forwarded, Fault::Status(404));
    proxy.get(&path).await;
    apiserver.mend(Asked::Forwarded);
    assert_eq!(proxy.get(&path).await.outcome(), (403, "verb"));
}

#[tokio::test(start_paused = true)]
async fn a_shared_answer_renews_no_right() {
    let pollers = Pollers::of(NODE, "--authn-cache-ttl 5s --authz-cache-ttl 5s").await;
    pollers.apiserver.deny("p9");
    let revoked = Instant::now();
    while pollers.poll().await[9].status == 200 {
        assert!(revoked.elapsed() < seconds(5) + GATHERING);
    }
    let replies = pollers.poll().await;
    assert_eq!(replies[9].outcome(), (403, "verb"));
    assert!(count(&replies, (200, "collapsed")) > 0);
}

#[tokio::test(start_paused = true)]
async fn what_may_not_be_shared_is_not() {
    for (path, flags) in [
        (NODE, "--share-gets=false"),
        (NODE, "--observe"),
        (NODE, "--no-cache nodes"),
        ("/api/v1/namespaces/a/secrets/b", "--cache secrets"),
        ("/api/v1/nodes/a/status", ""),
        // Without a mirror, it might be an aggregated API.
        ("/apis/a.test/v1/gadgets/a", ""),
    ] {
        let cluster = Cluster::with_apiservers(1);
        let proxy = cluster.proxy(flags).await;
        let callers = Vec::from_iter((0..10).map(|number| proxy.as_user(&format!("p{number}"))));
        for _ in 0..10 {
            let replies = join_all(callers.iter().map(|caller| caller.get(path))).await;
            assert!(replies.iter().all(|reply| reply.served == "verb"), "{path} {flags}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_mirror_answers_a_get_of_a_revision_that_it_has_reached() {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    let get = async |name: &str, revision: u64| {
        proxy.get(&format!("{WIDGETS}/{name}?resourceVersion={revision}")).await
    };
    let reached = etcd.revision();
    assert_eq!(get("a", 0).await.outcome(), (200, "verb"));
    apiserver.hold_events(true);
    sleep(millis(1)).await;
    let unseen = etcd.put("widgets", "a");
    assert_eq!(get("a", 0).await.outcome(), (200, "hit"));
    assert_eq!(get("a", reached).await.outcome(), (200, "hit"));
    assert_eq!(get("a", unseen).await.outcome(), (200, "verb"));
    assert_eq!(get("absent", 0).await.outcome(), (404, "verb"));
    for _ in 0..3 {
        proxy.get(&format!("{NODE}?resourceVersion=0")).await;
    }
    assert_eq!(proxy.app.parts.mirrors.reports().len(), 1, "a GET starts no mirror");
}

async fn under(rule: &str) -> (Arc<Etcd>, Arc<Apiserver>, Proxy) {
    let (etcd, apiserver, proxy) =
        Cluster::with_apiservers(1).into_mirrored("--client-qps 0", rule).await;
    etcd.put("nodes", "a");
    // The apiserver's answer shows that the caller may have the object.
    proxy.get(NODE).await;
    proxy.get("/api/v1/nodes/absent").await;
    apiserver.forget_requests();
    (etcd, apiserver, proxy)
}

#[tokio::test(start_paused = true)]
async fn under_get_max_age_a_loop_fetches_once_in_that_time_and_a_404_each_second() {
    for (path, fetches) in [(NODE, 3), ("/api/v1/nodes/absent", 9)] {
        let (_, apiserver, proxy) = under(RULE).await;
        apiserver.fail(Asked::Forwarded, Fault::Slow(millis(20)));
        let get_at = async |number: u32| {
            sleep(millis(5) * number).await;
            proxy.get(path).await
        };
        let replies = join_all((0..1800).map(get_at)).await;
        let hits = replies.iter().filter(|reply| reply.served == r#"hit; rule="r""#).count();
        assert_eq!((apiserver.count(Asked::Forwarded), hits), (fetches, 1800 - fetches), "{path}");
        assert_eq!(proxy.counter("rule_requests", "get-max-age"), hits as u64);
    }
}

#[tokio::test(start_paused = true)]
async fn get_max_age_hides_no_own_write_and_serves_nobody_else() {
    let (etcd, _, proxy) = under(RULE).await;
    let old = proxy.get(NODE).await.revision();
    let new = etcd.put("nodes", "a");
    sleep(millis(1)).await;
    assert_eq!(proxy.get(NODE).await.revision(), old);
    for _ in 0..3 {
        assert_eq!(proxy.as_user("other").get(NODE).await.revision(), new);
    }
    proxy.create(NODES, "a").await;
    assert_eq!(proxy.get(NODE).await.revision(), etcd.revision());
}

#[tokio::test(start_paused = true)]
async fn max_age_and_a_dry_run_leave_gets_fresh() {
    for effects in ["max-age: 10s", "get-max-age: 10s, dry-run: true"] {
        let (etcd, _, proxy) =
            under(&format!("[{{name: r, match: {{users: agent}}, {effects}}}]")).await;
        for (plural, path) in [("nodes", NODE), ("widgets", &format!("{WIDGETS}/a"))].repeat(3) {
            let written = etcd.put(plural, "a");
            assert_eq!(proxy.get(path).await.revision(), written);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn kept_answers_are_bounded_in_bytes_and_expire() {
    let mut kept = kept::KeptAnswers::default();
    let variant = |number: usize| {
        let uri = format!("{NODES}/n{number}").parse().unwrap();
        classify(&Method::GET, &uri, &HeaderMap::new()).get.unwrap().variant.clone()
    };
    for number in (0..50).chain(40..50) {
        let mut response = Response::new(Body::full(vec![0; 1 << 20]));
        let answer = Answer::copy_of(&mut response, Instant::now()).await.unwrap().unwrap();
        kept.keep(&variant(number), Arc::new(answer), seconds(3));
    }
    assert!((kept::MAX_BYTES - (1 << 20)..=kept::MAX_BYTES).contains(&kept.bytes()));
    assert!(kept.get(&variant(0)).is_none() && kept.get(&variant(20)).is_some());
    sleep(seconds(3)).await;
    kept.sweep();
    assert_eq!(kept.bytes(), 0);
}
