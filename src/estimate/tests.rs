//! Estimates from logs that are made up here. The benchmark compares them with what is really saved.

use std::{
    io::{Cursor, Write},
    process::Command,
};

use flate2::{Compression, write::GzEncoder};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{AuditLogs, EstimateReport, EstimateSettings, Recommendation, log::SORT_COMMAND, run};
use crate::{mirror::Policy, traffic::Size};

const CALICO: &str = "system:serviceaccount:kube-system:calico-node";
const SHIPPER: &str = "system:serviceaccount:logging:shipper";
const TEN_MINUTES: i64 = 600_000;
const AFFINITIES: &str = "/apis/crd.projectcalico.org/v1/blockaffinities";

/// One request, at each of its stages. Times are in milliseconds.
fn request(user: &str, verb: &str, uri: &str, start: i64, took: i64) -> Vec<(i64, String)> {
    let time = |at| Timestamp::from_millisecond(1_800_000_000_000 + at).unwrap().to_string();
    let id = fastrand::u64(..).to_string();
    let stages = [
        ("RequestReceived", start),
        ("ResponseStarted", start + 1),
        ("ResponseComplete", start + took),
    ];
    let stages =
        stages.into_iter().filter(|(stage, _)| verb == "watch" || *stage != "ResponseStarted");
    let line = |(stage, at)| {
        let event = json!({
            "auditID": id, "stage": stage, "verb": verb, "requestURI": uri, "user": { "username": user }, "userAgent": "é/1", "objectRef": { "name": "p" },
            "responseStatus": { "code": 200 }, "requestReceivedTimestamp": time(start), "stageTimestamp": time(at),
        });
        (at, format!("{event}\n"))
    };
    stages.map(line).collect()
}

fn log(requests: impl IntoIterator<Item = Vec<(i64, String)>>) -> String {
    let mut lines = Vec::from_iter(requests.into_iter().flatten());
    lines.sort_by_key(|(at, _)| *at);
    lines.into_iter().map(|(_, line)| line).collect()
}

/// What any ten minutes from `start` hold: a few writes, a list, and a watch of `agent`'s.
fn background(agent: &str, start: i64) -> Vec<Vec<(i64, String)>> {
    let write =
        |n| request("controller", "update", "/apis/a.io/v1/ws/a", start + n * TEN_MINUTES / 10, 5);
    let mut requests = Vec::from_iter((0..=10).map(write));
    requests.push(request("controller", "list", "/apis/a.io/v1/ws", start, 2));
    requests.push(request(agent, "watch", "/api/v1/nodes?watch=1&resourceVersion=5", start, 1000));
    requests
}

/// Ten minutes in which Calico makes 200 lists.
pub fn lists(query: &str, interval: i64, took: i64) -> String {
    let list = |n| request(CALICO, "list", &format!("{AFFINITIES}?{query}"), n * interval, took);
    log((0..200).map(list).chain(background(CALICO, 0)))
}

/// Ten minutes from `start` of one apiserver, on which Calico lists every `interval`.
fn steady(start: i64, interval: i64) -> String {
    let list = |at| request(CALICO, "list", AFFINITIES, start + at, 100);
    log((0..TEN_MINUTES).step_by(interval as usize).map(list).chain(background(CALICO, start)))
}

#[track_caller]
fn assert_no_verdict(report: &EstimateReport, warning: &str) {
    let is_warned = report.warnings.iter().any(|text| text.contains(warning));
    assert!(report.verdict == Recommendation::Unknown && is_warned, "{warning}: {report:?}");
}

/// With it, the time of a list is not in doubt.
const MEASURED: Option<Size> = Some(Size { objects: 2000, bytes: 2_000_000 });

fn estimate_with(files: &[&[u8]], size: Option<Size>) -> anyhow::Result<EstimateReport> {
    let mut logs = AuditLogs::default();
    for file in files {
        logs.add("log".into(), Cursor::new(file.to_vec()))?;
    }
    run(
        logs,
        EstimateSettings { policy: Policy::default(), replicas: 3, users: Vec::new() },
        |_| size,
    )
}

