//! What one client does must cost only that client. Against a scripted apiserver, on a paused clock.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{
    future::join_all,
    stream::{self, StreamExt},
};
use http::Method;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::{sleep, timeout};

use crate::{
    http::Body,
    testing::{Asked, BIG, Cluster, Fault, Proxy, STREAMING_LIST, WIDGETS, millis, seconds, timed},
};

const ANY: &str = "/apis/a.test/v1/widgets?resourceVersion=0";

/// A body that never gets past its start.
fn unfinished(start: impl Into<Bytes>) -> Body {
    let start = stream::iter([Ok::<_, Infallible>(Frame::data(start.into()))]);
    Body::new(StreamBody::new(start.chain(stream::pending())))
}

/// Forty other agents each make a request. Returns how many pass.
async fn others_pass(proxy: &Proxy) -> usize {
    let write = async |node| proxy.as_user(&format!("n{node}")).create(WIDGETS, "w").await;
    join_all((0..40).map(write)).await.iter().filter(|reply| reply.status == 201).count()
}

#[tokio::test(start_paused = true)]
async fn a_throttled_account_backs_off_alone() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    apiserver.throttle("agent");
    for _ in 0..150 {
        assert_eq!(proxy.create(WIDGETS, "w").await.status, 429);
        sleep(millis(66)).await;
    }
    apiserver.fail(Asked::Forwarded, Fault::Slow(seconds(1)));
    assert_eq!(timed(others_pass(&proxy)).await, (40, seconds(1)));
}

#[tokio::test(start_paused = true)]
async fn an_apiserver_that_rejects_everybody_is_offered_less() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    apiserver.fail(Asked::Forwarded, Fault::Status(429));
    for _ in 0..150 {
        proxy.create(WIDGETS, "w").await;
        sleep(millis(66)).await;
    }
    apiserver.fail(Asked::Forwarded, Fault::Slow(seconds(1)));
    assert!(timed(others_pass(&proxy)).await.1 > seconds(3));
}

