//! What `doctor` makes of each fault.

use super::{HOUR, enrolled, fleet, in_state, node, pod, relays};
use crate::enroll::{
    certificates::SigningCa,
    fleet::Fleet,
    skip::Skip,
    state::{PodState, Way},
    survey::findings::{
        Answered, Deployed, EnrolmentSurvey, Finding, RelayAnswer, ReplicaAnswer, Survey,
        Unenrolled, judge,
    },
};

type Change = fn(&mut Survey);

fn healthy() -> Survey {
    fn one<T>(owner: &str, answer: T) -> Vec<Answered<T>> {
        vec![Answered { pod: pod(owner, "n"), answer: Ok(answer) }]
    }
    let relay = RelayAnswer { replica: Some("n".into()), can_fall_back: true, problem: None };
    let replicas = one("replica", ReplicaAnswer::default());
    Survey {
        namespace: "ns".into(),
        name: "levee".into(),
        is_off: false,
        replicas: Some(Deployed { wanted: 1, updated: 1, pods: replicas }),
        enrolment: Some(EnrolmentSurvey {
            is_turned_on: true,
            is_without_relays: false,
            choices_without_pods: Vec::new(),
            is_giving_back: false,
            enroll: Some(Deployed { wanted: 1, updated: 1, pods: one("enroll", Vec::new()) }),
            webhook_is_reached: true,
            fleet: with_relays(&["ready"]),
            relay_spec: Some(Default::default()),
            relay_ca: None,
            relays: one("relay", relay),
            unenrolled: Vec::new(),
        }),
    }
}

fn with_relays(states: &[&str]) -> Fleet {
    fleet(vec![node("n", HOUR)], relays("n", states), vec![enrolled("n")])
}

fn replicas(survey: &mut Survey) -> &mut Deployed<ReplicaAnswer> {
    survey.replicas.as_mut().unwrap()
}

fn replica(survey: &mut Survey) -> &mut ReplicaAnswer {
    replicas(survey).pods[0].answer.as_mut().unwrap()
}

fn add_replica(survey: &mut Survey, state: &str) {
    let pod = in_state(state, pod("replica", "m"));
    replicas(survey).pods.push(Answered { pod, answer: Err("it does not run".into()) });
}

fn enrolment(survey: &mut Survey) -> &mut EnrolmentSurvey {
    survey.enrolment.as_mut().unwrap()
}

fn relay(survey: &mut Survey) -> &mut RelayAnswer {
    enrolment(survey).relays[0].answer.as_mut().unwrap()
}

fn enrol_none(survey: &mut Survey, whys: &[Option<Skip>]) {
    let enrolment = enrolment(survey);
    enrolment.fleet = fleet(vec![node("n", HOUR)], relays("n", &["ready"]), Vec::new());
    let unenrolled = |why: &Option<Skip>| Unenrolled { pod: pod("agent", "n"), why: why.clone() };
    enrolment.unenrolled = whys.iter().map(unenrolled).collect();
}

fn failures_after(change: Change) -> Vec<String> {
    let mut survey = healthy();
    change(&mut survey);
    let failure = |finding| match finding {
        Finding::Failure { what, .. } => Some(what),
        _ => None,
    };
    judge(&survey).all.into_iter().filter_map(failure).collect()
}