pub fn estimate(log: &str) -> EstimateReport {
    estimate_with(&[log.as_bytes()], None).unwrap()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn consistent_lists_are_absorbed_only_when_they_are_dear_and_frequent() {
    let frequent = estimate(&lists("", 100, 100));
    assert!(
        frequent.verdict == Recommendation::Worthwhile && frequent.saved_work_percent > 90.0,
        "{frequent:?}"
    );
    assert!(
        frequent.advice[0].starts_with("Set presets.calico=true")
            && frequent.advice[1].contains("presetRules")
    );
    for forwarded in [lists("", 2500, 100), lists("labelSelector=host%3Da", 100, 3)] {
        let report = estimate(&forwarded);
        assert!(report.total.absorbed == 1 && report.saved_work_percent < 0.0, "{report:?}");
        assert_eq!(report.verdict, Recommendation::NotWorthwhile);
    }
    assert_eq!(estimate(&lists("resourceVersion=0", 2500, 100)).total.absorbed, 201);
}

#[test]
fn a_watch_costs_the_writes_that_any_apiserver_logged_while_it_was_open() {
    let watches = |query: &str| {
        let uri = |n: i32| {
            format!("/api/v1/pods?watch=1&resourceVersion=5{}", query.replace('#', &n.to_string()))
        };
        log((0..200).map(|n| request(CALICO, "watch", &uri(n), 0, 60_000)))
    };
    let writes = |from: i64| {
        log((0..1000).map(|n| {
            request(
                "system:node:a",
                "patch",
                "/api/v1/namespaces/a/pods/p/status",
                from + 50 * n,
                5,
            )
        }))
    };
    let saving = |watches: &str, writes: &str| {
        estimate_with(&[writes.as_bytes(), watches.as_bytes()], None).unwrap().saved_work_percent
    };
    let without_starts = String::from_iter(
        watches("").split_inclusive('\n').filter(|line| line.contains("ResponseComplete")),
    );
    for watches in [
        watches(""),
        without_starts,
        watches("&labelSelector=a%3Db"),
        watches("&fieldSelector=metadata.name%3Dp"),
    ] {
        assert!((55.0..70.0).contains(&saving(&watches, &writes(10))));
    }
    assert!(saving(&watches(""), &writes(70_000)) < 10.0);
    for query in ["&fieldSelector=spec.nodeName%3D#", "&fieldSelector=metadata.name%3Dother"] {
        assert!(saving(&watches(query), &writes(10)) < 10.0);
    }
    assert_eq!(estimate(&watches("").replace(":200", ":403")).total.requests, 200);
}

#[test]
fn a_policy_that_hides_what_would_decide_it_gives_no_verdict() {
    let without = |log: &str, text: &str| {
        String::from_iter(log.split_inclusive('\n').filter(|line| !line.contains(text)))
    };
    let beside = |user: &str, verb: &str, uri: &str| {
        log(background(SHIPPER, 0).into_iter().chain([request(user, verb, uri, 0, 5)]))
    };
    let quiet = log(background(CALICO, 0));
    assert_eq!(estimate(&quiet).verdict, Recommendation::NotWorthwhile);
    let slices = "/apis/discovery.k8s.io/v1/endpointslices?watch=1&resourceVersion=5";
    for (log, warning) in [
        (without(&quiet, CALICO), "no list or watch by any agent"),
        (without(&quiet, r#""verb":"list""#), "hides lists"),
        (beside(CALICO, "list", "/api/v1/nodes"), "hides the watches of calico"),
        (without(&steady(0, 200), r#""verb":"update""#), "no writes"),
        (beside("system:node:a", "get", "/api/v1/nodes/a"), "hides the user system:kube-proxy"),
        (beside("system:kube-proxy", "watch", slices), "kube-proxy's watches of services"),
    ] {
        assert_no_verdict(&estimate(&log), warning);
    }
}

#[test]
fn logs_that_are_out_of_order_are_refused_with_a_command_that_sorts_them() {
    let files = [0, 100, 200].map(|start| steady(start, 300));
    let expected = estimate_with(&files.each_ref().map(String::as_bytes), None).unwrap();
    assert_eq!(expected.verdict, Recommendation::Worthwhile, "{expected:?}");
    let joined = files.concat();
    let newest_first = String::from_iter(joined.split_inclusive('\n').rev());
    let wrapped =
        String::from_iter(joined.lines().map(|line| format!("{}\n", json!({ "message": line }))));
    for text in [joined, newest_first, wrapped] {
        let error = format!("{:#}", estimate_with(&[text.as_bytes()], None).unwrap_err());
        assert!(
            error.contains("not in the order of time") && error.contains(SORT_COMMAND),
            "{error}"
        );
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("FILE"), gzip(&text)).unwrap();
        let sorted =
            Command::new("sh").args(["-c", SORT_COMMAND]).current_dir(&folder).output().unwrap();
        let report = estimate_with(&[&sorted.stdout], None).unwrap();
        assert_eq!(
            (report.total.requests, report.verdict),
            (expected.total.requests, expected.verdict)
        );
        assert!(
            (report.saved_work_percent - expected.saved_work_percent).abs() < 0.1,
            "{report:?}"
        );
    }
}

#[test]
fn a_gap_does_not_count() {
    const WEEK: i64 = 7 * 24 * 6 * TEN_MINUTES;
    let alone = estimate(&steady(WEEK, 200));
    let both =
        estimate_with(&[steady(WEEK, 200).as_bytes(), steady(0, 200).as_bytes()], None).unwrap();
    assert_eq!((both.verdict, both.seconds.round()), (Recommendation::Worthwhile, 1200.0));
    assert!((both.saved_work_percent - alone.saved_work_percent).abs() < 1.0, "{both:?}");
    assert!(both.warnings.iter().any(|warning| warning.contains("gaps")));
}

#[test]
fn too_little_log_gives_no_verdict() {
    for interval in [200, 5000] {
        let whole = steady(0, interval);
        let lines = Vec::from_iter(whole.split_inclusive('\n'));
        assert_ne!(estimate(&whole).verdict, Recommendation::Unknown);
        assert_no_verdict(&estimate(&lines[..lines.len() / 10].concat()), "ten minutes or more");

        let other = steady(7, interval);
        let rotated_away = &other[other.len() / 2..];
        let report = estimate_with(&[whole.as_bytes(), rotated_away.as_bytes()], None).unwrap();
        assert_no_verdict(&report, "only some of the files");

        let holed = [&lines[..10], &lines[lines.len() - 10..]].concat().concat();
        let report = estimate_with(&[other.as_bytes(), holed.as_bytes()], None).unwrap();
        assert_no_verdict(&report, "only some of the files");

        let cut = |(number, line): (usize, &&str)| match number % 3 {
            0 => format!("{}\n", &line[..100]),
            _ => line.to_string(),
        };
        assert_no_verdict(
            &estimate(&String::from_iter(lines.iter().enumerate().map(cut))),
            "cut short",
        );
    }
}

#[test]
fn odd_times_do_not_turn_the_verdict() {
    let with_first = |start, took| {
        let first =
            request(CALICO, "list", &format!("{AFFINITIES}?resourceVersion=0"), start, took);
        let later = (1..50).map(|n| {
            request(CALICO, "list", &format!("{AFFINITIES}?resourceVersion=0"), n * 1000, 40)
        });
        let writes = (0..700).map(|n| request("controller", "update", "/apis/a.io/v1/ws/a", n, 5));
        let log = log(later.chain([first]).chain(writes).chain(background(CALICO, 0)));
        let complete = log.split_inclusive('\n').filter(|line| !line.contains("RequestReceived\""));
        estimate(&String::from_iter(complete)).saved_work_percent
    };
    for (start, took) in [(0, 0), (-1_000_000_000, 1_000_000_000)] {
        assert!((with_first(start, took) - with_first(0, 40)).abs() < 2.0, "{took}");
    }
    assert_no_verdict(&estimate(&lists("resourceVersion=0", 1000, 0)), "too coarse");
}

#[test]
fn totals_from_a_slow_apiserver_are_said_to_be_upper_bounds() {
    let slowly = |get_takes| {
        let lists = (0..20)
            .map(|n| request(SHIPPER, "list", "/api/v1/pods?resourceVersion=0", n * 1000, 3000));
        let writes =
            (0..10_000).map(|n| request("controller", "update", "/apis/a.io/v1/ws/a", n * 50, 5));
        let get = request("controller", "get", "/api/v1/nodes/a", 0, get_takes);
        log(lists.chain(writes).chain([get]).chain(background(SHIPPER, 0)))
    };
    let by_time = estimate(&slowly(2000));
    assert!(by_time.is_an_upper_bound && by_time.warnings[0].contains("upper bounds"));
    assert_no_verdict(&by_time, "may mostly have queued");
    assert_eq!(estimate(&slowly(2)).verdict, Recommendation::Worthwhile);

    let by_size = estimate_with(&[slowly(2000).as_bytes()], MEASURED).unwrap();
    assert!(!by_size.is_an_upper_bound && by_size.warnings.is_empty(), "{by_size:?}");
    assert_eq!(by_size.verdict, Recommendation::NotWorthwhile);
}

#[test]
fn a_streaming_list_is_weighed_as_the_list_that_it_is() {
    let starts = |verb: &str, query: &str| {
        let start =
            |n: i64| request(SHIPPER, verb, &format!("/api/v1/pods?{query}"), 1000 + n * 1000, 20);
        Vec::from_iter((0..100).map(start))
    };
    let streaming = starts(
        "watch",
        "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true",
    );
    let work_of = |requests: &[Vec<(i64, String)>], size| {
        let log = log(requests.iter().cloned().chain(background(SHIPPER, 0)));
        estimate_with(&[log.as_bytes()], size).unwrap().rows[0].work.work_seconds
    };
    let listed = work_of(&starts("list", "resourceVersion=0"), None);
    let one_list = request("controller", "list", "/api/v1/pods", 0, 20);
    let beside_a_list = [&streaming[..], &[one_list]].concat();
    assert!((work_of(&beside_a_list, None) - listed).abs() < 1e-6);
    // 2 ms for each request, and 15 ns for each byte.
    assert!((work_of(&streaming, MEASURED) - 3.2).abs() < 1e-6);

    let writes = (0..2000).map(|n| request("controller", "update", "/apis/a.io/v1/ws/a", n, 5));
    let unmeasured = log(streaming.into_iter().chain(writes).chain(background(SHIPPER, 0)));
    assert_no_verdict(&estimate(&unmeasured), "100 watches start with all objects");
}

#[test]
fn polls_of_one_object_are_absorbed_only_when_many_clients_make_them_often() {
    let absorbed = |clients: i64, interval: i64| {
        let lease = "/apis/coordination.k8s.io/v1/namespaces/a/leases/b";
        let poll =
            |n: i64| request(&format!("{SHIPPER}{}", n % clients), "get", lease, n * interval, 2);
        estimate(&log((0..3000).map(poll))).total.absorbed
    };
    assert!((2200..2500).contains(&absorbed(50, 3)), "{}", absorbed(50, 3));
    assert_eq!([absorbed(1, 3), absorbed(50, 100)], [0, 0]);
}

#[test]
fn the_values_name_the_heavy_account_and_what_it_needs_a_grant_for() {
    let lists = |user: &str, path: &str| {
        let uri = format!("{path}?resourceVersion=0");
        Vec::from_iter((0..100).map(|n| request(user, "list", &uri, n, 100)))
    };
    let requests = [
        lists(SHIPPER, "/api/v1/pods"),
        lists(SHIPPER, "/apis/a.io/v1/ws"),
        lists("system:serviceaccount:a:b\n]", "/api/v1/pods"),
        background(SHIPPER, 0),
    ];
    let values = json!(estimate(&log(requests.concat())).values);
    assert_eq!(values["enroll"], json!({ "enabled": true, "accounts": ["logging:shipper"] }));
    assert_eq!(values["extraResources"], json!(["ws.a.io"]));
}

#[test]
fn real_sizes_give_the_memory() {
    let log = lists("resourceVersion=0", 100, 100);
    assert!(estimate(&log).advice.last().unwrap().contains("--kubeconfig"));
    let measured =
        estimate_with(&[log.as_bytes()], Some(Size { objects: 1000, bytes: 128 << 20 })).unwrap();
    assert!(
        measured.advice.last().unwrap().starts_with("Give each replica 1408 MiB"),
        "{measured:?}"
    );
}

#[test]
fn real_sizes_cap_a_bystanders_queued_list_and_add_no_mirror() {
    let saving_beside = |uri| {
        let log = log([request("system:apiserver", "list", uri, 0, 3000)]);
        let agents = lists("resourceVersion=0", 100, 100);
        let size = Some(Size { objects: 1, bytes: 1_000_000 });
        let report = estimate_with(&[log.as_bytes(), agents.as_bytes()], size).unwrap();
        assert!(report.advice.last().unwrap().ends_with("would cache: 2."), "{report:?}");
        report.saved_work_percent
    };
    assert!(saving_beside("/api/v1/services") > 95.0);
    // What may not be cached is not read to measure it either.
    assert!(saving_beside("/api/v1/secrets") < 85.0);
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let clean = lists("", 100, 100);
    let read = |files: &[Vec<u8>]| {
        estimate_with(&Vec::from_iter(files.iter().map(Vec::as_slice)), MEASURED).unwrap()
    };
    let expected = json!(read(&[clean.clone().into()]).rows);
    let records = |wrap: fn(&str) -> serde_json::Value| Vec::from_iter(clean.lines().map(wrap));
    let on_lines = |records: &[serde_json::Value]| {
        Vec::from_iter(records.iter().flat_map(|record| format!("{record}\n").into_bytes()))
    };
    let of_aks = records(
        |event| json!({ "category": "kube-audit", "properties": { "log": event, "stream": "stdout" } }),
    );
    let of_eks = records(|event| json!({ "timestamp": 1, "message": event }));
    let batches = Vec::from_iter(of_aks.chunks(7).map(|records| json!({ "records": records })));
    let (first, second) =
        clean.split_at(clean[clean.len() / 2..].find('\n').unwrap() + clean.len() / 2 + 1);
    let utf16 =
        Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
    let stamped =
        String::from_iter(clean.lines().map(|line| format!("2027-01-01T00:00:00Z {line}\n")));
    let cut = format!("{}{clean}{}", &second[20..second.find('\n').unwrap() + 1], &first[..20]);
    for (what, files, warnings) in [
        ("gzip", vec![gzip(&clean)], 0),
        ("joined gzips", vec![[gzip(first), gzip(second)].concat()], 0),
        ("a gzip without its end", vec![gzip(&clean).split_last_chunk::<4>().unwrap().0.into()], 1),
        ("CRLF and blank lines", vec![clean.replace('\n', "\r\n\r\n").into()], 0),
        ("a byte order mark", vec![format!("\u{feff}{clean}").into()], 0),
        ("UTF-16", vec![utf16], 0),
        ("times before the lines", vec![stamped.into()], 0),
        ("cut ends", vec![cut.into()], 1),
        ("a line of 9 MiB", vec![format!("{first}{}\n{second}", "x".repeat(9 << 20)).into()], 1),
        ("rotated, newest first", vec![second.into(), gzip(first)], 0),
        ("beside an empty file", vec![vec![], clean.clone().into()], 1),
        ("an array", vec![format!("[{}]", clean.trim_end().replace('\n', ",")).into()], 0),
        (
            "in records",
            vec![String::from_iter(clean.lines().map(|line| format!("{{\"a\":{line}}}\n"))).into()],
            0,
        ),
        ("joined to a cut line", vec![format!("{first}{}{second}", &first[..60]).into()], 1),
        ("overlapping", vec![clean.clone().into(), second.into()], 0),
        ("joined without a line's end", vec![format!("{}{second}", first.trim_end()).into()], 0),
        ("zeros from a truncation", vec![format!("{}{clean}", "\0".repeat(5000)).into()], 0),
        ("AKS", vec![on_lines(&of_aks)], 0),
        ("AKS in batches", vec![on_lines(&batches)], 0),
        ("EKS", vec![on_lines(&of_eks)], 0),
        ("EKS, indented", vec![format!("{:#}", json!({ "events": of_eks })).into()], 0),
    ] {
        let report = read(&files);
        assert_eq!((&json!(report.rows), report.warnings.len()), (&expected, warnings), "{what}");
    }
}

#[test]
fn what_is_no_log_is_refused_with_the_cause() {
    let received = &request(CALICO, "get", "/version", 0, 1)[0].1;
    let indented = format!("{:#}", serde_json::from_str::<serde_json::Value>(received).unwrap());
    for (text, cause) in [
        ("", "empty"),
        (&*indented, "one event on each line"),
        ("\x1f", "cannot read"),
        (received, "omitStages"),
        (&received.replace(":200", r#":"200""#), "expected u16"),
        (
            r#"{"insertId":"1","protoPayload":{"methodName":"io.k8s.core.v1.pods.list"}}"#,
            "observe=true",
        ),
    ] {
        let error = format!("{:#}", estimate_with(&[text.as_bytes()], None).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}