#[tokio::test(start_paused = true)]
async fn uploads_that_trickle_hold_no_shared_place() {
    let (_, _, proxy) = Cluster::with_mirror("--max-upstream-requests 8").await;
    for slow in (0..4).map(|number| proxy.as_user(&format!("slow{number}"))).cycle().take(100) {
        let body = unfinished("{");
        tokio::spawn(async move { slow.start(Method::POST, "/upload", body).await });
    }
    // Before and after we stop waiting for their ends.
    for _ in 0..2 {
        sleep(seconds(40)).await;
        assert_eq!(timed(others_pass(&proxy)).await, (40, seconds(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_can_leave_only_so_many_bytes_unread() {
    let (etcd, _, proxy) = Cluster::with_mirror("").await;
    etcd.put("widgets", BIG);
    sleep(seconds(1)).await;
    let unread = join_all((0..600).map(|_| proxy.start(Method::GET, ANY, Body::empty()))).await;
    let served = unread.iter().filter(|response| response.status() == 200).count();
    assert_eq!(served, (128 << 20) / 600_300);
    assert_eq!(proxy.get(ANY).await.outcome(), (429, "client-responses"));
    proxy.as_user("neighbour").get(ANY).await.hit();
    drop(unread);
    proxy.get(ANY).await.hit();
}

#[tokio::test(start_paused = true)]
async fn a_long_scan_is_right_and_is_charged_by_what_it_tests() {
    let cluster = Cluster::with_apiservers(1);
    cluster.etcd.create_many("widgets", 6000);
    let proxy = cluster.proxy("--client-qps 1 --client-burst 20").await;
    let served = async |user, selector| {
        let caller = proxy.as_user(user);
        let path = format!("{ANY}&labelSelector={selector}");
        let mut served = 0;
        while served < 20
            && let reply = caller.get(&path).await
            && reply.status == 200
        {
            assert_eq!(reply.hit(), ["w5999"]);
            served += 1;
        }
        served
    };
    let scans = served("a", "host+in+(w5999,x)").await;
    let lookups = served("b", "host=w5999").await;
    assert!((4..=7).contains(&scans) && lookups == 20, "{scans} {lookups}");
}

#[tokio::test(start_paused = true)]
async fn reads_that_turn_out_to_be_forwarded_get_their_rate_however_many_are_sent() {
    let (_, apiserver, proxy) = Cluster::with_mirror("--client-qps 10 --client-burst 10").await;
    apiserver.deny("denied");
    let caller = proxy.as_user("denied");
    let request = async |number: u64| {
        sleep(millis(2 * number)).await;
        caller.get(ANY).await.status
    };
    let passed =
        join_all((0..5000_u64).map(request)).await.iter().filter(|status| **status == 200).count();
    // The burst and ten seconds of the rate, at five for a forwarded list.
    let rate = (10 + 10 * 10) / 5;
    assert!((rate * 3 / 4..=rate + 1).contains(&passed), "{passed} of {rate}");
}

#[tokio::test(start_paused = true)]
async fn names_that_do_not_exist_cost_only_so_many_connections() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    let before = apiserver.connections_ever();
    for number in 0..200 {
        let reply = proxy.get(&format!("/apis/a.test/v1/junk{number}")).await;
        assert_eq!(reply.outcome(), (404, "no-mirror"));
    }
    assert_eq!(apiserver.connections_ever() - before, 64 + 1, "and one to forward on");
    proxy.as_user("neighbour").get("/apis/a.test/v1/gadgets?resourceVersion=0").await.hit();
}

#[tokio::test(start_paused = true)]
async fn a_client_gets_only_so_many_selectors_that_every_change_is_tested_against() {
    let (_, _, proxy) = Cluster::with_mirror("").await;
    let mut open = Vec::new();
    let mut hits = async |caller: &Proxy, selector| {
        let first = open.len();
        for number in 0..100 {
            let path = format!("{ANY}&watch=1&labelSelector={selector}{number}");
            open.push(caller.start(Method::GET, &path, Body::empty()).await);
        }
        open[first..]
            .iter()
            .filter(|watch| watch.headers()["cache-status"] == "kube-levee; hit")
            .count()
    };
    assert_eq!([hits(&proxy, "k!=").await, hits(&proxy, "k=").await], [16 + 64, 100]);
    proxy.as_user("neighbour").watch(WIDGETS).await;
}

#[tokio::test(start_paused = true)]
async fn an_unread_list_keeps_only_so_many_old_objects_alive() {
    let (etcd, _, proxy) = Cluster::with_mirror("--max-cache-bytes 64Mi").await;
    let mut unread = Vec::new();
    // The second list begins with 54 of the 72 MB still to be replaced.
    for writes in [30, 90] {
        unread.push(proxy.start(Method::GET, ANY, Body::empty()).await.into_body());
        for _ in 0..writes {
            etcd.put("widgets", BIG);
        }
        sleep(seconds(1)).await;
    }
    let read = join_all(unread.into_iter().map(|body| body.read_to_end(usize::MAX))).await;
    assert!(read[0].is_err() && read[1].is_ok());
}

#[tokio::test(start_paused = true)]
async fn anonymous_callers_share_one_allowance_for_uploads() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    for _ in 0..10 {
        let caller = proxy.as_user("").with_token("");
        let body = unfinished(vec![0; 1 << 20]);
        tokio::spawn(async move { caller.start(Method::POST, "/upload", body).await });
    }
    let before = apiserver.connections_ever();
    sleep(seconds(1)).await;
    assert_eq!(apiserver.connections_ever() - before, 2, "8 MiB are held, and the rest passed on");
}

#[tokio::test(start_paused = true)]
async fn in_an_overload_only_the_heavy_accounts_lists_are_cut_and_top_says_so() {
    for (flags, is_reported, is_refused) in
        [("", true, true), ("--observe", true, false), ("--auto-shed=false", false, false)]
    {
        let cluster = Cluster::with_apiservers(1);
        let proxy =
            cluster.proxy(&format!("--no-cache widgets.a.test --client-qps 0 {flags}")).await;
        sleep(seconds(1)).await;
        cluster.apiservers[0].fail(Asked::Delay, Fault::Slow(millis(300)));
        cluster.apiservers[0].fail(Asked::Forwarded, Fault::Slow(millis(900)));
        let storm = join_all((0..90).map(|_| proxy.get(WIDGETS)));
        let bystanders = async {
            sleep(millis(850)).await;
            let neighbour = proxy.as_user("neighbour");
            let lease = proxy.create("/apis/coordination.k8s.io/v1/namespaces/n/leases", "l");
            let ((listed, renewed), took) =
                timed(async { tokio::join!(neighbour.get(WIDGETS), lease) }).await;
            assert_eq!((listed.status, renewed.status, took), (200, 200, millis(900)));
            crate::admin::top(&proxy.app.parts, "").unwrap()["cuts"].take()
        };
        let (replies, cuts) = tokio::join!(storm, bystanders);
        assert_eq!(
            replies.iter().any(|reply| reply.outcome() == (429, "overload")),
            is_refused,
            "{flags}"
        );
        assert_eq!(cuts[0]["user"] == "agent", is_reported, "{flags}: {cuts}");
        if is_refused {
            assert!(cuts[0]["remedy"].as_str().unwrap().starts_with("add widgets.a.test to"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_lists_are_cut_too_and_those_that_wait_keep_nobody_from_watching() {
    let cluster = Cluster::with_apiservers(1);
    let flags = "--no-cache widgets.a.test --client-qps 0 --max-upstream-watches 20";
    let proxy = cluster.proxy(flags).await;
    sleep(seconds(1)).await;
    cluster.apiservers[0].fail(Asked::Delay, Fault::Slow(millis(300)));
    cluster.apiservers[0].fail(Asked::Forwarded, Fault::Slow(millis(900)));
    let stream_a_list = async |_| {
        let response = proxy.start(Method::GET, STREAMING_LIST, Body::empty()).await;
        response.headers()["cache-status"].clone()
    };
    let bystander = async {
        sleep(millis(850)).await;
        let neighbour = proxy.as_user("neighbour");
        timed(neighbour.start(Method::GET, STREAMING_LIST, Body::empty())).await
    };
    let (storm, (response, took)) = tokio::join!(join_all((0..90).map(stream_a_list)), bystander);
    assert!(storm.iter().any(|status| status == "kube-levee; fwd=bypass; detail=overload"));
    assert_eq!((response.status().as_u16(), took), (200, millis(900)));
}

#[tokio::test(start_paused = true)]
async fn a_streaming_list_can_be_the_cause_only_while_it_brings_many_objects() {
    for (query, is_read, cuts) in [
        ("", false, 1),
        ("&unknown=1", false, 1),
        ("", true, 0),
        ("&fieldSelector=metadata.name=w", false, 0),
    ] {
        let cluster = Cluster::with_apiservers(1);
        let proxy = cluster.proxy("--no-cache widgets.a.test").await;
        sleep(seconds(1)).await;
        cluster.apiservers[0].fail(Asked::Delay, Fault::Slow(millis(300)));
        let mut open = Vec::new();
        for _ in 0..8 {
            let path = format!("{STREAMING_LIST}{query}");
            let mut body = proxy.start(Method::GET, &path, Body::empty()).await.into_body();
            while is_read && timeout(millis(10), body.chunk()).await.is_ok() {}
            open.push(body);
        }
        sleep(seconds(15)).await;
        let shedder = proxy.app.parts.forwarding.shedder.as_ref().unwrap();
        assert_eq!(shedder.report().cuts_begun, cuts, "{query:?} {is_read}");
    }
}
