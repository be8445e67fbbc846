//! What a read costs its client, and how it ends when the mirror cannot vouch for it. On a paused clock.

use std::{io::Read as _, pin::pin, sync::Arc};

use futures_util::FutureExt;
use http::{Method, Request, Response, header};
use tokio::{
    task::{spawn_blocking, yield_now},
    time::{sleep, timeout},
};
use tower::ServiceExt;

use crate::{
    http::Body,
    server::Peer,
    testing::{
        Apiserver, Asked, Cluster, Etcd, Fault, Proxy, STREAMING_LIST, WIDGETS, seconds, until,
    },
};

const ANY: &str = "/apis/a.test/v1/widgets?resourceVersion=0";

/// A burst that pays for 500 cheap lists, and next to no refill.
const SMALL_QUOTA: &str = "--client-burst 100 --client-qps 0.01";

fn exactly(revision: u64) -> String {
    format!("{WIDGETS}?resourceVersion={revision}&resourceVersionMatch=Exact")
}

async fn until_mirrored(etcd: &Etcd, proxy: &Proxy) {
    let is_current = || proxy.mirror().is_some_and(|mirror| mirror.revision == etcd.revision());
    until("the mirror has every write", is_current).await;
}

/// A mirror with 3,500 changes in its log, and the revision before them.
async fn mirror_with_history(flags: &str) -> (Arc<Etcd>, Proxy, u64) {
    let (etcd, _, proxy) = Cluster::with_mirror(flags).await;
    let before = etcd.revision();
    for _ in 0..3500 {
        etcd.put("widgets", "busy");
    }
    until_mirrored(&etcd, &proxy).await;
    (etcd, proxy, before)
}

/// How many such lists a new client gets from the cache before it is over its rate, up to 30.
async fn lists_within_the_quota(proxy: &Proxy, user: &str, path: &str) -> usize {
    let client = proxy.as_user(user);
    for served in 0..30 {
        let reply = client.get(path).await;
        if reply.outcome() == (429, "client-rate") {
            return served;
        }
        reply.hit();
    }
    30
}

#[tokio::test(start_paused = true)]
async fn a_list_at_an_old_revision_is_charged_for_the_changes_that_it_undoes() {
    let (etcd, proxy, before) = mirror_with_history(SMALL_QUOTA).await;
    assert_eq!(proxy.get(&exactly(before)).await.hit(), ["a"]);
    assert_eq!(lists_within_the_quota(&proxy, "rude", &exactly(before)).await, 2);
    assert_eq!(lists_within_the_quota(&proxy, "polite", &exactly(etcd.revision() - 1)).await, 30);
}

#[test]
fn a_long_rewind_waits_for_another_thread_and_holds_up_no_other_list() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).max_blocking_threads(1);
    runtime.build().unwrap().block_on(async {
        let (_, proxy, before) = mirror_with_history("").await;
        let neighbour = proxy.as_user("neighbour");
        neighbour.get(ANY).await.hit();

        // The only other thread is kept busy, so whatever is answered was made on the event loop.
        let (release, released) = std::sync::mpsc::channel::<()>();
        spawn_blocking(move || released.recv());
        let path = exactly(before);
        let mut old_list = pin!(proxy.get(&path));
        for _ in 0..10 {
            assert!(old_list.as_mut().now_or_never().is_none(), "it was rewound on the event loop");
            yield_now().await;
        }
        assert_eq!(neighbour.get(ANY).await.hit(), ["a", "busy"]);
        release.send(()).unwrap();
        assert_eq!(old_list.await.hit(), ["a"]);
    });
}

#[tokio::test(start_paused = true)]
async fn short_scans_and_counts_of_what_remains_are_charged_too() {
    let (etcd, _, proxy) = Cluster::with_mirror("--client-burst 6 --client-qps 0.01").await;
    etcd.create_many("widgets", 4000);
    until_mirrored(&etcd, &proxy).await;
    let one_name = format!("{ANY}&fieldSelector=metadata.name=a");
    let scan = format!("{ANY}&labelSelector=absent");
    let first_page = format!("{}&limit=1", exactly(etcd.revision()));
    assert_eq!(lists_within_the_quota(&proxy, "looks-up", &one_name).await, 30);
    assert_eq!(lists_within_the_quota(&proxy, "scans", &scan).await, 3);
    assert_eq!(lists_within_the_quota(&proxy, "counts", &first_page).await, 15);
}