#[test]
fn each_fault_fails_and_names_its_pod_or_node() {
    let add_a_node_without_a_relay = |survey: &mut Survey| {
        let nodes = vec![node("n", HOUR), node("m", HOUR)];
        enrolment(survey).fleet = fleet(nodes, relays("n", &["ready"]), vec![enrolled("n")]);
    };
    let replace_the_ca = |survey: &mut Survey| {
        let valid_from = enrolled("n").created + HOUR;
        enrolment(survey).relay_ca = Some(SigningCa { fingerprint: "new".into(), valid_from });
    };
    let cases: &[(Change, &str)] = &[
        (add_a_node_without_a_relay, "1 of 2 relays are ready, but not on m"),
        (replace_the_ca, "does not trust the relay's new CA: ns/agent-n on n"),
        (|it| it.replicas = None, "ns/levee has no replicas"),
        (|it| replicas(it).pods.clear(), "no replica is ready"),
        (|it| add_replica(it, "CrashLoopBackOff"), "ns/replica-m on m is not ready: CrashLoop"),
        (|it| replicas(it).updated = 0, "only 0 of 1 pods of levee"),
        (|it| replica(it).config_is_broken = true, "not in force on the replica ns/replica-n"),
        (|it| replica(it).config_needs_restart = true, "not in force on the replica ns/replica-n"),
        (|it| it.is_off = true, "ns/replica-n on n has not followed the off switch"),
        (|it| replicas(it).pods[0].answer = Err("refused".into()), "ns/replica-n on n: refused"),
        (|it| enrolment(it).fleet = with_relays(&["unready"]), "relays are ready, but not on n"),
        (|it| enrolment(it).fleet = with_relays(&["ready", "ErrImagePull"]), "ns/relay-n on n"),
        (|it| enrolment(it).fleet = with_relays(&[]), "its node has no relay: ns/agent-n on n"),
        (|it| relay(it).can_fall_back = false, "the relay on n cannot fall back"),
        (|it| relay(it).replica = None, "the relay on n has fallen back"),
        (|it| enrolment(it).relays[0].answer = Err("refused".into()), "the relay on n: refused"),
        (|it| enrolment(it).enroll = None, "levee-enroll is down"),
        (
            |it| {
                enrolment(it).enroll.as_mut().unwrap().pods[0].answer = Ok(vec!["cannot a".into()])
            },
            "levee-enroll cannot a",
        ),
        (|it| enrolment(it).webhook_is_reached = false, "does not reach the webhook"),
        (|it| enrolment(it).is_turned_on = false, "its relays are still there"),
        (|it| enrol_none(it, &[]), "no pod is enrolled"),
        (|it| enrol_none(it, &[Some(Skip::NotAnAgent)]), "no pod is enrolled"),
        (
            |it| enrol_none(it, &[Some(Skip::NodeNotChosen), None]),
            "none uses the proxy: ns/agent-n",
        ),
    ];
    for (change, expected) in cases {
        let failures = failures_after(*change);
        assert!(failures.iter().any(|what| what.contains(expected)), "{expected}: {failures:?}");
    }
}

#[test]
fn what_the_operator_chose_is_no_failure() {
    let switch_off = |survey: &mut Survey| {
        survey.is_off = true;
        replica(survey).is_off = true;
        relay(survey).replica = None;
    };
    let leave = |survey: &mut Survey| {
        enrol_none(survey, &[Some(Skip::GivingBack)]);
        enrolment(survey).is_giving_back = true;
    };
    let cases: &[Change] = &[
        |_| (),
        |it| it.enrolment = None,
        switch_off,
        leave,
        |it| add_replica(it, "Unschedulable"),
        |it| enrol_none(it, &[Some(Skip::NodeNotChosen), Some(Skip::NotAnAgent)]),
        |it| enrol_none(it, &[Some(Skip::OptedOut)]),
    ];
    for change in cases {
        assert_eq!(failures_after(*change), [""; 0]);
    }
}

#[test]
fn what_is_wasted_or_missed_is_named() {
    let warnings_after = |change: Change| {
        let mut survey = healthy();
        change(&mut survey);
        let warning = |finding| match finding {
            Finding::Warning { what, .. } => Some(what),
            _ => None,
        };
        Vec::from_iter(judge(&survey).all.into_iter().filter_map(warning))
    };
    let read_on_one_replica = |survey: &mut Survey| {
        replica(survey).mirrors =
            [("nodes:json".into(), false), ("pods:protobuf".into(), false)].into();
        let answer =
            ReplicaAnswer { mirrors: [("nodes:json".into(), true)].into(), ..Default::default() };
        replicas(survey).pods.push(Answered { pod: pod("replica", "m"), answer: Ok(answer) });
    };
    assert_eq!(warnings_after(|_| ()), [""; 0]);
    assert_eq!(
        warnings_after(read_on_one_replica),
        ["nobody reads 1 of the mirrors: pods:protobuf"]
    );
    assert_eq!(
        warnings_after(|it| enrolment(it).choices_without_pods = vec!["presets.flannel".into()]),
        ["no pod runs as an account of presets.flannel"]
    );
    assert!(
        warnings_after(|it| enrolment(it).is_without_relays = true)[0].contains("relays are kept")
    );
}

#[test]
fn without_relays_none_is_missed() {
    let without_relays = |survey: &mut Survey| {
        let on_the_service = PodState { enrolment: Some(Way::Service), ..pod("agent", "n") };
        let enrolment = enrolment(survey);
        enrolment.is_without_relays = true;
        enrolment.relay_spec = None;
        enrolment.relays.clear();
        enrolment.fleet = fleet(vec![node("n", HOUR)], Vec::new(), vec![on_the_service]);
    };
    assert_eq!(failures_after(without_relays), [""; 0]);
}
