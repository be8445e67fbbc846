//! What `doctor` and `status` find out about an installation. This file gathers the facts, and [`findings`]
//! judges them.

pub mod census;
pub mod findings;
mod questions;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, PodTemplateSpec},
};
use kube::{
    ResourceExt,
    api::{ListParams, ObjectMeta, PostParams},
    core::Selector,
};

pub use self::{
    findings::Finding,
    questions::{ask_enroll_for_findings, unshared_accounts_in},
};
use self::{
    findings::{Answered, Deployed, EnrolmentSurvey, Findings, ReplicaAnswer, Survey, Unenrolled},
    questions::{ask_enroll, ask_relay, ask_replica},
};
use super::{
    Installation, PodPorts,
    certificates::SigningCa,
    decision::{self, Candidate},
    facts,
    fleet::Fleet,
    installation::{EnrolmentSettings, is_giving_back, value_in},
    names::{BUNDLE, ENROLLED, ENROLLED_ON_SERVICE, WEBHOOK_CHECK},
    off_switch,
    state::{Containers, PodState, has_ended, node_of},
    watched::list,
};
use crate::upstream::{client::OrCannot, directory::Directory};

/// How many pods are asked at once. From outside the cluster, each takes a tunnel in the apiserver.
const QUESTIONS_AT_ONCE: usize = 64;

pub async fn examine(installation: &Installation, ports: &PodPorts) -> Result<Findings> {
    let replicas = deployed(installation, &installation.name, |pod, port| async move {
        ask_replica(ports, &pod, port).await
    });
    let replicas: Option<Deployed<ReplicaAnswer>> = replicas.await?;
    let survey = Survey {
        namespace: installation.namespace.clone(),
        name: installation.name.clone(),
        is_off: off_switch::is_off(installation).await?,
        replicas,
        enrolment: enrolment(installation, ports).await?,
    };
    Ok(findings::judge(&survey))
}

/// `None` if the installation has none, and nothing is left of one.
async fn enrolment(
    installation: &Installation,
    ports: &PodPorts,
) -> Result<Option<EnrolmentSurvey>> {
    let settings = installation.settings().await?;
    let relays = installation.relays().await?;
    let published = installation.published().await?;
    if settings.is_none() && relays.is_none() && published.is_none() {
        return Ok(None);
    }
    let fleet = Fleet::list(installation).await?;
    let template = relays.as_ref().and_then(|relays| Some(&relays.spec.as_ref()?.template));
    let relay_port = template.and_then(probed_port).unwrap_or_default();
    let published_value = |key| published.as_ref().map_or("", |found| value_in(found, key));
    let our_ca = published_value(Directory::REPLICA_CA);
    let cluster_ca = published_value(Directory::CLUSTER_CA);
    let relay_ca = published_value(BUNDLE).strip_prefix(cluster_ca).and_then(SigningCa::parse);
    let enroll_name = installation.named("enroll");
    let enroll = deployed(installation, &enroll_name, |pod, port| async move {
        ask_enroll(ports, &pod, port, our_ca).await
    });
    let unenrolled = match &settings {
        Some(settings) => unenrolled(installation, settings, &fleet).await?,
        None => Vec::new(),
    };
    Ok(Some(EnrolmentSurvey {
        is_turned_on: settings.is_some(),
        is_without_relays: settings.as_ref().is_some_and(|settings| settings.without_relays),
        choices_without_pods: match &settings {
            Some(settings) => choices_without_pods(installation, settings).await?,
            None => Vec::new(),
        },
        is_giving_back: published.as_ref().is_some_and(is_giving_back),
        enroll: enroll.await?,
        webhook_is_reached: settings.is_some() && webhook_is_reached(installation).await?,
        relays: ask_relays(&fleet, |pod| async move { ask_relay(ports, &pod, relay_port).await })
            .await,
        relay_spec: template.and_then(|template| template.spec.clone()),
        relay_ca,
        unenrolled,
        fleet,
    }))
}

/// A Deployment of ours, and what each of its running pods answers on the port of its health checks.
async fn deployed<T, F: Future<Output = Result<T>>>(
    installation: &Installation,
    name: &str,
    ask: impl Fn(PodState, u16) -> F,
) -> Result<Option<Deployed<T>>> {
    let deployment = installation.get::<Deployment>(&installation.namespace, name).await?;
    let Some(deployment) = deployment else { return Ok(None) };
    let spec = deployment.spec.unwrap_or_default();
    let status = deployment.status.unwrap_or_default();
    let selected = ListParams::default().labels_from(&Selector::try_from(spec.selector)?);
    let with_port = |pod: &Pod| {
        let template = PodTemplateSpec { metadata: None, spec: pod.spec.clone() };
        (!has_ended(pod)).then(|| (PodState::of(pod), probed_port(&template).unwrap_or_default()))
    };
    let mut pods = Vec::new();
    // A pod that has ended stays for a long time, although it has been replaced.
    for (pod, port) in list(&installation.own(), selected, with_port).await?.into_iter().flatten() {
        if !pod.is_terminating {
            let answer = match pod.containers {
                Containers::Running => ask(pod.clone(), port).await,
                _ => Err(anyhow::anyhow!("it does not run")),
            };
            pods.push(Answered { pod, answer: answer.map_err(|error| format!("{error:#}")) });
        }
    }
    let count = |pods: Option<i32>| pods.unwrap_or(0).unsigned_abs() as usize;
    Ok(Some(Deployed {
        wanted: count(spec.replicas),
        updated: count(status.updated_replicas),
        pods,
    }))
}