/// The status of a streaming list, how it was served, and whether it has a `Retry-After`.
async fn start_streaming_list(proxy: &Proxy) -> (u16, String, bool) {
    let response = proxy.start(Method::GET, STREAMING_LIST, Body::empty()).await;
    let headers = response.headers();
    let cache_status = headers["cache-status"].to_str().unwrap();
    let served = cache_status.rsplit([' ', '=']).next().unwrap();
    (response.status().as_u16(), served.into(), headers.contains_key(header::RETRY_AFTER))
}

fn refused() -> (u16, String, bool) {
    (503, "no-proof".into(), false)
}

/// What client-go does after its streaming list is refused.
async fn assert_syncs_by_list_and_watch(proxy: &Proxy) {
    let list = proxy.get(&format!("{ANY}&limit=500")).await;
    assert_eq!(list.hit(), ["a"]);
    let watch = proxy.resume(&format!("{WIDGETS}?"), list.revision()).await;
    assert_eq!(watch.served, "hit");
}

#[tokio::test(start_paused = true)]
async fn with_no_apiserver_a_streaming_list_is_told_to_fall_back_to_a_list() {
    let (_, apiserver, proxy) = Cluster::with_mirror("").await;
    let never_listed = proxy.as_user("never-listed");
    let never_read = proxy.as_user("never-read");
    never_read.get("/apis/a.test/v1/gadgets?resourceVersion=0").await.hit();
    for agent in [&proxy, &never_listed] {
        assert_eq!(start_streaming_list(agent).await, (200, "hit".into(), false));
    }
    apiserver.kill();
    sleep(seconds(10)).await;
    for _ in 0..2 {
        assert_eq!(start_streaming_list(&proxy).await, refused());
    }
    assert_syncs_by_list_and_watch(&proxy).await;

    // These have nothing to fall back to, so they are told to try again.
    for path in [WIDGETS.to_owned(), format!("{WIDGETS}?watch=true")] {
        assert_eq!(proxy.get(&path).await.outcome(), (429, "unreachable"));
    }
    // A remembered review of `watch` allows the list that holds what a watch would, and no other.
    assert_syncs_by_list_and_watch(&never_listed).await;
    let exact = format!("{WIDGETS}?resourceVersion=101&resourceVersionMatch=Exact");
    assert_eq!(proxy.get(&exact).await.hit(), ["a"]);
    assert_eq!(never_listed.get(&exact).await.outcome(), (429, "unreachable"));
    assert_eq!(never_read.get(ANY).await.outcome(), (429, "unreachable"));
}

/// A mirror that is behind etcd, and whose probes meet `fault`.
async fn mirror_without_proof(fault: Fault) -> (Arc<Apiserver>, Proxy) {
    let (etcd, apiserver, proxy) = Cluster::with_mirror("").await;
    etcd.unrelated_write();
    apiserver.fail(Asked::Probe, fault);
    apiserver.fail(Asked::List, fault);
    (apiserver, proxy)
}

