//! The counts of the recent past, and the work of a list.

use std::time::Duration;

use http::{HeaderMap, Method, Uri};
use tokio::time::Instant;

use super::{Model, Names, Recent, Request, RequestRoute, Tally, TrafficRates};
use crate::api::request::{Read, RequestInfo, classify};

fn list(recent: &Recent, user: &str, user_agent: &str, resource: &str) -> Tally {
    let info = RequestInfo { verb: "list", resource, ..RequestInfo::default() };
    let tally = recent.tally(Names::of(user, user_agent.as_bytes(), &info), user);
    tally.add(|counts| &counts.hits, 1);
    tally
}

fn request<'a>(method: &Method, uri: &'a Uri, read: Option<&'a Read>) -> Request<'a> {
    Request {
        user: "agent",
        user_agent: b"",
        info: RequestInfo::of(method, uri, uri.path()),
        read,
        get: None,
        route: RequestRoute::Forwarded,
        token: None,
        succeeded: true,
        arrived: Instant::now(),
        took: Duration::ZERO,
        bytes: None,
    }
}

#[test]
fn rates_are_of_the_window_and_an_open_watch_keeps_its_row() {
    let start = Instant::now();
    let recent = Recent::new(start);
    let at = |ticks: u32| start + Recent::TICK * ticks;
    let watch = list(&recent, "watcher", "a", "pods");
    for tick in 1..=30 {
        (0..if tick > 28 { 50 } else { 5 })
            .for_each(|_| drop(list(&recent, "lister", "a", "pods")));
        recent.tick(at(tick));
    }
    let hits = |seconds| recent.report(Duration::from_secs(seconds), at(30)).rows[0].rates.hits;
    assert_eq!([hits(10), hits(50)], [10.0, 2.8]);

    (31..=45).for_each(|tick| recent.tick(at(tick)));
    watch.add(|counts| &counts.bytes, 1000);
    let twice =
        TrafficRates::sum([(); 2].map(|()| recent.report(Duration::from_secs(10), at(45))).into());
    assert_eq!(
        (twice.rows.len(), &*twice.nodes[0].node, twice.rows[0].rates.bytes),
        (1, "watcher", 200.0)
    );
}

#[test]
fn invented_names_are_bounded_and_hide_nobody() {
    let now = Instant::now();
    let recent = Recent::new(now);
    let long = "x".repeat(1000);
    for n in 0..5000 {
        list(&recent, "inventor", &format!("{n}{long}"), "pods");
    }
    list(&recent, "honest", "agent/1", "nodes");
    let rows = recent.report(Recent::MAX_WINDOW, now).rows;
    assert_eq!(
        (&*rows[0].kind.user_agent, &*rows[0].kind.resource, rows[0].rates.hits),
        ("(other)", "pods", 4600.0)
    );
    assert!(rows.iter().any(|row| row.kind.user_agent == "agent/1"));
    assert!(rows.iter().all(|row| row.kind.user_agent.len() <= 128));

    for n in 0..20_000 {
        list(&recent, &n.to_string(), "a", &n.to_string());
    }
    let report = recent.report(Recent::MAX_WINDOW, now);
    assert!(report.rows.len() <= 5001 && report.nodes.len() <= 5001);
    assert_eq!(report.rows.iter().map(|row| row.rates.hits).sum::<f64>(), 25_001.0);

    // Idle rows make room again.
    (1..=13).for_each(|tick| recent.tick(now + Recent::TICK * tick));
    list(&recent, "inventor", "new", "pods");
    assert_eq!(
        recent.report(Recent::MAX_WINDOW, now + Recent::MAX_WINDOW).rows[0].kind.user_agent,
        "new"
    );
}

#[test]
fn a_list_that_has_queued_weighs_by_its_size_unless_it_had_to_search() {
    let millis_of_work = |uri: &'static str, bytes| {
        let mut model = Model::new(1);
        let now = Instant::now();
        let uri = Uri::from_static(uri);
        let read = classify(&Method::GET, &uri, &HeaderMap::new()).read.unwrap();
        model.note_request(&Request {
            route: RequestRoute::Cacheable,
            arrived: now,
            took: Duration::from_secs(2),
            bytes,
            ..request(&Method::GET, &uri, Some(&read))
        });
        (model.total(now).work_seconds * 1000.0).round()
    };
    assert_eq!(millis_of_work("/api/v1/pods", Some(1_000_000)), 34.0);
    assert_eq!(millis_of_work("/api/v1/namespaces/a/pods", Some(1_000_000)), 34.0);
    assert_eq!(millis_of_work("/api/v1/pods", None), 2800.0);
    assert_eq!(millis_of_work("/api/v1/pods?labelSelector=a%3Db", Some(100)), 2800.0);
}

#[test]
fn a_write_that_was_requested_here_is_not_weighed_again_for_its_event() {
    let mut model = Model::new(1);
    let [nodes, node] =
        ["/api/v1/nodes?watch=true&resourceVersion=5", "/api/v1/nodes/a"].map(Uri::from_static);
    let watch = classify(&Method::GET, &nodes, &HeaderMap::new()).read.unwrap();
    model.note_request(&request(&Method::GET, &nodes, Some(&watch)));
    for _ in 0..4 {
        model.note_request(&request(&Method::PATCH, &node, None));
    }
    model.note_watched_writes(&watch.resource, 12);
    let writes = |observers| (model.weigh_watched_writes(observers) / 7e-3).round();
    assert_eq!([1, 2, 6].map(writes), [8.0, 2.0, 0.0]);
}
