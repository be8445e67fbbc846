//! Rules, from their YAML to their effect.

use super::{Attributes, Effect, Glob, Rules, parse};
use crate::api::request::RequestInfo;

fn rules(yaml: &str) -> anyhow::Result<Rules> {
    parse(&serde_saphyr::from_str(yaml).unwrap()).map(Rules::new)
}

const LIST: Attributes<'static> = Attributes {
    user: "system:serviceaccount:kube-system:calico",
    groups: &[],
    user_agent: b"calico/v3.22 (linux)",
    info: RequestInfo {
        verb: "list",
        api_group: "a.io",
        resource: "blocks",
        subresource: "",
        namespace: "",
    },
};

fn with(info: RequestInfo<'static>) -> Attributes<'static> {
    Attributes { info, ..LIST }
}

#[test]
fn globs() {
    for (glob, matching, others) in [
        ("ab", &["ab"][..], &["", "a", "abc", "cab"][..]),
        ("*", &["", "a"], &[]),
        ("a*", &["a", "ab"], &["ba"]),
        ("a*a", &["aa", "aba"], &["a", "aab"]),
        ("*a*ab*", &["aab", "xaxabx"], &["ab"]),
        ("a.?", &["a.?"], &["ab?", "a.b"]),
    ] {
        assert!(matching.iter().all(|text| Glob(glob.into()).matches(text)), "{glob}");
        assert!(!others.iter().any(|text| Glob(glob.into()).matches(text)), "{glob}");
    }
}

#[test]
fn every_key_must_hold_by_any_of_its_values() {
    let groups = ["x".to_owned(), "system:nodes".to_owned()];
    let status = with(RequestInfo { subresource: "status", ..LIST.info });
    for (conditions, request, expected) in [
        ("users: [other, 'system:serviceaccount:*:calico']", LIST, true),
        ("users: ['system:serviceaccount:*:calico-node']", LIST, false),
        ("users: '*', verbs: watch", LIST, false),
        ("user-agents: 'calico/v3.2*', verbs: [list]", LIST, true),
        ("groups: ['system:*']", Attributes { groups: &groups, ..LIST }, true),
        ("groups: ['system:*']", LIST, false),
        ("namespaces: [2024]", with(RequestInfo { namespace: "2024", ..LIST.info }), true),
        ("namespaces: [batch-*]", LIST, false),
        ("resources: [blocks.a.io]", LIST, true),
        ("resources: [blocks]", LIST, false),
        ("resources: ['*.a.io']", LIST, true),
        ("resources: ['*.b.io']", LIST, false),
        ("resources: ['*']", status, true),
        ("resources: ['*']", with(RequestInfo::default()), false),
        ("resources: [blocks.a.io]", status, false),
        ("resources: [blocks.a.io/status]", status, true),
        ("resources: ['blocks.a.io/*']", LIST, false),
    ] {
        let rules = rules(&format!("- {{name: r, max-age: 1s, match: {{{conditions}}}}}")).unwrap();
        assert_eq!(!rules.effects_on(&request).is_empty(), expected, "{conditions}");
    }
}

#[test]
fn for_each_effect_the_first_rule_decides_and_a_dry_run_hides_none() {
    let rules = rules(
        "- {name: exempt, match: {verbs: watch}, max-age: 0, limit: false, reject: false}\n\
         - {name: dry, match: {users: '*'}, limit: {qps: 1}, dry-run: true}\n\
         - {name: slow, match: {users: '*'}, limit: {qps: 2}, max-age: 3s}\n\
         - {name: hidden, match: {users: '*'}, limit: {qps: 3}, dry-run: true}\n\
         - {name: stop, match: {verbs: [watch, delete]}, reject: true}",
    )
    .unwrap();
    let decide = |verb| rules.effects_on(&with(RequestInfo { verb, ..LIST.info }));
    assert_eq!(*decide("list"), [(Effect::Limit, 1), (Effect::Limit, 2), (Effect::MaxAge, 2)]);
    assert_eq!(decide("delete")[0], (Effect::Reject, 4));
    assert_eq!(*decide("watch"), []);
}

#[test]
fn a_mistake_names_its_rule_and_its_cause() {
    let good = "{name: good, match: {users: a}, max-age: 1s}";
    for (rule, complaint) in [
        ("{name: r, match: {users: a}, maxAge: 1s}", r#"rule "r": `maxAge`: unknown field"#),
        (
            "{name: r, match: {user: a}, max-age: 1s}",
            r#"rule "r": `match`: `user`: unknown field `user`, expected one of `users`"#,
        ),
        ("{name: r, match: [pods], reject: true}", "`match`: write a map"),
        ("{name: r, match: {}, max-age: 1s}", r#"rule "r": `match`: it must have at least one"#),
        ("{name: r, match: null, max-age: 1s}", r#"rule "r": `match`: it must have at least one"#),
        ("{name: r, max-age: 1s}", r#"rule "r": `match`: it must have at least one"#),
        (
            "{name: r, match: {users: []}, max-age: 1s}",
            r#"rule "r": `match`: `users`: it is empty"#,
        ),
        ("{name: r, match: {users: null}, max-age: 1s}", "`users`: it is empty"),
        ("{name: r, match: {users: [{a: b}]}, max-age: 1s}", "`users`: write a plain value"),
        ("{name: r, match: {verbs: [LIST]}, max-age: 1s}", r#"`verbs`: "LIST" is not one of"#),
        ("{name: r, match: {verbs: [get]}, max-age: 1s}", "affects only lists and watches"),
        ("{name: r, match: {resources: [Pods]}, max-age: 1s}", r#"`resources`: "Pods": write"#),
        ("{name: r, match: {users: a}, max-age: 3}", r#"rule "r": `max-age`: write a duration"#),
        ("{name: r, match: {users: a}}", r#"rule "r": it has no effect"#),
        ("{match: {users: a}, max-age: 1s}", "rule 2: missing field `name`"),
        (r#"{name: "a\"b", match: {users: a}, max-age: 1s}"#, r#"rule "a\"b": `name`"#),
        ("{name: r, match: {users: a}, limit: {qps: fast}}", "`limit`: `qps`: write a number"),
        ("{name: r, match: {users: a}, limit: {qps: 0}}", "write `reject: true`"),
        ("{name: r, match: {users: a}, limit: {burst: 5}}", "`burst` needs `qps`"),
        ("{name: r, match: {users: a}, limit: {}}", "give `qps`, `concurrency` or both"),
        (
            "{name: r, match: {users: a}, limit: 5}",
            "`limit`: invalid type: integer `5`, expected a map of `qps`",
        ),
        (
            "{name: r, match: {users: a}, limit: {qps: 1, per: node}}",
            "`per`: unknown variant `node`, expected `client` or",
        ),
        ("{name: r, match: {users: a}, limit: {qps: 1, per: 5}}", "expected `client` or"),
        ("{name: r, match: {users: a}, limit: {concurrency: 1.5}}", "write a whole number"),
        ("{name: r, match: {users: a}, reject: 403}", "`reject`: write `true` or `false`"),
        ("{name: r, match: {users: a}, dry-run: true}", "it has no effect"),
        (
            "{name: r, match: {users: a}, omit: [status]}",
            "`omit`: unknown variant `status`, expected `managed-fields`",
        ),
        (
            "{name: r, match: {users: a}, skip-updates: true}",
            "`node-heartbeats` or `pod-container-status`",
        ),
        ("{name: r, match: {verbs: list}, compress-watches: true}", "affects only watches"),
        (
            "just-a-word",
            r#"rule 2: invalid type: string "just-a-word", expected a map with `name`"#,
        ),
        (good, r#"two rules are named "good""#),
    ] {
        let error = format!("{:#}", rules(&format!("[{good}, {rule}]")).unwrap_err());
        assert!(error.contains(complaint), "{rule}: {error}");
    }
    assert!(rules(good).unwrap_err().to_string().contains("write a list"));
}