#[tokio::test(start_paused = true)]
async fn in_an_overload_an_informer_syncs_from_the_cache_and_leaves_no_watch_upstream() {
    for fault in [Fault::Status(500), Fault::Silent] {
        let (apiserver, proxy) = mirror_without_proof(fault).await;
        assert_eq!(start_streaming_list(&proxy).await, refused());
        assert_syncs_by_list_and_watch(&proxy).await;
        assert_eq!(apiserver.count(Asked::Forwarded), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_repeats_its_streaming_list_instead_of_falling_back_is_forwarded() {
    let (_, proxy) = mirror_without_proof(Fault::Status(500)).await;
    assert_eq!(start_streaming_list(&proxy).await, refused());
    assert_eq!(start_streaming_list(&proxy.as_user("other")).await, refused());
    assert_eq!(start_streaming_list(&proxy).await, (200, "no-proof".into(), false));
}

async fn start_with_gzip(proxy: &Proxy, path: &str) -> Response<Body> {
    let request = Request::get(path)
        .header(header::AUTHORIZATION, "Bearer agent.opaque")
        .header(header::ACCEPT_ENCODING, "gzip");
    let peer = Arc::new(Peer::new(1, ([127, 0, 0, 1], 1).into(), None));
    let call = (peer, request.body(Body::empty()).unwrap());
    let Ok(response) = proxy.app.stack.clone().oneshot(call).await;
    response
}

/// The types of the events in a response that must be exactly one gzip member.
async fn event_types_in_one_member(response: Response<Body>) -> Vec<String> {
    assert_eq!(response.headers()[header::CONTENT_ENCODING], "gzip");
    let body = response.into_body().read_to_end(usize::MAX).await.unwrap();
    let mut decoder = flate2::bufread::GzDecoder::new(&body[..]);
    let mut text = String::new();
    decoder.read_to_string(&mut text).unwrap();
    assert!(decoder.into_inner().is_empty(), "bytes follow the first gzip member");
    let event_type = |line| {
        let event: serde_json::Value = serde_json::from_str(line).unwrap();
        event["type"].as_str().unwrap().to_owned()
    };
    text.lines().map(event_type).collect()
}

#[tokio::test(start_paused = true)]
async fn a_compressed_watch_from_before_the_mirrors_history_is_one_gzip_member_however_it_goes() {
    type History = fn(&Etcd, &Apiserver);
    let replayed: History = |_, _| {};
    let from_etcd: History = |_, apiserver| apiserver.start();
    let compacted: History = |etcd, apiserver| {
        apiserver.start();
        etcd.compact();
    };
    let ends_in_silence: History = |_, apiserver| {
        apiserver.start();
        apiserver.fail(Asked::List, Fault::Status(500));
    };
    let cases: [(History, &[&str]); 4] = [
        (replayed, &["ADDED", "DELETED", "MODIFIED"]),
        (from_etcd, &["DELETED", "ADDED", "MODIFIED"]),
        (compacted, &["ERROR"]),
        (ends_in_silence, &[]),
    ];
    for (history, expected) in cases {
        let cluster = Cluster::with_apiservers(1);
        let etcd = &cluster.etcd;
        let before = etcd.put("widgets", "old");
        etcd.put("widgets", "new");
        etcd.delete("widgets", "old");
        etcd.unrelated_write();
        let rules = "[{ name: r, match: { verbs: [watch] }, compress-watches: true }]";
        let proxy = cluster.proxy_with_rules("", rules).await;
        proxy.get(ANY).await.hit();
        sleep(seconds(1)).await;
        history(etcd, &cluster.apiservers[0]);

        let path = format!("{WIDGETS}?watch=1&timeoutSeconds=20&resourceVersion={before}");
        let response = start_with_gzip(&proxy, &path).await;
        let later_write = async {
            sleep(seconds(10)).await;
            etcd.put("widgets", "new");
        };
        let (event_types, ()) = tokio::join!(event_types_in_one_member(response), later_write);
        assert_eq!(event_types, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_with_nothing_to_send_starts_with_a_bookmark_unless_it_is_ahead() {
    let (etcd, _, proxy) = Cluster::with_mirror("").await;
    let path = format!("{WIDGETS}?allowWatchBookmarks=true");
    let first_of = async |path: &str, revision| {
        let mut watch = proxy.resume(path, revision).await;
        let first = timeout(seconds(1), watch.next_or_bookmark()).await.ok()?;
        Some((first, watch.revision))
    };
    let before = etcd.revision();
    assert_eq!(first_of(&path, before).await, Some(("BOOKMARK".into(), before)));
    assert_eq!(first_of(&format!("{WIDGETS}?"), before).await, None);
    assert_eq!(first_of(&path, before + 10).await, None);
    let written = etcd.put("widgets", "b");
    until_mirrored(&etcd, &proxy).await;
    assert_eq!(first_of(&path, before).await, Some(("ADDED b".into(), written)));
}
