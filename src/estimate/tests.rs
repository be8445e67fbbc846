//! Estimates from logs that are made up here. The benchmark compares them with what is really saved.

use std::io::{Cursor, Write};

use flate2::{Compression, write::GzEncoder};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{AuditLogs, EstimateReport, EstimateSettings, Recommendation, run};
use crate::{mirror::Policy, traffic::Size};

const CALICO: &str = "system:serviceaccount:kube-system:calico-node";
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

fn lists(query: &str, interval: i64, took: i64) -> String {
    log((0..200)
        .map(|n| request(CALICO, "list", &format!("{AFFINITIES}?{query}"), n * interval, took)))
}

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

fn estimate(log: &str) -> EstimateReport {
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
        assert!(report.total.absorbed == 0 && report.saved_work_percent < 0.0, "{report:?}");
        assert_eq!(report.verdict, Recommendation::NotWorthwhile);
    }
    assert_eq!(estimate(&lists("resourceVersion=0", 2500, 100)).total.absorbed, 200);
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
fn a_policy_that_hides_the_reads_gives_no_verdict() {
    let write = |at| request(CALICO, "patch", "/api/v1/nodes/a", at, 5);
    let list = request(CALICO, "list", "/api/v1/nodes", 0, 5);
    let watch = request(CALICO, "watch", "/api/v1/nodes?watch=1", 0, 5);
    for (requests, warning) in [
        (vec![write(0)], "no list or watch by any agent"),
        (vec![list, write(700_000)], "hides the watches of calico"),
        (vec![watch], "no writes"),
    ] {
        let report = estimate(&log(requests));
        assert!(
            report.verdict == Recommendation::Unknown && report.warnings[0].contains(warning),
            "{report:?}"
        );
    }
}

#[test]
fn real_sizes_give_the_memory() {
    let log = lists("resourceVersion=0", 100, 100);
    assert!(estimate(&log).advice.last().unwrap().contains("--kubeconfig"));
    let measured =
        estimate_with(&[log.as_bytes()], Some(Size { objects: 1000, bytes: 128 << 20 })).unwrap();
    assert!(
        measured.advice.last().unwrap().starts_with("Give each replica 768 MiB"),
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
        assert!(report.advice.last().unwrap().ends_with("would cache: 1."), "{report:?}");
        report.saved_work_percent
    };
    assert!(saving_beside("/api/v1/services") > 95.0);
    // What may not be cached is not read to measure it either.
    assert!(saving_beside("/api/v1/secrets") < 85.0);
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let clean = lists("", 100, 100);
    let expected = json!(estimate(&clean).rows);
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
        ("rotated, newest first", vec![vec![], second.into(), gzip(first)], 0),
        ("overlapping", vec![clean.clone().into(), second.into()], 0),
    ] {
        let report = estimate_with(&Vec::from_iter(files.iter().map(Vec::as_slice)), None).unwrap();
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
    ] {
        let error = format!("{:#}", estimate_with(&[text.as_bytes()], None).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}
