//! Judging a survey. Whatever could not be checked is a failure, so that a clean result means that
//! all is well. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::enroll::{
    certificates::SigningCa,
    fleet::{Fleet, Host},
    names::ENROLLED,
    placement,
    repair::plan::cut_off,
    skip::Skip,
    state::{Containers, NodeState, PodState},
};

/// A fault that many pods or nodes share names only this many.
const MAX_NAMED: usize = 5;

pub struct Survey {
    pub namespace: String,
    pub name: String,
    pub is_off: bool,
    pub replicas: Option<Deployed<ReplicaAnswer>>,
    pub enrolment: Option<EnrolmentSurvey>,
}

pub struct EnrolmentSurvey {
    /// If not, its relays are left over from a rollback or a removal without hooks.
    pub is_turned_on: bool,
    pub is_without_relays: bool,
    /// The chosen presets and accounts that no pod runs as.
    pub choices_without_pods: Vec<String>,
    pub is_giving_back: bool,
    /// Each answers with what it is failing to do.
    pub enroll: Option<Deployed<Vec<String>>>,
    pub webhook_is_reached: bool,
    pub fleet: Fleet,
    /// From the relays' DaemonSet. It says which nodes should have one.
    pub relay_spec: Option<PodSpec>,
    pub relay_ca: Option<SigningCa>,
    pub relays: Vec<Answered<RelayAnswer>>,
    pub unenrolled: Vec<Unenrolled>,
}

pub struct Deployed<T> {
    pub wanted: usize,
    /// How many have the Deployment's current template.
    pub updated: usize,
    pub pods: Vec<Answered<T>>,
}

pub struct Answered<T> {
    pub pod: PodState,
    pub answer: Result<T, String>,
}

#[derive(Default)]
pub struct ReplicaAnswer {
    pub config_is_broken: bool,
    pub config_needs_restart: bool,
    pub is_off: bool,
    /// By the name of each mirror, whether somebody has read it lately.
    pub mirrors: BTreeMap<String, bool>,
    /// Those with many nodes that are not in `--shared-identity`.
    pub unshared_accounts: Vec<String>,
}

/// A relay's `/status`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RelayAnswer {
    pub replica: Option<String>,
    pub can_fall_back: bool,
    pub problem: Option<String>,
}

pub struct Unenrolled {
    pub pod: PodState,
    /// `None` if its successor would be enrolled.
    pub why: Option<Skip>,
}

impl Unenrolled {
    /// Others merely run as an agent's account, as Typha does.
    pub fn is_an_agent(&self) -> bool {
        !self.why.as_ref().is_some_and(Skip::is_a_bystander)
    }

    pub fn explanation(&self) -> String {
        match &self.why {
            Some(why) => why.to_string(),
            None => "it started when the webhook could not enrol it".into(),
        }
    }
}

/// `enroll` sends this to the `doctor` of other pods, which may be of another release.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Findings {
    pub is_off: bool,
    pub all: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "level", rename_all = "camelCase")]
pub enum Finding {
    Pass { what: String },
    Warning { what: String, remedy: String },
    Failure { what: String, remedy: String },
}

impl Finding {
    pub fn unshared_account(user: &str) -> Self {
        Self::Warning {
            what: format!("{user} has many nodes, and the apiserver must review each one's rights"),
            remedy: "name it in full in enroll.accounts, or add it to extraSharedIdentities or --shared-identity".into(),
        }
    }
}

pub fn judge(survey: &Survey) -> Findings {
    let mut judge = Judge { survey, findings: Vec::new() };
    judge.replicas();
    judge.mirrors();
    judge.accounts();
    if let Some(enrolment) = &survey.enrolment {
        if !enrolment.is_without_relays || enrolment.relay_spec.is_some() {
            judge.relay_pods(enrolment);
            judge.relay_routes(enrolment);
        }
        judge.enroll(enrolment);
        judge.agents(enrolment);
    }
    Findings { is_off: survey.is_off, all: judge.findings }
}

struct Judge<'a> {
    survey: &'a Survey,
    findings: Vec<Finding>,
}