/// The port of a pod's readiness probe, which is also that of its metrics.
fn probed_port(template: &PodTemplateSpec) -> Option<u16> {
    use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

    let container = template.spec.as_ref()?.containers.first()?;
    let number = match &container.readiness_probe.as_ref()?.http_get.as_ref()?.port {
        IntOrString::Int(number) => *number,
        IntOrString::String(name) => {
            let mut ports = container.ports.iter().flatten();
            ports.find(|port| port.name.as_ref() == Some(name))?.container_port
        }
    };
    number.try_into().ok()
}

/// One running relay of each node.
async fn ask_relays<T, F: Future<Output = Result<T>>>(
    fleet: &Fleet,
    ask: impl Fn(PodState) -> F,
) -> Vec<Answered<T>> {
    let mut questions = Vec::new();
    for (_, host) in fleet.live_hosts() {
        if let Some(relay) = host.relays.iter().find(|one| one.containers == Containers::Running) {
            let pod = PodState::clone(relay);
            let answer = ask(pod.clone());
            questions.push(async move {
                let answer = answer.await;
                Answered { pod, answer: answer.map_err(|error| format!("{error:#}")) }
            });
        }
    }
    stream::iter(questions).buffered(QUESTIONS_AT_ONCE).collect().await
}

/// The pods of the chosen accounts that are not enrolled, each with what the webhook would say now.
async fn unenrolled(
    installation: &Installation,
    settings: &EnrolmentSettings,
    fleet: &Fleet,
) -> Result<Vec<Unenrolled>> {
    let mut all = Vec::new();
    let mut seen = BTreeSet::new();
    let mut facts_by_owner = BTreeMap::new();
    for (namespace, account) in settings.accounts() {
        let api = installation.api_in::<Pod>(namespace);
        let mut params = ListParams::default()
            .labels(&format!("!{ENROLLED},!{ENROLLED_ON_SERVICE}"))
            .limit(super::watched::PAGE_SIZE);
        if account != "*" {
            params = params.fields(&format!("spec.serviceAccountName={account}"));
        }
        loop {
            let page = api.list(&params).await.or_cannot("list the agents' pods")?;
            for mut pod in page.items {
                let state = PodState::of(&pod);
                if state.is_terminating || state.has_ended || !seen.insert(state.uid.clone()) {
                    continue;
                }
                let owner = (pod.namespace(), state.workload.clone());
                if !facts_by_owner.contains_key(&owner) {
                    facts_by_owner.insert(owner.clone(), facts::gather(installation, &pod).await?);
                }
                // Its successor would not have been scheduled yet.
                if let Some(spec) = &mut pod.spec {
                    spec.node_name = None;
                }
                let node = node_of(&pod).and_then(|name| fleet.host(name)?.node.as_deref());
                let node = node.map(|node| Candidate { node, may_be_trusted: true });
                let facts = &facts_by_owner[&owner];
                let why = decision::enrol(&pod, facts, node, fleet, SystemTime::now()).err();
                all.push(Unenrolled { pod: state, why });
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
    }
    Ok(all)
}

/// The chosen presets and accounts that no pod runs as, each by its name in the chart's values.
async fn choices_without_pods(
    installation: &Installation,
    settings: &EnrolmentSettings,
) -> Result<Vec<String>> {
    let presets = settings.presets.iter();
    let presets = presets.map(|(preset, accounts)| (format!("presets.{preset}"), &accounts[..]));
    let workloads = settings
        .workloads
        .iter()
        .map(|account| (format!("{account} in enroll.accounts"), std::slice::from_ref(account)));
    let mut without_pods = Vec::new();
    for (choice, accounts) in Vec::from_iter(presets.chain(workloads)) {
        let mut has_pods = false;
        for (namespace, account) in accounts.iter().filter_map(|account| account.split_once(':')) {
            let mut params = ListParams::default().limit(1);
            if account != "*" {
                params = params.fields(&format!("spec.serviceAccountName={account}"));
            }
            let pods = installation.api_in::<Pod>(namespace).list(&params).await;
            has_pods |= !pods.or_cannot("list the agents' pods")?.items.is_empty();
        }
        if !has_pods {
            without_pods.push(choice);
        }
    }
    Ok(without_pods)
}

/// The apiserver ignores a webhook that it cannot reach, so only a change shows that it did.
async fn webhook_is_reached(installation: &Installation) -> Result<bool> {
    let metadata = ObjectMeta {
        name: Some(installation.named("check")),
        labels: Some([(WEBHOOK_CHECK.into(), installation.name.clone())].into()),
        ..ObjectMeta::default()
    };
    let check = ConfigMap { metadata, ..ConfigMap::default() };
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let made = installation.own().create(&dry_run, &check).await;
    Ok(value_in(&made.or_cannot("try the webhook")?, "reached") == "true")
}
