//! The chart's alerts, as Prometheus evaluates them.

use std::process::Command;

use serde_json::{Value, json};

use super::{helm, release::Rendered};
use crate::harness::{Scratch, process::output_of, programs::on_path, skip};

/// What two healthy relays, a replica and `enroll` report. Samples are a minute apart, and `0x9` is ten zeros.
const HEALTHY: [(&str, &str); 9] = [
    (r#"levee_relay_fallback{pod="a"}"#, "0x1500"),
    (r#"levee_relay_fallback{pod="b"}"#, "0x1500"),
    (r#"levee_relay_can_fall_back{pod="a"}"#, "1x1500"),
    (r#"levee_relay_can_fall_back{pod="b"}"#, "1x1500"),
    ("levee_switched_off", "0x1500"),
    ("levee_enroll_failing", "0x1500"),
    ("levee_enroll_nodes_without_relay", "0x1500"),
    ("levee_enroll_relays_unready", "0x1500"),
    ("levee_enroll_repairs_total", "0x1500"),
];

/// `changes` replace or add to the healthy series. At `minute`, exactly the alerts in `firing` fire.
fn case(changes: &[(&str, &str)], minute: u32, firing: &[&str]) -> Value {
    let is_unchanged = |name: &str| changes.iter().all(|(changed, _)| *changed != name);
    let series = HEALTHY.iter().filter(|(name, _)| is_unchanged(name)).chain(changes);
    let series = series.map(|(name, values)| json!({ "series": name, "values": values }));
    let samples = firing
        .iter()
        .map(|name| json!({ "labels": format!(r#"{{alertname="KubeLevee{name}"}}"#), "value": 1 }));
    json!({
        "name": format!("{changes:?}"),
        "interval": "1m",
        "input_series": Vec::from_iter(series),
        "promql_expr_test": [{
            "expr": r#"count by (alertname) (ALERTS{alertstate="firing"})"#,
            "eval_time": format!("{minute}m"),
            "exp_samples": Vec::from_iter(samples),
        }],
    })
}

async fn evaluate(values: &str, cases: &[Value]) {
    let Some(promtool) = on_path("promtool") else {
        return skip("the alerts", "promtool is not installed");
    };
    let rendered = Rendered::by(helm("kube-levee", &format!("alerts.enabled=true,{values}"))).await;
    let folder = Scratch::new();
    let rules =
        folder.write("rules.json", rendered.spec("PrometheusRule", "kube-levee").to_string());
    let tests = json!({ "rule_files": [rules], "tests": cases });
    let mut test = Command::new(promtool);
    test.args(["test", "rules", &folder.write("tests.json", tests.to_string())]);
    output_of(test).await;
}

#[tokio::test]
async fn each_fault_fires_its_alert_and_no_other() {
    let fallback = r#"levee_relay_fallback{pod="a"}"#;
    let can_fall_back = r#"levee_relay_can_fall_back{pod="a"}"#;
    let repairs = "levee_enroll_repairs_total";
    let off = [(fallback, "1x1500"), ("levee_switched_off", "1x1500")];
    let cases = [
        case(&[], 60, &[]),
        case(&[(fallback, "1x20")], 20, &["NodesFellBack"]),
        case(&[(fallback, "1x20"), ("levee_switched_off", "_")], 20, &["NodesFellBack"]),
        case(&[("levee_auto_shed_accounts", "0x9 1x9")], 13, &["Overload"]),
        case(&[("levee_auto_shed_accounts", "0x9 1 0x9")], 13, &[]),
        case(&off, 60, &[]),
        case(&off, 1441, &["SwitchedOff"]),
        case(&[(can_fall_back, "1x9 0x9")], 19, &["RelaysCannotFallBack"]),
        case(&[(can_fall_back, "1x9 0x1")], 11, &[]),
        case(&[("levee_enroll_nodes_without_relay", "0x9 2x9")], 13, &["NodesWithoutRelay"]),
        case(&[("levee_enroll_nodes_without_relay", "0x9 2")], 10, &[]),
        case(&[("levee_enroll_relays_unready", "0x9 1x19")], 21, &["RelaysDown"]),
        case(&[("levee_enroll_relays_unready", "0x9 1x4")], 14, &[]),
        case(&[("levee_enroll_failing", "0x9 1x9")], 16, &["EnrollFailing"]),
        case(&[("levee_enroll_failing", "0x9 1x1")], 11, &[]),
        case(&[("levee_enroll_failing", "0x9 stale")], 16, &["EnrollDown"]),
        case(&[("levee_enroll_failing", "0x9 stale")], 12, &[]),
        case(&[(repairs, "0x59 1x59")], 60, &["RepairedNodes"]),
        case(&[(repairs, "0x59 1x59")], 100, &[]),
        // A new pod has repaired a node before its first scrape.
        case(&[(repairs, "_x60 1x59")], 61, &["RepairedNodes"]),
        case(&[(repairs, "_x60 1x59")], 100, &[]),
        // Scrapes fail for a while, long after a repair.
        case(&[(repairs, "1x59 _x20 1x59")], 100, &[]),
    ];
    evaluate("enroll.enabled=true", &cases).await;
}

#[tokio::test]
async fn without_enrolment_nothing_misses_enroll() {
    evaluate("upstreams={https://a}", &[case(&[("levee_enroll_failing", "_")], 60, &[])]).await;
}