impl Judge<'_> {
    fn replicas(&mut self) {
        let Survey { namespace, name, is_off, .. } = self.survey;
        if *is_off {
            self.warn(
                "the replicas are switched off",
                "`kube-levee on` brings agents back to them",
            );
        }
        let Some(replicas) = &self.survey.replicas else {
            return self.fail(format!("{namespace}/{name} has no replicas"), "install the chart");
        };
        let ready = replicas.pods.iter().filter(|replica| replica.pod.is_ready()).count();
        let count = format!("{ready} of {} replicas are ready", replicas.wanted);
        if ready > 0 {
            self.pass(count);
        } else if !is_off {
            let remedy = format!("see `kubectl -n {namespace} describe deploy/{name}`");
            self.fail(
                format!("no replica is ready, of {} that are wanted", replicas.wanted),
                remedy,
            );
        }
        self.rollout("replica", name, replicas);

        for Answered { pod, answer } in &replicas.pods {
            let Ok(answer) = answer else { continue };
            let log = format!("`kubectl -n {namespace} logs {}`", pod.name);
            if answer.config_is_broken {
                let what = format!("the config file is not in force on the replica {pod}");
                self.fail(what, format!("mend it before a replica restarts; {log} says why"));
            }
            if answer.config_needs_restart {
                let what = format!("changed config keys are not in force on the replica {pod}");
                self.fail(
                    what,
                    format!("run `kubectl -n {namespace} rollout restart deploy/{name}`"),
                );
            }
            if answer.is_off != *is_off {
                let what = format!("the replica {pod} has not followed the off switch");
                self.fail(what, format!("if that lasts for over a few seconds, see {log}"));
            }
        }
    }

    /// Each such mirror costs the apiserver a watch, and every replica its memory.
    fn mirrors(&mut self) {
        let replicas = self.survey.replicas.iter().flat_map(|replicas| &replicas.pods);
        let answers = replicas.filter_map(|replica| replica.answer.as_ref().ok());
        let by_mirror = grouped(answers.flat_map(|answer| &answer.mirrors));
        let unread = by_mirror.iter().filter(|(_, are_read)| !are_read.contains(&&true));
        let unread = Vec::from_iter(unread.map(|(mirror, _)| mirror));
        if !unread.is_empty() && !self.survey.is_off {
            self.warn(
                format!("nobody reads {} of the mirrors: {}", unread.len(), named(unread)),
                "leave them out of the presets or extraResources. With Typha, choose presets.calico-typha \
                 in place of presets.calico",
            );
        }
    }

    fn accounts(&mut self) {
        let replicas = self.survey.replicas.iter().flat_map(|replicas| &replicas.pods);
        let answers = replicas.filter_map(|replica| replica.answer.as_ref().ok());
        let unshared = BTreeSet::from_iter(answers.flat_map(|answer| &answer.unshared_accounts));
        self.findings.extend(unshared.into_iter().map(|user| Finding::unshared_account(user)));
    }

    /// What holds for each of our Deployments.
    fn rollout<T>(&mut self, part: &str, name: &str, deployed: &Deployed<T>) {
        let namespace = &self.survey.namespace;
        let any_is_ready = deployed.pods.iter().any(|one| one.pod.is_ready());
        for Answered { pod, answer } in &deployed.pods {
            let what = format!("the {part} {pod} is not ready: {}", pod.trouble());
            let remedy =
                format!("see `kubectl -n {namespace} describe pod {}`, and its log", pod.name);
            if any_is_ready && pod.trouble() == PodState::UNSCHEDULABLE {
                self.warn(what, remedy);
            } else if !pod.is_ready() {
                self.fail(what, remedy);
            } else if let Err(why) = answer {
                self.cannot_ask(format!("the {part} {pod}"), why);
            }
        }
        if deployed.updated < deployed.wanted {
            let Deployed { updated, wanted, .. } = deployed;
            let what =
                format!("only {updated} of {wanted} pods of {name} have its latest settings");
            self.fail(what, format!("see `kubectl -n {namespace} rollout status deploy/{name}`"));
        }
    }

    /// What the kubelets say of the relays.
    fn relay_pods(&mut self, enrolment: &EnrolmentSurvey) {
        let Survey { namespace, name, .. } = self.survey;
        let hosts = || enrolment.fleet.live_hosts();
        let wants_one = |(node, host): &(&NodeState, &Host)| {
            let spec = enrolment.relay_spec.as_ref();
            !host.relays.is_empty() || spec.is_some_and(|spec| placement::fits(spec, node))
        };
        let wanted = hosts().filter(wants_one).count();
        let ready = hosts().filter(|(_, host)| host.has_ready_relay()).count();
        let count = format!("{ready} of {wanted} relays are ready");
        let describe = format!("see `kubectl -n {namespace} describe daemonset/{name}-relay`");
        if wanted == 0 {
            self.fail("no node has a relay", &describe);
        } else if ready == wanted {
            self.pass(count);
        } else {
            let lacking = hosts().filter(wants_one).filter(|(_, host)| !host.has_ready_relay());
            let what =
                format!("{count}, but not on {}", named(lacking.map(|(node, _)| &node.name)));
            self.fail(what, format!("new agent pods on those nodes are not enrolled; {describe}"));
        }

        let relays = hosts().flat_map(|(_, host)| &host.relays);
        let stuck = relays.filter(|relay| matches!(relay.containers, Containers::Stuck(_)));
        for (why, pods) in grouped(stuck.map(|relay| (relay.trouble(), relay))) {
            let remedy = format!("see `kubectl -n {namespace} describe pod {}`", pods[0].name);
            self.fail(format!("relays cannot run ({why}): {}", named(&pods)), remedy);
        }
        let relay_ca = enrolment.relay_ca.as_ref();
        let cut_off = hosts().flat_map(|(node, host)| cut_off(node, host, relay_ca));
        for (cause, pods) in grouped(cut_off.map(|(pod, cause)| (cause.to_string(), pod))) {
            let what = format!("enrolled pods are cut off, each because {cause}: {}", named(&pods));
            self.fail(what, format!("{name}-enroll deletes them after a minute, or you can now"));
        }
    }

    /// What the relays say themselves.
    fn relay_routes(&mut self, enrolment: &EnrolmentSurvey) {
        let mut silent = Vec::new();
        let mut stranded = Vec::new();
        let mut fallen_back = Vec::new();
        for Answered { pod, answer } in &enrolment.relays {
            let Ok(answer) = answer.as_ref().inspect_err(|why| silent.push((&pod.node, *why)))
            else {
                continue;
            };
            if !answer.can_fall_back {
                stranded.push((&pod.node, answer.problem.as_deref().unwrap_or_default()));
            }
            if answer.replica.is_none() {
                fallen_back.push(&pod.node);
            }
        }
        if let Some((_, why)) = silent.first() {
            let nodes = named(silent.iter().map(|(node, _)| node));
            self.cannot_ask(format!("the relay on {nodes}"), why);
        }
        if let Some((_, why)) = stranded.first() {
            let nodes = named(stranded.iter().map(|(node, _)| node));
            self.fail(
                format!("the relay on {nodes} cannot fall back to an apiserver: {why}"),
                "let the nodes reach the apiservers' own addresses through any firewall, or set \
                 `upstreams` to an address that they do reach",
            );
        } else if silent.is_empty() && !enrolment.relays.is_empty() {
            self.pass("every relay can fall back to an apiserver");
        }
        if !fallen_back.is_empty() && !self.survey.is_off {
            self.fail(
                format!("the relay on {} has fallen back to the apiservers", named(fallen_back)),
                "if the replicas are ready, let the nodes reach their port through any firewall",
            );
        }
    }

    fn enroll(&mut self, enrolment: &EnrolmentSurvey) {
        let Survey { namespace, name, .. } = self.survey;
        if !enrolment.is_turned_on {
            return self.fail(
                "enrolment is turned off, but its relays are still there, and nothing repairs them",
                format!("run `kube-levee enroll --give-back --installation {namespace}/{name}`"),
            );
        }
        if enrolment.is_without_relays && enrolment.relay_spec.is_some() {
            self.warn(
                "enroll.relays is false, but the relays are kept for the pods that were enrolled with them",
                format!(
                    "restart the pods with the label {ENROLLED}, then run \
                     `kubectl -n {namespace} delete daemonset {name}-relay`"
                ),
            );
        }
        let deployment = format!("{name}-enroll");
        let pods = enrolment.enroll.iter().flat_map(|enroll| &enroll.pods);
        if pods.clone().all(|one| !one.pod.is_ready()) {
            let what = format!("{deployment} is down, so nothing is enrolled or repaired");
            self.fail(what, format!("see `kubectl -n {namespace} describe deploy/{deployment}`"));
        }
        if let Some(enroll) = &enrolment.enroll {
            self.rollout("enroll pod", &deployment, enroll);
        }
        for problem in pods.flat_map(|one| one.answer.iter().flatten()) {
            let remedy = format!("see `kubectl -n {namespace} logs deploy/{deployment}`");
            self.fail(format!("{deployment} {problem}"), remedy);
        }
        if enrolment.webhook_is_reached {
            self.pass("the apiserver reaches the webhook");
        } else {
            self.fail(
                "the apiserver does not reach the webhook, so new pods are not enrolled",
                format!(
                    "check that {deployment} is ready, and let the control plane reach \
                     enroll.webhookPort on the nodes"
                ),
            );
        }
    }

    fn agents(&mut self, enrolment: &EnrolmentSurvey) {
        let Survey { namespace, name, .. } = self.survey;
        let enrolled = enrolment.fleet.enrolled().filter(|pod| !pod.is_terminating).count();
        if enrolment.is_giving_back {
            return self.warn(
                format!("agents are being given back, and {enrolled} pods are still enrolled"),
                format!(
                    "`kubectl -n {namespace} logs deploy/{name}-enroll` says what it waits for"
                ),
            );
        }
        for choice in &enrolment.choices_without_pods {
            self.warn(
                format!("no pod runs as an account of {choice}"),
                "check the namespace and the name. presetAccounts adds an account to a preset",
            );
        }
        let others = enrolment.unenrolled.iter().filter(|one| one.is_an_agent());
        let total = enrolled + others.clone().count();
        let count = format!("{enrolled} of {total} agent pods are enrolled");
        let is_chosen = |one: &Unenrolled| one.why.as_ref().is_some_and(Skip::is_chosen);
        if total == 0 && enrolment.is_turned_on {
            self.fail(
                "no pod is enrolled, as no workload runs as an account of a chosen preset or of enroll.accounts",
                "choose the presets of the agents that this cluster runs, or name their accounts",
            );
        } else if enrolled == 0 && !others.clone().all(is_chosen) {
            let pods = named(others.clone().filter(|one| !is_chosen(one)).map(|one| &one.pod));
            self.fail(format!("{count}, so none uses the proxy: {pods}"), "see the lines below");
        } else {
            self.pass(count);
        }

        let fleet = &enrolment.fleet;
        let on_live_nodes = fleet.enrolled().filter(|pod| fleet.is_alive(&pod.node));
        let unready =
            Vec::from_iter(on_live_nodes.filter(|pod| !pod.is_ready() && !pod.is_terminating));
        if !unready.is_empty() {
            let what = format!("enrolled pods are not ready: {}", named(unready));
            self.warn(
                what,
                "see in their logs whether they reach the Kubernetes API, and trust it",
            );
        }

        for (why, pods) in grouped(others.map(|one| (one.explanation(), &one.pod))) {
            self.warn(
                format!("{} not enrolled, such as {}: {why}", pods.len(), pods[0]),
                "a pod is enrolled only when it is created, so restart it once nothing stands in the way",
            );
        }
    }

    fn cannot_ask(&mut self, whom: impl Display, why: &str) {
        self.fail(
            format!("cannot ask {whom}: {why}"),
            "finish any upgrade. From outside the cluster you need pods/portforward and pods/proxy, and within it \
             the nodes must reach each other's metrics ports",
        );
    }

    fn pass(&mut self, what: impl Display) {
        self.findings.push(Finding::Pass { what: what.to_string() });
    }

    fn warn(&mut self, what: impl Display, remedy: impl Display) {
        self.findings.push(Finding::Warning { what: what.to_string(), remedy: remedy.to_string() });
    }

    fn fail(&mut self, what: impl Display, remedy: impl Display) {
        self.findings.push(Finding::Failure { what: what.to_string(), remedy: remedy.to_string() });
    }
}

fn named(all: impl IntoIterator<Item: Display>) -> String {
    let mut all = all.into_iter();
    let first = Vec::from_iter(all.by_ref().take(MAX_NAMED).map(|one| one.to_string()));
    match all.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// No group is empty.
fn grouped<K: Ord, V>(pairs: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    for (key, value) in pairs {
        groups.entry(key).or_default().push(value);
    }
    groups
}
